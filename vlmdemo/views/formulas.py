"""Convert LaTeX to MathML, which browsers typeset themselves, so that no script, font or other host is needed."""

import re
from collections import Counter
from functools import lru_cache
from html import escape, unescape
from unicodedata import normalize
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element

_MAX_LATEX_CHARS = 4000

# A model wrote the LaTeX, so only markup that lays out a formula is passed on: no link, style or hidden text.
_TEXT_TAGS = {"mi", "mn", "mo", "mtext", "mspace"}
_LAYOUT_TAGS = {"mrow", "mfrac", "msqrt", "mroot", "mstyle", "mpadded", "menclose"}
_SCRIPT_TAGS = {"msub", "msup", "msubsup", "munder", "mover", "munderover"}
_TABLE_TAGS = {"mtable", "mtr", "mtd"}
_ALLOWED_TAGS = _TEXT_TAGS | _LAYOUT_TAGS | _SCRIPT_TAGS | _TABLE_TAGS
_ALLOWED_ATTRIBUTES = {
    "accent",
    "columnalign",
    "displaystyle",
    "fence",
    "form",
    "linethickness",
    "mathvariant",
    "maxsize",
    "minsize",
    "movablelimits",
    "notation",
    "stretchy",
    "width",
}
# MathML requires these elements to have exactly this many children, such as a numerator and a denominator.
_CHILD_COUNTS = {"mfrac": 2, "mroot": 2, "msub": 2, "msup": 2, "munder": 2, "mover": 2, "msubsup": 3, "munderover": 3}
_THIN_SPACE = '<mspace width="0.17em"></mspace>'

_MULTILINE_ENVIRONMENT = r"\{(?:aligned|align|split|gathered|gather|eqnarray)\*?\}"
_MULTILINE_BEGIN = re.compile(r"\\begin" + _MULTILINE_ENVIRONMENT)
_MULTILINE_END = re.compile(r"\\end" + _MULTILINE_ENVIRONMENT)
# Macros that are defined by each other can expand without bound, so a formula that defines one is not converted.
_MACRO_DEFINITION = re.compile(r"\\(?:newcommand|newenvironment|def|DeclareMathOperator)(?![A-Za-z])")
_COMMAND = re.compile(
    r"""
    \\(?:begin|end)\{\w+\*?\}(?:\{[lcr|]+\})?  # an environment, with any alignment of its columns
    | \\[A-Za-z]+                              # a named command
    | \\.                                      # an escaped character
    """,
    re.DOTALL | re.VERBOSE,
)
_FUNCTION_NAME = re.compile("[a-z]{2,}")  # such as sin or log


@lru_cache(maxsize=512)
def render_formula(latex: str, source: str, display: bool) -> str:
    """Return a formula as MathML, on a line of its own if `display` is set.

    `source` is the LaTeX with its delimiters. It is shown as code wherever typesetting would fail or lose something.
    """
    mathml = _convert_to_mathml(latex)
    if mathml is None:
        return f'<code class="formula" dir="ltr">{escape(source)}</code>'
    return (
        f'<math dir="ltr" display="{"block" if display else "inline"}"><semantics><mrow>{mathml}</mrow>'
        f'<annotation encoding="application/x-tex">{escape(source)}</annotation></semantics></math>'
    )


def _convert_to_mathml(latex: str) -> str | None:
    """Return the content of a `<math>` element, or None if the formula cannot be typeset safely and completely."""
    if len(latex) > _MAX_LATEX_CHARS or _MACRO_DEFINITION.search(latex):
        return None
    try:
        root = _parse_latex(latex)
        mathml = "".join(map(_render_element, root))
        typeset_text = unescape("".join(root.itertext()))
    except Exception:  # The converter has a dozen error classes, and lets others through too.
        return None
    return mathml if _is_typeset_completely(latex, typeset_text) else None


def _parse_latex(latex: str) -> Element:
    """Return the MathML tree of a formula. Several lines become a table, since browsers break no line in a formula."""
    # The letters align the columns right, left or in the centre. A row may have several columns, divided by `&`.
    latex = _MULTILINE_BEGIN.sub(r"\\begin{array}{rlrl}", latex)
    latex = _MULTILINE_END.sub(r"\\end{array}", latex)
    root = convert_to_element(latex)
    if any(_is_line_break(element) for element in root.iter()):
        root = convert_to_element(r"\begin{array}{cl}" + latex + r"\end{array}")
    return root


def _is_line_break(element: Element) -> bool:
    return "linebreak" in element.attrib


def _is_typeset_completely(latex: str, typeset_text: str) -> bool:
    """Return whether the converter understood every command, and kept every letter and digit."""
    # An unknown command comes out as it went in, but without its braces.
    has_unknown_command = "\\" in typeset_text
    has_stray_column_separator = typeset_text.count("&") > latex.count(r"\&")
    if has_unknown_command or has_stray_column_separator:
        return False
    written = Counter(character for character in _COMMAND.sub("", latex) if character.isalnum())
    # NFKC turns styled letters, such as those of \mathbb, back into the plain ones that were written.
    # It also changes a character such as ² that was written so. Each character takes the higher of its two counts.
    typeset = Counter(normalize("NFKC", typeset_text)) | Counter(typeset_text)
    return written <= typeset


def _render_element(element: Element) -> str:
    """Return an element's HTML without the attributes that are not allowed, or raise if it cannot be shown."""
    tag = element.tag
    has_wrong_child_count = tag in _CHILD_COUNTS and len(element) != _CHILD_COUNTS[tag]
    if tag not in _ALLOWED_TAGS or _is_line_break(element) or has_wrong_child_count:
        raise ValueError(tag)
    attributes = "".join(f' {name}="{escape(value)}"' for name, value in element.items() if name in _ALLOWED_ATTRIBUTES)
    # The converter writes symbols as character references, which must not be escaped a second time.
    text = escape(unescape(element.text or ""))
    content = text + "".join(map(_render_element, element))
    html = f"<{tag}{attributes}>{content}</{tag}>"
    if tag == "mi" and _FUNCTION_NAME.fullmatch(content):
        return f"<mrow>{_THIN_SPACE}{html}{_THIN_SPACE}</mrow>"
    return html
