"""A download in a process of its own. With Xet it runs on Rust's threads, so only killing it stops it.

Run as a program, this is that process: it reads its task from standard input and writes JSON lines.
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

STALL_TIMEOUT_S = 60.0  # without a byte; time enough for the hub's client to retry a few times
_CHUNK_BYTES = 2**18  # the client's own 10 MB between reports would make a slow connection look stalled


class Transfer:
    def __init__(self, repo: hub.Repo, files: dict[str, int]) -> None:
        self.done, self.due = 0, sum(files.values())  # in bytes; `done` only grows
        self.watchers, self._repo, self._error = 0, repo, ""
        hub.remove_partial_files(repo)
        hub.check_disk(repo, self.due)
        self._heard_at, self._partial_bytes = time.monotonic(), 0
        # The checkout itself may not be installed, as on a Space.
        paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH")]))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": paths},
            text=True,
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        print(json.dumps([repo, list(files)]), file=self._process.stdin, flush=True)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def wait(self, seconds: float) -> bool:
        """Whether it has ended. A failure raises, and so does a download that has stalled."""
        self._reader.join(seconds)
        if self._reader.is_alive():
            self._check_stall()
            return False
        if status := self._process.wait():
            raise UserError(self._error or f"The download of {self._repo} broke off (status {status}). Try again.")
        return True

    def stop(self) -> None:
        self._process.kill()
        self._reader.join()
        self._process.communicate()
        hub.remove_partial_files(self._repo)

    def _check_stall(self) -> None:
        # This download waits, and reports nothing, while another program fetches the same file.
        partial_bytes = hub.partial_bytes(self._repo)
        if partial_bytes != self._partial_bytes:
            self._heard_at, self._partial_bytes = time.monotonic(), partial_bytes
        timeout_s = max(STALL_TIMEOUT_S, constants.HF_HUB_DOWNLOAD_TIMEOUT)
        if time.monotonic() - self._heard_at > timeout_s:
            raise UserError(
                f"The download of {self._repo} received nothing for {timeout_s:g} s. Check the connection and try "
                "again, or raise HF_HUB_DOWNLOAD_TIMEOUT."
            )

    def _read(self) -> None:
        for line in self._process.stdout or ():
            self._heard_at = time.monotonic()
            if isinstance(message := json.loads(line), str):
                self._error = message
            else:  # the bytes received and those written are both reported, and one lags behind the other
                self.done = max(self.done, min(message, self.due))


_running: dict[tuple[hub.Repo, bool], Transfer] = {}
_changing = threading.Lock()


@contextmanager
def transfer(repo: hub.Repo, files: dict[str, int], weights: bool) -> Iterator[Transfer]:
    """Fetch the files that `hub.files_due` listed. All who want them share it, and the last to leave stops it."""
    key = repo, weights
    with _changing:
        if key not in _running:
            _running[key] = Transfer(repo, files)
        shared = _running[key]
        shared.watchers += 1
    try:
        yield shared
    finally:
        with _changing:
            shared.watchers -= 1
            if not shared.watchers:
                _running.pop(key).stop()


def _serve() -> None:
    (repo, names), writing = json.loads(sys.stdin.readline()), threading.Lock()
    channel, sys.stdout = sys.stdout, sys.stderr  # what a library prints must not pass for a message

    def send(message: int | str) -> None:
        with writing:
            print(json.dumps(message), file=channel, flush=True)

    def end_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    constants.DOWNLOAD_CHUNK_SIZE = _CHUNK_BYTES
    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        hub.fetch(hub.Repo(*repo), names, lambda done: send(int(done)))
    except UserError as error:
        send(str(error))
        os._exit(1)  # without waiting for the other files


if __name__ == "__main__":
    _serve()
