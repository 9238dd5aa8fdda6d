"""Finds and compares dates, however they are written."""

import re
from contextlib import suppress
from datetime import date
from typing import NamedTuple

from dateutil import parser

from vlmdemo.evals.scoring.final_answer import (
    find_declared_answers,
    is_conclusion,
    is_negated,
    split_sentences,
    strip_markup,
)
from vlmdemo.evals.scoring.text import count_shared_keywords, extract_keywords

_DAY = r"\d\d?(?:st|nd|rd|th)?"  # "3" or "3rd"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"  # "Mar." or "March"
_YEAR = r"(?:\d{4}|\d\d)"
# A whole date, which is no part of a longer run of numbers.
_DATE = re.compile(
    rf"""(?<![\d/.-])(?:
     (?P<year_first>
       \d{{4}}(?P<year_separator>[-/.])\d\d?(?P=year_separator)\d\d?    # 2018-03-12
      |\d{{4}}年\d\d?月\d\d?日)                                         # 2018年3月12日
    |(?P<numeric>\d\d?(?P<separator>[-/.])\d\d?(?P=separator){_YEAR})   # 12/03/2018 or 3.12.18
    |{_DAY}[-/.\ ]{{0,20}}(?:of\ )?{_MONTH}[-/,\ ]{{0,20}}{_YEAR}       # 12th of March, 2018
    |\b{_MONTH}[-/\ ]{{0,20}}{_DAY}[-/,\ ]{{1,20}}{_YEAR}               # March 12, 2018
    )(?![-/.:]?\d)""",
    re.VERBOSE | re.IGNORECASE,
)
_DIGITS = re.compile(r"\d+")
# What separates two clauses: "; " or ", and ".
_CLAUSE_BREAK = re.compile(r"; |,? (?:and|but|while) ")


class WrittenDate(NamedTuple):
    text: str
    readings: frozenset[date]  # There are two where the day and the month could change places, as in 3/12/2018.
    # The numbers of the day and the month, in the order in which they were written. None if the year comes first.
    written_order: tuple[int, int] | None


def find_dates(text: str) -> list[WrittenDate]:
    """Return the valid dates in a text, without those that it rules out, as in "not 12 March 2018"."""
    dates = []
    for match in _DATE.finditer(text):
        if not is_negated(text, match.start()):
            with suppress(ValueError, OverflowError):  # There is no such day.
                dates.append(_read_date(match))
    return dates


def parse_date(text: str) -> WrittenDate | None:
    """Return the date if the text is one date and nothing else."""
    text = strip_markup(text).removesuffix(".")
    return next((written for written in find_dates(text) if written.text == text), None)


def replace_dates(text: str, word: str) -> str:
    """Return the text with the word in place of each of its dates."""
    date_texts = {written.text for written in find_dates(text)}
    return _DATE.sub(lambda match: word if match[0] in date_texts else match[0], text)


def find_final_date(reply: str, question: str = "") -> WrittenDate | None:
    """Return the date that a reply declares, or else concludes with, or else gives in the most relevant clause."""
    dated_sentences = [sentence for sentence in split_sentences(strip_markup(reply)) if find_dates(sentence)]
    conclusions = [sentence for sentence in reversed(dated_sentences) if is_conclusion(sentence)]
    clauses = [clause for sentence in dated_sentences for clause in _CLAUSE_BREAK.split(sentence)]
    keywords = extract_keywords(question)
    clauses.sort(key=lambda clause: count_shared_keywords(clause, keywords), reverse=True)
    for passage in (*find_declared_answers(reply), *conclusions, *clauses):
        dates = find_dates(passage)
        if dates:
            return dates[0]
    return None


def is_same_date(first: WrittenDate, second: WrittenDate) -> bool:
    """Tell whether two dates are the same day. If either could be two days, both must be written in the same order."""
    if not first.readings & second.readings:
        return False
    if len(first.readings) == 1 and len(second.readings) == 1:
        return True
    if first.written_order is None or second.written_order is None:
        return True  # A date that begins with its year fits either order.
    return first.written_order == second.written_order


def _read_date(match: re.Match[str]) -> WrittenDate:
    text = match[0]
    numbers = [int(digits) for digits in _DIGITS.findall(text)]
    if match["year_first"]:
        year, month, day = numbers
        return WrittenDate(text, frozenset([date(year, month, day)]), written_order=None)
    reading = parser.parse(text, dayfirst=True).date()
    if match["numeric"]:
        month_first_reading = parser.parse(text).date()
        return WrittenDate(text, frozenset([reading, month_first_reading]), written_order=(numbers[0], numbers[1]))
    starts_with_day = text[0].isdigit()
    written_order = (reading.day, reading.month) if starts_with_day else (reading.month, reading.day)
    return WrittenDate(text, frozenset([reading]), written_order)
