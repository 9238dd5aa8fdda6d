"""The files that a batch makes from its results and its table, and which of the files in its folder those are.

A manifest holds the SHA-256 of each file as it was written. Only a file that still matches is replaced or removed.
"""

import hashlib
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path, PurePosixPath

from vlmdemo.core.errors import UserError
from vlmdemo.evals.batches.storage.results import ResultsFolder, not_ours, put_in_place
from vlmdemo.evals.batches.storage.without_manifest import recognize_outputs
from vlmdemo.media.files import hash_file

VERSION = 1
MANIFEST, PICTURES = ".vlmdemo-files.json", "pictures"


class Outputs:
    """Use it only while the folder is held. Names are paths from the folder, with forward slashes."""

    def __init__(self, results: ResultsFolder) -> None:
        self._results, self._folder = results, results.folder
        self._digests = self._read_manifest()
        self.notes: list[str] = []  # on files that went under another name

    def check_free(self, names: Iterable[str], source: Path) -> None:
        """Refuse if writing one of these would overwrite someone else's file, or the table that is being read."""
        for name in names:
            path = self._folder / name
            if not self._is_free(name):
                raise not_ours(path)
            if path.exists() and source.exists() and path.samefile(source):
                raise UserError(f"{path} is this batch's table, and would be overwritten. Name another folder.")

    def add_pictures(self, pictures: Mapping[str, bytes]) -> None:
        """Write those of a table's pictures that are not there yet, or refuse before writing any."""
        missing = {}
        for name, content in pictures.items():
            path = self._folder / name
            if os.path.lexists(path.parent) and not path.parent.is_dir():
                raise not_ours(path.parent)
            if not os.path.lexists(path):
                missing[name] = content
            elif not (path.is_file() and path.read_bytes() == content):
                raise not_ours(path)
        if not missing:
            return
        self._digests |= {name: [hashlib.sha256(content).hexdigest()] for name, content in missing.items()}
        self._write_manifest()
        (self._folder / PICTURES).mkdir(exist_ok=True)
        for name, content in missing.items():
            with self._results.drafting("output") as draft:
                draft.write_bytes(content)
                draft.replace(self._folder / name)

    def remove_all_but(self, in_use: Collection[Path]) -> None:
        """Remove the files that we wrote, other than those that the batch is about to read."""
        kept = {path.resolve() for path in in_use}
        for name in list(self._digests):
            path = self._folder / name
            if path.resolve() in kept:
                continue
            with suppress(PermissionError):  # Excel locks a file that it has open.
                if self._is_ours(name):
                    path.unlink()
                del self._digests[name]
                if path.parent.name == PICTURES and path.parent != self._folder:
                    with suppress(OSError):  # It goes only once it is empty.
                        path.parent.rmdir()
        self._write_manifest()

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a path to write to, and then put that file in place, or beside a file that must not or cannot go."""
        with self._results.drafting("output") as draft:
            yield draft
            if not self._is_free(name):
                reason = "was changed or made by someone else during the run"
            else:
                try:
                    self._publish(draft, name)
                    return
                except PermissionError:
                    reason = "is open in another program"
            spare = next(spare for spare in _spare_names(name) if not os.path.lexists(self._folder / spare))
            self._publish(draft, spare)
            self.notes.append(f"{name} {reason}, so the new one is {spare}.")

    def _publish(self, draft: Path, name: str) -> None:
        # The manifest goes first and keeps the old digest, so that a kill in between leaves either file known as ours.
        self._digests[name] = [*self._digests.get(name, ()), hash_file(draft)]
        self._write_manifest()
        put_in_place(draft, self._folder / name)

    def _is_free(self, name: str) -> bool:
        return not os.path.lexists(self._folder / name) or self._is_ours(name)

    def _is_ours(self, name: str) -> bool:
        path = self._folder / name
        is_plain_file = path.is_file() and not path.is_symlink()
        return name in self._digests and is_plain_file and hash_file(path) in self._digests[name]

    def _read_manifest(self) -> dict[str, list[str]]:
        path = self._folder / MANIFEST
        if not os.path.lexists(path):
            return {name: [hash_file(self._folder / name)] for name in recognize_outputs(self._results)}
        try:
            manifest = json.loads(path.read_bytes())
            if manifest["version"] > VERSION:
                raise UserError(f"{path} was written by a newer vlmdemo (format {manifest['version']}). Upgrade.")
            return {name: list(digests) for name, digests in manifest["files"].items() if _is_inside(name)}
        except (ValueError, LookupError, TypeError, AttributeError):
            raise not_ours(path) from None

    def _write_manifest(self) -> None:
        with self._results.drafting("manifest") as draft:
            draft.write_text(json.dumps({"version": VERSION, "files": self._digests}), encoding="utf-8")
            put_in_place(draft, self._folder / MANIFEST)


def _spare_names(name: str) -> Iterator[str]:
    """Yield `results.new.csv`, `results.new2.csv` and so on."""
    path = PurePosixPath(name)
    for number in count(1):
        yield f"{path.stem}.new{number if number > 1 else ''}{path.suffix}"


def _is_inside(name: str) -> bool:
    """Tell whether a name is of the folder itself or of its pictures. A folder may have come from someone else."""
    name = name.removeprefix(f"{PICTURES}/")
    return name == Path(name).name
