"""A batch that runs on a thread of its own, so that it goes on when its page has closed."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from contextvars import copy_context
from pathlib import Path
from weakref import WeakKeyDictionary

from vlmdemo.answer import Progress
from vlmdemo.batches import questions
from vlmdemo.batches.run import Batch
from vlmdemo.errors import UserError, first_line
from vlmdemo.history.item import Item
from vlmdemo.ui.parts.controls import options_of
from vlmdemo.ui.parts.item_tab import Services

log = logging.getLogger(__name__)

running = WeakKeyDictionary[Item, Progress]()


def start(item: Item, services: Services) -> None:
    """The item's state gets `run`: its `total`, how many were `resumed`, any `error`, and whether it `ended`."""
    batch = _batch(item, services)
    if len(running) >= services.settings.max_queue:
        raise UserError(f"The server is busy with {len(running)} batches. Try again later.")
    if not item.busy.acquire(timeout=1):
        raise UserError("This batch is still running.")
    item.stop_asked, running[item] = False, Progress("Starting")
    item.state["run"] = {"total": 0, "resumed": 0, "error": "", "ended": False}
    # ZeroGPU finds the visitor in the context.
    threading.Thread(target=copy_context().run, args=(_run, batch, item, services), daemon=True).start()


def _run(batch: Batch, item: Item, services: Services) -> None:
    run = item.state["run"]
    try:
        with closing(batch.run(services.engine, services.settings)) as events:
            for event in events:
                item.seen = time.monotonic()
                if item.stop_asked:
                    break
                if isinstance(event, Progress):
                    running[item] = event
                if batch.total != run["total"]:
                    run |= {"total": batch.total, "resumed": batch.resumed}
                    with suppress(UserError):
                        services.history.save_controls(item)
    except UserError as error:
        run["error"] = str(error)
    except Exception as error:
        log.exception("A batch failed")
        run["error"] = f"The batch failed ({first_line(error)}). What was done is kept: run it again."
    finally:
        run |= {"total": batch.total, "resumed": batch.resumed, "ended": True}
        with suppress(UserError):  # the page said so when the batch began
            services.history.save(item)
        del running[item]
        item.busy.release()


def _batch(item: Item, services: Services) -> Batch:
    prompts = list(dict.fromkeys(filter(None, map(str.strip, (item.state["prompts"] or "").splitlines()))))
    tables, media = list(filter(is_table, item.files)), [path for path in item.files if not is_table(path)]
    if len(tables) > 1:
        raise UserError(f"There are {len(tables)} tables ({', '.join(path.name for path in tables)}). Keep one.")
    if not media:
        raise UserError("Add some images, documents or videos first, or use the example.")
    for column in item.conversation.columns:
        services.picker.check(column.model)
    if tables:
        asked = questions.of_table(tables[0], prompts, questions.among(media))
    else:
        asked = questions.of_files(_named(media), prompts)
    options, out = options_of(item.state, services.settings), services.history.results(item)
    words = [tables[0].name if tables else ".", *(f"--prompt={prompt}" for prompt in prompts)]
    return Batch(asked, list(item.conversation.columns), options, out, words, lambda question: question.file)


def is_table(path: Path) -> bool:
    return path.suffix.lower() in questions.TABLES


def _named(paths: list[Path]) -> Iterator[tuple[str, Path]]:
    seen = Counter[str]()
    for path in paths:
        seen[path.name] += 1
        yield path.name + (f" ({seen[path.name]})" if seen[path.name] > 1 else ""), path
