"""Finds and compares *amounts*: numbers in any ordinary spelling, with their currency, unit or percent sign."""

import re
import unicodedata
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

from vlmdemo.evals.scoring.final_answer import strip_markup
from vlmdemo.evals.scoring.judging import Check
from vlmdemo.evals.scoring.number_words import SCALE_WORDS, spell_in_digits


def _map_spellings(groups: str) -> dict[str, str]:
    """Map each spelling to the first of its group: "% per_cent, kg" maps both "%" and "per cent" to "%"."""
    return {spelling.replace("_", " "): group.split()[0] for group in groups.split(",") for spelling in group.split()}


def _build_alternation(words: Iterable[str]) -> str:
    """Return a pattern for any of the words. The longest go first, so that "km" does not cut "km/h" short."""
    return "|".join(re.escape(word) for word in sorted(words, key=len, reverse=True))


_CURRENCIES = _map_spellings(
    "$ dollar dollars, us$ usd, s$ sgd, a$ aud, c$ cad, hk$ hkd, € eur euro euros, £ gbp, chf, r$ brl, zł pln,"
    "¥ jpy yen cny rmb yuan 円 元, ₹ inr rs rs. rupees, rm myr ringgit, rp rp. idr, kr sek nok dkk, ₩ krw 원, ₫ vnd"
)
_UNITS = _CURRENCIES | _map_spellings(
    "% percent per_cent pct, ° degree degrees, °c degrees_celsius, °f degrees_fahrenheit, ¢ cent cents,"
    "kg kilogram kilograms kilos, g gram grams, mg, lb lbs, oz ounces, l liter liters litre litres, ml,"
    "km kilometers kilometres, m meter meters metre metres, mm millimeters millimetres, cm centimeters centimetres,"
    "mi mile miles, ft foot feet, inch inches, m² m^2, cm² cm^2, m³ m^3, cm³ cm^3, mph, km/h kph,"
    "s sec second seconds, ms, min minute minutes, h hr hrs hour hours, day days, week weeks, month months, year years,"
    "kb, mb, gb, tb, w watts, kw, kwh, v volts, kcal calories"
)
_DOTTED_CURRENCIES = ("€", "rp", "kr", "r$", "₫")  # Their "1.250" is 1250.
_GENERIC_UNITS = ("$", "°")  # "$" is compatible with "us$" or "hk$", and "°" with "°c" or "°f".

