"""Stores a person's votes on pairs of answers, in `votes.jsonl`. Records are only ever added to that file.

A record names each of its two answers as a grade does: by the cell's key, the column's spec and a digest of the text.
It also has what is needed to find the same answer under other settings: a digest of what the model was given, and the
columns that the batch had. The last record for two answers counts, and one with no outcome takes the vote back.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from vlmdemo.evals.batches.storage.grades import digest_answer
from vlmdemo.evals.batches.storage.results import (
    LINE_START,
    Line,
    ResultsFolder,
    make_newer_version_error,
    make_overwrite_error,
)

VERSION = 1  # The version of a vote record's format.

VOTES_JSONL = "votes.jsonl"
OUTCOMES = ("left", "right", "tie", "both_bad")

# The fields of a line that say what the model was given. `wording` is the prompt template.
_INPUT_FIELDS = (
    "file",
    "files",
    "page",
    "asked_region",
    "prompt",
    "task",
    "sha256",
    "more_sha256",
    "wording",
    "system",
)


class VotedAnswer(NamedTuple):
    key: str
    column: str
    answer: str  # The digest of its text.
    input: str  # The digest of what the model was given.

    @classmethod
    def from_line(cls, line: Line) -> "VotedAnswer":
        given = [line.get(name) or None for name in _INPUT_FIELDS]
        if "sha256" not in line:
            given.append(line["key"])  # In a line from an early release, only the key depends on the file's content.
        input_digest = hashlib.sha256(json.dumps(given).encode()).hexdigest()[:16]
        return cls(line["key"], line["column"], digest_answer(line), input_digest)


class Vote(NamedTuple):
    left: VotedAnswer
    right: VotedAnswer
    outcome: str | None  # One of `OUTCOMES`, or None to take a vote back.
    columns: tuple[str, ...]  # The specs of all the batch's columns at the time.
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
            columns = tuple(record["columns"])
        except (ValueError, LookupError, TypeError, RecursionError):
            return None
        if outcome not in (*OUTCOMES, None) or not all(isinstance(part, str) for part in (*left, *right, *columns)):
            return None
        return Vote(left, right, outcome, columns)


def _make_record(vote: Vote) -> dict[str, Any]:
    return {
        "version": VERSION,
        "left": vote.left._asdict(),
        "right": vote.right._asdict(),
        "outcome": vote.outcome,
        "columns": list(vote.columns),
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "file": vote.file,
        "prompt": vote.prompt,
    }


def _is_torn(encoded: bytes) -> bool:
    """Tell whether a line is blank, or the beginning of a vote that a crash cut short."""
    written = encoded.rstrip(b"\0").strip()  # A power cut may leave zeros in place of the rest.
    start = LINE_START + f'{VERSION}, "left": {{"key": '.encode()
    return written.startswith(start) or start.startswith(written)
