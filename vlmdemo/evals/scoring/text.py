"""Normalizes and compares plain text, the way a reader would."""

import re
import unicodedata

# A letter or digit of a script that puts spaces between words. That leaves out Thai, Lao, Chinese, Japanese and Korean.
_WORD_CHARACTER = r"[^\W\u0e00-\u0eff\u2e80-\u9fff\uac00-\ud7af]"
_POWERS_AND_FRACTIONS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻¼-¾⅐-⅞"
# Unicode normalization takes quadratic time on a run of accents, so it gets one chunk at a time: 300 characters, and up
# to 300 more to finish the word. Powers and fractions are in no chunk, and so are never normalized.
_NORMALIZATION_CHUNK = re.compile(f"[^{_POWERS_AND_FRACTIONS}]{{1,300}}[^ {_POWERS_AND_FRACTIONS}]{{0,300}}")
_ENDING = re.compile(r"(?<=\w{3})(?:ing|ed|e?s|e)$")
_WORD_WITHOUT_DIGITS = re.compile(r"[^\W\d]+")
# Signs that are part of a value: the point of "1.5", the minus of "-5" or "A-", and those of "C#" and "5%".
_MEANINGFUL_SIGN = re.compile(r"((?<=\d)[.,](?=\d)|(?<!\w)-(?=\d)|(?<=\w)-$|(?<=\w)#|(?<=^\w)\*|%)")
_FORMULA_DRESS = re.compile(r"[\s$]|\.$|(?<=\\)[dt](?=frac)")
_BRACED_CHARACTER = re.compile(r"\{(\w)\}")

_QUOTES = "\"'“”`"
_FULL_STOPS = ".!。"
_STOP_WORDS = frozenset(
    "a an and any are at be by can did do does for from has have how image in is it its many much of on or "  # noqa: SIM905
    "picture s shown that the there this to was were what when where which who with you".split()
)


def unify_characters(text: str) -> str:
    """Give each character one spelling. Powers and fractions stay as they are, since 10² is not 102."""
    text = _NORMALIZATION_CHUNK.sub(lambda chunk: unicodedata.normalize("NFKC", chunk[0]), text)
    return text.replace("’", "'").replace("\N{MINUS SIGN}", "-").replace("\N{HYPHEN}", "-")


def collapse_spaces(text: str) -> str:
    return " ".join(text.split())


def normalize(text: str) -> str:
    """Return the text without letter case, runs of space, Markdown's bold, surrounding quotes or a last full stop."""
    text = unify_characters(text).casefold()
    text = collapse_spaces(text.replace("**", ""))
    stripped = text.lstrip(_QUOTES).rstrip(_QUOTES + _FULL_STOPS).strip()
    return stripped or text  # A text that is all punctuation stays as it is.


def fold(text: str) -> str:
    """Return the normalized text without spaces, and without the punctuation that does not change a value."""
    parts = _MEANINGFUL_SIGN.split(normalize(text).replace("&", "and"))
    for index in range(0, len(parts), 2):  # The parts in between are the signs.
        parts[index] = "".join(each for each in parts[index] if unicodedata.category(each)[0] not in "PZ")
    return "".join(parts) or text


def fold_formula(text: str) -> str:
    """Return a formula without the spaces, dollar signs and braces that LaTeX lets one leave out."""
    return _BRACED_CHARACTER.sub(r"\1", _FORMULA_DRESS.sub("", text.replace("²", "^2").replace("³", "^3")))


def remove_accents(text: str) -> str:
    """Return the text without accents, or the e that stands for one in "Mueller"."""
    return re.sub("(?<=[aou])e", "", "".join(unicodedata.normalize("NFD", character)[0] for character in text))


def find_phrase(text: str, phrase: str) -> list[tuple[int, int]]:
    """Return where a text holds a normalized phrase as whole words. In a script without spaces, any place counts."""
    if not phrase or phrase not in text.casefold():
        return []
    # "cat" is not in "bobcat" or "cattle", and "5" is not in "2.5" or "5.2".
    not_preceded = rf"(?<!{_WORD_CHARACTER})" if re.match(_WORD_CHARACTER, phrase[0]) else ""
    not_followed = rf"(?!{_WORD_CHARACTER})" if re.match(_WORD_CHARACTER, phrase[-1]) else ""
    not_preceded += r"(?<!\d[.,])" if phrase[0].isdigit() else ""
    not_followed += r"(?![.,]\d)" if phrase[-1].isdigit() else ""
    return [match.span() for match in re.finditer(not_preceded + re.escape(phrase) + not_followed, text, re.IGNORECASE)]


def extract_keywords(text: str) -> set[str]:
    """Return the words that say what a sentence is about, in lower case and without their endings."""
    words = _WORD_WITHOUT_DIGITS.findall(text.casefold())
    return {_ENDING.sub("", word) for word in words if word not in _STOP_WORDS}


def count_shared_keywords(text: str, keywords: set[str]) -> int:
    return len(extract_keywords(text) & keywords)
