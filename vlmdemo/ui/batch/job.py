"""Run a batch on a thread of its own, so that it goes on after its page has closed."""

import hashlib
import json
import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from contextvars import copy_context
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import gradio as gr
from gradio.context import LocalContext

from vlmdemo.chat.history.item import BatchRun, Item, VerdictChoices
from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.fields import list_field_names
from vlmdemo.engine.answer import Progress
from vlmdemo.evals.batches.judging.judge import Judge
from vlmdemo.evals.batches.judging.running import JudgingNotice, estimate_judging
from vlmdemo.evals.batches.questions import BatchSpec
from vlmdemo.evals.batches.reading.headings import FIELD_ROLE_PREFIX
from vlmdemo.evals.batches.reading.sources import is_table, read_uploads
from vlmdemo.evals.batches.running.batch import Batch
from vlmdemo.evals.batches.storage.results import ResultsFolder
from vlmdemo.ui.batch.choices import PageControlNames, get_choices
from vlmdemo.ui.batch.offers import find_reference
from vlmdemo.ui.parts.controls.controls import read_options
from vlmdemo.ui.parts.tabs.event import OutOfDate, TabEvent
from vlmdemo.ui.services import Services
from vlmdemo.ui.visitor import Visitor

_SHUTDOWN_TIMEOUT_S = 25  # Container runtimes kill a process 10 to 30 s after asking it to stop.
_MAX_SAMPLE_DIGITS = 9

log = logging.getLogger(__name__)

# This holds the latest progress of each batch that is running.
running_batches = WeakKeyDictionary[Item, Progress]()
# This holds the number and cost of the calls of each judge that is at work.
judging_notices = WeakKeyDictionary[Item, str]()


class _Starter(NamedTuple):
    """Who started a running batch. ZeroGPU charges each of its calls to the token in the headers of `request`."""

    visitor: Visitor
    request: gr.Request


_starters = WeakKeyDictionary[Item, _Starter]()


def start_in_background(event: TabEvent, services: Services) -> None:
    """Start the event's batch, with the settings that its page shows. Raise UserError if it cannot start."""
    item = event.item
    if len(running_batches) >= services.settings.max_queue:
        raise UserError(f"The server is busy with {len(running_batches)} batches. Try again later.")
    with ExitStack() as stack:
        stack.enter_context(services.history.change_content(item))
        if event.is_out_of_date:
            raise OutOfDate(item.kind)
        # Save first, since the folder for the results depends on whether the item could be stored.
        services.history.save(item, mark_used=bool(item.files))  # A batch with files is listed from now on.
        batch = _build_batch(item, event.controls, services)
        run = item.state.run or BatchRun()
        run.error = ""
        item.state.run = run
        item.state.controls = event.controls
        item.is_running = True
        running_batches[item] = Progress("Starting")
        item.record_change(event.page.id)
        unlock_item = stack.pop_all().close  # The item stays locked after this block. The thread unlocks it.
    context = copy_context()  # ZeroGPU finds the visitor in the context variables.
    request = LocalContext.request.get(None)
    if request is not None:
        _starters[item] = _Starter(event.visitor, request)
    thread_arguments = (_run_batch, batch, item, run, _digest_setup(event), services, unlock_item)
    threading.Thread(target=context.run, args=thread_arguments, daemon=True).start()


def renew_token(event: TabEvent) -> None:
    """Give a running batch this event's ZeroGPU token, since the one that it began with expires.

    Only the browser that started it does so. Another under the same login may have someone else's quota.
    """
    starter = _starters.get(event.item)
    latest = LocalContext.request.get(None)
    if starter and starter.visitor is event.visitor and latest and "x-ip-token" in latest.headers:
        starter.request.request = latest.request  # The batch's threads hold this wrapper, and read through it.


def stop_all_batches() -> None:
    """Stop every batch, and wait for each to write its report. Call this when the server shuts down."""
    for item in list(running_batches):
        item.stop_requested = True
    for item in list(running_batches):
        item.wait_until_idle(_SHUTDOWN_TIMEOUT_S)


def describe_judging_cost(event: TabEvent, choices: VerdictChoices, services: Services) -> str:
    """Return the number and cost of the calls that this judge would need. Raise UserError if they cannot be known."""
    judge = _make_judge_spec(choices.judge, services)
    run = event.item.state.run
    folder = ResultsFolder(services.history.get_results_folder(event.item))
    lines = folder.read_lines()
    if run is None or len(lines) < run.total:
        raise UserError("Finish the batch first, so that the judge's calls can be counted.")
    if has_changed_since_run(event):
        raise UserError(
            "The files, columns or settings have changed. Run the batch first, so that the calls can be counted."
        )
    return estimate_judging(folder, judge, choices.criteria, lines).text


def is_judge_a_contestant(item: Item, model: str, services: Services) -> bool:
    """Return whether a judge's model is also that of a column. Raise UserError if the visitor may not use it."""
    judge = Judge.from_spec(_make_judge_spec(model, services))
    return any(judge.is_model_of(column) for column in item.conversation.columns)


