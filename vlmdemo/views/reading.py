"""The reading view: a page beside the document that a model made of it. Its script and style are `static/reading.*`.

The HTML is built from the parsed structure alone, with all of the model's text escaped, so nothing in an answer can
run or fetch anything.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from html import escape
from unicodedata import bidirectional

from vlmdemo.families.documents.structure import Block, Document, TableCell, TextSpan
from vlmdemo.views.formulas import render_formula

_Range = tuple[int, int]  # the start and end of some characters of a text
# A block's invented text, by the (row, index) of its cell, or under None for the block's own text.
_RangesByCell = dict[tuple[int, int] | None, list[_Range]]

# Its LaTeX holds no further opening delimiter, so that a text with many unclosed ones is still read in linear time.
_INLINE_FORMULA = re.compile(r"\\\(((?:(?!\\\().)+?)\\\)", re.DOTALL)
_LIST_MARKER = re.compile(r"\s*(?:[•◦▪·–*-]|\(?\w{1,3}[.)])\s")
_DIRECTION_SAMPLE_CHARS = 200
_MAX_LIST_INDENT = 6


def render_reading_view(
    document: Document,
    picture_url: str,
    page_size: tuple[int, int],
    lost_boxes: Iterable[Sequence[float]] = (),
    invented_spans: Iterable[TextSpan] = (),
    *,
    title: str = "The page",
    is_streaming: bool = False,
) -> str:
    """Return a page's picture beside its rendered document, with the document's notes below.

    Boxes are in the pixels of `page_size`, whatever the picture's own size. Without a `picture_url`, the document
    stands alone. While `is_streaming`, an unfinished block is not called cut off, and the notes are held back.
    """
    page = _render_page(document, picture_url, page_size, lost_boxes, title) if picture_url else ""
    blocks = _render_blocks(document, invented_spans)
    notes = "" if is_streaming else "".join(f"<p>{escape(note)}</p>" for note in document.notes)
    return (
        f'<div class="reading{" streaming" if is_streaming else ""}">'
        f'<header><span dir="auto">{escape(title)}</span>{_render_zoom_button() if page else ""}</header>'
        f'<div class="reading-panes">{page}'
        f'<div class="reading-text" role="group" aria-label="The result: use the arrow keys">{blocks}</div></div>'
        f'<div class="reading-notes">{notes}</div></div>'
    )


def _render_zoom_button() -> str:
    return '<button type="button" class="reading-zoom" aria-pressed="false">Enlarge the page</button>'


# The page.


def _render_page(
    document: Document, picture_url: str, size: tuple[int, int], lost_boxes: Iterable[Sequence[float]], title: str
) -> str:
    """Return the page's picture under its boxes. The picture comes first, so that a redraw leaves it in place."""
    boxes = [f'<i class="reading-lost" style="{_place_box(box, size)}"></i>' for box in lost_boxes]
    placed_blocks = [(index, block.box) for index, block in enumerate(document.blocks) if block.box]
    # The smaller boxes lie on top, so that a caption inside a picture can be pointed at.
    placed_blocks.sort(key=lambda placed: _measure_area(placed[1]), reverse=True)
    boxes += [f'<i data-block="{index}" style="{_place_box(box, size)}"></i>' for index, box in placed_blocks]
    width, height = size
    picture = f'<img loading="lazy" src="{escape(picture_url)}" alt="{escape(title)}">'
    return (
        '<div class="reading-page" role="group" aria-label="The page" tabindex="0">'
        f'<div class="reading-sheet" style="aspect-ratio:{width}/{height}">{picture}{"".join(boxes)}</div></div>'
    )


def _measure_area(box: Sequence[float]) -> float:
    left, top, right, bottom = box
    return (right - left) * (bottom - top)


def _place_box(box: Sequence[float], size: tuple[int, int]) -> str:
    """Return the CSS that puts a box on the page at any zoom."""
    left, top, right, bottom = box
    width, height = size
    return (
        f"left:{left / width:.2%};top:{top / height:.2%};"
        f"width:{(right - left) / width:.2%};height:{(bottom - top) / height:.2%}"
    )


# The result.


