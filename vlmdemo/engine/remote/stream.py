"""Sends a request to a server and streams its reply, with retries. Each way that it can fail becomes a UserError.

The connection runs on an asyncio loop in a thread of its own, because only cancelling a task lets go of a connection
that is waiting. What arrives is handed to the caller's thread through a queue.
"""

import asyncio
import json
import os
import random
import re
import threading
import time
from collections.abc import AsyncIterator, Generator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import openai

from vlmdemo.core.errors import ModelUnable, ServerFailure, UserError, first_line
from vlmdemo.core.notes import Note
from vlmdemo.core.settings import Server
from vlmdemo.engine.answer import Progress
from vlmdemo.engine.background import POLL_S
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.engine.checkpoints.client import make_async_client
from vlmdemo.engine.remote.refusals import drop_refused, note_refused, record_refusal

Json = dict[str, Any]

_END_MARK: Json = {"done": True}  # The chunk that stands for the protocol's [DONE] line.

_BUSY_STATUSES = (429, 503, 529)  # These are retried until the pauses would exceed `Server.timeout_s`.
_FAILING_STATUSES = (500, 502, 504)
_INVALID_REQUEST_STATUSES = (400, 422)
_TOO_LARGE_STATUS = 413
_MAX_ATTEMPTS_IF_FAILING = 3
_MIN_PAUSE_S = 0.1
_MAX_BACKOFF_S = 20
_MAX_QUOTED_CHARS = 400


class Arrival(NamedTuple):
    """Something from the connection, with the `perf_counter` time at which it came."""

    time: float
    # A chunk of the reply; a Progress, after which the request is sent or sent again; a Note for the answer; or None
    # if nothing has come for a while.
    item: Json | Progress | Note | None


class BadRequest(UserError):
    """The server answered HTTP 400, for another reason than the schema or its content filter."""


class _Failure(NamedTuple):
    """An error as it goes through the queue. It is only text, so that no traceback can carry the key into a log."""

    error_type: type[UserError]
    description: str  # Words that follow "The server of MODEL".


class _ErrorChunk(Exception):
    """The server sent an error in place of a chunk."""

    def __init__(self, body: object) -> None:
        self.body = body


class _NotAnAnswer(Exception):
    """The reply is not in OpenAI's form. The message follows "The server of MODEL"."""


_ArrivalQueue = SimpleQueue[Arrival | _Failure | None]  # None ends a reply that was complete.


def stream_reply(checkpoint: Checkpoint, body: Json) -> Generator[Arrival, None, None]:
    """Send the request, and yield what arrives. Closing the generator closes the connection."""
    assert checkpoint.server is not None
    queue: _ArrivalQueue = SimpleQueue()
    loop = asyncio.new_event_loop()
    task = loop.create_task(_fill_queue(queue, checkpoint.server, body))

    def run_loop() -> None:
        with suppress(asyncio.CancelledError):
            loop.run_until_complete(task)
        loop.run_until_complete(loop.shutdown_asyncgens())

    thread = threading.Thread(target=run_loop, daemon=True)
    thread.start()
    try:
        while True:
            try:
                arrival = queue.get(timeout=POLL_S)
            except Empty:
                arrival = Arrival(time.perf_counter(), None)
            if arrival is None:
                return
            if isinstance(arrival, _Failure):
                raise arrival.error_type(f"The server of {checkpoint.id} {arrival.description}")
            yield arrival
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()
        loop.close()


async def _fill_queue(queue: _ArrivalQueue, server: Server, body: Json) -> None:
    """Put the reply's arrivals in the queue, and then None or a `_Failure`."""
    key = os.environ.get(server.key_env, "").strip()
    if server.key_env and not key:
        queue.put(_Failure(UserError, f"needs a key, and {server.key_env} is not set. Set it, and start again."))
        return

    has_answer_begun = False
    try:
        async with make_async_client(server.url, key) as client:
            async for item in _request_with_retries(client, server, body):
                if isinstance(item, dict):
                    has_answer_begun = True
                queue.put(Arrival(time.perf_counter(), item))
        for note in note_refused(server, body):
            queue.put(Arrival(time.perf_counter(), note))
        queue.put(None)
    except Exception as error:
        queue.put(_Failure(_choose_error_type(error), _describe_error(error, server, key, has_answer_begun)))


