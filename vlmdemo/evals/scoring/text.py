"""Text as a reader compares it."""

import re
import unicodedata

from rapidfuzz.distance import Levenshtein

_LETTER = r"[^\W\u0e00-\u0eff\u2e80-\u9fff\uac00-\ud7af]"  # of a script that has spaces
_RAISED = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻¼-¾⅐-⅞"
# Some words at a time, since Unicode normalization takes quadratic time on a run of accents.
_STRETCH = re.compile(f"[^{_RAISED}]{{1,300}}[^ {_RAISED}]{{0,300}}")
_FILLERS = frozenset(
    "a an and any are at be by can did do does for from has have how image in is it its many much of on or "  # noqa: SIM905
    "picture s shown that the there this to was were what when where which who with you".split()
)


def standard(text: str) -> str:
    """One spelling for each character. Powers and fractions stay, since 10² is not 102."""
    text = _STRETCH.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
    return text.replace("’", "'").replace("\u2212", "-")


def normal(text: str) -> str:
    """Without letter case, runs of space, Markdown's stars, surrounding quotes or a closing full stop."""
    text = " ".join(standard(text).casefold().replace("**", "").split())
    return text.lstrip("\"'“”`").rstrip("\"'“”`.!。").strip() or text


def holds(answer: str, wanted: str) -> bool:
    """As whole words, for normal texts. Scripts that have no spaces are matched anywhere."""
    if wanted not in answer:
        return False
    before = rf"(?<!{_LETTER})" if re.match(_LETTER, wanted) else ""
    after = rf"(?!{_LETTER})" if re.match(_LETTER, wanted[-1:]) else ""
    before += r"(?<!\d[.,])" if wanted[:1].isdigit() else ""
    after += r"(?![.,]\d)" if wanted[-1:].isdigit() else ""
    return bool(re.search(before + re.escape(wanted) + after, answer))


def anls(answer: str, wanted: str) -> float:
    """DocVQA's similarity, for normal texts."""
    alike = Levenshtein.normalized_similarity(answer, wanted)
    return round(alike, 4) if alike > 0.5 else 0.0


def topic(text: str) -> set[str]:
    """The words that say what a sentence is about, without a plural's s."""
    return {word.removesuffix("s") for word in re.findall(r"[^\W\d]+", text.casefold()) if word not in _FILLERS}
