"""Recognizes a batch's own output files by their content, in a folder that has no manifest (see `outputs`).

Early releases wrote no manifest, and a copy of a folder may have left that hidden file behind.
"""

import csv
import hashlib
import io
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from vlmdemo.evals.batches.storage.results import (
    EARLIER_JSONL,
    FIELDS_XLSX,
    REPORT_HTML,
    RESULTS_CSV,
    RESULTS_JSONL,
    VERSION_1_SCORES,
    Line,
    ResultsFolder,
    list_files,
)
from vlmdemo.evals.batches.storage.results_csv import HEADINGS, build_results_csv

# A picture from inside a table is named after the start of its SHA-256: pictures/24e67aae7ef4.jpg
_PICTURE_NAME = re.compile(r"pictures/(?P<digest>[0-9a-f]{12})\.[a-z]{3,5}")
# Every heading that a release has written. While results had format 1, the answer's heading was `text`.
_KNOWN_HEADINGS = {*HEADINGS, "text", *VERSION_1_SCORES}
_REPORT_HEAD_BYTES = 1000
_WORKSHEET_HEAD_BYTES = 4096


def recognize_outputs(folder: ResultsFolder) -> Iterator[str]:
    """Yield the names of the files that a batch wrote here, and that show no sign of having been edited."""
    if not (folder.path / RESULTS_JSONL).exists():
        return
    last_run_lines = folder.read_lines()
    earlier_lines = folder.read_lines(EARLIER_JSONL)
    if _is_our_report(folder.path / REPORT_HTML):
        yield REPORT_HTML
    for name in (RESULTS_CSV, "results.new.csv"):
        if _is_our_csv(folder.path / name, last_run_lines, earlier_lines):
            yield name
    for name in (FIELDS_XLSX, "fields.new.xlsx"):
        if _is_our_xlsx(folder.path / name):
            yield name
    for name in {name for line in (*last_run_lines, *earlier_lines) for name in list_files(line)}:
        if _is_our_picture(folder.path, name):
            yield name


def _is_our_report(path: Path) -> bool:
    if not path.is_file():
        return False
    content = path.read_bytes()
    has_our_tag = b'<meta name="vlmdemo-report"' in content[:_REPORT_HEAD_BYTES]
    return has_our_tag and content.endswith(b"</script></body></html>\n")


def _is_our_csv(path: Path, last_run_lines: Sequence[Line], earlier_lines: Sequence[Line]) -> bool:
    """Tell whether a CSV file is what the stored results give, under the headings that the file has."""
    if not path.is_file():
        return False
    content = _drop_formula_escapes(path.read_bytes())
    try:
        headings, _ = _read_headings_and_answers(content)
    except csv.Error:
        return False
    has_answer_heading = "answer" in headings or "text" in headings
    if not has_answer_heading or not _KNOWN_HEADINGS.issuperset(headings):
        return False
    if content == _drop_formula_escapes(build_results_csv(last_run_lines, headings)):
        return True
    return _is_csv_of_older_run(path, content, [*last_run_lines, *earlier_lines])


def _is_csv_of_older_run(path: Path, content: bytes, stored_lines: Sequence[Line]) -> bool:
    """Tell whether a CSV file is from before a run that was killed, and so was never brought up to date.

    Such a file is older than the results, has our header, and has no answer that is not stored.
    """
    headings, answers = _read_headings_and_answers(content)
    is_older_than_results = path.stat().st_mtime < (path.parent / RESULTS_JSONL).stat().st_mtime
    has_our_header = content.startswith(build_results_csv([], headings))
    # The stored answers go through a CSV too, so that both sides are spelt alike.
    all_stored = _drop_formula_escapes(build_results_csv(stored_lines, ["answer"]))
    _, stored_answers = _read_headings_and_answers(all_stored)
    return is_older_than_results and has_our_header and answers <= {"", *stored_answers}


def _read_headings_and_answers(content: bytes) -> tuple[list[str], set[str | None]]:
    table = csv.DictReader(io.StringIO(content.decode("utf-8-sig", "replace"), newline=""))
    headings = list(table.fieldnames or ())
    answer_heading = "answer" if "answer" in headings else "text"
    return headings, {row.get(answer_heading) for row in table}


def _drop_formula_escapes(content: bytes) -> bytes:
    """Drop the apostrophes that keep text from running as a formula. Releases differ in which texts get one."""
    return content.replace(b"\"'", b'"')


def _is_our_xlsx(path: Path) -> bool:
    """Tell whether a workbook has our second sheet, and has not been saved again by any program.

    We write the rows as a stream, so our sheets do not state their size. Other programs add that <dimension> tag.
    """
    if not path.is_file():
        return False
    try:
        with zipfile.ZipFile(path) as workbook, workbook.open("xl/worksheets/sheet1.xml") as worksheet:
            has_our_sheet = b'name="Wrong fields"' in workbook.read("xl/workbook.xml")
            return has_our_sheet and b"<dimension" not in worksheet.read(_WORKSHEET_HEAD_BYTES)
    except (zipfile.BadZipFile, KeyError):
        return False


def _is_our_picture(folder: Path, name: str) -> bool:
    match = _PICTURE_NAME.fullmatch(name)
    if not match or not (folder / name).is_file():
        return False
    digest = hashlib.sha256((folder / name).read_bytes()).hexdigest()
    return digest.startswith(match["digest"])
