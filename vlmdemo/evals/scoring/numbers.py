"""Decides which of a reply's numbers is its final answer: first the sentence, and then the amount within it."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection
from fractions import Fraction
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from vlmdemo.evals.scoring.amounts import Amount, convert_number_words, find_amounts, parse_amount
from vlmdemo.evals.scoring.dates import replace_dates
from vlmdemo.evals.scoring.final_answer import (
    find_declared_answers,
    find_last_correction,
    is_conclusion,
    is_negated,
    is_preceded_by,
    split_sentences,
    strip_markup,
)
from vlmdemo.evals.scoring.text import count_shared_keywords, extract_keywords

# If more sentences than this have numbers, the reply is taken to work its way to the answer, not just to state it.
_MAX_SHORT_REPLY_SENTENCES = 3

_DIGIT = re.compile(r"\d")
_BOLD = re.compile(r"\*\*(.+?)\*\*")  # Markdown's bold text: "**42**"
_EQUALS_SIGN = re.compile("[=≈]")
# What ends a clause: ", ", "; ", "(", or the space before a word such as "and" or "out of".
_CLAUSE_END = re.compile(r"[,;] |\(| (?=(?:and|but|while|with|which|because|since|including|out of) )")
# What stands between the two numbers of a hedge: "3 or 4", "3 or maybe 4", "3 to 4" or "3-4".
_HEDGE_LINK = re.compile(r",? (?:or|to)(?: maybe| perhaps| possibly)? | ?[-–] ?")
_FROM = re.compile(r"\bfrom ")
# Words that state the next number as a result: "is ", "equals about " or ": ".
_STATEMENT_BEFORE = re.compile(r"(?:\b(?:is|are|was|were|be|equals?|to|get|gives?)|:) (?:\w+ly |about |around )?\W?$")
# A year with its preposition: "in 2020" or "since 1999".
_YEAR_PHRASE = re.compile(r"\b(?:in|for|since) (?:19|20)\d\d$", re.IGNORECASE)
# "No" and the word after it: "no dogs".
_NO_SOMETHING = re.compile(r"\bno (?P<noun>\w+)", re.IGNORECASE)
# Zero in words: "none", "there aren't any", or "No dogs" at the start.
_ZERO_IN_WORDS = re.compile(r"\bnone\b|\bthere (?:are|is|were|was)(?: no\b|n't any| not any)|^no \w+s\b", re.IGNORECASE)


class FinalNumber(NamedTuple):
    text: str  # The words that were taken from the reply.
    amount: Amount | None  # None if they hold no number, or hedge between two.


class _Relevance(NamedTuple):
    """How well a passage fits the question. These compare as tuples, so the first field counts most."""

    shared_keyword_count: int
    mentions_total: bool


def find_final_number(reply: str, question: str = "") -> FinalNumber:
    """Return the number that a reply gives as its answer. One that only repeats the question is the last resort."""
    question_values = {amount.value for amount in find_amounts(convert_number_words(strip_markup(question)))}
    keywords = extract_keywords(question)

    correction = find_last_correction(reply)
    if correction:
        corrected = find_final_number(correction, question)
        if corrected.amount:
            return corrected
    for passage in find_declared_answers(reply):
        passage = convert_number_words(passage)
        if _DIGIT.search(passage):
            return _pick_from_declared_answer(passage, keywords)

    sentences = split_sentences(convert_number_words(strip_markup(reply)))
    denial = _NO_SOMETHING.search(sentences[0]) if sentences else None
    if denial and count_shared_keywords(denial["noun"], keywords) > 0:  # "There are no dogs", when asked about dogs.
        return FinalNumber(denial[0], parse_amount("0"))

    candidates = _keep_sentences_with_numbers(sentences, question_values)
    if candidates:
        sentence = _pick_sentence(reply, sentences, candidates, keywords)
        return _pick_from_sentence(sentence, question_values, keywords)
    zero = _ZERO_IN_WORDS.search(reply.strip())
    if zero:
        return FinalNumber(zero[0], parse_amount("0"))
    return FinalNumber("", amount=None)


def _keep_sentences_with_numbers(sentences: list[str], question_values: set[Fraction]) -> list[str]:
    """Return the sentences that have a number which the question lacks, or failing that, any number."""
    with_numbers = [sentence for sentence in sentences if find_amounts(sentence)]
    with_new_numbers = [
        sentence
        for sentence in with_numbers
        if any(amount.value not in question_values for amount in find_amounts(sentence))
    ]
    return with_new_numbers or with_numbers


def _pick_sentence(reply: str, sentences: list[str], candidates: list[str], keywords: set[str]) -> str:
    """Return the passage that holds the answer. `candidates` are those of the reply's sentences that have numbers."""
    conclusions = [sentence for sentence in candidates if is_conclusion(sentence)]
    if conclusions:
        ends_with_bare_number = parse_amount(sentences[-1]) is not None
        return sentences[-1] if ends_with_bare_number else conclusions[-1]

    bold_numbers = {bold for bold in _BOLD.findall(reply) if parse_amount(bold)}
    if len(bold_numbers) == 1:
        return convert_number_words(strip_markup(bold_numbers.pop()))

    for sentence in (sentences[-1], sentences[0]):
        if parse_amount(sentence):
            return sentence

    shows_its_working = len(candidates) > _MAX_SHORT_REPLY_SENTENCES or "=" in reply
    if not shows_its_working:  # Of equally relevant sentences, the first wins.
        return max(candidates, key=lambda sentence: _measure_relevance(sentence, keywords))
    if _opens_with_answer(sentences[0], candidates, keywords):
        return candidates[0]
    return candidates[-1]


