"""Many files, several prompts, several columns. What is finished on disk is never done again."""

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

from vlmdemo.answer import Progress, Token
from vlmdemo.batches import results
from vlmdemo.batches.grades import Grades, graded, read_grades
from vlmdemo.batches.keys import cell_key, keyed_options
from vlmdemo.batches.progress import Clock
from vlmdemo.batches.questions import Asking, Question
from vlmdemo.batches.report import About, write_report
from vlmdemo.batches.results import Line, Results
from vlmdemo.batches.scores import Standing, standings_of
from vlmdemo.batches.sources import with_pictures
from vlmdemo.chat.column import Column, by_model
from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.record import answer_record, command
from vlmdemo.checkpoints import Checkpoint, resolve
from vlmdemo.engine.background import in_order, merge_streams
from vlmdemo.engine.defaults import with_defaults
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local.sizes import precision_of
from vlmdemo.errors import Unable, UserError
from vlmdemo.marks import Mark
from vlmdemo.media import Media, cut, open_media, parse_pages
from vlmdemo.request import Options, Request, Turn
from vlmdemo.scoring.judge import NAMES, Context, judge
from vlmdemo.settings import Settings

_ASKING_FLAGS = ("task", "metric", "limit", "encoding")

_Waits = dict[tuple[object, ...], float]  # for the first token, by the file and all else that it depends on


@dataclass(eq=False)
class _Cell:
    question: Question
    media: Media | None
    column: Column
    problem: str  # known before any work
    key: str = ""  # stands for all that its answer depends on
    line: Line | None = None


