"""A batch that runs on a thread of its own, so that it goes on when its page has closed."""

import logging
import threading
import time
from contextlib import ExitStack, closing
from contextvars import copy_context
from typing import Any
from weakref import WeakKeyDictionary

from vlmdemo.chat.history.item import BatchRun, Item
from vlmdemo.core.errors import UserError, first_line
from vlmdemo.engine.answer import Progress
from vlmdemo.evals.batches.questions import BatchSpec, QuestionSet
from vlmdemo.evals.batches.reading.sources import is_table, read_uploads
from vlmdemo.evals.batches.running.batch import Batch
from vlmdemo.ui.parts.controls.controls import read_options
from vlmdemo.ui.parts.tabs.event import OutOfDate, TabEvent
from vlmdemo.ui.services import Services

log = logging.getLogger(__name__)

_STOP_S = 25  # container runtimes kill after 10 to 30 s

running_batches = WeakKeyDictionary[Item, Progress]()


def start(event: TabEvent, services: Services) -> None:
    """Start the batch with the settings that the page shows."""
    item = event.item
    if len(running_batches) >= services.settings.max_queue:
        raise UserError(f"The server is busy with {len(running_batches)} batches. Try again later.")
    with ExitStack() as claim:
        claim.enter_context(services.history.change_content(item))
        if event.is_out_of_date:
            raise OutOfDate(item.kind)
        services.history.save(item, mark_used=bool(item.files))  # first, since that decides where its results go
        batch = _batch(item, event.controls, services)
        run = item.state.run = item.state.run or BatchRun()
        run.error, item.state.controls = "", event.controls
        item.is_running, running_batches[item] = True, Progress("Starting")
        item.record_change(event.page.id)
        arguments = batch, item, run, services, claim.pop_all()
    # ZeroGPU finds the visitor in the context.
    threading.Thread(target=copy_context().run, args=(_run, *arguments), daemon=True).start()


def _run(batch: Batch, item: Item, run: BatchRun, services: Services, claim: ExitStack) -> None:
    """Run the batch, and then give up the `claim` on its item, which stores that."""
    has_begun = False
    try:
        with closing(batch.run(services.engine, services.settings)) as events:
            for event in events:
                item.last_seen = time.monotonic()
                if item.stop_requested:
                    break
                if isinstance(event, Progress):
                    running_batches[item] = event
                if batch.total and not has_begun:
                    has_begun = True
                    run.total, run.resumed, run.ended = batch.total, batch.resumed, False
                    services.history.save(item)
    except UserError as error:
        run.error = str(error)
    except Exception as error:
        log.exception("A batch failed")
        run.error = f"The batch failed ({first_line(error)}). What was done is kept: run it again."
    finally:
        if batch.total:
            run.total, run.resumed, run.ended = batch.total, batch.resumed, True
        try:
            claim.close()
        finally:
            running_batches.pop(item, None)


def stop_all_batches() -> None:
    """For the server's end: each batch writes its report first."""
    for item in list(running_batches):
        item.stop_requested = True
    for item in list(running_batches):
        if item.content_lock.acquire(timeout=_STOP_S):
            item.content_lock.release()


def plan_of(item: Item, controls: dict[str, Any]) -> tuple[BatchSpec, QuestionSet]:
    prompts = list(dict.fromkeys(filter(None, map(str.strip, (controls["prompts"] or "").splitlines()))))
    limit = (controls.get("limit") or "").strip().replace(",", "")
    if limit and not (limit.isdecimal() and len(limit) < 10):
        raise UserError(f"The sample is {limit!r}; it must be a whole number of questions.")
    named = {name: (controls.get(name) or "").strip() or None for name in ("task", "metric", "encoding")}
    columns_have_prompts = all(column.prompt for column in item.conversation.columns)
    spec = BatchSpec(
        prompts,
        (controls.get("fields") or "").strip(),
        limit=int(limit) if limit else None,
        columns_have_prompts=columns_have_prompts,
        **named,
    )
    return spec, read_uploads(item.files, spec)


def _batch(item: Item, controls: dict[str, Any], services: Services) -> Batch:
    options, out = read_options(controls, services.settings), services.history.get_results_folder(item)
    spec, (questions, notes) = plan_of(item, controls)
    for column in item.conversation.columns:
        services.picker.check_allowed(column.model)
    source = next((path.name for path in item.files if is_table(path)), ".")
    return Batch(questions, list(item.conversation.columns), options, out, source, spec, notes, lambda each: each.file)
