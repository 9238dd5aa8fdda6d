"""Rewrites English number words as digits.

No library fits. text2num is compiled, and lacks wheels for some platforms. number-parser reads no decimals, and makes
"third" a plain 3. ovos-number-parser takes quadratic time.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

_UNITS = "zero one two three four five six seven eight nine"
_TEENS = "ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

_CARDINALS = {
    **{word: value for value, word in enumerate(f"{_UNITS} {_TEENS}".split())},
    **{word: 10 * tens for tens, word in enumerate(_TENS.split(), start=2)},
    "nought": 0,
    "fourty": 40,  # A common misspelling.
    "hundred": 100,
    **_SCALES,
}
_IRREGULAR_ORDINALS = {
    "one": "first",
    "two": "second",
    "three": "third",
    "five": "fifth",
    "eight": "eighth",
    "nine": "ninth",
    "twelve": "twelfth",
}
_DECIMAL_DIGITS = {word: str(value) for word, value in _CARDINALS.items() if value < 10} | {"o": "0", "oh": "0"}

# A word goes on over hyphens and apostrophes, so that "five-year" and "one's" are no numbers.
_WORD = r"[^\W_](?:[^\W_]|['-])*"
_PHRASE = re.compile(rf"{_WORD}(?:[^\S\n]+{_WORD})*")  # Words with only spaces between them.
_SPACES = re.compile(r"(\s+)")  # The group makes `split` keep the spaces.
_MAX_WORDS = 40  # No number is read from more words than this.


def _spell_ordinal(cardinal: str) -> str:
    return _IRREGULAR_ORDINALS.get(cardinal) or re.sub("y$", "ie", cardinal) + "th"


_ORDINALS = {_spell_ordinal(word): value for word, value in _CARDINALS.items() if value}
_FRACTIONS = {f"{word}s": value for word, value in _ORDINALS.items() if value > 2}  # Such as "thirds".
_VALUES = _CARDINALS | _ORDINALS | _FRACTIONS


class _Number(NamedTuple):
    digits: str  # Such as "21", "21st" or "2.5".
    word_count: int


def spell_in_digits(text: str) -> str:
    """Return the text with each number in digits: "twenty-one and a third" becomes "21 and a 3rd"."""
    return _PHRASE.sub(lambda phrase: _rewrite_phrase(phrase[0]), text)


def _rewrite_phrase(phrase: str) -> str:
    pieces = _SPACES.split(phrase)
    words = pieces[0::2]
    spaces_after = [*pieces[1::2], ""]
    rewritten = []
    index = 0
    while index < len(words):
        digits, word_count = words[index], 1
        first_part = words[index].lower().partition("-")[0]
        if first_part in _VALUES:
            next_words = [word.lower() for word in words[index : index + _MAX_WORDS]]
            digits, word_count = _read_number(next_words) or (digits, word_count)
        index += word_count
        rewritten += [digits, spaces_after[index - 1]]
    return "".join(rewritten)


def _read_number(words: Sequence[str]) -> _Number | None:
    """Return the number that these words begin with, with any decimals."""
    whole = _read_whole_number(words)
    if whole is None or not whole.digits.isdecimal():
        return whole
    rest = words[whole.word_count :]
    if not rest or rest[0] != "point":
        return whole
    decimals = ""
    for word in rest[1:]:
        if word not in _DECIMAL_DIGITS:
            break
        decimals += _DECIMAL_DIGITS[word]
    if not decimals:
        return whole
    return _Number(f"{whole.digits}.{decimals}", whole.word_count + 1 + len(decimals))


def _read_whole_number(words: Sequence[str]) -> _Number | None:
    """Return the longest whole number that these words begin with. Zeros before it stay, as in "zero zero seven"."""
    zero_count = 0
    while zero_count < len(words) and _CARDINALS.get(words[zero_count]) == 0:
        zero_count += 1
    zeros = "0" * zero_count
    longest = _Number(zeros, zero_count) if zeros else None

    value = 0
    for index in range(zero_count, len(words)):
        may_link = value >= 100 and value % 100 == 0 and words[index - 1] != "and"  # As in "a hundred and five".
        if words[index] == "and" and may_link:
            continue
        parts = words[index].split("-")
        for part_index, part in enumerate(parts):
            if part == "and" and 0 < part_index < len(parts) - 1:
                continue
            extended = _extend_number(value, _VALUES.get(part, 0))
            is_misplaced_ordinal = part not in _CARDINALS and part_index < len(parts) - 1
            if extended is None or is_misplaced_ordinal:
                return longest
            value = extended
        if parts[-1] not in _CARDINALS:  # An ordinal ends the number, and keeps its own ending.
            ending = parts[-1][-3:] if parts[-1] in _FRACTIONS else parts[-1][-2:]
            return _Number(f"{zeros}{value}{ending}", index + 1)
        longest = _Number(f"{zeros}{value}", index + 1)
    return longest


def _extend_number(value: int, word_value: int) -> int | None:
    """Return the value of a number that goes on with one more word, or None if that word cannot belong to it."""
    if word_value == 0:
        return None
    if value == 0:
        return word_value
    if word_value < 100:
        place = 10 if word_value < 10 else 100
        is_place_free = value % place == 0 and value % 100 != 10  # "Ten five" is two numbers.
        return value + word_value if is_place_free else None

    # "Hundred" or a scale multiplies what has come since the last larger scale.
    next_scale = 1000 if word_value == 100 else 1000 * word_value
    multiplier = value % next_scale
    larger_part = value - multiplier
    if not 0 < multiplier < min(word_value, 1000):
        return None
    if larger_part and multiplier * word_value >= next_scale:  # "One thousand twelve hundred" is no number.
        return None
    return larger_part + multiplier * word_value
