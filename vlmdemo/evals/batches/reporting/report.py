"""Writes `report.html`, a single file that opens offline, and updates its scores after a grade.

The file has three parts, in this order:

1. The page from `static/report.html`. Its *scores section*, between two marker comments, has all that a grade changes.
2. The data blocks from `grid`, which hold the answers and their pictures.
3. The scripts, which draw the grid of answers from those blocks.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from html import escape, unescape
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from vlmdemo.chat.column import Column
from vlmdemo.core.units import plural
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.evals.batches.reporting.conclusion import Evidence, list_verdicts
from vlmdemo.evals.batches.reporting.document import Foreword, render_end, render_start
from vlmdemo.evals.batches.reporting.grid import FinishedCell, count_inputs, redact_grid, render_data_block, write_grid
from vlmdemo.evals.batches.reporting.headline import describe_grading, list_terms, render_headline, split_conclusion
from vlmdemo.evals.batches.reporting.redaction import UNNAMED_MODEL, Redactor
from vlmdemo.evals.batches.reporting.standings import Standing
from vlmdemo.evals.batches.reporting.summary import render_summary
from vlmdemo.evals.batches.reporting.verdict import Verdict
from vlmdemo.evals.batches.storage.grades import make_answer_id
from vlmdemo.evals.batches.storage.results import Line, has_answer, is_loop
from vlmdemo.views.viewer_html import join_files

VERSION = 2  # The version of the report's format.

_STATIC = Path(__file__).parent / "static"
_SCRIPTS = ("grading.js", "pair.js", "voting.js", "foreword.js", "report.js")  # In load order.

_SCORES_START = "<!--scores-->"
_SCORES_END = "<!--/scores-->"
_VERSION_1_TAG = '<meta name="vlmdemo-report" content="1">'
_META_SEARCH_LINES = 10
# Reports began like this before they led with their conclusion. Those were not redacted either.
_OLD_HEADER = re.compile(r"<header><h1>Batch report</h1>((?:(?!</?header>).)*+)</header>", re.DOTALL)
_NAMESAKE_WORDS = re.compile(r" \(\d+\)| on a server| on server \d+")
_WORD = re.compile(r"[^\W_]+")
_ROWS_BLOCK_START = '<script type="application/json" id="rows">'


class RunDetails(NamedTuple):
    """What a report says of the run as a whole."""

    cell_count: int  # This includes the cells that are not done.
    command: str  # The command that repeats the batch.
    notes: Sequence[str]
    warnings: Sequence[str]
    foreword: Foreword
    folders: Sequence[Path]  # Those that the files are in. A path is shown from there on.


class ScoresSection(NamedTuple):
    """The part of a report that a grade, a vote or the user's note changes."""

    standings: Sequence[Standing]
    metric: str | None
    grades: dict[str, dict[str, Any]]  # Each graded line's `grade`, by its answer id.
    evidence: Evidence
    day: date  # That of the last run.
    foreword: Foreword

    @property
    def title(self) -> str:
        """What a browser's tab shows: the conclusion, after any title of the user's."""
        conclusion, _ = self._split_conclusion()
        return " · ".join(filter(None, [self.foreword.title, conclusion]))

    @property
    def summary(self) -> str:
        redactor = self.make_redactor()
        conclusion, verdicts = self._split_conclusion()
        grading = redactor.redact_names(describe_grading(self.standings, self.evidence))
        models = list_terms(self.standings, redactor)
        reasons = render_summary(self.standings, self.metric, self.evidence, verdicts, models)
        return render_headline(conclusion, grading, self.day, self.foreword) + redactor.redact_html(reasons)

    def render(self) -> str:
        grades_block = render_data_block("grades", self.grades)
        return f'{_SCORES_START}<div id="scores">{self.summary}</div>{grades_block}{_SCORES_END}'

    def make_redactor(self, folders: Sequence[Path] = ()) -> Redactor:
        specs = [standing.spec for standing in self.standings]
        if self.evidence.judge:
            specs.append(self.evidence.judge.docket.judge)
        return Redactor([Column.parse(spec).model for spec in specs], folders)

    def _split_conclusion(self) -> tuple[str, list[Verdict]]:
        conclusion, verdicts = split_conclusion(list_verdicts(self.standings, self.evidence, is_brief=True))
        return self.make_redactor().redact_names(conclusion), verdicts


