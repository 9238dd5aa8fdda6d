"""The connection to a server, with each way that it can fail put in the user's terms.

It runs on an event loop of its own, since only a cancelled task lets go of a connection that is waiting.
"""

import asyncio
import json
import os
import random
import re
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Generator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import openai

from vlmdemo.core.errors import ServerFailure, Unable, UserError, first_line
from vlmdemo.core.notes import Note
from vlmdemo.core.options import OPTIONS
from vlmdemo.core.settings import Server
from vlmdemo.engine.answer import Progress
from vlmdemo.engine.background import POLL_S
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.engine.checkpoints.client import make_async_client

Json = dict[str, Any]
# With the time that it came: a chunk, a wait after which the request begins again, a note, or None for nothing yet.
Arrival = tuple[float, Json | Progress | Note | None]

DONE: Json = {"done": True}
_BUSY, _FAILING = (429, 503, 529), (500, 502, 504)
_MOST_TRIES_IF_FAILING, _LONGEST_PAUSE_S = 3, 20
_OPTIONAL = ("max_tokens", "stream_options", *(option.name for option in OPTIONS if option.server_api == "openai"))
_REFUSES = re.compile("support|unrecognized|unknown|unexpected|not permitted|not allowed|deprecated", re.IGNORECASE)

_refused: defaultdict[Server, set[str]] = defaultdict(set)


class _Reported(Exception):
    """An error that came in place of a chunk."""

    def __init__(self, body: object) -> None:
        self.body = body


class _Unfit(Exception):
    """A reply that is no answer, in words that follow the server's name."""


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
        async with make_async_client(server.url, key) as client:
            waited = 0.0
            create = client.chat.completions.with_streaming_response.create  # which imports much, so before the clock
            for tries in count(1):
                arrived.put((time.perf_counter(), Progress("Waiting for the server")))
                try:
                    async for chunk in _reply(create, server, body):
                        begun = True
                        arrived.put((time.perf_counter(), chunk))
                    break
                except openai.APIStatusError as error:
                    pause = 0 if _learn(error, server, body) else _pause(error, tries)
                    if pause is None or (waited := waited + pause) > server.timeout_s:
                        raise
                    if pause:
                        arrived.put(
                            (time.perf_counter(), Progress(f"The server is busy: asking again in {pause:.0f} s"))
                        )
                        await asyncio.sleep(pause)
        for name in sorted(_refused[server] & body.keys() - {"max_tokens", "stream_options"}):
            arrived.put((0, Note("settings", f"This model refuses the setting {name}, so it used its own.")))
        arrived.put(None)
    except Exception as error:
        kind: type[UserError] = BadRequest if isinstance(error, openai.BadRequestError) else ServerFailure
        if kind is BadRequest and re.search("response_format|content_filter", str(error)):
            kind = Unable
        arrived.put(_Failure(kind, _explain(error, server, begun, key)))


async def _reply(create: Any, server: Server, body: Json) -> AsyncIterator[Json]:
    """Not through the client's own stream, which hides the end mark and takes a login page for an empty answer."""
    sent = {name: value for name, value in body.items() if name not in _refused[server]}
    if "max_tokens" in body.keys() & _refused[server]:
        sent["max_completion_tokens"] = body["max_tokens"]
    async with asyncio.timeout(server.timeout_s) as deadline, create(stream=True, **sent) as response:
        whole, streamed = [], False
        async for line in response.iter_lines():
            if not line.startswith("data:"):
                whole += [] if streamed else [line]
            elif (data := line.removeprefix("data:").strip()) == "[DONE]":
                yield DONE
                return
            elif data:
                chunk, streamed = _parsed(data), True
                if _has_news(chunk):  # a ping must not put the time-out off
                    deadline.reschedule(asyncio.get_running_loop().time() + server.timeout_s)
                yield chunk
        if not streamed:
            if "choices" not in (chunk := _parsed("\n".join(whole))):
                raise _Unfit("sent JSON that holds no answer. Check its url, which usually ends in /v1.")
            yield chunk
            yield DONE


def _parsed(text: str) -> Json:
    try:
        chunk = dict(json.loads(text))
    except (ValueError, TypeError):
        if text.lstrip().startswith("<"):
            raise _Unfit(
                "sent a web page, perhaps one to log in, in place of an answer. Check its url and key."
            ) from None
        raise _Unfit("sent something that is not an answer in OpenAI's form. Check its url.") from None
    if error := chunk.get("error"):
        raise _Reported(error)
    return chunk


def _has_news(chunk: Json) -> bool:
    deltas = (each.get("delta") or {} for each in chunk.get("choices") or ())
    return any(value for delta in deltas for name, value in delta.items() if name != "role")


def _learn(error: openai.APIStatusError, server: Server, body: Json) -> bool:
    """Whether it names a setting that the model does not take. OpenAI's reasoning models refuse several."""
    if error.status_code not in (400, 422) or not _REFUSES.search(error.message):
        return False
    named = {name for name in _OPTIONAL if name in body and re.search(rf"\b{name}\b", error.message)}
    named -= set() if "max_completion_tokens" in error.message else {"max_tokens"}
    sent = json.loads(error.request.content).keys()  # another request may have learnt it meanwhile
    _refused[server] |= named
    return bool(named & sent)


def _pause(error: openai.APIStatusError, tries: int) -> float | None:
    """In seconds, or None if asking again would not help."""
    passing = error.status_code in _BUSY or (error.status_code in _FAILING and tries < _MOST_TRIES_IF_FAILING)
    if not passing or error.code == "insufficient_quota":
        return None
    stated = error.response.headers.get("retry-after", "")
    with suppress(ValueError):
        seconds = float(stated) if stated[:1].isdigit() else parsedate_to_datetime(stated).timestamp() - time.time()
        return max(seconds, 0.1)
    return min(2 ** (tries - 1), _LONGEST_PAUSE_S) * random.uniform(1, 1.3)  # so that a batch's cells spread out


def _explain(error: Exception, server: Server, begun: bool, key: str) -> str:
    message = getattr(error, "body", None)
    message = str((message.get("message") or message.get("detail") if isinstance(message, dict) else message) or error)
    for secret, name in ((key, "[the key]"), (urlsplit(server.url).netloc, "[the server]")):
        message = message.replace(secret, name) if secret else message
    message = first_line(Exception(message))[:400]
    match error:
        case _Unfit():
            return str(error)
        case openai.RateLimitError() if error.code == "insufficient_quota":
            return f"says that the account is out of credit (HTTP 429): {message}."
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
            extended = server.api == "vllm" and error.status_code in (400, 422)
            other = """ With api = "openai", none of vLLM's own fields are sent.""" if extended else ""
            other = " Lower the budget, or send fewer pictures." if error.status_code == 413 else other
            return f"refused the request (HTTP {error.status_code}): {message}.{other}"
        case _ if "Timeout" in type(error).__name__:
            return f"sent nothing for {server.timeout_s:g} s. Retry, or raise timeout_s in the settings."
        case openai.APIConnectionError() if not begun:
            return "cannot be reached. Check that it is running, and its url in the settings."
        case _Reported():
            return f"failed in mid-answer: {message}. Retry."
    return (
        "broke off in mid-answer. Retry." if begun else f"could not be asked ({type(error).__name__}). Check the key."
    )
