"""The Batch tab's components and what each event does."""

import time
from contextlib import AbstractContextManager
from functools import partial
from html import escape
from pathlib import Path
from typing import IO, Any

import gradio as gr

from vlmdemo.chat.history.history import History
from vlmdemo.chat.history.item import Item
from vlmdemo.core.bundled import FOLDER
from vlmdemo.core.errors import UserError
from vlmdemo.core.units import plural
from vlmdemo.evals.batches.grading import export_file, read_scoreboard, store_grades
from vlmdemo.evals.batches.reading.sources import DEFAULT_PROMPT
from vlmdemo.evals.batches.storage import results
from vlmdemo.evals.scoring.metrics import METRICS
from vlmdemo.families.request import TASKS
from vlmdemo.ui.batch import job
from vlmdemo.ui.batch.files import add_files, file_list, remove_all_files, remove_file, undo_removal
from vlmdemo.ui.parts.controls.column_editor import edit, editor
from vlmdemo.ui.parts.controls.controls import fields_box, option_fields
from vlmdemo.ui.parts.reply.reply import progress_bar
from vlmdemo.ui.parts.tabs.item_tab import Call, ItemTab, OutOfDate, Services
from vlmdemo.ui.server.addresses import download
from vlmdemo.ui.widgets import Values, any_of, panel, problem, warn, widget

_COUNTS, _REDRAW_S = range(1, 17), 0.7
_GOES_ON = '<p class="hint">It goes on if you close this page. You will find it under History.</p>'
_EXAMPLE = FOLDER / "batch"
_DOWNLOADS = {
    results.REPORT_HTML: "text/html",
    results.RESULTS_CSV: "text/csv",
    results.RESULTS_JSONL: "application/jsonl",
}
_DOWNLOADS[results.FIELDS_XLSX] = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"


