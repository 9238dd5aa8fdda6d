"""`vlmdemo bench`."""

from argparse import Namespace

from vlmdemo.cli.bench.measures import LONG, MEASURES, Case, Line
from vlmdemo.cli.bench.run import benchmark
from vlmdemo.cli.output import Output
from vlmdemo.core.errors import UserError
from vlmdemo.core.proxies import exempt_loopback
from vlmdemo.core.settings import Settings
from vlmdemo.engine.gpu_probe import guess_device_kind

_ROW = "{:<22} {:>15} {:>15} {:>7}  {}"


def run(arguments: Namespace, settings: Settings) -> int:
    output = Output(arguments.json)
    exempt_loopback(settings, arguments.peer or "")
    on_gpu = guess_device_kind(settings.device) == "cuda"
    wanted = arguments.only or [name for name in MEASURES if on_gpu or name not in LONG]
    measures = tuple(name for name in MEASURES if name in wanted)
    for model in settings.models or (None,):
        case = Case(model, settings, arguments.runs, measures, arguments.peer)
        lines = benchmark(case, arguments.random_weights, output.note)
        try:
            for at, line in enumerate(lines):
                output.result(line, ("" if at else _heading(line)) + _row(line))
                if "peer_error" in line and not at:
                    output.failure(UserError(line["peer_error"]), model=model)
        except UserError as error:
            output.failure(error, model=model)
    return int(output.failed)


def _heading(line: Line) -> str:
    subject = f"{line['model']} with {line['weights']} weights on this {line['device']}\n" if "model" in line else ""
    if "peer" in line:
        tokens = line["peer_prompt_tokens"]
        subject += f"The peer serves {line['peer_model']}{f', with a prompt of {tokens:,} tokens' if tokens else ''}\n"
    return subject + _ROW.format("", "vlmdemo", "baseline", "gain", "").rstrip() + "\n"


def _row(line: Line) -> str:
    ours, baseline = (
        "skipped" if line[side] is None else f"{line[side]:.2f} {line['unit']}" for side in ("ours", "baseline")
    )
    notes = [f"{line['precision']}, {line['step']} step."] if "step" in line else []
    if MEASURES[line["measure"]].own_baseline:
        notes.append(f"Against vlmdemo {'when idle' if line['measure'] == 'decode_busy' else 'for one alone'}.")
    if line.get("peer_gain"):
        notes.append(f"The peer: {line['peer']:.2f} {line['unit']} (gain {line['peer_gain']:.2f}).")
    if "tokens" in line:
        notes.append("{:,} of {:,} visual tokens kept.".format(*line["tokens"]))
    if "same_tokens" in line:
        notes.append("The same tokens." if line["same_tokens"] else "The tokens differ.")
    gain = "" if line["gain"] is None else f"{line['gain']:.2f}"
    return _ROW.format(line["measure"], ours, baseline, gain, " ".join([*notes, line.get("skipped", "")])).rstrip()
