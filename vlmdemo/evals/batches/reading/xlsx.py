"""Reads an XLSX file's visible worksheets, with each cell as the spreadsheet program shows it.

openpyxl makes an object for each blank cell that is styled or merged, and a styled column has a million of those.
So the worksheets' XML is shrunk before openpyxl sees it.
"""

import io
import re
import warnings
import zipfile
from datetime import date, datetime, time
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import partial
from typing import Any, NamedTuple

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.evals.batches.questions import DateOrder
from vlmdemo.evals.batches.reading.headings import HEADER_SEARCH_ROWS, score_as_header

_MAX_UNPACKED_BYTES = 400_000_000
_MAX_SHRUNK_BYTES = 60_000_000
_MAX_CELLS = 250_000  # In one worksheet.
_MAX_MERGED_ROWS = 10_000
_LAST_POSSIBLE_ROW = 2**20
_CHUNK_BYTES = 2**20
_ROOT_TAG_SEARCH_BYTES = 2**12

# The XML is edited with patterns, since a parser takes several times as long over millions of blank cells.
# A worksheet looks like this: <sheetData><row r="1"><c r="A1"><v>5</v></c></row></sheetData>
# In the patterns, `~` stands for the namespace prefix that some programs put before each tag, as in <x:row>.

# A tag's attributes, up to the opening quote of its address: r="
_ADDRESS = r"""(?:\s[^<>]*?)?\sr\s*=\s*["']"""
# All of a tag between its name and its ">".
_ATTRIBUTES = r"(?=[\s/>])[^<>]*+"
# The tags that would hold a cell's value, with nothing in them: <v></v> or <is><t/></is>
_EMPTY_VALUE = rf"(?:\s*+</?~(?:v|is|t){_ATTRIBUTES}>)*+"
# A run of blank cells: <c r="B1" s="3"/><c r="C1"><v/></c>
# A cell without an address is placed by counting the cells before it, so the blanks before such a cell must stay.
# The empty group `must_stay` is a flag for that: it is None if the row ends, or a cell with an address comes next.
_BLANK_CELLS = (
    rf"(?:<~c{_ATTRIBUTES}(?:(?<=/)>|>{_EMPTY_VALUE}\s*+</~c>)\s*+)++"
    rf"(?:(?=</~row>|<~c{_ADDRESS})|(?P<must_stay>))"
)
# A row with no cells, unless a row without an address comes next: <row r="7" s="3"/>
_BLANK_ROW = rf"<~row{_ATTRIBUTES}(?:(?<=/)>|>\s*+</~row>)\s*+(?=</~sheetData>|<~row{_ADDRESS})"
# The start of a row that has a cell. The group is the row's number, if it states one: <row r="7"><c
_FILLED_ROW = rf"<~row(?>{_ADDRESS}(\d+)|)[^<>]*+(?<!/)>\s*+<~c[\s>]"
# A range of merged cells, which may be whole columns or rows: <mergeCell ref="A2:C9
_MERGED_RANGE = (
    r"""(?P<tag><~mergeCell\s[^<>]*?ref\s*=\s*["'])"""
    r"\$?+(?P<left>[A-Z]*+)\$?+(?P<top>\d*+):\$?[A-Z]*\$?(?P<bottom>\d*)"
)
# A link, which may cover a whole range of cells too: <hyperlink ref="A1:A9" r:id="rId1"/>
_HYPERLINK = rf"<~hyperlink{_ATTRIBUTES}(?:(?<=/)>|>\s*</~hyperlink>)"
_CELL_START = r"<~c[\s/>]"
# The root tag, whose group is the namespace prefix or empty: <x:worksheet
_ROOT_TAG = re.compile(rb"<([\w.-]+:|)worksheet\b")

# In a number format, a currency with its locale. The group is the symbol: [$€-407]
_CURRENCY_CODE = re.compile(r"\[\$([^-\[\]]*+)[^\[\]]*+\]")
# In a number format, what is not shown: a colour such as [Red], padding such as _) or *-, quotes and backslashes.
_UNSHOWN_CODES = re.compile(r'\[[^\[\]]*+\]|[_*].|["\\]')
# A number format with a fixed number of decimals: $#,##0.00 or 0.0% or 000
_FIXED_POINT_FORMAT = re.compile(
    r"(?P<prefix>[^#0]*+)(?P<optional_digits>[#,]*+)(?P<digits>0++)(?:\.(?P<decimals>0++))?(?P<suffix>[^#0]*+)"
)
# A file names these formats by a number, and each reader's Excel shows them in the order of its own country.
_LOCAL_DATE_FORMATS = ("mm-dd-yy", "m/d/yy h:mm")


