"""Computes each column's *standing*: its score and its costs over a whole batch."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Literal, NamedTuple

from vlmdemo.chat.column import Column, make_titles
from vlmdemo.core.json_objects import walk_named_leaves
from vlmdemo.evals.batches.storage.grades import list_graded_fields
from vlmdemo.evals.batches.storage.results import (
    Line,
    get_visual_tokens,
    has_answer,
    is_conversion,
    is_incomplete,
    is_unsure,
    list_files,
)
from vlmdemo.evals.scoring.objects import parse_object
from vlmdemo.evals.scoring.places import parse_places

Z_95 = 1.96  # 95% of a normal distribution lies within this many standard deviations of its mean.

# The fields of a line that `compute_standing` and the grades read, apart from those that `slim_line` derives.
_QUESTION_FIELDS = ("key", "column", "file", "files", "page", "prompt", "asked_page", "asked_region", "expected")
_RESULT_FIELDS = ("error", "model_failed", "correct", "unsure", "field_scores", "metric", "cer", "compared")
_MODEL_FIELDS = ("source",)
_GRADER_FIELDS = ("grade", "judged")
_DOCUMENT_FIELDS = ("task", "reference", "table_score", "lost_numbers", "invented_numbers", "findings")
_COST_FIELDS = ("seconds", "weights_bytes", "cost", "prompt_tokens", "visual_tokens_estimated")
_LIST_INDEX = re.compile(r"\[\d+\]")  # The "[2]" of "items[2].price".


class Score(NamedTuple):
    """A mean score from 0 to 1, with its 95% confidence interval."""

    mean: float
    low: float
    high: float


class QuestionKey(NamedTuple):
    """Identifies a question in every column."""

    files: tuple[str, ...]
    page: int | None
    asked_region: str | None
    prompt: str


class QuestionScore(NamedTuple):
    """A column's score on one question. An extraction counts once for each of its fields."""

    right: float  # From 0 to `total`. For an unsure answer, this is the rule's best guess.
    total: int
    least_right: float  # What `right` would be if all that is unsure were graded wrong.
    most_right: float  # And if it were graded right.
    grader: Literal["rule", "judge", "person"] | None  # None if the model could not answer.

    @property
    def share(self) -> float:
        return self.right / self.total

    @property
    def is_unsure(self) -> bool:
        return self.least_right < self.most_right


class FieldTally(NamedTuple):
    right_count: int
    total_count: int


class PageCheck(NamedTuple):
    """What was found when a converted page was held against its reference."""

    reference: str  # Its kind, such as "text layer".
    lost_count: int  # Of numbers, like the next.
    invented_count: int
    table_score: float | None
    findings: Sequence[str]


class Standing(NamedTuple):
    """One column's results. A mean is None where there is nothing to average."""

    title: str
    spec: str
    cell_count: int
    failed: int  # The number of cells that have no answer.
    incomplete: int  # The number of extractions that were cut short.
    unsure: int  # The number of answers that the rule is unsure of, and that nobody has graded.
    unscored_errors: list[str]  # The errors, such as a missing file, that are no fault of the model's.
    inability: str  # Why the model could do none of what was asked, such as detecting. Otherwise it is empty.
    is_scored: bool  # Whether anything was expected or graded.
    metric: str | None
    score: Score | None  # None if no answer has a score.
    scores_by_question: dict[QuestionKey, QuestionScore]
    counts_best_pages: bool  # Whether an earlier release put a question with a right answer to each page in turn.
    fields: dict[str, FieldTally]  # By the field's name. All the items of a list count together, as "items[].price".
    character_error_rate: float | None  # It is known only if that is the metric.
    seconds: float | None  # The mean for an answer.
    visual_tokens: float | None  # The mean for an answer.
    are_tokens_estimated: bool  # Whether `visual_tokens` rests on a maker's published rule.
    prompt_tokens: float | None  # The mean for the answers that have a count.
    weights_bytes: int | None
    cost_per_thousand: float | None  # In dollars, for a thousand answers.
    is_conversion: bool  # Whether the task was to convert pages to Markdown.
    page_checks: dict[QuestionKey, PageCheck]  # For each converted page that had a reference.
    has_plain_answers: bool  # Whether any question that was scored asks for something other than fields.
    expects_places: bool  # Whether any right answer is a list of boxes or points.
    source: str | None  # What the model's name stands for, if it has an entry in the settings.

    @property
    def lost_numbers(self) -> int | None:
        """How many numbers the converted pages lost, or None if none was checked."""
        return sum(check.lost_count for check in self.page_checks.values()) if self.page_checks else None

    @property
    def invented_numbers(self) -> int | None:
        return sum(check.invented_count for check in self.page_checks.values()) if self.page_checks else None

    @property
    def table_score(self) -> float | None:
        """The mean over the pages whose reference has a table."""
        return _average([check.table_score for check in self.page_checks.values() if check.table_score is not None])


