"""Reads what a table's right answers mean where that is not what they say: rounded numbers, dates, and 1 for yes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import date, timedelta
from typing import Any

from vlmdemo.evals.batches.questions import BatchSpec, DateOrder, Question
from vlmdemo.evals.batches.reading.cell_values import parse_container
from vlmdemo.evals.batches.reading.headings import FIELD_ROLE_PREFIX
from vlmdemo.evals.batches.reading.role_cells import RoleCells
from vlmdemo.evals.batches.reading.xlsx import DateCell, RoundedNumber

_EXCEL_EPOCH = date(1899, 12, 30)
_MONTH_COUNT = 12
_MAX_DAY = 31

# The number by which a spreadsheet stores a day, from 1954 to 2064.
_DATE_SERIAL = re.compile(r"([2-5]\d{4})(?:\.0)?")
_ASKS_FOR_DATE = re.compile(r"(?<![a-zA-Z])(?i:date|datum|fecha|when)(?![a-z])|[a-z]Date")
# A date whose first two numbers are a day and a month, in either order: 09/01/2019
_NUMERIC_DATE = re.compile(r"(?<![\d./-])(\d\d?)([./-])(\d\d?)\2(?:\d{4}|\d\d)(?![\d/-])")
# A date that a reply may write with two numbers that could change places: 2019-01-09
_EARLY_ISO_DATE = re.compile(r"\d{4}-\d\d-(?:0\d|1[0-2])")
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
    questions: Sequence[Question], cells: RoleCells, spec: BatchSpec
) -> tuple[list[Question], list[str]]:
    """Return the questions with the order of day and month that the user chose or their columns show, and notes.

    A question whose columns leave the order open, or disagree, gets none. A score that depends on it is then unsure.
    """
    if spec.date_order:
        return [replace(question, date_order=spec.date_order) for question in questions], []
    texts_of_questions = [_split_by_column(question.expected) for question in questions]
    orders_by_column = _collect_date_orders(texts_of_questions, cells)

    settled = []
    notes: dict[DateOrder | None, str] = {}
    for question, texts in zip(questions, texts_of_questions, strict=True):
        open_columns = [
            column for column, text in texts.items() if _find_open_date(text) or _EARLY_ISO_DATE.search(text)
        ]
        shown = [orders_by_column[column] for column in open_columns] or list(orders_by_column.values())
        orders = set().union(*shown)
        order = orders.pop() if len(orders) == 1 and (all(shown) or not open_columns) else None
        settled.append(replace(question, date_order=order))
        if open_date := _find_open_date("\n".join(texts.values())):
            notes.setdefault(order, _explain_date_order(open_date, order, spec))
    return settled, list(notes.values())


def _split_by_column(answers: Sequence[str]) -> dict[str, str]:
    """Return the text of a question's right answers by field. Answers that are no objects are under ""."""
    texts: defaultdict[str, str] = defaultdict(str)
    for answer in answers:
        fields = parse_container(answer)
        for name, value in (fields if isinstance(fields, dict) else {"": answer}).items():
            texts[name] += f"{value}\n"
    return texts


def _collect_date_orders(
    texts_of_questions: Iterable[dict[str, str]], cells: RoleCells
) -> defaultdict[str, set[DateOrder]]:
    """Return the orders that each column shows, by dates such as 25/12/2018 and by the formats of its cells."""
    orders: defaultdict[str, set[DateOrder]] = defaultdict(set)
    for role in cells.roles:
        if role == "expected" or role.startswith(FIELD_ROLE_PREFIX):
            column = "" if role == "expected" else role.removeprefix(FIELD_ROLE_PREFIX)
            column_cells = (cells.get(row, role) for row in cells.sheet.rows)
            orders[column].update(cell.order for cell in column_cells if isinstance(cell, DateCell) and cell.order)
    for texts in texts_of_questions:
        for column, text in texts.items():
            for match in _NUMERIC_DATE.finditer(text):
                first, second = int(match[1]), int(match[3])
                if 0 < second <= _MONTH_COUNT < first <= _MAX_DAY:
                    orders[column].add("dmy")
                elif 0 < first <= _MONTH_COUNT < second <= _MAX_DAY:
                    orders[column].add("mdy")
    return orders


def _find_open_date(text: str) -> str | None:
    """Return the first date in a text that is another day if its day and month change places."""
    for match in _NUMERIC_DATE.finditer(text):
        first, second = int(match[1]), int(match[3])
        if first != second and min(first, second) > 0 and max(first, second) <= _MONTH_COUNT:
            return match[0]
    return None


def _explain_date_order(open_date: str, order: DateOrder | None, spec: BatchSpec) -> str:
    if order:
        first_part = "day" if order == "dmy" else "month"
        return f"Its other dates have the {first_part} first, so {open_date} is read that way too."
    return (
        f"The table does not show one order of day and month for the row with {open_date}, "
        f"so a score that depends on it is marked as unsure. Say which with {spec.controls.date_order}."
    )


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