@dataclass
class Batch:
    questions: Sequence[Question]
    columns: Sequence[Column]
    options: Options
    out: Path
    source: str = "."  # the folder or table, as a command gives it
    asking: Asking = field(default_factory=Asking)
    notes: list[str] = field(default_factory=list)  # on how the source was read, and then on the files written
    show_path: Callable[[Question], str] = lambda question: str(question.path)  # for the command that repeats a cell
    resumed: int = 0  # cells that an earlier run had finished
    set_aside: int = 0  # answers of earlier runs that this one does not ask for
    _grades: Grades = field(default_factory=dict)
    _cells: list[_Cell] = field(default_factory=list)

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
        """Yields each new line once it is on disk. Closing it stops the work, and still writes the report."""
        folder = Results(self.out)
        with folder.held():
            finished, self._grades = folder.finished(), read_grades(folder)
            self.questions = with_pictures(self.questions, self.out)
            self._cells = yield from self._plan(settings)
            self._resume(folder, finished, engine, settings)
            try:
                yield from self._answer_all(engine, folder)
                yield Progress("Writing the report", 1)
            finally:
                folder.rewrite(results.RESULTS, self.lines)
                done = [(cell.line, cell.media) for cell in self._cells if cell.line]
                about = About(self.total, self._command(), self.notes)
                with folder.replacing(results.REPORT) as file:
                    write_report(file, done, self.standings, about, cache(_checkpoint))
                folder.write_tables(self.lines)
                self.notes = [*self.notes, *folder.notes]

    def _command(self) -> str:
        """The whole batch, with each budget as the number that it came to."""
        budgets = {line["column"]: line["budget"] for line in self.lines if "text" in line}
        columns = [replace(each, budget=budgets.get(each.spec, each.budget)).spec for each in self.columns]
        shared = asdict(self.options).items() - asdict(Options(self.options.budget)).items()
        flags = [f"--{name.replace('_', '-')}{'' if value is True else f'={value}'}" for name, value in sorted(shared)]
        files = {
            checkpoint.settings_file for checkpoint in map(_checkpoint, (c.model for c in self.columns)) if checkpoint
        }
        flags += [f"--settings={file}" for file in files if file]
        asked = [f"--prompt={prompt}" for prompt in self.asking.prompts]
        asked += [f"--{name}={value}" for name in _ASKING_FLAGS if (value := getattr(self.asking, name))]
        asked += [f"--column={each}" for each in columns]
        return shlex.join(["vlmdemo", "batch", self.source, *asked, *flags, "--out=again"])

    def _plan(self, settings: Settings) -> Generator[Progress, None, list[_Cell]]:
        """File by file, so that all the questions on one follow each other and it is encoded once."""
        by_file: dict[str, list[Question]] = {}
        for question in self.questions:
            by_file.setdefault(question.file, []).append(question)
        cells: list[_Cell] = []
        for at, questions in enumerate(by_file.values()):
            yield Progress(f"Checking the files: {at + 1:,} of {len(by_file):,}", at / len(by_file))
            asked = sorted(_with_media(questions, settings), key=_input_order)
            cells += [
                _Cell(question, media, column, problem) for question, media, problem in asked for column in self.columns
            ]
        return cells

    def _resume(self, folder: Results, finished: list[Line], engine: Engine, settings: Settings) -> None:
        known = {(line["key"], line["revision"]): line for line in finished}
        any_revision, makers = {line["key"]: line for line in finished}, {}
        for column in self.columns:
            options, checkpoint = column.options(self.options), _checkpoint(column.model)
            made = [column.model, keyed_options(options)]
            if checkpoint:
                budget = checkpoint.budget(options.budget, engine.device.kind)
                options = with_defaults(options, checkpoint, (), settings)
                made = [checkpoint.id, keyed_options(options) | {"budget": budget}]
                made.append(precision_of(checkpoint, engine.device, column.four_bit))
                if server := column.server:  # which tells no revision. Stored keys say vllm where none was named.
                    made.append([server.url, server.served_as, server.api or "vllm"])
            makers[column] = made, checkpoint.revision if checkpoint else None
        used = set()
        for cell in self._cells:
            made, revision = makers[cell.column]
            digest = cell.media.digest if cell.media else None
            if region := cell.question.region:
                made = [*made, asdict(region)]
            if task := cell.question.task:
                made = [*made, task]
            cell.key = cell_key(cell.question.file, digest, _page(cell), cell.question.prompt, made)
            line = known.get((cell.key, revision)) if revision else any_revision.get(cell.key)
            if line and (settings.stop_on_repeat or line["finish"] != "repeat"):
                cell.line = self._line(cell, line)
                used.add(id(line))
        self.resumed, self.set_aside = len(self.lines), len(known) - len(used)
        # Answers that this run does not ask for are set aside, and first, so that a crash here loses none.
        if len(used) < len(known) or (self.out / results.EARLIER).exists():
            folder.rewrite(results.EARLIER, known.values())
        folder.rewrite(results.RESULTS, self.lines)
        if (self.out / results.EARLIER).exists():
            folder.rewrite(results.EARLIER, (line for line in known.values() if id(line) not in used))

    def _answer_all(self, engine: Engine, folder: Results) -> Iterator[Progress | Line]:
        """This machine's models in turn, and beside them each server's. Each works on several cells at once."""
        clock, writing = Clock(self.total, (cell.column for cell in self._cells if cell.line is None)), threading.Lock()

        def answer(cells: list[_Cell], problem: str, waits: _Waits) -> Generator[Progress | Line, None, None]:
            for cell in cells:
                began = time.monotonic()
                made: Line = {"error": cell.problem or problem}
                if not made["error"]:
                    made = yield from self._answer(cell, engine, clock, waits)
                with writing:
                    cell.line = self._line(cell, made)
                    folder.append(cell.line)
                    clock.tick(cell.column, began if "text" in made else None)
                yield cell.line

        def lane(models: list[list[_Cell]]) -> Generator[Progress | Line, None, None]:
            for cells in models:
                problem, waits = (yield from self._load(cells, engine, clock)), _Waits()
                files = [sorted(same, key=self._budget) for _, same in groupby(cells, lambda cell: cell.media)]
                server = cells[0].column.server  # which can reuse a file only once it has answered on it
                parts = files if server else [[cell] for file in files for cell in file]
                at_once = server.concurrency if server else engine.most_at_once
                if not server and any(cell.column.options(self.options).closer for cell in cells):
                    at_once = 1  # the next file would push out the features that a closer look comes back to
                yield from in_order([answer(part, problem, waits) for part in parts], at_once)

        local, remote = list[list[_Cell]](), list[list[_Cell]]()
        for group in by_model(self.columns, engine.is_loaded):
            columns = [self.columns[at] for at in group]
            if due := [cell for cell in self._cells if cell.line is None and cell.column in columns]:
                (remote if columns[0].server else local).append(due)
        yield from merge_streams([*(lane([cells]) for cells in remote), lane(local)])

    def _budget(self, cell: _Cell) -> str:
        return str(cell.column.budget or self.options.budget)

    def _load(self, cells: list[_Cell], engine: Engine, clock: Clock) -> Generator[Progress, None, str]:
        """Apart, so that a model that cannot be had fails once. Returns why, if so."""
        first = next((cell for cell in cells if not cell.problem), None)
        if first is None:
            return ""
        try:
            with closing(engine.load(self._request(first, Turn("user")))) as steps:
                for step in steps:
                    yield clock.progress(step.message)
        except UserError as error:
            return str(error)
        return ""

    def _request(self, cell: _Cell, question: Turn) -> Request:
        return replace(cell.column.request([question], self.options, self._visitor), evict_after=True)

    def _answer(self, cell: _Cell, engine: Engine, clock: Clock, waits: _Waits) -> Generator[Progress, None, Line]:
        assert cell.media
        question = Turn("user", cell.question.prompt, (cell.media,), cell.question.task)
        request = self._request(cell, question)
        exchange, message = Exchange(question, request=request), f"{cell.media.name} in {cell.column.title}"
        answer, wait = exchange.answer, 0.0
        with closing(exchange.run(engine.answer(request))) as events:
            for event in events:
                if isinstance(event, Token) and len(answer.tokens) == 1 and answer.started:
                    # A column that found the file encoded by another is charged the same wait, or it would win.
                    cutting = answer.started.budget, request.options.pruning, request.options.trim
                    same = cell.media, cutting, question.text, cell.column.texts_id, answer.closer and cell.column
                    wait = waits.setdefault(same, event.seconds) - event.seconds
                yield clock.progress(message)
        if exchange.error:
            return {"error": exchange.error, "model_failed": exchange.failure is Unable}
        repeat = command([exchange], [self.show_path(cell.question)])
        return answer_record(exchange) | {"seconds": round(answer.tokens[-1].seconds + wait, 3), "command": repeat}

    def _line(self, cell: _Cell, made: Line) -> Line:
        """Scored afresh, so that a mended `expected` needs no new answer."""
        question = cell.question
        about = {"version": results.VERSION, "file": question.file, "page": _page(cell), "prompt": question.prompt}
        about |= {"column": cell.column.spec, "model": made.get("model", cell.column.model)}
        asked = {"expected": list(question.expected), "asked_page": question.page, "key": cell.key}
        asked |= {"asked_region": str(question.region)} if question.region else {}
        asked |= {"task": question.task} if question.task else {}
        asked |= {"metric": self.asking.metric} if self.asking.metric else {}
        kept = {name: value for name, value in made.items() if name not in {*about, *NAMES, "grade", "metric"}}
        return graded(about | kept | asked | self._scores(cell, made), self._grades)

    def _scores(self, cell: _Cell, made: Line) -> Line:
        question = cell.question
        if not (question.expected and cell.media and "text" in made):
            return {"correct": 0} if question.expected and made.get("model_failed") else {}
        marks = list(map(Mark.of_record, made["marks"]))
        context = Context(question.prompt, question.options, question.task, marks, cell.media.whole.size)
        return judge(made["text"], question.expected, context, self.asking.metric)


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
            yield from [(question, cut(media, question.region), "") for media in opened[page]]
        except UserError as error:
            yield question, None, str(error)


def _input_order(asked: tuple[Question, Media | None, str]) -> tuple[int, str]:
    question, media, _ = asked
    return (media and media.page) or 0, str(question.region or "")


def _page(cell: _Cell) -> int | None:
    return cell.media.page if cell.media else cell.question.page


def _checkpoint(model: str) -> Checkpoint | None:
    try:
        return resolve(model)
    except UserError:
        return None  # loading it will say why
