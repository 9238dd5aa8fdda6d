"""Finds the file that a row of a table names, on disk or among the files uploaded in the web app."""

import filecmp
import os
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from vlmdemo.core.errors import UserError

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls", ".jsonl", ".ndjson", ".json", ".parquet")
_LABEL_SUFFIXES = (".xml", ".yaml", ".yml", ".names", ".srt", ".vtt")
_NON_MEDIA_SUFFIXES = (*TABLE_SUFFIXES, *_LABEL_SUFFIXES, ".txt", ".md", ".html", ".db", ".ini", ".xmp", ".aae", ".log")
_LABEL_FOLDERS = ("annotations", "labels")  # The pictures of a table in such a folder lie beside the folder.
_BARE_NAME_DEPTH = 3  # A name with no folder is looked for in the table's folder, and two levels below it.
_LOST_IN_UPLOAD = '<>:"|?*`$!{}'  # The characters that an upload may lose from its name.


class FoundFile(NamedTuple):
    path: Path
    is_elsewhere: bool = False  # It is not in the folder that the table names, and was found by its name alone.


# Takes a name as the table spells it, and returns the file. It raises a UserError if there is none, or several.
FileFinder = Callable[[str], FoundFile]


def has_media_name(path: Path) -> bool:
    """Tell whether a file may be an image, a document or a video, going by its name alone."""
    return not path.name.lower().endswith(_NON_MEDIA_SUFFIXES)


def make_folder_finder(folder: Path) -> FileFinder:
    """Return a finder for paths that are relative to this folder.

    A name that does not exist as it is written may differ in letter case, since Windows and macOS ignore that. It may
    also lack its suffix and its folder: benchmarks give a bare name or an id, and keep the pictures in a subfolder.
    If its folders do not exist, as with those of a labelling tool's server, it is looked for by its name alone.
    """
    index_folder = cache(_index_folder)
    first_spellings: dict[Path, str] = {}
    search_folders = [folder]
    if folder.resolve().name.lower() in _LABEL_FOLDERS:
        search_folders.append(folder.resolve().parent)

    def search(name: str, start: Path, depth: int) -> list[Path]:
        """Return what a name could mean. Subfolders are searched only if the folder itself has no match."""
        if os.path.exists(start / name):  # noqa: PTH110 (unlike Path.exists, it never raises)
            return [start / name]
        return index_folder(start, 1).get(_fold_case(name)) or index_folder(start, depth).get(_fold_case(name), [])

    def follow(folder_names: Sequence[str], start: Path) -> Path | None:
        """Return the folder that these names lead to, if there is one."""
        for name in folder_names:
            candidates = search(name, start, depth=1)
            if len(candidates) != 1:
                return None
            start = candidates[0]
        return start

    def find_file(file: str) -> FoundFile:
        *folder_names, name = PurePosixPath(file).parts or ["."]
        for start in search_folders:
            named_folder = follow(folder_names, start)
            candidates = search(name, named_folder or start, 1 if folder_names and named_folder else _BARE_NAME_DEPTH)
            if not candidates:
                continue
            path = _choose_among(candidates, file)
            is_elsewhere = named_folder is None
            # Both `a/1.png` and `b/1.png` would lead to the one `1.png`, which cannot be right for both.
            if is_elsewhere and first_spellings.setdefault(path, _fold_case(file)) != _fold_case(file):
                break
            return FoundFile(path, is_elsewhere)
        raise UserError(f"there is no file {file}. Paths are relative to the table's folder, or to that of --files.")

    return find_file


def _choose_among(candidates: Sequence[Path], file: str) -> Path:
    """Return the file whose folders end most like those in the name. Raise an error if several that differ do."""
    names_backwards = [_fold_case(name) for name in reversed(PurePosixPath(file).parent.parts)]

    def count_shared_folders(path: Path) -> int:
        pairs = zip(names_backwards, map(_fold_case, reversed(path.parent.parts)), strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

    most_shared = max(map(count_shared_folders, candidates))
    first, *others = sorted(path for path in candidates if count_shared_folders(path) == most_shared)
    for other in others:
        if not _are_copies(first, other):
            shared_folder = os.path.commonpath([first, other])
            both = " and ".join(path.relative_to(shared_folder).as_posix() for path in (first, other))
            raise UserError(f"{file} could be {both}. Give its whole path, or name its folder with --files.")
    return first


def _are_copies(first: Path, second: Path) -> bool:
    try:
        return filecmp.cmp(first, second, shallow=False)
    except OSError:
        return False


def make_upload_finder(uploads: Sequence[Path]) -> FileFinder:
    """Return a finder for an uploaded table, which may name only the files that were uploaded with it.

    Uploads have no folders, so only the last part of a path counts. If two different paths lead to one upload, such
    as `a/1.png` and `b/1.png`, the second is refused.
    """
    first_spellings: dict[Path, str] = {}

    def find_file(file: str) -> FoundFile:
        candidates = _match_uploads(uploads, PurePosixPath(file).name)
        if not candidates:
            raise UserError(f"{file} was not uploaded. Upload it together with the table.")
        upload = candidates[0]
        if len(candidates) == 1:
            first_spelling = first_spellings.setdefault(upload, _fold_case(file))
            if first_spelling == _fold_case(file):
                return FoundFile(upload)
        raise UserError(f"several files are named {upload.name}, and uploads lose their folders. Rename them.")

    return find_file


def _index_folder(folder: Path, depth: int) -> dict[str, list[Path]]:
    """Return the paths in a folder's first `depth` levels by their case-folded names, with and without the suffix."""
    paths_by_name: dict[str, list[Path]] = {}
    for level in range(depth):
        visible_subfolders = "[!.]*/" * level
        for path in folder.glob(visible_subfolders + "*"):
            names = {path.name, path.stem} if has_media_name(path) else {path.name}  # An id never means its label.
            for name in map(_fold_case, names):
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
