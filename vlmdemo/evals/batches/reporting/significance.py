"""Compares two columns' scores on the same questions: whether a lead is more than chance, and how large it may be.

The unit of chance is the question, since the fields of one document tend to be right or wrong together.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from vlmdemo.evals.batches.reporting.standings import Z_95, QuestionScore, compute_pooled_share

MIN_QUESTIONS = 6  # With fewer, even a column that wins every question does not pass the sign test.

_MAX_GROWTH_FACTOR = 200  # The search for the number of questions that would settle a close call ends here.
_MAX_EXACT_TEST_COUNT = 1000  # With more differing questions, the sign test uses the normal approximation.

Scores = Sequence[QuestionScore]  # Two that are compared have the same questions in the same order.


class HeadToHead(NamedTuple):
    """The numbers of questions on which one column scored higher than another, and lower."""

    wins: int
    losses: int


class _Gaps(NamedTuple):
    """The averages of how far one column is behind another on each question."""

    mean: float
    mean_square: float


def count_wins(scores: Scores, rival_scores: Scores) -> HeadToHead:
    gaps = [own.share - rival.share for own, rival in zip(scores, rival_scores, strict=True)]
    return HeadToHead(wins=sum(gap > 0 for gap in gaps), losses=sum(gap < 0 for gap in gaps))


def is_clearly_better(scores: Scores, rival_scores: Scores) -> bool:
    """Tell whether a column has the higher score, and wins more questions than chance would explain."""
    if compute_pooled_share(scores) <= compute_pooled_share(rival_scores):
        return False
    wins, losses = count_wins(scores, rival_scores)
    return _passes_sign_test(wins, losses)


def bound_shortfall(scores: Scores, rival_scores: Scores) -> float:
    """Return the most by which a column's true score may lie below its rival's: the upper end of a 95% interval.

    This is Bonett and Price's interval for paired proportions. It adds one question that each column wins outright, so
    that a few questions on which the two agree do not pass for proof that they are equal.
    """
    return _bound_mean_gap(_measure_gaps(scores, rival_scores), len(scores))


def count_questions_to_settle(scores: Scores, rival_scores: Scores, tolerance: float) -> int | None:
    """Return how many more questions with the same outcomes would settle a close call, or None if none would.

    It is settled once the lead is significant, or the rival's shortfall is bounded by the tolerance.
    """
    count = len(scores)
    wins, losses = count_wins(scores, rival_scores)
    has_lead = compute_pooled_share(scores) > compute_pooled_share(rival_scores)
    gaps = _measure_gaps(rival_scores, scores)
    for tenths in range(10, 10 * _MAX_GROWTH_FACTOR):
        factor = tenths / 10
        is_significant = has_lead and _passes_sign_test(wins * factor, losses * factor)
        if is_significant or _bound_mean_gap(gaps, count * factor) <= tolerance:
            return math.ceil(count * (tenths - 10) / 10)
    return None


def _measure_gaps(scores: Scores, rival_scores: Scores) -> _Gaps:
    own_parts = _split_pooled_share(scores)
    rival_parts = _split_pooled_share(rival_scores)
    gaps = [rival - own for own, rival in zip(own_parts, rival_parts, strict=True)]
    return _Gaps(mean=fmean(gaps), mean_square=fmean(gap**2 for gap in gaps))


def _bound_mean_gap(gaps: _Gaps, question_count: float) -> float:
    """Return the upper end of the interval, for so many questions with these gaps, and one each of 1 and -1."""
    count = question_count + 2
    mean = gaps.mean * question_count / count
    variance = (gaps.mean_square * question_count + 2) / count - mean**2
    return min(mean + Z_95 * math.sqrt(variance / count), 1)


def _split_pooled_share(scores: Scores) -> list[float]:
    """Return a value for each question, whose mean is the pooled share and whose spread gives its standard error.

    This is the usual linearization of a ratio. Where each question has one field, the values are the scores.
    """
    share = compute_pooled_share(scores)
    mean_total = sum(score.total for score in scores) / len(scores)
    return [share + (score.right - share * score.total) / mean_total for score in scores]


def _passes_sign_test(wins: float, losses: float) -> bool:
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