def has_changed_since_run(event: TabEvent) -> bool:
    """Return whether the batch's files, columns or settings are known to differ from those of its last run."""
    run = event.item.state.run
    return bool(run and run.setup and run.setup != _digest_setup(event))


def _make_judge_spec(model: str, services: Services) -> str:
    """Return the judge as a column's spec, or raise UserError if the visitor may not use that model."""
    services.picker.check_allowed(model)
    return services.picker.make_column(model).spec


def _digest_setup(event: TabEvent) -> str:
    item = event.item
    file_names = [path.name for path in item.files]
    column_specs = [column.spec for column in item.conversation.columns]
    controls = {name: value for name, value in event.controls.items() if value}
    setup = json.dumps([file_names, column_specs, controls, get_choices(item).model_dump()], sort_keys=True)
    return hashlib.sha256(setup.encode()).hexdigest()[:16]


def read_batch_spec(item: Item, controls: dict[str, Any]) -> BatchSpec:
    """Return what the tab's controls and the table's menus say about the questions to ask and how to score them."""

    def read_text(name: str) -> str:
        return (controls.get(name) or "").strip()

    lines = [line.strip() for line in read_text("prompts").splitlines()]
    distinct_prompts = dict.fromkeys(line for line in lines if line)
    choices = get_choices(item)
    # A column may have been chosen for a field that is no longer asked for.
    field_roles = {FIELD_ROLE_PREFIX + name for name in list_field_names(read_text("fields"))}
    roles = {
        role: heading
        for role, heading in choices.roles.items()
        if role in field_roles or not role.startswith(FIELD_ROLE_PREFIX)
    }
    return BatchSpec(
        prompts=list(distinct_prompts),
        fields=read_text("fields"),
        task=read_text("task") or None,
        metric=read_text("metric") or None,
        limit=_parse_sample_size(read_text("limit")),
        encoding=read_text("encoding") or None,
        columns_have_prompts=all(column.prompt for column in item.conversation.columns),
        roles=roles,
        label_format=choices.label_format,
        date_order=choices.date_order,
        controls=PageControlNames(),
    )


def _parse_sample_size(text: str) -> int | None:
    """Return the number in the Sample box, or None if the box is empty, which means all questions."""
    digits = text.replace(",", "")
    if not digits:
        return None
    if not digits.isdecimal() or len(digits) > _MAX_SAMPLE_DIGITS:
        raise UserError(f"The sample is {digits!r}; it must be a whole number of questions.")
    return int(digits)


def _build_batch(item: Item, controls: dict[str, Any], services: Services) -> Batch:
    """Read the item's files and settings into a batch that is ready to run."""
    options = read_options(controls, services.settings)
    results_folder = services.history.get_results_folder(item)
    spec = read_batch_spec(item, controls)
    question_set = read_uploads(item.files, spec)
    for column in item.conversation.columns:
        services.picker.check_allowed(column.model)
    spec = replace(spec, reference=find_reference(item))
    choices = item.state.verdict_choices
    if choices.judge:
        spec = replace(spec, judge=_make_judge_spec(choices.judge, services), criteria=choices.criteria)
    table_names = [path.name for path in item.files if is_table(path)]
    return Batch(
        questions=question_set.questions,
        columns=list(item.conversation.columns),
        options=options,
        out=results_folder,
        spec=spec,
        notes=question_set.notes,
        # The report's commands name the files as the user knows them, and not by their paths on the server. Without a
        # table, they read the current folder.
        source=table_names[0] if table_names else ".",
        show_path=lambda question: question.file,
    )


def _run_batch(
    batch: Batch, item: Item, run: BatchRun, setup: str, services: Services, unlock_item: Callable[[], None]
) -> None:
    """Run a batch, and record its outcome in `run`. Then call `unlock_item`, which also saves the item."""
    has_saved_start = False
    has_reached_end = False
    try:
        with closing(batch.run(services.engine, services.settings)) as events:
            for event in events:
                item.last_seen = time.monotonic()  # Or the history would take it for idle when a long run ends.
                if item.stop_requested:
                    break
                if isinstance(event, JudgingNotice):
                    judging_notices[item] = event.message
                elif isinstance(event, Progress):
                    running_batches[item] = event
                # The total is 0 until the batch has listed its cells. Until then, the earlier run's counts stay.
                if batch.total and not has_saved_start:
                    has_saved_start = True
                    _record_counts(run, batch, has_ended=False)
                    services.history.save(item)
            else:
                has_reached_end = True
    except UserError as error:
        run.error = str(error)
    except Exception as error:
        log.exception("A batch failed")
        run.error = f"The batch failed ({first_line(error)}). What was done is kept: run it again."
    finally:
        if batch.total:
            _record_counts(run, batch, has_ended=True)
            run.setup = setup
            run.is_judging_unfinished = bool(batch.spec.judge) and not has_reached_end
        judging_notices.pop(item, None)
        _starters.pop(item, None)
        try:
            unlock_item()
        finally:
            running_batches.pop(item, None)


def _record_counts(run: BatchRun, batch: Batch, has_ended: bool) -> None:
    run.total = batch.total
    run.resumed = batch.resumed_count
    run.ended = has_ended
