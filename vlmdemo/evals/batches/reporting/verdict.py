"""Writes a batch's *verdict*: a few sentences on which column to use, as far as its questions can tell.

The verdict names the best column, and the cheapest one that is not significantly worse. Two columns are compared by
a sign test over the questions on which their scores differ.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from vlmdemo.core.units import format_money, plural
from vlmdemo.evals.batches.reporting.standings import Z_95, QuestionKey, Standing

_MIN_SAVING_FACTOR = 1.1  # A rival must be this much cheaper or faster to count. Less is within a run's noise.
_MAX_EXACT_TEST_COUNT = 1000  # With more differing questions, the sign test uses the normal approximation.
_MAX_GROWTH_FACTOR = 200  # The search for the number of questions that would settle a close call ends here.


class _HeadToHead(NamedTuple):
    """On how many questions one column scored higher than another, and on how many lower."""

    wins: int
    losses: int


def build_verdict(standings: Sequence[Standing]) -> str:
    """Return the verdict, or why there is none yet.

    If fewer than two columns have answers, it is empty, unless there are failed cells to report.
    """
    errors = [error for standing in standings for error in standing.unscored_errors]
    if errors:
        return (
            f"The verdict waits: {plural(len(errors), 'cell')} failed through no fault of the model's. "
            f"Mend that, and run the batch again. The first: {errors[0]}"
        )
    contenders = sorted((standing for standing in standings if standing.seconds), key=_get_seconds)
    if len(contenders) < 2:
        return ""
    fastest = contenders[0]
    if not any(standing.correct_by_question for standing in contenders):
        return f"Nothing was expected or graded, so there are no scores. The fastest was {fastest.title}."

    shared_questions = [
        question
        for question in fastest.correct_by_question
        if all(question in standing.correct_by_question for standing in contenders)
    ]
    if not shared_questions or any(standing.cell_count != fastest.cell_count for standing in standings):
        return "The columns have not all answered, or been graded on, the same questions yet."
    recommendation = _recommend([_restrict_to(standing, shared_questions) for standing in contenders])
    if any(len(standing.correct_by_question) > len(shared_questions) for standing in contenders):
        return f"On the {plural(len(shared_questions), 'question')} graded in every column: {recommendation}"
    return recommendation


def _restrict_to(standing: Standing, questions: Sequence[QuestionKey]) -> Standing:
    correct_by_question = {question: standing.correct_by_question[question] for question in questions}
    return standing._replace(correct_by_question=correct_by_question)


def _recommend(fastest_first: Sequence[Standing]) -> str:
    """Return the verdict on columns that were all scored on the same questions."""
    # "Cheap" means fast, unless every column costs money.
    compares_money = all(standing.cost_per_thousand for standing in fastest_first)
    get_price = _get_cost if compares_money else _get_seconds
    cheapest_first = sorted(fastest_first, key=get_price)
    best = max(cheapest_first, key=_compute_mean_score)
    if _compute_mean_score(best) == 0:
        return "No answer was right. Check the expected answers, or raise the budget."

    opening = f"Best on this set: {best.title}, {_describe_score_and_price(best)}."
    close_rivals = [
        standing for standing in cheapest_first if standing is not best and not _is_significantly_better(best, standing)
    ]
    if not close_rivals:
        return f"{opening} Its lead is more than chance."

    saving_factor = get_price(best) / get_price(close_rivals[0])
    if saving_factor >= _MIN_SAVING_FACTOR:
        rival = close_rivals[0]
        saving = f"{saving_factor:.1f} times as {'cheap' if compares_money else 'fast'}"
        comparison = (
            f"The cheapest that this set cannot tell from it is {rival.title}, "
            f"{_describe_score_and_price(rival)}: {saving}."
        )
    else:
        rival = max(close_rivals, key=_compute_mean_score)
        comparison = (
            f"Nothing cheaper comes close. This set cannot tell it from {rival.title}, with {_describe_score(rival)}."
        )
    return f"{opening} {comparison} {_describe_questions_needed(best, rival)}"


def _get_seconds(standing: Standing) -> float:
    return standing.seconds or 0


def _get_cost(standing: Standing) -> float:
    return standing.cost_per_thousand or 0


def _compute_mean_score(standing: Standing) -> float:
    return fmean(standing.correct_by_question.values())


def _describe_score_and_price(standing: Standing) -> str:
    description = f"with {_describe_score(standing)} at {standing.seconds:.1f} s an answer"
    if standing.cost_per_thousand is not None:
        description += f" and {format_money(standing.cost_per_thousand)} a thousand"
    return description


def _describe_score(standing: Standing) -> str:
    scores = standing.correct_by_question.values()
    if not standing.fields and all(score in (0, 1) for score in scores):
        return f"{sum(scores):.0f} of {len(scores)} right"
    mean = _compute_mean_score(standing)
    if standing.fields and not standing.has_grades:
        return f"{mean:.0%} of the fields right"
    return f"a score of {mean:.0%}"


def _compare(standing: Standing, rival: Standing) -> _HeadToHead:
    gaps = [score - rival.correct_by_question[question] for question, score in standing.correct_by_question.items()]
    return _HeadToHead(wins=sum(gap > 0 for gap in gaps), losses=sum(gap < 0 for gap in gaps))


def _is_significantly_better(standing: Standing, rival: Standing) -> bool:
    wins, losses = _compare(standing, rival)
    return _is_significant_lead(wins, losses)


def _is_significant_lead(wins: float, losses: float) -> bool:
    """Tell whether a two-sided sign test rejects chance at 5%. The counts may be fractions, from an extrapolation."""
    count = round(wins + losses)
    if count > _MAX_EXACT_TEST_COUNT:
        return wins - losses - 1 > Z_95 * math.sqrt(count)  # The 1 is the continuity correction.
    if wins <= losses:
        return False
    # The lead is significant if a fair coin, tossed `count` times, gives this few losses less than 1 time in 40 (2.5%).
    all_outcomes = 2**count
    as_extreme_outcomes = sum(math.comb(count, loss_count) for loss_count in range(round(losses) + 1))
    return 40 * as_extreme_outcomes < all_outcomes


def _describe_questions_needed(best: Standing, rival: Standing) -> str:
    """Say how many more questions would make the lead significant, if wins and losses kept coming at the same rate."""
    wins, losses = _compare(best, rival)
    if wins <= losses:
        return "They are level, so more questions like these may never part them."
    growth_factor = _find_growth_factor(wins, losses)
    if growth_factor is None:
        qualifier = "over"
        growth_factor = _MAX_GROWTH_FACTOR
    else:
        qualifier = "about"
    extra_questions = len(best.correct_by_question) * (growth_factor - 1)
    extra_count = math.ceil(round(extra_questions, 6))  # Without rounding, 18.000000001 would count as 19.
    return f"If the gap holds, {qualifier} {plural(extra_count, 'more question')} would settle it."


def _find_growth_factor(wins: int, losses: int) -> float | None:
    """Return the least factor, in steps of a tenth, by which both counts must grow to give a significant lead."""
    for tenths in range(1, 10 * _MAX_GROWTH_FACTOR):
        factor = 1 + tenths / 10
        if _is_significant_lead(wins * factor, losses * factor):
            return factor
    return None
