"""The Batch tab's components, and the handlers of their events.

The tab has two halves, which are redrawn separately. The *setup* is the list of files, the preview of how they will be
read, and the columns. The *status* is the buttons with the progress or the outcome, which a timer redraws during a run.
"""

import time
from contextlib import AbstractContextManager
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr

from vlmdemo.chat.history.item import Item, VerdictChoices
from vlmdemo.core.bundled import EXAMPLES_FOLDER
from vlmdemo.core.errors import UserError
from vlmdemo.core.units import plural
from vlmdemo.evals.batches.reading.sources import DEFAULT_PROMPT
from vlmdemo.evals.batches.storage.results import ResultsFolder
from vlmdemo.evals.scoring.metrics import METRICS
from vlmdemo.families.request import TASKS
from vlmdemo.ui.batch import job, offers
from vlmdemo.ui.batch.choices import ENCODING_MENU, TASK_MENU, apply_choice
from vlmdemo.ui.batch.files import add_files, remove_all_files, remove_file, render_file_list, undo_removal
from vlmdemo.ui.batch.grading import is_read_only, store_changes
from vlmdemo.ui.batch.outcome import Outcome, render_outcome
from vlmdemo.ui.batch.preview import render_preview
from vlmdemo.ui.parts.controls.column_editor import apply_edit, render_editor
from vlmdemo.ui.parts.controls.controls import add_fields_box, add_option_controls
from vlmdemo.ui.parts.panel.panel import create_panel
from vlmdemo.ui.parts.reply.reply import render_progress_bar
from vlmdemo.ui.parts.tabs.event import OutOfDate, TabEvent
from vlmdemo.ui.parts.tabs.item_tab import ItemTab
from vlmdemo.ui.services import Services
from vlmdemo.ui.widgets import Updates, combine_triggers, create_widget, render_problem, warn

_ALLOWED_COLUMN_COUNTS = range(1, 17)
_STATUS_INTERVAL_S = 0.7
_EXAMPLE_FOLDER = EXAMPLES_FOLDER / "batch"
_BACKGROUND_HINT = '<p class="hint">It goes on if you close this page. You will find it under History.</p>'
_CHANGED_NOTE = (
    '<p class="warn" role="status">The files, columns or settings have changed since the results below were made. '
    "Run the batch to update them.</p>"
)
_ZERO_GPU_HINT = '<p class="hint">Keep this page in view, or the batch may stop until you resume it.</p>'


