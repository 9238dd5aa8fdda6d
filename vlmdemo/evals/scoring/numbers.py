"""Which of a reply's numbers is its answer."""

import re
from bisect import bisect_left, bisect_right
from fractions import Fraction
from functools import cache
from itertools import pairwise

from vlmdemo.evals.scoring.amounts import Amount, amounts, as_amount, in_digits
from vlmdemo.evals.scoring.dates import replace_days
from vlmdemo.evals.scoring.final import CONCLUDES, corrected, declared, ends_at, is_negated, plain, sentences
from vlmdemo.evals.scoring.text import topic

_CLAUSE_END = re.compile(r"[,;] |\(| (?=(?:and|but|while|with|which|because|since|including|out of) )")
_HEDGE = re.compile(r",? (?:or|to)(?: maybe| perhaps| possibly)? | ?[-–] ?")
_STATES = re.compile(r"(?:\b(?:is|are|was|were|be|equals?|to|get|gives?)|:) (?:\w+ly |about |around )?\W?$")
_YEAR = re.compile(r"\b(?:in|for|since) (?:19|20)\d\d$", re.IGNORECASE)
_NONE = re.compile(r"\bnone\b|\bthere (?:are|is|were|was)(?: no\b|n't any| not any)|^no \w+s\b", re.IGNORECASE)
_LONG = 3  # sentences with numbers. A longer reply works its way to the answer, and a shorter one leads with it.

Taken = tuple[str, Amount | None]  # the words, and their value unless they hedge


def final_amount(text: str, question: str = "") -> Taken:
    asked = {each.value for each in amounts(in_digits(plain(question)))}
    about = topic(question)
    if (last := corrected(text)) and (taken := final_amount(last, question))[1]:
        return taken
    for passage in declared(text):
        if re.search(r"\d", passage := in_digits(passage)):
            return _of_sentence(passage, set(), about, leading=True)
    said = sentences(in_digits(plain(text)))
    if said and (denied := re.search(r"\bno (\w+)", said[0], re.IGNORECASE)) and topic(denied[1]) & about:
        return denied[0], as_amount("0")
    numbered = [each for each in said if amounts(each)]
    numbered = [each for each in numbered if {one.value for one in amounts(each)} - asked] or numbered
    if not numbered:
        none = _NONE.search(text.strip())
        return (none[0], as_amount("0")) if none else ("", None)
    bold = {each for each in re.findall(r"\*\*(.+?)\*\*", text) if as_amount(each)}
    if concluding := [each for each in numbered if CONCLUDES.search(each)]:
        sentence = concluding[-1] if not as_amount(said[-1]) else said[-1]
    elif len(bold) == 1:
        sentence = in_digits(plain(bold.pop()))
    elif alone := [each for each in (said[-1], said[0]) if as_amount(each)]:
        sentence = alone[0]
    elif len(numbered) > _LONG or "=" in text:
        sentence = numbered[0] if _leads(said[0], numbered, about) else numbered[-1]
    else:
        sentence = max(numbered, key=lambda each: _relevance(each, about))
    return _of_sentence(sentence, asked, about)


def _leads(first: str, numbered: list[str], about: set[str]) -> bool:
    """Whether the first sentence answers the question, and the rest only lists what it counted."""
    return first == numbered[0] and "=" not in first and _relevance(first, about) > _relevance(numbered[-1], about)


def _relevance(text: str, about: set[str]) -> tuple[int, bool]:
    words = topic(text)
    return len(words & about), "total" in words


def _of_sentence(sentence: str, asked: set[Fraction], about: set[str], leading: bool = False) -> Taken:
    """`leading`: the reply declared these words its answer."""
    sentence = re.split("[=≈]", _CLAUSE_END.split(sentence)[0] if leading and sentence[0].isdigit() else sentence)[-1]
    if "year" not in about:
        sentence = replace_days(sentence, "then")
    found = [each for each in amounts(sentence) if not is_negated(sentence, each.start)]
    found = [each for each in found if each.value not in asked] or found
    if not found:
        return sentence.strip(), None
    taken = found[0] if leading else _likeliest(found, sentence, asked, about)
    at = found.index(taken)
    for first, last in pairwise(found[max(at - 1, 0) : at + 2]):
        if first.value != last.value and _is_hedge(sentence[: first.start], sentence[first.end : last.start]):
            return sentence[first.start : last.end], None
    return sentence[taken.start : taken.end].strip(), taken


def _likeliest(found: list[Amount], sentence: str, asked: set[Fraction], about: set[str]) -> Amount:
    """Return the one of a sentence's amounts that best fits the question."""
    ends = [0, *(each.end() for each in _CLAUSE_END.finditer(sentence)), len(sentence)]
    following = {amount.start: after for amount, after in pairwise(amounts(sentence))}

    @cache
    def relevance(start: int, end: int) -> tuple[int, bool]:
        return _relevance(sentence[start:end], about)

    def rank(amount: Amount) -> tuple[object, ...]:
        is_year = not amount.unit and ends_at(_YEAR, sentence, amount.end)
        # In "45% in 2020", the year that was asked about belongs to this number.
        after = following.get(amount.start)
        dated = bool(after and after.value in asked and sentence.startswith(" in ", amount.end))
        return (
            is_year == ("year" in about),
            dated,
            sentence.endswith("total of ", 0, amount.start),
            relevance(ends[bisect_right(ends, amount.start) - 1], ends[bisect_left(ends, amount.end)]),
            ends_at(_STATES, sentence, amount.start),
        )

    return max(found, key=rank)


def _is_hedge(before: str, between: str) -> bool:
    """Return whether the words before and between two numbers make them a range or a choice, as in "3 or 4"."""
    if between == " and ":
        return not before or before.endswith("between ")
    return bool(_HEDGE.fullmatch(between)) and not re.search(r"\bfrom ", before)
