"""CSV, XLSX, JSON and Parquet as people save them, to rows by heading."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.evals.batches.reading.headings import known, no_file_column
from vlmdemo.evals.batches.reading.xlsx import Line, sheets_of

_MOST_ROWS = 1_000_000

csv.field_size_limit(2**31 - 1)  # a cell may hold a picture


class Number(str):
    """One that the file holds as a number, in its own spelling: 1.50 stays 1.50."""


class Row(NamedTuple):
    number: int  # as an editor counts
    cells: dict[str, Any]  # text, a JSON value, a picture's bytes, or a UserError that says why it cannot be read


class Sheet(NamedTuple):
    headings: list[str]
    rows: list[Row]
    notes: list[str]


def read_sheet(path: Path, encoding: str | None, largest: float) -> Sheet:
    """The kind is decided by content. A message begins with a verb or a row, to follow the file's name."""
    try:
        if path.stat().st_size > largest:
            raise UserError(f"is too large for a table: the limit is {largest / 1e6:,.0f} MB.")
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot be read ({error.strerror}). Check the path.") from error
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise UserError("is an old .xls file, or is locked with a password. Save it as XLSX or CSV.")
    if content.startswith(b"PK"):
        return _workbook(content)
    if content.startswith(b"PAR1"):
        return _parquet(path, largest)
    text, notes = _decoded(content, encoding)
    is_json = re.match(r'\s*+(.*+\n\s*+)?(\[\s*+)?\{\s*+["\']', text)
    return (_of_objects(list(_json_rows(text))) if is_json else _delimited(text))._replace(notes=notes)


def _decoded(content: bytes, encoding: str | None) -> tuple[str, list[str]]:
    notes = []
    try:
        text = content.decode(encoding or json.detect_encoding(content))
    except LookupError:
        raise UserError(f"cannot be read as {encoding!r}, which is no encoding. Name one such as cp1250.") from None
    except UnicodeDecodeError as error:
        row = content.count(b"\n", 0, error.start)
        if encoding:
            raise UserError(f"row {row + 1}: the text is not {encoding}. Name another encoding.") from None
        text = content.decode("cp1252", errors="replace")  # Excel's plain CSV, in the West
        line = next((each for each in text.splitlines() if not each.isascii()), "")
        notes.append(
            f"It is not Unicode, so it was read as Windows-1252. One line then reads: {line[:200]} "
            "(if that is wrong, save it as CSV UTF-8, or name its encoding with --encoding)."
        )
    if "\0" in text.rstrip("\0"):
        raise UserError("is not a CSV, XLSX, JSON or Parquet table.")
    return re.sub(r"\r\r?\n?", "\n", text.replace("\ufeff", "").rstrip("\0\x1a")), notes


def _header(lines: list[Line]) -> tuple[int, int]:
    """How many known columns the likeliest header has, and where it is among the first lines."""
    count, at = max(((known(cells), -at) for at, (_, cells) in enumerate(lines[:50])), default=(0, 0))
    return count, -at


def _of_lines(lines: list[Line], ragged: str = "") -> Sheet:
    count, at = _header(lines)
    if not count:
        raise no_file_column(max((cells for _, cells in lines[:5]), key=len, default=[]))
    header, rows = lines[at][1], []
    named = {at: name for at, each in enumerate(header) if (name := str(each).strip())}
    for number, cells in lines[at + 1 :]:
        if ragged and any(cell.strip() for cell in cells[max(named) + 1 :]):
            raise UserError(f"row {number}: it has more cells than the header. {ragged}")
        if cells != header and any(str(cell).strip() for cell in cells):
            rows.append(Row(number, {name: cells[at] for at, name in named.items() if at < len(cells)}))
    return Sheet(list(named.values()), rows, [])


