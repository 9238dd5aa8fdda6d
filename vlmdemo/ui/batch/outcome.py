"""What a batch's last run produced, as HTML: how far it got, links to its files, and its report in a frame."""

from functools import partial
from typing import IO, NamedTuple

from vlmdemo.chat.history.history import History
from vlmdemo.chat.history.item import Item
from vlmdemo.core.errors import UserError
from vlmdemo.core.units import plural
from vlmdemo.evals.batches.grading import read_scoreboard
from vlmdemo.evals.batches.storage import results
from vlmdemo.ui.batch.downloads import list_downloads, render_links, write_download
from vlmdemo.ui.server.urls import make_download_url
from vlmdemo.ui.widgets import render_problem


class Outcome(NamedTuple):
    """The content of the panel under the tab's buttons."""

    html: str
    can_resume: bool = False  # Whether the run left cells to answer, pairs to judge, or its report to write.
    unsure_count: int = 0  # The answers that the last run left unsure.


def render_outcome(item: Item, history: History, report_revision: str) -> Outcome:
    """Return the outcome of a batch that is not running. A new `report_revision` makes the report's frame reload."""
    run = item.state.run
    if not run:
        return Outcome("")
    folder = history.get_results_folder(item)
    run_error = render_problem(run.error) if run.error else ""
    try:
        scoreboard = read_scoreboard(results.ResultsFolder(folder))
    except UserError as error:
        return Outcome(run_error or render_problem(error))
    total = max(run.total, scoreboard.cell_count)
    if not total:
        return Outcome(run_error)

    # `ended` stays false if the server was killed during the run. Any report is then an earlier run's, which
    # vlmdemo's first release did not remove when the next run started.
    has_report = run.ended and (folder / results.REPORT_HTML).exists()
    can_resume = scoreboard.cell_count < total or not has_report
    if can_resume:
        facts = [f"Stopped at {scoreboard.cell_count:,} of {total:,} cells"]
    else:
        facts = [f"{plural(total, 'cell')} done"]
    if not can_resume and run.is_judging_unfinished and item.state.verdict_choices.judge:
        can_resume = True
        facts.append("the judge has not finished")
    if scoreboard.failed_count:
        facts.append(f"{scoreboard.failed_count:,} failed")
    if scoreboard.incomplete_count:
        facts.append(f"{scoreboard.incomplete_count:,} incomplete")
    if run.resumed:
        facts.append(f"{run.resumed:,} from an earlier run")
    status = f'<b role="status">{", ".join(facts)}.</b>'
    if not has_report:
        return Outcome(f'{run_error}<div class="done">{status}</div>', can_resume)

    urls = _make_download_urls(item, history)
    # The query string only changes the URL, so that the frame reloads when the report or its grades have changed.
    modified_ns = (folder / results.REPORT_HTML).stat().st_mtime_ns
    report_url = f"{urls[results.REPORT_HTML]}?{modified_ns}{report_revision}"
    frame = f'<iframe title="The report" allow="fullscreen" data-batch="{item.id}" src="{report_url}"></iframe>'
    unsure_count = sum(results.is_unsure(cell.line) for cell in scoreboard.answers_by_id.values())
    return Outcome(f'{run_error}<div class="done">{status}{render_links(urls)}</div>{frame}', can_resume, unsure_count)


def _make_download_urls(item: Item, history: History) -> dict[str, str]:
    """Return a URL for each file of results that the batch has, by the file's name."""

    def write_file(file_name: str, file: IO[bytes]) -> None:
        # The folder is looked up again, since it moves when a batch that could not be stored is stored after all.
        write_download(history.get_results_folder(item), file_name, file)

    return {
        file_name: make_download_url(file_name, media_type, partial(write_file, file_name), item.id)
        for file_name, media_type in list_downloads(history.get_results_folder(item)).items()
    }