class BatchTab(ItemTab):
    """The components of the Batch tab, and their handlers."""

    kind = "batch"

    def __init__(self, services: Services, address_field: gr.Textbox, tab: gr.Tab) -> None:
        super().__init__(services, address_field)
        self._services = services
        self._add_setup_components()
        self._add_status_components()
        self._add_listeners(tab)

    # Building the tab.

    def _add_setup_components(self) -> None:
        """Add the list of files, the prompts and settings, the preview, and the columns."""
        with gr.Row(elem_id="batch-input", equal_height=True):
            with gr.Column(min_width=320, elem_id="batch-files"):
                self._file_list = create_panel("", "batch-list")
                self._upload_button = gr.UploadButton(
                    "Add files", file_count="multiple", size="md", elem_id="batch-upload"
                )
            with gr.Column(min_width=320):
                self.control_components["task"] = _add_task_menu()
                self.control_components["prompts"] = gr.Textbox(
                    "",
                    label="Prompts, one a line",
                    info="Each is put to every file, or to a table’s rows that have none.",
                    placeholder=DEFAULT_PROMPT,
                    lines=2,
                )
                self.control_components["fields"] = add_fields_box()
                with gr.Accordion("Settings for all columns", open=False):
                    self.control_components |= _add_scoring_controls()
                    self.control_components |= add_option_controls(with_fields=False)
        self._preview = create_panel("", "batch-plan")
        self._column_editor = create_panel("", "batch-columns")

    def _add_status_components(self) -> None:
        with gr.Row(elem_id="batch-buttons"):
            self._run_button = gr.Button("Run the batch", variant="primary", size="md", elem_id="batch-run")
            self._stop_button = gr.Button("Stop", size="md", visible=False, elem_id="batch-stop")
            self._new_button = gr.Button("New", size="md", visible=False)
        self._chosen = create_panel("", "batch-chosen")  # The judge and the reference, once there are any.
        self._offer_form = create_widget(Path(__file__).with_name("offers.html"), "", "batch-offers")
        # Its script relays the grades that the user gives in the report's frame to `save_grades`.
        self._grading = create_widget(Path(__file__).with_name("grading.html"))
        self._outcome = create_panel("", "batch-outcome")
        self._timer = gr.Timer(_STATUS_INTERVAL_S, active=False)

    def _add_listeners(self, tab: gr.Tab) -> None:
        """Declare the tab's default inputs and outputs, and connect each of its events to a handler."""
        controls = self.control_components
        setup_outputs = [self._file_list, self._preview, self._column_editor]
        status_outputs = [
            self._chosen,
            self._outcome,
            self._run_button,
            self._stop_button,
            self._new_button,
            self._timer,
        ]
        self.inputs |= set(controls.values())
        self.outputs |= {*self.inputs, *setup_outputs, *status_outputs, self._offer_form}

        self.store_controls_on_input()
        self.store_columns_on_input(self._column_editor)
        self.listen_in_turn(
            tab.select, self._draw_setup, outputs=setup_outputs, ignore_if_lost=True, inputs={self.address_field}
        )
        self.listen(
            self._upload_button.upload,
            self.add_uploads,
            inputs={self.address_field, self._upload_button},
            js="(...values) => Place.stampWhenLoaded('batch', values)",
        )
        for panel in (self._file_list, self._column_editor):
            self.listen_to_choices(panel, panel.pick, self.handle_pick)
        self.listen_to_choices(self._preview, self._preview.pick, self.handle_choice)
        spec_changed = combine_triggers(
            *(controls[name].blur for name in ("prompts", "fields", "limit", "encoding")),
            *(controls[name].input for name in ("task", "metric")),
        )
        self.listen(
            spec_changed,
            self._draw_preview,
            [self._preview],
            ignore_if_lost=True,
            trigger_mode="always_last",
        )
        self.listen(
            self._grading.grade,
            self.save_grades,
            [self._grading],
            ignore_if_lost=True,
            inputs={self.address_field},
            concurrency_limit=1,
        )
        self.listen_to_choices(self._offer_form, self._offer_form.choose, self.handle_offer)
        self.listen(self._run_button.click, self.start_batch)
        self.listen(self._new_button.click, self._open_new_batch, starts_new_item=True)
        self.listen(self._stop_button.click, self.stop_batch, outputs=(), inputs={self.address_field}, queue=False)
        self.listen(
            self._timer.tick,
            self._follow_run,
            status_outputs,
            ignore_if_lost=True,
            inputs={self.address_field},
            trigger_mode="once",
        )

    # Hooks of the base class.

    def draw_item(self, event: TabEvent) -> Updates:
        return self._draw_setup(event) | self._draw_status(event) | {self._offer_form: ""}

    def catch_up(self, event: TabEvent) -> Updates:
        if event.is_out_of_date:  # Another page may have graded the batch, so reload the report.
            event.tab_state.report_revision = event.item.state.revision
        return super().catch_up(event)

    def lock_item(self, item: Item) -> AbstractContextManager[None]:
        """Allow changes to the files and the columns even during a run, since the run has its own copy of them."""
        return self.history.change_state(item, with_conversation=True)

    # Handlers.

    def add_uploads(self, event: TabEvent) -> Updates:
        """Add the uploaded files. That is allowed even on a page that is out of date, which the reply then updates."""
        item = event.item
        uploaded_paths = event.input_values.get(self._upload_button) or []
        with self.lock_item(item):
            add_files(item, [Path(path) for path in uploaded_paths])
            item.ever_attached.update(item.paths)  # Deleting the batch then deletes even the files removed from it.
            item.record_change(event.page.id)
            item.updated = time.time()  # This lists the batch in the history.
        return self.catch_up(event)

    def handle_pick(self, event: TabEvent) -> Updates:
        """Handle a control in the list of files or the column editor, and redraw the tab."""
        with self.lock_for_change(event):
            try:
                _apply_pick(event.item, event.data.name, event.data.value)
            except UserError as error:
                warn(error)  # The redraw below puts the control back as it was.
            event.item.record_change(event.page.id)  # Even an Undo that fails may have brought some files back.
        return self.catch_up(event)

    def handle_choice(self, event: TabEvent) -> Updates:
        """Handle a menu of the preview, and redraw the tab."""
        menu, value = str(event.data.name), str(event.data.value)
        if menu in (ENCODING_MENU, TASK_MENU):
            return self.set_controls(event, {menu: value}) | self.catch_up(event)
        with self.lock_for_change(event):
            apply_choice(event.item, menu, value)
            event.item.record_change(event.page.id)  # Another page must show the choice before it can run the batch.
        return self.catch_up(event)

    def handle_offer(self, event: TabEvent) -> Updates:
        """Open, redraw or close the form for a judge or a reference, or keep its choice and run the batch."""
        item = event.item
        offer, action, values = event.data.offer, event.data.action, event.data.values
        if action == "close":
            return {self._offer_form: ""}
        if action == "open":
            return self._draw_offer_form(event, offer, item.state.verdict_choices)
        if action == "remove":
            self._keep_choices(event, offers.read_form(item, offer, {}))
            gr.Info("Removed. Run the batch to update its report.")
            return self.catch_up(event)
        choices = offers.read_form(item, offer, values)
        if action != "run":
            return self._draw_offer_form(event, offer, choices)
        if offer == "judge":
            cost = job.describe_judging_cost(event, choices, self._services)
            if cost != values.get("cost"):
                warn("The number of calls or their cost has changed. Check them, and press again.")
                return self._draw_offer_form(event, offer, choices)
        self._keep_choices(event, choices)
        return self.start_batch(event) | self.draw_address(event)

    def _keep_choices(self, event: TabEvent, choices: VerdictChoices) -> None:
        with self.lock_for_change(event):
            event.item.state.verdict_choices = choices
            event.item.record_change(event.page.id)

    def _open_new_batch(self, event: TabEvent) -> Updates:
        self.move_to_new_item(event)
        return self.show_item(event, add_back_step=True)

    def start_batch(self, event: TabEvent) -> Updates:
        """Start or resume the batch. If it cannot start, show why above the outcome of the previous run."""
        try:
            job.start_in_background(event, self._services)
        except OutOfDate:
            raise  # The base class answers this by redrawing the whole tab.
        except UserError as error:
            updates = self._draw_status(event)
            updates[self._outcome] = render_problem(error) + updates[self._outcome]
            return updates
        return self._draw_status(event) | self.draw_address(event) | {self._offer_form: ""}

    def _follow_run(self, event: TabEvent) -> Updates:
        job.renew_token(event)
        return self._draw_status(event)

    def stop_batch(self, event: TabEvent) -> None:
        event.item.stop_requested = True

    def save_grades(self, event: TabEvent) -> Updates:
        """Store the grades and votes that grading.js sends, and reply with the outcome.

        The reply has "stored" and "refused" grades, by the answer's id. If it has an "error" instead, the script will
        send the grades again.
        """
        reply: dict[str, Any] = {"request": event.data.request}  # By this id, the script recognizes the reply.
        try:
            reply |= self._store_grades(event)
        except UserError as error:
            reply["error"] = str(error)
        refusals = list(reply.get("refused", {}).values())
        if refusals:
            warn(f"Not saved: {plural(len(refusals), 'change')}. {refusals[0]}")
        updates: Updates = {self._grading: reply}
        # A page that is out of date must keep its old revision, so that it still finds out and catches up.
        if not event.is_out_of_date:
            updates |= self.draw_address(event)
        return updates

    def _store_grades(self, event: TabEvent) -> dict[str, Any]:
        """Store the event's grades in the batch that they name, which may no longer be the one that the tab shows."""
        changes = event.data.changes
        item = self.history.get(str(event.data.batch), event.visitor.owner)
        if item is None:
            return {"stored": {}, "refused": dict.fromkeys(changes, "That batch is no longer in your history.")}
        if item.save_problem and not self.history.has_stored_results(item):
            # The results are in a temporary folder, where grades would not outlast this process.
            raise UserError(item.save_problem)
        reply = store_changes(ResultsFolder(self.history.get_results_folder(item)), changes)
        if not is_read_only(changes):
            item.record_change(event.page.id)  # This makes other pages reload the report.
        return reply

    # Drawing.

    def _draw_setup(self, event: TabEvent) -> Updates:
        models = self.picker.list_models(event.visitor.typed_models)
        editor = render_editor(
            event.item.conversation,
            models,
            _ALLOWED_COLUMN_COUNTS,
            locked=False,
            lettered=False,
            shows_sizes=self.picker.is_menu_open,
        )
        updates = {self._file_list: render_file_list(event.item), self._column_editor: editor}
        return updates | self._draw_preview(event)

    def _draw_preview(self, event: TabEvent) -> Updates:
        return {self._preview: render_preview(event, self.settings, self.picker)}

    def _draw_offer_form(self, event: TabEvent, offer: str, choices: VerdictChoices) -> Updates:
        if offer != "judge":
            return {self._offer_form: offers.render_reference_form(event.item)}
        cost = problem = ""
        is_contestant = False
        try:
            if choices.judge:
                is_contestant = job.is_judge_a_contestant(event.item, choices.judge, self._services)
                cost = job.describe_judging_cost(event, choices, self._services)
        except UserError as error:
            problem = str(error)
        models = self.picker.list_models(event.visitor.typed_models)
        return {self._offer_form: offers.render_judge_form(event.item, choices, models, cost, problem, is_contestant)}

    def _draw_status(self, event: TabEvent) -> Updates:
        item = event.item
        progress = job.running_batches.get(item)
        if progress is not None:
            hint = _ZERO_GPU_HINT if self._services.settings.zero_gpu else _BACKGROUND_HINT
            if notice := job.judging_notices.get(item):
                hint = f'<p class="hint">{escape(notice)}</p>{hint}'
            outcome = Outcome(f'<p class="waiting" role="status">{render_progress_bar(progress)}</p>{hint}')
        else:
            outcome = render_outcome(item, self.history, event.tab_state.report_revision)
        save_warning = ""
        if item.save_problem:
            message = f"This batch is not saved in the history, so download its files. {item.save_problem}"
            save_warning = render_problem(message)
        is_running = progress is not None
        run_label = "Resume the batch" if outcome.can_resume else "Run the batch"
        # This note is not part of the outcome, where its coming and going would reload the report's frame.
        changed_note = _CHANGED_NOTE if job.has_changed_since_run(event) else ""
        return {
            self._chosen: "" if is_running else offers.render_chosen(item, outcome.unsure_count) + changed_note,
            self._outcome: save_warning + outcome.html,
            self._run_button: gr.update(value=run_label, interactive=not is_running),
            self._stop_button: gr.update(visible=is_running),
            self._new_button: gr.update(visible=item.is_listed),
            self._timer: gr.update(active=is_running),
        }


