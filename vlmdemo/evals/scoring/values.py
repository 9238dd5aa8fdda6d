"""Checks a reply against one expected value, by the rule for that value's kind."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from vlmdemo.evals.scoring.amounts import convert_number_words, find_amounts, is_same_amount, parse_amount
from vlmdemo.evals.scoring.choices import find_final_letter, find_final_yes_no, parse_letter, parse_yes_no
from vlmdemo.evals.scoring.dates import find_final_date, is_same_date, parse_date
from vlmdemo.evals.scoring.final_answer import strip_markup
from vlmdemo.evals.scoring.numbers import find_final_number
from vlmdemo.evals.scoring.text import contains_phrase, normalize

# An answer of several parts, as ChartQA writes it: [red, 4]
# The group is what the brackets hold, which must have a comma with at least one character on each side.
_LIST_OF_PARTS = re.compile(r"\[(.[^,\n]*+,.+)\]")


class ValueCheck(NamedTuple):
    is_right: bool
    given: str  # The answer that was taken from the reply, or "" if none was found.
    rule: str  # "choice", "yes or no", "date", "number" or "text".


def check_value(reply: str, expected: str, question: str = "", options: Sequence[str] = ()) -> ValueCheck:
    """Tell whether the reply's final answer is the expected value, and by which rule."""
    if expected_letter := parse_letter(expected):
        letter = find_final_letter(reply, options)
        return ValueCheck(letter == expected_letter, letter, rule="choice")

    if expected_word := parse_yes_no(expected):
        word = find_final_yes_no(reply, question)
        return ValueCheck(word == expected_word, word, rule="yes or no")

    if expected_date := parse_date(expected):
        date = find_final_date(reply, question)
        if date is None:
            return ValueCheck(is_right=False, given="", rule="date")
        return ValueCheck(is_same_date(date, expected_date), date.text, rule="date")

    if expected_amount := parse_amount(expected):
        number = find_final_number(reply, question)
        is_right = number.amount is not None and is_same_amount(number.amount, expected_amount, question)
        return ValueCheck(is_right, number.text, rule="number")

    if list_of_parts := _LIST_OF_PARTS.fullmatch(expected):
        parts = {part.strip() for part in list_of_parts[1].split(",")}
        is_right = all(is_mentioned(reply, part) for part in parts)
    else:
        is_right = contains_phrase(normalize(reply), normalize(expected))
    return ValueCheck(is_right, expected if is_right else "", rule="text")


def is_mentioned(reply: str, value: str) -> bool:
    """Tell whether the value occurs anywhere in the reply.

    Nearly every sentence has an "a" or a "no", so a letter, a yes or a no must be the reply's final answer.
    """
    if parse_letter(value) or normalize(value) in ("yes", "no"):
        return check_value(reply, value).is_right
    expected_amount = parse_amount(value)
    if expected_amount:
        amounts = find_amounts(convert_number_words(strip_markup(reply)))
        return any(is_same_amount(amount, expected_amount) for amount in amounts)
    return contains_phrase(normalize(reply), normalize(value))