class RoundedNumber(str):
    """A number as its format shows it, where that hides some of its digits."""

    stored: str  # The number with all its digits.


class DateCell(str):
    """A date, written as 2019-01-09."""

    order: DateOrder | None  # How the sheet shows it.


class RawRow(NamedTuple):
    """A row of a worksheet or a CSV file, before it is known which row is the header."""

    number: int
    cells: list[Any]


def read_visible_worksheets(content: bytes) -> dict[str, list[RawRow]]:
    """Return the rows of each visible worksheet, by its title."""
    import openpyxl

    try:
        shrunk = _shrink_workbook(content)
        with warnings.catch_warnings(action="ignore"):
            # openpyxl gives either the formulas or their stored results.
            with_results = openpyxl.load_workbook(shrunk, data_only=True)
            with_formulas = openpyxl.load_workbook(shrunk, data_only=False)
    except Exception as error:
        raise UserError(f"cannot be read as XLSX ({first_line(error)}). Save it again as XLSX or CSV.") from error
    return {
        worksheet.title: _read_rows(worksheet, with_formulas[worksheet.title])
        for worksheet in with_results.worksheets
        if worksheet.sheet_state == "visible"
    }


def _shrink_workbook(content: bytes) -> io.BytesIO:
    """Return a copy of the archive with each worksheet shrunk. Raise a ValueError if it is too large."""
    shrunk = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(shrunk, "w") as target:
        if sum(entry.file_size for entry in source.infolist()) > _MAX_UNPACKED_BYTES:
            raise ValueError(f"it unpacks to more than {_MAX_UNPACKED_BYTES // 10**6} MB")
        for name in source.namelist():
            with source.open(name) as member:
                member_content = _shrink_worksheet(member) if "worksheets/" in name else member.read()
            target.writestr(name, member_content)
            if shrunk.tell() > _MAX_SHRUNK_BYTES:
                raise ValueError(f"its cells take more than {_MAX_SHRUNK_BYTES // 10**6} MB")
    return shrunk


def _shrink_worksheet(file: Any) -> bytes:
    """Return a worksheet's XML without blank cells, blank rows and links, and with its merged ranges narrowed."""
    root_tag = _ROOT_TAG.search(file.peek(_ROOT_TAG_SEARCH_BYTES))
    namespace_prefix = root_tag[1] if root_tag else b""

    def compile_pattern(pattern: str) -> re.Pattern[bytes]:
        return re.compile(pattern.encode().replace(b"~", re.escape(namespace_prefix)))

    blank_cells = compile_pattern(_BLANK_CELLS)
    blank_row = compile_pattern(_BLANK_ROW)
    chunks = []
    while chunk := file.read(_CHUNK_BYTES):  # A blank that is split between two chunks merely stays.
        chunk = blank_cells.sub(_drop_blanks_unless_needed, chunk)
        chunks.append(blank_row.sub(b"", chunk))
    xml = b"".join(chunks)

    if len(compile_pattern(_CELL_START).findall(xml)) > _MAX_CELLS:
        raise ValueError(f"a sheet has over {_MAX_CELLS:,} cells, formulas that give nothing included")
    filled_row_numbers = compile_pattern(_FILLED_ROW).findall(xml)
    last_row = max((int(number or _LAST_POSSIBLE_ROW) for number in filled_row_numbers), default=1)
    xml = compile_pattern(_HYPERLINK).sub(b"", xml)
    return compile_pattern(_MERGED_RANGE).sub(partial(_narrow_merged_range, last_row=last_row), xml)


def _drop_blanks_unless_needed(match: re.Match[bytes]) -> bytes:
    return b"" if match["must_stay"] is None else match[0]


def _narrow_merged_range(match: re.Match[bytes], last_row: int) -> bytes:
    """Cut a merged range down to its first column, and end it by the last row that has cells."""
    column = match["left"] or b"A"
    top = int(match["top"] or 1)
    bottom = int(match["bottom"] or last_row)
    bottom = min(bottom, last_row, top + _MAX_MERGED_ROWS)
    bottom = max(bottom, top)
    return b"%b%b%d:%b%d" % (match["tag"], column, top, column, bottom)