def _apply_pick(item: Item, name: str, value: Any) -> None:
    """Apply the value of the control with this name, in the list of files or the column editor."""
    if name == "example":
        add_files(item, sorted(_EXAMPLE_FOLDER.iterdir()))
    elif name == "clear":
        remove_all_files(item)
    elif name == "drop":
        remove_file(item, str(value))
    elif name == "undo":
        undo_removal(item)
    else:
        apply_edit(item.conversation, name, value, _ALLOWED_COLUMN_COUNTS)


def _add_task_menu() -> gr.Dropdown:
    choices = [("Answer the prompts", "")]  # Each choice is a label and a value.
    choices += [(label, task) for task, label in TASKS.items()]
    hint = f"For PDFs, try {TASKS['markdown']}. For clips, try {TASKS['when']}, with what to look for as the prompt."
    return gr.Dropdown(choices, value="", label="Task", info=hint)


def _add_scoring_controls() -> dict[str, Any]:
    """Add the settings that only a batch has, and return them by name."""
    metric_choices = [("By what is expected", "")]
    metric_choices += [(title, name) for name, (title, _) in METRICS.items()]
    with gr.Row(elem_classes="answer-fields"):
        metric = gr.Dropdown(metric_choices, value="", label="Score", info="Or a benchmark’s own", min_width=150)
        limit = gr.Textbox(
            "", label="Sample", max_lines=1, info="Questions, taken evenly", placeholder="All", min_width=150
        )
        encoding = gr.Textbox(
            "", label="Encoding", max_lines=1, info="Of the table", placeholder="Detected", min_width=150
        )
    return {"metric": metric, "limit": limit, "encoding": encoding}
