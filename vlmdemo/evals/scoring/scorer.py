"""All the scores of one answer, as a line of results holds them."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from vlmdemo.evals.scoring.amounts import as_amount
from vlmdemo.evals.scoring.metrics import METRICS, character_error_rate
from vlmdemo.evals.scoring.objects import parse_object, score_fields
from vlmdemo.evals.scoring.places import as_marks, match_marks
from vlmdemo.evals.scoring.values import rule_on
from vlmdemo.families.marks import Mark
from vlmdemo.media import Size

NAMES = ("correct", "given", "rule", "field_scores", "cer")


class ScoringContext(NamedTuple):
    """What a rule may need besides the reply's text."""

    question: str = ""
    options: Sequence[str] = ()  # of a multiple choice, from A on
    task: str | None = None
    marks: Sequence[Mark] = ()
    size: Size = (1, 1)


def score_answer(
    text: str, expected: Sequence[str], context: ScoringContext = ScoringContext(), metric: str | None = None
) -> dict[str, Any]:
    """The best over the right answers. A `metric` decides in place of the rules."""
    if metric:
        title, score = METRICS[metric]
        ruling: dict[str, Any] = {"correct": round(score(text, expected), 4), "given": "", "rule": title}
        ruling |= {"cer": round(character_error_rate(text, expected), 4)} if metric == "cer" else {}
    else:
        ruling = max(
            (_ruling(text, each, context) for each in dict.fromkeys(expected)), key=lambda each: each["correct"]
        )
    return ruling


def _ruling(text: str, wanted: str, context: ScoringContext) -> dict[str, Any]:
    if (true := as_marks(wanted)) is not None and context.task != "count":
        matched, marked, count = match_marks(context.marks, true, [context.size])
        f1 = 2 * matched / (marked + count) if marked + count else 1
        return {"correct": round(f1, 4), "given": f"{matched} of {count} found, {marked - matched} extra", "rule": "F1"}
    if (shape := parse_object(wanted)) and (scores := score_fields(text, shape)):
        rights = [each["right"] for each in scores]
        given = f"{sum(rights)} of {len(rights)} right"
        return {"correct": round(fmean(rights), 4), "given": given, "rule": "fields", "field_scores": scores}
    wanted = wanted if true is None else str(len(true))
    if context.task == "count" and context.marks and as_amount(wanted):
        text = str(len(context.marks))  # the text may be all coordinates
    right, given, rule = rule_on(text, wanted, context.question, context.options)
    return {"correct": int(right), "given": given[:200], "rule": rule}
