"""Parses HTML, with the `data-bbox` and `data-label` that Chandra and Qwen write. Markdown comes through here too."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from html import escape, unescape
from html.parser import HTMLParser

from vlmdemo.families.documents.builder import CHECKED_BOX, EMPTY_BOX, DocumentBuilder, find_kind, read_coordinates
from vlmdemo.families.documents.formulas import mark_inline_formula, match_dollar_formula, strip_delimiters
from vlmdemo.families.documents.structure import BlockKind, Box, TableCell

# An attribute needs a value, so that "a <b and c> d" is not a tag.
TAG = re.compile(
    r"""<(?P<slash>/?)(?P<name>[A-Za-z][\w-]*+)
    (?: \s++ (?: [\w:-]++ \s*+=\s*+ (?: "[^"]*+" | '[^'<]*+' | [^\s"'<>]++ )
                | checked | disabled | selected | border ) )*+
    \s*+/?>""",
    re.VERBOSE,
)
COMMENT = re.compile(r"<!--(?P<comment>(?:(?!<!--|-->).)*+)-->", re.DOTALL)
VOID_TAGS = frozenset({"br", "hr", "img", "input", "col", "meta", "link", "wbr"})

_EXTENT = (1000, 1000)
_TAG_KINDS: dict[str, BlockKind] = {
    "h1": "title",
    **dict.fromkeys(("h2", "h3", "h4", "h5", "h6"), "heading"),
    "li": "list_item",
    "pre": "code",
    "caption": "caption",
    "figcaption": "caption",
    "page_number": "page_footer",
}
_PAGE_TAGS = {"html", "head", "body"}
_CONTAINER_TAGS = {"p", "div", "ul", "ol", "dl", "dt", "dd", "blockquote", "address", "center", "figure", "title"}
_SECTION_TAGS = {"section", "article", "main", "aside", "nav", "header", "footer", "form"}
_BLOCK_TAGS = {*_TAG_KINDS, *_CONTAINER_TAGS, *_SECTION_TAGS, "table"}
_TABLE_TAGS = {"tr", "td", "th", "thead", "tbody", "tfoot", "colgroup"}
_STYLE_TAGS = {"a", "b", "i", "u", "s", "em", "strong", "del", "ins", "span", "small", "big", "code", "font", "label"}
_SCRIPT_SIGNS = {"sup": "^", "sub": "_"}
_KNOWN_TAGS = {*_PAGE_TAGS, *_BLOCK_TAGS, *_TABLE_TAGS, *_STYLE_TAGS, *_SCRIPT_SIGNS, *VOID_TAGS, "math"}
_MARGIN_KINDS = ("page_header", "page_footer")

_SPECIAL = re.compile(r"[<$]|&(?=#[xX]?\w{8})")  # See `_disarm_references` for the last.
_DISPLAY_FORMULA = re.compile(r"\$\$(?P<latex>[^$]++)\$\$")
_DOCTYPE_OR_STYLE = re.compile(r"<!doctype[^<>]*+>|<style[^<>]*+>[^<]*+</style>", re.IGNORECASE)
_CUT_TAG = re.compile(r"""</?(?P<name>\w*+)(?:\s++[\w-]++(?:=(?:"[^"<]*+"?|'[^'<]*+'?|\w*+))?)*+\s*+/?\Z""")
_CUT_ALT = re.compile(r'\salt="([^"]*)')
_BOX_COMMENT = re.compile(r"(?P<label>Image|Table) ?\((?P<box>[\d\s,.]+)\)", re.IGNORECASE)
_MARGIN_COMMENT = re.compile(r"(?P<label>page header|page footer): (?P<text>.*)", re.DOTALL)
_LIST_NUMBER = re.compile(r"\(?(?:\d+|[A-Za-z]|[ivx]+)[.)]\s|\[\d+\]")


@dataclass
class _Element:
    """An open element, with what it passes on to the blocks inside it."""

    tag: str = ""
    kind: BlockKind = "text"
    box: Box | None = None
    level: int = 0
    list_depth: int = 0
    next_number: int | None = None  # That of an ordered list's next item.
    first_block: int = 0  # The index that its first block has, or will have.


@dataclass
class _Table:
    """An open table."""

    box: Box | None
    rows: list[list[TableCell]] = field(default_factory=list)
    cell: TableCell | None = None  # The open cell, which gets its text when it closes.
    is_in_head: bool = False
    inner_tables: int = 0  # A table inside a cell becomes that cell's text.


def parse_html(html: str, builder: DocumentBuilder, kind: BlockKind = "text", box: Box | None = None) -> None:
    """Add the blocks of some HTML to a document. They have this kind and box unless the HTML gives others."""
    reader = _HtmlReader(builder, _Element(kind=kind, box=box, first_block=len(builder.blocks)))
    whole_part = remove_cut_tag(html)
    reader.feed(_escape_text(whole_part, builder))
    reader.finish(is_cut=whole_part != html)


def remove_cut_tag(html: str) -> str:
    """Return HTML without the half of a tag in which it may end, but with the description of a picture in it."""
    cut_tag = _CUT_TAG.match(html, max(html.rfind("<"), 0))
    if cut_tag is None or not any(tag.startswith(cut_tag["name"]) for tag in _KNOWN_TAGS):
        return html
    description = _CUT_ALT.search(cut_tag[0])
    return html[: cut_tag.start()] + (f'<img alt="{description[1]}">' if description else "")


def find_closed_tags(html: str) -> set[str]:
    """Return the names of the closing tags in a text."""
    return {name.lower() for name in re.findall(r"</([\w-]+)>", html)}


def _escape_text(html: str, builder: DocumentBuilder) -> str:
    """Return HTML in which only known, whole tags are left, and formulas between dollar signs are `<math>`.

    Models do not escape their text, and an HTML parser would swallow "<name>", or all that follows "a <b".
    """
    closed_tags = find_closed_tags(html)
    pieces = []
    position = 0
    is_verbatim = False
    while special := _SPECIAL.search(html, position):
        start = special.start()
        pieces.append(html[position:start])
        tag = TAG.match(html, start)
        name = tag["name"].lower() if tag else ""
        if skipped := _DOCTYPE_OR_STYLE.match(html, start):
            position = skipped.end()
        elif comment := COMMENT.match(html, start):
            pieces.append(f"<!-- {escape(_unescape(comment['comment']))} -->")
            position = comment.end()
        elif tag and name in _KNOWN_TAGS:
            pieces.append(_disarm_references(tag[0]))
            position = tag.end()
            if name in ("pre", "code", "math"):
                is_verbatim = not tag["slash"]
        elif tag and name in closed_tags and not is_verbatim:
            builder.note_unknown(name)
            pieces.append(" ")
            position = tag.end()
        elif not is_verbatim and (formula := _DISPLAY_FORMULA.match(html, start)) and not TAG.search(formula[0]):
            pieces.append(f'<math display="block">{escape(_unescape(formula["latex"]))}</math>')
            position = formula.end()
        elif not is_verbatim and (formula := match_dollar_formula(html, start)) and not TAG.search(formula[0]):
            pieces.append(f"<math>{escape(_unescape(formula['latex']))}</math>")
            position = formula.end()
        else:
            pieces.append(escape(special[0]))
            position = special.end()
    return "".join(pieces) + html[position:]


def _disarm_references(html: str) -> str:
    """Escape references to characters that have so many digits that decoding them could raise."""
    return re.sub(r"&(?=#[xX]?\w{8})", "&amp;", html)


def _unescape(html: str) -> str:
    return unescape(_disarm_references(html))


class _HtmlReader(HTMLParser):
    def __init__(self, builder: DocumentBuilder, root: _Element) -> None:
        super().__init__()
        self._builder = builder
        self._open = [root]
        self._open_counts: Counter[str] = Counter()
        self._pieces: list[str] = []  # The text of the open block or cell.
        self._number = ""  # That of the open list item, until its text is added.
        self._table: _Table | None = None
        self._formula_tag = ""  # The tag that began the open formula, superscript or subscript.
        self._formula_start = 0  # Where that begins in `_pieces`.
        self._is_display_formula = False
        self._next_table_box: Box | None = None
        self._is_description_next = False

    def finish(self, is_cut: bool) -> None:
        """Add whatever is still open, and flag it as unfinished."""
        self.close()
        is_cut = is_cut or len(self._open) > 1 or self._formula_tag == "math"
        first_open_block = self._open[-1].first_block if len(self._open) > 1 else len(self._builder.blocks)
        while len(self._open) > 1:
            self._close_innermost()
        self._end_element(self._open[0])
        if is_cut:
            self._builder.mark_cut(first_open_block)

    def handle_data(self, data: str) -> None:
        is_code = self._open[-1].kind == "code"
        self._pieces.append(data if is_code else data.replace("\n", " "))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = {name: value or "" for name, value in attrs}
        if tag in ("br", "hr"):
            self._pieces.append("\n")
        elif tag == "input":
            self._pieces.append(f" {_describe_input(attributes)} ")
        elif tag == "img":
            self._add_picture(attributes)
        elif tag == "a" and not attributes.get("href", "#").startswith("#"):
            self._builder.note("Links are kept as their words, without their addresses.")
        elif tag == "math" or tag in _SCRIPT_SIGNS:
            self._start_formula(tag, is_display=attributes.get("display") == "block")
        elif self._table and (tag in _TABLE_TAGS or tag == "table"):
            self._start_table_part(self._table, tag, attributes)
        elif tag in _BLOCK_TAGS and not self._is_in_cell():
            self._open_element(tag, attributes)
        elif tag in _BLOCK_TAGS or tag in _TABLE_TAGS:
            self._pieces.append("\n")

    def handle_endtag(self, tag: str) -> None:
        if tag == self._formula_tag:
            self._end_formula()
        elif self._table and self._table.inner_tables and (tag in _TABLE_TAGS or tag == "table"):
            self._table.inner_tables -= tag == "table"
            self._pieces.append(" ")
        elif self._table and tag in _TABLE_TAGS:
            self._end_text()
            self._table.is_in_head &= tag != "thead"
        elif self._open_counts[tag] and (tag == "table" or not self._is_in_cell()):
            while self._close_innermost() != tag:
                pass
        elif tag in _BLOCK_TAGS:
            self._pieces.append("\n")

    def handle_comment(self, data: str) -> None:
        """Read the comments that Qwen and `write_markdown` write. Any other one is kept as text."""
        comment = unescape(data).strip()
        if self._is_in_cell():
            self._pieces.append(f" {comment} ")
            return
        self._end_text()
        if boxed := _BOX_COMMENT.fullmatch(comment):
            box = self._builder.map_box(read_coordinates(boxed["box"]), _EXTENT)
            if boxed["label"].lower() == "table":
                self._next_table_box = box
            else:
                self._builder.add_text("picture", "", box)
        elif margin := _MARGIN_COMMENT.fullmatch(comment):
            self._builder.add_text(find_kind(margin["label"]) or "text", margin["text"])
        elif comment in ("picture", "image"):
            self._builder.add_text("picture", "")
        elif comment == "picture, described below":
            self._is_description_next = True
        elif comment == "unfinished":
            self._builder.mark_cut(0)
        elif comment != "page break":
            self._builder.add_text("text", comment)

    def _is_in_cell(self) -> bool:
        return self._table is not None and self._table.cell is not None

    def _read_box(self, attributes: dict[str, str]) -> Box | None:
        box = self._builder.map_box(read_coordinates(attributes.get("data-bbox", "")), _EXTENT)
        return box or self._open[-1].box

    def _open_element(self, tag: str, attributes: dict[str, str]) -> None:
        if tag in ("p", "li") and self._open[-1].tag == tag:  # Their closing tags are optional.
            self._close_innermost()
        self._end_text()
        parent = self._open[-1]
        box = self._read_box(attributes)
        element = replace(parent, tag=tag, box=box, next_number=None, first_block=len(self._builder.blocks))
        if parent.kind not in _MARGIN_KINDS:
            element.kind = self._choose_kind(tag, attributes, parent.kind)
        if _TAG_KINDS.get(tag) == "heading":
            element.level = int(tag[1])
        elif tag in ("ul", "ol"):
            element.list_depth += 1
            element.next_number = _read_count(attributes, "start") if tag == "ol" else None
        elif tag == "li":
            element.level = parent.list_depth - 1
            self._number = attributes.get("data-number", "")
            if parent.next_number is not None and not self._number:
                self._number = f"{parent.next_number}."
                parent.next_number += 1
        elif tag == "table":
            self._table = _Table(self._next_table_box or box)
            self._next_table_box = None
        self._open.append(element)
        self._open_counts[tag] += 1

    def _choose_kind(self, tag: str, attributes: dict[str, str], inherited: BlockKind) -> BlockKind:
        label = attributes.get("data-label", "")
        if label and not find_kind(label):
            self._builder.note_unknown(label)
        if tag == "li" and inherited == "footnote":
            return inherited
        return _TAG_KINDS.get(tag) or find_kind(label or attributes.get("class", "")) or inherited

    def _close_innermost(self) -> str:
        element = self._open[-1]
        self._end_element(element)
        self._open.pop()
        self._open_counts[element.tag] -= 1
        return element.tag

    def _end_element(self, element: _Element) -> None:
        self._end_text()
        if element.tag == "table" and self._table:
            self._builder.add_table(self._table.rows, self._table.box)
            self._table = None
        elif element.tag == "li" and self._number:
            self._builder.add_text(element.kind, self._number, element.box, element.level)
            self._number = ""
        elif element.kind == "picture" and len(self._builder.blocks) == element.first_block:
            self._builder.add_text("picture", "", element.box)

    def _end_text(self) -> None:
        """Put the text gathered so far in the open cell, or else in a block."""
        self._end_formula()
        text = "".join(self._pieces)
        self._pieces = []
        if self._table and self._table.cell:
            self._table.rows[-1].append(replace(self._table.cell, text=text))
            self._table.cell = None
            return
        if not text.strip():
            return
        element = self._open[-1]
        kind = "picture" if self._is_description_next else element.kind
        if kind == "formula":
            text = strip_delimiters(text)
        if self._number and not _LIST_NUMBER.match(text.lstrip()):
            text = f"{self._number} {text.lstrip()}"
        self._builder.add_text(kind, text, element.box, element.level)
        self._number = ""
        self._is_description_next = False

    def _add_picture(self, attributes: dict[str, str]) -> None:
        description = attributes.get("alt", "")
        if self._is_in_cell():
            self._pieces.append(f" {description} ")
        elif description or self._open[-1].kind != "formula":  # Qwen puts an empty picture before each formula.
            self._end_text()
            self._builder.add_text("picture", description, self._read_box(attributes))

    def _start_formula(self, tag: str, is_display: bool) -> None:
        if self._formula_tag:
            return
        is_display = tag == "math" and (is_display or self._open[-1].kind == "formula") and not self._is_in_cell()
        if is_display:
            self._end_text()
        self._formula_tag = tag
        self._formula_start = len(self._pieces)
        self._is_display_formula = is_display

    def _end_formula(self) -> None:
        if not self._formula_tag:
            return
        latex = "".join(self._pieces[self._formula_start :])
        del self._pieces[self._formula_start :]
        if self._formula_tag in _SCRIPT_SIGNS and latex.strip():  # As plain text, 10<sup>3</sup> would read 103.
            latex = f"{_SCRIPT_SIGNS[self._formula_tag]}{{{latex}}}"
        self._formula_tag = ""
        if self._is_display_formula:
            self._builder.add_text("formula", latex, self._open[-1].box)
        else:
            self._pieces.append(mark_inline_formula(latex))

    def _start_table_part(self, table: _Table, tag: str, attributes: dict[str, str]) -> None:
        if tag == "table" or table.inner_tables:
            table.inner_tables += tag == "table"
            self._builder.note("A table inside another is kept as text.")
            self._pieces.append("\n" if tag == "tr" else " ")
            return
        self._end_text()
        if tag in ("thead", "tbody", "tfoot"):
            table.is_in_head = tag == "thead"
        if tag == "tr" or (tag in ("td", "th") and not table.rows):
            table.rows.append([])
        if tag in ("td", "th"):
            row_span = max(_read_count(attributes, "rowspan"), 1)
            column_span = max(_read_count(attributes, "colspan"), 1)
            table.cell = TableCell("", row_span, column_span, is_header=tag == "th" or table.is_in_head)


def _read_count(attributes: dict[str, str], name: str) -> int:
    """Return the whole number in an attribute, or 1 if there is none."""
    digits = re.match(r"\s*([0-9]{1,9})", attributes.get(name, ""))
    return int(digits[1]) if digits else 1


def _describe_input(attributes: dict[str, str]) -> str:
    if attributes.get("type") in ("checkbox", "radio"):
        return CHECKED_BOX if "checked" in attributes else EMPTY_BOX
    return attributes.get("value", "")
