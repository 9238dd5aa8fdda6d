"""Rates columns by preferences between their answers, and decides whether one has won.

A column wins when it is surely preferred to each of the others, head to head. The ratings only order the columns: their
intervals hold for one look, while the decision holds however often it is checked (see `evidence`).
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from itertools import combinations
from typing import Literal, NamedTuple

import numpy as np

from vlmdemo.evals.batches.preferences.evidence import Duel
from vlmdemo.evals.batches.reporting.standings import QuestionKey
from vlmdemo.evals.batches.storage.results import Line, list_files
from vlmdemo.evals.bradley_terry import fit_ratings

Outcome = Literal["first", "second", "tie", "both_bad"]
ColumnPair = frozenset[str]  # The specs of two columns.

# "close" means that the best columns differ by nothing worth having, "no_pairs" that the pairs ran out before it was
# clear, and "circle" that each column is surely beaten by another.
Conclusion = Literal["open", "winner", "close", "no_pairs", "circle"]

_LEADS = {"first": 1, "second": -1, "tie": 0, "both_bad": 0}


class Preference(NamedTuple):
    """Says which of two columns, given by their specs, answered a question better."""

    question: QuestionKey
    first: str
    second: str
    outcome: Outcome


class RankedColumn(NamedTuple):
    spec: str
    rating: float  # On the Elo scale, where the columns' mean is 1000.
    margin: float  # Half the width of the 95% interval.
    wins: int
    games: int
    ties: int
    both_bad: int

    @property
    def interval(self) -> tuple[float, float]:
        return self.rating - self.margin, self.rating + self.margin

    @property
    def losses(self) -> int:
        return self.games - self.wins - self.ties - self.both_bad


class Ranking(NamedTuple):
    rows: list[RankedColumn]  # The best rating comes first.
    winner: str | None
    conclusion: Conclusion
    open_pairs: tuple[ColumnPair, ...] = ()  # The pairs of columns on which a conclusion still waits.

    @property
    def is_settled(self) -> bool:
        return self.conclusion != "open"

    @property
    def leader(self) -> RankedColumn | None:
        """The column that alone has the best rating and won more pairs than it lost. Its lead may be luck."""
        if len(self.rows) < 2:
            return None
        best, second = self.rows[:2]
        return best if round(best.rating - second.rating, 6) > 0 and best.wins > best.losses else None


def identify_question(line: Line) -> QuestionKey:
    """Return what a result line has in common with the other columns' lines for the same question."""
    return QuestionKey(tuple(list_files(line)), line.get("page"), line.get("asked_region"), line["prompt"])


def identify_input(question: QuestionKey) -> Hashable:
    """Return what all questions on the same picture, page or clip have in common."""
    return question.files, question.page


def rank_columns(
    specs: Sequence[str], preferences: Iterable[Preference], exhausted: Collection[ColumnPair] = ()
) -> Ranking:
    """Return the ranking of these columns. `exhausted` are the pairs of them with no answers left to compare."""
    tally = Tally(specs)
    for preference in preferences:
        tally.add(preference)
    return tally.rank(exhausted)


