"""Stores a person's votes on a finished batch, and says where they stand and which answers to show next.

The batch's answers are read once and kept until a run changes them, so a vote stays quick in a large batch.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from vlmdemo.chat.column import Column, make_titles
from vlmdemo.core.errors import UserError
from vlmdemo.core.units import plural
from vlmdemo.evals.batches.preferences.evidence import count_inputs_for_winner
from vlmdemo.evals.batches.preferences.pairs import Contest, Schedule
from vlmdemo.evals.batches.preferences.ranking import Outcome, Preference, Ranking, identify_question
from vlmdemo.evals.batches.reporting.standings import QuestionKey
from vlmdemo.evals.batches.storage.grades import make_answer_id
from vlmdemo.evals.batches.storage.results import RESULTS_JSONL, FolderBusy, Line, ResultsFolder, has_answer
from vlmdemo.evals.batches.storage.votes import OUTCOMES, Vote, VotedAnswer, VoteStore

_NEXT_PAIR_COUNT = 4
_OUTCOMES_BY_SIDE: dict[str, Outcome] = {"left": "first", "right": "second", "tie": "tie", "both_bad": "both_bad"}


class AnswerPair(NamedTuple):
    """The ids of two answers to one question."""

    left: str
    right: str


class VotingState(NamedTuple):
    ranking: Ranking
    vote_count: int
    outdated_count: int  # Votes that no longer count, since an answer has changed or left the batch.
    identical_count: int  # Pairs of answers that are the same, and so are never shown.
    remaining_count: int  # Pairs of answers that differ and have no vote.
    message: str  # What to tell the user, as plain text. It names a column only once the ranking is settled.
    next_pairs: list[AnswerPair]
    size_warning: str  # Says that the batch is too small for any votes to show a winner, if it is.
    refused: tuple[str, ...] = ()  # Why any changes were not stored. A second try would not help.


class _Answer(NamedTuple):
    answer_id: str
    question: QuestionKey
    stored_as: VotedAnswer

    @property
    def column(self) -> str:
        return self.stored_as.column


class _Answers:
    """Holds as much of a batch's results as voting needs. A column with no answer at all takes no part."""

    def __init__(self, lines: Iterable[Line]) -> None:
        self.by_id: dict[str, _Answer] = {}
        self.by_cell: dict[tuple[QuestionKey, str], _Answer] = {}
        self._by_origin: dict[tuple[str, str, str], _Answer] = {}  # By column, key or input, and text digest.
        texts: dict[QuestionKey, dict[str, str]] = defaultdict(dict)
        for line in filter(has_answer, lines):
            question = identify_question(line)
            if line["column"] in texts[question]:
                continue  # The table asks this question twice.
            stored_as = VotedAnswer.from_line(line)
            answer = _Answer(make_answer_id(line), question, stored_as)
            self.by_id[answer.answer_id] = answer
            self.by_cell[question, answer.column] = answer
            for origin in (stored_as.key, stored_as.input):
                self._by_origin[answer.column, origin, stored_as.answer] = answer
            texts[question][answer.column] = hashlib.sha256(line["text"].strip().encode(errors="replace")).hexdigest()
        specs = list(dict.fromkeys(column for _, column in self.by_cell))
        self.schedule = Schedule(specs, dict(texts))

    def find(self, voted: VotedAnswer, columns_then: tuple[str, ...]) -> _Answer | None:
        """Return the answer that was voted on, if its column or that one's successor still gives it to that input."""
        column = _find_successors(columns_then, tuple(self.schedule.specs)).get(voted.column, "")
        by_key = self._by_origin.get((column, voted.key, voted.answer))
        return by_key or self._by_origin.get((column, voted.input, voted.answer))

    def are_comparable(self, left: _Answer, right: _Answer) -> bool:
        texts = self.schedule.texts[left.question]
        return left.question == right.question and texts[left.column] != texts[right.column]


