"""Reads what a row asks about: its files, and the page, region or span of the first."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from vlmdemo.core.errors import UserError
from vlmdemo.core.units import plural
from vlmdemo.evals.batches.questions import Question, QuestionFile
from vlmdemo.evals.batches.reading.cell_values import (
    parse_file,
    parse_seconds,
    parse_text,
    split_files,
)
from vlmdemo.evals.batches.reading.file_lookup import FileFinder
from vlmdemo.evals.batches.reading.headings import (
    FILE_ROLES,
)
from vlmdemo.evals.batches.reading.role_cells import RoleCells
from vlmdemo.evals.batches.reading.sheets import Row
from vlmdemo.evals.batches.reading.true_spans import are_span_columns_true
from vlmdemo.media import Region, parse_region

_MAX_PAGE_DIGITS = 6
_MAX_ROW_INDEX_LENGTH = 64  # A file cell up to this long may be another row's index. A longer one may be a picture.
_MAX_MISSING_NAME_LENGTH = 200
_SUFFIXES_BY_FIRST_BYTES = {b"\xff\xd8": "jpg", b"\x89P": "png", b"GI": "gif", b"RI": "webp"}
_WEB_ADDRESS = re.compile(r"(?:https?|ftp|s3|gs)://", re.IGNORECASE)


class FileReader:
    """Reads the files of one table's rows."""

    def __init__(self, table_name: str, cells: RoleCells, task: str | None, find_file: FileFinder) -> None:
        self.fileless_row_numbers: list[int] = []
        self._table_name = table_name
        self._cells = cells
        self._task = task
        self._find_file = find_file
        self._notes: dict[str, str] = {}  # One of each kind.
        # Rows may spell a file's name differently. All reuse the first name, or the first error, to count as one file.
        self._names_by_path: dict[Path, str] = {}
        self._problems_by_name: dict[str, str] = {}
        self._pictures_by_row_index = self._index_embedded_pictures()

    @property
    def notes(self) -> list[str]:
        notes = []
        if numbers := self.fileless_row_numbers:
            notes.append(f"Left out as having no file: {plural(len(numbers), 'row')}. The first is row {numbers[0]}.")
        return [*notes, *self._notes.values()]

    def list_file_cells(self, row: Row) -> list[Any]:
        """Return a cell for each of the row's files, in order. It is None for a numbered column that is blank."""
        cells = []
        for role in FILE_ROLES:
            if role in self._cells.roles:
                cell = self._cells.get(row, role)
                possible_row_index = cell if isinstance(cell, str) else ""
                cells += split_files(self._pictures_by_row_index.get(possible_row_index, cell)) or [None]
        return cells

    def start_question(self, row: Row, file_cells: Sequence[Any]) -> Question | None:
        """Return a question that has only its files and their part filled in, or None for a row that is only text."""
        files = [self._read_file(row, cell) for cell in file_cells if cell]
        if not files:
            if self._cells.get(row, "file") == "":  # Data sets write null for no file, so this one was forgotten.
                raise UserError("it names no file. Fill in the file column, or delete the row.")
            self.fileless_row_numbers.append(row.number)
            return None
        first, *more_files = files
        page = self._read_page(row)
        region = self._read_region(row)
        return Question(
            first.file,
            first.path,
            prompt="",
            page=page,
            problem=first.problem,
            region=region,
            task=self._task,
            picture=first.picture,
            more_files=tuple(more_files),
            whole_document=not (page or region or self._task),
        )

    def _index_embedded_pictures(self) -> dict[str, Any]:
        """Return the file cells that may hold a picture, by the value in their row's `index` column.

        VLMEvalKit's tables embed each picture in one row only. In other rows, the file cell is that row's index.
        """
        pictures = {}
        for row in self._cells.sheet.rows:
            row_index = row.cells.get("index")
            cell = self._cells.get(row, "file")
            if isinstance(row_index, str) and len(str(cell)) > _MAX_ROW_INDEX_LENGTH:
                pictures[row_index] = cell
        return pictures

    def _read_page(self, row: Row) -> int | None:
        text = self._cells.parse(row, "page", parse_text)
        text = text.removesuffix(".0")  # pandas writes a column that has blanks as floats.
        if not text:
            return None
        if not text.isdecimal() or len(text) > _MAX_PAGE_DIGITS or int(text) == 0:
            raise UserError(f"the page is {text!r}; it must be a whole number from 1.")
        return int(text)

    def _read_region(self, row: Row) -> Region | None:
        if are_span_columns_true(self._cells.roles, self._task):
            return parse_region(self._cells.get(row, "region") or None, None)
        times = [self._cells.parse(row, role, parse_seconds) for role in ("start", "end")]
        span = self._cells.get(row, "span") or None
        if span is None and times[1] is not None:
            span = [times[0] or 0, times[1]]
        elif span is None and times[0]:
            raise UserError("it has a start and no end. Fill in both, or neither.")
        return parse_region(self._cells.get(row, "region") or None, span)

    def _read_file(self, row: Row, cell: Any) -> QuestionFile:
        file = self._cells.parse_value(cell, "file", parse_file)
        if isinstance(file, bytes):
            return QuestionFile(_name_embedded_picture(file), path=None, picture=file)
        if not file:
            raise UserError("it names no file. Fill in the file column, or delete the row.")
        is_address = bool(_WEB_ADDRESS.match(file))
        name = file if is_address else PurePosixPath(file).as_posix()
        try:
            path, is_elsewhere = self._find_file(name)
        except UserError as error:
            cause = str(error)
            if is_address:
                cause = f"{name} is a web address, and a batch fetches nothing. Download the files beside the table."
            problem = self._problems_by_name.setdefault(name, f"{self._table_name}, row {row.number}: {cause}")
            return QuestionFile(name[:_MAX_MISSING_NAME_LENGTH], path=None, problem=problem)
        if is_elsewhere:
            found = PurePosixPath(*path.parts[-2:])
            note = f"Files that are not where the table says are found by their names, such as {found} for {name}."
            self._notes.setdefault("elsewhere", note)
        return QuestionFile(self._names_by_path.setdefault(path, name), path)


def has_file(find_file: FileFinder, cell: Any) -> bool:
    """Tell whether a cell holds a picture, or names a file that can be found. Of several, the first decides."""
    try:
        files = [parse_file(file) for file in split_files(cell)[:1]]
        return any(isinstance(file, bytes) or (file and find_file(file).path.is_file()) for file in files)
    except (UserError, OSError):
        return False


def _name_embedded_picture(picture: bytes) -> str:
    """Return the path in the output folder to which a picture from inside a table is written."""
    suffix = _SUFFIXES_BY_FIRST_BYTES.get(picture[:2], "image")
    return f"pictures/{hashlib.sha256(picture).hexdigest()[:12]}.{suffix}"
