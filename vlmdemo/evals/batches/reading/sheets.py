"""Parses a CSV, XLSX, JSON or Parquet file, as people really save them, into a `Sheet` of rows.

Each error's message begins with a verb or with "row N", so that it can follow the file's name.
"""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.evals.batches.questions import BatchSpec
from vlmdemo.evals.batches.reading.decoding import RowError, decode_text
from vlmdemo.evals.batches.reading.headings import (
    HEADER_SEARCH_ROWS,
    has_heading_for,
    make_no_header_error,
    score_as_header,
)
from vlmdemo.evals.batches.reading.xlsx import RawRow, read_visible_worksheets

# The bytes with which each kind of file begins.
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"  # An old .xls file, or an encrypted .xlsx.
_ZIP_SIGNATURE = b"PK"  # An XLSX file is a zip archive.
_PARQUET_SIGNATURE = b"PAR1"

_DELIMITERS = ",;\t|"
_HEADER_SAMPLE_LENGTH = 20_000  # The characters in which each delimiter is tried.
_FIRST_LINES_LENGTH = 200  # The characters in which delimiters are counted, to break a tie.
_ROWS_SEARCHED_FOR_ERROR = 5
_FILE_ONLY_SCORE = 1  # What `score_as_header` gives a header that names the file and no other main role.
_MAX_PARQUET_ROWS = 1_000_000
_PARQUET_ROWS_PER_READ = 256

# The start of an object, or of a list of objects, on the first or second line: {"file" or [{"file"
# So JSON Lines with a broken first line are still reported as invalid JSON, and not read as CSV.
_JSON_START = re.compile(r'\s*+(.*+\n\s*+)?(\[\s*+)?\{\s*+["\']')
# What may stand between two objects, in JSON Lines or in one JSON list.
_BETWEEN_JSON_OBJECTS = re.compile(r"[\s,\[\]]*")

csv.field_size_limit(2**31 - 1)  # A cell may hold a whole picture.


class Number(str):
    """A number from JSON or Parquet, as text. It keeps the spelling of JSON, so 1.50 stays 1.50.

    A whole cell of a CSV or XLSX file is never one, even if it holds a number.
    """


class Row(NamedTuple):
    number: int  # As an editor counts, for messages.
    # By heading. A cell is text, a JSON value, a picture's bytes, or a UserError that says why it cannot be read.
    cells: dict[str, Any]


class Sheet(NamedTuple):
    headings: list[str]
    rows: list[Row]
    notes: list[str]  # What the user should know about how the file was read.
    encoding: str | None = None  # The text encoding, if it is not Unicode.
    sample_line: str = ""


class _Header(NamedTuple):
    score: int  # From `score_as_header`. It is 0 if no row looks like a header.
    row_index: int


def read_sheet(path: Path, spec: BatchSpec, max_bytes: float) -> Sheet:
    """Parse a table. Its content decides the format. The headings that the user chose help to find its header."""
    chosen_headings = list(spec.roles.values())
    try:
        if path.stat().st_size > max_bytes:
            raise UserError(f"is too large for a table: the limit is {max_bytes / 1e6:,.0f} MB.")
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot be read ({error.strerror}). Check the path.") from error
    if content.startswith(_OLE_SIGNATURE):
        raise UserError("is an old .xls file, or is locked with a password. Save it as XLSX or CSV.")
    if content.startswith(_ZIP_SIGNATURE):
        return _parse_workbook(content, chosen_headings)
    if content.startswith(_PARQUET_SIGNATURE):
        return _read_parquet(path, max_unpacked_bytes=2 * max_bytes)
    decoded = decode_text(content, spec.encoding, spec.controls)
    parse = _parse_json if _JSON_START.match(decoded.text) else _parse_csv
    sheet = parse(decoded.text, chosen_headings)
    return sheet._replace(notes=decoded.notes, encoding=decoded.encoding, sample_line=decoded.sample_line)


def spread_nested_questions(sheet: Sheet) -> Sheet:
    """Return a row for each question, if the rows list their file's questions in one cell, as Video-MME's do."""
    if has_heading_for("prompt", sheet.headings) or has_heading_for("conversation", sheet.headings):
        return sheet
    nesting = [key for key in sheet.headings if any(_lists_questions(row.cells.get(key)) for row in sheet.rows)]
    if len(nesting) != 1:
        return sheet
    rows = []
    for row in sheet.rows:
        shared_cells = dict(row.cells)
        questions = shared_cells.pop(nesting[0], None) or []
        if not isinstance(questions, list) or not all(isinstance(question, dict) for question in questions):
            raise RowError(row.number, f"its {nesting[0]} must be a list of objects, as in the other rows.")
        rows += [Row(row.number, shared_cells | question) for question in questions]
    spread = _build_sheet_from_objects(rows)
    notes = [*sheet.notes, f"Each item under “{nesting[0]}” is read as a row."]
    return sheet._replace(headings=spread.headings, rows=spread.rows, notes=notes)


