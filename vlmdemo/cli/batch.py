"""The `vlmdemo batch` command, which runs a batch, shows its progress, and prints each column's figures.

A *column* is a model with its own settings, and a *cell* is one question in one column. On resuming, earlier answers
that no longer match the batch are *set aside* in a file of their own. A *standing* is one column's results.
"""

import signal
import sys
import threading
import time
from argparse import Namespace
from contextlib import closing

from vlmdemo.api.batches import make_batch
from vlmdemo.chat.column import Column
from vlmdemo.cli.output import Output, printable
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import plural
from vlmdemo.engine.answer import Progress
from vlmdemo.engine.engine import Engine
from vlmdemo.evals.batches.judging.running import JudgingNotice
from vlmdemo.evals.batches.reporting.conclusion import list_verdicts
from vlmdemo.evals.batches.reporting.judge_summary import format_judge_summary
from vlmdemo.evals.batches.reporting.offers import format_offers, list_offers
from vlmdemo.evals.batches.reporting.summary import format_field_figures, format_figures
from vlmdemo.evals.batches.running.batch import Batch
from vlmdemo.evals.batches.storage.results import (
    EARLIER_JSONL,
    REPORT_HTML,
    Line,
    is_cut_in_reasoning,
    is_loop,
    is_unsure,
)

_REDRAW_INTERVAL_S = 0.2


def run(arguments: Namespace, settings: Settings) -> int:
    """Run the batch, and return the exit status, which is 1 if any cell failed."""
    output = Output(arguments.json)
    engine = Engine(settings)
    columns = [Column(model, settings.four_bit) for model in settings.models]
    columns += arguments.columns
    if not columns:
        columns = [Column(engine.default_model, settings.four_bit)]
    # `make_batch` also reads the batch's own arguments, such as sweep and prompts, by their names.
    batch = make_batch(arguments.source, arguments.out, columns, arguments.options, vars(arguments))

    printer = _BatchPrinter(batch, output)
    printer.print_opening_notes()
    if threading.current_thread() is threading.main_thread():
        # SIGTERM now acts like Ctrl-C, so that the report is still written.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with closing(batch.run(engine, settings)) as events:
            for event in events:
                printer.print_event(event)
    except KeyboardInterrupt:
        printer.print_interruption()
        raise
    printer.print_summary()
    has_failed_cells = any("error" in line for line in batch.lines)
    return 1 if has_failed_cells else 0


class _BatchPrinter:
    """Tells the terminal about one run of a batch. No note or error is printed twice."""

    def __init__(self, batch: Batch, output: Output) -> None:
        self._batch = batch
        self._output = output
        self._printed_messages: set[str] = set()
        self._has_reported_set_aside = False
        self._last_redraw_time = 0.0

    def print_opening_notes(self) -> None:
        """Print how the source was read."""
        for note in self._batch.notes:
            self._output.note(note)
        self._printed_messages.update(self._batch.notes)

    def print_event(self, event: Progress | Line) -> None:
        if self._batch.set_aside_count and not self._has_reported_set_aside:
            self._has_reported_set_aside = True
            earlier_answers = plural(self._batch.set_aside_count, "earlier answer")
            self._output.note(
                f"{earlier_answers} had other files, prompts, weights or settings, "
                f"defaults included: see {EARLIER_JSONL}."
            )
        if isinstance(event, JudgingNotice):
            self._output.note(event.message)
        elif isinstance(event, Progress):
            self._print_progress(event)
        else:
            self._print_line(event)

    def print_interruption(self) -> None:
        batch = self._batch
        if batch.total:
            message = f"Stopped with {len(batch.lines):,} of {batch.total:,} cells done. The same command goes on."
        else:
            message = "Stopped before any work. Any earlier results are as they were."
        self._output.note(message)

    def print_summary(self) -> None:
        """Print the run's own notes, each column's figures, the verdict, and where the report is."""
        batch = self._batch
        for note in batch.notes:
            if note not in self._printed_messages:
                self._output.note(note)
        self._output.end_progress()
        # With --json, standard output holds nothing but result lines.
        stream = sys.stderr if self._output.as_json else sys.stdout
        print(printable(self._format_standings()), file=stream)
        if offers := list_offers(batch.standings, batch.evidence, str(batch.out)):
            print(printable(format_offers(offers)), file=stream)
        self._print_advice()
        cells = plural(batch.total, "cell")
        if batch.resumed_count:
            cells += f", {batch.resumed_count:,} of them from an earlier run"
        self._output.note(f"{cells}. The report is {batch.out / REPORT_HTML}")

    def _print_progress(self, progress: Progress) -> None:
        now = time.monotonic()
        if now - self._last_redraw_time > _REDRAW_INTERVAL_S:
            self._last_redraw_time = now
            self._output.progress(progress, bar=True)

    def _print_line(self, line: Line) -> None:
        if "error" in line and line["error"] not in self._printed_messages:
            self._printed_messages.add(line["error"])
            self._output.note(f"vlmdemo: {line['error']}")
        if self._output.as_json:
            self._output.result(line, "")

    def _format_standings(self) -> str:
        standings = self._batch.standings
        evidence = self._batch.evidence
        text_lines = []
        for standing in standings:
            figures = format_figures(standing, self._batch.spec.metric, evidence)
            for name, figure in format_field_figures(standing).items():
                figures[f"Field {name}"] = figure
            text_lines.append(standing.title)
            width = 16 if standing.page_checks else 15  # "Invented numbers" is the longest label.
            text_lines += [f"  {label:<{width}} {figure}" for label, figure in figures.items() if figure]
        if evidence.judge and (judges_checks := format_judge_summary(evidence.judge)):
            text_lines.append(judges_checks)
        text_lines.append("\n\n".join(verdict.text for verdict in list_verdicts(standings, evidence)))
        return "\n".join(text_lines).strip()

    def _print_advice(self) -> None:
        """Say what to do about answers that ended badly."""
        lines = self._batch.lines
        unsure_count = sum(is_unsure(line) for line in lines)
        if unsure_count:
            self._output.note(
                f"Scored by the rule's best guess: {plural(unsure_count, 'unsure answer')}. Grade by hand with "
                "vlmdemo open, or add each right wording to the expected answers, which asks nothing again."
            )
        cut_count = sum(is_cut_in_reasoning(line) for line in lines)
        if cut_count:
            self._output.note(
                f"Cut off while still reasoning, and so empty: {plural(cut_count, 'answer')}. Raise --max-new-tokens."
            )
        loop_count = sum(is_loop(line) for line in lines)
        if loop_count:
            self._output.note(
                f"Ended in a loop, and scored as they stand: {plural(loop_count, 'answer')}. "
                "Try sampling, such as --temperature 0.7 --presence-penalty 1.5."
            )
