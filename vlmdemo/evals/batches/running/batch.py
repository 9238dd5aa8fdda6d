"""Many files, several prompts, several columns. What is finished on disk is never done again."""

import json
import secrets
import shlex
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from itertools import groupby
from pathlib import Path

from vlmdemo.chat.column import Column, group_by_model
from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.export.command import make_command
from vlmdemo.chat.record import make_answer_record
from vlmdemo.core.errors import Unable, UserError
from vlmdemo.core.options import Options
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import plural
from vlmdemo.engine.answer import Progress, Token
from vlmdemo.engine.background import merge_streams, merge_with_limit
from vlmdemo.engine.checkpoints import Checkpoint, resolve_if_known
from vlmdemo.engine.engine import Engine
from vlmdemo.evals.batches.questions import BatchSpec, Question
from vlmdemo.evals.batches.reading.sources import with_pictures
from vlmdemo.evals.batches.reporting.report import About, write_report
from vlmdemo.evals.batches.reporting.standings import Standing, standings_of
from vlmdemo.evals.batches.running.column_model import Cell, Maker, ask_served_model
from vlmdemo.evals.batches.running.progress import Clock
from vlmdemo.evals.batches.running.regrading import carry_grades
from vlmdemo.evals.batches.running.resume import StoredAnswers
from vlmdemo.evals.batches.running.signals import defer_signals
from vlmdemo.evals.batches.storage import results
from vlmdemo.evals.batches.storage.fields_xlsx import build_fields_xlsx
from vlmdemo.evals.batches.storage.grades import Grades
from vlmdemo.evals.batches.storage.outputs import Outputs
from vlmdemo.evals.batches.storage.results import Line, ResultsFolder, is_incomplete
from vlmdemo.evals.batches.storage.results_csv import build_results_csv
from vlmdemo.evals.scoring.objects import parse_object
from vlmdemo.evals.scoring.scorer import NAMES, ScoringContext, score_answer
from vlmdemo.families.marks import Mark
from vlmdemo.families.request import Request, Turn
from vlmdemo.media import Media, cut_region, open_media, parse_pages

_ASKING_FLAGS = ("task", "metric", "limit", "encoding")

_Waits = dict[tuple[object, ...], float]  # for the first token, by the file and all else that it depends on


