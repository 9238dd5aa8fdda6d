"""`vlmdemo bench`."""

from argparse import Namespace

from vlmdemo.bench.measures import MEASURES, Case, Line
from vlmdemo.bench.run import benchmark
from vlmdemo.cli.output import Output
from vlmdemo.errors import UserError
from vlmdemo.settings import Settings

_ROW = "{:<22} {:>15} {:>15} {:>7}  {}"


def run(arguments: Namespace, settings: Settings) -> int:
    output = Output(arguments.json)
    measures = [name for name in MEASURES if name in (arguments.only or MEASURES)]
    for model in settings.models or (None,):
        lines = benchmark(Case(model, settings, arguments.runs), measures, arguments.random_weights, output.note)
        try:
            for at, line in enumerate(lines):
                output.result(line, ("" if at else _heading(line)) + _row(line))
        except UserError as error:
            output.failure(error, model=model)
    return int(output.failed)


def _heading(line: Line) -> str:
    subject = f"{line['model']} with {line['weights']} weights on this {line['device']}\n" if "model" in line else ""
    return subject + _ROW.format("", "vlmdemo", "baseline", "gain", "").rstrip() + "\n"


def _row(line: Line) -> str:
    ours, baseline = (
        "skipped" if line[side] is None else f"{line[side]:.2f} {line['unit']}" for side in ("ours", "baseline")
    )
    notes = [f"{line['precision']}, {line['step']} step."] if "step" in line else []
    if "tokens" in line:
        notes.append("{:,} of {:,} visual tokens kept.".format(*line["tokens"]))
    if "same_tokens" in line:
        notes.append("The same tokens." if line["same_tokens"] else "The tokens differ.")
    gain = "" if line["gain"] is None else f"{line['gain']:.2f}"
    return _ROW.format(line["measure"], ours, baseline, gain, " ".join([*notes, line.get("skipped", "")])).rstrip()
