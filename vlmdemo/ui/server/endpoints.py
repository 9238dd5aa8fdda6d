"""The HTTP API for `gradio_client`: the only Gradio events that are public.

The endpoints' names, their arguments' names and the fields of their results must keep working. Gradio publishes each
endpoint's signature and docstring at /gradio_api/info.

A *line* is one result as a dictionary, the same that `--json` prints on a line of its own: see `api/lines.py`.
"""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar, get_args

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

_MAX_COLUMNS = 8

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Message(BaseModel):
    """One turn of the `history` argument."""

    model_config = ConfigDict(extra="forbid")

    role: str
    text: str = ""
    files: list[FileData] = []
    pages: str = ""
    task: str | None = None
    region: list[float] | str | None = None
    span: list[float] | str | None = None


def add_endpoints(engine: Engine, picker: ModelPicker, settings: Settings, call_limiter: CallLimiter) -> None:
    """Add the four endpoints to the page that is being built."""
    endpoints = _Endpoints(engine, picker, settings, call_limiter)
    for endpoint in (endpoints.models, endpoints.inspect, endpoints.chat, endpoints.compare):
        gr.api(endpoint, api_name=endpoint.__name__, concurrency_limit=None)


def _publish_item_type(generator: _Function) -> _Function:
    """Change a generator's return annotation from `Iterator[X]` to `X`, since Gradio wants the type of one item."""
    (item_type,) = get_args(generator.__annotations__["return"])
    generator.__annotations__["return"] = item_type
    return generator


