"""Grades given by hand. They lie beside the results, in a file that is only ever added to."""

import hashlib
from collections.abc import Sequence
from datetime import UTC, datetime

from vlmdemo.batches import report
from vlmdemo.batches.results import GRADES, RESULTS, Line, Results
from vlmdemo.batches.scores import standings_of
from vlmdemo.chat.column import Column
from vlmdemo.errors import UserError

VERSION = 1
_LONGEST_NOTE = 2000

Grades = dict[tuple[str, str], Line]


def read_grades(folder: Results) -> Grades:
    """The latest for each answer."""
    lines = [each for each in folder.lines(GRADES) if isinstance(each, dict) and each.keys() >= {"key", "answer"}]
    if (newest := max((each.get("version", 0) for each in lines), default=0)) > VERSION:
        raise UserError(f"{folder.folder / GRADES} was written by a newer vlmdemo (format {newest}). Upgrade.")
    return {(each["key"], each["answer"]): each for each in lines}


def graded(line: Line, grades: Grades) -> Line:
    """A grade holds for the very text that was graded. `grade` keeps the rule's score, so that it can be taken back."""
    line = dict(line)
    if before := line.pop("grade", None):
        line.pop("correct", None)
        line |= {} if before["by_rule"] is None else {"correct": before["by_rule"]}
    grade = grades.get((line["key"], _digest(line))) if "text" in line else None
    if not grade or (grade["right"] is None and not grade["note"]):
        return line
    line["grade"] = {"right": grade["right"], "note": grade["note"], "by_rule": line.get("correct")}
    return line if grade["right"] is None else line | {"correct": int(grade["right"])}


def grade(folder: Results, key: str, right: bool | None, note: str) -> str:
    """`right` None leaves the cell to the rule. Brings the other files up to date, and returns the report's summary."""
    if len(note) > _LONGEST_NOTE:
        raise UserError(f"The note has {len(note):,} characters; the limit is {_LONGEST_NOTE:,}.")
    with folder.held():
        lines = folder.lines()
        line = next((each for each in lines if each["key"] == key and "text" in each), None)
        if line is None:
            raise UserError("That answer is no longer among the results. Reload the page.")
        time = datetime.now(UTC).isoformat(timespec="seconds")
        about = {"version": VERSION, "key": key, "answer": _digest(line), "right": right, "note": note, "time": time}
        folder.append(about | {name: line[name] for name in ("file", "prompt", "column")}, GRADES)
        grades = read_grades(folder)
        folder.rewrite(RESULTS, lines := [graded(each, grades) for each in lines])
        summary = report.update(folder, lines, standings_of(lines, _columns(lines)))
        folder.write_tables(lines)
    return summary


def _columns(lines: Sequence[Line]) -> list[Column]:
    return [Column.parse(spec) for spec in dict.fromkeys(line["column"] for line in lines)]


def _digest(line: Line) -> str:
    return hashlib.sha256(line["text"].encode(errors="replace")).hexdigest()[:16]