class Tally:
    """Adds up preferences one at a time."""

    def __init__(self, specs: Sequence[str]) -> None:
        self._specs = list(dict.fromkeys(specs))
        self._duels = {frozenset(pair): Duel() for pair in combinations(self._specs, 2)}
        self._outcome_counts: dict[str, Counter[str]] = {spec: Counter() for spec in self._specs}

    def add(self, preference: Preference) -> None:
        """Count a preference, unless it is about a column that is not ranked."""
        question, first, second, outcome = preference
        if frozenset((first, second)) not in self._duels:
            return
        duel, side = self._get_duel(first, second)
        duel.add(identify_input(question), side * _LEADS[outcome])
        for spec, winning_outcome in ((first, "first"), (second, "second")):
            self._outcome_counts[spec]["win" if outcome == winning_outcome else outcome] += 1

    def count_votes(self, pair: ColumnPair) -> int:
        return self._duels[pair].vote_count

    def count_votes_for_winner(self) -> int:
        """Return the fewest further votes, on new inputs, after which a column could have won."""
        counts = []
        for spec in self._specs:
            duels = [self._get_duel(spec, rival) for rival in self._specs if rival != spec]
            counts.append(sum(duel.count_wins_needed(side, len(self._specs)) for duel, side in duels))
        return min(counts, default=0)

    def rank(self, exhausted: Collection[ColumnPair] = ()) -> Ranking:
        rows = self._rate()
        if len(rows) < 2:
            return Ranking(rows, None, "no_pairs")
        specs = [row.spec for row in rows]
        unbeaten = [spec for spec in specs if not any(self._beats(rival, spec) for rival in specs if rival != spec)]
        if not unbeaten:
            return Ranking(rows, None, "circle")

        pairs_to_settle = []
        for spec in unbeaten:
            rivals = [rival for rival in specs if rival != spec and not self._beats(spec, rival)]
            if not rivals:
                return Ranking(rows, spec, "winner")
            undecided = self._list_undecided_pairs(spec, rivals, exhausted)
            if not undecided:
                is_close = any(self._are_close(spec, rival) for rival in rivals)
                is_near_top = all(self._is_not_far_behind(spec, rival) for rival in rivals)
                return Ranking(rows, None, "close" if is_close and is_near_top else "no_pairs")
            pairs_to_settle.append(undecided)
        return Ranking(rows, None, "open", tuple(pairs_to_settle[0]))

    def _list_undecided_pairs(
        self, spec: str, rivals: Sequence[str], exhausted: Collection[ColumnPair]
    ) -> list[ColumnPair]:
        """Return the pairs that need more votes to settle this column's place. It has not beaten any of `rivals`."""
        contested = [
            rival for rival in rivals if frozenset((spec, rival)) not in exhausted and not self._are_close(spec, rival)
        ]
        if len(contested) < len(rivals):
            # It has an equal, so it will not win. All that is left to know is whether any other is much better.
            contested = [rival for rival in contested if not self._is_not_far_behind(spec, rival)]
        return [frozenset((spec, rival)) for rival in contested]

    def _rate(self) -> list[RankedColumn]:
        """Return the rows, best first. Between two columns, all the votes on one input weigh as much as one game."""
        if not self._specs:
            return []
        wins = np.zeros((len(self._specs), len(self._specs)))
        for (i, first), (j, second) in combinations(enumerate(self._specs), 2):
            duel, side = self._get_duel(first, second)
            wins[i, j] = (duel.input_count + side * duel.total_lead) / 2
            wins[j, i] = duel.input_count - wins[i, j]
        rows = []
        for spec, fitted in zip(self._specs, fit_ratings(wins), strict=True):
            counts = self._outcome_counts[spec]
            row = RankedColumn(
                spec=spec,
                rating=fitted.rating,
                margin=fitted.margin,
                wins=counts["win"],
                games=counts.total(),
                ties=counts["tie"],
                both_bad=counts["both_bad"],
            )
            rows.append(row)
        return sorted(rows, key=lambda row: -round(row.rating, 6))  # Equal columns keep their order.

    def _get_duel(self, spec: str, rival: str) -> tuple[Duel, int]:
        """Return the duel of two columns, and the side that `spec` has in it."""
        return self._duels[frozenset((spec, rival))], 1 if spec < rival else -1

    def _beats(self, spec: str, rival: str) -> bool:
        duel, side = self._get_duel(spec, rival)
        return duel.is_ahead(side, len(self._specs))

    def _is_not_far_behind(self, spec: str, rival: str) -> bool:
        duel, side = self._get_duel(spec, rival)
        return duel.is_not_far_behind(side)

    def _are_close(self, spec: str, rival: str) -> bool:
        return self._is_not_far_behind(spec, rival) and self._is_not_far_behind(rival, spec)
