"""The folder that uploads go to: private to this process, emptied as visitors leave, and gone with it."""

import atexit
import logging
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

_PREFIX, _LOCK = "vlmdemo-uploads-", "lock"

log = logging.getLogger(__name__)


class Uploads:
    def __init__(self) -> None:
        """Before any component is made, since those note the folder."""
        parent = Path(os.environ.get("GRADIO_TEMP_DIR") or tempfile.gettempdir()).resolve()
        parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(parent)
        self._root = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        self._held = FileLock(self._root / _LOCK)
        self._held.acquire()
        self.folder, self.results = self._root / "files", self._root / "results"  # Gradio serves only the first
        self.folder.mkdir()
        self.results.mkdir()
        os.environ["GRADIO_TEMP_DIR"] = str(self.folder)
        atexit.register(shutil.rmtree, self._root, ignore_errors=True)

    def expire(self, seconds: float, in_use: Collection[Path]) -> None:
        """An upload is a folder, named after its content, in which that has one name or more."""
        kept = {self.folder / path.relative_to(self.folder).parts[0] for path in in_use if self.folder in path.parents}
        for path in set(self.folder.iterdir()) - kept:
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > seconds:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()


def every(seconds: float, chore: Callable[[], None]) -> None:
    def repeat() -> None:
        while True:
            time.sleep(seconds)
            try:
                chore()
            except Exception:
                log.exception("Clearing up failed")

    threading.Thread(target=repeat, daemon=True).start()


def _remove_abandoned(parent: Path) -> None:
    """What a process left behind that was killed."""
    for lock in parent.glob(f"{_PREFIX}*/{_LOCK}"):
        with suppress(Timeout, OSError), FileLock(lock, timeout=0):
            shutil.rmtree(lock.parent, ignore_errors=True)
