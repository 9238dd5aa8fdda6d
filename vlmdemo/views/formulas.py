"""LaTeX to MathML, which browsers typeset themselves: no script, font or other host is needed."""

import re
from collections import Counter
from functools import lru_cache
from html import escape, unescape
from unicodedata import normalize
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element

_LONGEST = 4000
# A model wrote the source, so only markup that lays out a formula is passed on: no link, style or hidden text.
_TAGS = {
    *("mrow", "mi", "mn", "mo", "mtext", "mspace", "mfrac", "msqrt", "mroot", "mstyle", "mpadded", "menclose"),
    *("msub", "msup", "msubsup", "munder", "mover", "munderover", "mtable", "mtr", "mtd"),
}
_ATTRIBUTES = {
    *("accent", "columnalign", "displaystyle", "fence", "form", "linethickness", "mathvariant", "movablelimits"),
    *("notation", "stretchy", "minsize", "maxsize", "width"),
}
_PARTS = dict.fromkeys(("mfrac", "mroot", "msub", "msup", "munder", "mover"), 2) | {"msubsup": 3, "munderover": 3}
_THIN_SPACE = '<mspace width="0.17em"></mspace>'
_ALIGNED = re.compile(r"\\(begin|end)\{(?:aligned|align|split|gathered|gather|eqnarray)\*?\}")
# Commands that are defined by each other can expand without bound.
_DEFINITION = re.compile(r"\\(?:newcommand|newenvironment|def|DeclareMathOperator)(?![A-Za-z])")
_COMMAND = re.compile(r"\\(?:begin|end)\{\w+\*?\}(?:\{[lcr|]+\})?|\\[A-Za-z]+|\\.", re.DOTALL)


@lru_cache(maxsize=512)
def formula(latex: str, source: str, display: bool) -> str:
    """`source` has the delimiters too. It is shown whole wherever typesetting would fail or lose something."""
    as_source = f'<code class="formula" dir="ltr">{escape(source)}</code>'
    if len(latex) > _LONGEST or _DEFINITION.search(latex):
        return as_source
    try:
        root = _converted(latex)
        body = "".join(map(_html, root))
        whole = _is_whole(latex, unescape("".join(root.itertext())))
    except Exception:  # the converter has a dozen error classes, and lets others through
        whole = False
    if not whole:
        return as_source
    return (
        f'<math dir="ltr" display="{"block" if display else "inline"}"><semantics><mrow>{body}</mrow>'
        f'<annotation encoding="application/x-tex">{escape(source)}</annotation></semantics></math>'
    )


def _converted(latex: str) -> Element:
    """Rows become a table, since browsers break no line in a formula."""
    latex = _ALIGNED.sub(lambda found: r"\begin{array}{rlrl}" if found[1] == "begin" else r"\end{array}", latex)
    root = convert_to_element(latex)
    if any(map(_is_break, root.iter())):
        root = convert_to_element(rf"\begin{{array}}{{cl}}{latex}\end{{array}}")
    return root


def _is_break(element: Element) -> bool:
    return "linebreak" in element.attrib


def _is_whole(latex: str, shown: str) -> bool:
    """An unknown command comes out as it went in, less its braces."""
    written = Counter(filter(str.isalnum, _COMMAND.sub("", latex)))
    stray = "\\" in shown or shown.count("&") > latex.count(r"\&")
    return not stray and written <= Counter(normalize("NFKC", shown) + shown)


def _html(element: Element) -> str:
    if element.tag not in _TAGS or _is_break(element) or len(element) != _PARTS.get(element.tag, len(element)):
        raise ValueError(element.tag)
    attributes = "".join(f' {name}="{escape(value)}"' for name, value in element.items() if name in _ATTRIBUTES)
    content = escape(unescape(element.text or "")) + "".join(map(_html, element))
    html = f"<{element.tag}{attributes}>{content}</{element.tag}>"
    is_function = element.tag == "mi" and re.fullmatch("[a-z]{2,}", content)
    return f"<mrow>{_THIN_SPACE}{html}{_THIN_SPACE}</mrow>" if is_function else html
