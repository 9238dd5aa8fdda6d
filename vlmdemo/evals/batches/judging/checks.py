"""Checks a judge: against itself, against the controls, and against the user's own votes.

The thresholds were chosen and not measured. They are tested with stand-in judges that are fair, biased to the first
answer, biased to length, and always tied. How often a judge chose the longer answer is reported but fails none, since
the better answer may be the longer one.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from vlmdemo.evals.batches.preferences.ranking import Preference
from vlmdemo.evals.batches.reporting.standings import QuestionKey
from vlmdemo.evals.batches.storage.judgements import Choice, Docket, Judgement, Pair

_MIN_PAIRS = 8
_MIN_CONSISTENCY = 0.7  # A coin comes to 0.5.
_MIN_PADDED_CONTROLS = 3
_MIN_KNOWN_CONTROLS = 3  # Of right answers, and as many of wrong ones.
_MIN_KNOWN_ACCURACY = 0.85  # This allows one miss in eight.
_MIN_SHARED_VOTES = 5
_MIN_VOTE_AGREEMENT = 0.6

SWAPPED: dict[Choice, Choice] = {"first": "second", "second": "first", "tie": "tie"}

# "split" means that the two orders disagree.
PairOutcome = Choice | Literal["split"]


class JudgedPair(NamedTuple):
    pair: Pair
    judgements: tuple[Judgement, ...]  # In the pair's order, and swapped. Identical answers have none.

    @property
    def outcome(self) -> PairOutcome:
        if not self.judgements:
            return "tie"
        in_order, swapped = self.judgements
        return in_order.choice if in_order.choice == SWAPPED[swapped.choice] else "split"

    @property
    def is_won(self) -> bool:
        return self.outcome in ("first", "second")


class Share(NamedTuple):
    part: int
    total: int

    @property
    def fraction(self) -> float | None:
        return self.part / self.total if self.total else None

    def __str__(self) -> str:
        return f"{self.part:,} of {self.total:,}"


class Checks(NamedTuple):
    """A share with a total of 0 was not measured."""

    judged: Share  # The pairs that have both judgements, of those that need them.
    consistent: Share  # The pairs on which both orders agree.
    longer: Share  # Of the pairs that an answer won, those that the longer one did.
    padded: Share  # The controls that an answer won by being repeated.
    known: Share  # The controls with a known grade that it graded rightly.
    votes: Share  # Of the pairs for which both the judge and the user chose an answer, those where it was the same.
    failures: tuple[str, ...]  # A sentence for each reason not to trust the judge.


def collect_judged_pairs(docket: Docket, judgements: Mapping[str, Judgement]) -> list[JudgedPair]:
    """Return the pairs that lack no judgement. A failed call leaves its pair out, so it is never a vote."""
    whole_pairs = [pair for pair in docket.pairs if all(key in judgements for key in pair.keys)]
    return [JudgedPair(pair, tuple(judgements[key] for key in pair.keys)) for pair in whole_pairs]


def check_judge(docket: Docket, judged_pairs: Sequence[JudgedPair], votes: Sequence[Preference]) -> Checks:
    # Columns with the same answers share their calls, which are one piece of evidence about the judge.
    distinct = list({frozenset(judged.pair.keys): judged for judged in judged_pairs if judged.pair.keys}.values())
    needed_count = len({frozenset(pair.keys) for pair in docket.pairs if pair.keys and pair.kind != "padded"})
    real = [judged for judged in distinct if judged.pair.kind != "padded"]
    padded = [judged for judged in distinct if judged.pair.kind == "padded"]
    known = [judged for judged in judged_pairs if judged.pair.kind in ("right", "wrong")]
    won = [judged for judged in real if judged.pair.kind == "columns" and judged.is_won]
    uneven = [judged for judged in won if len(set(judged.pair.lengths)) > 1]
    checks = Checks(
        judged=Share(len(real), needed_count),
        consistent=_count([judged.outcome != "split" for judged in real]),
        longer=_count([_has_longer_won(judged) for judged in uneven]),
        padded=_count([judged.outcome == "second" for judged in padded]),
        known=_count([read_grade(judged) == (judged.pair.kind == "right") for judged in known]),
        votes=_compare_with_votes(judged_pairs, votes),
        failures=(),
    )
    if docket.has_labels:
        kinds = [judged.pair.kind for judged in known]
        is_checkable = min(kinds.count("right"), kinds.count("wrong")) >= _MIN_KNOWN_CONTROLS
    else:
        is_checkable = len(real) >= _MIN_PAIRS and len(padded) >= _MIN_PADDED_CONTROLS
    has_only_ties = not docket.has_labels and bool(real) and all(judged.outcome == "tie" for judged in real)
    return checks._replace(failures=_list_failures(checks, is_checkable, has_only_ties))


def read_grade(judged: JudgedPair) -> bool | None:
    """Return whether an answer that was held against the right one is right, or None if the judge left that open.

    A judge that prefers the answer to the label has not said that they are the same, nor that the answer is wrong.
    """
    return {"tie": True, "second": False}.get(judged.outcome)


def _list_failures(checks: Checks, is_checkable: bool, has_only_ties: bool) -> tuple[str, ...]:
    failures = []
    if 2 * checks.judged.part < checks.judged.total:
        failures.append(f"It has judged only {checks.judged} pairs.")
    elif not is_checkable:
        failures.append(f"Too few pairs were judged to check it. About {_MIN_PAIRS} that differ are needed.")
    if _is_below(checks.consistent, _MIN_CONSISTENCY):
        failures.append(f"With the answers swapped, it kept to its choice in only {checks.consistent} pairs.")
    if has_only_ties:
        failures.append("It called every pair a tie, so nothing shows that it can tell answers apart.")
    if checks.padded.part and 2 * checks.padded.part >= checks.padded.total:
        failures.append(f"It favours length: it preferred an answer merely repeated in {checks.padded} controls.")
    if _is_below(checks.known, _MIN_KNOWN_ACCURACY):
        failures.append(f"Of the answers whose grade is known, it graded only {checks.known} rightly.")
    if checks.votes.total >= _MIN_SHARED_VOTES and _is_below(checks.votes, _MIN_VOTE_AGREEMENT):
        failures.append(f"It agrees with only {checks.votes} of the blind votes.")
    return tuple(failures)


def _compare_with_votes(judged_pairs: Sequence[JudgedPair], votes: Sequence[Preference]) -> Share:
    winners: dict[tuple[QuestionKey, frozenset[str]], str] = {}
    for judged in judged_pairs:
        pair = judged.pair
        if pair.kind == "columns" and judged.is_won:
            winners[pair.question, frozenset(pair.columns)] = pair.columns[0 if judged.outcome == "first" else 1]
    agreements = []
    for vote in votes:
        winner = winners.get((vote.question, frozenset((vote.first, vote.second))))
        if winner and vote.outcome in ("first", "second"):
            agreements.append(winner == (vote.first if vote.outcome == "first" else vote.second))
    return _count(agreements)


def _has_longer_won(judged: JudgedPair) -> bool:
    first_length, second_length = judged.pair.lengths
    return (first_length > second_length) == (judged.outcome == "first")


def _count(outcomes: Sequence[bool]) -> Share:
    return Share(sum(outcomes), len(outcomes))


def _is_below(share: Share, minimum: float) -> bool:
    return share.fraction is not None and share.fraction < minimum
