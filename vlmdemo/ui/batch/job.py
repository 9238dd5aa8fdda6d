"""A batch that runs on a thread of its own, so that it goes on when its page has closed."""

import logging
import threading
import time
from contextlib import closing
from contextvars import copy_context
from weakref import WeakKeyDictionary

from vlmdemo.answer import Progress
from vlmdemo.batches.questions import Asking, Plan
from vlmdemo.batches.run import Batch
from vlmdemo.batches.sources import is_table, of_uploads
from vlmdemo.errors import UserError, first_line
from vlmdemo.history.item import Item
from vlmdemo.ui.parts.controls import options_of
from vlmdemo.ui.parts.item_tab import Services

log = logging.getLogger(__name__)

_STOP_S = 25  # container runtimes kill after 10 to 30 s

running = WeakKeyDictionary[Item, Progress]()
unsaved = WeakKeyDictionary[Item, str]()  # why the history could not store a batch as its run left it


def start(item: Item, services: Services) -> None:
    """Start the batch.

    The item's state gets `run`: its `total`, how many were `resumed`, any `error`, and whether it `ended`. These go on
    describing the last run until this one changes the results, which it never does if it is stopped early enough.
    """
    batch = _batch(item, services)
    if len(running) >= services.settings.max_queue:
        raise UserError(f"The server is busy with {len(running)} batches. Try again later.")
    if not item.busy.acquire(timeout=1):
        raise UserError("This batch is still running.")
    item.stop_asked, running[item] = False, Progress("Starting")
    last_run = item.state.get("run") or {"total": 0, "resumed": 0, "ended": True}
    item.state["run"] = last_run | {"error": ""}
    # ZeroGPU finds the visitor in the context.
    threading.Thread(target=copy_context().run, args=(_run, batch, item, services), daemon=True).start()


def _run(batch: Batch, item: Item, services: Services) -> None:
    run, has_begun = item.state["run"], False
    try:
        with closing(batch.run(services.engine, services.settings)) as events:
            for event in events:
                item.seen = time.monotonic()
                if item.stop_asked:
                    break
                if isinstance(event, Progress):
                    running[item] = event
                if batch.total and not has_begun:
                    has_begun = True
                    run |= {"total": batch.total, "resumed": batch.resumed, "ended": False}
                    save(item, services, used=False)
    except UserError as error:
        run["error"] = str(error)
    except Exception as error:
        log.exception("A batch failed")
        run["error"] = f"The batch failed ({first_line(error)}). What was done is kept: run it again."
    finally:
        if batch.total:
            run |= {"total": batch.total, "resumed": batch.resumed, "ended": True}
        try:
            save(item, services)
        finally:
            del running[item]
            item.busy.release()


def save(item: Item, services: Services, used: bool = True) -> None:
    """Store the batch in the history. No page may be open to hear of a failure, so that is kept for the tab to show."""
    try:
        services.history.save(item, used)
    except UserError as error:
        log.warning("A batch could not be stored in the history: %s", error)
        unsaved[item] = str(error)
    else:
        unsaved.pop(item, None)


def stop_all() -> None:
    """For the server's end: each batch writes its report first."""
    for item in list(running):
        item.stop_asked = True
    for item in list(running):
        if item.busy.acquire(timeout=_STOP_S):
            item.busy.release()


def plan_of(item: Item) -> tuple[Asking, Plan]:
    state = item.state
    prompts = list(dict.fromkeys(filter(None, map(str.strip, (state["prompts"] or "").splitlines()))))
    limit = (state.get("limit") or "").strip().replace(",", "")
    if limit and not (limit.isdecimal() and len(limit) < 10):
        raise UserError(f"The sample is {limit!r}; it must be a whole number of questions.")
    named = {name: (state.get(name) or "").strip() or None for name in ("task", "metric", "encoding")}
    own_prompts = all(column.prompt for column in item.conversation.columns)
    asking = Asking(
        prompts,
        (state.get("fields") or "").strip(),
        limit=int(limit) if limit else None,
        own_prompts=own_prompts,
        **named,
    )
    return asking, of_uploads(item.files, asking)


def _batch(item: Item, services: Services) -> Batch:
    options, out = options_of(item.state, services.settings), services.history.results(item)
    asking, (questions, notes) = plan_of(item)
    for column in item.conversation.columns:
        services.picker.check(column.model)
    source = next((path.name for path in item.files if is_table(path)), ".")
    return Batch(
        questions, list(item.conversation.columns), options, out, source, asking, notes, lambda each: each.file
    )
