"""Finds the option's letter, or the yes or no, that a reply finally gave."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from vlmdemo.evals.scoring.amounts import Amount, is_same_amount, parse_amount
from vlmdemo.evals.scoring.final_answer import (
    find_declared_answers,
    find_last_correction,
    is_conclusion,
    is_negated,
    is_preceded_by,
    split_sentences,
    strip_markup,
)
from vlmdemo.evals.scoring.numbers import find_final_number
from vlmdemo.evals.scoring.text import contains_phrase, count_shared_keywords, extract_keywords, normalize

_MIN_LETTERS_IN_OPTION_LIST = 3

# A letter as an expected answer is written: "B", "b." or "(B)".
_EXPECTED_LETTER = re.compile(r"\(?([a-z])[.)]?", re.IGNORECASE | re.ASCII)
# A passage that is one letter and nothing else: "B", "(b)." or "Option B".
_LONE_LETTER = re.compile(r"\W*(?:(?:option|choice|letter) \W?)?([a-z])\W*", re.IGNORECASE)
# A line that begins with a letter, like an item in a list of options: "B. blue", "- (B) blue" or "Option B: blue".
# An abbreviation such as "U.S." does not count.
_LEADING_LETTER = re.compile(
    r"[ \t*-]*(?:(?i:option|choice) )?[(\[]?([A-Z])(?:[.):\],]| [-–(]| *$)(?![a-zA-Z]\.)", re.MULTILINE
)
# A capital that stands by itself in a sentence: "I think B fits". A and I are also words, so they count only if no
# other word follows, or if that word is "is", "or", "and" or "because".
_LETTER_IN_SENTENCE = re.compile(r"(?<![\w'\\-])(?:[B-HJ-Z]|[AI](?! (?!is\b|or\b|and\b|because\b)\w))(?![\w'-]|\.\w)")
# Words that present the next letter as an option: "(", "option " or "it is ".
_PRESENTATION_BEFORE = re.compile(r"(?:\(|\b(?:option|choice|letter|is|be|it's) [\"']?)$", re.IGNORECASE)
# Words that rule out the letter before them: " is wrong" or ") doesn't fit".
_REJECTION_AFTER = re.compile(r"\)?(?: is| would be| are)? (?:wrong|incorrect|false|not\b|\w+n't|cannot|does not)")
# A second letter that is joined to the one before: " or C", ", C" or "/C".
_JOINED_LETTER = re.compile(r"\)?(?:,? (?:or|and) |, |/)\(?([A-Z])\b(?! [a-z])")

_YES_NO_WORDS = {"yes": "yes", "yeah": "yes", "yep": "yes", "true": "yes", "no": "no", "nope": "no", "false": "no"}
# A yes or no at the start, after a comma or colon, or after "so" or "is". "No", "true" and "false" have other uses, as
# in "no dog", so they must come before punctuation or the end.
_EXPLICIT_YES_NO = re.compile(
    r"(?:^\W*|[,:] |\b(?:so|is) \W?)(yes\b|yeah\b|yep\b|(?:no|nope|true|false)(?= ?[^\w\s]|$))", re.IGNORECASE
)
# Both answers at once: "yes or no", "yes and no" or "yes/no".
_YES_AND_NO = re.compile(r"yes(?: or | and |/)no", re.IGNORECASE)
# Doubt or a refusal, in lower case.
_UNCERTAINTY = re.compile(
    # "it is unclear"
    r"\b(?:unclear|unsure|uncertain|maybe|might|may|sorry|yes (?:or|and) no|yes/no|not sure|not clear|don't know)\b"
    # "it cannot be determined"
    r"|\b(?:cannot|can't|unable to|impossible to|not possible to|hard to|difficult to) (?:be )?(?:tell|say|determ|answ)"
    # "i'm unable to view images"
    r"|\bi(?:'m| am)? (?:cannot|can't|unable to|not able to) (?:view|help|assist|access|process|analy|see images)"
)
# A negative word, in lower case: "there is no dog" or "there isn't".
_DENIAL = re.compile(r"\b(?:no|not|none|never|neither|nothing|cannot)\b|n't\b")
# The word that begins a further clause: " with " or ", but ".
_CLAUSE_BREAK = re.compile(r",? (?:with|but|and|who|which) ")
# The start of a plain statement, in lower case: "there is" or "it is".
_AFFIRMATION = re.compile(r"(?:there|it) (?:is|are)\b")


def parse_letter(text: str) -> str:
    """Return the capital letter if the text is just one letter, or else ""."""
    match = _EXPECTED_LETTER.fullmatch(text.strip())
    return match[1].upper() if match else ""


def parse_yes_no(text: str) -> str:
    """Return "yes" or "no" if the text is just one word that means either, or else ""."""
    return _YES_NO_WORDS.get(normalize(text), "")


def find_final_letter(reply: str, options: Sequence[str] = ()) -> str:
    """Return the letter that a reply chose, or "" if it chose none or several. An option's words count too."""
    correction = find_last_correction(reply)
    corrected_letter = find_final_letter(correction, options) if correction else ""
    if corrected_letter:
        return corrected_letter
    for passage in find_declared_answers(reply):
        letters = _read_lone_letter(passage, options) or _find_letters(passage) or _match_options(passage, options)
        if letters:
            return _get_only_letter(letters)
        if passage.lower().startswith("none of"):
            return ""
    return _find_undeclared_letter(strip_markup(reply), options)


