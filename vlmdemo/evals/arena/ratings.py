"""Bradley-Terry ratings from blind votes, on the Elo scale.

A normal prior keeps a model with no losses finite, and the intervals come from the posterior's curvature. So few
votes give wide intervals, where a bootstrap would give none.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from vlmdemo.engine.checkpoints import short_name
from vlmdemo.evals.arena.votes import Vote
from vlmdemo.views.summary import show_precision

_ELO = 400 / math.log(10)  # points to a unit of log odds
_MEAN, _PRIOR_DEVIATION = 1000, 350

Contestant = tuple[str, str]  # a model, and its settings in words


class Rating(NamedTuple):
    name: str
    rating: float
    margin: float  # of the 95% interval
    rank: int  # 1, and one more for each that is surely better
    votes: int
    wins: int
    ties: int
    all_bad: int


def contestant(made: dict[str, Any]) -> Contestant:
    words = [show_precision(made["precision"]), f"budget {made['budget']}"]
    words += [f"{name} {made[name]:g}" for name in ("pruning", "temperature") if made[name]]
    words += [f"top-p {made['top_p']:g}"] if made["temperature"] and made["top_p"] < 1 else []
    # Older votes have none of these.
    words += [f"top-k {made['top_k']}"] if made["temperature"] and made.get("top_k") else []
    words += [f"presence penalty {made['presence_penalty']:g}"] if made.get("presence_penalty") else []
    words += [name for name in ("trim", "closer") if made.get(name)]
    words += [f"prompt {made['prompts']}"] if made.get("prompts") else []
    words += [f"from {made['source']}"] if made.get("source") else []  # a name may be given to another model
    return made["model"], ", ".join(words)


def compute_ratings(votes: Sequence[Vote]) -> list[Rating]:
    """Best first."""
    names = sorted({contestant(made) for vote in votes for made in vote["columns"]})
    if not names:
        return []
    wins, counts = np.zeros((len(names), len(names))), [Counter[str]() for _ in names]
    for vote in votes:
        numbers = [names.index(contestant(made)) for made in vote["columns"]]
        for winner, loser, weight in _games(len(numbers), vote["winner"]):
            wins[numbers[winner], numbers[loser]] += weight
        for at, number in enumerate(numbers):
            counts[number]["lost" if vote["winner"] not in (None, at) else vote["outcome"]] += 1
    np.fill_diagonal(wins, 0)
    strength, covariance = _fit(wins)
    variance = covariance.diagonal()
    surely_behind = strength - strength[:, None] > 1.96 * np.sqrt(variance + variance[:, None] - 2 * covariance + 1e-12)
    found = [
        Rating(
            f"{short_name(model)}, {settings}",
            _MEAN + _ELO * float(strength[at]),
            1.96 * _ELO * math.sqrt(max(variance[at], 0)),
            1 + int(surely_behind[at].sum()),
            count.total(),
            count["better"],
            count["tie"],
            count["all_bad"],
        )
        for at, ((model, settings), count) in enumerate(zip(names, counts, strict=True))
    ]
    return sorted(found, key=lambda each: -each.rating)


def _games(count: int, winner: int | None) -> Iterator[tuple[int, int, float]]:
    """A vote weighs one game, however many columns it had. Nothing is known of how the losers compare."""
    pairs = [pair for pair in combinations(range(count), 2) if winner is None or winner in pair]
    for one, other in pairs:
        share = 0.5 if winner is None else float(winner == one)
        yield one, other, share / len(pairs)
        yield other, one, (1 - share) / len(pairs)


def _fit(wins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By Newton's method. Both results are relative to the mean of all."""
    count, games, prior = len(wins), wins + wins.T, (_ELO / _PRIOR_DEVIATION) ** 2
    strength = np.zeros(count)
    for _ in range(200):
        chance = 1 / (1 + np.exp(strength - strength[:, None]))
        weights = games * chance * (1 - chance)
        curvature = np.diag(weights.sum(1) + prior) - weights
        step = np.linalg.solve(curvature, (wins - games * chance).sum(1) - prior * strength)
        strength += step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-9:
            break
    centring = np.eye(count) - 1 / count
    return centring @ strength, centring @ np.linalg.inv(curvature) @ centring
