"""Lets a person grade a finished batch by hand, and exports the batch's files with those grades.

Storing a grade only adds a line to `grades.jsonl`, so it takes no longer in a large batch. The folder's other files
stay as they are until the next run, but the copies that `export_file` makes for download have the grade.
"""

from collections.abc import Mapping
from datetime import date
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

from vlmdemo.chat.column import Column, make_titles
from vlmdemo.core.errors import UserError
from vlmdemo.evals.batches.reporting.conclusion import read_evidence
from vlmdemo.evals.batches.reporting.report import ScoresSection, list_column_specs, read_day, replace_scores
from vlmdemo.evals.batches.reporting.standings import Standing, compute_standing, slim_line
from vlmdemo.evals.batches.storage.fields_xlsx import build_fields_xlsx
from vlmdemo.evals.batches.storage.foreword import change_foreword, read_foreword
from vlmdemo.evals.batches.storage.grades import (
    Grade,
    GradeRecord,
    GradeStore,
    digest_answer,
    list_unsure_fields,
    make_answer_id,
    make_grade_record,
)
from vlmdemo.evals.batches.storage.results import (
    FIELDS_XLSX,
    REPORT_HTML,
    RESULTS_CSV,
    RESULTS_JSONL,
    FolderBusy,
    Line,
    ResultsFolder,
    encode_line,
    has_answer,
    is_incomplete,
)
from vlmdemo.evals.batches.storage.results_csv import build_results_csv

_MAX_NOTE_LENGTH = 2000


class GradingReceipt(NamedTuple):
    """What became of some changes to grades. The report's script reads these fields by their names."""

    stored: dict[str, dict[str, Any]]  # The `right`, `note` and `fields` that each answer now has, by answer id.
    refused: dict[str, str]  # The reason for each refusal, by answer id. A second try would not help.
    summary: str  # The report's new summary, as HTML.


class _SlimCell(NamedTuple):
    """A result line without its bulk. A cell that failed has neither an answer id nor a digest."""

    line: Line
    answer_id: str = ""
    answer_digest: str = ""


class _CachedStanding(NamedTuple):
    grades: dict[str, dict[str, Any]]  # The column's grades with which the standing was computed, by answer id.
    standing: Standing


class Scoreboard:
    """Holds as much of a batch's results in memory as is needed to score it again after a grade."""

    def __init__(self, folder: ResultsFolder) -> None:
        self._folder = folder
        self.metric: str | None = None
        self.cell_count = 0
        self.failed_count = 0
        self.incomplete_count = 0
        self.answers_by_id: dict[str, _SlimCell] = {}
        self._cells_by_column: dict[str, list[_SlimCell]] = {}
        self._cached_standings: dict[str, _CachedStanding] = {}

        for line in folder.iter_lines():
            self._add_line(line)
        report = folder.path / REPORT_HTML
        self._day = read_day(report) if report.exists() else date.today()
        if report.exists():  # Only the report knows of a column that has no lines yet.
            specs = list_column_specs(report, self._cells_by_column)
            self._cells_by_column = {spec: self._cells_by_column.get(spec, []) for spec in specs}

    @property
    def column_specs(self) -> list[str]:
        return list(self._cells_by_column)

    def compute_scores(self, grades: GradeStore) -> ScoresSection:
        """Return the scores with these grades. Only a column whose grades have changed is counted again."""
        titles = make_titles([Column.parse(spec) for spec in self.column_specs])
        standings = []
        all_grades = {}
        for title, spec in zip(titles, self.column_specs, strict=True):
            lines = []
            column_grades = {}
            for cell in self._cells_by_column[spec]:
                line = grades.apply(cell.line, cell.answer_digest)
                lines.append(line)
                if "grade" in line:
                    column_grades[cell.answer_id] = line["grade"]
            cached = self._cached_standings.get(spec)
            if cached is None or cached.grades != column_grades:
                cached = _CachedStanding(column_grades, compute_standing(title, spec, lines))
                self._cached_standings[spec] = cached
            standings.append(cached.standing)
            all_grades.update(column_grades)
        all_lines = [cell.line for cells in self._cells_by_column.values() for cell in cells]
        evidence = read_evidence(self._folder, all_lines)
        return ScoresSection(standings, self.metric, all_grades, evidence, self._day, read_foreword(self._folder))

    def _add_line(self, line: Line) -> None:
        if has_answer(line):
            cell = _SlimCell(slim_line(line), make_answer_id(line), digest_answer(line))
            self.answers_by_id[cell.answer_id] = cell
        else:
            cell = _SlimCell(slim_line(line))
            self.failed_count += 1
        self._cells_by_column.setdefault(line["column"], []).append(cell)
        self.cell_count += 1
        if is_incomplete(line):
            self.incomplete_count += 1
        self.metric = line.get("metric")  # A run scores all its lines by the same metric.