def read_voting_state(folder: ResultsFolder) -> VotingState:
    return _compute_state(_read_answers(folder), VoteStore(folder).votes)


def read_preferences(folder: ResultsFolder) -> list[Preference]:
    """Return the person's votes that count, oldest first, each with the left answer as its first."""
    votes = VoteStore(folder).votes
    if not votes:
        return []
    preferences, _ = _resolve_votes(_read_answers(folder), votes)
    return preferences


def store_votes(folder: ResultsFolder, changes: Iterable[Mapping[str, Any]]) -> VotingState:
    """Store votes in the order given, and return the new state. A UserError means that none was stored.

    A change has the answer ids `left` and `right`, and an `outcome`: "left", "right", "tie", "both_bad", or None to
    take the vote on these answers back. Sending it twice does no harm.
    """
    _read_answers(folder)  # The first reading may take seconds, so the cache is filled before the lock is taken.
    refused = []
    try:
        with folder.lock():
            answers = _read_answers(folder)
            store = VoteStore(folder)
            votes = []
            for change in changes:
                try:
                    votes.append(_make_vote(answers, change))
                except UserError as error:
                    refused.append(str(error))
            try:
                store.add(votes)
            except OSError as error:
                raise UserError(f"The votes cannot be written ({error.strerror}).") from error
    except FolderBusy:
        raise UserError("The batch is running.") from None
    return _compute_state(answers, store.votes)._replace(refused=tuple(refused))


def _make_vote(answers: _Answers, change: Mapping[str, Any]) -> Vote:
    if not isinstance(change, Mapping) or change.get("outcome", "") not in (*OUTCOMES, None):
        raise UserError(f"A vote needs an outcome, which is one of {', '.join(OUTCOMES)}, or null to take it back.")
    left = answers.by_id.get(str(change.get("left")))
    right = answers.by_id.get(str(change.get("right")))
    if left is None or right is None:
        raise UserError("That answer is no longer among the results. Reload the page.")
    if not answers.are_comparable(left, right):
        raise UserError("A vote is between two different answers to the same question.")
    return Vote(
        left=left.stored_as,
        right=right.stored_as,
        outcome=change["outcome"],
        columns=tuple(answers.schedule.specs),
        file=left.question.files[0],
        prompt=left.question.prompt,
    )


def _read_answers(folder: ResultsFolder) -> _Answers:
    path = folder.path / RESULTS_JSONL
    if not path.exists():
        return _Answers([])
    stat = path.stat()
    return _read_cached_answers(folder.path.resolve(), (stat.st_ino, stat.st_size, stat.st_mtime_ns))


@lru_cache(maxsize=4)
def _read_cached_answers(path: Path, _file_stamp: object) -> _Answers:
    """Return a folder's answers. `_file_stamp` is only part of the cache's key, so a changed file is read anew."""
    return _Answers(ResultsFolder(path).iter_lines())


@lru_cache(maxsize=64)
def _find_successors(specs_then: tuple[str, ...], specs_now: tuple[str, ...]) -> dict[str, str]:
    """Return what each column is called now. As for grades, a new column replaces one of the same model that left."""
    successors = {spec: spec for spec in specs_then if spec in specs_now}
    for new_spec in specs_now:
        model = new_spec.partition(",")[0]
        replaced = [spec for spec in specs_then if spec not in successors and spec.partition(",")[0] == model]
        if replaced and new_spec not in specs_then:
            successors[replaced[0]] = new_spec
    return successors


