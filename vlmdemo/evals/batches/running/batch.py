"""Runs a batch from its questions to its report. A cell whose answer is already on disk is never asked again."""

import shlex
import signal
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from types import FrameType

from vlmdemo.chat.column import Column
from vlmdemo.chat.searches import make_search_refusal
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Options
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import plural
from vlmdemo.engine.answer import Progress
from vlmdemo.engine.checkpoints import Checkpoint, resolve_if_known
from vlmdemo.engine.engine import Engine
from vlmdemo.evals.batches.judging.report import read_judge_report
from vlmdemo.evals.batches.judging.running import JudgeRunner
from vlmdemo.evals.batches.questions import BatchSpec, Question
from vlmdemo.evals.batches.reporting.conclusion import Evidence, read_evidence
from vlmdemo.evals.batches.reporting.grid import FinishedCell
from vlmdemo.evals.batches.reporting.report import RunDetails, write_report
from vlmdemo.evals.batches.reporting.standings import Standing, compute_standings
from vlmdemo.evals.batches.running.answering import CellRunner
from vlmdemo.evals.batches.running.cells import (
    Cell,
    Outcome,
    add_agreement,
    build_line,
    check_column_prompts,
    has_unread_marks,
    plan_cells,
)
from vlmdemo.evals.batches.running.column_model import ColumnModel
from vlmdemo.evals.batches.running.conversions import ConversionScorer
from vlmdemo.evals.batches.running.markdown_outputs import build_markdown_outputs, list_markdown_outputs
from vlmdemo.evals.batches.running.resume import StoredAnswers, WeightsFields, carry_grades_over
from vlmdemo.evals.batches.running.served_model import fetch_served_model
from vlmdemo.evals.batches.running.stored_marks import reread_marks
from vlmdemo.evals.batches.storage.fields_xlsx import build_fields_xlsx
from vlmdemo.evals.batches.storage.foreword import change_foreword, read_foreword
from vlmdemo.evals.batches.storage.grades import GradeStore, make_answer_id
from vlmdemo.evals.batches.storage.judgements import read_docket, write_docket
from vlmdemo.evals.batches.storage.outputs import OutputFiles, save_embedded_pictures
from vlmdemo.evals.batches.storage.results import (
    FIELDS_XLSX,
    GRADES_JSONL,
    REPORT_HTML,
    RESULTS_CSV,
    RESULTS_JSONL,
    Line,
    ResultsFolder,
    has_answer,
    is_incomplete,
)
from vlmdemo.evals.batches.storage.results_csv import build_results_csv
from vlmdemo.evals.scoring.objects import parse_object
from vlmdemo.families.formats.numeric import NumericGrounding


def _show_full_path(question: Question) -> str:
    return str(question.path)


def add_reference(columns: Sequence[Column], reference: str | None) -> list[Column]:
    """Return the distinct columns, with the reference last if it is not among them."""
    return list(dict.fromkeys([*columns, Column.parse(reference)] if reference else columns))


