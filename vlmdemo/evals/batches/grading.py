"""Grading a finished batch by hand.

A grade is one line added to `grades.jsonl`, so that it takes no longer in a large batch. The folder's other files
take it in when they are downloaded, and on the next run.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

from vlmdemo.chat.column import Column, make_titles
from vlmdemo.core.errors import UserError
from vlmdemo.evals.batches.reporting import report
from vlmdemo.evals.batches.reporting.standings import Standing, scoring_facts, standing
from vlmdemo.evals.batches.storage.fields_xlsx import build_fields_xlsx
from vlmdemo.evals.batches.storage.grades import Grade, Grades, answer_id, digest_answer, make_record
from vlmdemo.evals.batches.storage.results import (
    FIELDS_XLSX,
    REPORT_HTML,
    RESULTS_CSV,
    RESULTS_JSONL,
    FolderBusy,
    Line,
    ResultsFolder,
    encode_line,
    is_incomplete,
)
from vlmdemo.evals.batches.storage.results_csv import build_results_csv

_LONGEST_NOTE = 2000
_RUNNING = "The batch is running."
_GONE = "That answer is no longer among the results. Reload the page."


class Receipt(NamedTuple):
    """What became of some changes to grades, by answer id."""

    stored: dict[str, dict[str, Any]]  # each with its `right` and `note`
    refused: dict[str, str]  # each with the reason, which a second try would not mend
    summary: str  # the report's scores, as HTML


class _Entry(NamedTuple):
    facts: Line
    id: str = ""  # A cell that failed has neither an id nor a digest.
    digest: str = ""


class Scoreboard:
    """Holds the parts of a batch's result lines that are needed to score it again after a grade."""

    def __init__(self, results: ResultsFolder) -> None:
        self.by_column: dict[str, list[_Entry]] = defaultdict(list)
        if (results.folder / REPORT_HTML).exists():
            self.by_column |= {spec: [] for spec in report.read_columns(results.folder / REPORT_HTML)}
        self.by_id: dict[str, _Entry] = {}
        self.cell_count = self.failed_count = self.incomplete_count = 0
        self.metric: str | None = None
        self._standings: dict[str, tuple[object, Standing]] = {}  # each with the grades that it was made with
        for line in results.read():
            entry = _Entry(scoring_facts(line))
            if "text" in line:
                entry = _Entry(entry.facts, answer_id(line), digest_answer(line))
                self.by_id[entry.id] = entry
            self.by_column[line["column"]].append(entry)
            self.cell_count += 1
            self.failed_count += "text" not in line
            self.incomplete_count += is_incomplete(line)
            self.metric = line.get("metric")

    def score(self, grades: Grades) -> report.Scores:
        """Return the scores with these grades. Only a column whose grades have changed is counted again."""
        standings = []
        all_grades: dict[str, Line] = {}
        for title, spec in zip(make_titles(list(map(Column.parse, self.by_column))), self.by_column, strict=True):
            entries = self.by_column[spec]
            lines = [grades.apply(entry.facts, entry.digest) for entry in entries]
            own = {entry.id: line["grade"] for entry, line in zip(entries, lines, strict=True) if "grade" in line}
            if spec not in self._standings or self._standings[spec][0] != own:
                self._standings[spec] = own, standing(title, spec, lines)
            standings.append(self._standings[spec][1])
            all_grades |= own
        return report.Scores(standings, self.metric, all_grades)


def read_scoreboard(results: ResultsFolder) -> Scoreboard:
    """Return the folder's scoreboard, which is read again only when a run has changed the folder."""
    paths = (results.folder / name for name in (RESULTS_JSONL, REPORT_HTML))
    stats = (path.stat() for path in paths if path.exists())
    return _read_scoreboard(results.folder, tuple((stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats))


@lru_cache(maxsize=4)
def _read_scoreboard(folder: Path, _version: object) -> Scoreboard:
    return Scoreboard(ResultsFolder(folder))


def store_grades(results: ResultsFolder, changes: Mapping[str, Mapping[str, Any]]) -> Receipt:
    """Store changes to the `right` or the `note` of answers, given by id. A UserError means that none was stored."""
    read_scoreboard(results)  # before the folder is held, since it may take seconds the first time
    stored, refused, records = {}, {}, []
    try:
        with results.lock():
            board = read_scoreboard(results)
            grades = Grades(results, board.by_column)
            for id, change in changes.items():
                try:
                    records.append(_change_grade(board.by_id.get(id), change, grades))
                    stored[id] = {name: records[-1][name] for name in ("right", "note")}
                except UserError as error:
                    refused[id] = str(error)
            try:
                grades.add(records)
            except OSError as error:
                raise UserError(f"The grades cannot be written ({error.strerror}).") from error
    except FolderBusy:
        raise UserError(_RUNNING) from None
    return Receipt(stored, refused, board.score(grades).summary)


def _change_grade(entry: _Entry | None, change: Mapping[str, Any], grades: Grades) -> Line:
    """Return the record to store. What the change does not name stays, since another tab may have set it."""
    if entry is None:
        raise UserError(_GONE)
    before = grades.find(entry.facts["key"], entry.facts["column"], entry.digest) or Grade()
    right, note = change.get("right", before.right), str(change.get("note", before.note))
    if len(note) > _LONGEST_NOTE:
        raise UserError(f"The note has {len(note):,} characters; the limit is {_LONGEST_NOTE:,}.")
    return make_record(entry.facts, entry.digest, Grade(None if right is None else bool(right), note))


def export_file(results: ResultsFolder, name: str, file: IO[bytes]) -> None:
    """Write one of the batch's files as it is with all the grades given so far."""
    board = read_scoreboard(results)
    grades = Grades(results, board.by_column)
    lines = map(grades.apply, results.read())
    if name == REPORT_HTML:
        page = (results.folder / REPORT_HTML).read_text(encoding="utf-8")
        file.write(report.update(page, board.score(grades), results.read()).encode(errors="replace"))
    elif name == RESULTS_CSV:
        file.write(build_results_csv(lines))
    elif name == FIELDS_XLSX:
        file.write(build_fields_xlsx(list(lines)) or b"")
    else:
        file.writelines(map(encode_line, lines))
