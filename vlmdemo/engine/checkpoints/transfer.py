"""Runs a download in a child process, so that it can be stopped.

With Xet, the hub's storage backend, a download runs on Rust's threads, and only killing the process stops those.

The child is this module, run as a program. It reads one JSON line from standard input, with the repository and the
files' names. It writes JSON lines to standard output: a number is the bytes done so far, and a string is an error.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants

from vlmdemo.core.errors import UserError
from vlmdemo.engine.checkpoints import hub

STALL_TIMEOUT_S = 60.0  # The longest time without a byte. It is enough for the hub's client to retry a few times.
_CHUNK_BYTES = 2**18  # The client's own 10 MB between reports would make a slow connection look stalled.


class Transfer:
    """A running download. Creating one starts its process."""

    def __init__(self, repo: hub.Repo, missing_bytes: dict[str, int], is_quiet: bool = False) -> None:
        self.total_bytes = sum(missing_bytes.values())
        self.done_bytes = 0  # This only ever grows.
        self.user_count = 0  # How many callers of `share_transfer` are waiting for it.
        self._repo = repo
        self._error_message = ""
        hub.remove_partial_files(repo)
        hub.check_disk_space(repo, self.total_bytes)
        self._last_activity_at = time.monotonic()
        self._partial_bytes = 0
        self._process = _start_child(is_quiet)
        print(json.dumps([repo, list(missing_bytes)]), file=self._process.stdin, flush=True)
        self._reader = threading.Thread(target=self._read_messages, daemon=True)
        self._reader.start()

    def wait(self, timeout_s: float) -> bool:
        """Wait for the download to end, and return whether it has. Raise a UserError if it has failed or stalled."""
        self._reader.join(timeout_s)
        if self._reader.is_alive():
            self._check_stall()
            return False
        exit_status = self._process.wait()
        if exit_status != 0:
            fallback = f"The download of {self._repo} broke off (status {exit_status}). Try again."
            raise UserError(self._error_message or fallback)
        return True

    def stop(self) -> None:
        """Kill the process if it still runs, and remove any half-written files."""
        self._process.kill()
        self._reader.join()
        self._process.communicate()
        hub.remove_partial_files(self._repo)

    def _check_stall(self) -> None:
        # While another program fetches the same file, this download waits and reports nothing. So growth on disk
        # counts as activity too.
        partial_bytes = hub.count_partial_bytes(self._repo)
        if partial_bytes != self._partial_bytes:
            self._last_activity_at = time.monotonic()
            self._partial_bytes = partial_bytes
        timeout_s = max(STALL_TIMEOUT_S, constants.HF_HUB_DOWNLOAD_TIMEOUT)
        if time.monotonic() - self._last_activity_at > timeout_s:
            raise UserError(
                f"The download of {self._repo} received nothing for {timeout_s:g} s. Check the connection and try "
                "again, or raise HF_HUB_DOWNLOAD_TIMEOUT."
            )

    def _read_messages(self) -> None:
        assert self._process.stdout is not None
        for line in self._process.stdout:
            self._last_activity_at = time.monotonic()
            message = json.loads(line)
            if isinstance(message, str):
                self._error_message = message
            else:
                # Xet reports both the bytes received and the bytes written, and one count lags behind the other.
                self.done_bytes = max(self.done_bytes, min(message, self.total_bytes))


_transfers: dict[tuple[hub.Repo, bool], Transfer] = {}  # By repository, and by whether the weights are included.
_transfers_lock = threading.Lock()


@contextmanager
def share_transfer(repo: hub.Repo, missing_bytes: dict[str, int], weights: bool) -> Iterator[Transfer]:
    """Start downloading the files that `hub.fetch_missing_bytes_by_file` gave, or join a running download of them.

    The last caller to leave stops the download.
    """
    key = (repo, weights)
    with _transfers_lock:
        if key not in _transfers:
            _transfers[key] = Transfer(repo, missing_bytes, is_quiet=not weights)  # A tokenizer alone is optional.
        transfer = _transfers[key]
        transfer.user_count += 1
    try:
        yield transfer
    finally:
        with _transfers_lock:
            transfer.user_count -= 1
            if transfer.user_count == 0:
                del _transfers[key]
                transfer.stop()


def _start_child(is_quiet: bool) -> subprocess.Popen[str]:
    # The package may not be installed, as on a Space, so the child is told which folder holds it.
    python_path = str(Path(__file__).parents[3])
    if inherited_path := os.environ.get("PYTHONPATH"):
        python_path += os.pathsep + inherited_path
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],  # -P keeps the working directory off the import path.
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL if is_quiet else None,
        env=os.environ | {"PYTHONPATH": python_path},
        text=True,
        start_new_session=True,  # Ctrl-C is for the parent to handle.
    )


def _run_child() -> None:
    """Download the files that the parent names on standard input, and report the progress or an error to it."""
    repo_fields, file_names = json.loads(sys.stdin.readline())
    pipe_to_parent = sys.stdout
    sys.stdout = sys.stderr  # What a library prints must not pass for a message.
    write_lock = threading.Lock()

    def send(message: int | str) -> None:
        with write_lock:
            print(json.dumps(message), file=pipe_to_parent, flush=True)

    def exit_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)  # The parent writes nothing more, so this returns when its pipe closes.
        os._exit(1)

    constants.DOWNLOAD_CHUNK_SIZE = _CHUNK_BYTES
    threading.Thread(target=exit_with_parent, daemon=True).start()
    try:
        hub.download_files(hub.Repo(*repo_fields), file_names, lambda done_bytes: send(int(done_bytes)))
    except UserError as error:
        send(str(error))
        os._exit(1)  # A normal exit would wait for the other files.


if __name__ == "__main__":
    _run_child()
