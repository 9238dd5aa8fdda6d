"""The calls behind both the Python functions and the HTTP endpoints."""

import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter, ValidationError

from vlmdemo.answer import Event
from vlmdemo.api.lines import Line, layout_line, line_so_far
from vlmdemo.checkpoints import resolve
from vlmdemo.compare.column import Column, lanes
from vlmdemo.conversation import Options, Turn, parse_budget
from vlmdemo.engine.background import together
from vlmdemo.engine.checks import check_message
from vlmdemo.errors import UserError
from vlmdemo.exchange import Exchange
from vlmdemo.media import open_media, parse_pages
from vlmdemo.settings import Settings

if TYPE_CHECKING:
    from vlmdemo.engine.engine import Engine

_UPDATE_S = 0.1


def typed(function: Any, **given: Any) -> dict[str, Any]:
    """The arguments, held to the function's annotations. Neither Python nor Gradio does that."""
    found = {}
    for name, kind in function.__annotations__.items():
        try:
            if name in given and name != "request":
                found[name] = TypeAdapter(kind).validate_python(given[name])
        except ValidationError as error:
            raise UserError(f"The argument {name} cannot be used: {error.errors()[0]['msg']}.") from None
    return found


def options_of(budget: object, **others: Any) -> Options:
    return Options(parse_budget(budget), **typed(Options, **others))


def question(prompt: str, files: Sequence[Path], settings: Settings, pages: str = "", task: str | None = None) -> Turn:
    typed(question, prompt=prompt, task=task)
    check_message(prompt, len(files), settings)
    if not (prompt.strip() or files or task):
        raise UserError("There is nothing to ask: the prompt is empty and has no file.")
    wanted = parse_pages(str(pages or ""))
    return Turn(
        "user", prompt.strip(), tuple(item for file in files for item in open_media(file, settings, wanted)), task
    )


def layouts(file: Path, models: Iterable[str], budget: object, pages: str, settings: Settings, kind: str) -> list[Line]:
    """For each page and model. `kind` is the class of device."""
    checkpoints, options = [resolve(model) for model in models], Options(parse_budget(budget))
    return [
        layout_line(each.plan([media], options, kind)[0], each, each.budget(options.budget, kind))
        for media in open_media(file, settings, parse_pages(str(pages or "")))
        for each in checkpoints
    ]


def answering(exchange: Exchange, events: Generator[Event, None, None]) -> Generator[None, None, None]:
    """Fill in an exchange, yielding after each event."""
    with exchange.ending(), closing(events):
        for event in events:
            exchange.add(event)
            yield


def compared(
    engine: "Engine", columns: Sequence[Column], turns: Sequence[Turn], options: Options, visitor: str
) -> Generator[list[Line], None, None]:
    """Each column's answer so far, now and then and at the end. A column that fails has `error`."""
    requests = [column.request(turns, options, visitor) for column in columns]
    exchanges = [Exchange(turns[-1], request=request) for request in requests]

    def lane(numbers: list[int]) -> Generator[None, None, None]:
        with engine.answers([requests[at] for at in numbers]) as streams:
            for at, events in zip(numbers, streams, strict=True):
                yield from answering(exchanges[at], events)

    def lines() -> list[Line]:
        return [{"column": column.spec} | line_so_far(each) for column, each in zip(columns, exchanges, strict=True)]

    updated = 0.0
    with closing(together([lane(numbers) for numbers in lanes(columns, engine.is_loaded)])) as steps:
        for _ in steps:
            if time.monotonic() - updated >= _UPDATE_S and not all(each.answer.finish for each in exchanges):
                updated = time.monotonic()
                yield lines()
    yield lines()
