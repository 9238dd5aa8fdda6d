"""Each column's scores and costs over a batch."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from vlmdemo.chat.column import Column, make_titles
from vlmdemo.evals.batches.storage.results import Line, is_incomplete, visual_tokens

_SCORING_FACTS = (
    *("key", "column", "file", "prompt", "asked_page", "asked_region", "expected", "error", "grade"),
    *("correct", "field_scores", "cer", "seconds", "weights_bytes", "cost"),
)


class Score(NamedTuple):
    mean: float
    low: float
    high: float


class Standing(NamedTuple):
    title: str
    spec: str
    cells: int
    failed: int
    incomplete: int  # extractions that were cut
    waiting: list[str]  # the errors of cells that would be scored, and failed through no fault of the model's
    score: Score | None  # None where nothing was expected or graded
    right: dict[tuple[object, ...], float]  # `correct`, by question
    fields: dict[str, tuple[int, int]]  # how many of each were right, and of how many
    graded: bool  # whether a grade by hand overrides any rule
    error_rate: float | None  # of characters, where that is the metric
    seconds: float | None  # the mean for an answer
    visual_tokens: float | None
    weights_bytes: int | None
    cost: float | None  # of a thousand answers


def compute_wilson_interval(values: Sequence[float]) -> Score:
    """The 95% interval. For scores between 0 and 1, such as a share of fields, it errs on the wide side."""
    count, mean, z = len(values), fmean(values), 1.96
    middle = (mean + z**2 / (2 * count)) / (1 + z**2 / count)
    margin = z * math.sqrt(mean * (1 - mean) / count + z**2 / (4 * count**2)) / (1 + z**2 / count)
    return Score(mean, max(middle - margin, 0), min(middle + margin, 1))


def scoring_facts(line: Line) -> Line:
    """Return a line that has only what grades and `standing` read, and so takes a fraction of the memory."""
    facts = {name: line[name] for name in _SCORING_FACTS if name in line}
    if "text" in line:
        facts |= {"text": "", "visual_tokens": visual_tokens(line), "incomplete": is_incomplete(line)}
    return facts


def standings_of(lines: Sequence[Line], columns: Sequence[Column]) -> list[Standing]:
    return [
        standing(title, spec, [line for line in lines if line["column"] == spec])
        for title, spec in zip(make_titles(columns), (column.spec for column in columns), strict=True)
    ]


def standing(title: str, spec: str, lines: Sequence[Line]) -> Standing:
    """A question put to all of a document's pages counts once, with its best page."""
    questions, fields = defaultdict(list), defaultdict(list)
    for line in (line for line in lines if "correct" in line):
        questions[line["file"], line["asked_page"], line.get("asked_region"), line["prompt"]].append(line)
    best = {question: max(pages, key=lambda line: line["correct"]) for question, pages in questions.items()}
    for each in (each for line in best.values() for each in line.get("field_scores", ())):
        fields[re.sub(r"\[\d+\]", "[]", each["name"])].append(each["right"])
    values = [line["correct"] for line in best.values()]
    answered = [line for line in lines if "text" in line]
    rates = [line["cer"] for line in best.values() if "cer" in line]
    return Standing(
        title,
        spec,
        len(lines),
        len(lines) - len(answered),
        sum(map(is_incomplete, answered)),
        [line["error"] for line in lines if line["expected"] and "correct" not in line],
        compute_wilson_interval(values) if values else None,
        {question: line["correct"] for question, line in best.items()},
        {name: (sum(rights), len(rights)) for name, rights in fields.items()},
        any(line.get("grade", {}).get("right") is not None for line in lines),
        fmean(rates) if rates else None,
        fmean(line["seconds"] for line in answered) if answered else None,
        fmean(map(visual_tokens, answered)) if answered else None,
        answered[0]["weights_bytes"] if answered else None,
        1000 * fmean(costs) if (costs := [line["cost"] for line in answered if line.get("cost") is not None]) else None,
    )
