"""Grades given by hand. They lie beside the results, in a file that is only ever added to.

A grade belongs to one answer in one cell: to a key, a column and a digest of the answer's text.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from vlmdemo.core.errors import UserError
from vlmdemo.evals.batches.storage.results import GRADES_JSONL, LINE_START, Line, ResultsFolder

VERSION = 1


class Grade(NamedTuple):
    right: bool | None = None  # None leaves the cell to the rule
    note: str = ""
    number: int = 0  # A later grade has a higher one.

    @property
    def is_blank(self) -> bool:
        return self.right is None and not self.note


class Grades:
    def __init__(self, results: ResultsFolder, columns: Collection[str]) -> None:
        """Read the folder's grades. `columns` are the specs of the batch's columns."""
        self._results, self._columns, self._count = results, columns, 0
        self._by_key: dict[str, dict[tuple[str, str | None], Grade]] = defaultdict(dict)
        for record in _read_records(results):
            self._remember(record)

    def __contains__(self, key: str) -> bool:
        return key in self._by_key

    def find_own(self, key: str, column: str, answer: str) -> Grade | None:
        """Return the grade that was stored under this very column."""
        return self._by_key.get(key, {}).get((answer, column))

    def find(self, key: str, column: str, answer: str) -> Grade | None:
        """Return the cell's grade. It may be stored under an earlier spelling of the column, with the same key."""
        inherited = [
            grade
            for (graded, spec), grade in self._by_key.get(key, {}).items()
            if graded == answer and spec not in self._columns
        ]
        return self.find_own(key, column, answer) or max(inherited, key=lambda grade: grade.number, default=None)

    def apply(self, line: Line, answer: str | None = None) -> Line:
        """Return the line with its present grade. `answer` is the digest of its text, where that is at hand.

        The line's `grade` keeps the rule's score, so that the grade can be taken back.
        """
        if "grade" not in line and line["key"] not in self:
            return line
        line = dict(line)
        if before := line.pop("grade", None):
            line.pop("correct", None)
            line |= {} if before["by_rule"] is None else {"correct": before["by_rule"]}
        grade = self.find(line["key"], line["column"], answer or digest_answer(line)) if "text" in line else None
        if grade is None or grade.is_blank:
            return line
        line["grade"] = {"right": grade.right, "note": grade.note, "by_rule": line.get("correct")}
        return line if grade.right is None else line | {"correct": int(grade.right)}

    def is_outdated(self, line: Line) -> bool:
        """Tell whether the line's cell was graded, but for another answer than the one that it has now."""
        if "text" not in line or line["key"] not in self or self.find(line["key"], line["column"], digest_answer(line)):
            return False
        stored = self._by_key[line["key"]].items()
        return any(spec == line["column"] and not grade.is_blank for (_, spec), grade in stored)

    def add(self, records: Sequence[Line]) -> None:
        """Store all of the records, or raise an OSError and store none. The folder must be held."""
        if records:
            self._results.append(records, GRADES_JSONL)
        for record in records:
            self._remember(record)

    def _remember(self, record: Line) -> None:
        self._count += 1
        grade = Grade(record.get("right"), record.get("note") or "", self._count)
        self._by_key[record["key"]][record["answer"], record.get("column")] = grade


def make_record(cell: Line, answer: str, grade: Grade) -> Line:
    """Return a line of `grades.jsonl`. `cell` has the `key`, `file`, `prompt` and `column`."""
    return {
        "version": VERSION,
        "key": cell["key"],
        "answer": answer,
        "right": grade.right,
        "note": grade.note,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "file": cell["file"],
        "prompt": cell["prompt"],
        "column": cell["column"],
    }


def digest_answer(line: Line) -> str:
    return _digest(line["text"])


def answer_id(line: Line) -> str:
    """Return the name by which a report knows this answer in this cell."""
    return f"{line['key']}-{_digest(line['column'])[:8]}-{digest_answer(line)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _read_records(results: ResultsFolder) -> Iterator[Line]:
    """Yield the grades, oldest first. Whatever else the file holds is passed over, and stays where it is."""
    path = results.folder / GRADES_JSONL
    for text in path.read_bytes().splitlines() if path.is_file() else ():
        record = _parse(text)
        if not (isinstance(record, dict) and all(isinstance(record.get(name), str) for name in ("key", "answer"))):
            continue
        if isinstance(version := record.get("version"), int) and version > VERSION:
            raise UserError(f"{path} was written by a newer vlmdemo (format {version}). Upgrade.")
        yield record


def _parse(text: bytes) -> object:
    # The first release wrote a grade straight after a line that a full disk had cut short.
    for start in (0, text.rfind(LINE_START)):
        with suppress(ValueError, RecursionError):
            return json.loads(text[start:])
    return None