def write_report(
    file: IO[str],
    cells: Sequence[FinishedCell],
    standings: Sequence[Standing],
    evidence: Evidence,
    details: RunDetails,
    checkpoints: Mapping[str, Checkpoint],
) -> None:
    """Write a whole report. The cells about one input must follow each other. `checkpoints` are by model id."""
    lines = [cell.line for cell in cells]
    metric = lines[0].get("metric") if lines else None
    grades = {make_answer_id(line): line["grade"] for line in lines if "grade" in line}
    scores = ScoresSection(standings, metric, grades, evidence, date.today(), details.foreword)
    redactor = scores.make_redactor(details.folders)
    template = (_STATIC / "report.html").read_text(encoding="utf-8")
    page = template.format(
        state=escape(_describe_size_and_progress(lines, len(standings), details.cell_count)),
        state_class="warning" if len(lines) < details.cell_count else "hint",
        command=escape(redactor.redact_command(details.command)),
        notes=redactor.redact_html("".join(f"<li>{escape(note)}</li>" for note in details.notes)),
        warnings=redactor.redact_html("".join(f'<p class="warning">{escape(text)}</p>' for text in details.warnings)),
        scores=scores.render(),
    )
    file.write(_render_start(scores) + page)
    write_grid(file, cells, standings, checkpoints, redactor)
    file.write(_render_scripts())


def list_column_specs(path: Path, answered_specs: Iterable[str]) -> list[str]:
    """Return the specs of a report's columns in order: those of the results, and any that has no lines yet.

    The report lists its columns without their folders and addresses, so each is matched to its spec in the results.
    """
    unmatched = list(answered_specs)
    listed_specs = json.loads(_read_meta(path, "vlmdemo-columns") or "[]")  # Version 1 does not list them.
    matched: dict[int, str] = {}  # By the position in the list.
    for is_match in (_could_be_listed_as, _could_be_listed_without_host):
        for position, listed in enumerate(listed_specs):
            spec = next((spec for spec in unmatched if is_match(spec, listed)), None)
            if spec is not None and position not in matched:
                matched[position] = spec
                unmatched.remove(spec)
    return [matched.get(position, listed) for position, listed in enumerate(listed_specs)] + unmatched


def read_day(path: Path) -> date:
    """Return the day of a report's run. For one that does not say, it is the day on which the file was written."""
    try:
        return date.fromisoformat(_read_meta(path, "vlmdemo-date"))
    except ValueError:
        return date.fromtimestamp(path.stat().st_mtime)


def replace_scores(report: str, scores: ScoresSection, lines: Iterable[Line]) -> str:
    """Return a report with new scores, and its pictures as they are. `lines` are read only to upgrade version 1."""
    if _SCORES_START not in report:
        return report  # It was written before there were grades.
    head, _, rest = report.partition(_SCORES_START)
    old_scores, _, rest = rest.partition(_SCORES_END)
    other_blocks, _, rest = rest.partition(_ROWS_BLOCK_START)
    rows_json, _, _ = rest.partition("</script>")
    state = ""
    if old_header := _OLD_HEADER.search(head):
        redactor = scores.make_redactor()
        grid = json.loads(rows_json)
        if _VERSION_1_TAG in head:
            _add_answer_ids(grid, lines)
            has_labels = any(standing.is_scored for standing in scores.standings)
            is_ungraded = render_data_block("grades", {}) in old_scores and not scores.grades
            # Version 1 lists no columns, so a new section would lack any that has no answers.
            if len(grid["columns"]) > len(scores.standings) and has_labels and is_ungraded:
                kept = head + _SCORES_START + old_scores + _SCORES_END + other_blocks
                return kept + render_data_block("rows", grid) + _render_scripts()
        redact_grid(grid, redactor)
        rows = render_data_block("rows", grid)
        state = redactor.redact_html(f'<div class="state">{old_header[1]}</div>')
        details, details_end, other_blocks = other_blocks.partition("</details>")
        other_blocks = redactor.redact_html(details) + details_end + other_blocks
    else:
        rows = f"{_ROWS_BLOCK_START}{rows_json}</script>\n"
    start = _render_start(scores) + '<section class="summary">'
    return start + scores.render() + state + other_blocks + rows + _render_scripts()