def compute_standings(lines: Sequence[Line], columns: Sequence[Column]) -> list[Standing]:
    standings = []
    for title, column in zip(make_titles(columns), columns, strict=True):
        spec = column.spec
        standings.append(compute_standing(title, spec, [line for line in lines if line["column"] == spec]))
    return standings


def compute_standing(title: str, spec: str, lines: Sequence[Line]) -> Standing:
    """Return the standing of the column that has these lines."""
    answers = [line for line in lines if has_answer(line)]
    has_scored_answer = any("correct" in line for line in answers)
    # A model that answered nothing has no score. One that failed only on some questions has those wrong.
    scored_lines = _pick_scored_lines(lines) if has_scored_answer else {}
    scores_by_question = {question: _score_question(line) for question, line in scored_lines.items()}
    is_unable = bool(lines) and all(line.get("model_failed") for line in lines)
    mean_cost = _average([line["cost"] for line in answers if line.get("cost") is not None])
    return Standing(
        title=title,
        spec=spec,
        cell_count=len(lines),
        failed=len(lines) - len(answers),
        incomplete=sum(is_incomplete(line) for line in answers),
        unsure=sum(is_unsure(line) for line in answers),
        unscored_errors=[line["error"] for line in lines if not has_answer(line) and not _is_models_failure(line)],
        inability=lines[0]["error"] if is_unable else "",
        is_scored=has_scored_answer or any(line["expected"] for line in lines),
        metric=lines[0].get("metric") if lines else None,
        score=_compute_score(list(scores_by_question.values())) if scores_by_question else None,
        scores_by_question=scores_by_question,
        counts_best_pages=any(_is_one_of_several_pages(line) for line in lines),
        fields=_tally_fields(scored_lines.values()),
        character_error_rate=_average([line["cer"] for line in scored_lines.values() if "cer" in line]),
        seconds=_average([line["seconds"] for line in answers]),
        visual_tokens=_average([get_visual_tokens(line) for line in answers]),
        are_tokens_estimated=any(line.get("visual_tokens_estimated") for line in answers),
        prompt_tokens=_average([line["prompt_tokens"] for line in answers if line.get("prompt_tokens")]),
        weights_bytes=answers[0]["weights_bytes"] if answers else None,
        cost_per_thousand=None if mean_cost is None else 1000 * mean_cost,
        is_conversion=any(is_conversion(line) for line in lines),
        page_checks={page: _read_page_check(line) for page, line in scored_lines.items() if line.get("reference")},
        has_plain_answers=any(
            not line.get("field_scores") and _count_expected_fields(line) == 1 for line in scored_lines.values()
        ),
        expects_places=any(parse_places(line["expected"][0]) for line in lines if line["expected"]),
        source=answers[0].get("source") if answers else None,
    )


def compute_pooled_share(scores: Sequence[QuestionScore]) -> float:
    """Return the share that is right of all the questions' fields together."""
    return math.fsum(score.right for score in scores) / sum(score.total for score in scores)


def compute_wilson_interval(scores: Sequence[float], weights: Sequence[int] | None = None) -> Score:
    """Return the weighted mean and Wilson's 95% interval.

    The interval is meant for scores of 0 or 1. For scores in between, such as a share of fields, it is too wide.
    """
    weights = weights or [1] * len(scores)
    count = sum(weights) ** 2 / sum(weight**2 for weight in weights)  # Kish's effective sample size.
    mean = fmean(scores, weights)
    denominator = 1 + Z_95**2 / count
    centre = (mean + Z_95**2 / (2 * count)) / denominator
    margin = Z_95 * math.sqrt(mean * (1 - mean) / count + Z_95**2 / (4 * count**2)) / denominator
    return Score(mean, low=max(centre - margin, 0), high=min(centre + margin, 1))


