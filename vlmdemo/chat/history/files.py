"""The files that the history holds, each once under its SHA-256."""

import os
import secrets
import shutil
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from vlmdemo.media.files import hash_file

_ABANDONED_S = 24 * 3600


class FileStore:
    """Copying takes long, so it goes to a staging folder first. Only the renaming needs the database's lock."""

    def __init__(self, folder: Path) -> None:
        self._kept = folder / "files"
        self._staging = folder / "staging"

    def prepare(self) -> None:
        """Make the folders, and clear what a killed process left halfway."""
        self._kept.mkdir(exist_ok=True)
        self._staging.mkdir(exist_ok=True)
        for folder in self._staging.iterdir():
            with suppress(FileNotFoundError):
                if time.time() - folder.stat().st_mtime > _ABANDONED_S:
                    shutil.rmtree(folder, ignore_errors=True)

    def measure(self, files: Mapping[str, Path]) -> dict[str, int]:
        """Return the size of each file by its digest. One that is nowhere any more has none."""
        sizes = dict.fromkeys(files, 0)
        for digest, path in files.items():
            for copy in (path, self._kept / digest):
                with suppress(FileNotFoundError):
                    sizes[digest] = copy.stat().st_size
        return sizes

    @contextmanager
    def stage(self, files: Mapping[str, Path]) -> Iterator[Path]:
        """Copy the files that are not kept yet into a folder, which is removed afterwards."""
        folder = self._staging / secrets.token_hex(8)
        try:
            for digest, path in self._find_new(files).items():
                _link_or_copy(path, folder / digest)
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def keep(self, files: Mapping[str, Path], staged: Path) -> None:
        """Move staged files into place. Call it under the database's lock."""
        for digest, path in self._find_new(files).items():
            if (staged / digest).exists():
                (staged / digest).replace(self._kept / digest)
            else:  # it was kept when the others were staged, and has been removed since
                _link_or_copy(path, self._kept / digest)

    def restore(self, digest: str, path: Path) -> Path:
        """Give a kept file its own name again, unless it is missing, and return that path."""
        if not path.exists() and (self._kept / digest).exists():
            _link_or_copy(self._kept / digest, path)
        return path

    def remove_all_but(self, digests: Collection[str]) -> None:
        """Remove the files that no item holds. Call it under the database's lock."""
        for path in self._kept.iterdir():
            if path.name not in digests:
                path.unlink(missing_ok=True)

    def _find_new(self, files: Mapping[str, Path]) -> dict[str, Path]:
        return {digest: path for digest, path in files.items() if not (self._kept / digest).exists() and path.exists()}


def digest_of(path: Path) -> str:
    """Return the SHA-256 of a file, which is read again only if it has changed."""
    return _hash_once(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=20_000)
def _hash_once(path: Path, _changed: int) -> str:
    return hash_file(path)


def _link_or_copy(source: Path, path: Path) -> None:
    """Make `path` appear whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):  # across file systems
        os.link(source, path)
        return
    partial = path.with_name(f".{secrets.token_hex(8)}")
    try:
        shutil.copyfile(source, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
