"""OpenAI's chat completions protocol: a request becomes a conversation, and its answer becomes chunks.

The HTTP side is in `ui/server/openai_routes.py`.
"""

import base64
import binascii
import json
import re
import secrets
import time
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel

from vlmdemo.api import calls
from vlmdemo.chat.column import Column
from vlmdemo.chat.conversation import Conversation
from vlmdemo.chat.exchange import Exchange
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import OPTIONS_BY_NAME, Options
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import CLOSE_REASONING
from vlmdemo.families.request import Turn

if TYPE_CHECKING:
    from vlmdemo.engine.engine import Engine

Json = dict[str, Any]

# The subtype becomes a file's suffix, so only a few letters and digits of it are taken.
_DATA_URL_PREFIX = re.compile(r"data:\w+/(?P<subtype>[a-z0-9]{1,8})?[^,]{0,100};base64,", re.IGNORECASE)
_ANY_OBJECT_SCHEMA = {"type": "object", "properties": {}, "additionalProperties": True}


class _Url(BaseModel):
    url: str


class _Part(BaseModel):
    type: Literal["text", "image_url", "video_url"]
    text: str = ""
    image_url: _Url | str = ""
    video_url: _Url | str = ""

    @property
    def url(self) -> str:
        value = self.image_url or self.video_url
        return value if isinstance(value, str) else value.url


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part] | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text for part in self.content if part.text)
        return self.content or ""

    @property
    def media_urls(self) -> list[str]:
        if isinstance(self.content, list):
            return [part.url for part in self.content if part.type != "text"]
        return []


class _Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json = {}