def _lists_questions(cell: Any) -> bool:
    return _is_list_of_objects(cell) and has_heading_for("prompt", cell[0])


def _parse_csv(text: str, chosen_headings: Collection[str]) -> Sheet:
    delimiter = _guess_delimiter(text, chosen_headings)
    raw_rows = _split_csv(text, delimiter, strict=True)
    return _build_sheet_from_grid(raw_rows, chosen_headings, delimiter)


def _guess_delimiter(text: str, chosen_headings: Collection[str]) -> str:
    """Return the delimiter that gives the best header. Among equals, it is the commonest at the start of the text."""

    def rank(delimiter: str) -> tuple[int, int]:
        sample = _split_csv(text[:_HEADER_SAMPLE_LENGTH], delimiter, strict=False)
        return _find_header(sample, chosen_headings).score, text[:_FIRST_LINES_LENGTH].count(delimiter)

    return max(_DELIMITERS, key=rank)


def _split_csv(text: str, delimiter: str, strict: bool) -> list[RawRow]:
    """Split a text into rows of cells. With `strict`, a quotation mark that is never closed is an error."""
    raw_rows: list[RawRow] = []
    try:
        for cells in csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict):
            raw_rows.append(RawRow(len(raw_rows) + 1, cells))
    except csv.Error as error:
        is_unclosed_quote = "end of data" in str(error)
        if strict and not is_unclosed_quote:  # It is something harmless, such as a space after a closing quote.
            return _split_csv(text, delimiter, strict=False)
        raise RowError(len(raw_rows) + 1, "a quotation mark is never closed. Close it, or double it.") from None
    return raw_rows


def _parse_workbook(content: bytes, chosen_headings: Collection[str]) -> Sheet:
    """Return the one worksheet that holds a table.

    A worksheet that has only a file column is passed over if another also has a prompt, an answer or a page.
    """
    worksheets = read_visible_worksheets(content)
    header_scores = {title: _find_header(raw_rows, chosen_headings).score for title, raw_rows in worksheets.items()}
    table_titles = [title for title, score in header_scores.items() if score > _FILE_ONLY_SCORE]
    if not table_titles:
        table_titles = [title for title, score in header_scores.items() if score == _FILE_ONLY_SCORE]
    if len(table_titles) > 1:
        raise UserError(f"has a table on several sheets ({', '.join(table_titles)}). Keep one, or hide the others.")
    if not table_titles:
        first_worksheet = next(iter(worksheets.values()), [])
        raise _make_error_from_first_rows(first_worksheet)
    sheet = _build_sheet_from_grid(worksheets[table_titles[0]], chosen_headings)
    unused_titles = [title for title, raw_rows in worksheets.items() if raw_rows and title not in table_titles]
    if unused_titles:
        sheet.notes.append(f"Sheets not used: {', '.join(unused_titles)}.")
    return sheet


def _find_header(raw_rows: list[RawRow], chosen_headings: Collection[str]) -> _Header:
    """Return the row that looks most like a header. Among equals, it is the first."""
    best = _Header(score=0, row_index=0)
    for row_index, raw_row in enumerate(raw_rows[:HEADER_SEARCH_ROWS]):
        score = score_as_header(raw_row.cells, chosen_headings)
        if score > best.score:
            best = _Header(score, row_index)
    return best


def _make_error_from_first_rows(raw_rows: list[RawRow]) -> UserError:
    """Return the error for a table with no header. It lists the cells of the widest of the first rows."""
    widest_row = max((raw_row.cells for raw_row in raw_rows[:_ROWS_SEARCHED_FOR_ERROR]), key=len, default=[])
    return make_no_header_error(widest_row)


def _build_sheet_from_grid(
    raw_rows: list[RawRow], chosen_headings: Collection[str], delimiter: str | None = None
) -> Sheet:
    """Return the rows under the header, without blank ones and repeats of the header.

    If the rows come from text with a `delimiter`, one that is wider than the header is refused.
    """
    header = _find_header(raw_rows, chosen_headings)
    if header.score == 0:
        raise _make_error_from_first_rows(raw_rows)
    header_cells = raw_rows[header.row_index].cells
    headings = {position: str(cell).strip() for position, cell in enumerate(header_cells) if str(cell).strip()}
    width = max(headings) + 1
    rows = []
    for number, cells in raw_rows[header.row_index + 1 :]:
        if delimiter and any(cell.strip() for cell in cells[width:]):
            raise RowError(
                number, f"it has more cells than the header. Put quotation marks around text that holds {delimiter!r}."
            )
        is_blank = not any(str(cell).strip() for cell in cells)
        if is_blank or cells == header_cells:
            continue
        by_heading = {heading: cells[position] for position, heading in headings.items() if position < len(cells)}
        rows.append(Row(number, by_heading))
    return Sheet(list(headings.values()), rows, notes=[])


