"""Parses DocTags, which granite-docling and SmolDocling write, with its tables in OTSL.

An element is `<text><loc_1><loc_2><loc_3><loc_4>words</text>`. OTSL has one tag for each place in a table's grid.
"""

import re
from dataclasses import dataclass, field, replace

from vlmdemo.families.documents.builder import CHECKED_BOX, EMPTY_BOX, DocumentBuilder, find_kind
from vlmdemo.families.documents.formulas import mark_inline_formula, strip_delimiters
from vlmdemo.families.documents.structure import BlockKind, TableCell

_EXTENT = (500, 500)
_TAG = re.compile(r"<(?P<slash>/?)(?P<name>[A-Za-z_][\w+#-]{0,60})>")
_CUT_TAG = re.compile(r"</?\w{0,60}\Z")
_LOCATION = re.compile(r"loc_(\d{1,9})", re.ASCII)
_HEADING = re.compile(r"section_header_level_(\d{1,3})", re.ASCII)
_KEY_OR_VALUE = re.compile(r"(?:key|value)_\d+")
_WITHOUT_TEXT = re.compile(r"page_break|page_\d+|link_\d+|end_of_utterance")
_CODE_LANGUAGE = re.compile(r"_[^_]+_")  # such as <_Python_>
_OWN_NUMBER = re.compile(r"\(?(?:\d+|[A-Za-z]|[ivx]+)[.)]|\[\d+\]")

_LISTS = ("ordered_list", "unordered_list")
_GROUPS = ("doctag", "otsl", "inline", *_LISTS)
_CHECKBOXES = {"checkbox_selected": CHECKED_BOX, "checkbox_unselected": EMPTY_BOX}
_HEADER_CELLS = ("ched", "rhed", "srow")  # a column's header, a row's header, and a section's row
_MERGED_CELLS = ("lcel", "ucel", "xcel")  # joined to the cell on the left, above, or both
_OTSL_TAGS = ("fcel", "ecel", "nl", *_HEADER_CELLS, *_MERGED_CELLS)
_MAX_DEPTH = 50


@dataclass
class _Element:
    """An element that is still open."""

    name: str
    kind: BlockKind
    first_block: int  # The index that its first block has, or will have.
    level: int = 0
    prefix: str = ""  # A list item's number, or a checkbox.
    item_count: int = 0
    coordinates: list[float] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)  # The text since its last block, or its last OTSL tag.
    cell_tag: str = ""  # The OTSL tag that `pieces` follow.
    grid: list[list[tuple[str, str]]] = field(default_factory=list)  # Each place's tag and text.


def parse_doctags(text: str, builder: DocumentBuilder) -> None:
    """Add the blocks of some DocTags to a document."""
    _DocTagsReader(builder).read(text)


