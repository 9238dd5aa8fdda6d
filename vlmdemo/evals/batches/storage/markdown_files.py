"""Builds the files under `markdown/`: one for each converted document in each column."""

import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from vlmdemo.evals.batches.storage.results import MARKDOWN_FOLDER, Line, has_answer
from vlmdemo.families.documents.markdown import join_pages, write_markdown
from vlmdemo.families.documents.structure import Block, Document

_UNSAFE_IN_NAME = re.compile(r'[\x00-\x1f<>:"|?*\\]')  # Windows allows none of these.
_MAX_NAME_BYTES = 230  # File systems allow 255, and a number and a suffix may follow.


class DocumentPage(NamedTuple):
    number: int | None  # None for a picture, or for a file that could not be opened.
    line: Line | None  # None if the page has not been asked yet.


def name_markdown_files(files: Sequence[str]) -> list[str]:
    """Return a different relative path for each of these files, even where letter case is ignored.

    `scans/a.pdf` becomes `scans/a.md`, or `scans/a.pdf.md` if there is a `scans/a.png` too.
    """
    paths = [_make_relative(file) for file in files]
    stem_counts = Counter(str(path.with_suffix("")).casefold() for path in set(paths))
    taken = {str(folder).casefold() for path in paths for folder in path.parents}
    names = []
    for path in paths:
        stem = str(path.with_suffix(""))
        base = stem if stem_counts[stem.casefold()] == 1 else str(path)
        name = f"{base}.md"
        number = 1
        while name.casefold() in taken:
            number += 1
            name = f"{base} ({number}).md"
        taken.add(name.casefold())
        names.append(name)
    return names


def build_markdown_file(pages: Sequence[DocumentPage], is_selection: bool) -> bytes:
    """Return a document's pages as one text, with a remark wherever one is missing or cut."""
    markdowns = [_write_page(page) for page in pages]
    if is_selection:
        numbers = dict.fromkeys(str(page.number) for page in pages)
        markdowns[0] = f"{_write_remark('Only these pages were asked for: ' + ', '.join(numbers))}\n\n{markdowns[0]}"
    return (join_pages(markdowns).rstrip("\n") + "\n").encode(errors="replace")


def list_markdown_files(folder: Path) -> Iterable[Path]:
    """Return the Markdown files of a batch's output folder."""
    return (path for path in (folder / MARKDOWN_FOLDER).rglob("*.md") if path.is_file())


def write_markdown_archive(folder: Path, file: IO[bytes]) -> None:
    """Write a ZIP file of a batch's Markdown files, each in the folder of its column."""
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(list_markdown_files(folder)):
            archive.write(path, path.relative_to(folder))


def _make_relative(file: str) -> PurePosixPath:
    """Return a table's name for a file as a path that stays inside any folder."""
    parts = [_UNSAFE_IN_NAME.sub("_", part) for part in file.split("/") if part.strip(". ")]
    parts = [part.encode(errors="replace")[:_MAX_NAME_BYTES].decode(errors="ignore") for part in parts]
    return PurePosixPath(*parts or ["document"])


def _write_page(page: DocumentPage) -> str:
    name = f"Page {page.number}" if page.number else "The text"
    line = page.line
    if line is None:
        return _write_remark(f"{name} is missing: the batch stopped before it")
    if not has_answer(line):
        return _write_remark(f"{name} is missing: {line['error']}")
    return line["markdown"]  # If the answer was cut off, this says so itself.


def _write_remark(text: str) -> str:
    """Return a remark of ours in brackets. An error may quote a server, so its text is escaped like a model's."""
    return write_markdown(Document((Block("text", f"[{text.rstrip('.')}.]"),))).strip()