def slim_line(line: Line) -> Line:
    """Return a copy with only what a standing and a grade need, which takes a fraction of the memory."""
    names = _QUESTION_FIELDS + _RESULT_FIELDS + _GRADER_FIELDS + _DOCUMENT_FIELDS + _COST_FIELDS + _MODEL_FIELDS
    slim = {name: line[name] for name in names if name in line}
    if has_answer(line):
        slim["text"] = ""  # The field's presence marks the line as an answer.
        slim["visual_tokens"] = get_visual_tokens(line)
        slim["incomplete"] = is_incomplete(line)
    return slim


def _read_page_check(line: Line) -> PageCheck:
    return PageCheck(
        reference=line["reference"],
        lost_count=len(line["lost_numbers"]),
        invented_count=len(line["invented_numbers"]),
        table_score=line["table_score"],
        findings=line["findings"],
    )


def _compute_score(scores: Sequence[QuestionScore]) -> Score:
    return compute_wilson_interval([score.share for score in scores], weights=[score.total for score in scores])


def _is_models_failure(line: Line) -> bool:
    return not has_answer(line) and (bool(line.get("model_failed")) or "correct" in line)


def _is_one_of_several_pages(line: Line) -> bool:
    """Tell whether the line has one page's answer, though what is expected is true of the whole document."""
    return bool(line["expected"] and line.get("page") and not line["asked_page"]) and not is_conversion(line)


def _pick_scored_lines(lines: Sequence[Line]) -> dict[QuestionKey, Line]:
    """Return the line that counts for each question. Of an earlier release's lines for each page, that is the best."""
    scored_lines: dict[QuestionKey, Line] = {}
    for line in lines:
        if "correct" not in line and not _is_models_failure(line):
            continue
        page = None if _is_one_of_several_pages(line) else line.get("page")
        question = QuestionKey(tuple(list_files(line)), page, line.get("asked_region"), line["prompt"])
        if question not in scored_lines or line.get("correct", 0) > scored_lines[question].get("correct", 0):
            scored_lines[question] = line
    return scored_lines


def _score_question(line: Line) -> QuestionScore:
    if not has_answer(line):
        return QuestionScore(right=0, total=_count_expected_fields(line), least_right=0, most_right=0, grader=None)
    fields = list_graded_fields(line)
    total = len(fields) or 1
    right = sum(field["right"] for field in fields) if fields else line["correct"]
    unsure_fields = [field for field in fields if field.get("unsure")]
    if not is_unsure(line):
        least_right, most_right = right, right
    elif unsure_fields:
        least_right = right - sum(field["right"] for field in unsure_fields)
        most_right = least_right + len(unsure_fields)
    else:
        least_right, most_right = 0, total
    if line.get("grade", {}).get("right") is not None:
        return QuestionScore(right, total, least_right, most_right, grader="person")
    return QuestionScore(right, total, least_right, most_right, grader="judge" if "judged" in line else "rule")


def _count_expected_fields(line: Line) -> int:
    """Return how many fields a cell would have counted for, had the model answered."""
    if not line["expected"] or line.get("metric") or is_conversion(line):
        return 1
    expected = line["expected"][0]
    expected_object = parse_object(expected) if parse_places(expected) is None else None
    return len(list(walk_named_leaves(expected_object))) if expected_object else 1


def _tally_fields(lines: Iterable[Line]) -> dict[str, FieldTally]:
    outcomes_by_field: dict[str, list[bool]] = defaultdict(list)
    for line in lines:
        # A grade on the whole answer does not say which of its fields was wrong.
        has_graded_fields = "fields" in line.get("grade", {})
        for field_score in list_graded_fields(line) if has_graded_fields else line.get("field_scores", ()):
            name = _LIST_INDEX.sub("[]", field_score["name"])
            outcomes_by_field[name].append(field_score["right"])
    return {name: FieldTally(sum(outcomes), len(outcomes)) for name, outcomes in outcomes_by_field.items()}


def _average(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
