"""Stores the grades that a person gives by hand, in `grades.jsonl`. Records are only ever added to that file.

A grade belongs to one answer in one cell. It is found by the cell's key, the column's spec and a digest of the answer's
text. The column is needed because two columns can have the same key, if they come to the same settings.

If the rule is unsure of only some fields of an extraction, a grade is about those fields, and its record names them.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from statistics import fmean
from typing import Any, NamedTuple

from vlmdemo.evals.batches.storage.results import (
    GRADES_JSONL,
    LINE_START,
    Line,
    ResultsFolder,
    has_answer,
    is_unsure,
    make_newer_version_error,
)

VERSION = 1  # The version of a grade record's format.

_DECIMALS = 4

GradeRecord = dict[str, Any]  # A line of `grades.jsonl`, as `make_grade_record` makes it.


class Grade(NamedTuple):
    right: bool | None = None  # None leaves the score to the rule.
    note: str = ""
    sequence: int = 0  # The grade's position in the file, from 1, so a later grade has a higher one.
    fields: tuple[str, ...] = ()  # The fields that `right` is about. With none, it is about the whole answer.

    @property
    def is_blank(self) -> bool:
        """A blank grade is how an earlier one is taken back."""
        return self.right is None and not self.note


class _GradedAnswer(NamedTuple):
    digest: str
    column_spec: str | None


class GradeStore:
    """The latest grade of each answer in one output folder."""

    def __init__(self, folder: ResultsFolder, column_specs: Collection[str]) -> None:
        """Read the folder's grades. `column_specs` are those of the columns that the batch has now."""
        self._folder = folder
        self._column_specs = column_specs
        self._record_count = 0
        self._grades_by_key: dict[str, dict[_GradedAnswer, Grade]] = defaultdict(dict)
        for record in _read_records(folder):
            self._remember(record)

    def was_cell_graded(self, key: str) -> bool:
        """Tell whether any answer under this cell key was ever graded."""
        return key in self._grades_by_key

    def find_in_column(self, key: str, column_spec: str, answer_digest: str) -> Grade | None:
        """Return the grade that was stored under this very column spec."""
        return self._grades_by_key.get(key, {}).get(_GradedAnswer(answer_digest, column_spec))

    def find(self, key: str, column_spec: str, answer_digest: str) -> Grade | None:
        """Return an answer's grade.

        If its own column has none, this is the latest from a column that had the same key and has left the batch.
        The same key means the same settings, so that was this column with its spec written differently.
        """
        grade = self.find_in_column(key, column_spec, answer_digest)
        if grade is not None:
            return grade
        inherited = [
            grade
            for answer, grade in self._grades_by_key.get(key, {}).items()
            if answer.digest == answer_digest and answer.column_spec not in self._column_specs
        ]
        return max(inherited, key=lambda grade: grade.sequence, default=None)

    def apply(self, line: Line, answer_digest: str | None = None) -> Line:
        """Return the line with its present grade, which overrides `correct` and settles `unsure`.

        The line's `grade` keeps the rule's score as `by_rule`, so that the grade can be taken back. Pass
        `answer_digest` for a line whose text was dropped to save memory.
        """
        if "grade" not in line and not self.was_cell_graded(line["key"]):
            return line
        line = _copy_without_grade(line)
        if not has_answer(line):
            return line
        grade = self.find(line["key"], line["column"], answer_digest or digest_answer(line))
        if grade is None or grade.is_blank:
            return line
        line["grade"] = {"right": grade.right, "note": grade.note, "by_rule": line.get("correct")}
        if grade.right is None:
            return line
        line["correct"] = int(grade.right)
        is_settled = True
        if grade.fields and line.get("field_scores"):
            line["grade"]["fields"] = list(grade.fields)
            fields = list_graded_fields(line)
            line["correct"] = round(fmean(field["right"] for field in fields), _DECIMALS)
            is_settled = not any(field.get("unsure") for field in fields)  # What is expected may have changed since.
        if is_unsure(line) and is_settled:
            line["grade"]["was_unsure"] = True
            line["unsure"] = False
        return line

    def is_outdated(self, line: Line) -> bool:
        """Tell whether the line's cell was graded, but for another answer than the one that it has now."""
        if not has_answer(line) or not self.was_cell_graded(line["key"]):
            return False
        if self.find(line["key"], line["column"], digest_answer(line)) is not None:
            return False
        grades = self._grades_by_key[line["key"]]
        return any(answer.column_spec == line["column"] and not grade.is_blank for answer, grade in grades.items())

    def add(self, records: Sequence[GradeRecord]) -> None:
        """Store all of the records, or raise an OSError and store none. The folder must be locked."""
        if records:
            self._folder.append(records, GRADES_JSONL)
        for record in records:
            self._remember(record)

    def _remember(self, record: GradeRecord) -> None:
        self._record_count += 1
        answer = _GradedAnswer(digest=record["answer"], column_spec=record.get("column"))
        grade = Grade(
            right=record.get("right"),
            note=record.get("note") or "",
            sequence=self._record_count,
            fields=tuple(record.get("fields") or ()),
        )
        self._grades_by_key[record["key"]][answer] = grade


