"""Rates the arena's contestants from its blind votes.

A contestant is a model together with the settings that it answered with.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from vlmdemo.core.options import OPTIONS, sort_options
from vlmdemo.engine.checkpoints import short_name
from vlmdemo.evals.arena.votes import Vote
from vlmdemo.evals.bradley_terry import fit_ratings
from vlmdemo.views.summary import format_precision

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
    budget = "full detail" if column["budget"] in ("released", None) else f"budget {column['budget']}"
    words = [format_precision(column["precision"]), budget]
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
    ratings = []
    for contestant, fitted, outcomes in zip(contestants, fit_ratings(wins), outcome_counts, strict=True):
        rating = Rating(
            name=f"{short_name(contestant.model)}, {contestant.settings}",
            rating=fitted.rating,
            margin=fitted.margin,
            rank=fitted.rank,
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
