"""The reply in OpenAI's chat completions protocol: an answer becomes chunks, or one object that joins them."""

import secrets
import time
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from vlmdemo.api.completions import CompletionRequest, Json
from vlmdemo.chat.conversation import Conversation
from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.record import explain_lone_tag
from vlmdemo.core.errors import UserError
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.checkpoints.preprocessing import load_prompter
from vlmdemo.engine.text_stream import AnswerReader, MarkerFinder
from vlmdemo.families.request import Request

if TYPE_CHECKING:
    from vlmdemo.engine.engine import Engine


def stream_chunks(
    request: CompletionRequest, conversation: Conversation, engine: "Engine"
) -> Generator[Json | None, None, None]:
    """Run the conversation, and yield its answer as chunks. A failure raises.

    A step that brings no new text yields None, so that the caller can notice a client that has hung up. The last chunk
    has the finish reason, the usage and the marks. If the request is not streamed, it is the only chunk.
    """
    chunker = _Chunker(request.model)
    exchange = conversation.threads[0][-1]
    reader = AnswerReader(exchange.answer)
    stop_finder = MarkerFinder(request.stop_strings)
    with closing(conversation.run(engine)) as steps:
        for _ in steps:
            if exchange.error:
                break
            new = reader.read_new()
            content, _after_stop = stop_finder.add(new.text)
            yield chunker.make_chunk(content, new.reasoning) if request.stream else None
            if stop_finder.is_found:
                break
    if exchange.error:
        error_type = exchange.error_type or UserError  # The type decides the HTTP status.
        raise error_type(exchange.error)
    reply = exchange.answer.reply
    content, reasoning = stop_finder.held_back, ""
    if not request.stream:  # Nothing has been sent, so even reasoning that had no opening tag can be set apart.
        stop_finder = MarkerFinder(request.stop_strings)
        content = stop_finder.add(reply.text)[0] + stop_finder.held_back
        reasoning = reply.reasoning
    finish_reason = "stop" if stop_finder.is_found or exchange.answer.finish == "stop" else "length"
    last_chunk = chunker.make_chunk(content, reasoning, finish_reason)
    assert last_chunk
    yield last_chunk | _make_closing_fields(request, exchange)


class _Chunker:
    """Wraps the pieces of one answer in chunks."""

    def __init__(self, model: str) -> None:
        self._header = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": model,
        }
        self._is_first = True

    def make_chunk(self, content: str, reasoning: str, finish_reason: str | None = None) -> Json | None:
        """Return the chunk for this new text, or None if there is nothing to send."""
        if not (content or reasoning or finish_reason):
            return None
        delta = {}
        if self._is_first:
            delta["role"] = "assistant"
            self._is_first = False
        if content:
            delta["content"] = content
        if reasoning:
            delta["reasoning_content"] = reasoning
        return self._header | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def _make_closing_fields(request: CompletionRequest, exchange: Exchange) -> Json:
    """Return what only the last chunk has: OpenAI's `usage`, and our own `marks`, `moments` and `notes`."""
    answer = exchange.answer
    started = answer.started
    assert started and exchange.request
    notes = [str(note) for note in started.notes] + request.explain_unused_fields()
    if lone_tag_note := explain_lone_tag(answer):
        notes.append(lone_tag_note)
    if _has_moved_media(exchange.request):
        notes.append("This model's chat template puts the pictures before the text, and not where they were sent.")
    return {
        "usage": {
            "prompt_tokens": started.prompt_tokens,
            "completion_tokens": answer.length,
            "total_tokens": started.prompt_tokens + answer.length,
            "prompt_tokens_details": {"cached_tokens": started.reused_tokens},
        },
        "marks": [mark.to_record() for mark in exchange.marks],
        **({"moments": [list(moment) for moment in answer.scan.moments]} if answer.scan else {}),
        "notes": notes,
    }


def _has_moved_media(request: Request) -> bool:
    """Return whether the model's chat template is known to have moved a picture in front of a text."""
    if all(turn.leading_media == turn.media for turn in request.turns):
        return False
    checkpoint = resolve(request.model)
    if checkpoint.server and not checkpoint.family.writes_prompt:  # Only the server knows its template.
        return False
    return load_prompter(checkpoint).moves_media_to_front


def join_chunks(chunks: Sequence[Json]) -> Json:
    """Return the reply to a request that is not streamed, from all the chunks of its answer."""
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    message = {"role": "assistant", "content": "".join(delta.get("content", "") for delta in deltas)}
    reasoning = "".join(delta.get("reasoning_content", "") for delta in deltas)
    if reasoning:
        message["reasoning_content"] = reasoning
    last_chunk = chunks[-1]
    choice = {"index": 0, "message": message, "finish_reason": last_chunk["choices"][0]["finish_reason"]}
    return last_chunk | {"object": "chat.completion", "choices": [choice]}