def _find_undeclared_letter(reply: str, options: Sequence[str]) -> str:
    """Return the letter of a reply that declares no answer, or "". The clearest signs are tried first."""
    sentences = split_sentences(reply)
    leading_matches = [_LEADING_LETTER.match(line) for line in reply.splitlines()]
    listed_letters = {match[1] for match in leading_matches if match}

    # The whole reply is a letter, or its last sentence is one and does not merely end a list of the options.
    letters = _read_lone_letter(reply, options)
    if not letters and sentences and len(listed_letters) < _MIN_LETTERS_IN_OPTION_LIST:
        letters = _read_lone_letter(sentences[-1], options)
    if letters:
        return _get_only_letter(letters)

    conclusions = [
        sentence for sentence in sentences if is_conclusion(sentence) and _find_letters(sentence, presented_only=True)
    ]
    if sentences and not conclusions:  # A conclusion would overrule the opening.
        opening_letter = _find_opening_letter(reply, sentences[0], listed_letters, options)
        if opening_letter is not None:
            return opening_letter
    return _find_letter_in_prose(reply, conclusions, listed_letters, options)


def _find_opening_letter(
    reply: str, first_sentence: str, listed_letters: set[str], options: Sequence[str]
) -> str | None:
    """Return the letter that opens a reply, "" if the opening hedges as in "A, or B", or None if it has no letter."""
    first_line_letters = _read_lone_letter(reply.splitlines()[0], options)
    if first_line_letters:
        return _get_only_letter(first_line_letters)
    opening = _LEADING_LETTER.match(reply)
    if not opening or len(listed_letters) != 1:
        return None
    letter = _get_only_letter(_find_letters(first_sentence))
    if letter:
        return letter
    return "" if " or " in first_sentence else opening[1]


def _find_letter_in_prose(reply: str, conclusions: list[str], listed_letters: set[str], options: Sequence[str]) -> str:
    """Return the letter in the last conclusion, or else in the last sentence that has one, or ""."""
    lines = reply.splitlines()
    if len(listed_letters) > 1:  # The reply goes through the options one by one, and that list chooses none of them.
        lines = [line for line in lines if not _LEADING_LETTER.match(line)]
    sentences = [sentence for line in lines for sentence in split_sentences(line)]
    candidates = [conclusions[-1]] if conclusions else sentences[::-1]
    for sentence in candidates:
        letters = _find_letters(sentence, presented_only=len(sentences) > 1)
        if letters:
            return _get_only_letter(letters)
    if len(listed_letters) == 1:
        return next(iter(listed_letters))

    # There is no letter, but the last or the first sentence may give an option's words.
    if not sentences:
        return ""
    letters = _match_options(sentences[-1], options) or _match_options(sentences[0], options)
    return _get_only_letter(letters)


def _get_only_letter(letters: Sequence[str]) -> str:
    """Return the letter if all of them are the same. A reply that names several has chosen none."""
    return letters[0] if len(set(letters)) == 1 else ""