class BatchTab(ItemTab):
    kind = "batch"

    def __init__(self, services: Services, address: gr.Textbox, tab: gr.Tab) -> None:
        super().__init__(services, address)
        self._services = services
        with gr.Row(elem_id="batch-input", equal_height=True):
            with gr.Column(min_width=320, elem_id="batch-files"):
                self._files = panel("", "batch-list")
                self._upload = gr.UploadButton("Add files", file_count="multiple", size="md", elem_id="batch-upload")
            with gr.Column(min_width=320):
                self.fields["prompts"] = gr.Textbox(
                    "",
                    label="Prompts, one a line",
                    info="Each is put to every file. With a table, they serve the rows that have none.",
                    placeholder=DEFAULT_PROMPT,
                    lines=3,
                )
                self.fields["fields"] = fields_box()
                with gr.Accordion("Settings for all columns", open=False):
                    self.fields |= _scoring_fields() | option_fields(with_fields=False)
        self._plan = panel("", "batch-plan")
        self._editor = panel("", "batch-columns")
        with gr.Row(elem_id="batch-buttons"):
            self._run = gr.Button("Run the batch", variant="primary", size="md")
            self._stop = gr.Button("Stop", size="md", interactive=False)
            self._new = gr.Button("New", size="md", visible=False)
        self._grading = widget("grading")
        self._outcome, self._timer = panel("", "batch-outcome"), gr.Timer(_REDRAW_S, active=False)

        setup, status = (
            [self._files, self._plan, self._editor],
            [self._outcome, self._run, self._stop, self._new, self._timer],
        )
        self.inputs |= set(self.fields.values())
        self.outputs |= {*self.inputs, *setup, *status}
        self.remember_controls()
        self.remember_columns(self._editor)
        self.listen(tab.select, self._setup, setup, quiet=True, inputs={address})
        self.listen(self._upload.upload, self.add, inputs={address, self._upload})
        for event in (self._files.pick, self._editor.pick):
            self.listen(event, self.pick, concurrency_limit=1)  # so that replies keep their order
        changes = [self.fields[name].blur for name in ("prompts", "fields", "limit", "encoding")]
        changes += [self.fields[name].input for name in ("task", "metric")]
        self.listen(any_of(*changes), self._notes, [self._plan], quiet=True, trigger_mode="always_last")
        self.listen(self._grading.grade, self.grade, [self._grading], quiet=True, inputs={address}, concurrency_limit=1)
        self.listen(self._run.click, self.run)
        self.listen(self._new.click, self.new, starts_anew=True)
        self.listen(self._stop.click, self.stop, (), inputs={address}, queue=False)
        self.listen(self._timer.tick, self._status, status, quiet=True, inputs={address}, trigger_mode="once")

    def draw_item(self, call: Call) -> Values:
        return self._setup(call) | self._status(call)

    def catch_up(self, call: Call) -> Values:
        if call.is_behind:
            call.view.report_revision = call.item.state.revision  # another page may have graded it
        return super().catch_up(call)

    def claim(self, item: Item) -> AbstractContextManager[None]:
        """Let the files and columns be changed during a run too, which has its own copy of them."""
        return self.history.noting(item, whole=True)

    def add(self, call: Call) -> Values:
        item = call.item
        with self.claim(item):  # also on a page that is out of date, which the reply brings up to date
            add_files(item, list(map(Path, call.values.get(self._upload) or [])))
            item.ever_attached.update(item.paths)
            item.record_change(call.page.id)
            item.updated = time.time()
        return self.catch_up(call)

    def pick(self, call: Call) -> Values:
        with self.changing(call):
            try:
                _apply_pick(call.item, call.data.name, call.data.value)
            except UserError as error:
                warn(error)  # and the redraw puts the control back
            call.item.record_change(call.page.id)
        return self.catch_up(call)

    def new(self, call: Call) -> Values:
        self.move_to_new_item(call)
        return self.show(call, push=True)

    def stop(self, call: Call) -> None:
        call.item.stop_asked = True

    def run(self, call: Call) -> Values:
        try:
            job.start(call, self._services)
        except OutOfDate:
            raise
        except UserError as error:
            shown = self._status(call)
            return shown | {self._outcome: problem(error) + shown[self._outcome]}
        return self._status(call) | self.addressed(call)

    def grade(self, call: Call) -> Values:
        """Store the grades that the page sends. They name their batch, which may no longer be the one in view."""
        changes = call.data.changes
        reply: dict[str, Any] = {"request": call.data.request}
        try:
            if item := self.history.get(str(call.data.batch), call.visitor.owner):
                if item.save_problem and not self.history.has_stored_results(item):
                    raise UserError(item.save_problem)
                reply |= store_grades(results.ResultsFolder(self.history.results(item)), changes)._asdict()
                item.record_change(call.page.id)  # so that other pages load the report again
            else:
                reply |= {"stored": {}, "refused": dict.fromkeys(changes, "That batch is no longer in your history.")}
        except UserError as error:
            reply["error"] = str(error)
        if refused := reply.get("refused"):
            warn(f"Not saved: {plural(len(refused), 'grade')}. {next(iter(refused.values()))}")
        return {self._grading: reply} | ({} if call.is_behind else self.addressed(call))

    def _notes(self, call: Call) -> Values:
        """What a run would take from the table, before any work."""
        try:
            notes = job.plan_of(call.item, call.controls)[1].notes if call.item.files else []
        except UserError as error:
            return {self._plan: f'<p class="warn" role="status">{escape(str(error))}</p>'}
        return {self._plan: "".join(f'<p class="hint">{escape(note)}</p>' for note in notes)}

    def _setup(self, call: Call) -> Values:
        models = self.picker.models(call.visitor.own_models)
        cards = editor(call.item.conversation, models, _COUNTS, locked=False, lettered=False)
        return {self._files: file_list(call.item), self._editor: cards} | self._notes(call)

    def _status(self, call: Call) -> Values:
        item, progress = call.item, job.running.get(call.item)
        outcome, unfinished = ("", False) if progress else _outcome(item, self.history, call.view.report_revision)
        if progress:
            outcome = f'<p class="waiting" role="status">{progress_bar(progress)}</p>{_GOES_ON}'
        if item.save_problem:
            warning = f"This batch is not saved in the history, so download its files. {item.save_problem}"
            outcome = problem(warning) + outcome
        return {
            self._outcome: outcome,
            self._run: gr.update(value="Resume the batch" if unfinished else "Run the batch", interactive=not progress),
            self._stop: gr.update(interactive=bool(progress)),
            self._new: gr.update(visible=bool(item.updated)),
            self._timer: gr.update(active=bool(progress)),
        }


