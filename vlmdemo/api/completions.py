"""The request in OpenAI's chat completions protocol, which becomes a conversation.

`messages.py` reads its messages, and `chunks.py` writes the reply. The HTTP side is in `ui/server/openai_routes.py`.
"""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from vlmdemo.api import calls
from vlmdemo.api.messages import ChatMessage, build_turns
from vlmdemo.chat.column import Column
from vlmdemo.chat.conversation import Conversation
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import OPTIONS_BY_NAME, Options
from vlmdemo.core.settings import Settings

Json = dict[str, Any]

_ANY_OBJECT_SCHEMA = {"type": "object", "properties": {}, "additionalProperties": True}
_UNSET = -1  # Clients of llama.cpp and vLLM send this for no limit, no top-k and a random seed.

# Settings of OpenAI, vLLM and llama.cpp that we do not have, each with the value that turns it off. To ignore any
# other value would give another answer than the caller asked for, so it is refused.
_UNSUPPORTED_SETTINGS: Json = {
    "bad_words": [],
    "best_of": 1,
    "frequency_penalty": 0,
    "grammar": "",
    "guided_choice": [],
    "guided_grammar": "",
    "guided_json": {},
    "guided_regex": "",
    "ignore_eos": False,
    "logit_bias": {},
    "logprobs": False,
    "min_p": 0,
    "min_tokens": 0,
    "mirostat": 0,
    "repeat_penalty": 1,
    "repetition_penalty": 1,
    "stop_token_ids": [],
    "structured_outputs": {},
    "typical_p": 1,
    "use_beam_search": False,
}
# These have no bearing on an answer. Any other field that we do not know gets a note.
_BOOKKEEPING_FIELDS = {
    "metadata", "parallel_tool_calls", "prompt_cache_key", "safety_identifier", "service_tier", "store", "user",
}  # fmt: skip


class _Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json = {}


class CompletionRequest(BaseModel):
    """The body of a request. A field that has the name of an option sets that option."""

    model_config = ConfigDict(extra="allow")

    model: str
    messages: list[ChatMessage]
    stream: bool | None = False
    stream_options: Json | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    seed: int | None = None
    box_format: str | None = None  # Our own addition, for the `marks` of the reply.
    frames: int | None = None  # Our own addition: how many frames of a video the model gets.
    stop: str | list[str] | None = None
    response_format: _Format | None = None
    n: int | None = None
    # Tools may be offered, but none is ever called. The last two are the protocol's older names for the first two.
    tools: list[Any] | None = None
    tool_choice: str | Json | None = None
    functions: list[Any] | None = None
    function_call: str | Json | None = None
    # OpenAI's protocol does not have these.
    top_k: int | None = None
    budget: int | str = "auto"
    four_bit: bool | None = None
    task: str | None = None
    pages: str | int = ""

    @property
    def stop_strings(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return [stop for stop in stops or [] if stop]

    @property
    def other_fields(self) -> Json:
        """The fields that are not declared above, apart from those that are null or empty."""
        return {name: value for name, value in (self.model_extra or {}).items() if value not in (None, "", [], {})}

    def explain_unused_fields(self) -> list[str]:
        """Return a note for each kind of thing in the request that the answer does not heed."""
        notes = []
        if (self.tools or self.functions) and "none" not in (self.tool_choice, self.function_call):
            notes.append("This server calls no tools, so the model was not told of those on offer.")
        if any(message.tool_calls for message in self.messages):
            notes.append("Earlier tool calls were left out, and the model got their results as the user's messages.")
        unknown_names = self.other_fields.keys() - _UNSUPPORTED_SETTINGS.keys() - _BOOKKEEPING_FIELDS
        if unknown_names:
            notes.append(f"This server ignored what it does not know: {', '.join(sorted(unknown_names))}.")
        return notes


def build_conversation(request: CompletionRequest, folder: Path, settings: Settings, visitor: str) -> Conversation:
    """Return a conversation in which the last message is asked, but not yet answered.

    Media are written to `folder`. `visitor` names who asks, since the engine keeps each visitor's caches apart.
    """
    _refuse_unsupported(request)
    options = _build_options(request, settings)
    *earlier_turns, question = build_turns(request.messages, folder, settings, str(request.pages), request.task)
    column = Column(request.model, settings.four_bit if request.four_bit is None else request.four_bit)
    conversation = Conversation([column], options, visitor, earlier_turns)
    conversation.ask(question)
    if len(conversation) > 1:
        raise UserError('Here the task "markdown" converts one page for each request. Choose it with "pages".')
    return conversation


def _refuse_unsupported(request: CompletionRequest) -> None:
    for name, value in request.other_fields.items():
        if name in _UNSUPPORTED_SETTINGS and value != _UNSUPPORTED_SETTINGS[name]:
            raise UserError(f"This server does not take {name}. Leave it out.")
    if request.n and request.n > 1:
        raise UserError("This server does not take n above 1. Leave it out.")
    for name in ("tool_choice", "function_call"):
        if _demands_tool_call(getattr(request, name)):
            raise UserError(f'This server calls no tools, but {name} demands a call. Set it to "auto" or "none".')


def _demands_tool_call(choice: str | Json | None) -> bool:
    if not choice or choice in ("auto", "none"):
        return False
    # This form only narrows the offer, unless its mode is "required".
    allowed_tools = choice.get("allowed_tools") if isinstance(choice, dict) else None
    return not (isinstance(allowed_tools, dict) and allowed_tools.get("mode") == "auto")


def _build_options(request: CompletionRequest, settings: Settings) -> Options:
    # Only a declared field may set an option.
    values = request.model_dump(include=OPTIONS_BY_NAME.keys() & CompletionRequest.model_fields.keys())
    if request.top_k is not None and request.top_k < 0:
        values["top_k"] = 0
    if request.top_p == 0:  # That keeps only the likeliest token, which is greedy decoding.
        values |= {"temperature": 0, "top_p": None, "top_k": None}
    if request.seed == _UNSET:
        values["seed"] = None
    max_tokens = request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens
    if max_tokens == _UNSET:
        max_tokens = settings.max_answer_tokens
    if max_tokens is not None:
        values["max_new_tokens"] = min(max_tokens, settings.max_answer_tokens)
    values["system"] = "\n\n".join(message.text for message in request.messages if message.is_system and message.text)
    schema = _get_answer_schema(request.response_format or _Format())
    if schema is not None:
        values["fields"] = json.dumps(schema)
    return calls.build_options(values)


def _get_answer_schema(response_format: _Format) -> Json | None:
    """Return the JSON Schema that the answer must fit, or None for free text."""
    if response_format.type == "text":
        return None
    schema = response_format.json_schema.get("schema") if response_format.type == "json_schema" else None
    if schema and not isinstance(schema, dict):
        raise UserError("response_format.json_schema.schema must be an object.")
    return schema or _ANY_OBJECT_SCHEMA