@dataclass
class Batch:
    """Some questions, the columns that are to answer them, and the state of their run."""

    questions: Sequence[Question]
    columns: Sequence[Column]
    options: Options  # These apply wherever a column does not set an option itself.
    out: Path
    source: str = "."  # The folder or table that the questions came from, as a command would name it.
    spec: BatchSpec = field(default_factory=BatchSpec)  # Not to be confused with a column's `spec`, which is text.
    notes: list[str] = field(default_factory=list)  # On how the source was read. The run adds its own at the end.
    show_path: Callable[[Question], str] = _show_full_path  # Names the file in the command that repeats a cell.
    title: str | None = None  # The user's own, for the report. None keeps the stored one, as for `note`.
    note: str | None = None

    resumed_count: int = 0  # The number of cells that an earlier run had finished.
    set_aside_count: int = 0  # The number of answers from earlier runs that this one does not ask for.
    evidence: Evidence = field(default_factory=Evidence)  # The votes, the judge and the agreement, once it has run.
    _cells: list[Cell] = field(default_factory=list)
    _models: dict[Column, ColumnModel] = field(default_factory=dict)
    _weights: dict[Column, WeightsFields] = field(default_factory=dict)
    _grades: GradeStore = field(init=False)
    _conversions: ConversionScorer = field(default_factory=ConversionScorer)
    _has_earlier_auto: bool = False  # Whether Auto keeps the meaning that it had when the batch was begun.
    _warnings: list[str] = field(default_factory=list)  # These stand under the report's verdict.

    def __post_init__(self) -> None:
        self.columns = add_reference(self.columns, self.spec.reference)  # A column that was named twice runs once.

    @property
    def lines(self) -> list[Line]:
        """The result lines of the cells that are done."""
        return [cell.line for cell in self._cells if cell.line]

    @property
    def total(self) -> int:
        """The number of cells, done or not. It is 0 until the run has checked the files and the models."""
        return len(self._cells)

    @property
    def reference(self) -> Column | None:
        """The column that the others are held against, if there is one."""
        return Column.parse(self.spec.reference) if self.spec.reference else None

    @property
    def standings(self) -> list[Standing]:
        return compute_standings(self.lines, self.columns)

    def run(self, engine: Engine, settings: Settings) -> Generator[Progress | Line, None, None]:
        """Yield progress, and each new line once it is on disk. Closing the generator stops the work.

        Until the cells are planned, the last run's files stay as they are. From then on, this writes a report however
        it ends. The old report is deleted first, so a killed process never leaves one that is out of date.
        """
        check_column_prompts(self.questions, self.columns)
        has_closer_look = any(column.merge_options(self.options).closer for column in self.columns)
        if has_closer_look and any(question.is_search for question in self.questions):
            raise make_search_refusal("closer look. Turn that off")
        folder = ResultsFolder(self.out)
        with folder.lock():
            stored = StoredAnswers(folder)
            self._grades = GradeStore(folder, {column.spec for column in self.columns})
            OutputFiles(folder).check_writable(self._list_output_names(), Path(self.source))
            change_foreword(folder, self.title, self.note)
            judge = yield from self._prepare_judge(engine, folder)
            self.questions = save_embedded_pictures(self.questions, self.out)
            cells = yield from plan_cells(self.questions, self.columns, settings)
            yield from self._conversions.read_references(cells, settings)
            yield from self._resolve_models(stored, engine, settings)
            self._keep_earlier_auto(cells, stored)
            self._resume_cells(cells, stored, settings)

            outputs = OutputFiles(folder)  # The manifest is read again, since it now lists the pictures.
            files = [file for question in self.questions for file in question.files]
            inputs = {Path(self.source), *(file.path for file in files if file.path)}
            has_begun = False
            try:
                with _defer_signals():
                    outputs.remove_ours(keep=inputs)
                    write_docket(folder, None)  # The last run's pairs may not be this one's. Its judgements stay.
                    stored.write([cell.line for cell in cells if cell.line])
                    self._cells = cells
                    has_begun = True
                yield from self._answer_remaining_cells(engine, folder)
                self._warn_of_swapped_models()
                if judge:
                    yield from judge.run(self.lines, {cell.key: cell.all_media for cell in cells}, self.columns)
                yield Progress("Writing the report", 1)
            finally:
                if has_begun:  # Otherwise the earlier answers have not been set aside, and writing would lose them.
                    with _defer_signals():
                        self._write_outputs(folder, outputs)

    def _list_output_names(self) -> list[str]:
        names = [REPORT_HTML, RESULTS_CSV]
        right_answers = (answer for question in self.questions for answer in question.expected)
        if self.options.fields or any(parse_object(answer) for answer in right_answers):
            names.append(FIELDS_XLSX)
        return names + list_markdown_outputs(self.questions, self.columns)

    def _prepare_judge(self, engine: Engine, folder: ResultsFolder) -> Generator[Progress, None, JudgeRunner | None]:
        """Return the batch's judge, if it has one, or raise a UserError while nothing has been asked yet."""
        read_docket(folder)  # This refuses one of a newer version, which the run would replace.
        if not self.spec.judge:
            return None
        if len(self.columns) < 2 and not any(question.expected for question in self.questions):
            raise UserError("A judge needs two columns to compare, or right answers. Add a column.")
        judge = JudgeRunner(self.spec.judge, self.spec.criteria, engine, folder)
        yield from judge.prepare()
        return judge

    def _resolve_models(self, stored: StoredAnswers, engine: Engine, settings: Settings) -> Iterator[Progress]:
        """Find out what each column's model and weights are now."""
        fetch_once_per_server = cache(fetch_served_model)
        for column in self.columns:
            yield Progress("Checking the models", detail=column.title)
            model = ColumnModel.from_column(column, self.options, engine.device, settings)
            self._models[column] = model
            served = fetch_once_per_server(column.server) if column.server else None
            if served:
                stored.fill_in_served_model(model, served)
            self._weights[column] = stored.identify_weights(model, served)

    def _keep_earlier_auto(self, cells: Sequence[Cell], stored: StoredAnswers) -> None:
        """Let a batch that was begun under the earlier Auto go on with the budgets that it came to then."""
        self._has_earlier_auto = stored.began_under_earlier_auto(cells, self._models)
        if not self._has_earlier_auto:
            return
        kept_budgets = []
        for column, model in self._models.items():
            self._models[column] = model.pin_earlier_auto()
            budget = self._models[column].options.budget
            if model.options.budget == "auto" and isinstance(budget, int):
                kept_budgets.append(f"{budget:,} for {column.title}")
        if kept_budgets:
            self._warnings.append(
                f"This batch was begun when Auto meant a smaller budget, and keeps it: {'; '.join(kept_budgets)}. "
                "For reading and for fields, Auto is now the model's default. A new batch would use that, and so "
                "would a run with it as the budget (--budget released)."
            )

    def _resume_cells(self, cells: list[Cell], stored: StoredAnswers, settings: Settings) -> None:
        """Give each cell its key, and its stored answer and grade if it has them."""
        for cell in cells:
            cell.key = self._models[cell.column].compute_key(cell)
        answers = stored.claim(cells, self._models, self._weights, accept_loops=settings.stop_on_repeat)
        for cell, answer in answers.items():
            cell.key = answer["key"]  # This differs from the computed key if the model cannot be found.
            self._conversions.record(cell, answer)
        carry_grades_over(self._grades, stored, cells, self._models)
        for cell, answer in answers.items():
            model = self._models[cell.column]
            if cell.media and model.checkpoint and not cell.question.is_conversion:
                answer = reread_marks(answer, cell.all_media, model.checkpoint, model.options.box_format)
            cell.line = self._build_graded_line(cell, answer)
        self.resumed_count = len(answers)
        self.set_aside_count = len(stored.unclaimed)
        for column in dict.fromkeys(cell.column for cell in answers):
            problem = self._models[column].problem
            if problem:
                self._warnings.append(f"{column.title} keeps its finished answers, but cannot be asked now. {problem}")

    def _answer_remaining_cells(self, engine: Engine, folder: ResultsFolder) -> Iterator[Progress | Line]:
        runner = CellRunner(
            self._cells,
            engine=engine,
            options=self.options,
            budgets={column: model.options.budget for column, model in self._models.items()},
            served_models={column: weights.get("served_model") for column, weights in self._weights.items()},
            show_path=self.show_path,
            store_outcome=partial(self._store_outcome, folder),
        )
        return runner.run(self.columns)

    def _store_outcome(self, folder: ResultsFolder, cell: Cell, outcome: Outcome) -> Line:
        if self._models[cell.column].must_read(cell):
            outcome = outcome | {"earlier_auto": self._has_earlier_auto}
        self._conversions.record(cell, outcome)
        cell.line = self._build_graded_line(cell, outcome)
        folder.append([cell.line])
        return cell.line

    def _build_graded_line(self, cell: Cell, outcome: Outcome) -> Line:
        line = build_line(cell, outcome, self.spec.metric)
        if cell.question.is_conversion:
            scores, cell.check = self._conversions.score(cell, outcome, self.spec.metric)
            line |= scores
        return self._grades.apply(line)

    def _apply_judges_rulings(self, folder: ResultsFolder) -> None:
        """Score the unsure answers that a trusted judge has decided. A grade by hand still overrides it."""
        report = read_judge_report(folder)
        if report is None:
            return
        for cell in self._cells:
            if cell.line and has_answer(cell.line) and make_answer_id(cell.line) in report.rulings:
                by_rule = build_line(cell, cell.line, self.spec.metric)
                cell.line = self._grades.apply(report.apply(by_rule))

    def _warn_of_swapped_models(self) -> None:
        """Warn of each server that now reports another model than it did when the run began."""
        fetch_once_per_server = cache(fetch_served_model)
        for column, weights in self._weights.items():
            identity_at_start = weights.get("served_model")
            if not identity_at_start or not column.server:
                continue
            served = fetch_once_per_server(column.server)
            if served and served.identity != identity_at_start:
                self._warnings.append(
                    f"The server of {column.title} went from {identity_at_start} to {served.identity} during the run, "
                    "so its answers may come from either. The batch needs another run."
                )

    def _write_outputs(self, folder: ResultsFolder, outputs: OutputFiles) -> None:
        """Write the files that sum up the results. The report takes longest, and goes last."""
        for cell in self._cells:
            if cell.line and self._conversions.depends_on_other_pages(cell):  # They may have ended after it.
                cell.line = self._build_graded_line(cell, cell.line)
        self._apply_judges_rulings(folder)
        if self.reference:
            add_agreement(self._cells, self.reference)
        finished = [FinishedCell(cell.line, cell.all_media, cell.check) for cell in self._cells if cell.line]
        lines = [cell.line for cell in finished]
        folder.rewrite(RESULTS_JSONL, lines)  # The lines were appended as the cells ended, and now go in order.
        tables = {RESULTS_CSV: build_results_csv(lines), FIELDS_XLSX: build_fields_xlsx(lines)}
        for name, content in tables.items():
            if content is not None:
                with outputs.write(name) as draft:
                    draft.write_bytes(content)
        outputs.write_all(build_markdown_outputs(self.questions, self.columns, self._cells))

        self._warn_of_doubtful_answers(lines)
        self.evidence = read_evidence(folder, lines)
        command = self._make_command()
        details = RunDetails(
            self.total, command, self.notes, self._warnings, read_foreword(folder), self._list_folders()
        )
        with (
            outputs.write(REPORT_HTML) as draft,
            draft.open("w", encoding="utf-8", errors="replace", newline="") as file,
        ):
            write_report(file, finished, self.standings, self.evidence, details, self._collect_checkpoints())
        self.notes = [*self.notes, *self._warnings, *outputs.notes]

    def _warn_of_box_formats(self, lines: Sequence[Line]) -> None:
        """Warn of assumed box formats and of marks that could not be read, each once for all the columns."""
        titles_by_format: dict[str, list[str]] = {}
        unread_answers = []
        for column in self.columns:
            model = self._models[column]
            checkpoint = model.checkpoint
            grounding = checkpoint.get_grounding(model.options.box_format) if checkpoint else None
            own_lines = [line for line in lines if line["column"] == column.spec]
            # A converted page's boxes are read by the page's own format.
            has_marks = any(line.get("marks") and "markdown" not in line for line in own_lines)
            if has_marks and isinstance(grounding, NumericGrounding) and grounding.is_assumed:
                titles_by_format.setdefault(str(grounding.box_format), []).append(column.title)
            if unread_count := sum(has_unread_marks(line) for line in own_lines):
                unread_answers.append(f"{plural(unread_count, 'answer')} of {column.title}")

        remedy = f"a run with {self.spec.controls.box_format} corrects that, and asks nothing again."
        assumptions = []
        for box_format, titles in titles_by_format.items():
            subject = "every column" if len(titles) == len(self.columns) > 1 else " and of ".join(titles)
            assumptions.append(f"The box format of {subject} is assumed to be {box_format}.")
        if assumptions:
            self._warnings.append(f"{' '.join(assumptions)} If the marks are misplaced, {remedy}")
        if unread_answers:
            places = " and in ".join(unread_answers)
            self._warnings.append(f"In {places}, numbers could not be read as boxes or points. If they are, {remedy}")

    def _warn_of_doubtful_answers(self, lines: Sequence[Line]) -> None:
        incomplete_count = sum(is_incomplete(line) for line in lines)
        if incomplete_count:
            self._warnings.append(
                f"Incomplete: {plural(incomplete_count, 'extraction')}. The values that were cut are left out, and "
                f"each line's notes in {RESULTS_JSONL} say what cut them."
            )
        self._warn_of_box_formats(lines)
        shrunk_count = sum(bool(line.get("shrunk")) for line in lines)
        if shrunk_count:
            self._warnings.append(
                f"Shrunk before sending: the pictures of {plural(shrunk_count, 'answer')}. "
                f"Each line's notes in {RESULTS_JSONL} give the size."
            )
        outdated_count = sum(self._grades.is_outdated(line) for line in lines)
        if outdated_count:
            self._warnings.append(
                f"Still to be graded again: {plural(outdated_count, 'answer')} changed after being graded by hand. "
                f"The earlier grades stay in {GRADES_JSONL}."
            )

    def _collect_checkpoints(self) -> dict[str, Checkpoint]:
        """Return the columns' checkpoints by id."""
        checkpoints = {}
        for model in self._models.values():
            checkpoint = model.checkpoint
            if checkpoint is None:
                continue
            needed_download = not checkpoint.folder and not checkpoint.server
            if needed_download:  # If the run has downloaded it since, its own settings can now be read.
                checkpoints[checkpoint.id] = resolve_if_known(checkpoint.id) or checkpoint
            else:
                checkpoints[checkpoint.id] = checkpoint
        return checkpoints

    def _list_folders(self) -> list[Path]:
        """Return the folders from which the report names the files."""
        source = Path(self.source).absolute()
        return [self.spec.files or (source if source.is_dir() else source.parent)]

    def _make_command(self) -> str:
        """Return the command that repeats the whole batch, with each budget as the number that it came to."""
        words = ["vlmdemo", "batch", self.source]
        words += [f"--prompt={prompt}" for prompt in self.spec.prompts]
        for name in ("task", "metric", "limit", "encoding", "files", "label_format", "date_order", "judge", "criteria"):
            value = getattr(self.spec, name)
            if value:
                words.append(f"--{name.replace('_', '-')}={value}")
        words += [f"--map={role}={heading}" for role, heading in self.spec.roles.items()]

        used_budgets = {line["column"]: line["budget"] for line in self.lines if has_answer(line)}
        for column in self.columns:
            budget = used_budgets.get(column.spec, column.budget)
            spec = replace(column, budget=budget).spec
            words.append(f"--column={spec}")
            if column == self.reference:
                words.append(f"--reference={spec}")

        words += _make_option_flags(self.options)
        settings_files = {model.checkpoint.settings_file for model in self._models.values() if model.checkpoint}
        words += [f"--settings={file}" for file in settings_files if file]
        words.append("--out=again")  # In this batch's own folder, the stored answers would be reused and nothing asked.
        return shlex.join(words)