async def _request_with_retries(
    client: openai.AsyncOpenAI, server: Server, body: Json
) -> AsyncIterator[Json | Progress]:
    """Yield a Progress before each attempt and each pause, and then the reply's chunks."""
    # Looking this up imports much, so it is done before the first Progress starts the answer's clock.
    create_completion = client.chat.completions.with_streaming_response.create
    total_pause_s = 0.0
    for attempt in count(start=1):
        yield Progress("Waiting for the server")
        sent_body = drop_refused(server, body)
        try:
            async for chunk in _request_once(create_completion, server, sent_body):
                yield chunk
            return
        except openai.APIStatusError as error:
            if error.status_code in _INVALID_REQUEST_STATUSES and record_refusal(server, sent_body, error.message):
                continue
            pause_s = _choose_pause_s(error, attempt)
            if pause_s is None or total_pause_s + pause_s > server.timeout_s:
                raise
            total_pause_s += pause_s
            yield Progress("The server is busy", detail=f"asking again in {pause_s:.0f} s")
            await asyncio.sleep(pause_s)


async def _request_once(create_completion: Any, server: Server, body: Json) -> AsyncIterator[Json]:
    """Send the request once, and yield the reply's chunks. A reply that is not streamed becomes a single chunk.

    The server-sent events are read here, because the client's own stream hides the end mark and takes a login page
    for an empty answer.
    """
    async with asyncio.timeout(server.timeout_s) as timeout, create_completion(stream=True, **body) as response:
        is_streamed = False
        plain_lines = []
        async for line in response.iter_lines():
            if not line.startswith("data:"):
                if not is_streamed:
                    plain_lines.append(line)
                continue
            data = line.removeprefix("data:").strip()
            if data == "[DONE]":
                yield _END_MARK
                return
            if data:
                is_streamed = True
                chunk = _parse_chunk(data)
                if _has_content(chunk):  # A ping must not put the timeout off.
                    timeout.reschedule(asyncio.get_running_loop().time() + server.timeout_s)
                yield chunk
        if not is_streamed:
            chunk = _parse_chunk("\n".join(plain_lines))
            if "choices" not in chunk:
                raise _NotAnAnswer("sent JSON that holds no answer. Check its url, which usually ends in /v1.")
            yield chunk
            yield _END_MARK


def _parse_chunk(text: str) -> Json:
    try:
        chunk = dict(json.loads(text))
    except (ValueError, TypeError):
        if text.lstrip().startswith("<"):
            problem = "sent a web page, perhaps one to log in, in place of an answer. Check its url and key."
        else:
            problem = "sent something that is not an answer in OpenAI's form. Check its url."
        raise _NotAnAnswer(problem) from None
    if chunk.get("error"):
        raise _ErrorChunk(chunk["error"])
    return chunk


def _has_content(chunk: Json) -> bool:
    """Return whether the chunk adds anything to the answer, other than the speaker's role."""
    for choice in chunk.get("choices") or ():
        delta = choice.get("delta") or {}
        if any(value for name, value in delta.items() if name != "role"):
            return True
    return False


# Errors


def _choose_pause_s(error: openai.APIStatusError, attempt: int) -> float | None:
    """Return how long to wait before the next attempt, or None if asking again would not help."""
    is_busy = error.status_code in _BUSY_STATUSES
    may_recover = error.status_code in _FAILING_STATUSES and attempt < _MAX_ATTEMPTS_IF_FAILING
    if not (is_busy or may_recover) or error.code == "insufficient_quota":
        return None
    requested_s = _parse_retry_after(error.response.headers.get("retry-after", ""))
    if requested_s is not None:
        return max(requested_s, _MIN_PAUSE_S)
    backoff_s = min(2 ** (attempt - 1), _MAX_BACKOFF_S)
    return backoff_s * random.uniform(1, 1.3)  # The jitter spreads out the retries of concurrent requests.