def _apply_pick(item: Item, name: str, value: Any) -> None:
    """Do what a control in the list of files or the editor of columns says."""
    if name == "example":
        add_files(item, sorted(_EXAMPLE.iterdir()))
    elif name == "clear":
        remove_all_files(item)
    elif name == "drop":
        remove_file(item, str(value))
    elif name == "undo":
        undo_removal(item)
    else:
        edit(item.conversation, name, value, _COUNTS)


def _scoring_fields() -> dict[str, Any]:
    tasks = [("As written", ""), *((label, task) for task, label in TASKS.items())]
    metrics = [("By what is expected", ""), *((title, name) for name, (title, _) in METRICS.items())]
    with gr.Row(elem_classes="answer-fields"):
        return {
            "task": gr.Dropdown(tasks, value="", label="Task", info="The prompt names the object", min_width=150),
            "metric": gr.Dropdown(metrics, value="", label="Score", info="Or a benchmark’s own", min_width=150),
            "limit": gr.Textbox(
                "", label="Sample", max_lines=1, info="Questions, taken evenly", placeholder="All", min_width=150
            ),
            "encoding": gr.Textbox(
                "", label="Encoding", max_lines=1, info="Of the table", placeholder="Unicode", min_width=150
            ),
        }


def _outcome(item: Item, history: History, revision: str) -> tuple[str, bool]:
    """Return what the last run left as HTML, and whether cells are left to do."""

    def write(name: str, file: IO[bytes]) -> None:
        # The folder is looked up again, since it moves when a batch that could not be stored is stored after all.
        export_file(results.ResultsFolder(history.results(item)), name, file)

    run, folder = item.state.run, history.results(item)
    if not run:
        return "", False
    error = problem(run.error) if run.error else ""
    try:
        board = read_scoreboard(results.ResultsFolder(folder))
    except UserError as unreadable:
        return error or problem(unreadable), False
    total = max(run.total, board.cell_count)
    if not total:
        return error, False
    # The first release left the report of the run before, where the server ended in mid-run.
    has_report = run.ended and (folder / results.REPORT_HTML).exists()
    unfinished = board.cell_count < total or not has_report
    facts = [f"Stopped at {board.cell_count:,} of {total:,} cells" if unfinished else f"{plural(total, 'cell')} done"]
    counts = {"failed": board.failed_count, "incomplete": board.incomplete_count, "from an earlier run": run.resumed}
    facts += [f"{count:,} {what}" for what, count in counts.items() if count]
    head = f'{error}<div class="done"><b role="status">{", ".join(facts)}.</b>'
    if not has_report:
        return f"{head}</div>", unfinished
    addresses = {
        name: download(name, kind, partial(write, name), item.id)
        for name, kind in _DOWNLOADS.items()
        if (folder / name).exists()
    }
    links = "".join(f'<a href="{address}" download="{name}">{name}</a>' for name, address in addresses.items())
    report = f"{addresses[results.REPORT_HTML]}?{(folder / results.REPORT_HTML).stat().st_mtime_ns}{revision}"
    frame = f'<iframe title="The report" allow="fullscreen" data-batch="{item.id}" src="{report}"></iframe>'
    return f"{head}<span>Download:</span>{links}</div>{frame}", unfinished
