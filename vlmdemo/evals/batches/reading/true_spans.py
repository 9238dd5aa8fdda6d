"""Reads the true spans of a search: the times at which the thing that a row names does show in its clip.

A parser's error message lacks a subject, as those of `cell_values` do.
"""

import re
from collections.abc import Mapping
from typing import Any

from vlmdemo.core.errors import UserError
from vlmdemo.evals.batches.questions import SEARCH_TASK
from vlmdemo.evals.batches.reading.cell_values import parse_container, parse_seconds, parse_text
from vlmdemo.evals.batches.reading.decoding import RowError
from vlmdemo.evals.batches.reading.headings import HEADINGS_BY_ROLE, has_heading_for, normalize_heading
from vlmdemo.evals.batches.reading.role_cells import RoleCells
from vlmdemo.evals.batches.reading.sheets import Row, Sheet
from vlmdemo.evals.spans import Span, encode_spans

SPAN_ROLES = ("span", "start", "end")
TRUE_SPAN_HEADINGS = ("moments", "spans", "timestamps", "timestamp", "relevant_windows", "windows", "segments")

_ABSENT = ("none", "not found", "absent", "never", "no")
_MALFORMED = "must be spans such as 12.5-15, 0:12 to 0:15 or [[12.5, 15]], or none"
_MAX_QUOTED_LENGTH = 60

# These are matched against text in lower case, with single spaces. A time is 75.5, 75.5 s or 1:15.5.
_TIME = r"((?:\d{1,9}:){0,2}\d{1,9}(?:\.\d++)?)(?: ?(?:seconds|secs|sec|s))?"
_LONE_TIME = re.compile(_TIME)
_RANGE = re.compile(rf"(?:from )?{_TIME} ?(?:-->|[-\u2013\u2014]|to|until) ?{_TIME}")
_PAIR = re.compile(rf"{_TIME}(?: ?, ?| ){_TIME}")
_SPAN_SEPARATOR = re.compile(r"[;|\n\[\]()]|\band\b")


def are_span_columns_true(roles: Mapping[str, str], task: str | None) -> bool:
    """Tell whether a table's span, or its start and end, are the right answer, and not the part to ask about."""
    return task == SEARCH_TASK and "expected" not in roles


def spread_sentences(sheet: Sheet) -> Sheet:
    """Return a row for each sentence, if a row lists its clip's sentences and their spans, as Charades-STA's does."""
    texts_heading = next((name for name in ("sentences", "queries") if name in sheet.headings), None)
    spans_heading = next((name for name in TRUE_SPAN_HEADINGS if name in sheet.headings), None)
    if not (texts_heading and spans_heading):
        return sheet
    renamed: dict[str, str] = {texts_heading: "sentence"}
    if not has_heading_for("file", sheet.headings):
        renamed["key"] = "video_id"  # The rows of a JSON object have their names under this heading.
    rows = []
    for row in sheet.rows:
        texts = parse_container(row.cells.get(texts_heading))
        spans = parse_container(row.cells.get(spans_heading))
        if not isinstance(texts, list):
            texts, spans = [texts], [spans]
        if not isinstance(spans, list) or len(spans) != len(texts):
            raise RowError(row.number, f"its {spans_heading} must have a span for each of its {texts_heading}.")
        for text, span in zip(texts, spans, strict=True):
            cells = row.cells | {texts_heading: text, spans_heading: span}
            rows.append(Row(row.number, {renamed.get(heading, heading): cell for heading, cell in cells.items()}))
    return sheet._replace(headings=[renamed.get(heading, heading) for heading in sheet.headings], rows=rows)


def read_true_spans(cells: RoleCells, row: Row) -> list[str]:
    """Return the row's true spans as one right answer. There is none if the row leaves them blank."""
    if cells.roles.keys() & {"expected", "span"}:
        spans = cells.parse(row, "expected" if "expected" in cells.roles else "span", parse_spans)
    else:
        spans = _read_start_and_end(cells, row)
    return [] if spans is None else [encode_spans(spans)]


def parse_spans(cell: Any) -> list[Span] | None:
    """Return a cell's spans, which are none if it says that the thing is absent. A blank cell gives None."""
    value = parse_container(cell)
    if isinstance(value, dict):
        times = {normalize_heading(key): time for key, time in value.items()}
        names = [map(normalize_heading, HEADINGS_BY_ROLE[role]) for role in ("start", "end")]
        return [_make_span(*(next((times[name] for name in each if name in times), "") for each in names))]
    if isinstance(value, list):
        if len(value) == 2 and all(isinstance(item, str) and _LONE_TIME.fullmatch(_tidy(item)) for item in value):
            return [_make_span(*value)]
        return [span for item in value for span in _parse_item(item)]
    text = parse_text(value)
    if not text:
        return None
    return [] if _tidy(text) in _ABSENT else _parse_written_spans(text)


def has_spans(cell: Any) -> bool:
    """Tell whether a cell gives at least one span, and can be read."""
    try:
        return bool(parse_spans(cell))
    except UserError:
        return False


def _parse_item(item: Any) -> list[Span]:
    spans = parse_spans(item)
    if spans is None:
        raise UserError(_MALFORMED)
    return spans


def _parse_written_spans(text: str) -> list[Span]:
    """Return the spans of a text. Anything else in it is an error, so that "1,5-3,5" is never read as two spans."""
    spans = []
    for part in filter(None, map(_tidy, _SPAN_SEPARATOR.split(text.lower()))):
        pair = _PAIR.fullmatch(part)
        for match in [pair] if pair else [_RANGE.fullmatch(piece.strip()) for piece in part.split(",")]:
            if match is None:
                raise UserError(f"is {text[:_MAX_QUOTED_LENGTH]!r}; it {_MALFORMED}")
            spans.append(_make_span(match[1], match[2]))
    if not spans:
        raise UserError(_MALFORMED)
    return spans


def _read_start_and_end(cells: RoleCells, row: Row) -> list[Span] | None:
    start, end = (_tidy(cells.parse(row, role, parse_text)) for role in ("start", "end"))
    if not start and not end:
        return None
    if all(text in ("", *_ABSENT) for text in (start, end)):
        return []
    if not start or not end:
        raise UserError("it has only one end of its span. Fill in both, or write none if the thing does not show.")
    try:
        return [_make_span(start, end)]
    except UserError as error:
        raise UserError(f"it {error}.") from None


def _make_span(start: Any, end: Any) -> Span:
    start_s, end_s = _parse_time(start), _parse_time(end)
    if end_s <= start_s:
        raise UserError(f"has a span from {start} to {end}, which must end after it begins")
    return start_s, end_s


def _parse_time(cell: Any) -> float:
    text = _tidy(parse_text(cell))
    match = _LONE_TIME.fullmatch(text)
    if match is None:
        raise UserError(f"has {text[:_MAX_QUOTED_LENGTH]!r} for a time, which must be such as 75.5 or 1:15.5")
    return round(parse_seconds(match[1]) or 0, 3)


def _tidy(text: str) -> str:
    return " ".join(text.lower().split()).strip(" ,").removesuffix(".")
