"""The temporary folder for uploads. It is private to this process, emptied as visitors leave, and removed at exit.

Gradio puts each upload in a subfolder that is named after its content. The same content can be in there under several
file names. This module calls that subfolder an *upload*, and tracks and removes it as a whole.
"""

import atexit
import hashlib
import os
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from vlmdemo.core.bundled import EXAMPLES_FOLDER
from vlmdemo.core.paths import resolve_inside

_ROOT_PREFIX = "vlmdemo-uploads-"
_LOCK_NAME = "lock"
_MAX_PARTIAL_UPLOAD_AGE_S = 300


class Uploads:
    """The uploads folder, and which logins may read each upload."""

    def __init__(self, has_login: bool = False) -> None:
        """Create the folder, and point Gradio to it. Do this before creating any component, as each records it."""
        self._has_login = has_login
        parent = Path(os.environ.get("GRADIO_TEMP_DIR") or tempfile.gettempdir()).resolve()
        parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_roots(parent)
        self._root = Path(tempfile.mkdtemp(prefix=_ROOT_PREFIX, dir=parent))
        # Holding this lock for the life of the process tells other processes that the folder is not abandoned.
        self._root_lock = FileLock(self._root / _LOCK_NAME)
        self._root_lock.acquire()
        self.folder = self._root / "files"
        # This is for the results of batches that are not stored. It lies outside the folder that Gradio serves.
        self.results_folder = self._root / "results"
        self.folder.mkdir()
        self.results_folder.mkdir()
        self._owners_by_upload: defaultdict[Path, set[str]] = defaultdict(set)
        os.environ["GRADIO_TEMP_DIR"] = str(self.folder)
        atexit.register(shutil.rmtree, self._root, ignore_errors=True)

    def add_owner(self, path: Path, username: str) -> None:
        """Record that this login has uploaded the file at `path`."""
        upload = self._find_upload(path)
        if upload:
            self._owners_by_upload[upload].add(username)

    def resolve_path(self, untrusted_path: object) -> Path | None:
        """Resolve a path that a client sent, if it is among the uploads or the examples. No other is looked at."""
        return resolve_inside(untrusted_path, (self.folder, EXAMPLES_FOLDER))

    def is_allowed(self, path: Path, username: str | None) -> bool:
        """Return False if the file belongs to other logins only.

        A file with no owner is a bundled example, or is on a server that has no logins.
        """
        upload = self._find_upload(path.resolve())
        owners = self._owners_by_upload.get(upload) if upload else None
        return not owners or username in owners

    def find_allowed(self, untrusted_path: str, name: str, username: str | None) -> Path | None:
        """Return the file at a path that a browser sent, if it is a bundled example or an upload that the user may use.

        The path that is returned has the file's original `name`, where that is possible.
        """
        path = self.resolve_path(untrusted_path)
        try:
            if path and self.is_allowed(path, username) and path.is_file():
                return self.restore_name(path, name)
            return None
        except (OSError, ValueError):
            return None

    def restore_name(self, path: Path, original_name: object) -> Path:
        """Link an upload to its original name, from which Gradio drops some characters, and return the new path.

        The name comes from the browser. If it cannot be used, return `path` unchanged.
        """
        if not isinstance(original_name, str):
            return path
        is_in_an_upload = path.parent.parent == self.folder
        is_bare_file_name = Path(original_name).name == original_name
        if not is_in_an_upload or not is_bare_file_name or original_name == path.name:
            return path
        with suppress(OSError, ValueError):  # The file system may not accept the name.
            named_path = path.with_name(original_name)
            with suppress(FileExistsError):
                os.link(path, named_path)
            if named_path.is_file():
                return named_path
        return path

    def get_restore_folder(self, owner: str, digest: str) -> Path:
        """Return the folder for a file from `owner`'s history, and record it as one of their uploads.

        On a server with logins, the owner of a stored item is always a login, since a shared login stores no history.
        """
        folder = self.folder / hashlib.sha256(f"{self._root} {owner} {digest}".encode()).hexdigest()
        if self._has_login:
            self.add_owner(folder, owner)
        return folder

    def remove(self, paths: Iterable[Path], paths_in_use: Iterable[Path]) -> None:
        """Remove the uploads that hold these paths, except those that also hold a path that is in use."""
        for upload in self._find_uploads(paths) - self._find_uploads(paths_in_use):
            self._owners_by_upload.pop(upload, None)
            with suppress(OSError):
                if upload.is_dir():
                    shutil.rmtree(upload)
                else:
                    upload.unlink()

    def expire(self, max_age_s: float, paths_in_use: Iterable[Path]) -> None:
        """Remove the uploads that are older than this and not in use."""
        with suppress(OSError):  # An upload may be removed while the folder is being read.
            expired_uploads = [upload for upload in self.folder.iterdir() if _has_expired(upload, max_age_s)]
            self.remove(expired_uploads, paths_in_use)

    def count_used_bytes(self) -> int:
        """Return the total size of the uploads. A file with several names counts once."""
        sizes_by_inode = {}
        for folder, _, names in os.walk(self.folder):
            for name in names:
                with suppress(OSError):
                    status = Path(folder, name).stat()
                    sizes_by_inode[status.st_ino] = status.st_size
        return sum(sizes_by_inode.values())

    def _find_upload(self, path: Path) -> Path | None:
        """Return the upload that holds a path, or None if the path is outside the uploads folder."""
        if self.folder not in path.parents:
            return None
        return self.folder / path.relative_to(self.folder).parts[0]

    def _find_uploads(self, paths: Iterable[Path]) -> set[Path]:
        uploads = (self._find_upload(path) for path in paths)
        return {upload for upload in uploads if upload is not None}


def _has_expired(upload: Path, max_age_s: float) -> bool:
    age_s = time.time() - upload.stat().st_mtime
    # A complete upload is a folder. A bare file is one that is still arriving, or that broke off.
    if upload.is_dir():
        return age_s > max_age_s
    return age_s > min(max_age_s, _MAX_PARTIAL_UPLOAD_AGE_S)


def _remove_abandoned_roots(parent: Path) -> None:
    """Remove the folders of processes that were killed. Those are the folders whose lock nobody holds."""
    for lock_path in parent.glob(f"{_ROOT_PREFIX}*/{_LOCK_NAME}"):
        with suppress(Timeout, OSError), FileLock(lock_path, timeout=0):
            shutil.rmtree(lock_path.parent, ignore_errors=True)
