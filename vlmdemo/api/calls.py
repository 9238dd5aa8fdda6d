"""The calls behind both the Python functions and the HTTP endpoints."""

import json
import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter, ValidationError

from vlmdemo.api.lines import Line, line_so_far, make_layout_line
from vlmdemo.chat.conversation import Conversation
from vlmdemo.chat.questions import make_question
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Options, parse_budget
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.families.request import Turn
from vlmdemo.media import Region, cut_region, open_media, parse_pages, parse_region

if TYPE_CHECKING:
    from vlmdemo.engine.engine import Engine

_UPDATE_S = 0.1


def typed(function: Any, **given: Any) -> dict[str, Any]:
    """The arguments, held to the function's annotations. Neither Python nor Gradio does that."""
    found = {}
    for name, kind in function.__annotations__.items():
        try:
            if name in given and name not in ("request", "source", "out"):
                found[name] = TypeAdapter(kind).validate_python(given[name])
        except ValidationError as error:
            raise UserError(f"The argument {name} cannot be used: {error.errors()[0]['msg']}.") from None
    return found


def options_of(given: Mapping[str, Any]) -> Options:
    """From a function's arguments. Those that are no options are ignored."""
    options = {each.name: given[each.name] for each in fields(Options) if each.name in given}
    # An endpoint gets None for these from a client that leaves them out.
    for name in ("pruning", "trim", "closer", "fields"):
        if name in options and options[name] is None:
            del options[name]
    if isinstance(shape := options.get("fields"), dict):
        options["fields"] = json.dumps(shape, default=str)
    elif isinstance(shape, list | tuple):
        options["fields"] = ", ".join(map(str, shape))
    return Options(**typed(Options, **options | {"budget": parse_budget(given["budget"])}))


def question(
    prompt: str,
    files: Sequence[Path],
    settings: Settings,
    pages: str = "",
    task: str | None = None,
    region: Region | None = None,
) -> Turn:
    typed(question, prompt=prompt, task=task)
    return make_question(prompt, files, settings, pages, task, region=region)


def layouts(file: Path, models: Iterable[str], given: Mapping[str, Any], settings: Settings, kind: str) -> list[Line]:
    """For each page and model. `given` are the arguments of `inspect`, and `kind` is the class of device."""
    checkpoints, options = [resolve(model) for model in models], options_of(given)
    region = parse_region(given["region"], given["span"])
    return [
        make_layout_line(
            each.plan([cut_region(media, region)], options, kind)[0], each, each.resolve_budget(options.budget, kind)
        )
        for media in open_media(file, settings, parse_pages(str(given["pages"] or "")))
        for each in checkpoints
    ]


def stream_answers(engine: "Engine", conversation: Conversation, question: Turn) -> Generator[list[Line], None, None]:
    """Each column's answer so far, now and then and at the end. A column that fails has `error`."""
    conversation.ask(question)

    def lines() -> list[Line]:
        pairs = zip(conversation.columns, conversation.threads, strict=True)
        return [{"column": column.spec} | line_so_far(thread[-1], column.model) for column, thread in pairs]

    due = 0.0
    with closing(conversation.run(engine)) as steps:
        for _ in steps:
            if time.monotonic() >= due and conversation.first_unanswered_turn < len(conversation):
                yield lines()
                due = time.monotonic() + _UPDATE_S
    yield lines()