def _render_start(scores: ScoresSection) -> str:
    redactor = scores.make_redactor()
    meta = {
        "vlmdemo-report": str(VERSION),
        "vlmdemo-date": scores.day.isoformat(),
        "vlmdemo-columns": json.dumps([redactor.redact_names(standing.spec) for standing in scores.standings]),
    }
    return render_start(scores.title, join_files(_STATIC, ["report.css"]), meta)


def _read_meta(path: Path, name: str) -> str:
    """Return the content of one of a report's meta tags, or "" if it has none of that name."""
    tag_start = f'<meta name="{name}" content="'
    with path.open(encoding="utf-8") as file:
        for text in islice(file, _META_SEARCH_LINES):
            if text.startswith(tag_start):
                return unescape(text.removeprefix(tag_start).removesuffix('">\n'))
    return ""


def _could_be_listed_as(spec: str, listed: str) -> bool:
    """Tell whether `listed` is this spec, redacted or not. The numbers that tell namesakes apart are ignored."""
    redacted = Redactor([Column.parse(spec).model]).redact_names(spec)
    return listed == spec or (redacted != spec and _NAMESAKE_WORDS.sub("", listed) == _NAMESAKE_WORDS.sub("", redacted))


def _could_be_listed_without_host(spec: str, listed: str) -> bool:
    """Tell whether `listed` is this spec with words left out of its model's name.

    Only the settings that a report was written with say which words were a host, and they may not be at hand.
    """
    model, _, settings = spec.partition(",")
    listed_model, _, listed_settings = listed.partition(",")
    listed_words = _WORD.findall(_NAMESAKE_WORDS.sub("", listed_model.replace(UNNAMED_MODEL, "")))
    return settings == listed_settings and set(listed_words) < set(_WORD.findall(model))


def _describe_size_and_progress(lines: Sequence[Line], column_count: int, planned_cell_count: int) -> str:
    """Return the line on the batch's size, without its last full stop."""
    state = f"{plural(count_inputs(lines), 'input')}, {plural(column_count, 'column')}, {plural(len(lines), 'cell')}"
    if len(lines) < planned_cell_count:
        state += f" of {planned_cell_count:,}. The batch is not finished: another run would go on from here"
    loop_count = sum(is_loop(line) for line in lines)
    if loop_count:
        state += f". {plural(loop_count, 'answer')} ended in a loop, which sampling usually avoids"
    return state


def _add_answer_ids(grid: dict[str, Any], lines: Iterable[Line]) -> None:
    """Give each answer in the grid the id by which it is graded. Version 1 went by the key alone."""
    answer_ids_by_key = defaultdict(list)
    for line in lines:
        if has_answer(line):
            answer_ids_by_key[line["key"]].append(make_answer_id(line))
    for row in grid["rows"]:
        for cell in row["cells"]:
            answer_ids = answer_ids_by_key.get(cell.get("key")) if cell else None
            if answer_ids:
                cell["id"] = answer_ids.pop(0)  # Lines with one key come in the order of their columns.


def _render_scripts() -> str:
    """Return the scripts and the tags that end the page. The style for voting goes wherever its script goes."""
    return f"<style>{join_files(_STATIC, ['voting.css'])}</style>{render_end(join_files(_STATIC, _SCRIPTS))}"
