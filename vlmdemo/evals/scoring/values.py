"""Checks a reply, or one field of it, against one expected value, by the rule for that value's kind."""

import re
from collections.abc import Hashable, Sequence

from vlmdemo.evals.scoring.amounts import compare_amounts, parse_amount
from vlmdemo.evals.scoring.choices import check_choice, check_yes_no, parse_letters, parse_yes_no
from vlmdemo.evals.scoring.dates import DateOrder, check_date, compare_dates, find_dates, parse_date
from vlmdemo.evals.scoring.final_answer import LEAD, find_final_passage
from vlmdemo.evals.scoring.judging import Check
from vlmdemo.evals.scoring.numbers import check_number
from vlmdemo.evals.scoring.phrases import check_text
from vlmdemo.evals.scoring.text import find_phrase, fold, normalize, remove_accents

# An answer of several parts: "[red, 4]" as ChartQA writes it, or numbers such as "1, 2, 3".
_LIST_OF_PARTS = re.compile(r"\[.[^,\n]*+,.+\]|-?[\d.]++(?:, -?[\d.]++)+")
_PART_BREAK = re.compile(r",? and |[,;]")
_PART_GAP = re.compile(r"\W|\band\b")
_ASKS_FOR_ORDER = re.compile(
    r"\bin (?!the order\?)(?:\w+ ){0,2}order\b|\b(?:order the|sort(?! of)|rank|sequence|arrange|code\b|pin\b)"
    r"|coordinates|(?:est|most|least|\bleft|\bright|\btop|\bbottom|\bfirst) to\b",
    re.IGNORECASE,
)
_DIGITS = re.compile(r"\d+")
_NO_ANSWER = re.compile(r"\b(?:unanswerable|unknown|none|cannot|can't|not|n/a)\b", re.IGNORECASE)
# What may stand beside the date in a field: a weekday, a time, or the Russian or Polish for "year".
_BESIDE_DATE = re.compile(r"(?i)^\w{3,6}day,? |(?:T|,? |,? at )\d\d?:\d\d(?::\d\d)?(?: ?[ap]m|Z)?$| [\u0433r]\.$")


def check_value(
    reply: str, expected: str, question: str = "", options: Sequence[str] = (), date_order: DateOrder | None = None
) -> tuple[Check, str]:
    """Return the verdict on a reply's final answer, and the name of the rule that gave it."""
    if letters := parse_letters(expected):
        check, rule = check_choice(reply, letters, question, options), "choice"
        expected = " ".join(option for index, option in enumerate(options) if chr(ord("A") + index) in letters)
    elif word := parse_yes_no(expected):
        check, rule = check_yes_no(reply, word, question), "yes or no"
    elif date := parse_date(expected, date_order):
        check, rule = check_date(reply, date, question, date_order), "date"
    elif amount := parse_amount(expected):
        check, rule = check_number(reply, amount, question), "number"
    elif _LIST_OF_PARTS.fullmatch(expected):
        check, rule = _check_list(LEAD.sub("", find_final_passage(reply)), expected, question), "text"
    else:
        check, rule = check_text(reply, expected, question), "text"
    if reply and not check.given and _NO_ANSWER.search(expected):  # A refusal may be just what is expected.
        check = check._replace(is_sure=False)
    return check, rule


def _check_list(passage: str, expected: str, question: str) -> Check:
    """Compare two lists. Parts in a sentence are unsure, and so is another order unless one was asked for."""
    given_parts, parts = (_PART_BREAK.split(text.strip("[](). ")) for text in (passage, expected))
    given_keys, keys = ([make_value_key(part.strip(" \"'")) for part in each] for each in (given_parts, parts))
    if given_keys == keys:
        return Check(is_right=True, is_sure=True, given=passage)
    if len(given_keys) == len(keys) and set(given_keys) == set(keys):
        needs_order = bool(_ASKS_FOR_ORDER.search(question))
        return Check(is_right=not needs_order, is_sure=needs_order, given=passage)
    if len(given_keys) != len(keys) and _PART_GAP.sub("", passage) == _PART_GAP.sub("", expected):  # As "123" does.
        return Check(is_right=True, is_sure=False, given=passage)
    has_other_length = passage.startswith("[") and passage.endswith("]") and len(given_keys) != len(keys)
    if not passage or has_other_length or all(parse_amount(part) for part in given_parts):
        return Check(is_right=False, is_sure=True, given=passage)
    text = normalize(passage)
    has_all = all(find_phrase(text, normalize(part.strip())) for part in set(parts))
    return Check(has_all, is_sure=False, given=passage)


def check_field(given: str, expected: str, date_order: DateOrder | None) -> Check:
    """Tell whether a field equals its value. A field is no sentence, so containing the value is not enough."""
    has_numeral = any(character.isnumeric() for character in given)
    if expected_date := parse_date(expected, date_order):
        if given_date := parse_date(_BESIDE_DATE.sub("", given), date_order):
            return compare_dates(given_date, expected_date)
        if [given] == [f"{day:%Y%m%d}" for day in expected_date.readings]:
            return Check(is_right=True, is_sure=True)
        verdicts = [compare_dates(date, expected_date).is_right for date in find_dates(given, date_order)]
        return Check(is_right=verdicts == [True], is_sure=not has_numeral)
    if expected_amount := parse_amount(expected):
        if given_amount := parse_amount(given):
            check = compare_amounts(given_amount, expected_amount)
            adds_percent = given_amount.unit == "%" != expected_amount.unit  # That suits a rate, but not a quantity.
            return check._replace(is_sure=False) if check.is_right and adds_percent else check
        may_have_unknown_unit = has_numeral and not re.search(r"\w-\w|^[<>≤≥] ?\d+$", given)  # "12 pcs", not "12-B"
        return Check(is_right=False, is_sure=not may_have_unknown_unit)
    if "@" in expected:  # In an address, every sign counts.
        return Check(is_right=normalize(given) == normalize(expected), is_sure=True)
    if make_value_key(given) == make_value_key(expected):  # "12-34" may or may not be "1-234".
        groups, expected_groups = _DIGITS.findall(normalize(given)), _DIGITS.findall(normalize(expected))
        return Check(groups == expected_groups or len(groups) != len(expected_groups), groups == expected_groups)
    days, expected_days = ({day for date in find_dates(text) for day in date.readings} for text in (given, expected))
    may_be_same_day = bool(days & expected_days if expected_days else days and _DIGITS.search(expected))
    is_close = remove_accents(fold(given)) == remove_accents(fold(expected)) or may_be_same_day
    return Check(is_right=False, is_sure=not is_close)


def make_value_key(text: str) -> Hashable:
    """Return a key that the usual spellings of one value share."""
    if amount := parse_amount(text):
        return amount.value
    if date := parse_date(text):
        return date.readings[0]
    return parse_yes_no(text) or fold(text)