def _of_objects(rows: list[Row]) -> Sheet:
    """Rows that were written by hand may spell one key in several ways."""
    headings: dict[str, str] = {}
    rows = [
        Row(number, {headings.setdefault(key.strip().lower(), key): cell for key, cell in cells.items()})
        for number, cells in rows
    ]
    return Sheet(list(headings.values()), rows, [])


def _delimited(text: str) -> Sheet:
    def lines(delimiter: str, content: str, strict: bool) -> list[Line]:
        found: list[Line] = []
        try:
            for cells in csv.reader(io.StringIO(content), delimiter=delimiter, skipinitialspace=True, strict=strict):
                found.append((len(found) + 1, cells))
        except csv.Error as error:
            if strict and "end of data" not in str(error):  # such as a space after a closing quote
                return lines(delimiter, content, False)
            raise UserError(
                f"row {len(found) + 1}: a quotation mark is never closed. Close it, or double it."
            ) from None
        return found

    delimiter = max(",;\t|", key=lambda each: (_header(lines(each, text[:20_000], False))[0], text[:200].count(each)))
    return _of_lines(lines(delimiter, text, True), f"Put quotation marks around text that holds {delimiter!r}.")


def _json_rows(text: str) -> Iterator[Row]:
    decoder, gap = json.JSONDecoder(parse_float=Number, parse_int=Number), re.compile(r"[\s,\[\]]*")
    at, number, counted, last = 0, 1, 0, 0
    while (at := gap.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        number, counted = number + text.count("\n", counted, at), at
        try:
            item, at = decoder.raw_decode(text, at)
            lists = [each for each in item.values() if isinstance(each, list) and each and isinstance(each[0], dict)]
        except (ValueError, AttributeError, RecursionError) as error:
            cause = getattr(error, "msg", "not an object")
            raise UserError(f"row {number}: it is not valid JSON ({cause}). Give one object a line.") from None
        if len(lists) == 1 and not known(list(item)):  # the rows are under a key, such as `data`
            yield from (Row(at, each) for at, each in enumerate(lists[0], 1) if isinstance(each, dict))
        else:
            yield Row(last := max(number, last + 1), item)  # a list on one line is counted by its items


def _workbook(content: bytes) -> Sheet:
    sheets = sheets_of(content)
    counts = {title: _header(lines)[0] for title, lines in sheets.items()}
    tables = [title for title in counts if counts[title] > 1] or [title for title in counts if counts[title]]
    if len(tables) > 1:
        raise UserError(f"has a table on several sheets ({', '.join(tables)}). Keep one, or hide the others.")
    sheet = _of_lines(sheets[tables[0]] if tables else next(iter(sheets.values()), []))
    others = [title for title, lines in sheets.items() if lines and title not in tables]
    return sheet._replace(notes=[f"Sheets not used: {', '.join(others)}."] if others else [])


def _parquet(path: Path, largest: float) -> Sheet:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            size = sum(file.metadata.row_group(at).total_byte_size for at in range(file.num_row_groups))
            if size > 2 * largest or file.metadata.num_rows > _MOST_ROWS:
                raise UserError(f"unpacks to more than {2 * largest / 1e6:,.0f} MB or {_MOST_ROWS:,} rows. Split it.")
            rows = [row for part in file.iter_batches(256) for row in part.to_pylist()]
            about = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(f"cannot be read as Parquet ({first_line(error)}).") from error
    # Hugging Face stores a class by its number, and the names apart.
    for heading, feature in about.get("info", {}).get("features", {}).items():
        if isinstance(feature, dict) and (names := dict(enumerate(feature.get("names", ())))):
            rows = [row | {heading: names.get(row.get(heading))} for row in rows]
    return _of_objects([Row(number, _as_json(row)) for number, row in enumerate(rows, 1)])


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if value is None or isinstance(value, str | bytes | bool):
        return value
    if value != value:  # NaN, which is how pandas writes a blank
        return None
    return Number(value) if isinstance(value, int | float) else str(value).removesuffix(" 00:00:00")
