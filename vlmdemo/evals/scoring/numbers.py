"""Checks a reply against an expected number."""

import re

from vlmdemo.evals.scoring.amounts import Amount, compare_amounts, find_amounts, is_rounded
from vlmdemo.evals.scoring.dates import remove_dates
from vlmdemo.evals.scoring.final_answer import strip_markup
from vlmdemo.evals.scoring.judging import INCIDENTAL, ORDINARY, Check, Mention, judge
from vlmdemo.evals.scoring.number_words import spell_in_digits
from vlmdemo.evals.scoring.text import extract_keywords

_CONTEXT_LENGTH = 40
_MAX_TALLY_LENGTH = 200  # A reply up to this long may give a count in parts.
_OPERAND_AFTER = re.compile(r"[^a-zA-Z,;:=≈]*[=≈]")  # The rest of a sum up to its result: " + 4 ="
# Signs that a number is only a part of the value: "x + 2", "\frac{a}{2}", "2x", "2 dozen" or "2 dogs and some".
_PART_BEFORE = re.compile(r"(?:[+*/×÷^{√万亿]|\w -|\w\() ?$")
_PART_AFTER = re.compile(
    r" ?[+*/×÷^}]| - |[a-z\d]|-[A-Z]| (?:dozen|hundred|[Mm]il|and a |point |\w+(?:ths|rds)\b|quarter|below)"
    r"|(?: \w+){1,2},? (?:and|plus) (?:a couple|a few|a pair|some|several|another)\b"
)
_WORD_AFTER = re.compile(r" ?[^\W\d]")
_SCALE_FACTORS = {10**power for power in range(3, 13)}
_YEAR = re.compile(r"\b(?:in|for|since) (?:19|20)\d\d$", re.IGNORECASE)
_ZERO = re.compile(r"\bnone\b(?! of)|\b(?:there (?:are|is|were|was)(?: no|n't any| not any)|no) (\w+)", re.IGNORECASE)


def check_number(reply: str, expected: Amount, question: str) -> Check:
    """Return the verdict on the number that a reply gives as its answer."""
    question_values = {amount.value for amount in find_amounts(spell_in_digits(strip_markup(question)))}
    keywords = extract_keywords(question)
    has_dash = reply.startswith("- ")  # It may be a bullet or a sign.
    asks_for_year = "year" in keywords

    def read_mention(sentence: str, amount: Amount) -> Mention:
        before = sentence[max(amount.start - _CONTEXT_LENGTH, 0) : amount.start]
        text = sentence[amount.start : amount.end]
        is_right, is_sure, _ = compare_amounts(amount, expected, question)
        is_part = _PART_BEFORE.search(before) or _PART_AFTER.match(sentence, amount.end)
        has_word_after = _WORD_AFTER.match(sentence, amount.end)
        may_be_sign_in_words = amount.value == -expected.value > 0 and (before or has_dash or has_word_after)
        ratio = expected.value / amount.value if amount.value else 0
        may_have_unknown_scale = ratio in _SCALE_FACTORS and has_word_after  # "2 Mio."
        if is_part or may_have_unknown_scale or may_be_sign_in_words or (not is_right and is_rounded(amount, expected)):
            is_sure = False
        is_background = amount.value in question_values or (bool(_YEAR.search(before + text)) and not asks_for_year)
        weight = INCIDENTAL if is_background else ORDINARY
        return Mention(amount.start, amount.end, Check(is_right, is_sure, text.strip()), weight)

    def find(sentence: str) -> list[Mention]:
        mentions = [
            read_mention(sentence, amount)
            for amount in find_amounts(sentence if asks_for_year else remove_dates(sentence))
            if not _OPERAND_AFTER.match(sentence, amount.end, amount.end + _CONTEXT_LENGTH)
        ]
        for zero in _ZERO.finditer(sentence):
            is_about_question = zero[1] is None or bool(extract_keywords(zero[1]) & keywords)
            if is_about_question or not mentions:
                check = Check(expected.value == 0, is_about_question, zero[0])
                mentions.append(Mention(zero.start(), zero.end(), check, ORDINARY if is_about_question else INCIDENTAL))
        return mentions

    in_digits = spell_in_digits(reply)
    check = judge(in_digits, find, question)
    parts = find_amounts(in_digits) if len(in_digits) <= _MAX_TALLY_LENGTH else ()
    if not check.is_right and len(parts) > 1 and sum(part.value for part in parts) == expected.value:
        return Check(parts[0].scale > 0, False, check.given)  # As in "2 lakh 50 thousand" or "2 adults and 1 puppy".
    return check