class CompletionRequest(BaseModel):
    """The body of a request. A field that has the name of an option sets that option."""

    model: str
    messages: list[_Message]
    stream: bool | None = False
    stream_options: Json | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    response_format: _Format | None = None
    # These are not supported, apart from n=1. Ignoring them would give a wrong answer, so they are refused.
    n: int | None = None
    tools: list[Any] | None = None
    logprobs: bool | None = None
    logit_bias: Json | None = None
    frequency_penalty: float | None = None
    # OpenAI's protocol does not have these.
    top_k: int | None = None
    budget: int | str = "auto"
    four_bit: bool | None = None
    task: str | None = None

    @property
    def stop_strings(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return [stop for stop in stops or [] if stop]


# From a request to a conversation.


def build_conversation(request: CompletionRequest, folder: Path, settings: Settings, visitor: str) -> Conversation:
    """Return a conversation in which the last message is asked, but not yet answered.

    Media are written to `folder`. `visitor` names who asks, since the engine keeps each visitor's caches apart.
    """
    _refuse_unsupported(request)
    *earlier_turns, question = _build_turns(request, folder, settings)
    column = Column(request.model, settings.four_bit if request.four_bit is None else request.four_bit)
    conversation = Conversation([column], _build_options(request, settings), visitor, earlier_turns)
    conversation.ask(question)
    return conversation


def _refuse_unsupported(request: CompletionRequest) -> None:
    for name in ("tools", "logprobs", "logit_bias", "frequency_penalty"):
        if getattr(request, name):
            raise UserError(f"This server does not take {name}. Leave it out.")
    if request.n and request.n > 1:
        raise UserError("This server does not take n above 1. Leave it out.")


def _build_turns(request: CompletionRequest, folder: Path, settings: Settings) -> list[Turn]:
    dialogue = [message for message in request.messages if message.role in ("user", "assistant")]
    if not dialogue or dialogue[-1].role != "user":
        raise UserError("The last message must be the user's.")
    if any(message.media_urls for message in request.messages if message.role != "user"):
        raise UserError("Only the user's messages may hold pictures.")
    turns = []
    for message in dialogue:
        if message.role == "user":
            paths = [_save_data_url(url, folder) for url in message.media_urls]
            task = request.task if message is dialogue[-1] else None
            turns.append(calls.build_question(message.text, paths, settings, task=task))
        else:
            turns.append(Turn.from_assistant(message.text))
    return turns


def _save_data_url(url: str, folder: Path) -> Path:
    prefix = _DATA_URL_PREFIX.match(url)
    if not prefix:
        raise UserError(
            "A picture must be a data URL, data:image/png;base64,... No address is fetched, and no path read."
        )
    number = len(list(folder.iterdir())) + 1
    suffix = prefix["subtype"] or "file"
    path = folder / f"input-{number}.{suffix}"
    try:
        path.write_bytes(base64.b64decode(url[prefix.end() :]))
    except (binascii.Error, ValueError):
        raise UserError("A picture's data URL is not valid base64.") from None
    return path


def _build_options(request: CompletionRequest, settings: Settings) -> Options:
    values = request.model_dump(include=set(OPTIONS_BY_NAME))
    if request.top_k is not None and request.top_k < 0:
        values["top_k"] = 0  # Clients of vLLM send -1 to turn top-k off.
    max_tokens = request.max_completion_tokens or request.max_tokens
    if max_tokens is not None:
        values["max_new_tokens"] = min(max_tokens, settings.max_answer_tokens)
    system_messages = [message for message in request.messages if message.role in ("system", "developer")]
    values["system"] = "\n\n".join(message.text for message in system_messages)
    schema = _get_answer_schema(request.response_format or _Format())
    if schema is not None:
        values["fields"] = json.dumps(schema)
    return calls.build_options(values)


def _get_answer_schema(response_format: _Format) -> Any:
    """Return the JSON Schema that the answer must fit, or None for free text."""
    if response_format.type == "json_object":
        return _ANY_OBJECT_SCHEMA
    if response_format.type == "json_schema":
        return response_format.json_schema.get("schema", {})
    return None


# From an answer to chunks.


def stream_chunks(
    request: CompletionRequest, conversation: Conversation, engine: "Engine"
) -> Generator[Json | None, None, None]:
    """Run the conversation, and yield its answer as chunks. A failure raises.

    A step that brings no new text yields None, so that the caller can notice a client that has hung up. The last chunk
    has the finish reason, the usage and the marks.
    """
    stops = request.stop_strings
    chunker = _Chunker(request.model)
    exchange = conversation.threads[0][-1]
    answer = exchange.answer
    has_hit_stop = False
    with closing(conversation.run(engine)) as steps:
        for _ in steps:
            text = answer.text
            has_hit_stop = any(stop in text for stop in stops)
            if has_hit_stop:
                break
            content = _hold_back_partial_marker(text, stops)
            # Once the closing tag is whole, it and the whitespace before it are removed from `answer.reasoning`.
            # So neither is sent early, since sent text cannot be taken back.
            reasoning = _hold_back_partial_marker(answer.reasoning, [CLOSE_REASONING]).rstrip()
            yield chunker.make_chunk(content, reasoning)
    if exchange.error:
        error_type = exchange.error_type or UserError  # The type decides the HTTP status.
        raise error_type(exchange.error)
    finish_reason = "stop" if has_hit_stop or answer.finish == "stop" else "length"
    last_chunk = chunker.make_chunk(_cut_at_first_stop(answer.text, stops), answer.reasoning, finish_reason)
    assert last_chunk
    yield last_chunk | _make_closing_fields(exchange)


class _Chunker:
    """Turns the growing text and reasoning of one answer into chunks, each of which holds only what is new."""

    def __init__(self, model: str) -> None:
        self._header = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": model,
        }
        self._sent_content_chars = 0
        self._sent_reasoning_chars = 0

    def make_chunk(self, content: str, reasoning: str, finish_reason: str | None = None) -> Json | None:
        """Return the next chunk, given all the text so far. Return None if there is nothing to send."""
        new_content = content[self._sent_content_chars :]
        new_reasoning = reasoning[self._sent_reasoning_chars :]
        if not (new_content or new_reasoning or finish_reason):
            return None
        delta = {}
        if not (self._sent_content_chars or self._sent_reasoning_chars):
            delta["role"] = "assistant"
        if new_content:
            delta["content"] = new_content
        if new_reasoning:
            delta["reasoning_content"] = new_reasoning
        self._sent_content_chars += len(new_content)
        self._sent_reasoning_chars += len(new_reasoning)
        return self._header | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def _cut_at_first_stop(text: str, stops: Sequence[str]) -> str:
    positions = [text.index(stop) for stop in stops if stop in text]
    return text[: min(positions, default=len(text))]


def _hold_back_partial_marker(text: str, markers: Sequence[str]) -> str:
    """Return the text without an ending that may turn out to be the start of one of the markers."""
    held_chars = 0
    for marker in markers:
        longest_partial = min(len(marker) - 1, len(text))
        for length in range(1, longest_partial + 1):
            if text.endswith(marker[:length]):
                held_chars = max(held_chars, length)
    return text[: len(text) - held_chars]


def _make_closing_fields(exchange: Exchange) -> Json:
    """Return what only the last chunk has: OpenAI's `usage`, and our own `marks` and `notes`."""
    answer = exchange.answer
    started = answer.started
    assert started
    return {
        "usage": {
            "prompt_tokens": started.prompt_tokens,
            "completion_tokens": answer.length,
            "total_tokens": started.prompt_tokens + answer.length,
            "prompt_tokens_details": {"cached_tokens": started.reused_tokens},
        },
        "marks": [mark.to_record() for mark in exchange.marks],
        "notes": [str(note) for note in started.notes],
    }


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
