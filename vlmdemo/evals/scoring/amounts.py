"""Numbers, amounts and percentages, in any ordinary spelling."""

import re
import unicodedata
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from text_to_num import alpha2digit

from vlmdemo.evals.scoring.final import plain


def _by_spelling(*groups: str) -> dict[str, str]:
    return {word.replace("_", " "): group.split()[0] for group in groups for word in group.split()}


# In each group, the first spelling stands for all.
_CURRENCIES = _by_spelling(
    *("$ dollar dollars", "us$ usd", "s$ sgd", "a$ aud", "c$ cad", "hk$ hkd", "€ eur euro euros", "£ gbp"),
    *("¥ jpy yen cny rmb yuan", "₹ inr rs rs. rupees", "rm myr ringgit", "chf", "rp idr", "kr sek nok dkk"),
    *("zł pln", "₩ krw", "r$ brl"),
)
_UNITS = _CURRENCIES | _by_spelling(
    *("% percent per_cent pct", "° degree degrees", "°c degrees_celsius", "°f degrees_fahrenheit"),
    *("kg kilogram kilograms kilos", "g gram grams", "mg"),
    *("lb lbs", "oz ounces", "km kilometers kilometres", "m meter meters metre metres", "mm millimeters millimetres"),
    *("cm centimeters centimetres", "mi mile miles", "ft foot feet", "inch inches", "l liter liters litre litres"),
    *("ml", "s sec second seconds", "ms", "min minute minutes", "h hr hrs hour hours", "day days", "week weeks"),
    *("month months", "year years", "mph", "km/h kph", "kb", "mb", "gb", "tb", "w watts", "kw", "kwh", "v volts"),
    *("¢ cent cents", "kcal calories", "m² m^2", "cm² cm^2", "m³ m^3", "cm³ cm^3"),
)
_SCALES = {"k": 3, "thousand": 3, "mn": 6, "million": 6, "bn": 9, "billion": 9, "trillion": 12}
_MONEY_SCALES = {"m": 6, "b": 9}  # after a currency only: 5m is a length


def _any_of(words: dict[str, str] | dict[str, int]) -> str:
    return "|".join(map(re.escape, sorted(words, key=len, reverse=True)))