def _render_blocks(document: Document, invented_spans: Iterable[TextSpan]) -> str:
    invented_by_block: dict[int, _RangesByCell] = defaultdict(lambda: defaultdict(list))
    for span in invented_spans:
        invented_by_block[span.block][span.cell].append((span.start, span.end))

    elements = []
    for index, block in enumerate(document.blocks):
        content = _render_content(block, invented_by_block[index])
        unfinished = " data-unfinished" if block.is_unfinished else ""
        tab_index = 0 if index == 0 else -1  # One stop for the Tab key. The arrow keys go on from there.
        elements.append(
            f'<div data-block="{index}" data-kind="{escape(block.kind)}" tabindex="{tab_index}"{unfinished}>'
            f"{content}</div>"
        )
    return "".join(elements)


def _render_content(block: Block, invented: _RangesByCell) -> str:
    ranges = invented[None]
    if block.kind == "formula":
        return _mark_if(bool(ranges), render_formula(block.text, block.text, display=True))
    if block.kind == "code":
        return f'<pre dir="ltr">{_render_plain_text(block.text, 0, len(block.text), ranges)}</pre>'

    text = _render_text(block.text, ranges)
    direction = f'dir="{_find_direction(block.text)}"'
    if block.kind in ("title", "heading"):
        level = min(6, max(1, block.level) + 1)  # The page around the view has the <h1>.
        return f"<h{level} {direction}>{text}</h{level}>"
    if block.kind == "list_item":
        bullet = "" if _LIST_MARKER.match(block.text) else ' class="bulleted"'
        return f'<p {direction}{bullet} style="--indent:{min(block.level, _MAX_LIST_INDENT):d}">{text}</p>'
    paragraph = f"<p {direction}>{text}</p>" if text else ""
    return paragraph + _render_table(block.rows, invented)


def _render_table(rows: Sequence[Sequence[TableCell]], invented: _RangesByCell) -> str:
    html_rows = []
    for row_index, row in enumerate(rows):
        cells = [_render_cell(cell, invented[row_index, index]) for index, cell in enumerate(row)]
        html_rows.append(f"<tr>{''.join(cells)}</tr>")
    return f"<table><tbody>{''.join(html_rows)}</tbody></table>" if rows else ""


def _render_cell(cell: TableCell, invented: Sequence[_Range]) -> str:
    tag = "th" if cell.is_header else "td"
    attributes = ""
    if cell.row_span > 1:
        attributes += f' rowspan="{cell.row_span:d}"'
    if cell.column_span > 1:
        attributes += f' colspan="{cell.column_span:d}"'
    if _find_direction(cell.text) == "rtl":
        attributes += ' dir="rtl"'
    return f"<{tag}{attributes}>{_render_text(cell.text, invented)}</{tag}>"


def _render_text(text: str, invented: Sequence[_Range]) -> str:
    """Return a text with its formulas typeset and its invented parts marked. A formula is marked as a whole."""
    pieces = []
    position = 0
    for formula in _INLINE_FORMULA.finditer(text):
        pieces.append(_render_plain_text(text, position, formula.start(), invented))
        is_invented = any(start < formula.end() and end > formula.start() for start, end in invented)
        pieces.append(_mark_if(is_invented, render_formula(formula[1], formula[0], display=False)))
        position = formula.end()
    pieces.append(_render_plain_text(text, position, len(text), invented))
    return "".join(pieces)


def _render_plain_text(text: str, start: int, end: int, invented: Sequence[_Range]) -> str:
    """Return `text[start:end]` escaped, with the invented ranges marked. Those may overlap, or reach beyond it."""
    pieces = []
    position = start
    for range_start, range_end in sorted(invented):
        mark_start = max(range_start, position)
        mark_end = min(range_end, end)
        if mark_start < mark_end:
            pieces.append(escape(text[position:mark_start]))
            pieces.append(_mark_if(True, escape(text[mark_start:mark_end])))
            position = mark_end
    pieces.append(escape(text[position:end]))
    return "".join(pieces)


def _mark_if(is_invented: bool, html: str) -> str:
    return f'<mark class="reading-invented" title="Not in the reference">{html}</mark>' if is_invented else html


def _find_direction(text: str) -> str:
    """Return the direction of most of a text's letters. A browser would go by the first, which may be a Latin name."""
    classes = [bidirectional(character) for character in text[:_DIRECTION_SAMPLE_CHARS]]
    right_to_left_count = classes.count("R") + classes.count("AL")
    return "rtl" if right_to_left_count > classes.count("L") else "ltr"