def read_scoreboard(folder: ResultsFolder) -> Scoreboard:
    """Return the folder's scoreboard, which is read again only when a run has changed the folder."""
    file_stamps = []
    for name in (RESULTS_JSONL, REPORT_HTML):
        path = folder.path / name
        if path.exists():
            stat = path.stat()
            file_stamps.append((stat.st_ino, stat.st_size, stat.st_mtime_ns))
    return _read_cached_scoreboard(folder.path, tuple(file_stamps))


@lru_cache(maxsize=4)
def _read_cached_scoreboard(path: Path, _file_stamps: object) -> Scoreboard:
    """Return a folder's scoreboard. `_file_stamps` is only part of the cache's key, so a changed file is read anew."""
    return Scoreboard(ResultsFolder(path))


def store_grades(folder: ResultsFolder, changes: Mapping[str, Mapping[str, Any]]) -> GradingReceipt:
    """Store changes to the `right` or the `note` of answers, by answer id. A UserError means that none was stored."""
    read_scoreboard(folder)  # The first reading may take seconds, so the cache is filled before the lock is taken.
    stored = {}
    refused = {}
    try:
        with folder.lock():
            scoreboard = read_scoreboard(folder)
            grades = GradeStore(folder, scoreboard.column_specs)
            records = []
            for answer_id, change in changes.items():
                try:
                    record = _make_changed_record(scoreboard.answers_by_id.get(answer_id), change, grades)
                except UserError as error:
                    refused[answer_id] = str(error)
                    continue
                records.append(record)
                stored[answer_id] = {name: record.get(name) for name in ("right", "note", "fields")}
            try:
                grades.add(records)
            except OSError as error:
                raise UserError(f"The grades cannot be written ({error.strerror}).") from error
    except FolderBusy:
        raise UserError("The batch is running.") from None
    return GradingReceipt(stored, refused, scoreboard.compute_scores(grades).summary)


def store_foreword(folder: ResultsFolder, title: str, note: str) -> None:
    """Store the user's title and note with a batch that is not running."""
    try:
        with folder.lock():
            change_foreword(folder, title, note)
    except FolderBusy:
        raise UserError("The batch is running.") from None


def render_current_summary(folder: ResultsFolder) -> str:
    """Return the report's summary as HTML, with all the grades and votes given so far."""
    scoreboard = read_scoreboard(folder)
    return scoreboard.compute_scores(GradeStore(folder, scoreboard.column_specs)).summary


def _make_changed_record(cell: _SlimCell | None, change: Mapping[str, Any], grades: GradeStore) -> GradeRecord:
    """Return the record to store. What the change does not name stays as it is, since another tab may have set it."""
    if cell is None:
        raise UserError("That answer is no longer among the results. Reload the page.")
    present = grades.find(cell.line["key"], cell.line["column"], cell.answer_digest) or Grade()
    right = change.get("right", present.right)
    note = str(change.get("note", present.note))
    if len(note) > _MAX_NOTE_LENGTH:
        raise UserError(f"The note has {len(note):,} characters; the limit is {_MAX_NOTE_LENGTH:,}.")
    fields = list_unsure_fields(cell.line) if "right" in change else present.fields
    grade = Grade(right=None if right is None else bool(right), note=note, fields=fields)
    return make_grade_record(cell.line, cell.answer_digest, grade)


def export_file(folder: ResultsFolder, name: str, file: IO[bytes]) -> None:
    """Write out the report, one of the two tables or `results.jsonl`, with all the grades given so far."""
    scoreboard = read_scoreboard(folder)
    grades = GradeStore(folder, scoreboard.column_specs)
    graded_lines = (grades.apply(line) for line in folder.iter_lines())
    if name == REPORT_HTML:
        report = (folder.path / REPORT_HTML).read_text(encoding="utf-8")
        report = replace_scores(report, scoreboard.compute_scores(grades), folder.iter_lines())
        file.write(report.encode(errors="replace"))
    elif name == RESULTS_CSV:
        file.write(build_results_csv(graded_lines))
    elif name == FIELDS_XLSX:
        file.write(build_fields_xlsx(list(graded_lines)) or b"")
    else:
        file.writelines(encode_line(line) for line in graded_lines)
