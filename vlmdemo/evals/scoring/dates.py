"""Finds and compares dates, however they are written."""

import re
from contextlib import suppress
from datetime import date
from functools import cache
from typing import Literal, NamedTuple

from vlmdemo.evals.scoring.final_answer import strip_markup
from vlmdemo.evals.scoring.judging import Check, Mention, judge
from vlmdemo.evals.scoring.number_words import spell_in_digits

DateOrder = Literal["dmy", "mdy"]

# Where a word names different months in two languages, the earlier language decides.
_LANGUAGES = "en de fr es it pt nl pl sv da nb fi cs sk hu ro tr el ru uk bg id ms ar"
_MONTHS = "january february march april may june july august september october november december"
_FIRST_YEAR_OF_LAST_CENTURY = 69  # As in POSIX, the year "69" is 1969 and "68" is 2068.

_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|er|°|o)?"
_MONTH = r"(?P<month>[^\W\d_]{3,12})\.?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_FORMS = [
    re.compile(rf"(?<![\d/.-]){form}(?![-/.:]?\d)", re.IGNORECASE)
    for form in (
        r"(?P<year>\d{4}) ?[-/.年년] ?(?P<month>\d\d?) ?[-/.月월] ?(?P<day>\d\d?)(?: ?[日일])?",  # 2018-03-12
        rf"(?P<day>\d\d?)(?P<separator>[-/]|\. ?)(?P<month>\d\d?)(?P=separator){_YEAR}",  # 12/03/2018 or 3. 12. 18
        rf"{_DAY}[-/. ]{{0,3}}(?:of |de )?{_MONTH}[-/, ]{{0,3}}(?:del? )?{_YEAR}",  # 12th of March, 2018
        rf"(?P<year>\d{{4}})[-/. ]{{1,2}}{_MONTH}[-/ ]{_DAY}",  # 2018. március 12
        rf"\b{_MONTH}[-/ ]{{0,3}}{_DAY}[-/, ]{{1,3}}{_YEAR}",  # March 12, 2018
    )
]
_ORDINAL_DOT = re.compile(r"(?<=\d)\.(?= \w{3,12}\.? \d{4})")  # In "5. März 2024" it ends no sentence.
_MIDNIGHT = re.compile(r"[T ]00:00(?::00(?:\.0+)?)?(?:Z|[-+]\d\d:?\d\d)?$")
_ERAS = {"令和": 2018, "平成": 1988, "昭和": 1925, "民國": 1911, "民国": 1911}  # With the year before their first.
_ERA_YEAR = re.compile(rf"({'|'.join(_ERAS)}) ?(?:(\d{{1,3}})|元)(?= ?年)")


class WrittenDate(NamedTuple):
    start: int
    end: int
    readings: tuple[date, ...]  # There are two where the day and the month could change places, as in 3/12/2018.
    written_order: tuple[int, int] | None  # The day's and the month's numbers as written, unless the year comes first.


def find_dates(text: str, order: DateOrder | None = None) -> list[WrittenDate]:
    """Return the valid dates in a text. The order settles those that could be read in two ways."""
    dates = [_read_date(match, order) for form in _FORMS for match in form.finditer(text)]
    return sorted(written for written in dates if written)


def parse_date(text: str, order: DateOrder | None = None) -> WrittenDate | None:
    """Return the date if the text is one date and nothing else, apart from a time of midnight."""
    text = _MIDNIGHT.sub("", _spell_plainly(strip_markup(text)).removesuffix("."))
    return next((written for written in find_dates(text, order) if written.end - written.start == len(text)), None)


def remove_dates(text: str) -> str:
    """Return the text with spaces in place of its dates."""
    characters = list(text)
    for written in find_dates(text):
        characters[written.start : written.end] = " " * (written.end - written.start)
    return "".join(characters)


def compare_dates(given: WrittenDate, expected: WrittenDate) -> Check:
    """Tell whether two dates are the same day. That is unsure if it depends on the order of the day and the month."""
    if not set(given.readings) & set(expected.readings):
        one, other = given.readings[0], expected.readings[0]
        may_begin_with_year = (one.day, one.month, one.year % 100) == (other.year % 100, other.month, other.day)
        may_be_thai_year = abs(one.year - other.year) == 543  # Thailand counts from 543 BC.
        return Check(is_right=False, is_sure=not may_begin_with_year and not may_be_thai_year)
    if len(given.readings) == len(expected.readings) == 1:
        return Check(is_right=True, is_sure=True)
    is_same_order = given.written_order == expected.written_order
    has_year_first = None in (given.written_order, expected.written_order)
    return Check(is_same_order or has_year_first, is_same_order and len(given.readings) == len(expected.readings))


def check_date(reply: str, expected: WrittenDate, question: str, order: DateOrder | None) -> Check:
    """Return the verdict on the date that a reply gives as its answer."""

    def find(sentence: str) -> list[Mention]:
        found = [(each.start, each.end, compare_dates(each, expected)) for each in find_dates(sentence, order)]
        return [Mention(start, end, check._replace(given=sentence[start:end])) for start, end, check in found]

    return judge(_ORDINAL_DOT.sub("", _spell_plainly(reply)), find, question)


def _spell_plainly(text: str) -> str:
    """Return the text with its numbers in digits, and with the common year in place of an era's."""
    return _ERA_YEAR.sub(lambda year: str(_ERAS[year[1]] + int(year[2] or 1)), spell_in_digits(text))


@cache
def _load_month_numbers() -> dict[str, int]:
    """Return the number of each month's name. Only the names are dateparser's, as its parser takes milliseconds."""
    from dateparser.languages.loader import default_loader

    numbers: dict[str, int] = {}
    for language in _LANGUAGES.split():
        names = default_loader.get_locale(language).info
        for number, month in enumerate(_MONTHS.split(), start=1):
            for name in names[month]:
                numbers.setdefault(name.lower(), number)
    return numbers


def _read_date(match: re.Match[str], order: DateOrder | None) -> WrittenDate | None:
    day = int(match["day"])
    month = int(match["month"]) if match["month"].isdecimal() else _load_month_numbers().get(match["month"].lower(), 0)
    year = int(match["year"])
    if len(match["year"]) == 2:
        year += 1900 if year >= _FIRST_YEAR_OF_LAST_CENTURY else 2000

    separator = match.groupdict().get("separator")
    readings = []
    for possible_month, possible_day in [(month, day), (day, month)] if separator and day != month else [(month, day)]:
        with suppress(ValueError):  # There is no such day.
            readings.append(date(year, possible_month, possible_day))
    if not readings:
        return None
    if order:
        readings = [readings[0] if order == "dmy" else readings[-1]]
    written_order = (day, month) if match.start("day") < match.start("month") else (month, day)
    is_year_first = match.start("year") == match.start()
    return WrittenDate(match.start(), match.end(), tuple(readings), None if is_year_first else written_order)
