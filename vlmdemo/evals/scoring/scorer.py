"""Scores one answer, by the rule that fits what is expected or by a benchmark's metric."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from vlmdemo.engine.reasoning import remove_final_markers
from vlmdemo.evals.scoring.amounts import parse_amount
from vlmdemo.evals.scoring.dates import DateOrder
from vlmdemo.evals.scoring.metrics import METRICS, compute_character_error_rate
from vlmdemo.evals.scoring.objects import FieldScore, parse_object, score_fields
from vlmdemo.evals.scoring.places import match_marks, parse_places
from vlmdemo.evals.scoring.values import check_value
from vlmdemo.families.marks import Mark
from vlmdemo.media import Size

SCORE_KEYS = ("correct", "unsure", "given", "rule", "field_scores", "cer")  # What `score_answer` may return.

_DECIMALS = 4
_MAX_GIVEN_LENGTH = 200


class ScoringContext(NamedTuple):
    """What a rule may need besides the reply's text."""

    question: str = ""
    options: Sequence[str] = ()  # The options of a multiple-choice question, from A on.
    task: str | None = None
    marks: Sequence[Mark] = ()  # The boxes and points in the reply.
    size: Size = (1, 1)  # The picture's size, in the pixels that the marks are in.
    date_order: DateOrder | None = None  # How to read a date such as 09/01/2019, if known.


def score_answer(
    reply: str, expected: Sequence[str], context: ScoringContext = ScoringContext(), metric: str | None = None
) -> dict[str, Any]:
    """Return a result line's score, for whichever of the expected answers gives the best one.

    Its keys are `correct`, from 0 to 1; `unsure`, which is true if that is only a best guess; `given`, the answer that
    was taken from the reply; and `rule`, which names what decided. An object also gets `field_scores`, and the metric
    "cer" adds `cer`.
    """
    reply = remove_final_markers(reply)[1] or reply  # Results from earlier releases still have GLM's markers.
    if metric:
        return {"unsure": False} | _score_by_metric(reply, expected, metric)
    scores = [{"unsure": False} | _score_by_rule(reply, answer, context) for answer in dict.fromkeys(expected)]
    # A surely right answer beats a guess, but a reply is surely wrong only if it is so for every expected answer.
    return max(scores, key=lambda score: (score["correct"], score["unsure"] != (score["correct"] == 1)))


def _score_by_metric(reply: str, expected: Sequence[str], name: str) -> dict[str, Any]:
    metric = METRICS[name]
    score = {"correct": round(metric.compute(reply, expected), _DECIMALS), "given": "", "rule": metric.title}
    if name == "cer":
        score["cer"] = round(compute_character_error_rate(reply, expected), _DECIMALS)
    return score


def _score_by_rule(reply: str, expected: str, context: ScoringContext) -> dict[str, Any]:
    is_counting = context.task == "count"
    ground_truth = parse_places(expected)
    if ground_truth is not None and not is_counting:
        return _score_marks(ground_truth, context)

    expected_object = parse_object(expected)
    field_scores = score_fields(reply, expected_object, context.date_order) if expected_object else []
    if field_scores:
        return _sum_up_fields(field_scores)

    if ground_truth is not None:  # For counting, only the number of boxes or points matters.
        expected = str(len(ground_truth))
    if is_counting and context.marks and parse_amount(expected):
        reply = str(len(context.marks))  # A model that counts by pointing may write nothing but coordinates.
    check, rule = check_value(reply, expected, context.question, context.options, context.date_order)
    given = check.given[:_MAX_GIVEN_LENGTH]
    return {"correct": int(check.is_right), "unsure": not check.is_sure, "given": given, "rule": rule}


def _score_marks(ground_truth: Sequence[Mark], context: ScoringContext) -> dict[str, Any]:
    """Return the F1 score of the reply's boxes and points. Marking nothing where there is nothing is right."""
    matched, marked_count, true_count = match_marks(context.marks, ground_truth, sizes=[context.size])
    f1 = 2 * matched / (marked_count + true_count) if marked_count or true_count else 1
    given = f"{matched} of {true_count} found, {marked_count - matched} extra"
    return {"correct": round(f1, _DECIMALS), "given": given, "rule": "F1"}


def _sum_up_fields(field_scores: list[FieldScore]) -> dict[str, Any]:
    outcomes = [field_score["right"] for field_score in field_scores]
    return {
        "correct": round(fmean(outcomes), _DECIMALS),
        "unsure": any(field_score.get("unsure") for field_score in field_scores),
        "given": f"{sum(outcomes)} of {len(outcomes)} right",
        "rule": "fields",
        "field_scores": field_scores,
    }
