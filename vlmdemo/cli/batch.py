"""`vlmdemo batch`."""

import sys
import time
from argparse import Namespace
from contextlib import closing

from vlmdemo.answer import Progress
from vlmdemo.batches import questions, results
from vlmdemo.batches.run import Batch
from vlmdemo.batches.scores import verdict
from vlmdemo.batches.standings import figures
from vlmdemo.chat.column import Column
from vlmdemo.cli.output import Output, printable
from vlmdemo.engine.engine import Engine
from vlmdemo.settings import Settings
from vlmdemo.units import plural

_REDRAW_S = 0.2


def run(arguments: Namespace, settings: Settings) -> int:
    output, source = Output(arguments.json), arguments.source
    if source.is_dir():
        asked = questions.of_folder(source, arguments.prompts, arguments.out)
    elif source.is_file() and questions.is_media(source.name):
        asked = questions.of_files([(source.name, source)], arguments.prompts)
    else:
        asked = questions.of_table(source, arguments.prompts)
    if unused := set(arguments.prompts) - {each.prompt for each in asked}:
        output.note(f"Every row has a prompt of its own, so {plural(len(unused), '--prompt')} will not be asked.")
    engine = Engine(settings)
    models = settings.models or ([] if arguments.columns else [engine.default_model])
    columns = [*(Column(model, settings.four_bit) for model in models), *arguments.columns]
    words = [str(source), *(f"--prompt={prompt}" for prompt in arguments.prompts)]
    batch, drawn, said = Batch(asked, columns, arguments.options, arguments.out, words), 0.0, set[str]()
    try:
        with closing(batch.run(engine, settings)) as events:
            for event in events:
                if batch.set_aside and results.EARLIER not in said:
                    said.add(results.EARLIER)
                    cause = "had other files, prompts, weights or settings, defaults included"
                    output.note(f"{plural(batch.set_aside, 'earlier answer')} {cause}: see {results.EARLIER}.")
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
        output.note(f"Stopped with {len(batch.lines):,} of {batch.total:,} cells done. The same command goes on.")
        raise
    _sum_up(batch, output)
    return int(any("error" in line for line in batch.lines))


def _sum_up(batch: Batch, output: Output) -> None:
    lines = []
    for each in batch.standings:
        lines += [each.title, *(f"  {name:<15} {value}" for name, value in figures(each).items() if value)]
    output.end_progress()
    print(printable("\n".join([*lines, verdict(batch.standings)]).strip()), file=sys.stderr if output.as_json else None)
    if cut := sum(map(results.cut_in_reasoning, batch.lines)):
        output.note(f"Cut off while still reasoning, and so empty: {plural(cut, 'answer')}. Raise --max-new-tokens.")
    if looped := sum(line.get("finish") == "repeat" for line in batch.lines):
        way = "Try sampling, such as --temperature 0.7 --presence-penalty 1.5."
        output.note(f"Ended in a loop, and scored as they stand: {plural(looped, 'answer')}. {way}")
    kept = f", {batch.resumed:,} of them from an earlier run" if batch.resumed else ""
    output.note(f"{plural(batch.total, 'cell')}{kept}. The report is {batch.out / results.REPORT}")
