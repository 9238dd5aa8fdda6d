"""`vlmdemo models`: the selector as a table."""

from argparse import Namespace
from dataclasses import asdict, replace

from vlmdemo.cli.output import Output
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import show_bytes
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.checkpoints.registry import list_added_names
from vlmdemo.engine.checkpoints.servers_file import forget_server
from vlmdemo.engine.local.devices import find_device
from vlmdemo.engine.local.pool import Pool
from vlmdemo.engine.offers import ModelInfo, describe_model, list_offered_models

_ROW = "{:<47} {:>8} {:>8} {:>8}  {:<9} {:<11} {}"


def run(arguments: Namespace, settings: Settings) -> int:
    output = Output(arguments.json)
    if arguments.forget is not None:
        for name in forget_server(settings.servers_file, arguments.forget):
            output.result({"model": name, "forgotten": True}, f"Forgot {name}")
        return 0
    pool = Pool(find_device(settings), settings.memory_gb)
    if not output.as_json:
        print(
            f"{pool.device.name}, {show_bytes(pool.measure_capacity_bytes())} of memory available. * is the default.\n"
        )
        print(_ROW.format("", "Download", "Memory", "4-bit", "Fits", "Downloaded", "Licence"))
    family = None
    for model in settings.models or list_offered_models(settings) + list_added_names():
        try:
            each = describe_model(resolve(model), pool, replace(settings, models=()))
        except UserError as error:
            output.failure(error, model=model)
            continue
        heading, family = "" if each.family == family else f"{each.family}\n", each.family
        output.result(asdict(each), heading + _row(each))
    return int(output.failed)


def _row(each: ModelInfo) -> str:
    name = f"{'*' if each.default else ' '} {each.model}"
    if each.remote:
        return _ROW.format(name, "", "", "", "", "on a server", each.terms)
    return _ROW.format(
        name,
        show_bytes(each.download_bytes) if each.download_bytes else "unknown",
        show_bytes(each.memory_bytes),
        show_bytes(each.memory_4bit_bytes),
        "yes" if each.fits else "in 4-bit" if each.fits_4bit else "no",
        "yes" if each.downloaded else "no",
        each.terms,
    )