_AMOUNT = re.compile(
    rf"""(?<![a-z\d^_\\√])(?<!\d[.,:/])(?<!sqrt\{{)
    (?P<minus>(?<![\w)])-|minus\ |negative\ )?(?:(?P<currency>{_any_of(_CURRENCIES)})\ ?(?P<late_minus>-)?)?
    (?:(?:(?P<whole>\d+)\ )?(?P<over>\d+)/(?P<under>[1-9]\d*)
      |(?P<wholes>\d+)?\ ?(?P<part>[¼-¾⅐-⅞])
      |(?P<pointed>[1-9]\d{{0,2}}(?:(?:\.\d{{3}})+(?:,\d+|(?=\ ?€))|(?:\.\d{{3}}){{2,}}))
      |(?P<grouped>[1-9]\d{{0,2}}(?:(?:,\d\d)*(?:,\d{{3}})+|(?:[\ ']\d{{3}})+)(?:\.\d+)?)
      |(?P<comma>(?:[1-9]\d{{0,2}}(?:[\ ']\d{{3}})+|\d+),\d+)
      |(?P<bare>(?:[1-9]\d*|0)(?:\.\d+)?|(?<!\.)\.\d+|0\d+\.\d+))
    (?:(?:e|\ ?[×x*]\ ?10\^)(?P<tens>[-+]?\d\d?)|\^(?P<power>\d\d?)|(?P<raised>[²³⁴-⁹]))?
    (?![.,:/]?\d|[\^²³¹⁰⁴-⁹⁻]|\ ?(?:\\sqrt|\\pi|[√π]))
    (?:\ ?(?P<scale>{_any_of(_SCALES)}|(?(currency)[mb]|(?!)))\b)?
    (?:[\ -]?(?P<unit>{_any_of(_UNITS)})(?![a-z\d]))?""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
# "One" is a pronoun as often as a number.
_PRONOUN = re.compile(
    r"\b(?:the|this|that|which|each|no|any|every|\w+er|\w+est) one\b|\bone (?=of\b|can\b|another\b)", re.I
)
# The reader of number words takes quadratic time, so it gets a long line in parts, of whole sentences where it can.
_PASSAGE = re.compile(r".{0,2000}(?:[.!?;:] |\Z)|.{2000}", re.DOTALL)
_ORDINAL = re.compile(r"(?:st|nd|rd|th)\b")


class Amount(NamedTuple):
    value: Fraction
    scale: int  # the power of ten of a word such as million, which `value` includes
    unit: str
    start: int
    end: int


def in_digits(text: str) -> str:
    """English number words become digits, but for a scale after digits, as in 1.5 million."""
    text = re.sub(r"\ba single\b", "1", text, flags=re.IGNORECASE)
    parts = re.split(rf"(\d ?(?:{_any_of(_SCALES)})\b|{_PRONOUN.pattern}|(?<=\d )second\b|\n)", text, flags=re.I)
    return "".join(part if at % 2 else _read_number_words(part) for at, part in enumerate(parts))


def _read_number_words(text: str) -> str:
    return "".join(alpha2digit(passage, "en", 0) for passage in _PASSAGE.findall(text))


@lru_cache(maxsize=8)  # The rules ask for one sentence's amounts several times.
def amounts(text: str) -> tuple[Amount, ...]:
    """Those that stand alone: no part of a word, a time, a date or a formula. A leading zero makes a code."""
    found = (each for each in _AMOUNT.finditer(text) if len(each[0]) < 60)
    return tuple(_amount(each) for each in found if not _ORDINAL.match(text, each.end()))


def as_amount(text: str) -> Amount | None:
    """If the text is one amount and nothing else."""
    text = in_digits(re.sub(r"^\$(.+)\$$", r"\1", plain(text))).removesuffix(".").removeprefix("+")
    found = amounts(text)
    return found[0] if found and (found[0].start, found[0].end) == (0, len(text)) else None


def same_amount(given: Amount, wanted: Amount, question: str = "") -> bool:
    """A unit may be left out, but not be another. A scale may be left out where the question names it."""
    vague, exact = sorted((given.unit, wanted.unit), key=len)
    if vague and vague != exact and not (vague in "$°" and vague in exact):
        return False
    named = {power for word, power in _SCALES.items() if len(word) > 2 and word in question.lower()}

    def readings(one: Amount, other: Amount) -> set[Fraction]:
        share = one.value / 100 if one.unit == "%" and not other.unit else one.value
        return {one.value, share, one.value / 10**one.scale if one.scale in named and not other.scale else one.value}

    return bool(readings(given, wanted) & readings(wanted, given))


def _amount(found: re.Match[str]) -> Amount:
    if found["over"]:
        value = int(found["whole"] or 0) + Fraction(int(found["over"]), int(found["under"]))
    elif found["part"]:
        value = int(found["wholes"] or 0) + Fraction(unicodedata.numeric(found["part"])).limit_denominator(10)
    elif digits := found["pointed"] or found["comma"]:
        value = Fraction(re.sub(r"[. ']", "", digits).replace(",", "."))
    else:
        value = Fraction(re.sub(r"[, ']", "", found["grouped"] or found["bare"]))
    value **= unicodedata.digit(found["raised"]) if found["raised"] else int(found["power"] or 1)
    scale = (_SCALES | _MONEY_SCALES).get((found["scale"] or "").lower(), 0)
    value *= Fraction(10) ** (scale + int(found["tens"] or 0)) * (-1 if found["minus"] or found["late_minus"] else 1)
    unit = _UNITS.get((found["currency"] or found["unit"] or "").lower(), "")
    return Amount(value, scale, unit, found.start(), found.end())
