"""The HTTP API: the only events that are public. Their names, arguments and fields must keep working."""

import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import asdict
from inspect import isgeneratorfunction
from pathlib import Path
from typing import Any, get_args

import gradio as gr
from gradio import FileData
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from vlmdemo.api import calls
from vlmdemo.chat.column import Column
from vlmdemo.chat.conversation import Conversation
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.engine import Engine
from vlmdemo.families.catalog import ONE_OF_EACH_FAMILY, find_release
from vlmdemo.families.request import Turn
from vlmdemo.media import parse_region
from vlmdemo.ui.model_picker import ModelPicker
from vlmdemo.ui.server.call_limiter import CallLimiter

_MOST_COLUMNS = 8

_FIRST_ARGUMENTS = {"inspect": 4, "chat": 13, "compare": 7}  # how many each had in the first release


class _Message(BaseModel):
    model_config = ConfigDict(extra="forbid")

    role: str
    text: str = ""
    files: list[FileData] = []
    pages: str = ""
    task: str | None = None
    region: list[float] | str | None = None
    span: list[float] | str | None = None


def add_endpoints(engine: Engine, picker: ModelPicker, settings: Settings, call_limiter: CallLimiter) -> None:
    def counted(request: gr.Request | None) -> AbstractContextManager[None]:
        return call_limiter.admit((request and (request.username or (request.client and request.client.host))) or "")

    def turns(history: list[_Message] | None, last: _Message) -> list[Turn]:
        found = []
        for each in [*(history or []), last]:
            if each.role == "user":
                files = [Path(file.path) for file in each.files]
                region = parse_region(each.region, each.span)
                found.append(calls.question(each.text, files, settings, each.pages, each.task or None, region))
            elif each.role == "assistant" and found and not each.files:
                found.append(Turn.from_assistant(each.text))
            else:
                raise UserError("In history, a role is user or assistant. The user begins, and alone has files.")
        return found

    def models() -> list[dict]:
        """The models on offer, with their sizes, licences and whether they are downloaded."""
        return [asdict(each) for each in picker.list_models()]

    def inspect(
        file: FileData,
        model: str = "",
        budget: str = "auto",
        pages: str = "",
        region: list[float] | None = None,
        span: list[float] | None = None,
        trim: bool | None = None,
    ) -> list[dict]:
        """How a model, or else one of each family, cuts up each page of a file."""
        given: dict[str, Any] = locals() | {"budget": str(budget)}
        with _refusing():
            given = calls.typed(inspect, **given)
            if model and not find_release(model):  # the catalog needs no weights, and is open to all
                picker.check_allowed(model)
            path, chosen = Path(given["file"].path), [model] if model else ONE_OF_EACH_FAMILY
            lines = calls.layouts(path, chosen, given, settings, engine.device.kind)
            return [{"file": path.name} | line for line in lines]

    def chat(
        prompt: str,
        files: list[FileData] | None = None,
        history: list[dict] | None = None,
        model: str = "",
        four_bit: bool | None = None,
        budget: str = "auto",
        task: str = "",
        pages: str = "",
        system: str = "",
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        max_new_tokens: int | None = None,
        top_k: int | None = None,
        presence_penalty: float | None = None,
        pruning: float | None = None,
        region: list[float] | None = None,
        span: list[float] | None = None,
        trim: bool | None = None,
        closer: bool | None = None,
        fields: str | None = None,
        request: gr.Request = None,  # type: ignore[assignment]
    ) -> Iterator[dict]:
        """Streams the answer so far; the last item has its marks and figures. history holds the earlier turns, each
        with role (user or assistant), text and, for the user, files."""
        given: dict[str, Any] = locals() | {"budget": str(budget)}
        with _refusing(), counted(request):
            given = calls.typed(chat, **given)
            picker.check_allowed(model := model or picker.default_model)
            column = Column(model, settings.four_bit if four_bit is None else given["four_bit"])
            *earlier, question = turns(TypeAdapter(list[_Message]).validate_python(history or []), _last_message(given))
            conversation = Conversation([column], calls.options_of(given), _visitor(request), earlier)
            with closing(calls.stream_answers(engine, conversation, question)) as updates:
                for (line,) in updates:
                    if "error" in line:
                        raise UserError(line["error"])
                    yield {name: value for name, value in line.items() if name != "column"}

    def compare(
        prompt: str,
        columns: list[str],
        files: list[FileData] | None = None,
        task: str = "",
        pages: str = "",
        system: str = "",
        max_new_tokens: int | None = None,
        budget: str | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        presence_penalty: float | None = None,
        seed: int | None = None,
        pruning: float | None = None,
        region: list[float] | None = None,
        span: list[float] | None = None,
        trim: bool | None = None,
        closer: bool | None = None,
        fields: str | None = None,
        request: gr.Request = None,  # type: ignore[assignment]
    ) -> Iterator[list[dict]]:
        """Streams each column's answer so far. A column is written ID,4bit,budget=N; one that fails has error."""
        given: dict[str, Any] = locals() | {"budget": str(budget or "auto")}
        with _refusing(), counted(request):
            given = calls.typed(compare, **given)
            if not 0 < len(columns) <= _MOST_COLUMNS:
                raise UserError(f"There are {len(columns)} columns; a comparison takes 1 to {_MOST_COLUMNS}.")
            parsed = [Column.parse(spec) for spec in columns]
            for column in parsed:
                picker.check_allowed(column.model)
            (question,) = turns(None, _last_message(given))
            conversation = Conversation(parsed, calls.options_of(given), _visitor(request))
            yield from calls.stream_answers(engine, conversation, question)

    for endpoint in (models, inspect, chat, compare):
        if isgeneratorfunction(endpoint):  # Gradio wants the type of an item
            (endpoint.__annotations__["return"],) = get_args(endpoint.__annotations__["return"])
        gr.api(endpoint, api_name=endpoint.__name__, concurrency_limit=None)


def _last_message(given: dict[str, Any]) -> _Message:
    more = {name: given[name] for name in ("pages", "task", "region", "span")}
    return _Message(role="user", text=given["prompt"], files=given["files"] or [], **more)


def allow_short_calls(page: gr.Blocks) -> None:
    """Plain HTTP gives arguments by position, and Gradio wants them all. Those added later go last, with None."""
    preprocess = page.preprocess_data

    async def padded(block_fn: Any, inputs: list[Any], *others: Any, **options: Any) -> Any:
        if len(inputs) >= _FIRST_ARGUMENTS.get(block_fn.api_name, len(block_fn.inputs)):
            inputs = inputs + [None] * (len(block_fn.inputs) - len(inputs))
        return await preprocess(block_fn, inputs, *others, **options)

    page.preprocess_data = padded  # type: ignore[method-assign]


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise gr.Error(str(error), print_exception=False) from None
    except ValidationError as error:
        first = error.errors()[0]
        raise gr.Error(f"history cannot be used, at {first['loc']}: {first['msg']}.", print_exception=False) from None


def _visitor(request: gr.Request | None) -> str:
    """Whose caches a call may use: those of its client."""
    return "api " + ((request and request.session_hash) or secrets.token_hex(12))
