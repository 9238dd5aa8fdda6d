"""Finds and compares *amounts*: numbers in any ordinary spelling, with their currency, unit or percent sign."""

import re
import unicodedata
from collections.abc import Iterable
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from vlmdemo.evals.scoring.final_answer import strip_markup
from vlmdemo.evals.scoring.number_words import spell_in_digits


def _map_spellings(groups: Iterable[str]) -> dict[str, str]:
    """Map each spelling to the first of its group: "% per_cent" maps both "%" and "per cent" to "%"."""
    standard_spellings = {}
    for group in groups:
        spellings = group.split()
        for spelling in spellings:
            standard_spellings[spelling.replace("_", " ")] = spellings[0]
    return standard_spellings


def _build_alternation(words: Iterable[str]) -> str:
    """Return a pattern for any of the words. The longest go first, so that "km" does not cut "km/h" short."""
    return "|".join(re.escape(word) for word in sorted(words, key=len, reverse=True))


_CURRENCIES = _map_spellings(
    [
        "$ dollar dollars",
        "us$ usd",
        "s$ sgd",
        "a$ aud",
        "c$ cad",
        "hk$ hkd",
        "€ eur euro euros",
        "£ gbp",
        "¥ jpy yen cny rmb yuan",
        "₹ inr rs rs. rupees",
        "rm myr ringgit",
        "chf",
        "rp idr",
        "kr sek nok dkk",
        "zł pln",
        "₩ krw",
        "r$ brl",
    ]
)
_UNITS = _CURRENCIES | _map_spellings(
    [
        "% percent per_cent pct",
        "° degree degrees",
        "°c degrees_celsius",
        "°f degrees_fahrenheit",
        "kg kilogram kilograms kilos",
        "g gram grams",
        "mg",
        "lb lbs",
        "oz ounces",
        "km kilometers kilometres",
        "m meter meters metre metres",
        "mm millimeters millimetres",
        "cm centimeters centimetres",
        "mi mile miles",
        "ft foot feet",
        "inch inches",
        "l liter liters litre litres",
        "ml",
        "s sec second seconds",
        "ms",
        "min minute minutes",
        "h hr hrs hour hours",
        "day days",
        "week weeks",
        "month months",
        "year years",
        "mph",
        "km/h kph",
        "kb",
        "mb",
        "gb",
        "tb",
        "w watts",
        "kw",
        "kwh",
        "v volts",
        "¢ cent cents",
        "kcal calories",
        "m² m^2",
        "cm² cm^2",
        "m³ m^3",
        "cm³ cm^3",
    ]
)
_GENERIC_UNITS = ("$", "°")  # "$" is compatible with "us$" or "hk$", and "°" with "°c" or "°f".

# A *scale* is a word that multiplies the number before it. These are their powers of ten.
_SCALE_WORDS = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALES = _SCALE_WORDS | {"k": 3, "mn": 6, "bn": 9}
_MONEY_SCALES = {"m": 6, "b": 9}  # These count only after a currency, since 5m is a length.

_MAX_AMOUNT_LENGTH = 59  # In characters. Anything longer, such as an endless run of digits, is not read as an amount.

