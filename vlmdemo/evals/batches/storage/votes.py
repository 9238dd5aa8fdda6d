"""Stores a person's votes on pairs of answers, in `votes.jsonl`. Records are only ever added to that file.

A record names each of its two answers as a grade does: by the cell's key, the column's spec and a digest of the text.
The last record for two answers counts, and one with no outcome takes the vote back.
"""

import json
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from vlmdemo.evals.batches.storage.results import (
    LINE_START,
    ResultsFolder,
    make_newer_version_error,
    make_overwrite_error,
)

VERSION = 1  # The version of a vote record's format.

VOTES_JSONL = "votes.jsonl"
OUTCOMES = ("left", "right", "tie", "both_bad")


class VotedAnswer(NamedTuple):
    key: str
    column: str
    answer: str  # The digest of its text.


class Vote(NamedTuple):
    left: VotedAnswer
    right: VotedAnswer
    outcome: str | None  # One of `OUTCOMES`, or None to take a vote back.
    file: str = ""  # This and the prompt are only for people who read the records.
    prompt: str = ""


class VoteStore:
    """The votes in one output folder, oldest first."""

    def __init__(self, folder: ResultsFolder) -> None:
        """Read the folder's votes. Whatever else the file holds is skipped, and stays where it is."""
        self._folder = folder
        self._path = folder.path / VOTES_JSONL
        self.votes: list[Vote] = []
        lines = self._path.read_bytes().splitlines() if self._path.is_file() else []
        other_lines = []
        for encoded in lines:
            if vote := self._parse_vote(encoded):
                self.votes.append(vote)
            elif not _is_torn(encoded):
                other_lines.append(encoded)
        is_plain_file = self._path.is_file() and not self._path.is_symlink()
        holds_only_other_lines = bool(other_lines) and not self.votes
        self._is_foreign = os.path.lexists(self._path) and (holds_only_other_lines or not is_plain_file)

    def add(self, votes: Sequence[Vote]) -> None:
        """Store all of the votes, or raise an OSError or a UserError and store none. The folder must be locked."""
        if not votes:
            return
        if self._is_foreign:
            raise make_overwrite_error(self._path)
        self._folder.append([_make_record(vote) for vote in votes], VOTES_JSONL)
        self.votes.extend(votes)

    def _parse_vote(self, encoded: bytes) -> Vote | None:
        try:
            record = json.loads(encoded)
            if record["version"] > VERSION:
                raise make_newer_version_error(self._path, record["version"])
            left, right = (
                VotedAnswer(*(record[side][name] for name in VotedAnswer._fields)) for side in ("left", "right")
            )
            outcome = record["outcome"]
        except (ValueError, LookupError, TypeError, RecursionError):
            return None
        if outcome not in (*OUTCOMES, None) or not all(isinstance(part, str) for part in (*left, *right)):
            return None
        return Vote(left, right, outcome)


def _make_record(vote: Vote) -> dict[str, Any]:
    return {
        "version": VERSION,
        "left": vote.left._asdict(),
        "right": vote.right._asdict(),
        "outcome": vote.outcome,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "file": vote.file,
        "prompt": vote.prompt,
    }


def _is_torn(encoded: bytes) -> bool:
    """Tell whether a line is blank, or the beginning of a vote that a crash cut short."""
    written = encoded.rstrip(b"\0").strip()  # A power cut may leave zeros in place of the rest.
    start = LINE_START + f'{VERSION}, "left": {{"key": '.encode()
    return written.startswith(start) or start.startswith(written)
