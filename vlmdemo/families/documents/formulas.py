"""Tells formulas from the text around them, and from amounts of money."""

import re

# An inline formula in a block's text. It stops at a further opening, so that a search takes linear time.
INLINE_FORMULA = re.compile(r"\\\((?P<latex>(?:(?!\\[()]).)+)\\\)")

_BETWEEN_DOLLARS = re.compile(r"\$(?P<latex>(?:[^$\n\\]|\\.)++)\$")
_COMMAND_OR_SCRIPT = re.compile(r"\\[A-Za-z%]|[\^_]\{|\^\w")
_WORD = re.compile(r"[^\W\d_]{2}")
_STARTS_AS_AMOUNT = re.compile(r"\s*[-.(]?\d")
_DELIMITERS = (("$$", "$$"), ("\\[", "\\]"), ("\\(", "\\)"), ("$", "$"))


def match_dollar_formula(text: str, position: int) -> re.Match[str] | None:
    """Return the formula between single dollar signs that starts at a position, unless the signs may mean money."""
    match = _BETWEEN_DOLLARS.match(text, position)
    if match is None:
        return None
    latex = match["latex"]
    before = text[max(position - 1, 0) : position]
    after = text[match.end() : match.end() + 1]
    if _STARTS_AS_AMOUNT.match(latex) and (after.isdigit() or latex[-1] in " -–/(,"):
        is_formula = latex[0] == latex[-1] == " " and bool(_COMMAND_OR_SCRIPT.search(latex))
    elif _COMMAND_OR_SCRIPT.search(latex) or latex[0] in "^_":
        is_formula = True
    elif _is_ascii_alphanumeric(before) or _is_ascii_alphanumeric(after):
        is_formula = False
    else:
        is_whole = latex[0] not in " )],;/" and latex[-1] not in " ([,;/"
        is_prose = " " in latex and "=" not in latex and bool(_WORD.search(latex))
        is_formula = is_whole and not is_prose and (latex.isascii() or not _WORD.search(latex))
    return match if is_formula else None


def mark_inline_formula(latex: str) -> str:
    """Return a formula as it stands in a block's text."""
    latex = " ".join(latex.split())
    return f"\\({latex}\\)" if latex else ""


def strip_delimiters(formula: str) -> str:
    """Return the LaTeX of one formula, without any delimiters around it. The closing one may be missing."""
    formula = formula.strip()
    for opening, closing in _DELIMITERS:
        if formula.startswith(opening):
            latex = formula.removeprefix(opening).removesuffix(closing)
            return formula if closing in latex else latex
    return formula


def _is_ascii_alphanumeric(character: str) -> bool:
    return character.isascii() and character.isalnum()
