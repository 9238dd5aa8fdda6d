"""The app, or another server, as a process of its own on loopback."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from tests.support import ROOT

SLOW_MS = 180_000  # a ceiling against hangs, not a measure of speed


class Address(str):
    process: subprocess.Popen


SCRIPTED = (ROOT / "tests/ui/browser/scripted.py",)
_logs = {}  # by port


def serving(log, *arguments, program=(ROOT / "app.py",), python=sys.executable, cwd=None, **environment):
    environment = {
        "GRADIO_TEMP_DIR": str(log.parent / "uploads"),
        "VLMDEMO_DATA_DIR": str(log.parent / "data"),
        "VLMDEMO_STOP_ON_REPEAT": "off",  # random weights loop at once
    } | environment
    return listening(log, [python, *program, "--device", "cpu", *arguments], cwd, **environment)


@contextmanager
def listening(log, command, cwd=None, port=None, timeout_s=SLOW_MS / 1000, **environment):
    """The command is given `--port`."""
    port = port or free_port()
    _logs[port] = log
    command, environment = [*map(str, command), "--port", str(port)], os.environ | environment
    options = {"env": environment, "cwd": cwd, "start_new_session": True}
    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out, **options) as process:
        try:
            _wait_for(port, process, log, timeout_s)
            address = Address(f"http://127.0.0.1:{port}")
            address.process = process
            yield address
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with the workers that ZeroGPU forks


def as_owner(url):
    """Return the address with the secret that its server printed, if it printed one."""
    parts = urlsplit(url)
    log = _logs.get(parts.port)
    printed = log and eventually(lambda: re.search(r"Running on local URL: \S+?(token=\w+)?[,\n]", log.read_text()))
    if not (printed and printed[1]):
        return url
    return parts._replace(path=parts.path or "/", query="&".join(filter(None, [parts.query, printed[1]]))).geturl()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def _wait_for(port, process, log, timeout_s):
    deadline = time.monotonic() + timeout_s
    while process.poll() is None and time.monotonic() < deadline:
        if is_listening(port):
            return
        time.sleep(0.2)
    raise AssertionError(f"The server did not start:\n{log.read_text()}")


def eventually(condition):
    deadline = time.monotonic() + SLOW_MS / 1000
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result
