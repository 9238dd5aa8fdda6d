"""OpenAI's chat completions: a request as a conversation, and its answer as chunks."""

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
from vlmdemo.core.settings import Settings
from vlmdemo.families.request import Turn

if TYPE_CHECKING:
    from vlmdemo.engine.engine import Engine

Json = dict[str, Any]

_DATA_URL = re.compile(r"data:\w+/([a-z0-9]{1,8})?[^,]{0,100};base64,", re.IGNORECASE)
_ANY_OBJECT = {"type": "object", "properties": {}, "additionalProperties": True}


class _Url(BaseModel):
    url: str


class _Part(BaseModel):
    type: Literal["text", "image_url", "video_url"]
    text: str = ""
    image_url: _Url | str = ""
    video_url: _Url | str = ""


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part] | None = None

    @property
    def text(self) -> str:
        parts = self.content
        return "\n".join(each.text for each in parts if each.text) if isinstance(parts, list) else parts or ""

    @property
    def urls(self) -> list[str]:
        parts = self.content if isinstance(self.content, list) else ()
        given = (each.image_url or each.video_url for each in parts if each.type != "text")
        return [each if isinstance(each, str) else each.url for each in given]


class _Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json = {}


class CompletionRequest(BaseModel):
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
    # These would change the answer, so they are refused and not ignored.
    n: int | None = None
    tools: list[Any] | None = None
    logprobs: bool | None = None
    logit_bias: Json | None = None
    frequency_penalty: float | None = None
    # Not OpenAI's.
    top_k: int | None = None
    budget: int | str = "auto"
    four_bit: bool | None = None
    task: str | None = None


def build_conversation(asked: CompletionRequest, folder: Path, settings: Settings, visitor: str) -> Conversation:
    """With its question asked. Pictures are written to `folder`."""
    lacking = [name for name in ("tools", "logprobs", "logit_bias", "frequency_penalty") if getattr(asked, name)]
    if lacking := lacking + (["n above 1"] if (asked.n or 1) > 1 else []):
        raise UserError(f"This server does not take {lacking[0]}. Leave it out.")
    talk = [each for each in asked.messages if each.role in ("user", "assistant")]
    if not talk or talk[-1].role != "user":
        raise UserError("The last message must be the user's.")
    if any(each.urls for each in asked.messages if each.role != "user"):
        raise UserError("Only the user's messages may hold pictures.")
    turns = [
        calls.question(
            each.text,
            [_written(url, folder) for url in each.urls],
            settings,
            task=asked.task if each is talk[-1] else None,
        )
        if each.role == "user"
        else Turn.from_assistant(each.text)
        for each in talk
    ]
    shape, length = asked.response_format or _Format(), asked.max_completion_tokens or asked.max_tokens
    schema = {"json_object": _ANY_OBJECT, "json_schema": shape.json_schema.get("schema", {})}.get(shape.type)
    given = asked.model_dump(include={"budget", "temperature", "top_p", "presence_penalty", "seed"}) | {
        "top_k": asked.top_k and max(asked.top_k, 0),
        "max_new_tokens": length and min(length, settings.max_answer_tokens),
        "system": "\n\n".join(each.text for each in asked.messages if each.role in ("system", "developer")),
        "fields": "" if schema is None else json.dumps(schema),
    }
    column = Column(asked.model, settings.four_bit if asked.four_bit is None else asked.four_bit)
    conversation = Conversation([column], calls.options_of(given), visitor, turns[:-1])
    conversation.ask(turns[-1])
    return conversation


def _written(url: str, folder: Path) -> Path:
    if not (found := _DATA_URL.match(url)):
        raise UserError(
            "A picture must be a data URL, data:image/png;base64,... No address is fetched, and no path read."
        )
    path = folder / f"input-{len(list(folder.iterdir())) + 1}.{found[1] or 'file'}"
    try:
        path.write_bytes(base64.b64decode(url[found.end() :]))
    except (binascii.Error, ValueError):
        raise UserError("A picture's data URL is not valid base64.") from None
    return path


def stream_chunks(
    asked: CompletionRequest, conversation: Conversation, engine: "Engine"
) -> Generator[Json | None, None, None]:
    """None while there is nothing new. The last has the finish, the usage and the marks. A failure raises."""
    stops = list(filter(None, [asked.stop] if isinstance(asked.stop, str) else asked.stop or ()))
    head = {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion.chunk",
        "created": int(time.time()),
        "model": asked.model,
    }
    exchange, sent, stopped = conversation.threads[0][-1], {"content": 0, "reasoning_content": 0}, False
    answer = exchange.answer

    def chunk(content: str, reasoning: str, finish: str | None = None) -> Json | None:
        texts = {"content": content, "reasoning_content": reasoning}
        delta = {name: text[sent[name] :] for name, text in texts.items() if text[sent[name] :]}
        if not (delta or finish):
            return None
        role = {} if any(sent.values()) else {"role": "assistant"}
        sent.update({name: max(len(text), sent[name]) for name, text in texts.items()})
        return head | {"choices": [{"index": 0, "delta": role | delta, "finish_reason": finish}]}

    with closing(conversation.run(engine)) as steps:
        for _ in steps:
            text, stopped = _before(answer.text, stops)
            if stopped:
                break
            yield chunk(_settled(text, stops), _settled(answer.reasoning, ["</think>"]).rstrip())
    if exchange.error:
        raise (exchange.error_type or UserError)(exchange.error)
    last = chunk(
        _before(answer.text, stops)[0], answer.reasoning, "stop" if stopped or answer.finish == "stop" else "length"
    )
    assert last
    yield last | _figures(exchange)


def _before(text: str, stops: Sequence[str]) -> tuple[str, bool]:
    end = min((at for stop in stops if (at := text.find(stop)) >= 0), default=None)
    return text[:end], end is not None


def _settled(text: str, marks: Sequence[str]) -> str:
    """Without an ending that may turn out to begin one of the marks."""
    begun = (size for mark in marks for size in range(1, min(len(mark), len(text) + 1)) if text.endswith(mark[:size]))
    return text[: len(text) - max(begun, default=0)]


def _figures(exchange: Exchange) -> Json:
    answer, started = exchange.answer, exchange.answer.started
    assert started
    usage: Json = {"prompt_tokens": started.prompt_tokens, "completion_tokens": answer.length}
    usage |= {"total_tokens": sum(usage.values()), "prompt_tokens_details": {"cached_tokens": started.reused_tokens}}
    return {
        "usage": usage,
        "marks": [mark.to_record() for mark in exchange.marks],
        "notes": list(map(str, started.notes)),
    }


def join_chunks(parts: Sequence[Json]) -> Json:
    """The reply that is not streamed."""
    deltas, last = [each["choices"][0]["delta"] for each in parts], parts[-1]
    content, reasoning = ("".join(each.get(name, "") for each in deltas) for name in ("content", "reasoning_content"))
    message = {"role": "assistant", "content": content} | ({"reasoning_content": reasoning} if reasoning else {})
    choice = {"index": 0, "message": message, "finish_reason": last["choices"][0]["finish_reason"]}
    return last | {"object": "chat.completion", "choices": [choice]}
