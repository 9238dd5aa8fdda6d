"""Days, however they are written."""

import re
from contextlib import suppress
from datetime import date
from typing import NamedTuple

from dateutil import parser

from vlmdemo.evals.scoring.final import CONCLUDES, declared, is_negated, plain, sentences
from vlmdemo.evals.scoring.text import topic

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY, _YEAR = r"\d\d?(?:st|nd|rd|th)?", r"(?:\d{4}|\d\d)"
_DATE = re.compile(
    rf"""(?<![\d/.-])(?:
     (?P<iso>\d{{4}}(?P<one>[-/.])\d\d?(?P=one)\d\d?|\d{{4}}年\d\d?月\d\d?日)
    |(?P<numeric>\d\d?(?P<two>[-/.])\d\d?(?P=two){_YEAR})
    |{_DAY}[-/.\ ]{{0,20}}(?:of\ )?{_MONTH}[-/,\ ]{{0,20}}{_YEAR}
    |\b{_MONTH}[-/\ ]{{0,20}}{_DAY}[-/,\ ]{{1,20}}{_YEAR}
    )(?![-/.:]?\d)""",
    re.VERBOSE | re.IGNORECASE,
)


class Day(NamedTuple):
    text: str
    readings: frozenset[date]  # two where day and month could change places
    order: tuple[int, int] | None  # day and month as they were written; None where the year comes first


def days(text: str) -> list[Day]:
    found = []
    for each in _DATE.finditer(text):
        with suppress(ValueError, OverflowError):
            if not is_negated(text, each.start()):
                found.append(_day(each))
    return found


def replace_days(text: str, word: str) -> str:
    """Return the text with the word in place of each of its dates."""
    written = {day.text for day in days(text)}
    return _DATE.sub(lambda found: word if found[0] in written else found[0], text)


def _day(found: re.Match[str]) -> Day:
    if found["iso"]:
        return Day(found[0], frozenset([date(*map(int, re.findall(r"\d+", found[0])))]), None)
    day = parser.parse(found[0], dayfirst=True).date()
    if found["numeric"]:
        first, second, _ = map(int, re.findall(r"\d+", found[0]))
        return Day(found[0], frozenset([day, parser.parse(found[0]).date()]), (first, second))
    return Day(found[0], frozenset([day]), (day.day, day.month) if found[0][0].isdigit() else (day.month, day.day))


def as_day(text: str) -> Day | None:
    """If the text is one date and nothing else."""
    text = plain(text).removesuffix(".")
    return next((each for each in days(text) if each.text == text), None)


def final_day(text: str, question: str = "") -> Day | None:
    said = [each for each in sentences(plain(text)) if days(each)]
    concluding = [each for each in reversed(said) if CONCLUDES.search(each)]
    clauses = [each for sentence in said for each in re.split(r"; |,? (?:and|but|while) ", sentence)]
    about = topic(question)
    by_topic = sorted(clauses, key=lambda each: -len(topic(each) & about))
    return next((day for passage in (*declared(text), *concluding, *by_topic) for day in days(passage)), None)


def same_day(one: Day, other: Day) -> bool:
    """Where either could be two days, day and month must stand in the same order."""
    certain = len(one.readings) == len(other.readings) == 1 or None in (one.order, other.order)
    return bool(one.readings & other.readings) and (certain or one.order == other.order)