def _build_sheet_from_objects(rows: list[Row]) -> Sheet:
    """Return a sheet whose headings are the rows' keys.

    Rows that were written by hand may spell one key in several ways, such as "File" and "file". The first is used.
    """
    first_spellings: dict[str, str] = {}
    respelt_rows = []
    for row in rows:
        cells = {}
        for key, cell in row.cells.items():
            heading = first_spellings.setdefault(key.strip().lower(), key)
            cells[heading] = cell
        respelt_rows.append(Row(row.number, cells))
    return Sheet(list(first_spellings.values()), respelt_rows, notes=[])


def _parse_json(text: str, chosen_headings: Collection[str]) -> Sheet:
    """Parse JSON Lines, a JSON list of objects, or an object that wraps the rows."""
    rows = []
    last_row_number = 0
    for line_number, json_object in _split_json_objects(text):
        if wrapped_rows := _unwrap_rows(json_object, chosen_headings):
            rows += [Row(number, item) for number, item in enumerate(wrapped_rows, 1) if isinstance(item, dict)]
        else:
            # A row is numbered by its line, but objects that share a line still get a number each.
            last_row_number = max(line_number, last_row_number + 1)
            rows.append(Row(last_row_number, json_object))
    return _build_sheet_from_objects(rows)


def _unwrap_rows(json_object: dict[str, Any], chosen_headings: Collection[str]) -> list[Any]:
    """Return the rows that an object has by their ids, or in a list under one key such as `data`, if it is no row."""
    own_score = score_as_header(list(json_object), chosen_headings)
    values = list(json_object.values())
    if own_score == 0 and all(isinstance(value, dict) for value in values):
        is_keyed_by_file = not any(score_as_header(list(value), chosen_headings) for value in values[:1])
        key_heading = "file" if is_keyed_by_file and all("." in key for key in json_object) else "key"
        return [{key_heading: key} | value for key, value in json_object.items()]
    nested_lists = [value for value in values if _is_list_of_objects(value)]
    if len(nested_lists) == 1 and score_as_header(list(nested_lists[0][0]), chosen_headings) >= own_score:
        is_row = own_score > _FILE_ONLY_SCORE
        return [] if is_row else nested_lists[0]
    return []


def _split_json_objects(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the starting line's number and the value of each outermost object in a text."""
    decoder = json.JSONDecoder(parse_float=Number, parse_int=Number)
    line_number = 1
    previous_start = 0
    start = _skip_to_json_object(text, 0)
    while start < len(text):
        line_number += text.count("\n", previous_start, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise _make_json_error(line_number, getattr(error, "msg", "not an object")) from None
        if not isinstance(value, dict):
            raise _make_json_error(line_number, "not an object")
        yield line_number, value
        previous_start = start
        start = _skip_to_json_object(text, end)


def _skip_to_json_object(text: str, position: int) -> int:
    gap = _BETWEEN_JSON_OBJECTS.match(text, position)
    assert gap  # The pattern also matches nothing.
    return gap.end()


def _make_json_error(line_number: int, cause: str) -> UserError:
    return RowError(line_number, f"it is not valid JSON ({cause}). Give one object a line.")


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], dict)


def _read_parquet(path: Path, max_unpacked_bytes: float) -> Sheet:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            row_groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
            unpacked_bytes = sum(group.total_byte_size for group in row_groups)
            if unpacked_bytes > max_unpacked_bytes or file.metadata.num_rows > _MAX_PARQUET_ROWS:
                raise UserError(
                    f"unpacks to more than {max_unpacked_bytes / 1e6:,.0f} MB or {_MAX_PARQUET_ROWS:,} rows. Split it."
                )
            records = [record for part in file.iter_batches(_PARQUET_ROWS_PER_READ) for record in part.to_pylist()]
            metadata = file.schema_arrow.metadata or {}
            dataset_metadata = json.loads(metadata.get(b"huggingface", "{}"))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(f"cannot be read as Parquet ({first_line(error)}).") from error
    _replace_class_numbers(records, features=dataset_metadata.get("info", {}).get("features", {}))
    rows = [Row(number, _convert_parquet_value(record)) for number, record in enumerate(records, 1)]
    return _build_sheet_from_objects(rows)


def _replace_class_numbers(records: list[dict[str, Any]], features: dict[str, Any]) -> None:
    """Put each class's name in place of its number. Hugging Face stores the names apart, in a dataset's features."""
    for heading, feature in features.items():
        if not isinstance(feature, dict):
            continue
        names_by_number: dict[Any, str] = dict(enumerate(feature.get("names", ())))
        if names_by_number:
            for record in records:
                record[heading] = names_by_number.get(record.get(heading))


def _convert_parquet_value(value: Any) -> Any:
    """Return a value in the types that a JSON table's cells have. A picture's bytes stay bytes."""
    if isinstance(value, dict):
        return {key: _convert_parquet_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_parquet_value(item) for item in value]
    if value is None or isinstance(value, str | bytes | bool):
        return value
    if value != value:  # Only NaN differs from itself, and that is how pandas writes a blank.
        return None
    if isinstance(value, int | float):
        return Number(value)
    return str(value).removesuffix(" 00:00:00")  # A timestamp at midnight stands for a date.