def _make_option_flags(options: Options) -> list[str]:
    """Return a flag for each option that is not at its default, apart from the budget, which the columns state."""
    defaults = asdict(Options())
    flags = []
    for name, value in sorted(asdict(options).items()):
        if name == "budget" or value == defaults[name]:
            continue
        flag = "--" + name.replace("_", "-")
        flags.append(flag if value is True else f"{flag}={value}")
    return flags


@contextmanager
def _defer_signals() -> Iterator[None]:
    """Hold back Ctrl-C and SIGTERM until the block has ended, so that they cannot cut short the files it writes.

    A second Ctrl-C within the block goes through at once.
    """
    if threading.current_thread() is not threading.main_thread():
        yield  # Signals interrupt only the main thread.
        return
    received: list[int] = []

    def hold_back(signal_number: int, _frame: FrameType | None) -> None:
        if signal_number == signal.SIGINT and signal_number in received:
            raise KeyboardInterrupt
        received.append(signal_number)

    original_handlers = {}
    for deferred in (signal.SIGINT, signal.SIGTERM):
        # A handler that was not set from Python reads as None, and could not be put back.
        if signal.getsignal(deferred) is not None:
            original_handlers[deferred] = signal.signal(deferred, hold_back)
    try:
        yield
    finally:
        for deferred, handler in original_handlers.items():
            signal.signal(deferred, handler)
        for pending in dict.fromkeys(received):
            signal.raise_signal(pending)
