"""The `vlmdemo bench` command, which prints the benchmark's results as a table or as JSON lines."""

from argparse import Namespace

from vlmdemo.cli.bench.benchmark import run_benchmark
from vlmdemo.cli.bench.measures import LONG_PROMPT_TOKENS, MEASURES, Case, Line
from vlmdemo.cli.output import Output
from vlmdemo.core.errors import UserError
from vlmdemo.core.proxies import exempt_loopback
from vlmdemo.core.settings import Settings
from vlmdemo.engine.gpu_probe import guess_device_kind

_ROW = "{:<22} {:>15} {:>15} {:>7}  {}"


def run(arguments: Namespace, settings: Settings) -> int:
    """Benchmark each named model, or else the device's default, and return the exit status."""
    output = Output(arguments.json)
    exempt_loopback(settings, arguments.peer or "")
    measures = _choose_measures(arguments.only, settings)
    for model in settings.models or (None,):
        case = Case(model, settings, arguments.runs, measures, arguments.peer)
        try:
            for index, line in enumerate(run_benchmark(case, arguments.random_weights, output.note)):
                heading = _format_heading(line) if index == 0 else ""
                output.result(line, heading + _format_row(line))
                if index == 0 and "peer_error" in line:  # The later lines repeat it.
                    output.failure(UserError(line["peer_error"]), model=model)
        except UserError as error:
            output.failure(error, model=model)
    return int(output.failed)


def _choose_measures(named: list[str] | None, settings: Settings) -> tuple[str, ...]:
    """Return the named measures in their usual order, or with none named, all that suit the device."""
    if named:
        return tuple(name for name in MEASURES if name in named)
    on_gpu = guess_device_kind(settings.device) == "cuda"
    return tuple(name for name in MEASURES if on_gpu or name not in LONG_PROMPT_TOKENS)


def _format_heading(line: Line) -> str:
    heading = ""
    if "model" in line:
        heading += f"{line['model']} with {line['weights']} weights on this {line['device']}\n"
    if "peer" in line:
        tokens = line["peer_prompt_tokens"]
        prompt = f", with a prompt of {tokens:,} tokens" if tokens else ""
        heading += f"The peer serves {line['peer_model']}{prompt}\n"
    return heading + _ROW.format("", "vlmdemo", "baseline", "gain", "").rstrip() + "\n"


def _format_row(line: Line) -> str:
    ours = _format_value(line["ours"], line["unit"])
    baseline = _format_value(line["baseline"], line["unit"])
    gain = "" if line["gain"] is None else f"{line['gain']:.2f}"
    return _ROW.format(line["measure"], ours, baseline, gain, " ".join(_list_remarks(line))).rstrip()


def _format_value(value: float | None, unit: str) -> str:
    return "skipped" if value is None else f"{value:.2f} {unit}"


def _list_remarks(line: Line) -> list[str]:
    remarks = []
    if "step" in line:
        remarks.append(f"{line['precision']}, {line['step']} step.")
    if MEASURES[line["measure"]].own_baseline:
        remarks.append(f"Against vlmdemo {'when idle' if line['measure'] == 'decode_busy' else 'for one alone'}.")
    if line.get("peer_gain"):
        remarks.append(f"The peer: {line['peer']:.2f} {line['unit']} (gain {line['peer_gain']:.2f}).")
    if "tokens" in line:
        kept_tokens, all_tokens = line["tokens"]
        remarks.append(f"{kept_tokens:,} of {all_tokens:,} visual tokens kept.")
    if "same_tokens" in line:
        remarks.append("The same tokens." if line["same_tokens"] else "The tokens differ.")
    if "skipped" in line:
        remarks.append(line["skipped"])
    return remarks
