"""What a batch is to ask: from a folder or a list of files with prompts, or from a table."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath

from vlmdemo.batches.spreadsheets import CUTS, Record, read_records
from vlmdemo.errors import UserError
from vlmdemo.media import Region, parse_region

DEFAULT_PROMPT = "Describe this in detail."
TABLES = (".csv", ".tsv", ".xlsx", ".xls", ".jsonl", ".ndjson", ".json")
_NOT_MEDIA = (*TABLES, ".txt", ".md", ".html", ".db", ".ini", ".xmp", ".aae", ".log")

_NUMBERS = re.compile(r"\d'?\s*[,; ]\s*'?\d")

Finder = Callable[[str], Path | None]  # from a table's name for a file


@dataclass(frozen=True)
class Question:
    file: str  # as it is reported
    path: Path | None  # None: it cannot be found, and `problem` says so
    prompt: str
    expected: tuple[str, ...] = ()  # any of them is right
    page: int | None = None  # None: each page
    problem: str = ""
    region: Region | None = None


def is_media(name: str) -> bool:
    """As far as its name tells."""
    return not name.lower().endswith(_NOT_MEDIA)


def of_files(files: Iterable[tuple[str, Path]], prompts: Sequence[str]) -> list[Question]:
    return [Question(name, path, prompt) for name, path in files for prompt in prompts or [DEFAULT_PROMPT]]


def of_folder(folder: Path, prompts: Sequence[str], out: Path) -> list[Question]:
    """With its subfolders, less hidden files, text and tables, and the batch's own results."""
    files = []
    for root, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "." and Path(root, name).resolve() != out.resolve()]
        paths = (Path(root, name) for name in names if name[0] != "." and is_media(name))
        files += [(path.relative_to(folder).as_posix(), path) for path in paths]
    if not files:
        raise UserError(f"{folder} holds no images, documents or videos. Name another folder, or a table.")
    return of_files(sorted(files), prompts)


def of_table(table: Path, prompts: Sequence[str], find: Finder | None = None) -> list[Question]:
    """`prompts` are for the rows that have none. Without `find`, paths are relative to the table's folder."""
    _listing.cache_clear()
    questions: dict[tuple[str, str, int | None, Region | None], Question] = {}
    spellings: dict[Path, str] = {}
    records = read_records(table)
    # A column of that name may as well hold "Europe", and is then not ours.
    cuts = [name for name in CUTS if any(_NUMBERS.search(str(each.cells.get(name))) for each in records)]
    for record in records:
        where = f"{table.name}, row {record.number}"
        file, prompt, page = (_text(record, name, where) for name in ("file", "prompt", "page"))
        if not file:
            raise UserError(f"{where}: it names no file. Fill in the file column, or delete the row.")
        if not (prompt or prompts):
            raise UserError(f"{where}: it has no prompt. Fill in a prompt column, or give a prompt for all such rows.")
        if page and not (page.isdecimal() and len(page) < 7 and int(page)):
            raise UserError(f"{where}: the page is {page!r}; it must be a whole number from 1.")
        try:
            region = parse_region(*(record.cells.get(name) if name in cuts else None for name in CUTS))
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        answers = record.cells.get("expected")
        given = map(_tidy, answers) if isinstance(answers, list) else [_text(record, "expected", where)]
        file = PurePosixPath(file.strip('"').replace("\\", "/")).as_posix()
        try:
            path, problem = find(file) if find else _beside(table.parent, file), ""
        except UserError as error:
            path, problem = None, f"{where}: {error}"
        if not (path or problem):
            problem = f"{where}: there is no file {file}. Paths are relative to the table's folder."
        file = spellings.setdefault(path, file) if path else file
        expected = tuple(filter(None, given))
        for text in [prompt] if prompt else prompts:
            key = file, text, int(page) if page else None, region
            known = questions[key].expected if key in questions else ()
            questions[key] = Question(file, path, text, tuple(dict.fromkeys(known + expected)), key[2], problem, region)
    if not questions:
        raise UserError(f"{table.name} has no rows under its header.")
    return list(questions.values())


def among(uploads: Sequence[Path]) -> Finder:
    """For a table that came from a visitor, which may name only the files that came with it. They have no folders."""
    claimed: dict[Path, str] = {}

    def find(file: str) -> Path:
        name = _folded(PurePosixPath(file).name)
        found = [path for path in uploads if _folded(path.name) == name] or [
            path
            for path in uploads
            if _letters(path.name) == _letters(name)  # an upload's name loses some signs
        ]
        if not found:
            raise UserError(f"{file} was not uploaded. Upload it together with the table.")
        if len(found) > 1 or claimed.setdefault(found[0], _folded(file)) != _folded(file):
            raise UserError(f"several files are named {found[0].name}, and uploads lose their folders. Rename them.")
        return found[0]

    return find


def _text(record: Record, name: str, where: str) -> str:
    cell = record.cells.get(name, "")
    if not isinstance(cell, str):
        raise UserError(f"{where}: its {name} {cell if isinstance(cell, UserError) else 'must be one text'}.")
    return _tidy(cell)


def _tidy(text: str) -> str:
    text = unicodedata.normalize("NFC", text.encode(errors="replace").decode())
    text = text.replace("\r\n", "\n").replace("_x000D_", "").replace("\xa0", " ")
    return text.strip().strip("\u200b\0").strip()


def _beside(folder: Path, file: str) -> Path | None:
    """Windows and macOS ignore letter case, so a table written there may too."""
    path = folder
    for part in PurePosixPath(file).parts:
        if not os.path.exists(path / part):  # noqa: PTH110 (never raises)
            alike = _listing(path).get(_folded(part), [])
            if len(alike) != 1:
                return None
            part = alike[0]
        path /= part
    return path


@lru_cache(maxsize=64)
def _listing(folder: Path) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for path in folder.glob("*"):
        names.setdefault(_folded(path.name), []).append(path.name)
    return names


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, _folded(name)))
