"""Parses Markdown, with its formulas and its tables in pipes, HTML or LaTeX, by way of HTML.

`core/markdown_rules.py` explains markdown-it's rules, of which this module adds a few.
"""

import re
from collections.abc import Sequence
from html import escape
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_block.table import getLine
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from vlmdemo.core.markdown_rules import MAX_NESTING, build_lossless_parser
from vlmdemo.families.documents.builder import DocumentBuilder
from vlmdemo.families.documents.formulas import match_dollar_formula
from vlmdemo.families.documents.from_html import COMMENT, TAG, VOID_TAGS, find_closed_tags, parse_html
from vlmdemo.families.documents.structure import BlockKind, Box
from vlmdemo.families.documents.tabular import convert_tabular

_RAW_BLOCK = re.compile(
    r"<(?P<tag>table|pre)(?:\s[^<>]*+)?(?:$|>(?! +\w))|(?:\$\$\s*)?\\begin\{tabular\}", re.IGNORECASE
)
_TABLE_WRAPPER = re.compile(r"\\(?:begin|end)\{(?:table\*?|center)\}(?:\[\w+!?\])?|\\centering")
_LANGUAGE = re.compile(r"[\w+#-]*")
_LINK_START = re.compile(r"!?\[(?:[^\[\]]|\[[^\[\]]*+\])*+\]\(")
# Anything else in parentheses after brackets, as in a[i](x), is text.
_ADDRESS = re.compile(r"^(?:$|#|https?:|mailto:|data:|www\.|\.{0,2}/)|\.[a-z]{2,4}$", re.IGNORECASE)


def parse_markdown(text: str, builder: DocumentBuilder, kind: BlockKind = "text", box: Box | None = None) -> None:
    """Add the blocks of some Markdown to a document. They have this box, and its paragraphs have this kind."""
    environment = {"closed_tags": find_closed_tags(text)}
    tokens = _PARSER.parse(text, environment)
    if any(token.level >= MAX_NESTING for token in tokens):
        builder.note("Some text is nested too deeply, and is kept as it was written.")
        builder.add_text("text", text, box)
        return
    first_block = len(builder.blocks)
    parse_html(_PARSER.renderer.render(tokens, _PARSER.options, environment).rstrip(), builder, kind, box)
    if _ends_unfinished(tokens, text):
        builder.mark_cut(first_block)


def _ends_unfinished(tokens: Sequence[Token], text: str) -> bool:
    """Return whether the text ends inside fenced code, a display formula or a row of a pipe table."""
    last = next((token for token in reversed(tokens) if token.nesting == 0), None)
    if last is None:
        return False
    last_line = text.rstrip().rpartition("\n")[2].strip()
    if last.type == "fence":
        return not last_line.endswith(last.markup) or not last.content
    if tokens[-1].type == "table_close":
        return last_line.startswith("|") and not last_line.endswith("|")
    has_formula = any(child.type == "formula" for child in last.children or ())
    return last.type == "inline" and last.content.startswith(("$$", "\\[")) and not has_formula


def _parse_raw_block(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """Parse a table in HTML or LaTeX, or a `<pre>`, which Markdown's rules must leave alone."""
    first_line = getLine(state, start_line)
    opening = _RAW_BLOCK.match(first_line)
    is_wrapper = _TABLE_WRAPPER.fullmatch(first_line.strip()) is not None
    if silent or not (opening or is_wrapper):
        return bool(opening or is_wrapper)
    if opening is None:
        state.line = start_line + 1
        return True
    tag = (opening["tag"] or "").lower()
    begin, end = (f"<{tag}", f"</{tag}>") if tag else ("\\begin{tabular}", "\\end{tabular}")
    depth = 0
    for line_index in range(start_line, end_line):
        line = getLine(state, line_index).lower()
        depth += line.count(begin) - line.count(end)
        state.line = line_index + 1
        if depth <= 0:
            break
    source = state.getLines(start_line, state.line, state.blkIndent, False)
    token = state.push("html_block", "", 0)
    token.content = source if tag else convert_tabular(source[source.lower().index(begin) :])
    return True


def _parse_tag(state: StateInline, silent: bool) -> bool:
    """Parse a comment or a tag. One that never closes, such as "<name>", is the page's own text."""
    markup = COMMENT.match(state.src, state.pos, state.posMax)
    if markup is None:
        markup = TAG.match(state.src, state.pos, state.posMax)
        name = markup["name"].lower() if markup else ""
        if markup is None or not (name in VOID_TAGS or name in state.env["closed_tags"]):
            return False
    if not silent:
        state.push("html_inline", "", 0).content = markup[0]
    state.pos = markup.end()
    return True


def _parse_dollar_formula(state: StateInline, silent: bool) -> bool:
    """Parse a formula between single dollar signs, or else keep the sign as text."""
    if state.src[state.pos] != "$" or state.src.startswith("$$", state.pos):
        return False
    formula = match_dollar_formula(state.src, state.pos)
    if formula is None or formula.end() > state.posMax:
        if not silent:
            state.pending += "$"
        state.pos += 1
        return True
    if not silent:
        token = state.push("formula", "", 0)
        token.content = formula["latex"]
        token.meta = {"display": False}
    state.pos = formula.end()
    return True


def _skip_bracket(state: StateInline, silent: bool) -> bool:
    """Keep as text a bracket that begins no link, which markdown-it takes long to find out in a run of them."""
    if not state.src.startswith(("[", "!["), state.pos) or _LINK_START.match(state.src, state.pos, state.posMax):
        return False
    if not silent:
        state.pending += state.src[state.pos]
    state.pos += 1
    return True


def _escape(text: str) -> str:
    """Escape text, and its dollar signs too, which are by now known to begin no formula."""
    return escape(text).replace("$", "&#36;")


def _render_text(renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    return _escape(tokens[index].content)


def _render_code(renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    """Render fenced code. Anything on the fence's own line that is more than a language's name is part of it."""
    token = tokens[index]
    first_line = "" if _LANGUAGE.fullmatch(token.info.strip()) else f"{token.info.strip()}\n"
    return f"<pre>{_escape(first_line + token.content)}</pre>"


def _render_formula(renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    display = "block" if tokens[index].meta["display"] else "inline"
    return f'<math display="{display}">{_escape(tokens[index].content)}</math>'


def _render_list_item_open(renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    """Open a list item with the number that the model wrote, which Markdown would replace with its own count."""
    token = tokens[index]
    return f'<li data-number="{token.info}{token.markup}">' if token.info else "<li>"


def _render_image(renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    return f'<img alt="{_escape(tokens[index].content)}">'


def _build_parser() -> MarkdownIt:
    parser = build_lossless_parser()
    # Indented text is seldom code on a page, and a link's definition would hide a line such as "[1]: Smith".
    parser.disable(["code", "reference", "lheading"])
    parser.validateLink = lambda url: bool(_ADDRESS.search(url))  # type: ignore[method-assign]
    parser.block.ruler.before("table", "raw", _parse_raw_block, {"alt": ["paragraph", "blockquote"]})
    parser.inline.ruler.before("formula", "dollars", _parse_dollar_formula)
    parser.inline.ruler.before("autolink", "tag", _parse_tag)
    parser.inline.ruler.before("link", "bracket", _skip_bracket)
    parser.add_render_rule("text", _render_text)
    parser.add_render_rule("code_inline", _render_text)
    parser.add_render_rule("fence", _render_code)
    parser.add_render_rule("formula", _render_formula)
    parser.add_render_rule("list_item_open", _render_list_item_open)
    parser.add_render_rule("image", _render_image)
    return parser


_PARSER = _build_parser()
