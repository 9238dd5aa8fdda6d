"""Score recorded transcriptions of PDFs' pages, and print the figures as a Markdown table.

    python scripts/check_documents.py FOLDER

FOLDER holds PDFs, perhaps each with a reference NAME.md, and their transcriptions in `answers/`. A transcription is a
file NAME.LABEL.txt for the first page or NAME.PAGE.LABEL.txt for another, or a line of a .jsonl file with the keys
`file`, `page`, `text` and perhaps `budget` and `precision`.

The manual's eleven faithful pages are from docling's test data:

- One page of a paper, as its reference file and Chandra's recorded answer have it. It was used for tuning.
- Three pages of prose, as granite-docling converted them in full precision. They were used for tuning.
- Four model-labelled pages that were used for tuning: Arabic, a cover, a diagram, and a page with hidden text.
- Three model-labelled pages that were not: prose, and a manual's pages with a table, code and screenshots.

The model-labelled ones were written from the pages' pictures. Formulas, Chinese, Japanese, form fields and OCR layers
over scans were tried only on small made-up pages.
"""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vlmdemo.core.settings import Settings
from vlmdemo.evals.documents.comparison import check_document
from vlmdemo.evals.documents.references import Reference, make_text_reference, read_text_layer_reference
from vlmdemo.families.documents.parsing import parse_document
from vlmdemo.media import Media, open_media, parse_pages

_COLUMNS = ("Page", "Answer", "Reference", "Score", "TEDS", "Lost numbers", "Invented numbers", "ms", "First finding")


class Transcription(NamedTuple):
    path: Path
    page: int
    label: str
    text: str


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if not (folder / "answers").is_dir():
        parser.error(f"{folder} has no folder named answers.")

    print_row(*_COLUMNS)
    print_row(*["---"] * len(_COLUMNS))
    for transcription in read_transcriptions(folder):
        if transcription.path.suffix != ".pdf" or not transcription.path.exists():
            print_row(transcription.path.name, transcription.label, "no such PDF")
            continue
        (page,) = open_media(transcription.path, Settings(), pages=parse_pages(str(transcription.page)))
        references = list_references(page)
        if not references:
            print_row(page.name, transcription.label, "none")
        for reference in references:
            print_check(transcription, page, reference)


def read_transcriptions(folder: Path) -> Iterator[Transcription]:
    """Yield the folder's transcriptions, and each reference file as one more."""
    for path in sorted(folder.glob("*.md")):
        yield Transcription(path.with_suffix(".pdf"), 1, path.name, path.read_text("utf-8"))
    for path in sorted(folder.glob("answers/*.txt")):
        name, *parts = path.stem.split(".")
        page = int(parts.pop(0)) if parts and parts[0].isdigit() else 1
        yield Transcription(folder / f"{name}.pdf", page, ".".join(parts), path.read_text("utf-8"))
    for path in sorted(folder.glob("answers/*.jsonl")):
        with path.open(encoding="utf-8") as lines:
            for record in map(json.loads, lines):
                label = ", ".join(str(record[key]) for key in ("budget", "precision") if key in record)
                yield Transcription(folder / record["file"], record["page"] or 1, label or path.stem, record["text"])


def list_references(page: Media) -> list[Reference]:
    """Return the page's text layer and its reference file, as far as it has them."""
    references = [read_text_layer_reference(page)]
    path = page.path.with_suffix(".md")
    if path.exists() and page.page_count == 1:
        references.append(make_text_reference(path.read_text("utf-8"), "file"))
    return [reference for reference in references if reference]


def print_check(transcription: Transcription, page: Media, reference: Reference) -> None:
    document = parse_document(transcription.text)
    start = time.perf_counter()
    check = check_document(document, reference, page)
    seconds = time.perf_counter() - start
    print_row(
        page.name,
        transcription.label,
        reference.kind,
        f"{check.score:.3f}",
        "" if check.table_score is None else f"{check.table_score:.3f}",
        len(check.lost_numbers),
        len(check.invented_numbers),
        round(seconds * 1000),
        check.findings[0] if check.findings else "",
    )


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
