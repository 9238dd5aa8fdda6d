"""Find the rows and columns among a reference's words, from its markup or else from their places on the page."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from vlmdemo.evals.documents.page_layout import group_lines, measure_height
from vlmdemo.evals.documents.references import Reference
from vlmdemo.evals.documents.words import Word
from vlmdemo.families.documents.structure import Box, Document, Rows
from vlmdemo.media.text_layer import join_boxes

# These are multiples of a line's height.
_MIN_CELL_GAP = 0.5
_MAX_ROW_GAP = 2.5

_MAX_CELL_WORDS = 6  # A longer stretch of a line is prose.
_MAX_USUAL_CELL_WORDS = 3
_MIN_COLUMN_CELLS = 3


class Cell(NamedTuple):
    text: str
    positions: tuple[int, ...]  # Those of its words in the reference.
    row: int  # The cells of one row have the same number, which no other row on the page has.


Column = list[Cell]  # Its cells go from top to bottom, without the empty ones.


def find_tables(reference: Reference) -> list[list[Column]]:
    """Return the columns of each table. Columns that have a row in common belong to one table."""
    if reference.document:
        columns = _read_columns(reference.document, reference.words)
    else:
        columns = [column for column in _stack_cells(reference) if not _is_narrow_prose(column)]

    tables: list[list[Column]] = []
    last_row = -1
    for column in sorted(columns, key=lambda column: column[0].row):
        if len(column) < _MIN_COLUMN_CELLS:
            continue
        if column[0].row > last_row:
            tables.append([])
        tables[-1].append(column)
        last_row = max(last_row, column[-1].row)
    return [table for table in tables if len(table) > 1]


def _is_narrow_prose(column: Column) -> bool:
    return median(len(cell.positions) for cell in column) > _MAX_USUAL_CELL_WORDS


def _read_columns(document: Document, words: Sequence[Word]) -> list[Column]:
    positions_by_cell = defaultdict(list)
    for position, word in enumerate(words):
        positions_by_cell[word.span.block, word.span.cell].append(position)

    columns = defaultdict(list)
    row_count = 0
    for block_index, block in enumerate(document.blocks):
        for (row, index), column in _number_columns(block.rows).items():
            positions = positions_by_cell[block_index, (row, index)]
            if positions:
                columns[block_index, column].append(
                    Cell(block.rows[row][index].text, tuple(positions), row_count + row)
                )
        row_count += len(block.rows)
    return list(columns.values())


def _number_columns(rows: Rows) -> dict[tuple[int, int], int]:
    """Return the column in which each cell begins, by its row and its index in that row."""
    columns = {}
    free_from_row: dict[int, int] = {}
    for row_index, row in enumerate(rows):
        column = 0
        for index, cell in enumerate(row):
            while free_from_row.get(column, 0) > row_index:
                column += 1
            columns[row_index, index] = column
            for _ in range(cell.column_span):
                free_from_row[column] = row_index + cell.row_span
                column += 1
    return columns


def _stack_cells(reference: Reference) -> list[Column]:
    """Return the stacks of short stretches of text that stand under one another."""
    boxes = [word.box for word in reference.words if word.box]
    columns: list[Column] = []
    open_columns: list[tuple[Box, Column]] = []  # Each has the box of its last cell.
    for row, line in enumerate(group_lines(boxes)):
        for positions in _split_line(line, boxes):
            box = join_boxes(*(boxes[position] for position in positions))
            min_bottom = box[1] - _MAX_ROW_GAP * measure_height(box)
            open_columns = [(last, cells) for last, cells in open_columns if last[3] >= min_bottom]
            above = [cells for last, cells in open_columns if _overlap_across(last, box)]
            open_columns = [(last, cells) for last, cells in open_columns if not _overlap_across(last, box)]
            if len(positions) > _MAX_CELL_WORDS:
                continue
            if len(above) != 1:
                above = [[]]
                columns.append(above[0])
            above[0].append(Cell(quote_words(reference, positions), tuple(positions), row))
            open_columns.append((box, above[0]))
    return columns


def _split_line(line: list[int], boxes: list[Box]) -> list[list[int]]:
    stretches: list[list[int]] = []
    for position in line:
        box = boxes[position]
        if not stretches or box[0] - boxes[stretches[-1][-1]][2] > _MIN_CELL_GAP * measure_height(box):
            stretches.append([])
        stretches[-1].append(position)
    return stretches


def _overlap_across(first: Box, second: Box) -> bool:
    return first[0] < second[2] and second[0] < first[2]


def quote_words(reference: Reference, positions: Sequence[int]) -> str:
    """Return these words of a text layer as the page has them, with the punctuation that is attached to them."""
    text = reference.text
    pieces = {}
    for position in sorted(positions):
        span = reference.words[position].span
        start = span.start
        while start > 0 and not text[start - 1].isspace():
            start -= 1
        end = span.end
        while end < len(text) and not text[end].isspace():
            end += 1
        pieces[start] = text[start:end]
    return " ".join(pieces.values())
