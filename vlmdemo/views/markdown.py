"""Render a model's Markdown as HTML that shows every letter and digit of it, in the order written.

It builds on `core/markdown_rules.py`, which explains markdown-it's rules and tokens. Lists are not renumbered, and a
link's address stays in view. There is no raw HTML, and no image, which would make the browser fetch whatever a model
names.
"""

import re
from collections.abc import Sequence
from html import escape
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from vlmdemo.core.markdown_rules import MAX_NESTING, build_lossless_parser
from vlmdemo.views.formulas import render_formula

_EMPHASIS_TAGS = ("strong", "em", "s")
# These blocks get dir="auto", so that each one runs in the direction of its own script.
_DIRECTIONAL_BLOCKS = {
    "paragraph_open",
    "heading_open",
    "bullet_list_open",
    "ordered_list_open",
    "table_open",
    "blockquote_open",
}

_URL_IN_PARENTHESES = re.compile(r"\((?P<url>https?://[^\s()<>\"]+)\)")


def render_markdown(text: str, styled: bool = True) -> str:
    """Return the HTML of some Markdown. If it is not `styled`, it has no bold, italics or headings."""
    tokens = _PARSER.parse(text)
    if any(token.level >= MAX_NESTING for token in tokens):
        return f'<pre class="verbatim" dir="auto">{escape(text)}</pre>'
    if not styled:
        _remove_styling(tokens)
    return _PARSER.renderer.render(tokens, _PARSER.options, {})


def _remove_styling(tokens: Sequence[Token]) -> None:
    for token in tokens:
        if token.type in ("heading_open", "heading_close"):
            token.tag = "p"
        for child in token.children or ():
            if child.tag in _EMPHASIS_TAGS:
                child.hidden = True


def _parse_link_address(state: StateInline, silent: bool) -> bool:
    """Parse the `](address` of `[words](address)`. Both parts stay in view, and the address is the link."""
    if state.src[state.pos] != "]":
        return False
    match = _URL_IN_PARENTHESES.match(state.src, state.pos + 1, state.posMax)
    if not match:
        return False
    if not silent:
        state.pending += "]("
        link = state.push("link_open", "a", 1)
        link.attrSet("href", match["url"])
        link_text = state.push("text", "", 0)
        link_text.content = match["url"]
        state.push("link_close", "a", -1)
    state.pos = match.end("url")
    return True


def _add_attributes(state: StateCore) -> None:
    """Once all is parsed, let each block find its own text direction, and make links open in a new tab."""
    for token in state.tokens:
        if token.type in _DIRECTIONAL_BLOCKS:
            token.attrSet("dir", "auto")
        for child in token.children or ():
            if child.type == "link_open":
                child.attrs |= {"target": "_blank", "rel": "noopener noreferrer"}


# Render rules. Each returns the HTML of `tokens[index]`.


def _render_formula_token(renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    token = tokens[index]
    return render_formula(token.content, token.meta["source"], display=token.meta["display"])


def _render_list_item_open(renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    """Open a list item. Its number is text, so that it is the one that the model wrote, and is never clipped."""
    number = tokens[index].info
    if not number:
        return "<li><div>"
    punctuation = tokens[index].markup
    return f'<li><span class="number">{number}{punctuation}</span><div>'


def _render_code(renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    language = escape(tokens[index].info.strip())
    code = escape(tokens[index].content)
    header = f"<small>{language}</small>{_render_copy_button('code')}"
    return f'<div class="copyable">{header}<pre dir="ltr"><code>{code}</code></pre></div>\n'


def _render_table_open(*_: Any) -> str:
    return f'<div class="copyable">{_render_copy_button("table")}<div class="scrolls"><table dir="auto">'


def _render_copy_button(subject: str) -> str:
    return f'<button type="button" class="copy" aria-label="Copy the {subject}"></button>'


def _build_parser() -> MarkdownIt:
    """Return a markdown-it parser with this module's rules, and without those that would hide text."""
    parser = build_lossless_parser()
    # Each of these rules would hide some of what was written. "lheading" is a heading made by underlining it.
    parser.disable(["image", "link", "reference", "entity", "escape", "lheading"])

    parser.inline.ruler.before("backticks", "address", _parse_link_address)
    parser.core.ruler.push("attributes", _add_attributes)

    parser.add_render_rule("formula", _render_formula_token)
    parser.add_render_rule("list_item_open", _render_list_item_open)
    parser.add_render_rule("list_item_close", lambda *_: "</div></li>\n")
    parser.add_render_rule("fence", _render_code)
    parser.add_render_rule("code_block", _render_code)
    parser.add_render_rule("table_open", _render_table_open)
    parser.add_render_rule("table_close", lambda *_: "</table></div></div>\n")
    return parser


_PARSER = _build_parser()
