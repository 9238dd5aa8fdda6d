"""One value against a reply, by the rule for its kind."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from vlmdemo.evals.scoring.amounts import amounts, as_amount, in_digits, same_amount
from vlmdemo.evals.scoring.choices import as_letter, as_yes_no, final_letter, final_yes_no
from vlmdemo.evals.scoring.dates import as_day, final_day, same_day
from vlmdemo.evals.scoring.final import plain
from vlmdemo.evals.scoring.numbers import final_amount
from vlmdemo.evals.scoring.text import holds, normal


class Ruling(NamedTuple):
    right: bool
    given: str  # the answer that was taken from the reply
    rule: str


def rule_on(text: str, wanted: str, question: str = "", options: Sequence[str] = ()) -> Ruling:
    if letter := as_letter(wanted):
        given = final_letter(text, options)
        return Ruling(given == letter, given, "choice")
    if word := as_yes_no(wanted):
        given = final_yes_no(text, question)
        return Ruling(given == word, given, "yes or no")
    if day := as_day(wanted):
        said = final_day(text, question)
        return Ruling(bool(said and same_day(said, day)), said.text if said else "", "date")
    if amount := as_amount(wanted):
        given, value = final_amount(text, question)
        return Ruling(bool(value and same_amount(value, amount, question)), given, "number")
    if listed := re.fullmatch(r"\[(.[^,\n]*+,.+)\]", wanted):  # as ChartQA writes an answer of several parts
        right = all(mentions(text, each) for each in {part.strip() for part in listed[1].split(",")})
    else:
        right = holds(normal(text), normal(wanted))
    return Ruling(right, wanted if right else "", "text")


def mentions(text: str, wanted: str) -> bool:
    """Anywhere in the reply. Every sentence mentions "a" or "no", so a choice must be the one that was given."""
    if as_letter(wanted) or normal(wanted) in ("yes", "no"):
        return rule_on(text, wanted).right
    if amount := as_amount(wanted):
        return any(same_amount(each, amount) for each in amounts(in_digits(plain(text))))
    return holds(normal(text), normal(wanted))
