"""The `vlmdemo doctor` command, which runs the checks in order and prints their results."""

import logging
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from vlmdemo.cli.doctor import installation
from vlmdemo.cli.doctor.check import CheckResult, Finding, run_check
from vlmdemo.cli.output import Output
from vlmdemo.core.errors import first_line
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import plural


def run(arguments: Namespace, settings: Settings) -> int:
    """Print each check's result as it comes, and return the exit status."""
    output = Output(arguments.json)
    failures = 0
    settings = replace(settings, zero_gpu=False)  # The checks use the device directly, outside any ZeroGPU call.
    for result in _run_checks(settings, output):
        if not result.ok:
            failures += 1
        verdict = "ok  " if result.ok else "FAIL"
        output.result(result._asdict(), f"{verdict}  {result.check}: {result.detail}")
    output.note(f"{plural(failures, 'check')} failed." if failures else "All checks passed.")
    return 1 if failures else 0


def _run_checks(settings: Settings, output: Output) -> Iterator[CheckResult]:
    """Yield the result of every check that can run. Without torch or a device, only the hub is left to check."""
    yield run_check("versions", installation.check_versions)
    try:
        from vlmdemo.cli.doctor import hardware, models
        from vlmdemo.engine.engine import Engine
    except Exception as error:  # A broken installation is what this command is for.
        yield CheckResult("imports", False, f"{type(error).__name__}: {first_line(error)}")
        yield run_check("hub", installation.check_hub)
        return

    engine: Engine | None = None

    def start_engine() -> Finding:
        nonlocal engine
        # This check prints the warning about an unusable GPU, so it is not logged as well.
        device_log = logging.getLogger("vlmdemo.engine.local.devices")
        earlier_level = device_log.level
        device_log.setLevel(logging.ERROR)
        try:
            engine = Engine(settings)
        finally:
            device_log.setLevel(earlier_level)
        return hardware.check_device(engine.device)

    yield run_check("device", start_engine)
    if engine is None:
        yield run_check("hub", installation.check_hub)
        return
    yield run_check("dtype", partial(hardware.check_dtype, engine.device))
    yield run_check("memory", partial(hardware.check_memory, engine))
    yield run_check("hub", installation.check_hub)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield from models.check_tiny_models(engine, Path(folder))
        for model in settings.models:
            yield from models.check_real_model(engine, model, settings.four_bit, Path(folder), output.progress)
