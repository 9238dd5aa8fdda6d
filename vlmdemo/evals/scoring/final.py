"""Where in a reply its final answer stands."""

import re
from collections.abc import Iterator

from vlmdemo.evals.scoring.text import standard

_BRACED = r"\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}"
_BOXED = re.compile(rf"\\(?:boxed|fbox)\s*{_BRACED}|<answer>(.{{0,500}}?)</answer>", re.DOTALL)
_DECLARED = re.compile(
    r"(?:\b(?:answer|(?:correct|right|best|final) (?:option|choice|result))"
    r"(?: to (?:the|this|your) \w+)?(?:,? (?:is|would be|should be|must be|will be)\b[ :]*|[\"']? ?[:=]| *\n)"
    r"|\bI(?:'d| would| will)? (?:choose|pick|select|go with)\b|^####(?= [-$\d])|答案[是为]?:?)\s*",
    re.IGNORECASE | re.MULTILINE,
)
_LATEX = (
    (rf"\\(?:text\w*|math(?:rm|bf|it)|mbox|operatorname)\s*{_BRACED}", r"\1"),
    (r"(?<=\d)\s*\\[dt]?frac\{(\d+)\}\{(\d+)\}", r" \1/\2"),
    (r"\\[dt]?frac\s*\{(-?[\d.]+)\}\s*\{([\d.]+)\}", r"\1/\2"),
    (r"\^\s*\{?\\circ\}?", "°"),
    (r"\^\{(-?\d+)\}", r"^\1"),
    (r"\\(?:times|cdot)\b", "×"),
    (r"\\approx\b", "≈"),
    (r"\{,\}", ","),
    (r"\\([%$])", r"\1"),
    (r"\\[,;: ]|~", " "),
    (r"\\(?:[()\[\]!]|left\b|right\b)|\$\$|\*\*|`|</?[a-z_]+(?: [^<>\n]*)?>", ""),
)
CONCLUDES = re.compile(r"\b(?:therefore|thus|hence|in total|altogether|in conclusion|actually)\b|^so\b", re.IGNORECASE)
_NEGATED = re.compile(
    r"(?:\bnot|n't|\bnever|\brather than|\binstead of|\bexcept)(?: be| option| choice)? \(?$", re.IGNORECASE
)
_LOOK_BACK = 60  # characters, which hold the few words that can qualify a number or a letter


def ends_at(pattern: re.Pattern[str], text: str, position: int) -> bool:
    """Return whether a pattern that ends in `$` matches the last few words before this position."""
    return bool(pattern.search(text, max(position - _LOOK_BACK, 0), position))


def is_negated(text: str, position: int) -> bool:
    """Return whether words such as "not" or "rather than" lead up to this position."""
    return ends_at(_NEGATED, text, position)


def plain(text: str) -> str:
    """Without the LaTeX, Markdown and tags that only dress an answer."""
    text = standard(text)
    for pattern, replacement in _LATEX:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def sentences(text: str) -> list[str]:
    """A list's own numbers and bullets are no part of them."""
    text = re.sub(r"^[ \t]*(?:[-*•] |(?:step )?\d{1,2}[.):] (?=\D))", "", text, flags=re.MULTILINE | re.IGNORECASE)
    return [each.strip() for each in re.split(r"(?<=[.!?。])\s+(?=[A-Z\"(])|\n", text) if each.strip()]


def corrected(text: str) -> str:
    """What follows the reply's last change of mind. Empty if it had none."""
    *before, last = re.split(r"(?:^|(?<=[.!?] )|(?<=\n))(?:But wait|Wait|Correction|On second thought)\b", text)
    return last if before else ""


def declared(text: str) -> Iterator[str]:
    """What the reply itself calls its answer, in plain text: boxes first, and of each kind the last first."""
    for boxed, tagged in reversed(_BOXED.findall(text)):
        yield plain(boxed or tagged)
    text = plain(text)
    limit = len(text)
    for found in reversed(list(_DECLARED.finditer(text))):
        yield re.split(r"(?<=[.!?。])\s|\n", text[found.end() : min(found.end() + 500, limit)])[0]
        limit = found.end()  # What follows has been yielded.