class _Endpoints:
    """Each public method is an endpoint. Gradio fills in `request`, and does not show it to clients.

    An endpoint passes its parameters on as `locals()`, so most of them are not named again in its body.
    """

    def __init__(self, engine: Engine, picker: ModelPicker, settings: Settings, call_limiter: CallLimiter) -> None:
        self._engine = engine
        self._picker = picker
        self._settings = settings
        self._call_limiter = call_limiter

    def models(self) -> list[dict]:
        """The models on offer, with their sizes, licences and whether they are downloaded."""
        return [asdict(model) for model in self._picker.list_models()]

    def inspect(
        self,
        file: FileData,
        model: str = "",
        budget: str = "auto",
        pages: str = "",
        region: list[float] | None = None,
        span: list[float] | None = None,
        trim: bool = False,
        task: str = "",
        frames: int | None = None,
    ) -> list[dict]:
        """How a model, or else one of each family, cuts up each page of a file."""
        with _report_errors_to_client():
            arguments = _validate_arguments(self.inspect, locals())
            if model and not find_release(model):  # The catalog's layouts need no weights, and are open to all.
                self._picker.check_allowed(model)
            path = Path(arguments["file"].path)
            model_ids = [model] if model else ONE_OF_EACH_FAMILY
            lines = calls.inspect_file(path, model_ids, arguments, self._settings, self._engine.device.kind)
            return [{"file": path.name} | line for line in lines]

    @_publish_item_type
    def chat(
        self,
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
        pruning: float = 0.0,
        region: list[float] | None = None,
        span: list[float] | None = None,
        trim: bool = False,
        closer: bool = False,
        fields: str = "",
        box_format: str | None = None,
        frames: int | None = None,
        request: gr.Request = None,  # type: ignore[assignment]
    ) -> Iterator[dict]:
        """Streams the answer so far; the last item has its marks and figures. history holds the earlier turns, each
        with role (user or assistant), text and, for the user, files."""
        with _report_errors_to_client(), self._admit(request):
            arguments = _validate_arguments(self.chat, locals())
            model = model or self._picker.default_model
            self._picker.check_allowed(model)
            column = Column(model, self._settings.four_bit if four_bit is None else arguments["four_bit"])
            messages = TypeAdapter(list[_Message]).validate_python(history or [])
            *earlier_turns, question = self._build_turns([*messages, _make_last_message(arguments)])
            conversation = Conversation(
                [column], calls.build_options(arguments), _make_visitor_id(request), earlier_turns
            )
            with closing(calls.stream_answers(self._engine, conversation, question)) as updates:
                for (line,) in updates:  # Each update has a dictionary for each column, and a chat has one column.
                    if "error" in line:
                        raise UserError(line["error"])
                    yield {name: value for name, value in line.items() if name != "column"}

    @_publish_item_type
    def compare(
        self,
        prompt: str,
        columns: list[str],
        files: list[FileData] | None = None,
        task: str = "",
        pages: str = "",
        system: str = "",
        max_new_tokens: int | None = None,
        budget: str = "auto",
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        presence_penalty: float | None = None,
        seed: int | None = None,
        pruning: float = 0.0,
        region: list[float] | None = None,
        span: list[float] | None = None,
        trim: bool = False,
        closer: bool = False,
        fields: str = "",
        box_format: str | None = None,
        frames: int | None = None,
        request: gr.Request = None,  # type: ignore[assignment]
    ) -> Iterator[list[dict]]:
        """Streams each column's answer so far. A column is written ID,4bit,budget=N; one that fails has error."""
        with _report_errors_to_client(), self._admit(request):
            arguments = _validate_arguments(self.compare, locals())
            if not 0 < len(columns) <= _MAX_COLUMNS:
                raise UserError(f"There are {len(columns)} columns; a comparison takes 1 to {_MAX_COLUMNS}.")
            parsed_columns = [Column.parse(spec) for spec in columns]
            for column in parsed_columns:
                self._picker.check_allowed(column.model)
            (question,) = self._build_turns([_make_last_message(arguments)])
            conversation = Conversation(parsed_columns, calls.build_options(arguments), _make_visitor_id(request))
            yield from calls.stream_answers(self._engine, conversation, question)

    def _admit(self, request: gr.Request | None) -> AbstractContextManager[None]:
        """Count a call against the limit of its login, or else of its address."""
        caller = ""
        if request and request.username:
            caller = request.username
        elif request and request.client:
            caller = request.client.host or ""
        return self._call_limiter.admit(caller)

    def _build_turns(self, messages: Sequence[_Message]) -> list[Turn]:
        turns: list[Turn] = []
        for message in messages:
            if message.role == "user":
                paths = [Path(file.path) for file in message.files]
                region = parse_region(message.region, message.span)
                task = message.task or None
                turns.append(calls.build_question(message.text, paths, self._settings, message.pages, task, region))
            elif message.role == "assistant" and turns and not message.files:
                turns.append(Turn.from_assistant(message.text))
            else:
                raise UserError("In history, a role is user or assistant. The user begins, and alone has files.")
        return turns


def _validate_arguments(endpoint: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Return an endpoint's arguments in their declared types. A client may also send the budget as a number."""
    arguments = arguments | {"budget": str(arguments["budget"])}
    return calls.validate_arguments(endpoint, arguments, skip=("request",))


def _make_last_message(arguments: dict[str, Any]) -> _Message:
    """Return the question that an endpoint's arguments describe, in the form that the turns of `history` have."""
    return _Message(
        role="user",
        text=arguments["prompt"],
        files=arguments["files"] or [],
        pages=arguments["pages"],
        task=arguments["task"],
        region=arguments["region"],
        span=arguments["span"],
    )


def _make_visitor_id(request: gr.Request | None) -> str:
    """Return the id under which a call uses the engine's caches. Only calls from one client share an id."""
    session = request.session_hash if request else None
    return f"api {session or secrets.token_hex(12)}"


@contextmanager
def _report_errors_to_client() -> Iterator[None]:
    """Turn a caller's mistake into a Gradio error, which the client raises with the same message."""
    try:
        yield
    except UserError as error:
        raise gr.Error(str(error), print_exception=False) from None
    except ValidationError as error:
        first_error = error.errors()[0]
        message = f"history cannot be used, at {first_error['loc']}: {first_error['msg']}."
        raise gr.Error(message, print_exception=False) from None
