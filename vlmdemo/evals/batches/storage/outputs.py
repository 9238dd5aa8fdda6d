"""Writes and removes a batch's output files, without ever touching a file that someone else wrote or edited.

A *manifest* in the folder holds the SHA-256 of each output as it was written. A file is *ours* while it still matches,
and only then is it replaced or removed.
"""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from vlmdemo.core.errors import UserError
from vlmdemo.evals.batches.questions import Question
from vlmdemo.evals.batches.storage.results import (
    MARKDOWN_FOLDER,
    ResultsFolder,
    commit_draft,
    make_newer_version_error,
    make_overwrite_error,
)
from vlmdemo.evals.batches.storage.without_manifest import recognize_outputs
from vlmdemo.media.files import hash_file

VERSION = 1  # The version of the manifest's format.

_MANIFEST = ".vlmdemo-files.json"
_PICTURES_FOLDER = "pictures"
_IN_COLUMN_FOLDER = re.compile(rf"{MARKDOWN_FOLDER}/\d+/(.+)", re.DOTALL)


def save_embedded_pictures(questions: Sequence[Question], out: Path) -> list[Question]:
    """Write the pictures from inside a table to the output folder, and return the questions with their paths."""
    pictures = {file.file: file.picture for question in questions for file in question.files if file.picture}
    if not pictures:
        return list(questions)
    OutputFiles(ResultsFolder(out)).add_pictures(pictures)
    saved = []
    for question in questions:
        first, *others = [
            file._replace(path=out / file.file, picture=b"") if file.picture else file for file in question.files
        ]
        saved.append(replace(question, path=first.path, picture=b"", more_files=tuple(others)))
    return saved


