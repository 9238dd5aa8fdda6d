"""Bradley-Terry ratings on the Elo scale, for the arena, for a person's votes on a batch, and for a judge's.

A contestant's strength is on the scale of log odds: it beats another with the probability sigmoid(its strength - the
other's strength).

A normal prior keeps the strength of a contestant with no losses finite, and the intervals come from the posterior's
curvature. So a few votes give wide intervals, where a bootstrap would give none.
"""

import math
from typing import NamedTuple

import numpy as np

_ELO_PER_LOG_ODDS = 400 / math.log(10)
_MEAN_ELO = 1000
_PRIOR_DEVIATION_ELO = 350
_Z_95 = 1.96  # A 95% interval reaches this many standard deviations to each side.
_MAX_NEWTON_STEPS = 200
_CONVERGED_STEP = 1e-9


class FittedRating(NamedTuple):
    rating: float
    margin: float  # Half the width of the 95% interval.
    rank: int  # 1, plus the number of contestants that are surely better.


def fit_ratings(wins: np.ndarray) -> list[FittedRating]:
    """Return each contestant's rating, from the matrix in which [i, j] is how many games i won against j."""
    strength, covariance = _fit_strengths(wins)
    ratings = _MEAN_ELO + _ELO_PER_LOG_ODDS * strength
    margins = _Z_95 * _ELO_PER_LOG_ODDS * np.sqrt(covariance.diagonal().clip(min=0))
    ranks = _compute_ranks(strength, covariance)
    return [FittedRating(*row) for row in zip(ratings.tolist(), margins.tolist(), ranks.tolist(), strict=True)]


def _fit_strengths(wins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the likeliest strengths and their covariance, by Newton's method. Both are relative to the mean of all."""
    count = len(wins)
    games = wins + wins.T
    prior_information = (_ELO_PER_LOG_ODDS / _PRIOR_DEVIATION_ELO) ** 2  # The inverse of the prior's variance.
    strength = np.zeros(count)
    for _ in range(_MAX_NEWTON_STEPS):
        win_probability = 1 / (1 + np.exp(strength - strength[:, None]))  # [i, j] is the chance that i beats j.
        gradient = (wins - games * win_probability).sum(axis=1) - prior_information * strength
        pair_information = games * win_probability * (1 - win_probability)
        curvature = np.diag(pair_information.sum(axis=1) + prior_information) - pair_information
        step = np.linalg.solve(curvature, gradient)
        largest_change = np.abs(step).max()
        strength += step / max(1, largest_change)  # No strength moves by more than 1 in a step.
        if largest_change < _CONVERGED_STEP:
            break
    centring = np.eye(count) - 1 / count  # This matrix subtracts the mean.
    return centring @ strength, centring @ np.linalg.inv(curvature) @ centring


def _compute_ranks(strength: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Return for each contestant 1 plus the number of others that lead it by more than the 95% margin."""
    variance = covariance.diagonal()
    lead = strength - strength[:, None]  # [i, j] is how far j is ahead of i.
    lead_variance = variance + variance[:, None] - 2 * covariance + 1e-12  # Rounding must not take it below 0.
    is_surely_ahead = lead > _Z_95 * np.sqrt(lead_variance)
    return 1 + is_surely_ahead.sum(axis=1)