class _DocTagsReader:
    def __init__(self, builder: DocumentBuilder) -> None:
        self._builder = builder
        self._open = [_Element("", "text", len(builder.blocks))]

    def read(self, text: str) -> None:
        text, cut_tag_count = _CUT_TAG.subn("", text)
        closed_names = {tag["name"] for tag in _TAG.finditer(text) if tag["slash"]}
        position = 0
        for tag in _TAG.finditer(text):
            self._open[-1].pieces.append(text[position : tag.start()])
            position = tag.end()
            if tag["slash"]:
                is_markup = self._close(tag["name"])
            else:
                is_closed = tag["name"] in closed_names and self._open[-1].kind != "code"  # Code may be HTML.
                is_element = is_closed or text.startswith("<loc_", position)
                is_markup = self._read_tag(tag["name"], is_element)
            if not is_markup:
                self._open[-1].pieces.append(tag[0])
        self._open[-1].pieces.append(text[position:])

        innermost = self._open[-1]
        is_between_blocks = innermost.name in ("doctag", *_LISTS) and not "".join(innermost.pieces).strip()
        is_cut = len(self._open) > 1 or cut_tag_count > 0
        while self._open:
            self._close_innermost()
        if is_cut:
            self._builder.mark_cut(len(self._builder.blocks) if is_between_blocks else innermost.first_block)

    def _read_tag(self, name: str, is_element: bool) -> bool:
        """Act on a tag that closes nothing. Return False if it is the page's own text, as "<name>" may be."""
        current = self._open[-1]
        is_in_text = bool(current.pieces and current.pieces[-1].strip()) and current.name not in ("", *_GROUPS)
        if location := _LOCATION.fullmatch(name):
            self._add_coordinate(float(location[1]))
        elif name in _OTSL_TAGS:
            self._end_cell(current)
            current.cell_tag = name
        elif _WITHOUT_TEXT.fullmatch(name):
            pass
        elif current.kind == "code" and not is_element:
            return not is_in_text and bool(_CODE_LANGUAGE.fullmatch(name))
        elif current.kind == "picture" and not (is_element or is_in_text or current.cell_tag or name == "caption"):
            pass  # the picture's class, such as <logo>
        elif kind := _find_element_kind(name):
            if is_in_text and not is_element:
                return False
            self._open_element(name, kind)
        elif is_element and not is_in_text and not current.cell_tag:
            self._builder.note_unknown(name)
            self._open_element(name, "text")
        else:
            return False
        return True

    def _add_coordinate(self, coordinate: float) -> None:
        element = self._open[-1]
        if element.cell_tag:
            return  # Cells may have boxes of their own.
        if len(element.coordinates) == 4:  # Where a server drops the elements' tags, only a new box starts a block.
            self._add_blocks(element)
            element.coordinates = []
        element.coordinates.append(coordinate)

    def _open_element(self, name: str, kind: BlockKind) -> None:
        if len(self._open) > _MAX_DEPTH:
            self._close_innermost()
        parent = self._open[-1]
        if parent.name != "inline":
            self._add_blocks(parent)
        element = _Element(name, kind, len(self._builder.blocks), prefix=_CHECKBOXES.get(name, ""))
        if heading := _HEADING.fullmatch(name):
            element.level = int(heading[1]) + 1
        elif kind == "list_item":
            element.level = sum(ancestor.name in _LISTS for ancestor in self._open) - 1
            parent.item_count += 1
            element.prefix = f"{parent.item_count}." if parent.name == "ordered_list" else ""
        elif name == "inline" and parent.kind == "list_item":
            element = replace(element, kind=parent.kind, level=parent.level, prefix=parent.prefix)
        self._open.append(element)

    def _close(self, name: str) -> bool:
        """Close an element and all inside it. Return False if the tag is the page's own text."""
        if all(element.name != name for element in self._open):
            return self._open[-1].kind != "code" and _find_element_kind(name) is not None
        while self._close_innermost() != name:
            pass
        return True

    def _close_innermost(self) -> str:
        element = self._open.pop()
        if self._open and self._open[-1].name == "inline" and not element.cell_tag:
            text = "".join(element.pieces)
            self._open[-1].pieces += [mark_inline_formula(text) if element.kind == "formula" else text, " "]
            self._open[-1].coordinates = self._open[-1].coordinates or element.coordinates
        else:
            self._add_blocks(element)
        return element.name

    def _end_cell(self, element: _Element) -> None:
        """Put the text since the last OTSL tag in the element's grid."""
        if not element.cell_tag:
            self._add_blocks(element)
            element.grid = [[]]
            return
        text = "".join(element.pieces).strip()
        element.pieces = []
        if element.cell_tag == "nl":
            element.grid.append([])
        if element.cell_tag != "nl" or text:
            element.grid[-1].append((element.cell_tag, text))

    def _add_blocks(self, element: _Element) -> None:
        """Add what an element has gathered so far to the document."""
        box = self._builder.map_box(element.coordinates, _EXTENT)
        if element.cell_tag:
            self._end_cell(element)
            self._builder.add_table(_merge_cells([row for row in element.grid if row]), box)
            element.cell_tag = ""
            return
        text = "".join(element.pieces)
        element.pieces = []
        is_first_block = len(self._builder.blocks) == element.first_block
        if not text.strip() and not (is_first_block and (element.kind == "picture" or element.name in _CHECKBOXES)):
            return
        if element.kind == "formula":
            text = strip_delimiters(text)
        if element.prefix and not (element.kind == "list_item" and _OWN_NUMBER.match(text.lstrip())):
            text = f"{element.prefix} {text}"
        element.prefix = ""
        self._builder.add_text(element.kind, text, box, element.level)


def _find_element_kind(name: str) -> BlockKind | None:
    if _HEADING.fullmatch(name):
        return "heading"
    if name in _GROUPS or name in _CHECKBOXES or _KEY_OR_VALUE.fullmatch(name):
        return "text"
    return find_kind(name)


def _merge_cells(grid: list[list[tuple[str, str]]]) -> list[list[TableCell]]:
    """Return the rows of an OTSL grid. A place that has text, or nothing to be joined to, is a cell of its own."""
    rows: list[list[TableCell]] = []
    covered: set[tuple[int, int]] = set()
    for row_index, places in enumerate(grid):
        rows.append([])
        for column, (tag, text) in enumerate(places):
            if (row_index, column) in covered:
                continue
            end_column = column + 1
            while _are_merged(places, end_column, end_column + 1, ("lcel",)) and (row_index, end_column) not in covered:
                end_column += 1
            end_row = row_index + 1
            while (
                end_row < len(grid)
                and _are_merged(grid[end_row], column, column + 1, ("ucel", "xcel"))
                and _are_merged(grid[end_row], column, end_column, _MERGED_CELLS)
            ):
                end_row += 1
            covered.update((y, x) for y in range(row_index, end_row) for x in range(column, end_column))
            rows[-1].append(TableCell(text, end_row - row_index, end_column - column, tag in _HEADER_CELLS))
    return rows


def _are_merged(places: list[tuple[str, str]], start: int, end: int, tags: tuple[str, ...]) -> bool:
    """Return whether a row has these places, each with one of the tags and no text."""
    return end <= len(places) and all(tag in tags and not text for tag, text in places[start:end])
