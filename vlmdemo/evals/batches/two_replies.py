"""Tells whether two replies give the same short answer. Either may be a sentence.

The rules in `values` hold a reply against a bare value. So the value is first taken from one of the two replies.
"""

import re
from collections.abc import Iterator
from string import ascii_uppercase
from typing import NamedTuple

from vlmdemo.evals.scoring.amounts import find_amounts, parse_amount
from vlmdemo.evals.scoring.choices import parse_letters, parse_yes_no
from vlmdemo.evals.scoring.dates import find_dates, parse_date
from vlmdemo.evals.scoring.final_answer import find_final_passage, split_sentences
from vlmdemo.evals.scoring.judging import Check
from vlmdemo.evals.scoring.number_words import spell_in_digits
from vlmdemo.evals.scoring.scorer import ScoringContext
from vlmdemo.evals.scoring.text import extract_keywords, fold
from vlmdemo.evals.scoring.values import check_value

_MAX_PHRASE_WORDS = 4
_MAX_PHRASE_LENGTH = 40
_MAX_HAN_PHRASE_LENGTH = 8  # Chinese and Japanese have no spaces to count words by.
_MAX_SENTENCE_LENGTH = 150
_MAX_TRIED_VALUES = 12  # The last ones in a reply, since its answer comes after its steps.

_HAN = re.compile(r"[\u2e80-\u9fff]")
_ASKS_FOR_NUMBER = re.compile(r"\b(?:how (?:many|much)|count|number of)\b|多少", re.IGNORECASE)
# Such as "The car is red."
_STATEMENT = re.compile(r"(.+?)(?: (?:is|are|was|were|says|reads|shows|see):?|'s|:) (.+)", re.DOTALL)
_FRAMING_WORDS = extract_keywords("I see photo")  # These may stand around an answer, and add nothing to it.
_DIGITS = re.compile(r"\d+")


class _Value(NamedTuple):
    """The answer that a reply gives, without the words around it."""

    text: str
    is_sure: bool = True
    is_phrase: bool = False  # Whether it is words, and not an option, a yes or no, a date or a number.


def asks_for_number(context: ScoringContext) -> bool:
    return context.task == "count" or bool(_ASKS_FOR_NUMBER.search(context.question))


def compare_replies(first: str, second: str, context: ScoringContext) -> Check | None:
    """Return a check that `is_right` if the replies agree, or None if they are free text, which no rule can compare."""
    if _make_wording_key(first) == _make_wording_key(second):
        return Check(is_right=True, is_sure=True)
    if not first.strip() or not second.strip():
        return Check(is_right=False, is_sure=True)
    checks = []
    for one, other in ((first, second), (second, first)):
        value = _read_value(one, context)
        if value is None:
            continue
        check = _check(other, value.text, context)
        # A description may hold a phrase by chance, or say the same without it.
        if not value.is_phrase or check.is_sure or _is_one_sentence(find_final_passage(other)):
            checks.append(check._replace(is_sure=check.is_sure and value.is_sure))
    if not checks:
        return None
    best = max(checks, key=lambda check: (check.is_sure, check.is_right))
    is_contradicted = any(check.is_sure and check.is_right != best.is_right for check in checks)
    return Check(is_right=False, is_sure=False) if is_contradicted else best


def _make_wording_key(reply: str) -> tuple[str, list[str]]:
    """Return what two replies share if they differ only in case, punctuation or the spelling of numbers."""
    in_digits = spell_in_digits(reply)
    return fold(in_digits), _DIGITS.findall(in_digits)  # Without its punctuation, "3-4" would be "34".


def _read_value(reply: str, context: ScoringContext) -> _Value | None:
    """Return the value that a reply gives as its answer, if it has one."""
    passage = find_final_passage(reply)
    if parse_letters(passage) or parse_yes_no(passage) or parse_date(passage) or parse_amount(passage):
        return _Value(passage)
    for text, accepts_guess in _list_possible_values(passage, context):
        check = _check(reply, text, context)
        if check.is_right and (check.is_sure or accepts_guess):
            return _Value(text, check.is_sure)
    phrase = _remove_restated_question(passage, context.question)
    max_length = _MAX_HAN_PHRASE_LENGTH if _HAN.search(phrase) else _MAX_PHRASE_LENGTH
    is_short = len(phrase.split()) <= _MAX_PHRASE_WORDS and 0 < len(phrase) <= max_length
    return _Value(phrase, is_phrase=True) if is_short else None


def _list_possible_values(passage: str, context: ScoringContext) -> Iterator[tuple[str, bool]]:
    """Yield each value that may be a passage's answer, and whether the question asks for a value of that kind."""
    for letter in ascii_uppercase[: len(context.options)]:
        yield letter, True
    yield "yes", False
    yield "no", False
    wants_number = asks_for_number(context)
    if not wants_number and not _is_one_sentence(passage):
        return  # A number in a description is only one of the things that it says.
    for date in find_dates(passage, context.date_order)[-_MAX_TRIED_VALUES:]:
        if _adds_nothing(passage[: date.start] + passage[date.end :], context.question):
            yield passage[date.start : date.end], False
    in_digits = spell_in_digits(passage)
    for amount in find_amounts(in_digits)[-_MAX_TRIED_VALUES:]:
        if wants_number or _adds_nothing(in_digits[: amount.start] + " " + in_digits[amount.end :], context.question):
            yield in_digits[amount.start : amount.end].strip(), wants_number
    if wants_number:
        yield "0", True  # "There are no cats."


def _remove_restated_question(passage: str, question: str) -> str:
    """Return "red" for "The car is red", if the question was about the car."""
    statement = _STATEMENT.fullmatch(passage) if _is_one_sentence(passage) else None
    if statement and _adds_nothing(statement[1], question):
        return statement[2].rstrip(".")
    return passage.rstrip(".")


def _adds_nothing(words: str, question: str) -> bool:
    return extract_keywords(words) <= extract_keywords(question) | _FRAMING_WORDS


def _is_one_sentence(passage: str) -> bool:
    return len(passage) <= _MAX_SENTENCE_LENGTH and len(split_sentences(passage)) == 1


def _check(reply: str, value: str, context: ScoringContext) -> Check:
    check, _rule = check_value(reply, value, context.question, context.options, context.date_order)
    return check
