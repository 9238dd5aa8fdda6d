"""Measure how often voting names a winner among equal columns, and how many votes it takes to find a real one.

Usage: python scripts/simulate_votes.py [SHARE]

A simulated person votes on the pairs that the page would show, and stops as soon as the ranking is settled. The runs
are seeded. SHARE multiplies their number.

The manual's figures are for two columns on 200 inputs, and a person who never votes for a tie.
"""

import random
import sys
from collections import Counter
from collections.abc import Sequence
from statistics import median, quantiles
from typing import NamedTuple

from vlmdemo.evals.batches.preferences.pairs import Contest, Schedule
from vlmdemo.evals.batches.preferences.ranking import Outcome, Preference, Ranking
from vlmdemo.evals.batches.reporting.standings import QuestionKey


class Scenario(NamedTuple):
    name: str
    strengths: Sequence[float]  # A column of strength 7 is preferred to one of 3 on 70% of the inputs.
    run_count: int
    input_count: int = 200
    prompt_count: int = 1  # All the prompts on an input get the same vote, which is the worst dependence.
    tie_share: float = 0


class Run(NamedTuple):
    ranking: Ranking
    vote_count: int


SCENARIOS = (
    Scenario("2 equal", (1, 1), 600),
    Scenario("3 equal", (1, 1, 1), 100),
    Scenario("6 equal", (1,) * 6, 30),
    Scenario("2 equal above a weak third", (4, 4, 1), 100),
    Scenario("2 equal, 5 prompts on 30 inputs", (1, 1), 60, input_count=30, prompt_count=5),
    Scenario("2 equal, half ties", (1, 1), 60, tie_share=0.5),
    Scenario("70:30", (7, 3), 300),
    Scenario("90:10", (9, 1), 100),
    Scenario("70:30 over each of 2 others", (7, 3, 3), 60),
)


def simulate(scenario: Scenario) -> list[Run]:
    strengths = {f"column-{index}": strength for index, strength in enumerate(scenario.strengths)}
    texts = {
        QuestionKey((f"{number}.png",), None, None, f"Prompt {prompt}"): {spec: spec for spec in strengths}
        for number in range(scenario.input_count)
        for prompt in range(scenario.prompt_count)
    }
    schedule = Schedule(list(strengths), texts)
    return [
        _vote_until_settled(Contest(schedule), strengths, scenario.tie_share, random.Random(f"{scenario.name} {run}"))
        for run in range(scenario.run_count)
    ]


def _vote_until_settled(contest: Contest, strengths: dict[str, float], tie_share: float, rng: random.Random) -> Run:
    opinions: dict[object, Outcome] = {}
    vote_count = 0
    while not (ranking := contest.rank()).is_settled:
        [(question, left, right)] = contest.choose_pairings(ranking, 1)
        first, second = sorted((left, right))
        outcome: Outcome = "tie"
        if rng.random() >= tie_share:
            outcome = "first" if rng.random() < strengths[first] / (strengths[first] + strengths[second]) else "second"
        outcome = opinions.setdefault((question.files, first, second), outcome)
        contest.add(Preference(question, first, second, outcome))
        vote_count += 1
    return Run(ranking, vote_count)


def main() -> None:
    share = float(sys.argv[1]) if len(sys.argv) > 1 else 1
    for scenario in SCENARIOS:
        runs = simulate(scenario._replace(run_count=max(2, round(share * scenario.run_count))))
        endings = Counter(run.ranking.winner or run.ranking.conclusion for run in runs)
        vote_counts = [run.vote_count for run in runs]
        print(
            f"{scenario.name}: a winner in {sum(bool(run.ranking.winner) for run in runs)} of {len(runs)} runs;",
            f"median {median(vote_counts):.0f} votes, 90th percentile {quantiles(vote_counts, n=10)[-1]:.0f};",
            dict(sorted(endings.items())),
            flush=True,
        )


if __name__ == "__main__":
    main()
