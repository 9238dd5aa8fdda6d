"""From a table's name for a file to the file."""

import os
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path, PurePosixPath

from vlmdemo.core.errors import UserError

Finder = Callable[[str], Path]  # raises UserError if there is none

_DEEPEST = 3  # folders down, for a bare name


def beside(folder: Path) -> Finder:
    """Windows and macOS ignore letter case, so a table written there may too."""

    @cache
    def listing(place: Path, depth: int) -> dict[str, list[Path]]:
        names: dict[str, list[Path]] = {}
        for path in (path for level in range(depth) for path in place.glob("[!.]*/" * level + "*")):
            for name in {_folded(path.name), _folded(path.stem)}:
                names.setdefault(name, []).append(path)
        return names

    def find(file: str) -> Path:
        path, parts = folder, PurePosixPath(file).parts
        for part in parts:
            if os.path.exists(path / part):  # noqa: PTH110 (never raises)
                path /= part
                continue
            # Benchmarks give a bare name or an id, and keep the pictures in a folder beside the table.
            name, depth = _folded(part), 1 if parts[1:] else _DEEPEST
            alike = listing(path, 1).get(name) or listing(path, depth).get(name, [])
            if not alike:
                raise UserError(f"there is no file {file}. Paths are relative to the table's folder.")
            if alike[1:]:
                names = " and ".join(each.relative_to(path).as_posix() for each in sorted(alike)[:2])
                raise UserError(f"{file} could be {names}. Give its whole path.")
            path = alike[0]
        return path

    return find


def make_upload_finder(uploads: Sequence[Path]) -> Finder:
    """For a table that came from a visitor, which may name only the files that came with it. They have no folders."""
    claimed: dict[Path, str] = {}

    def find(file: str) -> Path:
        name = _folded(PurePosixPath(file).name)
        found = [path for path in uploads if _folded(path.name) == name]
        # An upload's name loses some signs, and a benchmark may leave out the suffix.
        found = found or [path for path in uploads if _as_uploaded(path.name) == _as_uploaded(name)]
        found = found or [path for path in uploads if _folded(path.stem) == name]
        if not found:
            raise UserError(f"{file} was not uploaded. Upload it together with the table.")
        if len(found) > 1 or claimed.setdefault(found[0], _folded(file)) != _folded(file):
            raise UserError(f"several files are named {found[0].name}, and uploads lose their folders. Rename them.")
        return found[0]

    return find


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _as_uploaded(name: str) -> str:
    """Drop the signs that an upload may lose. Separators stay, or a missing 1-12.png would be taken for 11-2.png."""
    return "".join(sign for sign in _folded(name) if sign.isprintable() and sign not in '<>:"|?*`$!{}')
