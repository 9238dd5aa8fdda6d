"""Reads and writes a batch's result lines, and locks its output folder.

Each cell is one line of `results.jsonl`, which is on disk as soon as the cell is done. A line has `text` if the model
answered, and `error` otherwise. `earlier.jsonl` keeps the answers of earlier runs that the last one did not ask for.
docs/batch.md lists the fields of a line.
"""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vlmdemo.chat.record import upgrade_extraction_record
from vlmdemo.core.errors import UserError
from vlmdemo.evals.batches.questions import CONVERSION_TASK, SEARCH_TASK

VERSION = 2  # The version of a result line's format.
VERSION_1_SCORES = ("exact", "contains", "anls")  # In version 1, every scored line had these fields as well.

RESULTS_JSONL = "results.jsonl"
EARLIER_JSONL = "earlier.jsonl"
GRADES_JSONL = "grades.jsonl"
RESULTS_CSV = "results.csv"
FIELDS_XLSX = "fields.xlsx"
REPORT_HTML = "report.html"
MARKDOWN_FOLDER = "markdown"

LINE_START = b'{"version": '  # Every line that we write begins like this.

_LOCK_FILE = ".vlmdemo-lock"
_DRAFT_PREFIX = ".vlmdemo-partial"
_LOCK_TIMEOUT_S = 1  # Storing a grade holds the lock for a moment, which must not turn a run away.
_REQUIRED_TEXT_FIELDS = ("key", "file", "prompt", "column")

Line = dict[str, Any]  # `running.cells.build_line` makes one, from the record of `chat.record.make_answer_record`.


class FolderBusy(UserError):
    """Another batch holds the folder's lock."""


def has_answer(line: Line) -> bool:
    """Tell whether the model answered. Otherwise the cell failed, and the line has an `error`."""
    return "text" in line


def is_cut_in_reasoning(line: Line) -> bool:
    """Tell whether the model reached the length limit while still reasoning, so that its answer is empty."""
    return line.get("finish") == "length" and bool(line["reasoning"]) and not line["text"]


def is_incomplete(line: Line) -> bool:
    """Tell whether the answer is an extraction of fields that was cut short."""
    return line.get("incomplete", False)


def is_unsure(line: Line) -> bool:
    """Tell whether `correct` is only the rule's best guess. A grade by hand settles that."""
    return line.get("unsure", False)


def is_loop(line: Line) -> bool:
    """Tell whether the answer was stopped because it kept repeating itself."""
    return line.get("finish") == "repeat"


def is_conversion(line: Line) -> bool:
    """Tell whether the line is about a page that was to be converted to Markdown."""
    return line.get("task") == CONVERSION_TASK


def is_search(line: Line) -> bool:
    """Tell whether the line is about finding the moments of a clip in which something shows."""
    return line.get("task") == SEARCH_TASK


def list_files(line: Line) -> list[str]:
    """Return the names of a line's files. Only a line that has several stores them as a list."""
    return line.get("files") or [line["file"]]


def get_visual_tokens(line: Line) -> int:
    """Return all the visual tokens that an answer took, which after a closer look is the sum over its looks."""
    if line.get("closer"):
        return line["closer"]["visual_tokens"]
    return line["visual_tokens"]


def encode_line(line: Line) -> bytes:
    return json.dumps(line).encode() + b"\n"


def make_overwrite_error(path: Path) -> UserError:
    """Return the refusal to overwrite a file that is not ours."""
    return UserError(
        f"{path} was not written by vlmdemo, or has been changed since, and would be overwritten. "
        "Move it, or name another folder."
    )


def make_newer_version_error(path: Path, version: int) -> UserError:
    return UserError(f"{path} was written by a newer vlmdemo (format {version}). Upgrade.")


