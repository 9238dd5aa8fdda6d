"""Finds the *reference file* of a document that is converted to Markdown: its true text, in a file beside it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from vlmdemo.core.errors import UserError
from vlmdemo.core.units import format_bytes
from vlmdemo.evals.batches.questions import Question, ReferenceFile
from vlmdemo.evals.batches.reading.decoding import decode_prose

_SUFFIXES = (".md", ".txt")  # The first is preferred.
_MAX_BYTES = 20e6


def has_reference_name(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def attach_references(questions: Sequence[Question], uploads: Sequence[Path] | None = None) -> list[Question]:
    """Return the questions with their reference files, which are among the uploads or else in each file's folder.

    A table's expected text goes before a file. A question about a region gets none, since the file is about the whole.
    """
    find_reference = _make_finder(uploads)
    read_once = cache(_read_reference)
    attached = []
    for question in questions:
        takes_file = question.is_conversion and not (question.expected or question.region or question.reference)
        path = find_reference(question.path) if takes_file and question.path else None
        attached.append(replace(question, reference=read_once(path)) if path else question)
    return attached


def read_reference_beside(document: Path) -> ReferenceFile | None:
    """Return a document's reference file. An empty one does not count, since `> a.md` makes one before we start."""
    path = _make_finder(uploads=None)(document)
    return _read_reference(path) if path and path.is_file() and path.stat().st_size else None


def _make_finder(uploads: Sequence[Path] | None) -> Callable[[Path], Path | None]:
    """Return a function that gives `a.pdf` the first of `a.pdf.md`, `a.pdf.txt`, `a.md` and `a.txt` that exists."""

    @cache
    def index_references(folder: Path | None) -> dict[str, list[Path]]:
        paths_by_name: dict[str, list[Path]] = {}
        for path in sorted(folder.glob("*")) if folder else uploads or ():
            if has_reference_name(path) and not path.is_dir():
                paths_by_name.setdefault(path.stem + path.suffix.lower(), []).append(path)
        return paths_by_name

    def find_reference(document: Path) -> Path | None:
        paths_by_name = index_references(document.parent if uploads is None else None)
        names = [stem + suffix for stem in (document.name, document.stem) for suffix in _SUFFIXES]
        paths = next((paths_by_name[name] for name in names if name in paths_by_name), None)
        if not paths:
            return None
        namesakes = [path for path in uploads or () if path.name == document.name]
        if len(paths) > 1 or len(namesakes) > 1:
            name = paths[0].name if len(paths) > 1 else document.name
            raise UserError(f"Several files are named {name}, so a reference cannot be matched. Remove or rename one.")
        return paths[0]

    return find_reference


def _read_reference(path: Path) -> ReferenceFile:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise UserError(f"is larger than {format_bytes(int(_MAX_BYTES))}.")
        text = decode_prose(path.read_bytes())
        if not text.strip():
            raise UserError("is empty. Fill it in, or remove it.")
    except OSError as error:
        raise UserError(f"The reference {path.name} cannot be read ({error.strerror}).") from error
    except UserError as error:
        raise UserError(f"The reference {path.name} {error}") from None
    return ReferenceFile(path, text)
