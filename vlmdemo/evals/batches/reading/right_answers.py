"""Reads what a table's right answers mean where that is not what they say: rounded numbers, dates, and 1 for yes."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import date, timedelta
from typing import Any

from vlmdemo.evals.batches.questions import DateOrder, Question
from vlmdemo.evals.batches.reading.xlsx import DateCell, RoundedNumber

_EXCEL_EPOCH = date(1899, 12, 30)
_MONTH_COUNT = 12
_MAX_DAY = 31

# The number by which a spreadsheet stores a day, from 1954 to 2064.
_DATE_SERIAL = re.compile(r"([2-5]\d{4})(?:\.0)?")
_ASKS_FOR_DATE = re.compile(r"(?<![a-zA-Z])(?i:date|datum|fecha|when)(?![a-z])|[a-z]Date")
# A date whose first two numbers are a day and a month, in either order: 09/01/2019
_NUMERIC_DATE = re.compile(r"(?<![\d./-])(\d\d?)([./-])(\d\d?)\2(?:\d{4}|\d\d)(?![\d/-])")
# A question for yes or no has a clause that begins with such a verb, or it says so.
_YES_OR_NO = re.compile(
    r"(?:^|[.,:;?!] |\n)(?:is|are|was|were|do|does|did|can|could|has|have|had|will|would|should)\b|yes or no|yes/no"
)
_ASKS_FOR_NUMBER = re.compile(r"\bhow (?:many|much)\b|\b(?:1 or 0|0 or 1|1 for|1 if)\b")


def list_other_readings(cell: Any, question_or_field: str) -> list[str]:
    """Return what else a cell's right answer is: the number that its format rounds, or the date that it stands for."""
    if isinstance(cell, RoundedNumber):
        return [cell.stored]
    serial = _DATE_SERIAL.fullmatch(cell.strip()) if isinstance(cell, str) else None
    if serial and _ASKS_FOR_DATE.search(question_or_field):
        return [(_EXCEL_EPOCH + timedelta(days=int(serial[1]))).isoformat()]
    return []


def settle_date_order(
    questions: Sequence[Question], answer_cells: Iterable[Any], chosen: DateOrder | None
) -> tuple[list[Question], list[str]]:
    """Return the questions with the order of day and month that the user chose or the answers show, and a note."""
    orders = {cell.order for cell in answer_cells if isinstance(cell, DateCell) and cell.order}
    ambiguous_date = ""
    for question in questions:
        for match in _NUMERIC_DATE.finditer("\n".join(question.expected)):
            first, second = int(match[1]), int(match[3])
            if 0 < second <= _MONTH_COUNT < first <= _MAX_DAY:
                orders.add("dmy")
            elif 0 < first <= _MONTH_COUNT < second <= _MAX_DAY:
                orders.add("mdy")
            elif first != second and min(first, second) > 0 and max(first, second) <= _MONTH_COUNT:
                ambiguous_date = ambiguous_date or match[0]

    order = chosen or (orders.pop() if len(orders) == 1 else None)
    notes = []
    if ambiguous_date and not order:
        notes.append(
            f"The table does not show whether {ambiguous_date} has the day or the month first. "
            "Say which with --date-order dmy or --date-order mdy."
        )
    elif ambiguous_date and not chosen:
        first_part = "day" if order == "dmy" else "month"
        notes.append(f"Its other dates have the {first_part} first, so {ambiguous_date} is read that way too.")
    return [replace(question, date_order=order) for question in questions], notes


def convert_to_yes_and_no(questions: Sequence[Question]) -> tuple[list[Question], list[str]]:
    """Return the questions with "yes" for 1 and "no" for 0, and a note, if that is how the table answers them."""
    words = {"1": "yes", "0": "no"}
    scored = [question for question in questions if question.expected]
    if not scored or any(
        question.options or question.task or set(question.expected) - set(words) for question in scored
    ):
        return list(questions), []
    prompts = [question.prompt.lower() for question in scored]
    yes_or_no_count = sum(bool(_YES_OR_NO.search(text)) and not _ASKS_FOR_NUMBER.search(text) for text in prompts)
    if 2 * yes_or_no_count <= len(scored):
        return list(questions), []
    converted = []
    for question in questions:
        in_words = tuple(words[answer] for answer in question.expected)
        asks_for_number = _ASKS_FOR_NUMBER.search(question.prompt.lower())
        converted.append(question if asks_for_number else replace(question, expected=in_words))
    return converted, ["The questions ask for yes or no, so a right answer of 1 is taken as yes, and 0 as no."]