def _read_lone_letter(passage: str, options: Sequence[str]) -> list[str]:
    """Return the options' letters that a passage of just one letter means. Any other passage gives none."""
    match = _LONE_LETTER.fullmatch(passage)
    if not match:
        return []
    letter = match[1].upper()
    if options and letter not in ascii_uppercase[: len(options)]:
        return _match_options(passage, options)  # No option has this letter, but one may have it as its text.
    return [letter]


def _find_letters(passage: str, presented_only: bool = False) -> list[str]:
    """Return the first letter that the passage does not rule out, and any that is joined to it, as in "A or B".

    With `presented_only`, a letter counts only if it is presented as an option, as in "(B)" or "B is correct".
    """
    for match in _LETTER_IN_SENTENCE.finditer(passage):
        if is_negated(passage, match.start()) or _REJECTION_AFTER.match(passage, match.end()):
            continue
        if presented_only and not _is_presented_as_option(passage, match):
            continue
        joined = _JOINED_LETTER.match(passage, match.end())
        return [match[0], joined[1]] if joined else [match[0]]
    return []


def _is_presented_as_option(passage: str, letter_match: re.Match[str]) -> bool:
    if is_preceded_by(_PRESENTATION_BEFORE, passage, letter_match.start()):
        return True
    return passage.startswith(" is correct", letter_match.end())


def _match_options(passage: str, options: Sequence[str]) -> list[str]:
    """Return the letters of the options whose words or value the passage gives."""
    answer = normalize(passage)
    amount = find_final_number(passage).amount
    options_by_letter = {
        letter: normalize(strip_markup(option).strip("$"))
        for letter, option in zip(ascii_uppercase, options, strict=False)
    }
    matches = {letter: option for letter, option in options_by_letter.items() if option == answer}
    if not matches:
        matches = {letter: option for letter, option in options_by_letter.items() if _is_given(option, answer, amount)}
    # An answer of "dark red" also holds the option "red", which then does not count.
    return [
        letter
        for letter, option in matches.items()
        if not any(option != other and option in other for other in matches.values())
    ]


def _is_given(option: str, answer: str, answer_amount: Amount | None) -> bool:
    """Tell whether an answer gives an option: by value if the option is a number, and otherwise by its words."""
    option_amount = parse_amount(option)
    if option_amount:
        return answer_amount is not None and is_same_amount(answer_amount, option_amount)
    return len(option) > 1 and contains_phrase(answer, option)


def find_final_yes_no(reply: str, question: str = "") -> str:
    """Return "yes" or "no", or "" if the reply is neither. A plain statement counts: "There is no dog" is a no."""
    sentences = split_sentences(strip_markup(reply))
    conclusions = [sentence for sentence in reversed(sentences) if is_conclusion(sentence)]
    passages = [*find_declared_answers(reply), *conclusions]
    if sentences:
        passages += [sentences[0], sentences[-1]]
    for passage in passages:
        explicit = _EXPLICIT_YES_NO.search(passage)
        if explicit and not _YES_AND_NO.search(passage):
            return _YES_NO_WORDS[explicit[1].lower()]

    keywords = extract_keywords(question)
    statement = _pick_most_relevant(conclusions or sentences, keywords)
    return _infer_yes_no(statement.lower(), keywords)


def _infer_yes_no(statement: str, question_keywords: set[str]) -> str:
    """Return what a statement in lower case implies: "yes", "no" or ""."""
    if _UNCERTAINTY.search(statement):
        return ""
    # "A dog with no collar" denies only the collar, so just the clause about the question is searched.
    clause = _pick_most_relevant(_CLAUSE_BREAK.split(statement), question_keywords)
    if _DENIAL.search(clause):
        return "no"
    if question_keywords:
        is_affirmed = question_keywords <= extract_keywords(statement)
    else:
        is_affirmed = bool(_AFFIRMATION.match(statement))
    return "yes" if is_affirmed else ""


def _pick_most_relevant(passages: Sequence[str], keywords: set[str]) -> str:
    """Return the first of the passages that have the most keywords, or "" if there are no passages."""
    return max(passages, key=lambda passage: count_shared_keywords(passage, keywords), default="")