def _opens_with_answer(first_sentence: str, candidates: list[str], keywords: set[str]) -> bool:
    """Tell whether the first sentence answers the question, and the rest only lists what it counted."""
    if first_sentence != candidates[0] or "=" in first_sentence:
        return False
    return _measure_relevance(first_sentence, keywords) > _measure_relevance(candidates[-1], keywords)


def _measure_relevance(passage: str, keywords: set[str]) -> _Relevance:
    words = extract_keywords(passage)
    return _Relevance(shared_keyword_count=len(words & keywords), mentions_total="total" in words)


def _pick_from_declared_answer(passage: str, keywords: set[str]) -> FinalNumber:
    """Return the number in a passage that the reply calls its answer: the first asserted after any equals sign."""
    if passage[0].isdigit():  # What follows the first clause only explains: "5, since 2 + 4 = 6".
        passage = _CLAUSE_END.split(passage)[0]
    passage = _isolate_result(passage, keywords)
    amounts = _find_asserted_amounts(passage)
    if not amounts:
        return FinalNumber(passage.strip(), amount=None)
    return _accept_unless_hedged(amounts[0], amounts, passage)


def _pick_from_sentence(sentence: str, question_values: set[Fraction], keywords: set[str]) -> FinalNumber:
    """Return the number in a sentence that best fits the question."""
    sentence = _isolate_result(sentence, keywords)
    amounts = _find_asserted_amounts(sentence)
    new_amounts = [amount for amount in amounts if amount.value not in question_values]
    if new_amounts:
        amounts = new_amounts
    if not amounts:
        return FinalNumber(sentence.strip(), amount=None)
    best = _pick_likeliest_amount(amounts, sentence, question_values, keywords)
    return _accept_unless_hedged(best, amounts, sentence)


def _isolate_result(sentence: str, keywords: set[str]) -> str:
    """Return what follows the last equals sign, without the numbers of any date unless a year is asked for."""
    result = _EQUALS_SIGN.split(sentence)[-1]
    if "year" in keywords:
        return result
    return replace_dates(result, "then")  # A plain word stands in for the date, so that its digits are no amounts.


def _find_asserted_amounts(sentence: str) -> list[Amount]:
    """Return the amounts that the sentence does not rule out, as "not 5" does."""
    return [amount for amount in find_amounts(sentence) if not is_negated(sentence, amount.start)]


def _pick_likeliest_amount(
    amounts: list[Amount], sentence: str, question_values: Collection[Fraction], keywords: set[str]
) -> Amount:
    """Return the amount with the strongest signs of being the answer. Among equals, it is the first."""
    clause_boundaries = [0, *(match.end() for match in _CLAUSE_END.finditer(sentence)), len(sentence)]
    next_amount_by_start = {amount.start: next_amount for amount, next_amount in pairwise(find_amounts(sentence))}
    asks_for_year = "year" in keywords

    @cache  # One long clause may hold many amounts.
    def measure_clause(start: int, end: int) -> _Relevance:
        return _measure_relevance(sentence[start:end], keywords)

    def rank(amount: Amount) -> tuple[object, ...]:
        """Return the signs that this amount is the answer, with the weightiest first."""
        is_year = not amount.unit and is_preceded_by(_YEAR_PHRASE, sentence, amount.end)
        is_kind_asked_for = is_year if asks_for_year else not is_year

        # If the question is about 2020, then "45% in 2020" beats "40% in 2019".
        next_amount = next_amount_by_start.get(amount.start)
        is_next_in_question = next_amount is not None and next_amount.value in question_values
        is_for_year_asked_about = is_next_in_question and sentence.startswith(" in ", amount.end)

        is_total = sentence.endswith("total of ", 0, amount.start)
        clause_start = clause_boundaries[bisect_right(clause_boundaries, amount.start) - 1]
        clause_end = clause_boundaries[bisect_left(clause_boundaries, amount.end)]
        is_stated = is_preceded_by(_STATEMENT_BEFORE, sentence, amount.start)
        return is_kind_asked_for, is_for_year_asked_about, is_total, measure_clause(clause_start, clause_end), is_stated

    return max(amounts, key=rank)


def _accept_unless_hedged(chosen: Amount, amounts: list[Amount], sentence: str) -> FinalNumber:
    """Return the chosen amount, unless it and its neighbour among `amounts` are a hedge such as "3 or 4"."""
    index = amounts.index(chosen)
    with_neighbours = amounts[max(index - 1, 0) : index + 2]
    for first, second in pairwise(with_neighbours):
        if _is_hedge(first, second, sentence):
            return FinalNumber(sentence[first.start : second.end], amount=None)
    return FinalNumber(sentence[chosen.start : chosen.end].strip(), chosen)


def _is_hedge(first: Amount, second: Amount, sentence: str) -> bool:
    """Tell whether two amounts are offered as a range or a choice. "From 3 to 4" describes a change, and is none."""
    if first.value == second.value:
        return False
    before = sentence[: first.start]
    between = sentence[first.end : second.start]
    if between == " and ":
        opens_sentence = first.start == 0
        return opens_sentence or before.endswith("between ")
    return bool(_HEDGE_LINK.fullmatch(between)) and not _FROM.search(before)
