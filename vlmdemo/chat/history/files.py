"""Content-addressed storage for the history's files. Each is stored once, named by its SHA-256 digest."""

import os
import secrets
import shutil
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from vlmdemo.media.files import hash_file

_STAGING_ABANDONED_AFTER_S = 24 * 3600

PathsByDigest = Mapping[str, Path]


class FileStore:
    """The stored files, which are added in two steps.

    Copying is slow, so `stage` does it into a staging folder with no lock held. `commit` then only has to rename the
    copies while the database is locked.
    """

    def __init__(self, folder: Path) -> None:
        self._files_folder = folder / "files"
        self._staging_folder = folder / "staging"

    def prepare(self) -> None:
        """Create the folders, and remove the staged files that a killed process left behind."""
        self._files_folder.mkdir(exist_ok=True)
        self._staging_folder.mkdir(exist_ok=True)
        for folder in self._staging_folder.iterdir():
            with suppress(FileNotFoundError):
                age_s = time.time() - folder.stat().st_mtime
                if age_s > _STAGING_ABANDONED_AFTER_S:
                    shutil.rmtree(folder, ignore_errors=True)

    def measure_sizes(self, files: PathsByDigest) -> dict[str, int]:
        """Return each file's size in bytes, by digest. It is 0 if neither the file nor a stored copy exists."""
        sizes = dict.fromkeys(files, 0)
        for digest, path in files.items():
            for location in (path, self._files_folder / digest):
                with suppress(FileNotFoundError):
                    sizes[digest] = location.stat().st_size
        return sizes

    @contextmanager
    def stage(self, files: PathsByDigest) -> Iterator[Path]:
        """Copy the files that are not stored yet into a temporary folder, and yield that folder."""
        folder = self._staging_folder / secrets.token_hex(8)
        try:
            for digest, path in self._find_unstored(files).items():
                _link_or_copy(path, folder / digest)
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def commit(self, files: PathsByDigest, staged_folder: Path) -> None:
        """Move staged files into the store. Call this while the database is locked."""
        for digest, path in self._find_unstored(files).items():
            staged_path = staged_folder / digest
            if staged_path.exists():
                staged_path.replace(self._files_folder / digest)
            else:
                # It was not staged because it was in the store then, and it has been removed since.
                _link_or_copy(path, self._files_folder / digest)

    def restore(self, digest: str, path: Path) -> Path:
        """Link or copy a stored file to `path`, if the store has it. Return `path` in either case."""
        stored_path = self._files_folder / digest
        if not path.exists() and stored_path.exists():
            _link_or_copy(stored_path, path)
        return path

    def list_digests(self) -> set[str]:
        return {path.name for path in self._files_folder.iterdir()}

    def remove(self, digests: Collection[str]) -> None:
        """Remove these stored files. Call this while the database is locked."""
        for digest in digests:
            (self._files_folder / digest).unlink(missing_ok=True)

    def move_out(self, digests: Collection[str], folder: Path) -> None:
        """Move these stored files to a folder outside the store. Call this while the database is locked."""
        folder.mkdir(exist_ok=True)
        for digest in digests:
            (self._files_folder / digest).replace(folder / digest)

    def _find_unstored(self, files: PathsByDigest) -> dict[str, Path]:
        """Return the files that exist and are not in the store yet."""
        return {
            digest: path
            for digest, path in files.items()
            if not (self._files_folder / digest).exists() and path.exists()
        }


def hash_file_cached(path: Path) -> str:
    """Return a file's SHA-256 digest. The file is read again only if it has been modified."""
    return _hash_file_version(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=20_000)
def _hash_file_version(path: Path, _modified_ns: int) -> str:
    """Hash a file. Its modification time is an argument only to be part of the cache's key."""
    return hash_file(path)


def _link_or_copy(source: Path, destination: Path) -> None:
    """Hard-link or copy a file atomically, so that the destination appears complete or not at all."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):  # A link fails across file systems.
        os.link(source, destination)
        return
    temporary_path = destination.with_name(f".{secrets.token_hex(8)}")
    try:
        shutil.copyfile(source, temporary_path)
        temporary_path.replace(destination)
    finally:
        temporary_path.unlink(missing_ok=True)
