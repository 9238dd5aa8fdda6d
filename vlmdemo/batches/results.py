"""A batch's folder. Each cell is a line of `results.jsonl`, on disk as soon as it is done."""

import csv
import io
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from vlmdemo.batches.field_sheet import field_sheet
from vlmdemo.errors import UserError

VERSION = 1
RESULTS, EARLIER, TABLE, REPORT = "results.jsonl", "earlier.jsonl", "results.csv", "report.html"
GRADES, FIELDS = "grades.jsonl", "fields.xlsx"
_IN_TABLE = (
    *("file", "page", "prompt", "column", "text", "error", "expected", "exact", "contains", "anls", "seconds"),
    *("first_token_s", "tokens_per_s", "visual_tokens", "prompt_tokens", "finish", "model", "revision", "precision"),
    *("budget", "seed", "command", "asked_region", "correct", "given", "rule", "graded", "note", "cost"),
)

Line = dict[str, Any]


def cut_in_reasoning(line: Line) -> bool:
    return line.get("finish") == "length" and bool(line["reasoning"]) and not line["text"]


def visual_tokens(line: Line) -> int:
    """All that its answer cost, a closer look's included."""
    return (line.get("closer") or line)["visual_tokens"]


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.notes: list[str] = []  # on files that could not be replaced

    @contextmanager
    def held(self) -> Iterator[None]:
        """For one batch at a time. The system lifts the lock if the process is killed."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / ".lock", timeout=0, thread_local=False):
                yield
        except Timeout:
            raise UserError(
                f"Another batch is writing to {self.folder}. Wait for it, or name another folder."
            ) from None
        except OSError as error:
            raise UserError(
                f"{self.folder} cannot be written to ({error.strerror}). Mend that and run the same command again."
            ) from error

    def lines(self, name: str = RESULTS) -> list[Line]:
        """A line that a crash cut short is passed over."""
        path, lines = self.folder / name, []
        for text in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError):
                lines.append(json.loads(text))
        return lines

    def finished(self) -> list[Line]:
        """Every answer ever written here, oldest first."""
        is_ours = (self.folder / RESULTS).exists() or (self.folder / EARLIER).exists()
        for name in (TABLE, REPORT):
            if not is_ours and (self.folder / name).exists():
                raise UserError(f"{self.folder / name} would be overwritten. Move it, or name another folder.")
        lines = []
        for path in (self.folder / EARLIER, self.folder / RESULTS):
            for line in self.lines(path.name):
                if not (isinstance(line, dict) and isinstance(line.get("version"), int) and "key" in line):
                    raise UserError(f"{path} was not written by vlmdemo. Name another folder, so that it is kept.")
                if line["version"] > VERSION:
                    raise UserError(f"{path} was written by a newer vlmdemo (format {line['version']}). Upgrade.")
                if "text" in line:
                    lines.append(line)
        return lines

    def append(self, line: Line, name: str = RESULTS) -> None:
        with (self.folder / name).open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def rewrite(self, name: str, lines: Iterable[Line]) -> None:
        with self.replacing(name) as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)

    def write_tables(self, lines: Sequence[Line]) -> None:
        """Excel locks a file that it has open. The new one then goes beside it."""
        text = io.StringIO()
        table = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        table.writerow(_IN_TABLE)
        for line in lines:
            grade = line.get("grade", {})
            line = line | {"graded": {True: "right", False: "wrong"}.get(grade.get("right")), "note": grade.get("note")}
            table.writerow([_inert(line.get(name)) for name in _IN_TABLE])
        # Excel takes a file with no mark for Windows-1252.
        for name, content in ((TABLE, text.getvalue().encode("utf-8-sig", "replace")), (FIELDS, field_sheet(lines))):
            path, partial = self.folder / name, self.folder / f".{name}.partial"
            spare = path.with_suffix(f".new{path.suffix}")
            if content is None:
                continue
            partial.write_bytes(content)
            try:
                partial.replace(path)
            except OSError:
                partial.replace(spare)
                self.notes.append(f"{name} is open in another program, so the new one is {spare.name}.")

    @contextmanager
    def replacing(self, name: str) -> Iterator[IO[str]]:
        """The old file stays until the new one is whole."""
        partial = self.folder / f".{name}.partial"
        with partial.open("w", encoding="utf-8", errors="replace", newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.folder / name)


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    value = " | ".join(value) if isinstance(value, list) else value
    formula = isinstance(value, str) and value.lstrip().startswith((*"=+-@", "\uff1d", "\uff0b", "\uff0d", "\uff20"))
    return f"'{value}" if formula else value
