"""Sends a request to a server and streams its reply, with retries. Each way that it can fail becomes a UserError.

All connections run on one asyncio loop in a thread of its own, because only cancelling a task lets go of a connection
that is waiting. What arrives is handed to the caller's thread through a queue.
"""

import asyncio
import json
import os
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Generator
from contextlib import aclosing
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import openai

from vlmdemo.core.errors import UserError
from vlmdemo.core.notes import Note
from vlmdemo.core.settings import Server
from vlmdemo.engine.answer import Progress
from vlmdemo.engine.background import POLL_S
from vlmdemo.engine.checkpoints import Checkpoint, outages
from vlmdemo.engine.checkpoints.client import make_async_client
from vlmdemo.engine.remote.failures import (
    INVALID_REQUEST_STATUSES,
    ConnectionLost,
    ErrorChunk,
    Failure,
    NotAnAnswer,
    explain_error,
)
from vlmdemo.engine.remote.refusals import drop_refused, note_refused, record_refusal
from vlmdemo.engine.remote.retries import Retries

Json = dict[str, Any]

_END_MARK: Json = {"done": True}  # The chunk that stands for the protocol's [DONE] line.


class Arrival(NamedTuple):
    """Something from the connection, with the `perf_counter` time at which it came."""

    time: float
    # A chunk of the reply; a Progress, after which the request is sent or sent again; a Note for the answer; or None
    # if nothing has come for a while.
    item: Json | Progress | Note | None


_ArrivalQueue = SimpleQueue[Arrival | Failure | None]  # None ends a reply that was complete.


class _Connections:
    """The loop's thread, and a client for each address and key, since making one costs more than a request does."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.get_client = cache(make_async_client)  # Only the loop's thread may call it.
        threading.Thread(target=self.loop.run_forever, daemon=True, name="vlmdemo-connections").start()


_connections_by_process: dict[int, _Connections] = {}  # A forked child has neither its parent's thread nor its sockets.
_connections_lock = threading.Lock()


def _get_connections() -> _Connections:
    process_id = os.getpid()
    with _connections_lock:
        if process_id not in _connections_by_process:
            _connections_by_process[process_id] = _Connections()
        return _connections_by_process[process_id]


def stream_reply(checkpoint: Checkpoint, body: Json) -> Generator[Arrival, None, None]:
    """Send the request, and yield what arrives. Closing the generator closes the connection."""
    assert checkpoint.server is not None
    queue: _ArrivalQueue = SimpleQueue()
    task = asyncio.run_coroutine_threadsafe(_fill_queue(queue, checkpoint.server, body), _get_connections().loop)
    try:
        while True:
            try:
                arrival = queue.get(timeout=POLL_S)
            except Empty:
                arrival = Arrival(time.perf_counter(), None)
            if arrival is None:
                return
            if isinstance(arrival, Failure):
                raise arrival.error_type(f"The server of {checkpoint.id} {arrival.description}")
            yield arrival
    finally:
        task.cancel()


async def _fill_queue(queue: _ArrivalQueue, server: Server, body: Json) -> None:
    """Put the reply's arrivals in the queue, and then None or a `Failure`."""
    key = os.environ.get(server.key_env, "").strip()
    if server.key_env and not key:
        queue.put(Failure(UserError, f"needs a key, and {server.key_env} is not set. Set it, and start again."))
        return

    try:
        client = _get_connections().get_client(server.url, key)
        async for item in _request_with_retries(client, server, body):
            queue.put(Arrival(time.perf_counter(), item))
        for note in note_refused(server, body):
            queue.put(Arrival(time.perf_counter(), note))
        queue.put(None)
    except Exception as error:
        queue.put(explain_error(error, server, key, body))


async def _request_with_retries(
    client: openai.AsyncOpenAI, server: Server, body: Json
) -> AsyncIterator[Json | Progress]:
    """Yield a Progress before each attempt and each pause, and then the reply's chunks."""
    # Looking this up imports much, so it is done before the first Progress starts the answer's clock.
    create_completion = client.chat.completions.with_streaming_response.create
    retries = Retries(server)
    while True:
        yield Progress("Waiting for the server")
        sent_body = drop_refused(server, body)
        try:
            async for chunk in _request_once(create_completion, server, sent_body):
                yield chunk
            return
        except (openai.APIStatusError, openai.APIConnectionError) as error:  # Neither comes once a chunk has.
            is_invalid = isinstance(error, openai.APIStatusError) and error.status_code in INVALID_REQUEST_STATUSES
            if is_invalid and record_refusal(server, sent_body, error.message):
                continue
            pause = retries.choose_pause(error)
            if pause is None:
                raise
        yield pause.progress
        await asyncio.sleep(pause.seconds)


async def _request_once(create_completion: Any, server: Server, body: Json) -> AsyncIterator[Json]:
    """Send the request once, and yield the reply's chunks. A reply that is not streamed becomes a single chunk.

    The server-sent events are read here, because the client's own stream hides the end mark and takes a login page
    for an empty answer.
    """
    # The client takes milliseconds to check its arguments against their types, but sends `extra_body` as it is.
    fields = dict(body)
    fields |= fields.pop("extra_body", {})
    request = create_completion(model=body["model"], messages=[], stream=True, extra_body=fields)
    async with (
        asyncio.timeout(server.timeout_s) as timeout,
        request as response,
        aclosing(_read_lines(response)) as lines,
    ):
        outages.record_answer(server)
        is_streamed = False
        plain_lines = []
        async for line in lines:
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
                raise NotAnAnswer("sent JSON that holds no answer. Check its url, which usually ends in /v1.")
            yield chunk
            yield _END_MARK


async def _read_lines(response: Any) -> AsyncGenerator[str, None]:
    try:
        async for line in response.iter_lines():
            yield line
    except Exception:  # The classes are those of the client's HTTP library, which differs between its releases.
        raise ConnectionLost from None


def _parse_chunk(text: str) -> Json:
    try:
        chunk = dict(json.loads(text))
    except (ValueError, TypeError):
        if text.lstrip().startswith("<"):
            problem = "sent a web page, perhaps one to log in, in place of an answer. Check its url and key."
        else:
            problem = "sent something that is not an answer in OpenAI's form. Check its url."
        raise NotAnAnswer(problem) from None
    if chunk.get("error"):
        raise ErrorChunk(chunk["error"])
    return chunk


def _has_content(chunk: Json) -> bool:
    """Return whether the chunk adds anything to the answer, other than the speaker's role."""
    for choice in chunk.get("choices") or ():
        delta = choice.get("delta") or {}
        if any(value for name, value in delta.items() if name != "role"):
            return True
    return False
