"""Decides which of the values in a reply is its answer, and whether a careful person could see that otherwise.

A verdict is sure if the final answer has one clear value, or if the right value is nowhere in it. In every other case
the likeliest value gives a guess. So the signs that rank the values only improve guesses, and need not be complete.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vlmdemo.evals.scoring import final_answer
from vlmdemo.evals.scoring.text import count_shared_keywords, extract_keywords

_MAX_SHORT_REPLY_SENTENCES = 3  # A reply with values in more sentences is taken to work its way to the answer.
_CONTEXT_LENGTH = 80  # How many characters on each side of a mention are read.

# The weights of mentions: a number that repeats the question, any other value, and an option's letter or a "yes".
INCIDENTAL, ORDINARY, EXPLICIT = range(3)

CLAUSE_BREAK = re.compile(r"[,;] (?!\d{4})|,(?=[一-鿿])| (?:and|but|while|with|which|because|since|including|out of) ")
NEGATION = re.compile(
    r"\b(?:no(?! doubt)|not|none|never|neither|nor|nothing|cannot|without|false that|nicht|pas)\b"
    r"|n't\b|[不没沒]|ない|ません"
)
REFUSAL = re.compile(
    r"\b(?:cannot|can't|can not|unable to|not able to|impossible to|not possible to|hard to|difficult to) (?:be )?"
    r"(?:tell|say|determ|answ|view|help|assist|access|process|analy|identif|read|provide"
    r"|calculat|count|make out|see im)"
    r"|\b(?:not enough|not provide enough|insufficient) information|\b(?:do not|don't) know|\bnot sure|\bunclear|无法"
    r"|\bnone of the (?:above|options|choices)|\bno idea|\bno way to (?:tell|know)(?! the)"
)
_DOUBT = re.compile(
    r"\b(?:maybe|perhaps|possibly|might|may|could|either|or|if|whether|unless|than|least|most|over|under|almost|nearly"
    r"|wrong|incorrect|false|unlikely|doubt\w*|unsure|uncertain|rules? out|ruled out|eliminat\w+)\b|[?<>≠≤≥或]"
)
# What rules a value out: "not to the ", "don't think it is " or "rather than ", and after it " is wrong".
_DENIAL_BEFORE = re.compile(
    r"(?:(?:\bnot|n't|\bcannot|\bnever|\bneither|\bnor|\brather than|\binstead of|\bexcept|\bother than|\banything but)"
    r"(?: (?:be|an?|the|any|to|on|in|at|option|choice|think|it|is|it's|look|like|seem|see|appear)){0,4} "
    r"|\bno (?:longer )?|\bnon-|不[是选]?|没有?)\(?$"
)
_DENIAL_AFTER = re.compile(r"\)? (?:is|are|would be) (?:wrong|incorrect|not (?:correct|right|the answer))|不对|错误")
_ASKS_FOR_FAULT = extract_keywords("wrong incorrect false not")  # After such a question, "B is wrong" chooses B.
# What makes a value one of two, or the end of a range: "3 or 4", "3-4" or "between 3 and 5".
_HEDGE_BEFORE = re.compile(
    r"(?:\bor (?:maybe |perhaps |an? )?\(?|\b(?:more|less|fewer) than |\bbetween (?:\d+ and )?"
    r"|\d[-–]|(?<!from )\b\d\d? to )$"
)
_HEDGE_AFTER = re.compile(r"\)?,? or |(?:[-–]| to )\d|(?:,| and) \d+\.?$")
_STATEMENT_BEFORE = re.compile(
    r"(?:\b(?:is|are|was|were|be|equals?|to|get|gives?|makes?|leaving)|[:=]) (?:\w+ly |about )?\W?$"
)
_BOLD = re.compile(r"\*\*(.+?)\*\*")
_NEXT_WORD = re.compile(r" [^\W\d]+")
# Keywords that leave a value's meaning as it is. A word that is missing here only makes a score unsure.
_NEUTRAL_WORDS = extract_keywords("answer total about approximately exactly i see shows photo value number equals")


class Check(NamedTuple):
    is_right: bool  # Where the rule is not sure, this is its best guess.
    is_sure: bool
    given: str = ""  # The answer that was taken from the reply, or "" if none was found.


class Mention(NamedTuple):
    """A value of the expected kind, at its place in a sentence."""

    start: int
    end: int
    check: Check  # The verdict if this value is the answer. It is unsure if the value may mean something else.
    weight: int = ORDINARY  # A lighter mention is no rival to a heavier one.


Finder = Callable[[str], list[Mention]]


class _Claim(NamedTuple):
    """A mention that its sentence does not rule out."""

    check: Check
    weight: int
    sentence_index: int
    rank: tuple[int, ...]  # The signs that it is the answer within its sentence, with the strongest first.
    has_new_neighbour: bool = False  # Whether the nearest word on either side is one that the question does not have.


def judge(reply: str, find: Finder, question: str = "") -> Check:
    """Return the verdict on a reply. `find` returns the mentions in one sentence."""
    keywords = extract_keywords(question)
    check = _judge_final_answer(reply, find, keywords)
    afterthought, is_correction = final_answer.find_afterthought(reply)
    later = _judge_final_answer(afterthought, find, keywords)
    if later.given and later.is_right != check.is_right:
        return (later if is_correction else check)._replace(is_sure=False)
    return check._replace(is_sure=False) if is_correction and not later.given else check


def _judge_final_answer(reply: str, find: Finder, keywords: set[str]) -> Check:
    """Judge what the reply declares to be its answer, or else all of it. Its declarations must agree."""
    declared = [_judge_passage(passage, find, keywords, True) for passage in final_answer.find_declared_answers(reply)]
    readable = [check for check in declared if check.given]
    check = readable[0] if readable else _judge_passage(reply, find, keywords, False)
    if declared and not declared[0].given:  # No rule can read the last word, as in "None of the above".
        return declared[0] if final_answer.BOXED_ANSWER.search(reply) else check._replace(is_sure=False)
    if any(other.is_right != check.is_right for other in readable):
        return check._replace(is_sure=False)
    return check


def _judge_passage(passage: str, find: Finder, keywords: set[str], is_declared: bool) -> Check:
    text = final_answer.strip_markup(passage)
    sentences = final_answer.split_sentences(text)
    mentions = [find(sentence) for sentence in sentences]
    claims = [
        claim
        for index, sentence in enumerate(sentences)
        for mention in mentions[index]
        if (claim := _read_claim(sentence, index, mention, keywords))
    ]
    refuses = bool(REFUSAL.search(text.lower()))
    if not claims:  # Unless it is empty or says no, the reply may give its answer in words that no rule knows.
        denies_right_value = any(mention.check.is_right for found in mentions for mention in found)
        return Check(is_right=False, is_sure=not text or refuses or denies_right_value)

    # A first or last sentence that is a bare value is the answer, and the rest explains it.
    bare_ends = {index for index in (0, len(sentences) - 1) if _is_bare(sentences[index], mentions[index])}
    claims = [claim for claim in claims if claim.sentence_index in bare_ends] or claims
    top_weight = max(claim.weight for claim in claims)
    rivals = [claim for claim in claims if claim.weight == top_weight]
    index = _pick_sentence(passage, sentences, rivals, keywords)
    in_sentence = [claim for claim in rivals if claim.sentence_index == index]
    chosen = in_sentence[0] if is_declared else max(in_sentence, key=lambda claim: claim.rank)

    relevances = [count_shared_keywords(sentences[each], keywords) for each in (rivals[0].sentence_index, index)]
    answers_best = relevances[1] > max(relevances[0], 1) and not chosen.has_new_neighbour
    concludes = index == len(sentences) - 1 and (answers_best or final_answer.CONCLUSION.search(sentences[index]))
    contenders = in_sentence if concludes and relevances[1] >= min(relevances[0], 1) else rivals
    if chosen.check.is_right:
        is_alone = all(claim.check.is_right for claim in contenders)
        is_set_apart = is_declared or bool(bare_ends)
        is_off_topic = bool(keywords) and not relevances[1] and bool(extract_keywords(sentences[index]))
        is_aside = index < len(sentences) - 1 and (index > 0 or (is_off_topic and top_weight < EXPLICIT))
        is_sure = is_alone and (is_set_apart or not (is_aside or refuses or top_weight == INCIDENTAL))
        if len(sentences) == 1 and top_weight == ORDINARY and not is_set_apart and chosen.has_new_neighbour:
            is_sure = False  # The sentence may be about something else, as "3 cats" is when dogs were asked for.
    else:  # A conclusion in the question's own words leaves the earlier values as mere steps.
        said = extract_keywords(final_answer.CONCLUSION.sub("", sentences[index])) - _NEUTRAL_WORDS
        is_settled = concludes and said and said <= keywords and relevances[1] >= relevances[0]
        is_right_value_absent = not any(claim.check.is_right for claim in (in_sentence if is_settled else claims))
        is_sure = is_right_value_absent and all(claim.check.is_sure for claim in contenders)
    return chosen.check._replace(is_sure=is_sure and chosen.check.is_sure)


def _is_bare(sentence: str, mentions: Sequence[Mention]) -> bool:
    return len(mentions) == 1 and not any(map(str.isalnum, sentence[: mentions[0].start] + sentence[mentions[0].end :]))


def _read_claim(sentence: str, index: int, mention: Mention, keywords: set[str]) -> _Claim | None:
    """Return what the words around a mention make of it, or None if they deny it or refuse to answer."""
    before = sentence[max(mention.start - _CONTEXT_LENGTH, 0) : mention.start].lower()
    after = sentence[mention.end : mention.end + _CONTEXT_LENGTH].lower()
    clause = CLAUSE_BREAK.split(before)[-1] + " " + CLAUSE_BREAK.split(after)[0]
    is_called_wrong = _DENIAL_AFTER.match(after) and not keywords & _ASKS_FOR_FAULT
    if _DENIAL_BEFORE.search(before) or is_called_wrong or REFUSAL.search(clause):
        return None

    check = mention.check
    if check.is_right and (_HEDGE_BEFORE.search(before) or _HEDGE_AFTER.match(after)):
        return _Claim(Check(False, False, check.given), mention.weight, index, rank=(True,))
    if check.is_right and (_DOUBT.search(clause) or NEGATION.search(clause)):
        check = Check(mention.weight > INCIDENTAL or not NEGATION.search(clause), False, check.given)
    is_stated = bool(_STATEMENT_BEFORE.search(before))
    position = mention.start if is_stated else -mention.start  # The last result counts, or else the first value.
    rank = (before.endswith("total of "), count_shared_keywords(clause, keywords | {"total"}), is_stated, position)
    return _Claim(check, mention.weight, index, rank, _has_new_neighbour(before, after, keywords))


def _has_new_neighbour(before: str, after: str, keywords: set[str]) -> bool:
    """Tell whether the last keyword before a value, or the word straight after it, is new to the question."""
    if not keywords:
        return False
    keywords_before = [extract_keywords(word) for word in CLAUSE_BREAK.split(before)[-1].split()]
    neighbours = next(filter(None, reversed(keywords_before)), set())
    if next_word := _NEXT_WORD.match(after):
        neighbours |= extract_keywords(next_word[0])
    return bool(neighbours - keywords - _NEUTRAL_WORDS)


def _pick_sentence(passage: str, sentences: list[str], claims: list[_Claim], keywords: set[str]) -> int:
    """Return the index of the sentence that most likely holds the answer."""
    indexes = sorted({claim.sentence_index for claim in claims})
    conclusions = [index for index in indexes if final_answer.CONCLUSION.search(sentences[index])]
    bold_texts = set(_BOLD.findall(passage))
    emphasized = [claim.sentence_index for claim in claims if claim.check.given in bold_texts]
    if conclusions or emphasized:
        return (emphasized or conclusions)[-1]

    relevances = {index: count_shared_keywords(sentences[index], keywords | {"total"}) for index in indexes}
    if len(indexes) <= _MAX_SHORT_REPLY_SENTENCES and "=" not in passage and claims[0].weight != INCIDENTAL:
        return max(indexes, key=lambda index: relevances[index])
    opens_with_answer = indexes[0] == 0 and "=" not in sentences[0] and claims[0].weight != INCIDENTAL
    return 0 if opens_with_answer and relevances[0] > relevances[indexes[-1]] else indexes[-1]
