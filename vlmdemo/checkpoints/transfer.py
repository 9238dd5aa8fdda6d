"""A download in a process of its own. With Xet it runs on Rust's threads, so only killing it stops it.

Run as a program, this is that process: it reads its task from standard input and writes JSON lines.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vlmdemo.checkpoints import hub
from vlmdemo.errors import UserError


class Transfer:
    def __init__(self, repo: hub.Repo, files: dict[str, int]) -> None:
        self.done, self.due = 0, sum(files.values())  # in bytes; `done` only grows
        self.watchers, self._repo, self._error = 0, repo, ""
        hub.remove_partial_files(repo)
        # The checkout itself may not be installed, as on a Space.
        paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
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
        """Whether it has ended. A failure raises."""
        self._reader.join(seconds)
        if self._reader.is_alive():
            return False
        if status := self._process.wait():
            raise UserError(self._error or f"The download of {self._repo} broke off (status {status}). Try again.")
        return True

    def stop(self) -> None:
        self._process.kill()
        self._reader.join()
        self._process.communicate()
        hub.remove_partial_files(self._repo)

    def _read(self) -> None:
        for line in self._process.stdout or ():
            if isinstance(message := json.loads(line), str):
                self._error = message
            else:  # the bytes received and those written are both reported, and one lags behind the other
                self.done = max(self.done, min(message, self.due))


_running: dict[tuple[hub.Repo, bool], Transfer] = {}
_changing = threading.Lock()


@contextmanager
def transfer(repo: hub.Repo, folder: Path | None, weights: bool = True) -> Iterator[Transfer]:
    """Fetches what `folder`, the cached snapshot, lacks. All who want it share it, and the last to leave stops it."""
    key = repo, weights
    files = hub.files_due(repo, folder, weights) if key not in _running else None
    with _changing:
        if key not in _running:
            _running[key] = Transfer(repo, files or hub.files_due(repo, folder, weights))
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

    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        hub.fetch(hub.Repo(*repo), names, lambda done: send(int(done)))
    except UserError as error:
        send(str(error))
        os._exit(1)  # without waiting for the other files


if __name__ == "__main__":
    _serve()
