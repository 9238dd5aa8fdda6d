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

from vlmdemo.evals.batches.csv_table import HEADINGS, csv_table
from vlmdemo.evals.batches.results import EARLIER, FIELDS, REPORT, RESULTS, TABLE, Line, Results

_PICTURE = re.compile(r"pictures/(?P<digest>[0-9a-f]{12})\.[a-z]{3,5}")


def recognize_outputs(results: Results) -> Iterator[str]:
    """Yield the names of the files that a batch wrote here, and that show no sign of having been edited."""
    folder = results.folder
    if not (folder / RESULTS).exists():
        return
    last, earlier = results.lines(), results.lines(EARLIER)
    if (folder / REPORT).is_file() and _is_our_report(folder / REPORT):
        yield REPORT
    for name in (TABLE, "results.new.csv"):
        if (folder / name).is_file() and _is_our_table(folder / name, last, earlier):
            yield name
    for name in (FIELDS, "fields.new.xlsx"):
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
        headings, texts = list(table.fieldnames or ()), {row.get("text") for row in table}
    except csv.Error:
        return False
    if "text" not in headings or not set(headings) <= set(HEADINGS):
        return False
    if content == _unescape(csv_table(last, headings)):
        return True
    # A run that was killed left the table of the run before it, whose answers are all still stored.
    is_older = path.stat().st_mtime < (path.parent / RESULTS).stat().st_mtime
    answers = _unescape(csv_table([*last, *earlier], ["text"]))
    stored = csv.DictReader(io.StringIO(answers.decode("utf-8-sig"), newline=""))
    return is_older and content.startswith(csv_table([], headings)) and texts <= {"", *(row["text"] for row in stored)}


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
