"""Bradley-Terry ratings from blind votes, on the Elo scale.

A contestant is a model together with the settings that it answered with. Its strength is on the scale of log odds:
it beats another with the probability sigmoid(its strength - the other's strength).

A normal prior keeps the strength of a contestant with no losses finite, and the intervals come from the posterior's
curvature. So a few votes give wide intervals, where a bootstrap would give none.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from vlmdemo.core.options import OPTIONS, sort_options
from vlmdemo.engine.checkpoints import short_name
from vlmdemo.evals.arena.votes import Vote
from vlmdemo.views.summary import format_precision

_ELO_PER_LOG_ODDS = 400 / math.log(10)
_MEAN_ELO = 1000
_PRIOR_DEVIATION_ELO = 350
_Z_95 = 1.96  # A 95% interval reaches this many standard deviations to each side.
_MAX_NEWTON_STEPS = 200
_CONVERGED_STEP = 1e-9

# The numbers and switches that tell contestants apart. The seed and the answer length do not.
_IDENTIFYING_OPTIONS = sort_options(
    [
        option
        for option in OPTIONS
        if (option.is_number or option.is_switch) and option.name not in ("seed", "max_new_tokens")
    ],
    first=("pruning",),
)


class Contestant(NamedTuple):
    model: str
    settings: str  # In words, such as "4-bit, budget 320, trim".


class Rating(NamedTuple):
    name: str
    rating: float
    margin: float  # Half the width of the 95% interval.
    rank: int  # 1, plus the number of contestants that are surely better.
    votes: int
    wins: int
    ties: int
    all_bad: int


def identify_contestant(column: dict[str, Any]) -> Contestant:
    """Return the contestant behind one column of a stored vote.

    Only options that had an effect are named. That way, adding an option to the app does not split a contestant into
    one with the old votes and one with the new.
    """
    words = [format_precision(column["precision"]), f"budget {column['budget']}"]
    for option in _IDENTIFYING_OPTIONS:
        value = column.get(option.stored_name)
        if not option.has_effect(value, column["temperature"]):
            continue
        if option.is_switch:
            words.append(option.name)
        elif option.value_type is float:
            words.append(f"{option.label.lower()} {value:g}")
        else:
            words.append(f"{option.label.lower()} {value}")
    if column.get("box_format"):  # It decides where the marks that are voted on are drawn.
        words.append(f"boxes {column['box_format']}")
    prompts_digest = column.get("prompts")
    if prompts_digest:
        words.append(f"prompt {prompts_digest}")
    if column.get("source"):  # A name in the settings file may later be given to another model.
        words.append(f"from {column['source']}")
    return Contestant(column["model"], ", ".join(words))


def compute_ratings(votes: Sequence[Vote]) -> list[Rating]:
    """Return the rating of every contestant in the votes, best first."""
    contestants = sorted({identify_contestant(column) for vote in votes for column in vote["columns"]})
    if not contestants:
        return []
    wins, outcome_counts = _tally(votes, contestants)
    strength, covariance = _fit_strengths(wins)
    ranks = _compute_ranks(strength, covariance)
    ratings = []
    for index, contestant in enumerate(contestants):
        deviation = math.sqrt(max(covariance[index, index], 0))
        outcomes = outcome_counts[index]
        rating = Rating(
            name=f"{short_name(contestant.model)}, {contestant.settings}",
            rating=_MEAN_ELO + _ELO_PER_LOG_ODDS * float(strength[index]),
            margin=_Z_95 * _ELO_PER_LOG_ODDS * deviation,
            rank=int(ranks[index]),
            votes=outcomes.total(),
            wins=outcomes["better"],
            ties=outcomes["tie"],
            all_bad=outcomes["all_bad"],
        )
        ratings.append(rating)
    return sorted(ratings, key=lambda rating: -rating.rating)


def _tally(votes: Sequence[Vote], contestants: Sequence[Contestant]) -> tuple[np.ndarray, list[Counter[str]]]:
    """Return the matrix in which [i, j] is how many games i won against j, and each contestant's count of outcomes."""
    wins = np.zeros((len(contestants), len(contestants)))
    outcome_counts: list[Counter[str]] = [Counter() for _ in contestants]
    for vote in votes:
        indices = [contestants.index(identify_contestant(column)) for column in vote["columns"]]
        for winner, loser, weight in _split_into_games(len(indices), vote["winner"]):
            wins[indices[winner], indices[loser]] += weight
        for position, index in enumerate(indices):
            has_lost = vote["winner"] is not None and vote["winner"] != position
            outcome_counts[index]["lost" if has_lost else vote["outcome"]] += 1
    np.fill_diagonal(wins, 0)  # Two columns of a vote may be one contestant, which cannot beat itself.
    return wins, outcome_counts


def _split_into_games(column_count: int, winner: int | None) -> Iterator[tuple[int, int, float]]:
    """Yield a vote as games between two columns: the winner's position, the loser's, and the game's weight.

    The weights add up to 1, however many columns there were. A vote says nothing of how its losers compare. With no
    winner, each pair draws, which counts as half a win for each.
    """
    pairs = [pair for pair in combinations(range(column_count), 2) if winner is None or winner in pair]
    for first, second in pairs:
        first_score = 0.5 if winner is None else float(winner == first)
        yield first, second, first_score / len(pairs)
        yield second, first, (1 - first_score) / len(pairs)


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
