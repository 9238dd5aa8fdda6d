"""Reads multiple-choice questions: their options, and a right answer that is an option's letter, text or number."""

import re
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from vlmdemo.core.errors import UserError
from vlmdemo.evals.batches.controls import ControlNames
from vlmdemo.evals.batches.reading.cell_values import parse_text
from vlmdemo.evals.batches.reading.sheets import Number

# An option's number, which pandas may write as 2.0
_INDEX = re.compile(r"(\d\d?)(?:\.0)?")
# An option's letter, perhaps with its text: (B) or B. or B) blue
_LETTERED = re.compile(r"\(?([A-Z])[.):](?: (.*))?", re.DOTALL)


def parse_option_or_hint(cell: Any) -> str:
    """Return a cell's text. MMBench's Parquet files have "nan" for a blank, as pandas writes it."""
    text = parse_text(cell)
    return "" if text == "nan" else text


def clean_options(texts: Sequence[str]) -> list[str]:
    """Return the options without a leading "A." or "(A)". A blank one stays unless it is last, to keep the letters."""
    count = max((number for number, text in enumerate(texts, 1) if text), default=0)
    lettered = zip(ascii_uppercase, texts[:count], strict=False)
    return [re.sub(rf"^\(?{letter}[.):] ", "", text) for letter, text in lettered]


def build_multiple_choice_prompt(hint: str, prompt: str, options: Sequence[str]) -> str:
    """Return the prompt with its hint and options. Options that it lists already are not listed again."""
    lines = [text for text in (hint, prompt) if text]
    lettered = [(letter, option) for letter, option in zip(ascii_uppercase, options, strict=False) if option]
    if not all(any(f"{letter}{mark} {option}" in prompt for mark in ".):") for letter, option in lettered):
        lines += [f"{letter}. {option}" for letter, option in lettered]
    lines.append("Answer with the option's letter.")
    return "\n".join(lines)


def are_option_texts(rows: Sequence[tuple[Any, list[str]]]) -> bool:
    """Tell whether the right answers spell their options out, so that "B" among them is a text and not a letter."""
    are_all_options = all(answer in options for answer, options in rows)
    return are_all_options and any(answer not in list(ascii_uppercase[: len(options)]) for answer, options in rows)


def find_first_index(
    rows: Sequence[tuple[Any, list[str]]], roles: Mapping[str, str], controls: ControlNames
) -> int | None:
    """Return the number from which the right answers count the options, or None if they are not such numbers.

    `rows` has each answer's cell with its options. `roles` has the heading of each role.
    """
    indices = [_parse_index(str(answer)) for answer, _ in rows]
    is_option_text = all(answer in options and not isinstance(answer, Number) for answer, options in rows)
    first_heading = roles.get("A", "")
    if is_option_text and first_heading != "a0":  # Such as "4", of "3", "4" and "5". NExT-QA's a0 always counts.
        return None
    counts = [len(options) for _, options in rows]
    if any(index is None or index > count for index, count in zip(indices, counts, strict=True)):
        return None
    can_start_at_0 = all(index != count for index, count in zip(indices, counts, strict=True))
    can_start_at_1 = 0 not in indices
    if can_start_at_0 != can_start_at_1:
        return 0 if can_start_at_0 else 1
    if can_start_at_0 and first_heading.endswith(("0", "1")):
        return int(first_heading[-1])
    ways = [controls.name_role(role, roles["expected"]) for role in ("index0", "index1")]
    raise UserError(
        "gives the right options as numbers, and does not show whether the first option is 0 or 1. "
        f"Choose {' or '.join(ways)}."
    )


def convert_to_letter(answer: str, options: list[str], first_index: int | None) -> str:
    """Return the letter of the option that a right answer stands for, or else the answer."""
    letters = ascii_uppercase[: len(options)]
    if first_index is not None and options:
        index = _parse_index(answer)
        if index is None or not 0 <= index - first_index < len(options):
            raise UserError(f"its right answer {answer!r} is no option's number, counted from {first_index}.")
        return letters[index - first_index]
    if len(answer) == 1 and answer in letters:
        return answer
    if answer in options:
        return letters[options.index(answer)]
    lettered = _LETTERED.fullmatch(answer)
    if lettered and lettered[1] in letters and lettered[2] in (None, options[letters.index(lettered[1])]):
        return lettered[1]
    return answer


def _parse_index(text: str) -> int | None:
    match = _INDEX.fullmatch(text.strip())
    return int(match[1]) if match else None
