"""Collects the blocks that the parser of any format finds, maps their boxes to the page, and bounds their tables."""

import re
from collections.abc import Sequence
from dataclasses import replace

from vlmdemo.families.documents.structure import Block, BlockKind, Box, Document, Rows, TableCell
from vlmdemo.families.grounding import Extent, is_on_picture, sort_corners, to_pixels
from vlmdemo.families.layout import Visual

MAX_LIST_LEVEL = 8
MAX_HEADING_LEVEL = 6
CHECKED_BOX = "☑"
EMPTY_BOX = "☐"

_MAX_COLUMN_SPAN = 100
_MAX_MERGED_AREA = 20_000  # How many further places of their grids the merged cells of one page may cover.
_MAX_NOTES = 12
_MAX_NAME_LENGTH = 40
_BULLET = re.compile(r"^(?:[•·▪◦] )+")
_COORDINATE = re.compile(r"-?\d{1,9}(?:\.\d+)?", re.ASCII)

# What the makers call each kind of block, in lower case and with underscores.
_LABELS: dict[BlockKind, str] = {
    "title": "title doc_title",
    "heading": "section_header sub_title subtitle heading paragraph_title",
    "text": "text paragraph plain_text reference handwritten_text complex_block form table_of_contents list_group list "
    "table document_index key_value_region smiles",  # A table is known by its cells, and not by its label.
    "list_item": "list_item",
    "formula": "formula equation equation_block display_formula",
    "code": "code code_block",
    "caption": "caption image_caption table_caption figure_caption figure_title",
    "footnote": "footnote table_footnote image_footnote page_footnote",
    "picture": "picture image figure chart diagram",
    "page_header": "page_header header",
    "page_footer": "page_footer footer page_number",
}
_KINDS = {label: kind for kind, labels in _LABELS.items() for label in labels.split()}


def find_kind(label: str) -> BlockKind | None:
    """Return the kind of block that a model's label, such as "Section-Header", stands for."""
    return _KINDS.get(re.sub(r"[-\s]", "_", label.strip().lower()))


def may_begin_label(text: str) -> bool:
    """Return whether a text may be a known label that is cut short."""
    return any(label.startswith(text) for label in _KINDS)


def read_coordinates(text: str) -> list[float]:
    """Return the numbers in a box as a model wrote it."""
    return [float(number) for number in _COORDINATE.findall(text)]


class DocumentBuilder:
    """A document to which blocks and notes are still being added."""

    def __init__(self, visual: Visual | None) -> None:
        self.visual = visual
        self.blocks: list[Block] = []
        self._notes: list[str] = []
        self._spare_area = _MAX_MERGED_AREA

    def add_text(self, kind: BlockKind, text: str, box: Box | None = None, level: int = 0) -> None:
        """Add a block with its spaces tidied, unless it is empty. Only a picture needs no text."""
        if kind == "code":
            text = text.strip("\n").rstrip()
        elif kind in ("title", "heading", "formula"):
            text = " ".join(text.split())
        else:
            text = _tidy_lines(text)
        if kind == "list_item":
            text = _BULLET.sub("", text)
        if text or kind == "picture":
            self.blocks.append(Block(kind, text, box, _bound_level(kind, level)))

    def add_table(self, rows: Sequence[Sequence[TableCell]], box: Box | None) -> None:
        """Add a table, unless it has no cells."""
        if any(rows):
            self.blocks.append(Block("table", box=box, rows=self._bound_spans(rows)))

    def note(self, sentence: str) -> None:
        """Add a note, once."""
        if sentence not in self._notes and len(self._notes) < _MAX_NOTES:
            self._notes.append(sentence)

    def note_unknown(self, name: str) -> None:
        """Say that a tag or a label was not understood."""
        self.note(f'The markup "{name[:_MAX_NAME_LENGTH]}" is not known. Its text was kept.')

    def mark_cut(self, first_open_block: int) -> None:
        """Say that the answer is cut short, and flag the last block if its index is at least `first_open_block`."""
        if len(self.blocks) > max(first_open_block, 0):
            self.blocks[-1] = replace(self.blocks[-1], is_unfinished=True)
            sentence = f"The answer ends in an unfinished {self.blocks[-1].kind.replace('_', ' ')} block."
        else:
            sentence = "The answer ends before its markup does."
        if sentence not in self._notes:
            self._notes.insert(0, sentence)

    def map_box(self, coordinates: Sequence[float], extent: Extent) -> Box | None:
        """Return the box in the page's pixels that holds one or more boxes in the model's coordinates."""
        if self.visual is None or not coordinates or len(coordinates) % 4:
            return None
        xs, ys = coordinates[0::2], coordinates[1::2]
        corners = [(min(xs), min(ys)), (max(xs), max(ys))]
        if not is_on_picture(corners, extent):
            self.note("A box lies outside the page, and is not drawn.")
            return None
        top_left, bottom_right = sort_corners(*(to_pixels(x, y, self.visual, extent) for x, y in corners))
        return *top_left, *bottom_right

    def build(self) -> Document:
        """Return the document as it stands."""
        return Document(tuple(self.blocks), tuple(self._notes))

    def _bound_spans(self, rows: Sequence[Sequence[TableCell]]) -> Rows:
        """Return the rows with tidy text, and with spans that stay inside the table and make no huge grid."""
        bounded_rows = []
        for row_index, row in enumerate(rows):
            cells = []
            for cell in row:
                row_span = min(cell.row_span, len(rows) - row_index)
                column_span = cell.column_span
                merged_area = row_span * column_span - 1
                if column_span > _MAX_COLUMN_SPAN or merged_area > self._spare_area:
                    self.note("A merged cell was too large, and is shown as a single cell.")
                    row_span = column_span = 1
                else:
                    self._spare_area -= merged_area
                cells.append(TableCell(_tidy_lines(cell.text), row_span, column_span, cell.is_header))
            bounded_rows.append(tuple(cells))
        return tuple(bounded_rows)


def _tidy_lines(text: str) -> str:
    lines = (" ".join(line.split()) for line in text.splitlines())
    return "\n".join(line for line in lines if line)


def _bound_level(kind: BlockKind, level: int) -> int:
    if kind == "heading":
        return min(max(level, 2), MAX_HEADING_LEVEL)
    if kind == "list_item":
        return min(max(level, 0), MAX_LIST_LEVEL)
    return 1 if kind == "title" else 0
