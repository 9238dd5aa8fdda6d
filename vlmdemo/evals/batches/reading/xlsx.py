"""An XLSX file's visible sheets, with each cell as it is shown."""

import io
import re
import warnings
import zipfile
from datetime import date, datetime, time
from typing import Any

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.evals.batches.reading.headings import known

Line = tuple[int, list[Any]]  # its number, and its cells

_LARGEST, _LARGEST_CONTENT = 400_000_000, 60_000_000  # bytes unpacked: in all, and once blank cells are out
_MOST_CELLS, _LONGEST_MERGE = 250_000, 10_000

# Patterns, since a parser takes several times as long over millions of blanks. `~` is a tag's namespace prefix.
_ADDRESS = r"""(?:\s[^<>]*?)?\sr\s*=\s*["']"""
_TAG_END = r"(?=[\s/>])[^<>]*+"
_NO_VALUE = rf"(?:\s*+</?~(?:v|is|t){_TAG_END}>)*+"
# A cell or row with no address follows the one before it, so a blank before such a one must stay.
_BLANK_CELLS = rf"((?:<~c{_TAG_END}(?:(?<=/)>|>{_NO_VALUE}\s*+</~c>)\s*+)++)(?:(?=</~row>|<~c{_ADDRESS})|())"
_BLANK_ROW = rf"<~row{_TAG_END}(?:(?<=/)>|>\s*+</~row>)\s*+(?=</~sheetData>|<~row{_ADDRESS})"
_FILLED_ROW = rf"<~row(?>{_ADDRESS}(\d+)|)[^<>]*+(?<!/)>\s*+<~c[\s>]"
_MERGED = r"""(<~mergeCell\s[^<>]*?ref\s*=\s*["'])\$?+([A-Z]*+)\$?+(\d*+):\$?[A-Z]*\$?(\d*)"""
_LINK = rf"<~hyperlink{_TAG_END}(?:(?<=/)>|>\s*</~hyperlink>)"


def sheets_of(content: bytes) -> dict[str, list[Line]]:
    import openpyxl

    try:
        lean = _without_blanks(content)
        with warnings.catch_warnings(action="ignore"):
            book, formulas = (openpyxl.load_workbook(lean, data_only=each) for each in (True, False))
    except Exception as error:
        raise UserError(f"cannot be read as XLSX ({first_line(error)}). Save it again as XLSX or CSV.") from error
    visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
    return {sheet.title: _lines(sheet, formulas[sheet.title]) for sheet in visible}


def _without_blanks(content: bytes) -> io.BytesIO:
    """openpyxl makes an object for each blank cell that is styled or merged, and a whole column has a million."""
    lean = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(lean, "w") as target:
        if sum(each.file_size for each in source.infolist()) > _LARGEST:
            raise ValueError(f"it unpacks to more than {_LARGEST // 10**6} MB")
        for name in source.namelist():
            with source.open(name) as part:
                target.writestr(name, _lean_sheet(part) if "worksheets/" in name else part.read())
            if lean.tell() > _LARGEST_CONTENT:
                raise ValueError(f"its cells take more than {_LARGEST_CONTENT // 10**6} MB")
    return lean


def _lean_sheet(part: Any) -> bytes:
    root = re.search(rb"<([\w.-]+:|)worksheet\b", part.peek(2**12))

    def pattern(text: str) -> re.Pattern[bytes]:
        return re.compile(text.encode().replace(b"~", re.escape(root[1]) if root else b""))

    cells, rows = pattern(_BLANK_CELLS), pattern(_BLANK_ROW)
    # A blank that is split between two pieces merely stays.
    pieces = iter(lambda: part.read(2**20), b"")
    sheet = b"".join(rows.sub(b"", cells.sub(lambda run: b"" if run[2] is None else run[1], each)) for each in pieces)
    if len(pattern(r"<~c[\s/>]").findall(sheet)) > _MOST_CELLS:
        raise ValueError(f"a sheet has over {_MOST_CELLS:,} cells, formulas that give nothing included")
    last = max((int(number or 2**20) for number in pattern(_FILLED_ROW).findall(sheet)), default=1)

    def narrowed(found: re.Match[bytes]) -> bytes:
        column, top, bottom = found[2] or b"A", int(found[3] or 1), int(found[4] or last)
        return b"%b%b%d:%b%d" % (found[1], column, top, column, max(min(bottom, last, top + _LONGEST_MERGE), top))

    return pattern(_MERGED).sub(narrowed, pattern(_LINK).sub(b"", sheet))


def _lines(sheet: Any, formulas: Any) -> list[Line]:
    rows: dict[int, dict[int, Any]] = {}
    for (row, column), cell in sheet._cells.items():  # iterating would create every blank cell up to the last styled
        if cell.value is not None:
            rows.setdefault(row, {})[column] = _shown(cell)
        elif formulas.cell(row, column).data_type == "f" and cell.data_type == "n":
            rows.setdefault(row, {})[column] = UserError("is a formula with no result. Open the file and save it")
    header = next((row for row in sorted(rows)[:50] if known(list(rows[row].values()))), 0)
    for span in sheet.merged_cells.ranges:  # one file beside several prompts
        if (value := rows.get(span.min_row, {}).get(span.min_col)) and span.min_row > header:
            for row in rows.keys() & range(span.min_row, span.max_row + 1):
                rows[row][span.min_col] = value
    return [(row, [cells.get(at, "") for at in range(1, max(cells) + 1)]) for row, cells in sorted(rows.items())]


def _shown(cell: Any) -> str | UserError:
    """A number as its format shows it, since that is what was typed."""
    value = cell.value
    if cell.data_type == "e":
        return UserError(f"is the error {value}")
    form = re.sub(r"\[\$([^-\[\]]*+)[^\[\]]*+\]", r"\1", cell.number_format.split(";")[0])
    form = re.sub(r'\[[^\[\]]*+\]|[_*].|["\\]', "", form)
    if isinstance(value, date | time):
        if isinstance(value, datetime) and value.time() == time():
            return value.date().isoformat()
        return UserError("is a time, which has many spellings. Format the cell as text and type it again")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if not (found := re.fullmatch(r"([^#0]*+)([#,]*+)(0++)(?:\.(0++))?([^#0]*+)", form)):
        return f"{value:.15g}"
    before, thousands, whole, decimals, after = found.groups("")
    width = len(whole) + len(decimals) + bool(decimals)
    grouping = "," if "," in thousands else ""
    return f"{before}{value * (100 if '%' in after else 1):0{width}{grouping}.{len(decimals)}f}{after}"
