"""`vlmdemo batch`."""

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
from vlmdemo.evals.batches.reporting.summary import field_figures, figures
from vlmdemo.evals.batches.reporting.verdict import build_verdict
from vlmdemo.evals.batches.running.batch import Batch
from vlmdemo.evals.batches.storage import results

_REDRAW_S = 0.2


def run(arguments: Namespace, settings: Settings) -> int:
    output, engine = Output(arguments.json), Engine(settings)
    models = settings.models or ([] if arguments.columns else [engine.default_model])
    columns = [*(Column(model, settings.four_bit) for model in models), *arguments.columns]
    batch = make_batch(arguments.source, arguments.out, columns, arguments.options, vars(arguments))
    drawn, said = 0.0, set(batch.notes)
    for note in batch.notes:
        output.note(note)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the report is still written
    try:
        with closing(batch.run(engine, settings)) as events:
            for event in events:
                if batch.set_aside and results.EARLIER_JSONL not in said:
                    said.add(results.EARLIER_JSONL)
                    cause = "had other files, prompts, weights or settings, defaults included"
                    output.note(f"{plural(batch.set_aside, 'earlier answer')} {cause}: see {results.EARLIER_JSONL}.")
                if isinstance(event, Progress):
                    if time.monotonic() - drawn > _REDRAW_S:
                        drawn = time.monotonic()
                        output.progress(event, bar=True)
                    continue
                if "error" in event and event["error"] not in said:
                    said.add(event["error"])
                    output.note(f"vlmdemo: {event['error']}")
                if output.as_json:
                    output.result(event, "")
    except KeyboardInterrupt:
        if batch.total:
            output.note(f"Stopped with {len(batch.lines):,} of {batch.total:,} cells done. The same command goes on.")
        else:
            output.note("Stopped before any work. Any earlier results are as they were.")
        raise
    for note in (note for note in batch.notes if note not in said):
        output.note(note)
    _sum_up(batch, output)
    return int(any("error" in line for line in batch.lines))


def _sum_up(batch: Batch, output: Output) -> None:
    lines = []
    for each in batch.standings:
        rows = [
            *figures(each, batch.spec.metric).items(),
            *((f"Field {name}", value) for name, value in field_figures(each).items()),
        ]
        lines += [each.title, *(f"  {name:<15} {value}" for name, value in rows if value)]
    output.end_progress()
    print(
        printable("\n".join([*lines, build_verdict(batch.standings)]).strip()),
        file=sys.stderr if output.as_json else None,
    )
    if cut := sum(map(results.cut_in_reasoning, batch.lines)):
        output.note(f"Cut off while still reasoning, and so empty: {plural(cut, 'answer')}. Raise --max-new-tokens.")
    if looped := sum(line.get("finish") == "repeat" for line in batch.lines):
        way = "Try sampling, such as --temperature 0.7 --presence-penalty 1.5."
        output.note(f"Ended in a loop, and scored as they stand: {plural(looped, 'answer')}. {way}")
    kept = f", {batch.resumed:,} of them from an earlier run" if batch.resumed else ""
    output.note(f"{plural(batch.total, 'cell')}{kept}. The report is {batch.out / results.REPORT_HTML}")
