"""The Batch tab's components and what each event does."""

import logging
import shutil
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from html import escape
from pathlib import Path
from typing import IO

import gradio as gr

from vlmdemo.answer import Progress
from vlmdemo.bundled import FOLDER
from vlmdemo.compare import questions, results
from vlmdemo.compare.batch import Batch
from vlmdemo.compare.column import Column
from vlmdemo.engine.engine import Engine
from vlmdemo.errors import UserError, first_line
from vlmdemo.settings import Settings
from vlmdemo.ui.columns import edit, editor
from vlmdemo.ui.controls import option_field, shared_options
from vlmdemo.ui.menu import Menu
from vlmdemo.ui.pictures import download
from vlmdemo.ui.reply import progress_bar
from vlmdemo.ui.session import Session
from vlmdemo.ui.widgets import Values, on, panel, problem, warn
from vlmdemo.units import plural

_COUNTS, _REDRAW_S = range(1, 9), 0.7
_EXAMPLE = FOLDER / "batch"
_DOWNLOADS = {results.REPORT: "text/html", results.TABLE: "text/csv", results.RESULTS: "application/jsonl"}

log = logging.getLogger(__name__)


class _Job:
    def __init__(self, columns: list[Column], parent: Path) -> None:
        self.columns, self.files = list(columns), list[Path]()
        self.folder = tempfile.TemporaryDirectory(dir=parent)  # it goes when the visitor does
        self.typed: Values = {}  # the prompts and settings of the last run
        self.shown = ""  # the last run's outcome
        self.stop_asked, self.busy = False, threading.Lock()


class BatchTab:
    def __init__(
        self, tab: gr.Tab, session: gr.State, engine: Engine, menu: Menu, settings: Settings, folder: Path
    ) -> None:
        self._folder = folder
        self._session, self._engine, self._menu, self._settings = session, engine, menu, settings
        with gr.Row(elem_id="batch-input", equal_height=True):
            with gr.Column(min_width=320, elem_id="batch-files"):
                self._files = panel("", "batch-list")
                self._upload = gr.UploadButton("Add files", file_count="multiple", size="md", elem_id="batch-upload")
            with gr.Column(min_width=320):
                self._prompts = gr.Textbox(
                    label="Prompts, one a line",
                    info="Each is put to every file. With a table, they serve the rows that have none.",
                    placeholder=questions.DEFAULT_PROMPT,
                    lines=3,
                )
                with gr.Accordion("Settings for all columns", open=False):
                    self._system = gr.Textbox(label="System prompt", lines=2, placeholder="None")
                    self._length = option_field("max_new_tokens")
        self._editor = panel("", "batch-columns")
        with gr.Row(elem_id="batch-buttons"):
            self._run = gr.Button("Run the batch", variant="primary", size="md")
            self._stop = gr.Button("Stop", size="md", interactive=False)
        self._outcome = panel("", "batch-outcome")

        setup = [self._files, self._editor]
        on(
            tab.select,
            self.enter,
            [session, self._prompts],
            {*setup, self._outcome, self._prompts, self._system, self._length},
        )
        on(self._upload.upload, self.add, [session, self._upload], setup, trigger_mode="multiple")
        for event in (self._files.pick, self._editor.pick):
            on(event, self.pick, session, setup, trigger_mode="multiple")
        given = {session, self._prompts, self._system, self._length}
        on(self._run.click, self.run, given, {self._outcome, self._run, self._stop})
        on(self._stop.click, self.stop, session, queue=False)

    def _job(self, session: Session) -> _Job:
        session.seen = time.monotonic()
        if "batch" not in session.tabs:
            session.tabs["batch"] = _Job(self._menu.pair, self._folder)
        return session.tabs["batch"]

    def enter(self, session: Session, prompts: str) -> Values:
        job = self._job(session)
        if job.busy.acquire(timeout=0.5):  # a run that a reload cut off ends at its next step
            job.busy.release()
        shown = {} if job.busy.locked() else {self._outcome: job.shown}
        return (
            dict(zip((self._files, self._editor), self._setup(session), strict=True))
            | shown
            | ({} if prompts else job.typed)
        )

    def add(self, session: Session, paths: list[str] | None) -> tuple[str, str]:
        """A file takes the place of an earlier one of its name, and a table that of any earlier table."""
        job, new = self._job(session), list(dict.fromkeys(map(Path, paths or [])))
        session.files.update(new)
        names, has_table = {path.name for path in new}, any(map(_is_table, new))
        job.files = [path for path in job.files if not (path.name in names or (has_table and _is_table(path)))] + new
        return self._setup(session)

    def pick(self, session: Session, event: gr.EventData) -> tuple[str, str]:
        job = self._job(session)
        try:
            if event.name in ("example", "clear"):
                job.files = sorted(_EXAMPLE.iterdir()) if event.name == "example" else []
            elif event.name == "drop":
                job.files = [path for at, path in enumerate(job.files) if str(at) != event.value]
            else:
                edit(job.columns, event.name, event.value, _COUNTS)
        except UserError as error:
            warn(error)
        return self._setup(session)

    def stop(self, session: Session) -> None:
        self._job(session).stop_asked = True

    def run(self, values: Values) -> Iterator[Values]:
        session = values[self._session]
        job = self._job(session)
        if not job.busy.acquire(timeout=1):
            warn("A batch of yours is still running.")
            yield {self._outcome: gr.skip()}
            return
        job.stop_asked, drawn, batch, failure = False, 0.0, None, ""
        job.typed = {key: value for key, value in values.items() if key is not self._session}
        try:
            batch = self._batch(job, values)
            yield self._buttons(running=True) | {self._outcome: _waiting(Progress("Starting"))}
            with closing(batch.run(self._engine, self._settings)) as events:
                for event in events:
                    if job.stop_asked:
                        break
                    if isinstance(event, Progress) and time.monotonic() - drawn > _REDRAW_S:
                        drawn = session.seen = time.monotonic()
                        yield {self._outcome: _waiting(event)}
        except UserError as error:
            failure = problem(error)
        except Exception as error:
            log.exception("A batch failed")
            failure = problem(f"The batch failed ({first_line(error)}). What was done is kept: run it again.")
        finally:  # also when the page has gone, so that it finds this on its return
            if batch and batch.total:
                job.shown = _outcome(batch, session.id)
            job.busy.release()
        yield self._buttons(running=False) | {self._outcome: failure + job.shown}

    def _batch(self, job: _Job, values: Values) -> Batch:
        prompts = list(dict.fromkeys(filter(None, map(str.strip, (values[self._prompts] or "").splitlines()))))
        tables, media = [path for path in job.files if _is_table(path)], [p for p in job.files if not _is_table(p)]
        if len(tables) > 1:
            raise UserError(f"There are {len(tables)} tables ({', '.join(path.name for path in tables)}). Keep one.")
        if not media:
            raise UserError("Add some images, documents or videos first, or use the example.")
        for column in job.columns:
            self._menu.check(column.model)
        if tables:
            asked = questions.of_table(tables[0], prompts, questions.among(media))
        else:
            asked = questions.of_files(_named(media), prompts)
        options = shared_options(values[self._system], values[self._length], self._settings)
        words = [tables[0].name if tables else ".", *(f"--prompt={prompt}" for prompt in prompts)]
        return Batch(asked, list(job.columns), options, Path(job.folder.name), words, lambda question: question.file)

    def _setup(self, session: Session) -> tuple[str, str]:
        job = self._job(session)
        return _file_list(job.files), editor(job.columns, self._menu.offers(session), _COUNTS, False, lettered=False)

    def _buttons(self, running: bool) -> Values:
        return {self._run: gr.update(interactive=not running), self._stop: gr.update(interactive=running)}


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in questions.TABLES


