"""The `vlmdemo models` command, which lists the models on offer with their sizes and whether they fit."""

from argparse import Namespace
from dataclasses import asdict, replace

from vlmdemo.cli.output import Output
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import format_bytes
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.checkpoints.registry import list_added_names
from vlmdemo.engine.checkpoints.servers_file import forget_server
from vlmdemo.engine.local.devices import find_device
from vlmdemo.engine.local.pool import Pool
from vlmdemo.engine.offers import ModelInfo, describe_model, list_offered_models

# Fixed widths let each row be printed as soon as its model has been looked up.
_ROW = "{:<47} {:>8} {:>8} {:>8}  {:<9} {:<11} {}"


def run(arguments: Namespace, settings: Settings) -> int:
    """Print the models under their families' names, or with --forget, remove a remembered server."""
    output = Output(arguments.json)
    if arguments.forget is not None:
        for name in forget_server(settings.servers_file, arguments.forget):
            output.result({"model": name, "forgotten": True}, f"Forgot {name}")
        return 0

    pool = Pool(find_device(settings), settings.memory_gb)
    if not output.as_json:
        memory = format_bytes(pool.measure_capacity_bytes())
        print(f"{pool.device.name}, {memory} of memory available. * is the default.\n")
        print(_ROW.format("", "Download", "Memory", "4-bit", "Fits", "Downloaded", "Licence"))
    models = settings.models or [*list_offered_models(settings), *list_added_names()]
    # --model only chooses the rows. Left in the settings, it would also mark its first model as the default.
    settings = replace(settings, models=())
    previous_family = None
    for model in models:
        try:
            info = describe_model(resolve(model), pool, settings)
        except UserError as error:
            output.failure(error, model=model)
            continue
        heading = "" if info.family == previous_family else f"{info.family}\n"
        previous_family = info.family
        output.result(asdict(info), heading + _format_row(info))
    return int(output.failed)


def _format_row(info: ModelInfo) -> str:
    name = f"{'*' if info.default else ' '} {info.model}"
    if info.remote:
        return _ROW.format(name, "", "", "", "", "on a server", info.terms)
    return _ROW.format(
        name,
        format_bytes(info.download_bytes) if info.download_bytes else "unknown",
        format_bytes(info.memory_bytes),
        format_bytes(info.memory_4bit_bytes),
        _describe_fit(info),
        "yes" if info.downloaded else "no",
        info.terms,
    )


def _describe_fit(info: ModelInfo) -> str:
    if info.fits:
        return "yes"
    return "in 4-bit" if info.fits_4bit else "no"
