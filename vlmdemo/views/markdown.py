"""A model's Markdown as HTML that shows every letter and digit of it, in the order written.

Markdown's usual rules lose text: they renumber lists, drop a row's extra cells and a link's address, and read the
asterisks of 30*20*10 as italics. There is no raw HTML, and no image, which would make the browser fetch what a model
names.
"""

import re
from collections.abc import Sequence
from html import escape
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, blockquote, heading, list_block, table
from markdown_it.rules_block.table import escapedSplit, getLine
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline, emphasis
from markdown_it.token import Token

from vlmdemo.views.formulas import formula

_DEEPEST = 40  # the parser drops what is nested deeper than its limit
_DIRECTED = {"paragraph_open", "heading_open", "bullet_list_open", "ordered_list_open", "table_open", "blockquote_open"}
_INTERRUPTED = ["paragraph", "blockquote", "list"]
_CLOSING = {"\\(": "\\)", "\\[": "\\]", "$$": "$$"}  # of a formula, by its opening
# A dollar sign that begins a price or a variable closes no formula.
_DOLLARS = re.compile(r"(?<![A-Za-z\d])\$([^\s$](?:[^$\n]*[^\s$\\])?)\$(?![A-Za-z\d_{(])")
# Between two single dollar signs.
_NO_PRICE = re.compile(r"[\\^_=]|^[A-Za-z]$|^[A-Za-z]\b[^A-Za-z]|^\d+[a-z]$|^\d+[a-z]? ?[-+*/<>] ?\d*[a-z\d]$")
_SIGNS = re.compile(r"\*+|_+|~+")
_WILDCARD = re.compile(r"\*\.\w")
_URL = re.compile(r"\((https?://[^\s()<>\"]+)\)")
_COPY = '<button type="button" class="copy" aria-label="Copy the {}"></button>'


def render_markdown(text: str, styled: bool = True) -> str:
    """Unless `styled`, it has no bold, italics or headings."""
    tokens = _PARSER.parse(text)
    if any(token.level >= _DEEPEST for token in tokens):
        return f'<pre class="verbatim" dir="auto">{escape(text)}</pre>'
    if not styled:
        for token in (child for each in tokens for child in (each, *(each.children or ()))):
            token.hidden |= token.tag in ("strong", "em", "s")
            token.tag = "p" if token.type.startswith("heading") else token.tag
    return _PARSER.renderer.render(tokens, _PARSER.options, {})


def _line(state: StateBlock, number: int) -> str:
    return getLine(state, number).strip()


