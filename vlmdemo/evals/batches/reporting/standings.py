"""Computes each column's *standing*: its score and its costs over a whole batch."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from vlmdemo.chat.column import Column, make_titles
from vlmdemo.evals.batches.storage.results import Line, get_visual_tokens, has_answer, is_incomplete

Z_95 = 1.96  # 95% of a normal distribution lies within this many standard deviations of its mean.

# The fields of a line that `compute_standing` and the grades read, apart from those that `slim_line` derives.
_QUESTION_FIELDS = ("key", "column", "file", "prompt", "asked_page", "asked_region", "expected")
_RESULT_FIELDS = ("error", "grade", "correct", "field_scores", "cer", "seconds", "weights_bytes", "cost")
_TOKEN_FIELDS = ("prompt_tokens", "visual_tokens_estimated")
_LIST_INDEX = re.compile(r"\[\d+\]")  # The "[2]" of "items[2].price".


class Score(NamedTuple):
    """A mean score from 0 to 1, with its 95% confidence interval."""

    mean: float
    low: float
    high: float


class QuestionKey(NamedTuple):
    """Identifies a question in every column. One that is put to all of a document's pages has no `asked_page`."""

    file: str
    asked_page: int | None
    asked_region: str | None
    prompt: str


class FieldTally(NamedTuple):
    right_count: int
    total_count: int


class Standing(NamedTuple):
    """One column's results. A mean is None where there is nothing to average."""

    title: str
    spec: str
    cell_count: int
    failed: int  # The number of cells that have no answer.
    incomplete: int  # The number of extractions that were cut short.
    unscored_errors: list[str]  # The errors, such as a missing file, that kept a cell from being scored.
    score: Score | None  # None if nothing was expected or graded.
    correct_by_question: dict[QuestionKey, float]
    fields: dict[str, FieldTally]  # By the field's name. All the items of a list count together, as "items[].price".
    has_grades: bool  # Whether a grade by hand overrides the rule anywhere.
    character_error_rate: float | None  # It is known only if that is the metric.
    seconds: float | None  # The mean for an answer.
    visual_tokens: float | None  # The mean for an answer.
    are_tokens_estimated: bool  # Whether `visual_tokens` rests on a maker's published rule.
    prompt_tokens: float | None  # The mean for the answers that have a count.
    weights_bytes: int | None
    cost_per_thousand: float | None  # In dollars, for a thousand answers.


def compute_standings(lines: Sequence[Line], columns: Sequence[Column]) -> list[Standing]:
    standings = []
    for title, column in zip(make_titles(columns), columns, strict=True):
        spec = column.spec
        standings.append(compute_standing(title, spec, [line for line in lines if line["column"] == spec]))
    return standings


def compute_standing(title: str, spec: str, lines: Sequence[Line]) -> Standing:
    """Return the standing of the column that has these lines."""
    best_lines = _pick_best_pages(lines)
    correct_by_question = {question: line["correct"] for question, line in best_lines.items()}
    answers = [line for line in lines if has_answer(line)]
    mean_cost = _average([line["cost"] for line in answers if line.get("cost") is not None])
    return Standing(
        title=title,
        spec=spec,
        cell_count=len(lines),
        failed=len(lines) - len(answers),
        incomplete=sum(is_incomplete(line) for line in answers),
        unscored_errors=[line["error"] for line in lines if line["expected"] and "correct" not in line],
        score=compute_wilson_interval(list(correct_by_question.values())) if correct_by_question else None,
        correct_by_question=correct_by_question,
        fields=_tally_fields(best_lines.values()),
        has_grades=any(line.get("grade", {}).get("right") is not None for line in lines),
        character_error_rate=_average([line["cer"] for line in best_lines.values() if "cer" in line]),
        seconds=_average([line["seconds"] for line in answers]),
        visual_tokens=_average([get_visual_tokens(line) for line in answers]),
        are_tokens_estimated=any(line.get("visual_tokens_estimated") for line in answers),
        prompt_tokens=_average([line["prompt_tokens"] for line in answers if line.get("prompt_tokens")]),
        weights_bytes=answers[0]["weights_bytes"] if answers else None,
        cost_per_thousand=None if mean_cost is None else 1000 * mean_cost,
    )


def compute_wilson_interval(scores: Sequence[float]) -> Score:
    """Return the mean and Wilson's 95% interval.

    The interval is meant for scores of 0 or 1. For scores in between, such as a share of fields, it is too wide.
    """
    count = len(scores)
    mean = fmean(scores)
    denominator = 1 + Z_95**2 / count
    centre = (mean + Z_95**2 / (2 * count)) / denominator
    margin = Z_95 * math.sqrt(mean * (1 - mean) / count + Z_95**2 / (4 * count**2)) / denominator
    return Score(mean, low=max(centre - margin, 0), high=min(centre + margin, 1))


def slim_line(line: Line) -> Line:
    """Return a copy with only what a standing and a grade need, which takes a fraction of the memory."""
    slim = {name: line[name] for name in _QUESTION_FIELDS + _RESULT_FIELDS + _TOKEN_FIELDS if name in line}
    if has_answer(line):
        slim["text"] = ""  # The field's presence marks the line as an answer.
        slim["visual_tokens"] = get_visual_tokens(line)
        slim["incomplete"] = is_incomplete(line)
    return slim


def _pick_best_pages(lines: Sequence[Line]) -> dict[QuestionKey, Line]:
    """Return one scored line for each question. If it was put to several pages, that is the best page's line."""
    best_lines: dict[QuestionKey, Line] = {}
    for line in lines:
        if "correct" not in line:
            continue
        question = QuestionKey(line["file"], line["asked_page"], line.get("asked_region"), line["prompt"])
        if question not in best_lines or line["correct"] > best_lines[question]["correct"]:
            best_lines[question] = line
    return best_lines


def _tally_fields(lines: Iterable[Line]) -> dict[str, FieldTally]:
    outcomes_by_field: dict[str, list[bool]] = defaultdict(list)
    for line in lines:
        for field_score in line.get("field_scores", ()):
            name = _LIST_INDEX.sub("[]", field_score["name"])
            outcomes_by_field[name].append(field_score["right"])
    return {name: FieldTally(sum(outcomes), len(outcomes)) for name, outcomes in outcomes_by_field.items()}


def _average(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
