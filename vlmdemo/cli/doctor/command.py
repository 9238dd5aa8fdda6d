"""`vlmdemo doctor`."""

import logging
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from vlmdemo.cli.doctor import installation
from vlmdemo.cli.doctor.check import Check, attempt
from vlmdemo.cli.output import Output
from vlmdemo.core.errors import first_line
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import plural


def run(arguments: Namespace, settings: Settings) -> int:
    output, failed = Output(arguments.json), 0
    for check in _checks(replace(settings, zero_gpu=False), output):
        failed += not check.ok
        output.result(check._asdict(), f"{'ok  ' if check.ok else 'FAIL'}  {check.check}: {check.detail}")
    output.note(f"{plural(failed, 'check')} failed." if failed else "All checks passed.")
    return int(bool(failed))


def _checks(settings: Settings, output: Output) -> Iterator[Check]:
    yield attempt("versions", installation.versions)
    try:
        from vlmdemo.cli.doctor import hardware, models
        from vlmdemo.engine.engine import Engine
    except Exception as error:  # a broken installation is what this command is for
        yield Check("imports", False, f"{type(error).__name__}: {first_line(error)}")
        yield attempt("hub", installation.hub)
        return
    logging.getLogger("vlmdemo.engine.local.devices").setLevel(logging.ERROR)  # the device's line has its warning
    engine = cache(partial(Engine, settings))
    yield attempt("device", lambda: hardware.describe(engine().device))
    if not engine.cache_info().currsize:
        yield attempt("hub", installation.hub)
        return
    yield attempt("dtype", lambda: hardware.dtype(engine().device))
    yield attempt("memory", lambda: hardware.memory(engine()))
    yield attempt("hub", installation.hub)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield from models.tiny_checks(engine(), Path(folder))
        for model in settings.models:
            yield from models.real_checks(engine(), model, settings.four_bit, Path(folder), output.progress)
