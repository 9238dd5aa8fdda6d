"""Measure how far our score `correct` agrees with a benchmark's own marking.

Usage: python scripts/check_scores.py FILE

FILE is JSONL with `model`, `text`, `options`, `expected`, the benchmark's `correct`, and perhaps `question`.

The manual's 1,915 answers are Gemini Pro's published ones to MATH-V: 983 short ones, and 932 that reason step by step.
The rules were tuned on them. They agree with the benchmark on 99.8% and 99.5%, and are unsure of 0.8% and 9.9%.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from vlmdemo.evals.scoring.scorer import ScoringContext, score_answer


class Scores(NamedTuple):
    """The two scores of one answer, each from 0 to 1, and whether ours is a guess."""

    benchmark: float
    ours: float
    is_unsure: bool


def score_file(path: Path) -> dict[str, list[Scores]]:
    """Return the scores of every answer in the file, by model."""
    scores_by_model = defaultdict(list)
    for line in path.read_text(encoding="utf-8").splitlines():
        record = json.loads(line)
        context = ScoringContext(record.get("question", ""), options=record["options"])
        score = score_answer(record["text"], [str(record["expected"])], context)
        scores_by_model[record["model"]].append(Scores(record["correct"], score["correct"], score["unsure"]))
    return scores_by_model


def main() -> None:
    for model, scores in score_file(Path(sys.argv[1])).items():
        benchmark = fmean(score.benchmark for score in scores)
        ours = fmean(score.ours for score in scores)
        agreement = fmean(score.ours == score.benchmark for score in scores)
        shares = f"benchmark {benchmark:.1%}, correct {ours:.1%}, agreement {agreement:.1%}"
        unsure = fmean(score.is_unsure for score in scores)
        sure_disagreements = sum(score.ours != score.benchmark and not score.is_unsure for score in scores)
        print(f"{model}: {len(scores)} answers, {shares}, unsure {unsure:.1%}, {sure_disagreements} sure disagreements")


if __name__ == "__main__":
    main()
