"""Rewrites English number words, and Chinese and Japanese numerals, as digits.

No library fits. text2num is compiled, and lacks wheels for some platforms. number-parser reads no decimals, and makes
"third" a plain 3. ovos-number-parser takes quadratic time.
"""

import re
import unicodedata

_UNITS = "one|two|three|four|five|six|seven|eight|nine"
_TEENS = "ten|eleven|twelve|thirteen|fourteen|fifteen|sixteen|seventeen|eighteen|nineteen"
_TENS = "twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety"
SCALE_WORDS = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}  # With their powers of ten.

_VALUES = {word: value for value, word in enumerate(f"zero|{_UNITS}|{_TEENS}".split("|"))}
_VALUES |= {word: 10 * tens for tens, word in enumerate(_TENS.split("|"), start=2)}

_SCALE = "|".join(SCALE_WORDS)
_LINK = r"[ -](?:and[ -])?"
_BELOW_HUNDRED = rf"(?:(?:{_TENS})(?:[ -](?:{_UNITS}))?|{_TEENS}|{_UNITS})\b"
_GROUP = rf"(?:(?:{_BELOW_HUNDRED}[ -])?hundred(?:{_LINK}{_BELOW_HUNDRED})?|{_BELOW_HUNDRED})"
_SCALED_GROUP = rf"(?:{_GROUP}[ -])?(?:{_SCALE})"
_NUMBER = re.compile(
    # What stays as it is: a scale after digits, and "one" as a pronoun, as in "the bigger one" or "one of them".
    rf"\d ?(?:{_SCALE}|hundred)|\b(?:the|this|that|which|each|no|any|every|[a-z]{{1,12}}(?:er|est)) one\b(?! hundred)"
    r"|\bone (?:of|can|another)\b|\b(?P<single>a single)\b"
    rf"|(?<!\w)(?<![a-z]-)(?P<whole>zero|{_SCALED_GROUP}(?:{_LINK}{_SCALED_GROUP}){{0,3}}(?:{_LINK}{_GROUP})?|{_GROUP})"
    rf"(?: point(?P<decimals>(?: (?:zero|oh?|{_UNITS})\b){{1,20}}))?(?![\w'-])",
    re.IGNORECASE | re.ASCII,
)
_HAN = "〇零一二两三四五六七八九十百千万萬亿億"
# Such numerals are parts of words too, so one counts only before a measure word or the end. "3万" is left as it is.
_HAN_NUMBER = re.compile(
    rf"(?<![\d.,第点之每{_HAN}])(?!\d++[{_HAN}]*+(?!\d))[\d{_HAN}]{{1,20}}(?=[个個只人条本张辆匹元円年月日。]|$)"
)


def spell_in_digits(text: str) -> str:
    """Return the text with each cardinal number in digits: "twenty-one cats" becomes "21 cats"."""
    return _HAN_NUMBER.sub(_rewrite_han_number, _NUMBER.sub(_rewrite_number, text))


def _rewrite_han_number(match: re.Match[str]) -> str:
    if re.search(r"[百千万][一二三四五六七八九]$|^[一二两三四五六七八九]{2}$", match[0]):
        return match[0]  # In speech, 三百二 is 320 and 三四 is "3 or 4".
    total = group = digits = 0  # A group is what has come since the last 万 or 亿.
    for character in match[0].replace("两", "二"):
        value = int(unicodedata.numeric(character))
        if value < 10:
            digits = 10 * digits + value
        elif value < 10_000:
            group, digits = group + (digits or 1) * value, 0
        else:
            total, group, digits = total + (group + digits or 1) * value, 0, 0
    return str(total + group + digits)


def _rewrite_number(match: re.Match[str]) -> str:
    if not match["whole"]:
        return "1" if match["single"] else match[0]
    total = 0
    group = 0  # What has come since the last scale.
    for word in match["whole"].lower().replace("-", " ").split():
        if word in SCALE_WORDS:
            total += (group or 1) * 10 ** SCALE_WORDS[word]
            group = 0
        elif word == "hundred":
            group = (group or 1) * 100
        elif word != "and":
            group += _VALUES[word]
    decimals = "".join(str(_VALUES.get(word, 0)) for word in (match["decimals"] or "").lower().split())
    return f"{total + group}.{decimals}" if decimals else str(total + group)
