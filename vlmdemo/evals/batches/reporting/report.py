"""Writes `report.html`, a single file that opens offline, and updates its scores after a grade.

The file has three parts, in this order:

1. The page from `static/report.html`. Its *scores section*, between two marker comments, is all that a grade changes.
2. The data blocks from `grid`, which hold the answers and their pictures.
3. The scripts, which draw the grid of answers from those blocks.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from html import escape, unescape
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from vlmdemo.core.units import plural
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.evals.batches.reporting.conclusion import Evidence
from vlmdemo.evals.batches.reporting.grid import FinishedCell, count_inputs, render_data_block, write_grid
from vlmdemo.evals.batches.reporting.standings import Standing
from vlmdemo.evals.batches.reporting.summary import render_summary
from vlmdemo.evals.batches.storage.grades import make_answer_id
from vlmdemo.evals.batches.storage.results import Line, has_answer, is_loop
from vlmdemo.views.viewer_html import join_files, read_viewer_script, read_viewer_style

VERSION = 2  # The version of the report's format.

_STATIC = Path(__file__).parent / "static"
_SCRIPTS = ("grading.js", "pair.js", "voting.js", "report.js")  # In load order.

_SCORES_START = "<!--scores-->"
_SCORES_END = "<!--/scores-->"
_VERSION_1_TAG = '<meta name="vlmdemo-report" content="1">'
_COLUMNS_TAG_START = '<meta name="vlmdemo-columns" content="'
_COLUMNS_TAG_SEARCH_LINES = 10
_ROWS_BLOCK_START = '<script type="application/json" id="rows">'


class RunDetails(NamedTuple):
    """What a report says of the run as a whole."""

    cell_count: int  # This includes the cells that are not done.
    command: str  # The command that repeats the batch.
    notes: Sequence[str]
    warnings: Sequence[str]


class ScoresSection(NamedTuple):
    """The part of a report that a grade or a vote changes."""

    standings: Sequence[Standing]
    metric: str | None
    grades: dict[str, dict[str, Any]]  # Each graded line's `grade`, by its answer id.
    evidence: Evidence

    @property
    def summary(self) -> str:
        return render_summary(self.standings, self.metric, self.evidence)

    def render(self) -> str:
        grades_block = render_data_block("grades", self.grades)
        return f'{_SCORES_START}<div id="scores">{self.summary}</div>{grades_block}{_SCORES_END}'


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
    template = (_STATIC / "report.html").read_text(encoding="utf-8")
    page = template.format(
        version=VERSION,
        columns=escape(json.dumps([standing.spec for standing in standings])),
        style=read_viewer_style() + join_files(_STATIC, ["report.css"]),
        state=escape(_describe_size_and_progress(lines, len(standings), details.cell_count)),
        command=escape(details.command),
        notes="".join(f"<li>{escape(note)}</li>" for note in details.notes),
        warnings="".join(f'<p class="warning">{escape(warning)}</p>' for warning in details.warnings),
        scores=ScoresSection(standings, metric, grades, evidence).render(),
    )
    file.write(page)
    write_grid(file, cells, standings, checkpoints)
    file.write(_render_scripts())


def read_column_specs(path: Path) -> list[str]:
    """Return the specs of a report's columns, which include any with no answers yet. Version 1 does not list them."""
    with path.open(encoding="utf-8") as file:
        for text in islice(file, _COLUMNS_TAG_SEARCH_LINES):
            if text.startswith(_COLUMNS_TAG_START):
                attribute = text.removeprefix(_COLUMNS_TAG_START).removesuffix('">\n')
                return json.loads(unescape(attribute))
    return []


def replace_scores(report: str, scores: ScoresSection, lines: Iterable[Line]) -> str:
    """Return a report with new scores, and its pictures as they are. `lines` are read only to upgrade version 1."""
    if _SCORES_START not in report:
        return report  # It was written before there were grades.
    head, _, rest = report.partition(_SCORES_START)
    old_scores, _, grid = rest.partition(_SCORES_END)
    if _VERSION_1_TAG not in head:
        return head + scores.render() + _replace_scripts(grid)

    grid = _upgrade_version_1_grid(grid, lines)
    had_no_grades = render_data_block("grades", {}) in old_scores
    has_labels = any(standing.is_scored for standing in scores.standings)  # Without them, the summary offers voting.
    if has_labels and had_no_grades and not scores.grades:
        # No score has changed, so keep the old section. In version 1, a new one would lack any unanswered column.
        return head + _SCORES_START + old_scores + _SCORES_END + grid
    return head + scores.render() + grid


def _describe_size_and_progress(lines: Sequence[Line], column_count: int, planned_cell_count: int) -> str:
    """Return the line under the report's title, without its last full stop."""
    state = f"{plural(count_inputs(lines), 'input')}, {plural(column_count, 'column')}, {plural(len(lines), 'cell')}"
    if len(lines) < planned_cell_count:
        state += f" of {planned_cell_count:,}. The batch is not finished: run it again to go on"
    loop_count = sum(is_loop(line) for line in lines)
    if loop_count:
        state += f". {plural(loop_count, 'answer')} ended in a loop, which sampling usually avoids"
    return state


def _upgrade_version_1_grid(html: str, lines: Iterable[Line]) -> str:
    """Give the answers their ids, and the page the scripts that grade by them. Version 1 went by the key alone."""
    answer_ids_by_key = defaultdict(list)
    for line in lines:
        if has_answer(line):
            answer_ids_by_key[line["key"]].append(make_answer_id(line))
    other_blocks, _, rest = html.rpartition(_ROWS_BLOCK_START)
    rows_json, _, _ = rest.partition("</script>")
    grid = json.loads(rows_json)
    for row in grid["rows"]:
        for cell in row["cells"]:
            answer_ids = answer_ids_by_key.get(cell.get("key")) if cell else None
            if answer_ids:
                cell["id"] = answer_ids.pop(0)  # Lines with one key come in the order of their columns.
    return other_blocks + render_data_block("rows", grid) + _render_scripts()


def _replace_scripts(grid: str) -> str:
    """Give a report today's scripts, so that one from an earlier release can be voted on. They follow the rows."""
    other_blocks, rows_start, rest = grid.partition(_ROWS_BLOCK_START)
    rows_json, rows_end, _ = rest.partition("</script>\n")
    return other_blocks + rows_start + rows_json + rows_end + _render_scripts()


def _render_scripts() -> str:
    """Return the scripts and the tags that end the page. The style for voting goes wherever its script goes."""
    style = join_files(_STATIC, ["voting.css"])
    script = f"{read_viewer_script()}\n{join_files(_STATIC, _SCRIPTS)}"
    return f"<style>{style}</style><script>{script}</script></body></html>\n"
