"""Checks that a folder holds a finished batch, into which grades and votes can be written."""

import os
import re
from pathlib import Path

from vlmdemo.core.errors import UserError
from vlmdemo.evals.batches.grading import export_file, read_scoreboard
from vlmdemo.evals.batches.reporting import report
from vlmdemo.evals.batches.storage.results import (
    LINE_START,
    REPORT_HTML,
    RESULTS_JSONL,
    FolderBusy,
    ResultsFolder,
    make_newer_version_error,
)

_REPORT_VERSION_TAG = re.compile(rb'<meta name="vlmdemo-report" content="(\d{1,9})">')
_REPORT_HEAD_BYTES = 2000


def check_folder(path: Path) -> None:
    """Raise a UserError that says why the folder cannot be opened, unless it can."""
    try:
        _check_is_batch(path)  # This comes first, since taking the lock would write into any folder.
        _check_is_writable(path)
        folder = ResultsFolder(path)
        with folder.lock():
            has_cells = read_scoreboard(folder).cell_count > 0
            _check_report(path)
        if not has_cells:
            raise UserError(f"The batch in {path} has no answers yet. Run its `vlmdemo batch` command again.")
        with Path(os.devnull).open("wb") as nowhere:
            export_file(folder, REPORT_HTML, nowhere)  # This refuses grades and votes of a newer version.
    except FolderBusy:
        raise UserError(f"The batch in {path} is running. Wait until it ends, or stop it with Ctrl-C.") from None
    except OSError as error:
        raise UserError(f"{error.filename or path} cannot be read ({error.strerror}).") from None
    except UnicodeError:
        raise UserError(f"{path / REPORT_HTML} is damaged. Delete it, and run the batch's command again.") from None


def _check_is_batch(path: Path) -> None:
    advice = "Name the folder that `vlmdemo batch` was given as --out."
    if not path.exists():
        raise UserError(f"{path} does not exist. {advice}")
    if not path.is_dir():
        raise UserError(f"{path} is not a folder. {advice}")
    results = path / RESULTS_JSONL
    if not results.is_file():
        raise UserError(f"{path} is not a batch's folder: it has no {RESULTS_JSONL}. {advice}")
    if not LINE_START.startswith(_read_start(results, len(LINE_START))):
        raise UserError(f"{path} is not a batch's folder: its {RESULTS_JSONL} is not from vlmdemo. {advice}")


def _check_is_writable(path: Path) -> None:
    written_later = [file for file in path.glob("*.jsonl") if file.name != RESULTS_JSONL]
    for target in (path, *written_later):
        if not os.access(target, os.W_OK):
            raise UserError(
                f"{target} is read-only, so votes and grades could not be stored. Open a copy that you can write to. "
                f"To look only, open {REPORT_HTML} in a browser."
            )


def _check_report(path: Path) -> None:
    file = path / REPORT_HTML
    advice = "Run its `vlmdemo batch` command again, which asks no finished cell again."
    if not file.is_file():
        raise UserError(f"The batch in {path} has no {REPORT_HTML}, as when it was killed before its end. {advice}")
    tag = _REPORT_VERSION_TAG.search(_read_start(file, _REPORT_HEAD_BYTES))
    if tag is None:
        raise UserError(f"{file} is not a report that can be graded. Move it away. {advice}")
    if int(tag[1]) > report.VERSION:
        raise make_newer_version_error(file, int(tag[1]))


def _read_start(path: Path, byte_count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(byte_count)
