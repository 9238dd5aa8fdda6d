"""CSV, XLSX and JSONL as people save them, to rows of text by column name."""

import codecs
import csv
import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from datetime import date, time
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from vlmdemo.errors import UserError, first_line

_NAMES = {
    "file": ("file", "files", "filename", "filepath", "path", "image"),
    "prompt": ("prompt", "prompts", "question"),
    "expected": ("expected", "expectedanswer", "answer"),
    "page": ("page",),
}
CUTS = ("region", "span")  # common words, so they count for nothing in finding the header
_LARGEST = 50_000_000
_BOMS = (codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16")

Cell = str | list[str] | UserError  # several right answers, or why the cell cannot be read
Line = tuple[int, list[Any]]  # its number, and its cells


class Record(NamedTuple):
    number: int  # the row, as an editor counts
    cells: dict[str, Cell]


def read_records(path: Path) -> list[Record]:
    """The kind is decided by content."""
    try:
        if path.stat().st_size > _LARGEST:
            raise UserError("is too large for a table of questions.")
        content = path.read_bytes()
        if content.startswith(b"\xd0\xcf\x11\xe0"):
            raise UserError("is an old .xls file, or is locked with a password. Save it as XLSX or CSV.")
        if content.startswith(b"PK"):
            return _workbook(content)
        text = _decoded(content)
        return list(_json_lines(text)) if re.match(r'\s*(.*\n)?\s*(\[\s*)?\{\s*["\']', text) else _delimited(text)
    except OSError as error:
        raise UserError(f"{path.name} cannot be read ({error.strerror}). Check the path.") from error
    except UserError as error:
        raise UserError(f"{path.name}{',' if str(error).startswith('row') else ''} {error}") from None


def _decoded(content: bytes) -> str:
    encoding = next((name for mark, name in _BOMS if content.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and content[:40].count(0) > 10:
        encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        # Excel's plain CSV is in Windows-1252 in the West. Where that gives no words, it was another alphabet's.
        text = content.decode("cp1252", errors="replace")
        if re.search(r"[^\x00-\x7f]{3}|\ufffd|[ÃÂ][\x80-\xbf]", text):
            row = content.count(b"\n", 0, error.start) + 1
            raise UserError(f"row {row}: the text is not UTF-8. Save the table as CSV UTF-8, or as XLSX.") from None
    if "\0" in text.rstrip("\0"):
        raise UserError("is not a CSV, XLSX or JSONL table.")
    return text.replace("\ufeff", "").rstrip("\0\x1a").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _name(heading: object) -> str | None:
    letters = re.sub(r"[\W_]", "", str(heading)).lower()
    return next((name for name, spellings in _NAMES.items() if letters in spellings), None)


def _columns(headings: Iterable[object], number: int) -> dict[str, int]:
    """A column's own name wins over another word for it."""
    found: dict[str, list[tuple[bool, int]]] = {}
    misspelt, cuts = None, dict[str, int]()
    for at, heading in enumerate(headings):
        if name := _name(heading):
            found.setdefault(name, []).append((str(heading).strip().lower() != name, at))
        elif (name := str(heading).strip().lower()) in CUTS:
            cuts.setdefault(name, at)
        elif get_close_matches(str(heading).strip().lower(), ["expected"], cutoff=0.75):
            misspelt = heading
    if misspelt and "expected" not in found:
        raise UserError(f"row {number}: there is a column {misspelt!r}, and none named expected. Rename it.")
    for name, places in found.items():
        if len(places) > 1 and sorted(places)[0][0] == sorted(places)[1][0]:
            raise UserError(f"row {number}: two columns mean {name!r}. Remove or rename one.")
    return cuts | {name: min(places)[1] for name, places in found.items()}


def _header(lines: list[Line]) -> tuple[int, int]:
    """How many known columns the likeliest header has, and where it is among the first lines."""
    names = [{_name(cell) for cell in cells} - {None} for _, cells in lines[:50]]
    count, at = max(((len(each) if "file" in each else 0, -at) for at, each in enumerate(names)), default=(0, 0))
    return count, -at


def _records(lines: list[Line], ragged: str = "") -> list[Record]:
    count, at = _header(lines)
    if not count:
        raise UserError("has no header row with a column named file. It needs file, prompt and optionally expected.")
    number, headings = lines[at]
    columns, records = _columns(headings, number), []
    width = max(at for at, heading in enumerate(headings) if str(heading).strip()) + 1
    for number, cells in lines[at + 1 :]:
        if ragged and any(cell.strip() for cell in cells[width:]):
            raise UserError(f"row {number}: it has more cells than the header. {ragged}")
        record = {name: cells[at] if at < len(cells) else "" for name, at in columns.items()}
        if cells != headings and any(str(cell).strip() for name, cell in record.items() if name not in CUTS):
            records.append(Record(number, record))
    return records


def _delimited(text: str) -> list[Record]:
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

    delimiter = max(",;\t|", key=lambda each: _header(lines(each, text[:20_000], False))[0])
    return _records(lines(delimiter, text, True), f"Put quotation marks around text that holds {delimiter!r}.")


def _json_lines(text: str) -> Iterator[Record]:
    decoder, gap = json.JSONDecoder(parse_float=str, parse_int=str), re.compile(r"[\s,\[\]]*")  # 1.50 stays 1.50
    at, number, counted = 0, 1, 0
    while (at := gap.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        number, counted = number + text.count("\n", counted, at), at
        try:
            item, at = decoder.raw_decode(text, at)
            headings, values = list(item), list(item.values())
        except (ValueError, AttributeError, TypeError, RecursionError) as error:
            cause = getattr(error, "msg", "not an object")
            raise UserError(f"row {number}: it is not valid JSON ({cause}). Give one object a line.") from None
        yield Record(number, {name: _json_cell(values[at]) for name, at in _columns(headings, number).items()})


def _json_cell(value: Any) -> Cell:
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return value
    if isinstance(value, dict | list):
        return UserError("must be text")
    return "" if value is None else json.dumps(value) if isinstance(value, bool) else value


def _workbook(content: bytes) -> list[Record]:
    import openpyxl

    try:
        if sum(each.file_size for each in zipfile.ZipFile(io.BytesIO(content)).infolist()) > 2 * _LARGEST:
            raise ValueError("too large")
        with warnings.catch_warnings(action="ignore"):
            book, formulas = (openpyxl.load_workbook(io.BytesIO(content), data_only=each) for each in (True, False))
    except Exception as error:
        raise UserError(f"cannot be read as XLSX ({first_line(error)}). Save it again as XLSX or CSV.") from error
    sheets = {
        sheet.title: _sheet(sheet, formulas[sheet.title]) for sheet in book.worksheets if sheet.sheet_state == "visible"
    }
    tables = [title for title, lines in sheets.items() if _header(lines)[0] > 1] or [
        title for title, lines in sheets.items() if _header(lines)[0]
    ]
    if len(tables) > 1:
        raise UserError(f"has a table on several sheets ({', '.join(tables)}). Keep one, or hide the others.")
    return _records(sheets[tables[0]] if tables else [])


def _sheet(sheet: Any, formulas: Any) -> list[Line]:
    rows: dict[int, dict[int, Cell]] = {}
    for (row, column), cell in sheet._cells.items():  # iterating would create every blank cell up to the last styled
        if cell.value is not None:
            rows.setdefault(row, {})[column] = _shown(cell)
        elif formulas.cell(row, column).data_type == "f" and cell.data_type == "n":
            rows.setdefault(row, {})[column] = UserError("is a formula with no result. Open the file and save it")
    for span in sheet.merged_cells.ranges:  # one file beside several prompts
        if (value := rows.get(span.min_row, {}).get(span.min_col)) and not _name(value):
            for row in rows.keys() & range(span.min_row, span.max_row + 1):
                rows[row][span.min_col] = value
    return [(row, [cells.get(at, "") for at in range(1, max(cells) + 1)]) for row, cells in sorted(rows.items())]


def _shown(cell: Any) -> Cell:
    """A number as its format shows it, since that is what was typed."""
    value = cell.value
    if cell.data_type == "e":
        return UserError(f"is the error {value}")
    form = re.sub(r"\[\$([^-\]]*)[^\]]*\]", r"\1", cell.number_format.split(";")[0])
    form = re.sub(r'\[.*?\]|[_*].|["\\]', "", form)
    if isinstance(value, date | time):
        if form.lower() == "yyyy-mm-dd":
            return value.isoformat()[:10]
        return UserError("is a date or a time, which has many spellings. Format the cell as text and type it again")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if not (found := re.fullmatch(r"([^#0]*)([#,]*)(0+)(?:\.(0+))?([^#0]*)", form)):
        return f"{value:.15g}"
    before, thousands, whole, decimals, after = found.groups("")
    width = len(whole) + len(decimals) + bool(decimals)
    grouping = "," if "," in thousands else ""
    return f"{before}{value * (100 if '%' in after else 1):0{width}{grouping}.{len(decimals)}f}{after}"
