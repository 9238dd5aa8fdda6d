"""Recognises the format of a transcribed page, and parses it.

Boxes run from 0 to 500 in DocTags, to 1000 in HTML and in Qwen's Markdown, and to 999 in DeepSeek-OCR's answers. In
layout JSON they are pixels of the picture as it was sent, so they are too small if a server shrinks it further.

DocTags was checked against `docling-core` on 14 recorded answers. Chandra's HTML, DeepSeek-OCR's Markdown and the JSON
of dots.ocr were each checked on one recorded answer, and Qwen's formats on none.
"""

import re
from collections.abc import Callable

from vlmdemo.families.documents.builder import DocumentBuilder
from vlmdemo.families.documents.from_doctags import parse_doctags
from vlmdemo.families.documents.from_html import parse_html
from vlmdemo.families.documents.from_markdown import parse_markdown
from vlmdemo.families.documents.from_regions import parse_deepseek, parse_layout_json
from vlmdemo.families.documents.structure import Document
from vlmdemo.families.layout import Visual

_Parser = Callable[[str, DocumentBuilder], None]

# What gives each format away. Any other text is Markdown.
_SIGNS: tuple[tuple[re.Pattern[str], _Parser], ...] = (
    (re.compile(r"""\A\s*+[\[{](?s:.{0,5000}?)["'](?:bbox|bbox_2d|category)["']\s*+:"""), parse_layout_json),
    (re.compile(r"^<(?:doctag|otsl|fcel|ched)>|(?:<loc_\d++>){4}", re.MULTILINE), parse_doctags),
    (re.compile(r"<\|ref\|>"), parse_deepseek),
    (re.compile(r"<\w++\s[^<>]{0,200}data-bbox=|\A\s*+<(?:!doctype html|html|body)\b", re.IGNORECASE), parse_html),
)
_FENCE = re.compile(r"^ {0,3}(?P<ticks>`{3,}+)[ \t]*+(?P<language>[\w+#-]*+)[ \t]*+$", re.MULTILINE)
_MARKDOWN_SIGN = re.compile(r"^##+ \S|^\| ?:?--|^\*\*\w|^<table", re.MULTILINE)
_END_TOKEN = re.compile(r"<(?:\|end_of_text\||\|im_end\||\|endoftext\||\uff5cend▁of▁sentence\uff5c)>\s*+\Z")


def parse_document(text: str, visual: Visual | None = None) -> Document:
    """Return the structure of a page that a model transcribed, in any format and cut anywhere.

    `visual` is the page as the model saw it. Without it, the blocks have no boxes.
    """
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    builder = DocumentBuilder(visual)
    for part in _unwrap_fence(_END_TOKEN.sub("", text)):
        parse = _choose_parser(part) or parse_markdown
        parse(part, builder)
    return builder.build()


def _choose_parser(text: str) -> _Parser | None:
    """Return the parser of a format other than Markdown. Fenced code may quote any format, so it does not count."""
    fence = _FENCE.search(text)
    before_code = text[: fence.start()] if fence else text
    return next((parse for sign, parse in _SIGNS if sign.search(before_code)), None)


def _unwrap_fence(text: str) -> list[str]:
    """Return the text before, inside and after the fence in which a model put its page, or else only the whole text."""
    fences = list(_FENCE.finditer(text))
    if not fences:
        return [text]
    opening, *others = fences
    # Code inside the page has fences of its own, in pairs.
    closing = others[-1] if len(others) % 2 else None
    before = text[: opening.start()]
    inside = text[opening.end() + 1 : closing.start() if closing else len(text)]
    after = text[closing.end() :] if closing else ""
    language = opening["language"].lower()
    if language in ("markdown", "md"):
        is_page = True
    elif language == "text" or _choose_parser(before):
        is_page = False
    elif _choose_parser(inside):
        is_page = True
    elif before.strip() or after.strip():
        is_page = False
    else:
        is_markdown = not language and bool(_MARKDOWN_SIGN.search(inside))
        is_page = is_markdown or language == "html" or (language == "latex" and "\\begin{tabular}" in inside)
    return [before, inside, after] if is_page else [text]