@dataclass
class Batch:
    questions: Sequence[Question]
    columns: Sequence[Column]
    options: Options
    out: Path
    source: str = "."  # the folder or table, as a command gives it
    spec: BatchSpec = field(default_factory=BatchSpec)
    notes: list[str] = field(default_factory=list)  # on how the source was read, and then on the run
    show_path: Callable[[Question], str] = lambda question: str(question.path)  # for the command that repeats a cell
    resumed: int = 0  # cells that an earlier run had finished
    set_aside: int = 0  # answers of earlier runs that this one does not ask for
    _grades: Grades = field(init=False)
    _makers: dict[Column, Maker] = field(default_factory=dict)
    _weights: dict[Column, Line] = field(default_factory=dict)  # the revision or the served model of each
    _warnings: list[str] = field(default_factory=list)  # for the head of the report
    _cells: list[Cell] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.columns, self._visitor = list(dict.fromkeys(self.columns)), secrets.token_hex(8)

    @property
    def lines(self) -> list[Line]:
        return [cell.line for cell in self._cells if cell.line]

    @property
    def total(self) -> int:
        return len(self._cells)

    @property
    def standings(self) -> list[Standing]:
        return standings_of(self.lines, self.columns)

    def run(self, engine: Engine, settings: Settings) -> Generator[Progress | Line, None, None]:
        """Yield each new line once it is on disk. Closing the generator stops the work.

        Until the cells are planned, the last run's files stay as they are. From then on, it writes a report however
        it ends. While it runs there is none, so that a kill cannot leave one that is out of date.
        """
        folder = ResultsFolder(self.out)
        with folder.lock():
            stored = StoredAnswers(folder)
            self._grades = Grades(folder, {column.spec for column in self.columns})
            Outputs(folder).check_free(self._output_names(), Path(self.source))
            self.questions = with_pictures(self.questions, self.out)
            cells = yield from self._plan(settings)
            yield from self._find_makers(stored, engine, settings)
            self._resume(cells, stored, settings)
            outputs = Outputs(folder)
            inputs = {Path(self.source), *(question.path for question in self.questions if question.path)}
            try:
                with defer_signals():
                    outputs.remove_all_but(inputs)
                    stored.write([cell.line for cell in cells if cell.line])
                    self._cells = cells
                yield from self._answer_all(engine, folder)
                self._warn_of_swapped_models()
                yield Progress("Writing the report", 1)
            finally:
                if self._cells is cells:  # Otherwise the earlier answers have not been set aside, and would be lost.
                    with defer_signals():
                        self._write_outputs(folder, outputs)

    def _output_names(self) -> list[str]:
        expected = (answer for question in self.questions for answer in question.expected)
        has_fields = self.options.fields or any(map(parse_object, expected))
        return [results.REPORT_HTML, results.RESULTS_CSV, *([results.FIELDS_XLSX] if has_fields else [])]

    def _write_outputs(self, folder: ResultsFolder, outputs: Outputs) -> None:
        """Write the files that sum up the results. The report takes longest, and goes last."""
        done = [(cell.line, cell.media) for cell in self._cells if cell.line]
        lines = [line for line, _ in done]
        folder.rewrite(results.RESULTS_JSONL, lines)
        for name, content in (
            (results.RESULTS_CSV, build_results_csv(lines)),
            (results.FIELDS_XLSX, build_fields_xlsx(lines)),
        ):
            if content is not None:
                with outputs.writing(name) as draft:
                    draft.write_bytes(content)
        self._warn_of_answers(lines)
        about = About(self.total, self._command(), self.notes, self._warnings)
        with (
            outputs.writing(results.REPORT_HTML) as draft,
            draft.open("w", encoding="utf-8", errors="replace", newline="") as file,
        ):
            write_report(file, done, self.standings, about, self._find_checkpoints().get)
        self.notes = [*self.notes, *self._warnings, *outputs.notes]

    def _find_checkpoints(self) -> dict[str, Checkpoint]:
        """Return the columns' checkpoints by id. One that the run had to download now has its own settings."""
        checkpoints = {}
        for maker in self._makers.values():
            if checkpoint := maker.checkpoint:
                was_here = checkpoint.folder or checkpoint.server
                checkpoints[checkpoint.id] = checkpoint if was_here else resolve_if_known(checkpoint.id) or checkpoint
        return checkpoints

    def _warn_of_answers(self, lines: Sequence[Line]) -> None:
        if incomplete := sum(map(is_incomplete, lines)):
            self._warnings.append(
                f"Incomplete: {plural(incomplete, 'extraction')}. The values that were cut are left out, and each "
                f"line's notes in {results.RESULTS_JSONL} say what cut them."
            )
        if outdated := sum(map(self._grades.is_outdated, lines)):
            self._warnings.append(
                f"To grade again: {plural(outdated, 'answer')} changed after being graded by hand. "
                f"The earlier grades stay in {results.GRADES_JSONL}."
            )

    def _warn_of_swapped_models(self) -> None:
        ask = cache(ask_served_model)
        for column, weights in self._weights.items():
            before = weights.get("served_model")
            now = ask(column.server) if before and column.server else None
            if now and now.identity != before:
                self._warnings.append(
                    f"The server of {column.title} went from {before} to {now.identity} during the run, so its "
                    "answers may come from either. Run the batch again."
                )

    def _command(self) -> str:
        """The whole batch, with each budget as the number that it came to."""
        budgets = {line["column"]: line["budget"] for line in self.lines if "text" in line}
        columns = [replace(each, budget=budgets.get(each.spec, each.budget)).spec for each in self.columns]
        shared = asdict(self.options).items() - asdict(Options(self.options.budget)).items()
        flags = [f"--{name.replace('_', '-')}{'' if value is True else f'={value}'}" for name, value in sorted(shared)]
        files = {maker.checkpoint.settings_file for maker in self._makers.values() if maker.checkpoint}
        flags += [f"--settings={file}" for file in files if file]
        asked = [f"--prompt={prompt}" for prompt in self.spec.prompts]
        asked += [f"--{name}={value}" for name in _ASKING_FLAGS if (value := getattr(self.spec, name))]
        asked += [f"--column={each}" for each in columns]
        return shlex.join(["vlmdemo", "batch", self.source, *asked, *flags, "--out=again"])

    def _plan(self, settings: Settings) -> Generator[Progress, None, list[Cell]]:
        """File by file, so that all the questions on one follow each other and it is encoded once."""
        by_file: dict[str, list[Question]] = {}
        for question in self.questions:
            by_file.setdefault(question.file, []).append(question)
        cells: list[Cell] = []
        for at, questions in enumerate(by_file.values()):
            yield Progress(f"Checking the files: {at + 1:,} of {len(by_file):,}", at / len(by_file))
            asked = sorted(_with_media(questions, settings), key=_input_order)
            cells += [
                Cell(question, media, column, problem) for question, media, problem in asked for column in self.columns
            ]
        return cells

    def _find_makers(self, stored: StoredAnswers, engine: Engine, settings: Settings) -> Iterator[Progress]:
        ask = cache(ask_served_model)
        for column in self.columns:
            yield Progress(f"Checking the models: {column.title}")
            self._makers[column] = Maker.find(column, self.options, engine.device, settings)
            served = ask(column.server) if column.server else None
            self._weights[column] = stored.find_weights(self._makers[column], served)

    def _resume(self, cells: list[Cell], stored: StoredAnswers, settings: Settings) -> None:
        """Give each cell its key, and its stored answer and grade if it has them."""
        for cell in cells:
            cell.key = self._makers[cell.column].key(cell)
        answers = stored.take(cells, self._makers, self._weights, with_loops=settings.stop_on_repeat)
        for cell, answer in answers.items():
            cell.key = answer["key"]  # It differs where the model cannot be found.
        carry_grades(self._grades, stored, cells, self._makers)
        for cell, answer in answers.items():
            cell.line = self._line(cell, answer)
        self.resumed, self.set_aside = len(answers), len(stored.unused)
        for column in dict.fromkeys(cell.column for cell in answers):
            if problem := self._makers[column].problem:
                self._warnings.append(f"{column.title} keeps its finished answers, but cannot be asked now. {problem}")

    def _answer_all(self, engine: Engine, folder: ResultsFolder) -> Iterator[Progress | Line]:
        """This machine's models in turn, and beside them each server's. Each works on several cells at once."""
        clock, writing = Clock(self.total, (cell.column for cell in self._cells if cell.line is None)), threading.Lock()

        def answer(cells: list[Cell], problem: str, waits: _Waits) -> Generator[Progress | Line, None, None]:
            for cell in cells:
                began = time.monotonic()
                made: Line = {"error": cell.problem or problem}
                if not made["error"]:
                    made = yield from self._answer(cell, engine, clock, waits)
                with writing:
                    cell.line = self._line(cell, made)
                    folder.append([cell.line])
                    clock.tick(cell.column, began if "text" in made else None)
                yield cell.line

        def lane(models: list[list[Cell]]) -> Generator[Progress | Line, None, None]:
            for cells in models:
                problem, waits = (yield from self._load(cells, engine, clock)), _Waits()
                files = [sorted(same, key=self._budget) for _, same in groupby(cells, lambda cell: cell.media)]
                server = cells[0].column.server  # which can reuse a file only once it has answered on it
                parts = files if server else [[cell] for file in files for cell in file]
                at_once = server.concurrency if server else engine.max_concurrent_requests
                if not server and any(cell.column.merge_options(self.options).closer for cell in cells):
                    at_once = 1  # the next file would push out the features that a closer look comes back to
                yield from merge_with_limit([answer(part, problem, waits) for part in parts], at_once)

        local, remote = list[list[Cell]](), list[list[Cell]]()
        for group in group_by_model(self.columns, engine.is_loaded):
            columns = [self.columns[at] for at in group]
            if due := [cell for cell in self._cells if cell.line is None and cell.column in columns]:
                (remote if columns[0].server else local).append(due)
        yield from merge_streams([*(lane([cells]) for cells in remote), lane(local)])

    def _budget(self, cell: Cell) -> str:
        return str(cell.column.budget or self.options.budget)

    def _load(self, cells: list[Cell], engine: Engine, clock: Clock) -> Generator[Progress, None, str]:
        """Apart, so that a model that cannot be had fails once. Returns why, if so."""
        first = next((cell for cell in cells if not cell.problem), None)
        if first is None:
            return ""
        try:
            with closing(engine.load(self._request(first, Turn.from_user()))) as steps:
                for step in steps:
                    yield clock.progress(step.message)
        except UserError as error:
            return str(error)
        return ""

    def _request(self, cell: Cell, question: Turn) -> Request:
        return replace(cell.column.make_request([question], self.options, self._visitor), evict_after=True)

    def _answer(self, cell: Cell, engine: Engine, clock: Clock, waits: _Waits) -> Generator[Progress, None, Line]:
        assert cell.media
        question = Turn.from_user(cell.question.prompt, (cell.media,), cell.question.task)
        request = self._request(cell, question)
        exchange, message = Exchange(question, request=request), f"{cell.media.name} in {cell.column.title}"
        answer, wait = exchange.answer, 0.0
        with closing(exchange.run(engine.answer(request))) as events:
            for event in events:
                if isinstance(event, Token) and len(answer.tokens) == 1 and answer.started:
                    # A column that found the file encoded by another is charged the same wait, or it would win.
                    cutting = answer.started.budget, request.options.pruning, request.options.trim
                    same = cell.media, cutting, question.text, cell.column.texts_digest, answer.closer and cell.column
                    wait = waits.setdefault(same, event.seconds) - event.seconds
                yield clock.progress(message)
        if exchange.error:
            return {"error": exchange.error, "model_failed": exchange.error_type is Unable}
        repeat = make_command([exchange], [self.show_path(cell.question)])
        made = {"seconds": round(answer.tokens[-1].seconds + wait, 3), "command": repeat, "sha256": cell.media.digest}
        if cell.column.server:
            made["served_model"] = self._weights[cell.column].get("served_model")
        return make_answer_record(exchange) | made

    def _line(self, cell: Cell, made: Line) -> Line:
        """Scored afresh, so that a mended `expected` needs no new answer."""
        question = cell.question
        about = {"version": results.VERSION, "file": question.file, "page": cell.page, "prompt": question.prompt}
        about |= {"column": cell.column.spec, "model": made.get("model", cell.column.model)}
        asked = {"expected": list(question.expected), "asked_page": question.page, "key": cell.key}
        asked |= {"asked_region": str(question.region)} if question.region else {}
        if question.region and question.region.span and "text" not in made:
            made = made | {"span": list(question.region.span)}
        asked |= {"task": question.task} if question.task else {}
        asked |= {"metric": self.spec.metric} if self.spec.metric else {}
        kept = {
            name: value
            for name, value in made.items()
            if name not in {*about, *NAMES, *results.VERSION_1_SCORES, "grade", "metric"}
        }
        return self._grades.apply(about | kept | asked | self._scores(cell, made))

    def _scores(self, cell: Cell, made: Line) -> Line:
        question = cell.question
        if not (question.expected and cell.media and "text" in made):
            return {"correct": 0} if question.expected and made.get("model_failed") else {}
        marks = list(map(Mark.from_record, made["marks"]))
        context = ScoringContext(question.prompt, question.options, question.task, marks, cell.media.whole.size)
        text = made["text"]
        if is_incomplete(made) and made["data"] is not None:
            text = json.dumps(made["data"], ensure_ascii=False)  # which lacks the values that were cut
        return score_answer(text, question.expected, context, self.spec.metric)


def _with_media(questions: list[Question], settings: Settings) -> Iterator[tuple[Question, Media | None, str]]:
    """For questions on one file."""
    opened: dict[int | None, list[Media]] = {}
    for question in questions:
        page = question.page
        try:
            if question.path is None:
                raise UserError(question.problem)
            if page not in opened:
                opened[page] = open_media(question.path, settings, parse_pages(str(page or "")))
            if page and (opened[page][0].page or 1) != page:
                raise UserError(f"{question.file} has no page {page}.")
            yield from [(question, cut_region(media, question.region), "") for media in opened[page]]
        except UserError as error:
            yield question, None, str(error)


def _input_order(asked: tuple[Question, Media | None, str]) -> tuple[int, str]:
    question, media, _ = asked
    return (media and media.page) or 0, str(question.region or "")