class ResultsFolder:
    """A batch's output folder, with the files of JSON lines in it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Create the folder, and keep a second batch from writing to it. If the process is killed, the lock goes too.

        Any OSError within the block is reported as a folder that cannot be written to.
        """
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path / _LOCK_FILE, timeout=_LOCK_TIMEOUT_S, thread_local=False):
                yield
        except Timeout:
            raise FolderBusy(f"Another batch is writing to {self.path}. Wait for it, or name another folder.") from None
        except OSError as error:
            raise UserError(
                f"{self.path} cannot be written to ({error.strerror}). Mend that and run the same command again."
            ) from error

    def iter_lines(self, name: str = RESULTS_JSONL) -> Iterator[Line]:
        """Yield the lines of `results.jsonl` or `earlier.jsonl`, with any old record of extracted fields upgraded.

        A file that holds anything but result lines is refused. If a crash cut its last line short, that is skipped.
        """
        path = self.path / name
        if not os.path.lexists(path):
            return
        if not path.is_file():
            raise make_overwrite_error(path)
        with path.open("rb") as file:
            for encoded in file:
                try:
                    line = json.loads(encoded)
                except (ValueError, RecursionError):
                    if encoded.isspace() or _is_torn_line(encoded):
                        continue
                    raise make_overwrite_error(path) from None
                _check_line(line, path)
                is_extraction = bool(line.get("fields"))  # This is the option that names the fields to extract.
                yield upgrade_extraction_record(line) if is_extraction else line

    def read_lines(self, name: str = RESULTS_JSONL) -> list[Line]:
        return list(self.iter_lines(name))

    def append(self, lines: Iterable[Line], name: str = RESULTS_JSONL) -> None:
        """Add the lines to a file, or raise an OSError and leave the file as it was."""
        unwritten = b"".join(encode_line(line) for line in lines)
        with (self.path / name).open("ab+", buffering=0) as file:
            original_size = file.seek(0, os.SEEK_END)
            file.seek(max(original_size - 1, 0))
            last_byte = file.read(1)
            if last_byte not in (b"", b"\n"):
                # A crash cut the last line short. Without a break, it would make the next one unreadable too.
                # Only the grades can be in this state, since a run rewrites the results before it adds to them.
                unwritten = b"\n" + unwritten
            try:
                while unwritten:
                    written_count = file.write(unwritten)
                    unwritten = unwritten[written_count:]
                os.fsync(file.fileno())
            except OSError:
                with suppress(OSError):
                    file.truncate(original_size)
                raise

    def rewrite(self, name: str, lines: Iterable[Line]) -> None:
        """Replace a file of lines. The old one stays until the new one is whole."""
        with self.reserve_draft("lines") as draft:
            with draft.open("wb") as file:
                file.writelines(encode_line(line) for line in lines)
            commit_draft(draft, self.path / name)

    @contextmanager
    def reserve_draft(self, purpose: str) -> Iterator[Path]:
        """Yield a temporary path at which to write a file, and remove whatever is still there afterwards.

        Each purpose has one fixed name, so the next run cleans up any draft that a killed process left.
        """
        draft = self.path / f"{_DRAFT_PREFIX}-{purpose}"
        try:
            yield draft
        finally:
            draft.unlink(missing_ok=True)


def commit_draft(draft: Path, path: Path) -> None:
    """Flush a finished draft to the disk, and then rename it to its real path."""
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    draft.replace(path)


def _is_torn_line(encoded: bytes) -> bool:
    """Tell whether this is the beginning of one of our lines, with nothing after it."""
    if encoded.endswith(b"\n"):
        return False
    written = encoded.rstrip(b"\0")  # A power cut may leave zeros in place of the rest.
    return written.startswith(LINE_START) or LINE_START.startswith(written)


def _check_line(line: object, path: Path) -> None:
    """Refuse a parsed line that is not a result, or is of a newer version."""
    if not (isinstance(line, dict) and isinstance(line.get("version"), int) and "key" in line):
        raise make_overwrite_error(path)
    if line["version"] > VERSION:
        raise make_newer_version_error(path, line["version"])
    if not all(isinstance(line.get(name), str) for name in _REQUIRED_TEXT_FIELDS):
        raise make_overwrite_error(path)
