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
from vlmdemo.ui.parts.controls.column_editor import apply_edit, render_editor
from vlmdemo.ui.parts.controls.controls import add_fields_box, add_option_controls
from vlmdemo.ui.parts.panel.panel import create_panel
from vlmdemo.ui.parts.reply.reply import render_progress_bar
from vlmdemo.ui.parts.tabs.event import OutOfDate, TabEvent
from vlmdemo.ui.parts.tabs.item_tab import ItemTab
from vlmdemo.ui.server.urls import make_download_url
from vlmdemo.ui.services import Services
from vlmdemo.ui.widgets import Updates, combine_triggers, create_widget, render_problem, warn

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
                self._file_list = create_panel("", "batch-list")
                self._upload_button = gr.UploadButton(
                    "Add files", file_count="multiple", size="md", elem_id="batch-upload"
                )
            with gr.Column(min_width=320):
                self.control_components["prompts"] = gr.Textbox(
                    "",
                    label="Prompts, one a line",
                    info="Each is put to every file. With a table, they serve the rows that have none.",
                    placeholder=DEFAULT_PROMPT,
                    lines=3,
                )
                self.control_components["fields"] = add_fields_box()
                with gr.Accordion("Settings for all columns", open=False):
                    self.control_components |= _scoring_fields() | add_option_controls(with_fields=False)
        self._plan = create_panel("", "batch-plan")
        self._editor = create_panel("", "batch-columns")
        with gr.Row(elem_id="batch-buttons"):
            self._run = gr.Button("Run the batch", variant="primary", size="md")
            self._stop = gr.Button("Stop", size="md", interactive=False)
            self._new = gr.Button("New", size="md", visible=False)
        self._grading = create_widget(Path(__file__).with_name("grading.html"))
        self._outcome, self._timer = create_panel("", "batch-outcome"), gr.Timer(_REDRAW_S, active=False)

        setup, status = (
            [self._file_list, self._plan, self._editor],
            [self._outcome, self._run, self._stop, self._new, self._timer],
        )
        self.inputs |= set(self.control_components.values())
        self.outputs |= {*self.inputs, *setup, *status}
        self.store_controls_on_input()
        self.store_columns_on_input(self._editor)
        self.listen(tab.select, self._setup, setup, ignore_if_lost=True, inputs={address})
        self.listen(self._upload_button.upload, self.add_uploads, inputs={address, self._upload_button})
        for event in (self._file_list.pick, self._editor.pick):
            self.listen(event, self.handle_pick, concurrency_limit=1)  # so that replies keep their order
        changes = [self.control_components[name].blur for name in ("prompts", "fields", "limit", "encoding")]
        changes += [self.control_components[name].input for name in ("task", "metric")]
        self.listen(
            combine_triggers(*changes), self._notes, [self._plan], ignore_if_lost=True, trigger_mode="always_last"
        )
        self.listen(
            self._grading.grade,
            self.save_grades,
            [self._grading],
            ignore_if_lost=True,
            inputs={address},
            concurrency_limit=1,
        )
        self.listen(self._run.click, self.start_batch)
        self.listen(self._new.click, self.new, starts_new_item=True)
        self.listen(self._stop.click, self.stop_batch, (), inputs={address}, queue=False)
        self.listen(
            self._timer.tick, self._draw_status, status, ignore_if_lost=True, inputs={address}, trigger_mode="once"
        )

    def draw_item(self, event: TabEvent) -> Updates:
        return self._setup(event) | self._draw_status(event)

    def catch_up(self, event: TabEvent) -> Updates:
        if event.is_out_of_date:
            event.view.report_revision = event.item.state.revision  # another page may have graded it
        return super().catch_up(event)

    def lock_item(self, item: Item) -> AbstractContextManager[None]:
        """Let the files and columns be changed during a run too, which has its own copy of them."""
        return self.history.change_state(item, with_conversation=True)

    def add_uploads(self, event: TabEvent) -> Updates:
        item = event.item
        with self.lock_item(item):  # also on a page that is out of date, which the reply brings up to date
            add_files(item, list(map(Path, event.input_values.get(self._upload_button) or [])))
            item.ever_attached.update(item.paths)
            item.record_change(event.page.id)
            item.updated = time.time()
        return self.catch_up(event)

    def handle_pick(self, event: TabEvent) -> Updates:
        with self.lock_for_change(event):
            try:
                _apply_pick(event.item, event.data.name, event.data.value)
            except UserError as error:
                warn(error)  # and the redraw puts the control back
            event.item.record_change(event.page.id)
        return self.catch_up(event)

    def new(self, event: TabEvent) -> Updates:
        self.move_to_new_item(event)
        return self.show_item(event, push_history=True)

    def stop_batch(self, event: TabEvent) -> None:
        event.item.stop_requested = True

    def start_batch(self, event: TabEvent) -> Updates:
        try:
            job.start(event, self._services)
        except OutOfDate:
            raise
        except UserError as error:
            shown = self._draw_status(event)
            return shown | {self._outcome: render_problem(error) + shown[self._outcome]}
        return self._draw_status(event) | self.draw_address(event)

    def save_grades(self, event: TabEvent) -> Updates:
        """Store the grades that the page sends. They name their batch, which may no longer be the one in view."""
        changes = event.data.changes
        reply: dict[str, Any] = {"request": event.data.request}
        try:
            if item := self.history.get(str(event.data.batch), event.visitor.owner):
                if item.save_problem and not self.history.has_stored_results(item):
                    raise UserError(item.save_problem)
                reply |= store_grades(results.ResultsFolder(self.history.get_results_folder(item)), changes)._asdict()
                item.record_change(event.page.id)  # so that other pages load the report again
            else:
                reply |= {"stored": {}, "refused": dict.fromkeys(changes, "That batch is no longer in your history.")}
        except UserError as error:
            reply["error"] = str(error)
        if refused := reply.get("refused"):
            warn(f"Not saved: {plural(len(refused), 'grade')}. {next(iter(refused.values()))}")
        return {self._grading: reply} | ({} if event.is_out_of_date else self.draw_address(event))

    def _notes(self, event: TabEvent) -> Updates:
        """What a run would take from the table, before any work."""
        try:
            notes = job.plan_of(event.item, event.controls)[1].notes if event.item.files else []
        except UserError as error:
            return {self._plan: f'<p class="warn" role="status">{escape(str(error))}</p>'}
        return {self._plan: "".join(f'<p class="hint">{escape(note)}</p>' for note in notes)}

    def _setup(self, event: TabEvent) -> Updates:
        models = self.picker.list_models(event.visitor.typed_models)
        cards = render_editor(event.item.conversation, models, _COUNTS, locked=False, lettered=False)
        return {self._file_list: file_list(event.item), self._editor: cards} | self._notes(event)

    def _draw_status(self, event: TabEvent) -> Updates:
        item, progress = event.item, job.running_batches.get(event.item)
        outcome, unfinished = ("", False) if progress else _outcome(item, self.history, event.view.report_revision)
        if progress:
            outcome = f'<p class="waiting" role="status">{render_progress_bar(progress)}</p>{_GOES_ON}'
        if item.save_problem:
            warning = f"This batch is not saved in the history, so download its files. {item.save_problem}"
            outcome = render_problem(warning) + outcome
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
        apply_edit(item.conversation, name, value, _COUNTS)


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
        export_file(results.ResultsFolder(history.get_results_folder(item)), name, file)

    run, folder = item.state.run, history.get_results_folder(item)
    if not run:
        return "", False
    error = render_problem(run.error) if run.error else ""
    try:
        board = read_scoreboard(results.ResultsFolder(folder))
    except UserError as unreadable:
        return error or render_problem(unreadable), False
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
        name: make_download_url(name, kind, partial(write, name), item.id)
        for name, kind in _DOWNLOADS.items()
        if (folder / name).exists()
    }
    links = "".join(f'<a href="{address}" download="{name}">{name}</a>' for name, address in addresses.items())
    report = f"{addresses[results.REPORT_HTML]}?{(folder / results.REPORT_HTML).stat().st_mtime_ns}{revision}"
    frame = f'<iframe title="The report" allow="fullscreen" data-batch="{item.id}" src="{report}"></iframe>'
    return f"{head}<span>Download:</span>{links}</div>{frame}", unfinished