def _parse_retry_after(header: str) -> float | None:
    """Return the seconds that a Retry-After header asks for, as a number or as a date. Return None if it is neither."""
    try:
        if header[:1].isdigit():
            return float(header)
        return parsedate_to_datetime(header).timestamp() - time.time()
    except ValueError:
        return None


def _choose_error_type(error: Exception) -> type[UserError]:
    if not isinstance(error, openai.BadRequestError):
        return ServerFailure
    is_schema_or_content_refused = re.search("response_format|content_filter", str(error))
    return ModelUnable if is_schema_or_content_refused else BadRequest


def _describe_error(error: Exception, server: Server, key: str, has_answer_begun: bool) -> str:
    """Return what went wrong and what the user can do, in words that follow "The server of MODEL"."""
    if isinstance(error, _NotAnAnswer):
        return str(error)
    if isinstance(error, openai.APIStatusError):
        return _describe_http_error(error, server, key)
    if "Timeout" in type(error).__name__:  # asyncio, OpenAI's client and its HTTP library each have their own.
        return f"sent nothing for {server.timeout_s:g} s. Retry, or raise timeout_s in the settings."
    if isinstance(error, _ErrorChunk):
        return f"failed in mid-answer: {_quote_error(error, server, key)}. Retry."
    if has_answer_begun:
        return "broke off in mid-answer. Retry."
    if isinstance(error, openai.APIConnectionError):
        return "cannot be reached. Check that it is running, and its url in the settings."
    return f"could not be asked ({type(error).__name__}). Check the key."


def _describe_http_error(error: openai.APIStatusError, server: Server, key: str) -> str:
    """Return what an HTTP error means and what the user can do, in words that follow "The server of MODEL"."""
    quote = _quote_error(error, server, key)
    match error:
        case openai.RateLimitError() if error.code == "insufficient_quota":
            return f"says that the account is out of credit (HTTP 429): {quote}."
        case openai.RateLimitError():
            retry_after = error.response.headers.get("retry-after", "")
            wait = f"{retry_after} s" if retry_after.isdecimal() else "a moment"
            return f"has too many requests (HTTP 429). Retry in {wait}."
        case openai.AuthenticationError() | openai.PermissionDeniedError():
            if key:
                return f"refused the key. Check the key in {server.key_env}."
            return "asks for a key. Name the variable that holds one in key_env."
        case openai.NotFoundError():
            return f"does not know the model {server.served_as} (HTTP 404). Check url and served_as in the settings."
        case openai.InternalServerError():
            return f"failed (HTTP {error.status_code}): {quote}. Retry."

    description = f"refused the request (HTTP {error.status_code}): {quote}."
    if error.status_code == _TOO_LARGE_STATUS:
        return f"{description} Lower the budget, or send fewer pictures."
    if error.status_code in _INVALID_REQUEST_STATUSES and server.api == "vllm":
        return f"""{description} With api = "openai", none of vLLM's own fields are sent."""
    return description


def _quote_error(error: openai.APIStatusError | _ErrorChunk, server: Server, key: str) -> str:
    """Return the first line of the server's own message, with the key and the server's host masked."""
    detail = error.body
    if isinstance(detail, dict):
        detail = detail.get("message") or detail.get("detail")
    message = str(detail or error)
    if key:
        message = message.replace(key, "[the key]")
    if host := urlsplit(server.url).netloc:
        message = message.replace(host, "[the server]")
    masked_error = Exception(message)
    return first_line(masked_error)[:_MAX_QUOTED_CHARS]