class OutputFiles:
    """The output files of one folder, which must be locked. A name is a path from the folder, with forward slashes."""

    def __init__(self, folder: ResultsFolder) -> None:
        self._folder = folder
        self._digests_by_name = self._read_manifest()
        self.notes: list[str] = []  # These tell the user of files that had to go under another name.

    def check_writable(self, names: Iterable[str], source: Path) -> None:
        """Refuse if writing one of these would overwrite someone else's file, or the table that is being read."""
        for name in names:
            path = self._folder.path / name
            if not self._can_write(name):
                raise make_overwrite_error(self._find_foreign_parent(name) or path)
            if path.exists() and source.exists() and path.samefile(source):
                raise UserError(f"{path} is this batch's table, and would be overwritten. Name another folder.")

    def add_pictures(self, pictures: Mapping[str, bytes]) -> None:
        """Write those of a table's pictures that are not there yet, or refuse before writing any."""
        missing = {}
        for name, content in pictures.items():
            path = self._folder.path / name
            if os.path.lexists(path.parent) and not path.parent.is_dir():
                raise make_overwrite_error(path.parent)
            if not os.path.lexists(path):
                missing[name] = content
            elif not path.is_file() or path.read_bytes() != content:
                raise make_overwrite_error(path)
        if not missing:
            return
        for name, content in missing.items():
            self._digests_by_name[name] = [hashlib.sha256(content).hexdigest()]
        self._write_manifest()
        (self._folder.path / _PICTURES_FOLDER).mkdir(exist_ok=True)
        for name, content in missing.items():
            with self._folder.reserve_draft("output") as draft:
                draft.write_bytes(content)
                draft.replace(self._folder.path / name)

    def write_all(self, contents: Mapping[str, bytes]) -> None:
        """Write many small files, with one change to the manifest for all that have a free name."""
        if not contents:
            return
        free = {name: content for name, content in contents.items() if self._can_write(name)}
        for name, content in free.items():
            self._digests_by_name.setdefault(name, []).append(hashlib.sha256(content).hexdigest())
        self._write_manifest()
        for name, content in contents.items():
            path = self._folder.path / name
            if obstacle := self._find_foreign_parent(name):
                self.notes.append(f"{name} was not written, since {obstacle.name} is not a plain folder.")
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            if os.path.lexists(path):
                with self.write(name) as draft:
                    draft.write_bytes(content)
            else:
                with self._folder.reserve_draft("output") as draft:
                    draft.write_bytes(content)
                    commit_draft(draft, path)

    def remove_ours(self, keep: Collection[Path]) -> None:
        """Remove the files that we wrote, other than those to keep."""
        kept = {path.resolve() for path in keep}
        for name in list(self._digests_by_name):
            if (self._folder.path / name).resolve() not in kept:
                with suppress(PermissionError):  # Excel locks a file that it has open.
                    self._remove(name)
        self._write_manifest()

    @contextmanager
    def write(self, name: str) -> Iterator[Path]:
        """Yield a temporary path to write to, and then give that file its name.

        If the name is taken by a file that must not or cannot be replaced, the new one goes beside it, with a note.
        """
        with self._folder.reserve_draft("output") as draft:
            yield draft
            if self._can_write(name):
                try:
                    self._publish(draft, name)
                    return
                except PermissionError:
                    reason = "is open in another program"
            else:
                reason = "was changed or made by someone else during the run"
            spare_name = self._find_spare_name(name)
            self._publish(draft, spare_name)
            self.notes.append(f"{name} {reason}, so the new one is {spare_name}.")

    def _remove(self, name: str) -> None:
        """Drop a name from the manifest, and delete its file if that is still ours."""
        path = self._folder.path / name
        if self._is_ours(name):
            path.unlink()
        del self._digests_by_name[name]
        if not self._find_foreign_parent(name):
            with suppress(OSError):  # This succeeds only once a folder is empty.
                for parent in PurePosixPath(name).parents[:-1]:
                    (self._folder.path / parent).rmdir()

    def _publish(self, draft: Path, name: str) -> None:
        # The manifest goes first and keeps the old digest, so that a kill in between leaves either file known as ours.
        digest = hash_file(draft)
        self._digests_by_name.setdefault(name, []).append(digest)
        self._write_manifest()
        commit_draft(draft, self._folder.path / name)

    def _find_spare_name(self, name: str) -> str:
        """Return the first name that is free, of `results.new.csv`, `results.new2.csv` and so on."""
        path = PurePosixPath(name)
        spare_name = str(path.with_stem(f"{path.stem}.new"))
        number = 1
        while os.path.lexists(self._folder.path / spare_name):
            number += 1
            spare_name = str(path.with_stem(f"{path.stem}.new{number}"))
        return spare_name

    def _find_foreign_parent(self, name: str) -> Path | None:
        """Return a file or a link that stands where a Markdown file's folder belongs. A link may lead anywhere."""
        if not _IN_COLUMN_FOLDER.fullmatch(name):
            return None
        parents = (self._folder.path / parent for parent in PurePosixPath(name).parents[:-1])
        return next((path for path in parents if path.is_symlink() or (path.exists() and not path.is_dir())), None)

    def _can_write(self, name: str) -> bool:
        if self._find_foreign_parent(name):
            return False
        return not os.path.lexists(self._folder.path / name) or self._is_ours(name)

    def _is_ours(self, name: str) -> bool:
        path = self._folder.path / name
        is_plain_file = path.is_file() and not path.is_symlink() and not self._find_foreign_parent(name)
        return is_plain_file and name in self._digests_by_name and hash_file(path) in self._digests_by_name[name]

    def _read_manifest(self) -> dict[str, list[str]]:
        """Return the digests that each output may have. With no manifest, outputs are recognized by their content."""
        path = self._folder.path / _MANIFEST
        if not os.path.lexists(path):
            return {name: [hash_file(self._folder.path / name)] for name in recognize_outputs(self._folder)}
        try:
            manifest = json.loads(path.read_bytes())
            if manifest["version"] > VERSION:
                raise make_newer_version_error(path, manifest["version"])
            return {name: list(digests) for name, digests in manifest["files"].items() if _is_safe_name(name)}
        except (ValueError, LookupError, TypeError, AttributeError):
            raise make_overwrite_error(path) from None

    def _write_manifest(self) -> None:
        with self._folder.reserve_draft("manifest") as draft:
            draft.write_text(json.dumps({"version": VERSION, "files": self._digests_by_name}), encoding="utf-8")
            commit_draft(draft, self._folder.path / _MANIFEST)


def _is_safe_name(name: str) -> bool:
    """Tell whether a name lies directly in the folder, or among its pictures or its Markdown files.

    The folder may have come from someone else, whose manifest must not make us delete files anywhere else.
    """
    if in_column_folder := _IN_COLUMN_FOLDER.fullmatch(name):
        return all(part == Path(part).name and part != ".." for part in in_column_folder[1].split("/"))
    name = name.removeprefix(f"{_PICTURES_FOLDER}/")
    return name == Path(name).name
