"""Finds the file that a row of a table names, on disk or among the files uploaded in the web app."""

import os
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path, PurePosixPath

from vlmdemo.core.errors import UserError

# Takes a name as the table spells it, and returns the file. It raises a UserError if there is none, or several.
FileFinder = Callable[[str], Path]

_BARE_NAME_DEPTH = 3  # A name with no folder is looked for in the table's folder, and two levels below it.
_LOST_IN_UPLOAD = '<>:"|?*`$!{}'  # The characters that an upload may lose from its name.


def make_folder_finder(folder: Path) -> FileFinder:
    """Return a finder for paths that are relative to this folder.

    A name that does not exist as it is written may differ in letter case, since Windows and macOS ignore that. It may
    also lack its suffix and its folder: benchmarks give a bare name or an id, and keep the pictures in a subfolder.
    """
    index_folder = cache(_index_folder)

    def find_file(file: str) -> Path:
        parts = PurePosixPath(file).parts
        depth = _BARE_NAME_DEPTH if len(parts) == 1 else 1
        path = folder
        for part in parts:
            if os.path.exists(path / part):  # noqa: PTH110 (unlike Path.exists, it never raises)
                path /= part
                continue
            name = _fold_case(part)
            candidates = index_folder(path, 1).get(name)
            if not candidates:  # Subfolders are searched only if the folder itself has no match.
                candidates = index_folder(path, depth).get(name)
            if not candidates:
                raise UserError(f"there is no file {file}. Paths are relative to the table's folder.")
            if len(candidates) > 1:
                first_two = [candidate.relative_to(path).as_posix() for candidate in sorted(candidates)[:2]]
                raise UserError(f"{file} could be {' and '.join(first_two)}. Give its whole path.")
            path = candidates[0]
        return path

    return find_file


def make_upload_finder(uploads: Sequence[Path]) -> FileFinder:
    """Return a finder for an uploaded table, which may name only the files that were uploaded with it.

    Uploads have no folders, so only the last part of a path counts. If two different paths lead to one upload, such
    as `a/1.png` and `b/1.png`, the second is refused.
    """
    first_spellings: dict[Path, str] = {}

    def find_file(file: str) -> Path:
        candidates = _match_uploads(uploads, PurePosixPath(file).name)
        if not candidates:
            raise UserError(f"{file} was not uploaded. Upload it together with the table.")
        upload = candidates[0]
        if len(candidates) == 1:
            first_spelling = first_spellings.setdefault(upload, _fold_case(file))
            if first_spelling == _fold_case(file):
                return upload
        raise UserError(f"several files are named {upload.name}, and uploads lose their folders. Rename them.")

    return find_file


def _index_folder(folder: Path, depth: int) -> dict[str, list[Path]]:
    """Return the paths in a folder's first `depth` levels by their case-folded names, with and without the suffix."""
    paths_by_name: dict[str, list[Path]] = {}
    for level in range(depth):
        visible_subfolders = "[!.]*/" * level
        for path in folder.glob(visible_subfolders + "*"):
            for name in {_fold_case(path.name), _fold_case(path.stem)}:
                paths_by_name.setdefault(name, []).append(path)
    return paths_by_name


def _match_uploads(uploads: Sequence[Path], name: str) -> list[Path]:
    """Return the uploads that a name could mean, by the strictest comparison that finds any."""
    name = _fold_case(name)
    same_name = [path for path in uploads if _fold_case(path.name) == name]
    if same_name:
        return same_name
    same_after_upload = [path for path in uploads if _strip_like_upload(path.name) == _strip_like_upload(name)]
    if same_after_upload:
        return same_after_upload
    return [path for path in uploads if _fold_case(path.stem) == name]  # A benchmark may leave out the suffix.


def _fold_case(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _strip_like_upload(name: str) -> str:
    """Drop only what an upload may lose. Dropping all punctuation would make a missing 1-12.png match 11-2.png."""
    kept = [character for character in _fold_case(name) if character.isprintable() and character not in _LOST_IN_UPLOAD]
    return "".join(kept)
