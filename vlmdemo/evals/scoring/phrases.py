"""Checks a reply against an expected text. No rule knows synonyms, so other words are seldom surely wrong."""

import re

from vlmdemo.evals.scoring.final_answer import LEAD, find_final_passage, split_sentences, strip_markup
from vlmdemo.evals.scoring.judging import CLAUSE_BREAK, NEGATION, Check, Mention, judge
from vlmdemo.evals.scoring.text import extract_keywords, find_phrase, fold, fold_formula, normalize

_MAX_PLAIN_LENGTH = 300  # No sentence is plain that has more characters than this besides its value.

# The words of one group exclude each other, so a reply that gives another of them is wrong.
_RIVALS = """red green blue yellow black white brown orange purple pink, left right, top bottom, above below, up down,
north south east west, open closed, full empty, wet dry, day night, inside outside, indoors outdoors, male female,
increase decrease, increasing decreasing, horizontal vertical, sitting standing, odd even, older younger, higher lower,
larger smaller, bigger smaller, greater smaller, greater less, more less, more fewer, taller shorter, longer shorter,
wider narrower, circle square triangle, cube sphere cylinder, wood metal plastic, cat dog horse cow sheep bird rabbit,
car bus bicycle train boat, spring summer autumn winter, monday tuesday wednesday thursday friday saturday sunday,
january february march april june july august september october november december, on off"""
_RIVAL_GROUPS = [set(group.split()) for group in _RIVALS.split(",")]
_ALTERNATIVES = re.compile(r"\b(\w+),? or (?:an? |the |in )?(\w+)\?")  # The end of "Is it Paris or Lyon?"
# What says that a state has not come about: "To be paid" or "Paid: no".
_PENDING = re.compile(r"(?:^|\b(?:is|yet|still) )to be $|\b(?:will|must) be $", re.IGNORECASE)
_ANSWERED_NO = re.compile(r"[:?] (?:no|false)\W*$", re.IGNORECASE)
_TERM = re.compile(r"\d+|[-+]|(?<![a-zA-Z\\])[a-zA-Z](?![a-zA-Z])")  # A formula's number, sign or variable.
_COPULA = re.compile(r"(?:\b(?:is|are|was|were|says|reads|shows)|'s|:) (?:an? |the )?[\"'“$]?$|是$", re.IGNORECASE)
_CONTRAST = re.compile(r"^(?:(?:,| and) not|,? rather than|,? instead of)(?: \w+){1,4}\.?$")  # "Green, not yellow."
_ARTICLE = re.compile(r"^(?:[Tt]he|an?) ")
_FORMULA = re.compile(r"[\\^={]|\b[a-z] [-+] \w\b")
_DIGIT = re.compile(r"\d")


def list_rivals(word: str) -> set[str]:
    """Return the words that are known to exclude this one."""
    return {rival for group in _RIVAL_GROUPS if word in group for rival in group} - {word}


def is_stated_plainly(sentence: str, start: int, end: int, keywords: set[str]) -> bool:
    """Tell whether a sentence adds only the question's words to the value at this place, or just ends "is <value>"."""
    if len(sentence) - (end - start) > _MAX_PLAIN_LENGTH:
        return False
    before, after = sentence[:start], _CONTRAST.sub("", sentence[end:])
    if _DIGIT.search(after) or after.startswith(("+", "-", "#")):
        return False
    if extract_keywords(f"{before} {after}") <= keywords and not _DIGIT.search(before[-2:]):
        return not extract_keywords(sentence[start:end]) <= keywords or not extract_keywords(after)
    *earlier_clauses, clause = CLAUSE_BREAK.split(before)
    subject = extract_keywords(clause)
    is_about_question = not keywords or not subject or bool(subject & keywords)
    is_only_statement = all(NEGATION.search(earlier) for earlier in earlier_clauses) and not extract_keywords(after)
    return bool(_COPULA.search(before)) and is_about_question and is_only_statement


def check_text(reply: str, expected: str, question: str) -> Check:
    """Return the verdict on a reply to a question whose answer is free text or a formula."""
    passage = find_final_passage(reply)
    is_formula = bool(_FORMULA.search(expected))
    simplify = fold_formula if is_formula else fold
    given = simplify((LEAD if is_formula else _ARTICLE).sub("", passage))
    wanted = simplify(strip_markup(expected.replace(" ", "") if is_formula else _ARTICLE.sub("", expected)))
    if given == wanted or simplify(reply) == simplify(expected):
        return Check(is_right=True, is_sure=True, given=passage)
    if _DIGIT.sub("0", given) == _DIGIT.sub("0", wanted):  # Only digits differ, as in two codes or two times.
        return Check(is_right=False, is_sure=True, given=passage)
    if is_formula:  # One of the same shape with other terms is wrong, while "b+a" may do for "a+b".
        has_other_terms = _TERM.sub("0", given) == _TERM.sub("0", wanted) and sorted(given) != sorted(wanted)
        return Check(given.endswith(wanted) and not has_other_terms, has_other_terms or not given, passage)

    phrase = normalize(_ARTICLE.sub("", expected))
    keywords = extract_keywords(question)
    offered = next((pair for pair in _ALTERNATIVES.findall(question.casefold()) if phrase in pair), ())
    words = {phrase, *offered, *list_rivals(phrase)}

    def find(sentence: str) -> list[Mention]:
        mentions = []
        for word in words:
            for start, end in find_phrase(sentence, word):
                is_open = _PENDING.search(sentence[max(start - 20, 0) : start]) or _ANSWERED_NO.match(sentence, end)
                is_sure = not is_open and is_stated_plainly(sentence, start, end, keywords)
                check = Check(word == phrase and not is_open, is_sure, sentence[start:end])
                mentions.append(Mention(start, end, check))
        return sorted(mentions)

    check = judge(reply, find, question)
    sentences = split_sentences(passage)
    if check.is_right and len(sentences) > 1:  # Another sentence may give an answer that no rule knows to be a rival.
        answers_at_once = extract_keywords(sentences[0]) <= keywords | extract_keywords(phrase)
        return check._replace(is_sure=check.is_sure and answers_at_once and bool(find(sentences[0])))
    if check.is_right and not find(passage):  # The reply declares something else.
        return Check(is_right=False, is_sure=False, given=passage)
    if not check.given and not check.is_sure:  # The text may be spelled otherwise, or run over several sentences.
        return Check(len(split_sentences(expected)) > 1 and wanted in given, is_sure=False, given=passage)
    return check
