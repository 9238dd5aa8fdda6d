"""A batch's files of JSON lines. Each cell is a line of `results.jsonl`, on disk as soon as it is done."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vlmdemo.chat.record import upgrade_extraction_record
from vlmdemo.core.errors import UserError

VERSION = 2
VERSION_1_SCORES = ("exact", "contains", "anls")  # Every scored line had these, and version 2 has none.
RESULTS_JSONL, EARLIER_JSONL, RESULTS_CSV, REPORT_HTML = "results.jsonl", "earlier.jsonl", "results.csv", "report.html"
GRADES_JSONL, FIELDS_XLSX = "grades.jsonl", "fields.xlsx"
LINE_START = b'{"version": '  # Every line that we write begins like this.

_LOCK, _PARTIAL = ".vlmdemo-lock", ".vlmdemo-partial"
_LOCK_WAIT_S = 1  # Storing a grade holds the lock for a moment, which must not turn a run away.
_IN_EVERY_LINE = ("key", "file", "prompt", "column")

Line = dict[str, Any]


class FolderBusy(UserError):
    """Another batch holds the folder."""


def cut_in_reasoning(line: Line) -> bool:
    return line.get("finish") == "length" and bool(line["reasoning"]) and not line["text"]


def is_incomplete(line: Line) -> bool:
    """Tell whether the line is an extraction that was cut."""
    return line.get("incomplete", False)


def visual_tokens(line: Line) -> int:
    """All that its answer cost, a closer look's included."""
    return (line.get("closer") or line)["visual_tokens"]


def encode_line(line: Line) -> bytes:
    return json.dumps(line).encode() + b"\n"


def not_ours(path: Path) -> UserError:
    """Return the refusal to overwrite a file."""
    return UserError(
        f"{path} was not written by vlmdemo, or has been changed since, and would be overwritten. "
        "Move it, or name another folder."
    )


class ResultsFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @contextmanager
    def lock(self) -> Iterator[None]:
        """For one batch at a time. The system lifts the lock if the process is killed."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / _LOCK, timeout=_LOCK_WAIT_S, thread_local=False):
                yield
        except Timeout:
            raise FolderBusy(
                f"Another batch is writing to {self.folder}. Wait for it, or name another folder."
            ) from None
        except OSError as error:
            raise UserError(
                f"{self.folder} cannot be written to ({error.strerror}). Mend that and run the same command again."
            ) from error

    def read(self, name: str = RESULTS_JSONL) -> Iterator[Line]:
        """Yield the lines of a file of results, and refuse a file that holds anything else.

        The one exception is a last line that a crash cut short.
        """
        path = self.folder / name
        if not os.path.lexists(path):
            return
        if not path.is_file():
            raise not_ours(path)
        with path.open("rb") as file:
            for text in file:
                try:
                    line = json.loads(text)
                except (ValueError, RecursionError):
                    if text.isspace() or _is_torn(text):
                        continue
                    raise not_ours(path) from None
                _check_line(line, path)
                yield upgrade_extraction_record(line) if line.get("fields") else line

    def read_lines(self, name: str = RESULTS_JSONL) -> list[Line]:
        return list(self.read(name))

    def finished(self) -> list[Line]:
        """Return every answer that is stored here, oldest first."""
        return [line for name in (EARLIER_JSONL, RESULTS_JSONL) for line in self.read(name) if "text" in line]

    def append(self, lines: Iterable[Line], name: str = RESULTS_JSONL) -> None:
        """Add the lines to a file, or raise an OSError and leave the file as it was."""
        content = b"".join(map(encode_line, lines))
        with (self.folder / name).open("ab+", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - 1, 0))
            if file.read(1) not in (b"", b"\n"):
                content = b"\n" + content  # A crash cut the last line short, and it must not take the next with it.
            try:
                while content:
                    content = content[file.write(content) :]
                os.fsync(file.fileno())
            except OSError:
                with suppress(OSError):
                    file.truncate(size)
                raise

    def rewrite(self, name: str, lines: Iterable[Line]) -> None:
        """Replace a file of lines. The old one stays until the new one is whole."""
        with self.drafting() as draft:
            with draft.open("wb") as file:
                file.writelines(map(encode_line, lines))
            put_in_place(draft, self.folder / name)

    @contextmanager
    def drafting(self, purpose: str = "lines") -> Iterator[Path]:
        """Yield a path at which to write a file before it is put in place. The next run takes over what a kill left."""
        draft = self.folder / f"{_PARTIAL}-{purpose}"
        try:
            yield draft
        finally:
            draft.unlink(missing_ok=True)


def put_in_place(draft: Path, path: Path) -> None:
    """Rename a finished draft, once its content is on disk."""
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    draft.replace(path)


def _is_torn(text: bytes) -> bool:
    """Tell whether this is the beginning of one of our lines, with nothing after it."""
    start = text.rstrip(b"\0")[: len(LINE_START)]  # A power cut may leave zeros in place of the rest.
    return not text.endswith(b"\n") and LINE_START.startswith(start)


def _check_line(line: object, path: Path) -> None:
    if not (isinstance(line, dict) and isinstance(line.get("version"), int) and "key" in line):
        raise not_ours(path)
    if line["version"] > VERSION:
        raise UserError(f"{path} was written by a newer vlmdemo (format {line['version']}). Upgrade.")
    if not all(isinstance(line.get(name), str) for name in _IN_EVERY_LINE):
        raise not_ours(path)
