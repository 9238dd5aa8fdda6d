"""The work behind both the Python functions and the HTTP endpoints.

Those take many keyword arguments. Each passes them on to here as one mapping, which it gets from `locals()`, so that
their bodies need not list the options again.
"""

import json
import time
from collections.abc import Collection, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter, ValidationError

from vlmdemo.api.lines import Line, make_layout_line, make_message_line, make_plan_line
from vlmdemo.chat.conversation import Conversation
from vlmdemo.chat.questions import make_question
from vlmdemo.chat.searches import PlannedDevice, make_search_refusal
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import SHARED_OPTIONS, Options, parse_budget
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.moments.plan import find_clip, plan_search
from vlmdemo.engine.reading_budget import plan_for_task
from vlmdemo.families.request import TASKS, Turn
from vlmdemo.media import Region, cut_region, open_media, parse_pages, parse_region

if TYPE_CHECKING:
    from vlmdemo.engine.engine import Engine

Arguments = Mapping[str, Any]

_UPDATE_INTERVAL_S = 0.1
# An update holds all the text so far. So the pause grows with the text, which bounds the share of time that they take.
_TOKENS_PER_UPDATE_INTERVAL = 4000


def validate_arguments(function_or_class: Any, arguments: Arguments, skip: Collection[str] = ()) -> dict[str, Any]:
    """Return the arguments, converted to the annotated types. Neither Python nor Gradio enforces those types itself.

    One that does not fit raises UserError. Names that are in `skip`, or that have no annotation, are left out.
    """
    validated = {}
    for name, annotation in function_or_class.__annotations__.items():
        if name in skip or name not in arguments:
            continue
        try:
            validated[name] = TypeAdapter(annotation).validate_python(arguments[name])
        except ValidationError as error:
            raise UserError(f"The argument {name} cannot be used: {error.errors()[0]['msg']}.") from None
    return validated


def build_options(arguments: Arguments) -> Options:
    """Return the options among a function's arguments. Its other arguments are ignored."""
    values = {option.name: arguments[option.name] for option in SHARED_OPTIONS if option.name in arguments}
    values["budget"] = parse_budget(arguments["budget"])
    fields = values.get("fields")
    if isinstance(fields, dict):
        values["fields"] = json.dumps(fields, default=str)
    elif isinstance(fields, list | tuple):
        values["fields"] = ", ".join(str(name) for name in fields)
    return Options(**validate_arguments(Options, values))


def build_question(
    prompt: str,
    files: Sequence[Path],
    settings: Settings,
    pages: str = "",
    task: str | None = None,
    region: Region | None = None,
) -> Turn:
    """Return the turn that `make_question` makes, after checking that the caller's prompt and task are text."""
    validate_arguments(build_question, {"prompt": prompt, "task": task})
    return make_question(prompt, files, settings, pages, task, region=region)


def inspect_file(
    path: Path, models: Iterable[str], arguments: Arguments, settings: Settings, device_kind: str
) -> list[Line]:
    """Return a layout line for each page of a file in each model. `arguments` are those of `inspect`."""
    checkpoints = [resolve(model) for model in models]
    options = build_options(arguments)
    task = arguments["task"] or None
    if task not in (None, *TASKS):
        raise UserError(f"The task is {task!r}; it must be one of {', '.join(TASKS)}.")
    region = parse_region(arguments["region"], arguments["span"])
    pages = parse_pages(str(arguments["pages"] or ""))
    lines = []
    for media in open_media(path, settings, pages):
        for checkpoint in checkpoints:
            if task == "when":
                _, clip = find_clip([Turn.from_user(media=[cut_region(media, region)])])
                plan = plan_search(clip, checkpoint, options, PlannedDevice(device_kind, settings.zero_gpu))
                lines.append(make_plan_line(clip, plan, checkpoint, device_kind))
                continue
            visual, budget = plan_for_task(checkpoint, cut_region(media, region), options, task, device_kind)
            lines.append(make_layout_line(visual, checkpoint, budget))
    return lines


def stream_answers(engine: "Engine", conversation: Conversation, question: Turn) -> Generator[list[Line], None, None]:
    """Ask the question, and yield a line for each column now and then, and once more when all have ended.

    A column that fails has `error` in its line, and does not stop the others.
    """
    if question.is_search and conversation.shared.closer:
        raise make_search_refusal("closer look")
    first_turn = len(conversation)
    conversation.ask(question)
    next_update_at_s = 0.0
    with closing(conversation.run(engine)) as steps:
        for _ in steps:
            # The final state is yielded once, after the loop.
            is_answering = conversation.first_unanswered_turn < len(conversation)
            if is_answering and time.monotonic() >= next_update_at_s:
                yield _make_column_lines(conversation)
                longest_answer_tokens = max(
                    sum(len(exchange.answer.tokens) for exchange in thread[first_turn:])
                    for thread in conversation.threads
                )
                intervals = max(1, longest_answer_tokens / _TOKENS_PER_UPDATE_INTERVAL)
                next_update_at_s = time.monotonic() + intervals * _UPDATE_INTERVAL_S
    yield _make_column_lines(conversation)


def _make_column_lines(conversation: Conversation) -> list[Line]:
    return [
        {"column": column.spec} | make_message_line(conversation, len(conversation) - 1, position)
        for position, column in enumerate(conversation.columns)
    ]
