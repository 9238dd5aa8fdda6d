"""The structure of a transcribed page, which is the same whatever format the model wrote."""

from dataclasses import dataclass
from typing import Literal

BlockKind = Literal[
    "title",
    "heading",
    "text",
    "list_item",
    "table",
    "formula",
    "code",
    "caption",
    "footnote",
    "picture",
    "page_header",
    "page_footer",
]
Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class TableCell:
    """A cell of a table, which covers several rows or columns if it is merged."""

    text: str
    row_span: int = 1
    column_span: int = 1
    is_header: bool = False


Rows = tuple[tuple[TableCell, ...], ...]


@dataclass(frozen=True)
class Block:
    r"""A part of a page, such as a paragraph or a table.

    `text` has no markup, except that inline formulas are LaTeX between `\(` and `\)`. A formula's text is bare LaTeX.
    A numbered list item's text starts with its number. A table has `rows` and no text.
    `box` is (x0, y0, x1, y1) in the pixels of the whole page.
    `level` is 1 for a title, 2 to 6 for a heading, and a list item's depth from 0.
    `rows` are as in HTML: a merged cell appears once, in the row where it starts.
    """

    kind: BlockKind
    text: str = ""
    box: Box | None = None
    level: int = 0
    rows: Rows = ()
    is_unfinished: bool = False


@dataclass(frozen=True)
class Document:
    """A page's blocks in reading order, with notes that say what was cut or not understood."""

    blocks: tuple[Block, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class TextSpan:
    """A stretch of a block's text, or with `cell` as (row, index in the row) of a cell's text."""

    block: int
    cell: tuple[int, int] | None
    start: int
    end: int