def _resolve_votes(answers: _Answers, votes: Sequence[Vote]) -> tuple[list[Preference], int]:
    """Return the last vote on each pair of present answers, and the number of votes on answers that are gone."""
    preferences: dict[frozenset[VotedAnswer], Preference] = {}
    outdated = set()
    for vote in votes:
        left, right = answers.find(vote.left, vote.columns), answers.find(vote.right, vote.columns)
        if left and right and answers.are_comparable(left, right):
            pair = frozenset((left.stored_as, right.stored_as))
            if vote.outcome is None:
                preferences.pop(pair, None)
            else:
                outcome = _OUTCOMES_BY_SIDE[vote.outcome]
                preferences[pair] = Preference(left.question, left.column, right.column, outcome)
        elif vote.outcome is None:
            outdated.discard(frozenset((vote.left, vote.right)))
        else:
            outdated.add(frozenset((vote.left, vote.right)))
    return list(preferences.values()), len(outdated)


def _compute_state(answers: _Answers, votes: Sequence[Vote]) -> VotingState:
    preferences, outdated_count = _resolve_votes(answers, votes)
    contest = Contest(answers.schedule)
    for preference in preferences:
        contest.add(preference)
    ranking = contest.rank()
    next_pairs = [
        AnswerPair(answers.by_cell[question, left].answer_id, answers.by_cell[question, right].answer_id)
        for question, left, right in contest.choose_pairings(ranking, _NEXT_PAIR_COUNT)
    ]
    sentences = [
        _describe_conclusion(contest, ranking, len(preferences), has_pairs=bool(next_pairs)),
        _describe_identical(answers.schedule, ranking.winner),
    ]
    if outdated_count:
        sentences.append(f"Left out: {plural(outdated_count, 'vote')} on answers that have changed or are gone.")
    return VotingState(
        ranking=ranking,
        vote_count=len(preferences),
        outdated_count=outdated_count,
        identical_count=sum(answers.schedule.identical_counts.values()),
        remaining_count=contest.remaining_count,
        message=" ".join(filter(None, sentences)),
        next_pairs=next_pairs,
        size_warning=_warn_of_size(answers.schedule),
    )


def _warn_of_size(schedule: Schedule) -> str:
    usable_count = schedule.count_usable_inputs()
    if not usable_count:
        return ""
    needed_count = count_inputs_for_winner(len(schedule.specs))
    if usable_count >= needed_count:
        return ""
    return (
        f"These votes can show a lead, but not a winner. That takes at least {needed_count} inputs whose answers "
        f"differ, and this batch has {usable_count}."
    )


def _describe_conclusion(contest: Contest, ranking: Ranking, vote_count: int, has_pairs: bool) -> str:
    votes = plural(vote_count, "vote")
    if not vote_count:
        return "No votes yet." if has_pairs else "There is nothing to vote on: no question has two answers that differ."
    if ranking.winner:
        specs = [row.spec for row in ranking.rows]
        title = make_titles([Column.parse(spec) for spec in specs])[specs.index(ranking.winner)]
        return f"{votes} are enough: {title} is preferred."
    if ranking.conclusion == "close":
        return f"{votes} are enough: the best columns are closer than 65 to 35, and none wins."
    if ranking.conclusion == "circle":
        return f"{votes} are enough: each column loses to another, and none wins."
    if ranking.conclusion == "no_pairs":
        needed = plural(contest.count_votes_for_winner(), "more pair")
        return (
            f"After {votes}, no pairs are left that could show a winner. "
            f"That takes new inputs: at least {needed}, if one column wins every time."
        )
    return f"After {votes} there is no clear winner yet. More votes may show one."


def _describe_identical(schedule: Schedule, winner: str | None) -> str:
    """Say how many pairs of answers are identical, since a column that wins the others is better only on those."""
    pairs = [pair for pair in schedule.questions if winner is None or winner in pair]
    identical_count = sum(schedule.identical_counts[pair] for pair in pairs)
    if not identical_count:
        return ""
    total_count = identical_count + sum(len(schedule.questions[pair]) for pair in pairs)
    counts = f"{identical_count:,} of {plural(total_count, 'pair')}"
    if winner:
        return f"That holds only where the answers differ: its answer is identical to the other in {counts}."
    return f"The answers are identical in {counts}, and those are skipped."