# A *scale* is a word that multiplies the number before it. These are their powers of ten.
_SCALES = SCALE_WORDS | {"k": 3, "mn": 6, "bn": 9, "lakh": 5, "lakhs": 5, "crore": 7, "crores": 7}
_SCALES |= {"千": 3, "천": 3, "万": 4, "萬": 4, "만": 4, "百万": 6, "千万": 7, "亿": 8, "億": 8, "억": 8}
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
       (?:(?P<whole_before_fraction>\d+)\ )?(?P<fraction>\d+/[1-9]\d*)
       # "¾" or "2¾"
      |(?P<whole_before_glyph>\d+)?\ ?(?P<fraction_glyph>[¼-¾⅐-⅞])
       # Thousands with no decimal point: "1.234,50", "1 234,5" or "1.234.567"
      |(?P<european_thousands>[1-9]\d{{0,2}}(?:(?:[.\ ']\d{{3}})+,\d+|(?:\.\d{{3}}){{2,}}))
       # Other signs between thousands: "1,234.50", "1,23,456", "1 234", "1'234"
      |(?P<grouped_thousands>[1-9]\d{{0,2}}(?:(?:,\d\d)*(?:,\d{{3}})+|(?:[\ ']\d{{3}})+)(?:\.\d+)?)
       # "12,5"
      |(?P<decimal_comma>\d+,\d+)
       # "12", "12.5" or ".5". A whole number with a leading zero, such as "007", is a code and no amount.
      |(?P<plain>(?:[1-9]\d*|0)(?:\.\d+)?|(?<!\.)\.\d+|0\d+\.\d+)
    )
    # A power: "5e3" or "5 × 10^3", "5^2", "5²".
    (?:(?:e|\ ?[×x*]\ ?10\^)(?P<power_of_ten>[-+]?\d\d?)|(?P<exponent>\^\d\d?|[²³⁴-⁹]))?
    # It is not the head of a time, a date, a formula or an ordinal: "12:30", "2^x", "2π", "3rd".
    (?![.,:/]?\d|[\^²³¹⁰⁴-⁹⁻]|\ ?(?:\\sqrt|\\pi|[√π])|(?:st|nd|rd|th)\b)
    # The scale: "5 million", or "$5m". Without a currency, the money scales give way to `(?!)`, which never matches.
    (?:\ ?(?P<scale>{_build_alternation(_SCALES)}|(?(currency)(?:{_build_alternation(_MONEY_SCALES)})|(?!)))(?![a-z]))?
    # The unit: "5kg", "5 percent", "5-year".
    (?:[\ -]?(?P<unit>{_build_alternation(_UNITS)})(?![a-z\d]))?
    (?P<below_zero>\ below\ (?:zero|0)(?![.,]?\w))?
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_INLINE_FORMULA = re.compile(r"^\$(.+)\$$")  # A whole text between LaTeX's dollar signs: "$5$"
_POINT_OR_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")
# A negative amount as accounts print it, with groups for each form: "$(318.20)", "14.00- EUR" or "- 14.00".
_ACCOUNTING_MINUS = re.compile(r"([$€£¥₹]?|[A-Z]{3}) ?\(([^()]+)\)|(.+\d) ?-( \D{1,3})?|- (.+)")
_NO_CENTS = re.compile(r"[,./]-$")  # The end of a price such as "45,-" or "500/-".


class Amount(NamedTuple):
    value: Fraction
    scale: int  # The power of ten of a word such as "million", or 0. The value includes it.
    unit: str  # The standard spelling of its currency or unit, or "".
    start: int  # Where it stands in its text.
    end: int
    other_value: Fraction | None = None  # What it may also mean: "1.250" may be 1250, and "(5)" may be -5.


def find_amounts(text: str) -> tuple[Amount, ...]:
    """Return the amounts that are written in digits and stand by themselves. An ordinal such as "3rd" is none."""
    matches = [match for match in _AMOUNT.finditer(text) if len(match[0]) <= _MAX_AMOUNT_LENGTH]
    return tuple(_read_sign_around(_read_amount(match), text) for match in matches)


def parse_amount(text: str) -> Amount | None:
    """Return the amount if the text is one amount, in words or digits, and nothing else."""
    text = _INLINE_FORMULA.sub(r"\1", strip_markup(text))
    text = _NO_CENTS.sub("", spell_in_digits(text).removesuffix(".")).removeprefix("+")
    if negative := _ACCOUNTING_MINUS.fullmatch(text):
        text = "-" + "".join(negative.groups(""))
    return next((amount for amount in find_amounts(text) if amount.end - amount.start == len(text)), None)


def compare_amounts(given: Amount, expected: Amount, question: str = "") -> Check:
    """Tell whether two amounts are equal. That is unsure if it depends on a conversion, or on how one of them is read.

    Either may leave out its unit. Either may leave out a scale that the question names: if it asks how many million,
    5 equals 5 million.
    """
    if not _are_units_compatible(given.unit, expected.unit):
        return Check(is_right=False, is_sure=given.value == expected.value)
    implied_scales = {power for word, power in SCALE_WORDS.items() if word in question.lower()}
    if _list_possible_values(given, expected, implied_scales) & _list_possible_values(expected, given, implied_scales):
        # "12.000" is 12 or 12000, so only the same spelling surely means the same.
        may_be_thousands = any(each.other_value == 1000 * each.value for each in (given, expected))
        may_be_negative = given.unit in _CURRENCIES and given.other_value == -given.value
        is_ambiguous = may_be_thousands or may_be_negative
        return Check(is_right=True, is_sure=not is_ambiguous or given.other_value == expected.other_value)
    for first, second in ((given, expected), (expected, given)):
        if first.other_value == second.value:
            return Check(is_right=not first.unit and first.value * second.value > 0, is_sure=False)
        if first.scale and not second.scale and first.value == second.value * 10**first.scale:
            return Check(is_right=False, is_sure=False)  # A chart's axis may name the scale.
    return Check(is_right=False, is_sure=True)


def is_rounded(first: Amount, second: Amount) -> bool:
    """Tell whether either amount is the other with fewer decimals."""
    return any(round(first.value, n) == second.value or round(second.value, n) == first.value for n in range(5))


def _read_sign_around(amount: Amount, text: str) -> Amount:
    """Return the amount with what brackets or a minus after it may mean. In a column of money, they are a sign."""
    is_bracketed = text.endswith("(", 0, amount.start) and text.startswith(")", amount.end)
    has_minus_after = text[amount.end : amount.end + 2] in ("-", "-.", "- ")
    if not is_bracketed and not has_minus_after:
        return amount
    if not text[amount.start : amount.end].isdecimal() and not amount.unit and amount.value >= 1:
        return amount._replace(value=-amount.value, other_value=amount.value)
    return amount._replace(other_value=-amount.value)


def _are_units_compatible(first: str, second: str) -> bool:
    shorter, longer = sorted((first, second), key=len)
    return shorter in ("", longer) or (shorter in _GENERIC_UNITS and shorter in longer)


def _list_possible_values(amount: Amount, other: Amount, implied_scales: set[int]) -> set[Fraction]:
    """Return the values that an amount may stand for, when it is compared with the other."""
    percent = 100 if amount.unit == "%" and not other.unit else 1
    scale = amount.scale if amount.scale in implied_scales and not other.scale else 0
    return {amount.value, amount.value / percent, amount.value / 10**scale}


def _read_amount(match: re.Match[str]) -> Amount:
    """Return the amount for a match of `_AMOUNT`."""
    value = _read_number(match)
    if match["exponent"]:
        value **= int(unicodedata.normalize("NFKC", match["exponent"]).removeprefix("^"))
    scale_word = (match["scale"] or "").lower()
    scale = _SCALES.get(scale_word) or _MONEY_SCALES.get(scale_word, 0)
    value *= Fraction(10) ** (scale + int(match["power_of_ten"] or 0))
    if match["minus"] or match["minus_after_currency"]:
        value = -value
    unit = _UNITS.get((match["currency"] or match["unit"] or "").lower(), "")
    if match["below_zero"]:  # The question may have asked how far below.
        return Amount(-abs(value), scale, unit, match.start(), match.end(), abs(value))
    other_value = value * 1000 if _POINT_OR_THOUSANDS.fullmatch(match["plain"] or "") else None
    if other_value and unit in _DOTTED_CURRENCIES and not scale:
        value, other_value = other_value, None if unit in ("rp", "₫") else value  # These two have no decimals.
    return Amount(value, scale, unit, match.start(), match.end(), other_value)


def _read_number(match: re.Match[str]) -> Fraction:
    """Return the value of the digits in a match of `_AMOUNT`, without any sign, power or scale."""
    if match["fraction"]:
        return int(match["whole_before_fraction"] or 0) + Fraction(match["fraction"])
    if match["fraction_glyph"]:
        # Unicode gives the value as a float, and no such glyph has a denominator above 10.
        fraction = Fraction(unicodedata.numeric(match["fraction_glyph"])).limit_denominator(10)
        return int(match["whole_before_glyph"] or 0) + fraction
    if with_decimal_comma := match["european_thousands"] or match["decimal_comma"]:
        return Fraction(re.sub(r"[. ']", "", with_decimal_comma).replace(",", "."))
    return Fraction(re.sub(r"[, ']", "", match["grouped_thousands"] or match["plain"]))