def _named(paths: list[Path]) -> Iterator[tuple[str, Path]]:
    seen = Counter[str]()
    for path in paths:
        seen[path.name] += 1
        yield path.name + f" ({seen[path.name]})" * (seen[path.name] > 1), path


def _file_list(files: list[Path]) -> str:
    if not files:
        return (
            '<p class="hint">Drop images, documents and videos anywhere on this page. To score the answers, add a CSV, '
            "XLSX or JSONL table with the columns <b>file</b>, <b>prompt</b> and <b>expected</b>.</p>"
            '<button type="button" class="link" data-pick="example">Use an example with known answers</button>'
        )
    tables = sum(map(_is_table, files))
    items = "".join(
        f'<li>{escape(path.name)}<button type="button" class="quiet" data-pick="drop" value="{at}" '
        f'aria-label="Remove {escape(path.name)}">✕</button></li>'
        for at, path in sorted(enumerate(files), key=lambda each: not _is_table(each[1]))
    )
    return (
        f"<p><b>{plural(len(files) - tables, 'file')}{' and a table' * bool(tables)}</b> "
        f'<button type="button" class="quiet" data-pick="clear">Remove all</button></p><ul>{items}</ul>'
    )


def _waiting(progress: Progress) -> str:
    return f'<p class="waiting" role="status">{progress_bar(progress)}</p>'


def _outcome(batch: Batch, visitor: str) -> str:
    def link(name: str) -> str:
        return download(name, _DOWNLOADS[name], partial(_copy, batch.out / name), visitor)

    done, failed = len(batch.lines), sum("error" in line for line in batch.lines)
    state = f"{plural(done, 'cell')} done" if done == batch.total else f"Stopped at {done:,} of {batch.total:,} cells"
    state += f", {failed:,} failed" * bool(failed) + f", {batch.resumed:,} from an earlier run" * bool(batch.resumed)
    state += ". Run again to go on" * (done < batch.total)
    links = "".join(f'<a href="{link(name)}" download="{name}">{name}</a>' for name in _DOWNLOADS)
    return (
        f'<div class="done"><b role="status">{state}.</b><span>Download:</span>{links}</div>'
        f'<iframe title="The report" allow="fullscreen" src="{link(results.REPORT)}?{time.time_ns()}"></iframe>'
    )


def _copy(path: Path, file: IO[bytes]) -> None:
    with path.open("rb") as source:
        shutil.copyfileobj(source, file)