def _list(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A bare "1995." is an answer, and no list with nothing in it."""
    return not re.fullmatch(r"\d+[.)]|[-+*]", _line(state, start)) and list_block(state, start, end, silent)


def _heading(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    return not _line(state, start).startswith("# of ") and heading(state, start, end, silent)


def _quote(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    return not re.match(r">=|> ?\$?\d[^.)]", _line(state, start) + " ") and blockquote(state, start, end, silent)


def _table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A row keeps any cells that it has beyond the header's."""
    first = len(state.tokens)
    found = table(state, start, end, silent)
    tokens, cells, shown = list[Token](), list[str](), 0
    for token in state.tokens[first:]:
        if token.type == "tr_open" and token.map:
            cells = escapedSplit(_line(state, token.map[0]))
            cells = cells[0 if cells[0] else 1 : None if cells[-1] else -1]
            shown = 0
        elif token.type == "inline":
            shown += 1
        elif token.type == "tr_close":
            for cell in cells[shown:]:
                content = Token("inline", "", 0, content=cell.strip(), children=[])
                tokens += [Token("td_open", "td", 1), content, Token("td_close", "td", -1)]
        tokens.append(token)
    state.tokens[first:] = tokens
    return found


def _ends_block(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """Return whether a quote or a table ends before this line, where going on could take quadratic time.

    A quote ends at a line with no `>`. A table ends once its short rows are padded with far more cells than the
    text has characters.
    """
    if not silent:
        return False
    if state.parentType == "table":
        return len(state.tokens) > 4 * state.bMarks[line] + 3000
    return state.parentType == "blockquote"


def _formula_block(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Before other rules can take its lines for lists or headings."""
    opening = _line(state, start)[:2]
    if opening not in ("$$", "\\[") or _CLOSING[opening] in _line(state, start)[2:]:
        return False
    for last in range(start + 1, end):
        line = _line(state, last)
        if not line or _CLOSING[opening] in line or line.startswith(opening):
            break
    else:
        return False
    if not line.endswith(_CLOSING[opening]):
        return False
    if not silent:
        source = "\n".join(_line(state, at) for at in range(start, last + 1))
        state.push("formula", "", 0).content, state.line = formula(source[2:-2], source, display=True), last + 1
    return True


def _formula(state: StateInline, silent: bool) -> bool:
    opening = state.src[state.pos : state.pos + 2]
    if opening in _CLOSING:
        closing_at = _find_closing(state, _CLOSING[opening], state.pos + 3)
        if closing_at < 0:
            return False
        latex, end = state.src[state.pos + 2 : closing_at], closing_at + 2
    else:
        found = _DOLLARS.match(state.src, state.pos, state.posMax)
        if not (found and _NO_PRICE.search(found[1])):
            return False
        latex, end = found[1], found.end()
    if not silent:
        display = opening in ("\\[", "$$")
        state.push("formula", "", 0).content = formula(latex, state.src[state.pos : end], display)
    state.pos = end
    return True


def _find_closing(state: StateInline, closing: str, start: int) -> int:
    """Return where a formula closes, or -1. A failure is kept, so that later openings do not search again."""
    unclosed = state.env.setdefault("unclosed", set())
    if (state, closing) in unclosed:
        return -1
    found = state.src.find(closing, start, state.posMax)
    if found < 0:
        unclosed.add((state, closing))
    return found


def _emphasis(state: StateInline, silent: bool) -> bool:
    """Underscores stay, as in __init__, and so do asterisks that could mean times or a power."""
    signs = _SIGNS.match(state.src, state.pos)
    if silent or not signs or signs[0][0] == "~":
        return False
    before, after = state.src[max(state.pos - 1, 0) : state.pos], state.src[signs.end() : signs.end() + 1]
    # Scripts with no spaces have their bold words between letters.
    operand = r"[^\W_]" if signs[0] == "*" else r"[A-Za-z\d]"
    is_operator = re.fullmatch(rf"({operand}|[)\]])({operand}|[(\[])", before + after)
    if signs[0][0] == "_" or is_operator or _WILDCARD.match(state.src, state.pos):
        state.push("text", "", 0).content = signs[0]
        state.pos = signs.end()
        return True
    return emphasis.tokenize(state, silent)


def _link(state: StateInline, silent: bool) -> bool:
    """Of [words](address), both stay in view, and the address is the link."""
    found = state.src[state.pos] == "]" and _URL.match(state.src, state.pos + 1, state.posMax)
    if not found:
        return False
    if not silent:
        state.pending += "]("
        state.push("link_open", "a", 1).attrSet("href", found[1])
        state.push("text", "", 0).content = found[1]
        state.push("link_close", "a", -1)
    state.pos = found.end() - 1
    return True


def _attributes(state: StateCore) -> None:
    for token in state.tokens:
        if token.type in _DIRECTED:
            token.attrSet("dir", "auto")
        for link in (child for child in token.children or () if child.type == "link_open"):
            link.attrs |= {"target": "_blank", "rel": "noopener noreferrer"}


def _render_item(renderer: Any, tokens: Sequence[Token], at: int, *_: Any) -> str:
    """Its number is text, so that it is the one that the model wrote, and is never clipped."""
    item = tokens[at]
    return f'<li><span class="number">{item.info}{item.markup}</span><div>' if item.info else "<li><div>"


def _render_code(renderer: Any, tokens: Sequence[Token], at: int, *_: Any) -> str:
    label, code = escape(tokens[at].info.strip()), escape(tokens[at].content)
    head = f"<small>{label}</small>{_COPY.format('code')}"
    return f'<div class="copyable">{head}<pre dir="ltr"><code>{code}</code></pre></div>\n'


def _render_table(renderer: Any, *_: Any) -> str:
    return f'<div class="copyable">{_COPY.format("table")}<div class="scrolls"><table dir="auto">'


def _parser() -> MarkdownIt:
    parser = MarkdownIt("js-default", {"html": False, "breaks": True, "maxNesting": 2 * _DEEPEST})
    parser.disable(["image", "link", "reference", "entity", "escape", "lheading"])
    parser.block.ruler.at("list", _list, {"alt": ["paragraph", "blockquote"]})
    parser.block.ruler.at("blockquote", _quote, {"alt": _INTERRUPTED})
    parser.block.ruler.at("heading", _heading, {"alt": ["paragraph", "blockquote"]})
    parser.block.ruler.at("table", _table, {"alt": ["paragraph"]})
    parser.block.ruler.before("table", "formula", _formula_block, {"alt": _INTERRUPTED})
    parser.block.ruler.before("table", "end", _ends_block, {"alt": ["blockquote"]})
    parser.inline.ruler.at("emphasis", _emphasis)
    parser.inline.ruler.before("backticks", "formula", _formula)
    parser.inline.ruler.before("backticks", "address", _link)
    parser.core.ruler.push("attributes", _attributes)
    parser.add_render_rule("formula", lambda renderer, tokens, at, *_: tokens[at].content)
    parser.add_render_rule("list_item_open", _render_item)
    parser.add_render_rule("list_item_close", lambda *_: "</div></li>\n")
    parser.add_render_rule("fence", _render_code)
    parser.add_render_rule("code_block", _render_code)
    parser.add_render_rule("table_open", _render_table)
    parser.add_render_rule("table_close", lambda *_: "</table></div></div>\n")
    return parser


_PARSER = _parser()
