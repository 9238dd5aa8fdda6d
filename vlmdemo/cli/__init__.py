"""The command line. Each command has a module with a function `run(arguments, settings)`.

The settings' *entries* are the [[models]] tables of the settings file. `use_entries` makes their names known to the
whole process. The words that all packages share, such as column and budget, are explained in `vlmdemo.core`.
"""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from vlmdemo.cli.arguments import parse_arguments
from vlmdemo.core.errors import UserError
from vlmdemo.core.proxies import exempt_loopback
from vlmdemo.core.settings import describe_found_file
from vlmdemo.engine.checkpoints import use_entries

_COMMAND_MODULES = {
    "serve": "vlmdemo.cli.serve",
    "ask": "vlmdemo.cli.ask",
    "batch": "vlmdemo.cli.batch",
    "open": "vlmdemo.cli.open",
    "inspect": "vlmdemo.cli.inspect",
    "models": "vlmdemo.cli.models",
    "bench": "vlmdemo.cli.bench.command",
    "doctor": "vlmdemo.cli.doctor.command",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 0 if all went well, 1 if an input or a model failed.

    A wrong call ends the process with the status 2.
    """
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    _set_output_encoding()
    arguments, settings = parse_arguments(sys.argv[1:] if argv is None else argv)
    if settings.found_file:
        print(describe_found_file(settings), file=sys.stderr)
    use_entries(settings.entries, settings.servers_file)
    exempt_loopback(settings)  # Requests to this machine must not go through an HTTP proxy.
    try:
        # Each command imports only what it needs: `inspect` must never pay for torch.
        return import_module(_COMMAND_MODULES[arguments.command]).run(arguments, settings)
    except UserError as error:
        print(f"vlmdemo: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130  # A shell's status for SIGINT.
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        # Python flushes standard output as it exits, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # A shell's status for SIGPIPE.


def _set_output_encoding() -> None:
    """Write UTF-8 to a file or a pipe, for which Windows would use its ANSI code page. A terminal keeps its own."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="replace")  # A terminal's encoding may lack a character.
