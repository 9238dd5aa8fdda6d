"""Normalizes and compares plain text, the way a reader would."""

import re
import unicodedata

# A letter or digit of a script that puts spaces between words. That leaves out Thai, Lao, Chinese, Japanese and Korean.
_WORD_CHARACTER = r"[^\W\u0e00-\u0eff\u2e80-\u9fff\uac00-\ud7af]"
_POWERS_AND_FRACTIONS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻¼-¾⅐-⅞"
# Unicode normalization takes quadratic time on a run of accents, so it gets one chunk at a time: 300 characters, and up
# to 300 more to finish the word. Powers and fractions are in no chunk, and so are never normalized.
_NORMALIZATION_CHUNK = re.compile(f"[^{_POWERS_AND_FRACTIONS}]{{1,300}}[^ {_POWERS_AND_FRACTIONS}]{{0,300}}")
_WORD_WITHOUT_DIGITS = re.compile(r"[^\W\d]+")

_MINUS_SIGN = "\u2212"
_QUOTES = "\"'“”`"
_FULL_STOPS = ".!。"
_STOP_WORDS = frozenset(
    "a an and any are at be by can did do does for from has have how image in is it its many much of on or "  # noqa: SIM905
    "picture s shown that the there this to was were what when where which who with you".split()
)


def unify_characters(text: str) -> str:
    """Give each character one spelling. Powers and fractions stay as they are, since 10² is not 102."""
    text = _NORMALIZATION_CHUNK.sub(lambda chunk: unicodedata.normalize("NFKC", chunk[0]), text)
    return text.replace("’", "'").replace(_MINUS_SIGN, "-")


def collapse_spaces(text: str) -> str:
    return " ".join(text.split())


def normalize(text: str) -> str:
    """Return the text without letter case, runs of space, Markdown's bold, surrounding quotes or a last full stop."""
    text = unify_characters(text).casefold()
    text = collapse_spaces(text.replace("**", ""))
    stripped = text.lstrip(_QUOTES).rstrip(_QUOTES + _FULL_STOPS).strip()
    return stripped or text  # A text that is all punctuation stays as it is.


def contains_phrase(text: str, phrase: str) -> bool:
    """Tell whether one normalized text holds another as whole words. In a script without spaces, any place counts."""
    if phrase not in text:
        return False
    first_character = phrase[:1]
    last_character = phrase[-1:]
    not_preceded = ""
    not_followed = ""
    if re.match(_WORD_CHARACTER, first_character):  # "cat" is not in "bobcat".
        not_preceded += rf"(?<!{_WORD_CHARACTER})"
    if re.match(_WORD_CHARACTER, last_character):  # "cat" is not in "cattle".
        not_followed += rf"(?!{_WORD_CHARACTER})"
    if first_character.isdigit():  # "5 cats" is not in "2.5 cats".
        not_preceded += r"(?<!\d[.,])"
    if last_character.isdigit():  # "gate 5" is not in "gate 5.2".
        not_followed += r"(?![.,]\d)"
    return bool(re.search(not_preceded + re.escape(phrase) + not_followed, text))


def extract_keywords(text: str) -> set[str]:
    """Return the words that say what a sentence is about, in lower case and without a plural's s."""
    words = _WORD_WITHOUT_DIGITS.findall(text.casefold())
    return {word.removesuffix("s") for word in words if word not in _STOP_WORDS}


def count_shared_keywords(text: str, keywords: set[str]) -> int:
    return len(extract_keywords(text) & keywords)
