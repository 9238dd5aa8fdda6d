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
_COMMAND = re.compile(r"\\(?:begin|end)\{\w+\*?\}(?:\{[lcr|]+\})?|\\[A-Za-z]+|\\.", re.DOTALL)


@lru_cache(maxsize=512)
def formula(latex: str, source: str, display: bool) -> str:
    """`source` has the delimiters too. It is shown whole wherever typesetting would fail or lose something."""
    try:
        root = convert_to_element(latex[:_LONGEST])
        body = "".join(map(_html, root))
        whole = _is_whole(latex, unescape("".join(root.itertext())))
    except Exception:  # the converter has a dozen error classes, and lets others through
        whole = False
    if not whole:
        return f'<code class="formula" dir="ltr">{escape(source)}</code>'
    return (
        f'<math dir="ltr" display="{"block" if display else "inline"}"><semantics><mrow>{body}</mrow>'
        f'<annotation encoding="application/x-tex">{escape(source)}</annotation></semantics></math>'
    )


def _is_whole(latex: str, shown: str) -> bool:
    """An unknown command comes out as it went in, less its braces."""
    written = Counter(filter(str.isalnum, _COMMAND.sub("", latex)))
    return "\\" not in shown and len(latex) <= _LONGEST and written <= Counter(normalize("NFKC", shown) + shown)


def _html(element: Element) -> str:
    if element.tag not in _TAGS or len(element) != _PARTS.get(element.tag, len(element)):
        raise ValueError(element.tag)
    attributes = "".join(f' {name}="{escape(value)}"' for name, value in element.items() if name in _ATTRIBUTES)
    content = escape(unescape(element.text or "")) + "".join(map(_html, element))
    return f"<{element.tag}{attributes}>{content}</{element.tag}>"