def _read_rows(worksheet: Any, with_formulas: Any) -> list[RawRow]:
    """Return the rows that are not blank. `with_formulas` is the same worksheet, loaded with its formulas."""
    grid: dict[int, dict[int, Any]] = {}  # By row and then by column, both from 1.
    # The public ways to iterate would create every blank cell up to the last one that is styled.
    for (row, column), cell in worksheet._cells.items():
        if cell.value is not None:
            grid.setdefault(row, {})[column] = _show_cell(cell)
            continue
        is_formula = with_formulas.cell(row, column).data_type == "f"
        # "n" is openpyxl's default type. A formula whose stored result is an empty text has a text's type instead.
        has_no_result = cell.data_type == "n"
        if is_formula and has_no_result:
            grid.setdefault(row, {})[column] = UserError("is a formula with no result. Open the file and save it")
    _fill_merged_cells(grid, worksheet.merged_cells.ranges)

    raw_rows = []
    for row, cells_by_column in sorted(grid.items()):
        cells = [cells_by_column.get(column, "") for column in range(1, max(cells_by_column) + 1)]
        raw_rows.append(RawRow(row, cells))
    return raw_rows


def _fill_merged_cells(grid: dict[int, dict[int, Any]], merged_ranges: Any) -> None:
    """Give a merged cell's value to each row that it spans, as when several prompts share a file. Skip the header."""
    first_rows = sorted(grid)[:HEADER_SEARCH_ROWS]
    header_row = next((row for row in first_rows if score_as_header(list(grid[row].values())) > 0), 0)
    for merged in merged_ranges:
        value = grid.get(merged.min_row, {}).get(merged.min_col)
        if value and merged.min_row > header_row:
            for row in grid.keys() & range(merged.min_row, merged.max_row + 1):
                grid[row][merged.min_col] = value


def _show_cell(cell: Any) -> str | UserError:
    """Return a cell's text, or an error to raise if the cell is ever used."""
    value = cell.value
    if cell.data_type == "e":
        return UserError(f"is the error {value}")
    if isinstance(value, datetime) and value.time() == time():  # Excel stores a date as its midnight.
        date_cell = DateCell(value.date().isoformat())
        date_cell.order = _find_date_order(cell.number_format)
        return date_cell
    if isinstance(value, date | time):
        return UserError("is a time, which has many spellings. Format the cell as text and type it again")
    if isinstance(value, int | float) and not isinstance(value, bool):
        return _show_number(value, cell.number_format)
    return str(value)


def _find_date_order(number_format: str) -> DateOrder | None:
    """Return the order in which a date's format shows the day and the month, if it shows both as numbers."""
    if number_format in _LOCAL_DATE_FORMATS:
        return None
    letters = re.findall("d+|m+|y+", _UNSHOWN_CODES.sub("", number_format.split(";")[0].lower()))
    orders: dict[tuple[str, ...], DateOrder] = {("d", "m"): "dmy", ("m", "d"): "mdy"}
    return orders.get(tuple(code[0] if len(code) <= len("mm") else code for code in letters[:2]))


def _show_number(value: float, number_format: str) -> str:
    """Return a number as its format shows it, since that is what was typed: 7 in the format 000 is "007"."""
    stored = f"{value:.15g}"  # Excel keeps 15 significant digits.
    positive_format = number_format.split(";")[0]
    positive_format = _CURRENCY_CODE.sub(r"\1", positive_format)
    positive_format = _UNSHOWN_CODES.sub("", positive_format)
    parts = _FIXED_POINT_FORMAT.fullmatch(positive_format)
    if not parts:
        return stored
    exact = Decimal(stored).scaleb(2 if "%" in parts["suffix"] else 0)
    decimal_count = len(parts["decimals"] or "")
    width = len(parts["digits"])
    if decimal_count:
        width += len(".") + decimal_count
    thousands_separator = "," if "," in parts["optional_digits"] else ""
    with localcontext(rounding=ROUND_HALF_UP):  # Excel rounds 12.5 to 13, where Python would give 12.
        digits = format(exact, f"0{width}{thousands_separator}.{decimal_count}f")  # Such as "04,.2f" for #,##0.00
    shown = parts["prefix"] + digits + parts["suffix"]
    if Decimal(digits.replace(",", "")) == exact:
        return shown
    rounded = RoundedNumber(shown)
    rounded.stored = f"{parts['prefix']}{exact:f}{parts['suffix']}"
    return rounded
