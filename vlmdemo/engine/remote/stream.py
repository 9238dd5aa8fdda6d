"""The connection to a server, with each way that it can fail put in the user's terms.

It runs on an event loop of its own, since only a cancelled task lets go of a connection that is waiting.
"""

import asyncio
import os
import threading
import time
from collections.abc import Generator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import openai

from vlmdemo.checkpoints import Checkpoint
from vlmdemo.engine.background import POLL_S
from vlmdemo.errors import UserError, first_line
from vlmdemo.settings import Server

Arrival = tuple[float, dict[str, Any] | None]


class BadRequest(UserError):
    """HTTP 400, before any of the answer."""


class _Failure(NamedTuple):
    kind: type[UserError]
    text: str


def chunks(checkpoint: Checkpoint, body: dict[str, Any]) -> Generator[Arrival, None, None]:
    """Each with the time that it came, and None while none comes. Closing this closes the connection."""
    server, loop = checkpoint.server, asyncio.new_event_loop()
    assert server is not None
    arrived: SimpleQueue[Arrival | _Failure | None] = SimpleQueue()
    task = loop.create_task(_receive(server, body, arrived))

    def run() -> None:
        with suppress(asyncio.CancelledError):
            loop.run_until_complete(task)
        loop.run_until_complete(loop.shutdown_asyncgens())

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        while True:
            try:
                item = arrived.get(timeout=POLL_S)
            except Empty:
                item = time.perf_counter(), None
            if item is None:
                return
            if isinstance(item, _Failure):
                raise item.kind(f"The server of {checkpoint.id} {item.text}")
            yield item
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()
        loop.close()


async def _receive(server: Server, body: dict[str, Any], arrived: SimpleQueue[Arrival | _Failure | None]) -> None:
    """A failure arrives as text alone, so that no traceback can carry the key into a log."""
    key, begun = os.environ.get(server.key_env, "").strip(), False
    if server.key_env and not key:
        arrived.put(_Failure(UserError, f"needs a key, and {server.key_env} is not set. Set it, and start again."))
        return
    try:
        # Always with a key, or the client would send this server the one in OPENAI_API_KEY.
        client = openai.AsyncOpenAI(base_url=server.url, api_key=key or "none", timeout=server.timeout_s, max_retries=0)
        async with client, await client.chat.completions.create(stream=True, **body) as stream:
            begun = True
            async for chunk in stream:
                arrived.put((time.perf_counter(), chunk.to_dict(warnings=False)))
        arrived.put(None)
    except Exception as error:
        kind = BadRequest if isinstance(error, openai.BadRequestError) else UserError
        arrived.put(_Failure(kind, _explain(error, server, begun, key)))


def _explain(error: Exception, server: Server, begun: bool, key: str) -> str:
    message = getattr(error, "body", None)
    message = str((message.get("message") or message.get("detail") if isinstance(message, dict) else message) or error)
    for secret, name in ((key, "[the key]"), (urlsplit(server.url).netloc, "[the server]")):
        message = message.replace(secret, name) if secret else message
    message = first_line(Exception(message))[:400]
    match error:
        case openai.AuthenticationError() | openai.PermissionDeniedError():
            where = f"Check the key in {server.key_env}" if key else "Name the variable that holds one in key_env"
            return f"{'refused the key' if key else 'asks for a key'}. {where}."
        case openai.RateLimitError():
            wait = error.response.headers.get("retry-after", "")
            return f"has too many requests (HTTP 429). Retry in {f'{wait} s' if wait.isdecimal() else 'a moment'}."
        case openai.NotFoundError():
            return f"does not know the model {server.served_as} (HTTP 404). Check url and served_as in the settings."
        case openai.InternalServerError():
            return f"failed (HTTP {error.status_code}): {message}. Retry."
        case openai.APIStatusError():
            other = (
                ' If it is not vLLM, set api = "openai".'
                if server.api == "vllm" and "unexpected" in message.lower()
                else ""
            )
            return f"refused the request (HTTP {error.status_code}): {message}.{other}"
        case _ if "Timeout" in type(error).__name__:
            return f"sent nothing for {server.timeout_s:g} s. Retry, or raise timeout_s in the settings."
        case openai.APIConnectionError() if not begun:
            return "cannot be reached. Check that it is running, and its url in the settings."
        case openai.APIError() if not isinstance(error, openai.APIConnectionError):
            return f"failed in mid-answer: {message}. Retry."
    return (
        "broke off in mid-answer. Retry." if begun else f"could not be asked ({type(error).__name__}). Check the key."
    )
