"""Tell a batch's own files by their content, in a folder with no manifest.

The first release wrote none, and a copy of a folder may have left it behind.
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
)
from vlmdemo.evals.batches.storage.results_csv import HEADINGS, build_results_csv

_PICTURE = re.compile(r"pictures/(?P<digest>[0-9a-f]{12})\.[a-z]{3,5}")


def recognize_outputs(results: ResultsFolder) -> Iterator[str]:
    """Yield the names of the files that a batch wrote here, and that show no sign of having been edited."""
    folder = results.folder
    if not (folder / RESULTS_JSONL).exists():
        return
    last, earlier = results.read_lines(), results.read_lines(EARLIER_JSONL)
    if (folder / REPORT_HTML).is_file() and _is_our_report(folder / REPORT_HTML):
        yield REPORT_HTML
    for name in (RESULTS_CSV, "results.new.csv"):
        if (folder / name).is_file() and _is_our_table(folder / name, last, earlier):
            yield name
    for name in (FIELDS_XLSX, "fields.new.xlsx"):
        if (folder / name).is_file() and _is_our_sheet(folder / name):
            yield name
    for name in {line["file"] for line in (*last, *earlier)}:
        if _is_our_picture(folder, name):
            yield name


def _is_our_report(path: Path) -> bool:
    content = path.read_bytes()
    return b'<meta name="vlmdemo-report"' in content[:1000] and content.endswith(b"</script></body></html>\n")


def _is_our_table(path: Path, last: Sequence[Line], earlier: Sequence[Line]) -> bool:
    content = _unescape(path.read_bytes())
    table = csv.DictReader(io.StringIO(content.decode("utf-8-sig", "replace"), newline=""))
    try:
        headings, texts = list(table.fieldnames or ()), {row.get("answer", row.get("text")) for row in table}
    except csv.Error:
        return False
    if not {"answer", "text"} & set(headings) or not set(headings) <= {*HEADINGS, "text", *VERSION_1_SCORES}:
        return False
    if content == _unescape(build_results_csv(last, headings)):
        return True
    # A run that was killed left the table of the run before it, whose answers are all still stored.
    is_older = path.stat().st_mtime < (path.parent / RESULTS_JSONL).stat().st_mtime
    answers = _unescape(build_results_csv([*last, *earlier], ["text"]))
    stored = csv.DictReader(io.StringIO(answers.decode("utf-8-sig"), newline=""))
    return (
        is_older
        and content.startswith(build_results_csv([], headings))
        and texts <= {"", *(row["text"] for row in stored)}
    )


def _unescape(table: bytes) -> bytes:
    """Drop the apostrophes that keep text from running as a formula. Releases differ in which texts get one."""
    return table.replace(b"\"'", b'"')


def _is_our_sheet(path: Path) -> bool:
    """Our sheets are streamed, and so do not state their size. Any program that saves them again adds it."""
    try:
        with zipfile.ZipFile(path) as book, book.open("xl/worksheets/sheet1.xml") as sheet:
            return b'name="Wrong fields"' in book.read("xl/workbook.xml") and b"<dimension" not in sheet.read(4096)
    except (zipfile.BadZipFile, KeyError):
        return False


def _is_our_picture(folder: Path, name: str) -> bool:
    """A picture from inside a table is named after its content."""
    found = _PICTURE.fullmatch(name)
    if not (found and (folder / name).is_file()):
        return False
    return hashlib.sha256((folder / name).read_bytes()).hexdigest().startswith(found["digest"])