def make_grade_record(line: Line, answer_digest: str, grade: Grade) -> GradeRecord:
    """Return the record to store for a grade. Of the line, it needs `key`, `file`, `prompt` and `column`."""
    return {
        "version": VERSION,
        "key": line["key"],
        "answer": answer_digest,
        "right": grade.right,
        **({"fields": list(grade.fields)} if grade.fields else {}),
        "note": grade.note,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "file": line["file"],
        "prompt": line["prompt"],
        "column": line["column"],
    }


def list_unsure_fields(line: Line) -> tuple[str, ...]:
    """Return the names of the fields that the rule is unsure of, which are those that a new grade would be about.

    That includes those that a judge has decided since.
    """
    fields = line.get("field_scores", ())
    return tuple(field["name"] for field in fields if field.get("unsure") or field.get("judged"))


def list_graded_fields(line: Line) -> list[dict[str, Any]]:
    """Return a line's field scores with its grade applied. The line itself keeps the rule's."""
    fields = line.get("field_scores", [])
    grade = line.get("grade", {})
    if grade.get("right") is None:
        return fields
    graded_names = grade.get("fields") or {field["name"] for field in fields}
    ruling = {"right": grade["right"], "unsure": False}
    return [field | ruling if field["name"] in graded_names else field for field in fields]


def digest_answer(line: Line) -> str:
    return _digest_text(line["text"])


def make_answer_id(line: Line) -> str:
    """Return the id by which a report knows this answer in this cell."""
    column_digest = _digest_text(line["column"])[:8]
    return f"{line['key']}-{column_digest}-{digest_answer(line)}"


def _digest_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _copy_without_grade(line: Line) -> Line:
    """Return a copy of the line as it was before any grade, with the rule's score back in `correct`."""
    line = dict(line)
    grade = line.pop("grade", None)
    if grade:
        line.pop("correct", None)
        if grade["by_rule"] is not None:
            line["correct"] = grade["by_rule"]
        if grade.get("was_unsure"):
            line["unsure"] = True
    return line


def _read_records(folder: ResultsFolder) -> Iterator[GradeRecord]:
    """Yield the grades, oldest first. Whatever else the file holds is skipped, and stays where it is."""
    path = folder.path / GRADES_JSONL
    if not path.is_file():
        return
    for encoded in path.read_bytes().splitlines():
        record = _parse_record(encoded)
        if not isinstance(record, dict):
            continue
        if not (isinstance(record.get("key"), str) and isinstance(record.get("answer"), str)):
            continue
        version = record.get("version")
        if isinstance(version, int) and version > VERSION:
            raise make_newer_version_error(path, version)
        yield record


def _parse_record(encoded: bytes) -> object:
    """Return the JSON value on a line, or None.

    An early release could write a grade straight after a line that a full disk had cut short. So if the whole line is
    not JSON, this tries from the last place at which a record begins.
    """
    for start in (0, encoded.rfind(LINE_START)):
        with suppress(ValueError, RecursionError):
            return json.loads(encoded[start:])
    return None
