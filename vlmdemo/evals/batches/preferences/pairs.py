"""Chooses which two answers a person sees next.

The votes decide which two columns meet, but never on which question. Each pair of columns goes through the questions
in a shuffled order of its own, which visits every input before it returns to one. That keeps its votes a fair sample.
"""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import combinations, zip_longest
from typing import NamedTuple

from vlmdemo.evals.batches.preferences.ranking import ColumnPair, Outcome, Preference, Ranking, Tally, identify_input
from vlmdemo.evals.batches.reporting.standings import QuestionKey

_SWAPPED_OUTCOMES: dict[Outcome, Outcome] = {"first": "second", "second": "first", "tie": "tie", "both_bad": "both_bad"}

TextsByColumn = Mapping[str, str]  # The answers to one question, or their digests. A cell that failed has none.
_TextPair = tuple[QuestionKey, str, str]  # A question, and the first and the second answer to it.


class Pairing(NamedTuple):
    """Two columns' answers to a question, on the sides where they are to be shown."""

    question: QuestionKey
    left: str
    right: str


class Schedule:
    """The questions on which each pair of columns differs, in the order in which they are shown. No vote changes it."""

    def __init__(self, specs: Sequence[str], texts: Mapping[QuestionKey, TextsByColumn]) -> None:
        self.specs = specs
        self.texts = texts
        self.questions: dict[ColumnPair, list[QuestionKey]] = {}
        self.identical_counts: dict[ColumnPair, int] = {}

        inputs = _shuffle_by_input(list(texts))
        column_pairs = list(combinations(specs, 2))
        for index, (first, second) in enumerate(column_pairs):
            start = index * len(inputs) // len(column_pairs)  # Each pair starts elsewhere, so that pictures vary.
            answered = [
                [question for question in questions if first in texts[question] and second in texts[question]]
                for questions in inputs[start:] + inputs[:start]
            ]
            differing = [
                [question for question in questions if texts[question][first] != texts[question][second]]
                for questions in answered
            ]
            pair = frozenset((first, second))
            self.questions[pair] = [question for turn in zip_longest(*differing) for question in turn if question]
            self.identical_counts[pair] = sum(map(len, answered)) - len(self.questions[pair])

    def count_usable_inputs(self) -> int:
        """Return the most inputs on which one column can meet each of the others."""
        counts = {pair: len(set(map(identify_input, questions))) for pair, questions in self.questions.items()}
        by_column = [min((counts[pair] for pair in counts if spec in pair), default=0) for spec in self.specs]
        return max(by_column, default=0)


class Contest:
    """A schedule with the votes so far.

    Two columns may give the very answers that were voted on between two others. Those are not shown again: when their
    turn comes, the earlier vote counts for these columns too.
    """

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._tally = Tally(schedule.specs)
        self._outcomes: dict[_TextPair, Outcome] = {}
        self._counted: dict[ColumnPair, set[QuestionKey]] = {pair: set() for pair in schedule.questions}
        self._positions = dict.fromkeys(schedule.questions, 0)  # Where each pair's first question with no vote is.

    @property
    def remaining_count(self) -> int:
        """The pairs of answers that do not count yet. Fewer are shown if some are the same as others."""
        return sum(len(questions) - len(self._counted[pair]) for pair, questions in self._schedule.questions.items())

    def add(self, preference: Preference) -> None:
        """Count a vote on two answers that differ."""
        question, first, second, outcome = preference
        self._outcomes[self._get_texts(question, first, second)] = outcome
        self._outcomes[self._get_texts(question, second, first)] = _SWAPPED_OUTCOMES[outcome]
        self._count(preference)
        for pair in self._positions:
            self._advance(pair)

    def rank(self) -> Ranking:
        exhausted = {
            pair for pair, questions in self._schedule.questions.items() if self._positions[pair] == len(questions)
        }
        return self._tally.rank(exhausted)

    def count_votes_for_winner(self) -> int:
        return self._tally.count_votes_for_winner()

    def choose_pairings(self, ranking: Ranking, count: int) -> list[Pairing]:
        """Return up to `count` pairings to show next. The ranking's open pairs go first, but voting can go on after."""
        ratings = {row.spec: row.rating for row in ranking.rows}
        vote_counts = {pair: self._tally.count_votes(pair) for pair in self._positions}
        queues = {pair: self._iter_unvoted(pair) for pair in self._positions}

        def prioritize(pair: ColumnPair) -> tuple[bool, float]:
            # A rival that is far behind gets fewer of the votes, until the closer ones are decided.
            odds = 10 ** ((min(ratings[spec] for spec in pair) - ranking.rows[0].rating) / 400)
            return pair in ranking.open_pairs, odds / (vote_counts[pair] + 1)

        chosen: dict[_TextPair, Pairing] = {}
        while queues and len(chosen) < count:
            pair = max(queues, key=prioritize)
            question = next(queues[pair], None)
            if question is None:
                del queues[pair]
                continue
            first, second = sorted(pair, key=self._schedule.texts[question].__getitem__)
            texts = self._get_texts(question, first, second)
            is_swapped = _hash((texts, first, second))[0] % 2  # The sides stay the same when the page is reloaded.
            pairing = Pairing(question, second, first) if is_swapped else Pairing(question, first, second)
            chosen.setdefault(texts, pairing)
            vote_counts[pair] += 1
        return list(chosen.values())

    def _count(self, preference: Preference) -> None:
        counted = self._counted[frozenset((preference.first, preference.second))]
        if preference.question not in counted:
            counted.add(preference.question)
            self._tally.add(preference)

    def _advance(self, pair: ColumnPair) -> None:
        """Move a pair of columns past the questions whose answers have a vote, and count those votes for it."""
        first, second = pair
        questions = self._schedule.questions[pair]
        while self._positions[pair] < len(questions):
            question = questions[self._positions[pair]]
            outcome = self._outcomes.get(self._get_texts(question, first, second))
            if outcome is None:
                return
            self._count(Preference(question, first, second, outcome))
            self._positions[pair] += 1

    def _iter_unvoted(self, pair: ColumnPair) -> Iterator[QuestionKey]:
        for question in self._schedule.questions[pair][self._positions[pair] :]:
            if self._get_texts(question, *pair) not in self._outcomes:
                yield question

    def _get_texts(self, question: QuestionKey, first: str, second: str) -> _TextPair:
        texts = self._schedule.texts[question]
        return question, texts[first], texts[second]


def _shuffle_by_input(questions: Sequence[QuestionKey]) -> list[list[QuestionKey]]:
    """Return each input's questions. Both orders are shuffled, in a way that depends only on the questions."""
    by_input: dict[Hashable, list[QuestionKey]] = defaultdict(list)
    for question in sorted(questions, key=_hash):
        by_input[identify_input(question)].append(question)
    return [by_input[input_id] for input_id in sorted(by_input, key=_hash)]


def _hash(value: object) -> bytes:
    return hashlib.sha256(ascii(value).encode()).digest()
