"""The letter, or the yes or no, that a reply finally gave."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from vlmdemo.evals.scoring.amounts import as_amount, same_amount
from vlmdemo.evals.scoring.final import CONCLUDES, corrected, declared, ends_at, is_negated, plain, sentences
from vlmdemo.evals.scoring.numbers import final_amount
from vlmdemo.evals.scoring.text import holds, normal, topic

_ALONE = re.compile(r"\W*(?:(?:option|choice|letter) \W?)?([a-z])\W*", re.IGNORECASE)
_LEADS = re.compile(r"[ \t*-]*(?:(?i:option|choice) )?[(\[]?([A-Z])(?:[.):\],]| [-–(]| *$)(?![a-zA-Z]\.)", re.MULTILINE)
# A and I are words too, unless no other word follows.
_LETTER = re.compile(r"(?<![\w'\\-])(?:[B-HJ-Z]|[AI](?! (?!is\b|or\b|and\b|because\b)\w))(?![\w'-]|\.\w)")
_MARKED = re.compile(r"(?:\(|\b(?:option|choice|letter|is|be|it's) [\"']?)$", re.IGNORECASE)
_REJECTED = re.compile(r"\)?(?: is| would be| are)? (?:wrong|incorrect|false|not\b|\w+n't|cannot|does not)")
_YES_NO = {"yes": "yes", "yeah": "yes", "yep": "yes", "true": "yes", "no": "no", "nope": "no", "false": "no"}
_SAYS = re.compile(r"(?:^\W*|[,:] |\b(?:so|is) \W?)(yes\b|yeah\b|yep\b|(?:no|nope|true|false)(?= ?[^\w\s]|$))", re.I)
_UNSURE = re.compile(
    r"\b(?:unclear|unsure|uncertain|maybe|might|may|sorry|yes (?:or|and) no|yes/no|not sure|not clear|don't know)\b"
    r"|\b(?:cannot|can't|unable to|impossible to|not possible to|hard to|difficult to) (?:be )?(?:tell|say|determ|answ)"
    r"|\bi(?:'m| am)? (?:cannot|can't|unable to|not able to) (?:view|help|assist|access|process|analy|see images)"
)
_DENIES = re.compile(r"\b(?:no|not|none|never|neither|nothing|cannot)\b|n't\b")


def as_letter(text: str) -> str:
    found = re.fullmatch(r"\(?([a-z])[.)]?", text.strip(), re.IGNORECASE | re.ASCII)
    return found[1].upper() if found else ""


def as_yes_no(text: str) -> str:
    return _YES_NO.get(normal(text), "")


def final_letter(text: str, options: Sequence[str] = ()) -> str:
    """Empty if it gave none, or several. An option's own words stand for its letter."""
    if (last := corrected(text)) and (letter := final_letter(last, options)):
        return letter
    for passage in declared(text):
        if letters := _alone(passage, options) or _letters(passage) or _named(passage, options):
            return _one(letters)
        if passage.lower().startswith("none of"):
            return ""
    text = plain(text)
    said = sentences(text)
    listed = {found[1] for line in text.splitlines() if (found := _LEADS.match(line))}
    if letters := _alone(text, options) or _alone(said[-1] if said and len(listed) < 3 else "", options):
        return _one(letters)
    concluded = [each for each in said if CONCLUDES.search(each) and _letters(each, marked=True)]
    if not concluded and said and (letters := _alone(text.splitlines()[0], options)):
        return _one(letters)
    if not concluded and len(listed) == 1 and (found := _LEADS.match(text)):
        return _one(_letters(said[0])) or ("" if " or " in said[0] else found[1])
    # Where it goes through the options one by one, only its own words around the list can choose.
    own = [each for line in text.splitlines() if len(listed) < 2 or not _LEADS.match(line) for each in sentences(line)]
    for sentence in concluded[-1:] or reversed(own):
        if letters := _letters(sentence, marked=len(own) > 1):
            return _one(letters)
    if len(listed) == 1:
        return listed.pop()
    return next((_one(named) for each in own[-1:] + own[:1] if (named := _named(each, options))), "")


def _one(letters: Sequence[str]) -> str:
    return letters[0] if len(set(letters)) == 1 else ""


def _alone(passage: str, options: Sequence[str]) -> list[str]:
    if not (found := _ALONE.fullmatch(passage)):
        return []
    letter = found[1].upper()
    return [letter] if not options or letter in ascii_uppercase[: len(options)] else _named(passage, options)


def _letters(passage: str, marked: bool = False) -> list[str]:
    """The first that is not denied, with any that it is joined to, as in "A or B". `marked`: only those set off."""
    found = [
        each
        for each in _LETTER.finditer(passage)
        if not (is_negated(passage, each.start()) or _REJECTED.match(passage, each.end()))
        and (not marked or ends_at(_MARKED, passage, each.start()) or passage.startswith(" is correct", each.end()))
    ]
    if not found:
        return []
    joined = re.match(r"\)?(?:,? (?:or|and) |, |/)\(?([A-Z])\b(?! [a-z])", passage[found[0].end() :])
    return [found[0][0], *([joined[1]] if joined else [])]


def _named(passage: str, options: Sequence[str]) -> list[str]:
    """The letters of the options whose words or value the passage gives."""
    answer, amount = normal(passage), final_amount(passage)[1]
    words = {letter: normal(plain(option).strip("$")) for letter, option in zip(ascii_uppercase, options, strict=False)}
    named = [letter for letter, option in words.items() if option == answer] or [
        letter
        for letter, option in words.items()
        if (
            amount and same_amount(amount, wanted)
            if (wanted := as_amount(option))
            else option[1:] and holds(answer, option)
        )
    ]
    return [one for one in named if not any(words[one] != words[two] and words[one] in words[two] for two in named)]


def final_yes_no(text: str, question: str = "") -> str:
    """A plain statement answers too: "There is no dog" is a no."""
    said = sentences(plain(text))
    concluding = [each for each in reversed(said) if CONCLUDES.search(each)]
    for passage in (*declared(text), *concluding, *said[:1], *said[-1:]):
        if (found := _SAYS.search(passage)) and not re.search(r"yes(?: or | and |/)no", passage, re.IGNORECASE):
            return _YES_NO[found[1].lower()]
    about = topic(question)
    sentence = max(concluding or said, key=lambda each: len(topic(each) & about), default="").lower()
    if _UNSURE.search(sentence):
        return ""
    # "A dog with no collar" denies the collar alone.
    if _DENIES.search(
        max(re.split(r",? (?:with|but|and|who|which) ", sentence), key=lambda each: len(topic(each) & about))
    ):
        return "no"
    affirms = about <= topic(sentence) if about else re.match(r"(?:there|it) (?:is|are)\b", sentence)
    return "yes" if affirms else ""