_AMOUNT = re.compile(
    rf"""
    # It is not the tail of a word, a formula, a time or a date: "B12", "x^2", "12:30".
    (?<![a-z\d^_\\√])(?<!\d[.,:/])(?<!sqrt\{{)
    # The sign and the currency: "-5", "minus 5", "-$5", "$-5". The hyphen of "gate-9" is no sign.
    (?P<minus>(?<![\w)])-|minus\ |negative\ )?
    (?:(?P<currency>{_build_alternation(_CURRENCIES)})\ ?(?P<minus_after_currency>-)?)?
    (?:
       # "3/4" or "2 3/4"
       (?:(?P<whole_before_fraction>\d+)\ )?(?P<numerator>\d+)/(?P<denominator>[1-9]\d*)
       # "¾" or "2¾"
      |(?P<whole_before_glyph>\d+)?\ ?(?P<fraction_glyph>[¼-¾⅐-⅞])
       # Full stops between thousands, where they cannot be a decimal point: "1.234,50", "1.234 €", "1.234.567"
      |(?P<dotted_thousands>[1-9]\d{{0,2}}(?:(?:\.\d{{3}})+(?:,\d+|(?=\ ?€))|(?:\.\d{{3}}){{2,}}))
       # Other signs between thousands: "1,234.50", "1,23,456", "1 234", "1'234"
      |(?P<grouped_thousands>[1-9]\d{{0,2}}(?:(?:,\d\d)*(?:,\d{{3}})+|(?:[\ ']\d{{3}})+)(?:\.\d+)?)
       # "12,5" or "1 234,5"
      |(?P<decimal_comma>(?:[1-9]\d{{0,2}}(?:[\ ']\d{{3}})+|\d+),\d+)
       # "12", "12.5" or ".5". A whole number with a leading zero, such as "007", is a code and no amount.
      |(?P<plain>(?:[1-9]\d*|0)(?:\.\d+)?|(?<!\.)\.\d+|0\d+\.\d+)
    )
    # A power: "5e3" or "5 × 10^3", "5^2", "5²".
    (?:(?:e|\ ?[×x*]\ ?10\^)(?P<power_of_ten>[-+]?\d\d?)|\^(?P<exponent>\d\d?)|(?P<superscript>[²³⁴-⁹]))?
    # It is not the head of a time, a date or a formula: "12:30", "2^x", "2π".
    (?![.,:/]?\d|[\^²³¹⁰⁴-⁹⁻]|\ ?(?:\\sqrt|\\pi|[√π]))
    # The scale: "5 million", or "$5m". Without a currency, the money scales give way to `(?!)`, which never matches.
    (?:\ ?(?P<scale>{_build_alternation(_SCALES)}|(?(currency)(?:{_build_alternation(_MONEY_SCALES)})|(?!)))\b)?
    # The unit: "5kg", "5 percent", "5-year".
    (?:[\ -]?(?P<unit>{_build_alternation(_UNITS)})(?![a-z\d]))?
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_ORDINAL_SUFFIX = re.compile(r"(?:st|nd|rd|th)\b")  # The "rd" of "3rd".
_INLINE_FORMULA = re.compile(r"^\$(.+)\$$")  # A whole text between LaTeX's dollar signs: "$5$"

_A_SINGLE = re.compile(r"\ba single\b", re.IGNORECASE)
# What must not be read as number words. The one group makes `split` keep these parts.
_NOT_NUMBER_WORDS = re.compile(
    rf"(\d ?(?:{_build_alternation(_SCALES)})\b"  # A scale after digits: "1.5 million".
    r"|\b(?:the|this|that|which|each|no|any|every|\w+er|\w+est) one\b"  # "One" as a pronoun: "the bigger one",
    r"|\bone (?=of\b|can\b|another\b)"  # or "one of them".
    r"|(?<=\d )second\b)",  # The unit of "1 second".
    re.IGNORECASE,
)


class Amount(NamedTuple):
    value: Fraction
    scale: int  # The power of ten of a word such as "million", or 0. The value includes it.
    unit: str  # The standard spelling of its currency or unit, or "".
    start: int  # Where it stands in its text.
    end: int


def convert_number_words(text: str) -> str:
    """Return the text with English number words as digits: "twenty-one cats" becomes "21 cats"."""
    text = _A_SINGLE.sub("1", text)
    parts = _NOT_NUMBER_WORDS.split(text)
    for index in range(0, len(parts), 2):  # The parts in between are the ones that the pattern matched.
        parts[index] = spell_in_digits(parts[index])
    return "".join(parts)


@lru_cache(maxsize=8)  # The rules ask for one sentence's amounts several times.
def find_amounts(text: str) -> tuple[Amount, ...]:
    """Return the amounts that are written in digits and stand by themselves. An ordinal such as "3rd" is none."""
    amounts = []
    for match in _AMOUNT.finditer(text):
        is_ordinal = _ORDINAL_SUFFIX.match(text, match.end())
        if len(match[0]) <= _MAX_AMOUNT_LENGTH and not is_ordinal:
            amounts.append(_read_amount(match))
    return tuple(amounts)


def parse_amount(text: str) -> Amount | None:
    """Return the amount if the text is one amount, in words or digits, and nothing else."""
    text = _INLINE_FORMULA.sub(r"\1", strip_markup(text))
    text = convert_number_words(text).removesuffix(".").removeprefix("+")
    amounts = find_amounts(text)
    if amounts and amounts[0].start == 0 and amounts[0].end == len(text):
        return amounts[0]
    return None


def is_same_amount(given: Amount, expected: Amount, question: str = "") -> bool:
    """Tell whether two amounts are equal.

    Either may leave out its unit, but they may not have different ones. Either may leave out a scale that the question
    names: if it asks how many million, 5 equals 5 million.
    """
    if not _are_units_compatible(given.unit, expected.unit):
        return False
    question = question.lower()
    # The abbreviations are not looked for, since a "k" would be found inside other words.
    implied_scales = {power for word, power in _SCALE_WORDS.items() if word in question}
    given_values = _list_possible_values(given, expected, implied_scales)
    expected_values = _list_possible_values(expected, given, implied_scales)
    return bool(given_values & expected_values)


def _are_units_compatible(first: str, second: str) -> bool:
    if not first or not second or first == second:
        return True
    shorter, longer = sorted((first, second), key=len)
    return shorter in _GENERIC_UNITS and shorter in longer


def _list_possible_values(amount: Amount, other: Amount, implied_scales: set[int]) -> set[Fraction]:
    """Return the values that an amount may stand for, when it is compared with the other."""
    values = {amount.value}
    if amount.unit == "%" and not other.unit:
        values.add(amount.value / 100)
    if amount.scale in implied_scales and not other.scale:
        values.add(amount.value / 10**amount.scale)
    return values


def _read_amount(match: re.Match[str]) -> Amount:
    """Return the amount for a match of `_AMOUNT`."""
    value = _read_number(match)
    if match["superscript"]:
        value **= unicodedata.digit(match["superscript"])
    elif match["exponent"]:
        value **= int(match["exponent"])
    scale_word = (match["scale"] or "").lower()
    scale = _SCALES.get(scale_word) or _MONEY_SCALES.get(scale_word, 0)
    value *= Fraction(10) ** (scale + int(match["power_of_ten"] or 0))
    if match["minus"] or match["minus_after_currency"]:
        value = -value
    unit_word = (match["currency"] or match["unit"] or "").lower()
    return Amount(value, scale, unit=_UNITS.get(unit_word, ""), start=match.start(), end=match.end())


def _read_number(match: re.Match[str]) -> Fraction:
    """Return the value of the digits in a match of `_AMOUNT`, without any sign, power or scale."""
    if match["numerator"]:
        fraction = Fraction(int(match["numerator"]), int(match["denominator"]))
        return int(match["whole_before_fraction"] or 0) + fraction
    if match["fraction_glyph"]:
        # Unicode gives the value as a float, and no such glyph has a denominator above 10.
        fraction = Fraction(unicodedata.numeric(match["fraction_glyph"])).limit_denominator(10)
        return int(match["whole_before_glyph"] or 0) + fraction
    with_decimal_comma = match["dotted_thousands"] or match["decimal_comma"]
    if with_decimal_comma:
        return Fraction(re.sub(r"[. ']", "", with_decimal_comma).replace(",", "."))
    with_decimal_point = match["grouped_thousands"] or match["plain"]
    return Fraction(re.sub(r"[, ']", "", with_decimal_point))
