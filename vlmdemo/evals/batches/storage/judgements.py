"""Stores what a judge model replied, and which pairs the last run put before it.

`judgements.jsonl` has a line for each call that gave a reply, and is only ever added to. An unreadable reply has a null
`choice`, and is kept for its cost. A *docket* lists the pairs of one run with the keys of their calls. It lets a report
be written from the folder alone.
"""

import json
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from vlmdemo.evals.batches.reporting.standings import QuestionKey
from vlmdemo.evals.batches.storage.results import (
    ResultsFolder,
    make_newer_version_error,
    make_overwrite_error,
)

VERSION = 1  # The version of both files' formats.

JUDGEMENTS_JSONL = "judgements.jsonl"
DOCKET_JSON = ".vlmdemo-docket.json"

Choice = Literal["first", "second", "tie"]
CHOICES: tuple[Choice, ...] = ("first", "second", "tie")

# What a pair's first and second answers are:
# - "columns": those of two columns;
# - "padded": an answer, and the same with itself repeated;
# - "unsure": an answer that the rule is unsure of, and the right answer;
# - "right", "wrong": an answer that is known to be so, and the right answer.
PairKind = Literal["columns", "padded", "unsure", "right", "wrong"]


class Judgement(NamedTuple):
    choice: Choice  # This is in the order in which the call showed the answers.
    reason: str
    cost: float | None = None  # In dollars.


@dataclass(frozen=True)
class Pair:
    """Two answers to one question, without their texts."""

    kind: PairKind
    question: QuestionKey
    label: str  # The question as a report names it.
    columns: tuple[str, ...]  # The specs of the columns that wrote the answers, if any did.
    lengths: tuple[int, ...]  # In characters.
    keys: tuple[str, ...]  # Those of the calls in this order and swapped. Identical answers have none.
    answer_id: str = ""  # The answer that an "unsure" pair decides.
    field: str = ""  # The field that it decides, if the answer is an extraction.


@dataclass(frozen=True)
class Docket:
    """A run's judge, and the pairs that it is to decide."""

    judge: str  # Its spec, which is written as a column's.
    weights: str | None
    criteria: str
    has_labels: bool
    columns: tuple[str, ...]
    own_columns: tuple[str, ...]  # The columns whose model is the judge's.
    pairs: tuple[Pair, ...] = ()
    error: str = ""  # Why the latest failed call failed.


class JudgementStore:
    """The judgements in one output folder, by the keys of their calls."""

    def __init__(self, folder: ResultsFolder) -> None:
        self._folder = folder
        self.by_key: dict[str, Judgement] = {}
        self.costs_by_key: dict[str, list[float | None]] = {}  # One for each reply, readable or not.
        path = folder.path / JUDGEMENTS_JSONL
        for encoded in path.read_bytes().splitlines() if path.is_file() else ():
            try:
                record = json.loads(encoded)
                if record["version"] > VERSION:
                    raise make_newer_version_error(path, record["version"])
                self.costs_by_key.setdefault(record["key"], []).append(record["cost"])
                if record["choice"] in CHOICES:
                    self.by_key[record["key"]] = Judgement(record["choice"], str(record["reason"]), record["cost"])
            except (ValueError, LookupError, TypeError, RecursionError):
                continue  # A crash cut the line short, so its call is asked again.

    def add(self, key: str, judgement: Judgement, judge: str, pair: Pair) -> None:
        """Store the judgement of one of a pair's calls, or raise an OSError. The folder must be locked."""
        self._append(key, judgement._asdict(), judge, pair)
        self.by_key[key] = judgement

    def add_unreadable(self, key: str, cost: float | None, judge: str, pair: Pair) -> None:
        """Store the cost of a reply that has no judgement. Its call is still to be asked."""
        self._append(key, {"choice": None, "reason": "", "cost": cost}, judge, pair)

    def _append(self, key: str, reply: dict, judge: str, pair: Pair) -> None:
        record = {
            "version": VERSION,
            "key": key,
            **reply,
            # The rest is only for a person who reads the file.
            "judge": judge,
            "question": pair.label,
            "kind": pair.kind,
            "columns": pair.columns,
            "swapped": key == pair.keys[1],
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
        }
        self._folder.append([record], JUDGEMENTS_JSONL)
        self.costs_by_key.setdefault(key, []).append(reply["cost"])


def read_docket(folder: ResultsFolder) -> Docket | None:
    """Return the last run's docket, or None if that run had no judge."""
    path = folder.path / DOCKET_JSON
    if not path.is_file():
        return None
    try:
        record = json.loads(path.read_bytes())
        version = record.pop("version")
        if version > VERSION:
            raise make_newer_version_error(path, version)
        record["pairs"] = [_parse_pair(pair) for pair in record["pairs"]]
        return Docket(**_freeze_lists(record))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise make_overwrite_error(path) from None


def write_docket(folder: ResultsFolder, docket: Docket | None) -> None:
    """Replace the folder's docket, or with None remove it. The folder must be locked."""
    if docket is None:
        (folder.path / DOCKET_JSON).unlink(missing_ok=True)
    else:
        folder.rewrite(DOCKET_JSON, [{"version": VERSION, **asdict(docket)}])


def _parse_pair(record: dict) -> Pair:
    files, *rest = record["question"]
    return replace(Pair(**_freeze_lists(record)), question=QuestionKey(tuple(files), *rest))


def _freeze_lists(record: dict) -> dict:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in record.items()}
