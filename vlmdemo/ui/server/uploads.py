"""The folder that uploads go to: private to this process, emptied as visitors leave, and gone with it."""

import atexit
import hashlib
import logging
import os
import shutil
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from vlmdemo.core.bundled import FOLDER

_PREFIX, _LOCK = "vlmdemo-uploads-", "lock"
_BROKEN_S = 300

log = logging.getLogger(__name__)


class Uploads:
    def __init__(self, has_login: bool = False) -> None:
        """Before any component is made, since those note the folder."""
        self._has_login = has_login
        parent = Path(os.environ.get("GRADIO_TEMP_DIR") or tempfile.gettempdir()).resolve()
        parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(parent)
        self._root = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        self._held = FileLock(self._root / _LOCK)
        self._held.acquire()
        self.folder, self.results = self._root / "files", self._root / "results"  # Gradio serves only the first
        self.folder.mkdir()
        self.results.mkdir()
        self._logins: defaultdict[Path, set[str]] = defaultdict(set)  # of those who uploaded each
        os.environ["GRADIO_TEMP_DIR"] = str(self.folder)
        atexit.register(shutil.rmtree, self._root, ignore_errors=True)

    def claim(self, path: Path, username: str) -> None:
        if upload := self._upload_of(path):
            self._logins[upload].add(username)

    def allows(self, path: Path, username: str | None) -> bool:
        """What nobody has claimed is an example, or is on a server with no login."""
        logins = self._logins.get(self._upload_of(path.resolve()) or path)
        return not logins or username in logins

    def find(self, given: str, name: str, username: str | None) -> Path | None:
        """Return the file at a path that a browser names, if that is an example or an upload which it may use."""
        try:
            path = Path(given).resolve()
            is_allowed = path.is_relative_to(FOLDER.resolve()) or (
                path.is_relative_to(self.folder) and self.allows(path, username)
            )
            return self.restore_name(path, name) if is_allowed and path.is_file() else None
        except (OSError, ValueError):
            return None

    def restore_name(self, path: Path, name: object) -> Path:
        """Give an upload a second name with the characters that Gradio dropped from it, and return that path."""
        if isinstance(name, str) and path.parent.parent == self.folder and name == Path(name).name != path.name:
            with suppress(OSError, ValueError):  # the file system may not take it
                with suppress(FileExistsError):
                    os.link(path, path.with_name(name))
                if path.with_name(name).is_file():
                    return path.with_name(name)
        return path

    def get_restore_folder(self, owner: str, digest: str) -> Path:
        """For a file from the history, so that the page can use it as it does an upload."""
        folder = self.folder / hashlib.sha256(f"{self._root} {owner} {digest}".encode()).hexdigest()
        if self._has_login:
            self.claim(folder, owner)
        return folder

    def remove(self, paths: Iterable[Path], in_use: Iterable[Path]) -> None:
        for upload in set(map(self._upload_of, paths)) - set(map(self._upload_of, in_use)) - {None}:
            assert upload
            self._logins.pop(upload, None)
            with suppress(OSError):
                if upload.is_dir():
                    shutil.rmtree(upload)
                else:
                    upload.unlink()

    def expire(self, seconds: float, in_use: Iterable[Path]) -> None:
        def is_old(path: Path) -> bool:
            # A whole upload is a folder. A bare file is one that is still arriving, or broke off.
            return time.time() - path.stat().st_mtime > (seconds if path.is_dir() else min(seconds, _BROKEN_S))

        with suppress(OSError):  # one has just been removed
            self.remove(list(filter(is_old, self.folder.iterdir())), in_use)

    def size(self) -> int:
        """In bytes. A file with several names counts once."""
        sizes = {}
        for root, _, names in os.walk(self.folder):
            for name in names:
                with suppress(OSError):
                    facts = Path(root, name).stat()
                    sizes[facts.st_ino] = facts.st_size
        return sum(sizes.values())

    def _upload_of(self, path: Path) -> Path | None:
        """An upload is a folder, named after its content, in which that has one name or more."""
        return self.folder / path.relative_to(self.folder).parts[0] if self.folder in path.parents else None


def run_periodically(seconds: float, chore: Callable[[], None]) -> None:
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
