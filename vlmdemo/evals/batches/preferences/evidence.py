"""Weighs the preferences between two columns, in a way that stays valid when it is checked after every vote.

A vote is a *lead* for a column: 1 if it won, -1 if it lost, and 0 for a tie. The evidence against a claim about the
mean lead is an e-value: what a gambler would own who began with 1 and staked a share of it against the claim on each
input. If the claim is true, the chance that this ever reaches N is at most 1/N (Ville's inequality). The money is split
among a few stakes, so that both slight and strong preferences show early.

Votes on one input, such as on several prompts for one picture, are not independent. So an input is one bet, on the mean
of its votes.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from copy import deepcopy
from statistics import fmean

ERROR_RATE = 0.05
LEAD_WORTH_HAVING = 0.3  # A preference of 65 to 35.

_STAKES = (0.2, 0.35, 0.45, 0.55, 0.75)  # A stake of 0.4 is the best one for a preference of 70 to 30.

# A bet cannot be changed once it is placed, but an input's mean changes with each further vote. So there is a gambler
# for each of these depths, who bets on an input when it has that many votes. They share the money by these weights.
_WEIGHTS_BY_DEPTH = {1: 0.9, 2: 0.04, 3: 0.03, 5: 0.02, 10: 0.01}


class Duel:
    """The votes between two columns, as leads of the first over the second. A `side` is 1 for the first, else -1."""

    def __init__(self) -> None:
        self._leads_by_input: dict[Hashable, list[int]] = {}
        self._mean_counts: Counter[float] = Counter()  # How many inputs have each mean lead.
        self._mean_counts_by_depth: dict[int, Counter[float]] = defaultdict(Counter)
        self._cached_evidence: dict[tuple[int, float], float] = {}
        self.vote_count = 0
        self.total_lead = 0.0  # The sum of the inputs' mean leads.

    @property
    def input_count(self) -> int:
        return len(self._leads_by_input)

    def add(self, input_id: Hashable, lead: int) -> None:
        leads = self._leads_by_input.setdefault(input_id, [])
        if leads:
            self._mean_counts[fmean(leads)] -= 1
            self.total_lead -= fmean(leads)
        leads.append(lead)
        mean = fmean(leads)
        self._mean_counts[mean] += 1
        self.total_lead += mean
        if len(leads) in _WEIGHTS_BY_DEPTH:
            self._mean_counts_by_depth[len(leads)][mean] += 1
        self.vote_count += 1
        self._cached_evidence.clear()

    def is_ahead(self, side: int, column_count: int) -> bool:
        """Tell whether this side is surely preferred. Any column could win by luck, so they share the error rate."""
        return self._weigh(side, above=0) >= math.log(column_count / ERROR_RATE)

    def is_not_far_behind(self, side: int) -> bool:
        """Tell whether the other side surely has no lead that is worth having."""
        return self._weigh(side, above=-LEAD_WORTH_HAVING) >= math.log(1 / ERROR_RATE)

    def count_wins_needed(self, side: int, column_count: int) -> int:
        """Return how many new inputs this side must win in a row to be surely preferred."""
        duel = deepcopy(self)
        while not duel.is_ahead(side, column_count):
            duel.add(object(), side)
        return duel.input_count - self.input_count

    def _weigh(self, side: int, above: float) -> float:
        """Return the logarithm of the evidence that this side's mean lead is greater than `above`."""
        if (side, above) not in self._cached_evidence:
            by_depth = [
                math.log(_WEIGHTS_BY_DEPTH[depth]) + _compute_log_wealth(mean_counts, side, above)
                for depth, mean_counts in self._mean_counts_by_depth.items()
            ]
            # All the votes must bear it out, or a column could win on each picture's first prompt alone.
            overall = _compute_log_wealth(self._mean_counts, side, above)
            self._cached_evidence[side, above] = min(max(by_depth, default=0), overall)
        return self._cached_evidence[side, above]


def count_inputs_for_winner(column_count: int) -> int:
    """Return the fewest inputs on which one of this many columns can win."""
    return Duel().count_wins_needed(1, column_count)


def _compute_log_wealth(mean_counts: Counter[float], side: int, above: float) -> float:
    """Return the logarithm of what 1 has become after a bet on each input that its lead is greater than `above`."""
    by_stake = [
        sum(count * math.log1p(stake * (side * mean - above)) for mean, count in mean_counts.items())
        for stake in _STAKES
    ]
    largest = max(by_stake)  # Taken out, so that thousands of votes cannot overflow.
    return largest + math.log(fmean([math.exp(wealth - largest) for wealth in by_stake]))
