"""A table's rows as questions, with notes on what was taken for what."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from string import ascii_uppercase
from typing import Any, TypeVar

from vlmdemo.core.errors import UserError
from vlmdemo.core.fields import field_names, schema_of
from vlmdemo.evals.batches.questions import BatchSpec, Question, QuestionSet
from vlmdemo.evals.batches.reading import cell_values as cells
from vlmdemo.evals.batches.reading.coco import coco_sheet, is_coco
from vlmdemo.evals.batches.reading.file_lookup import Finder, beside
from vlmdemo.evals.batches.reading.headings import CORNERS, LETTERS, roles
from vlmdemo.evals.batches.reading.sheets import Number, Row, Sheet, read_sheet
from vlmdemo.evals.scoring.objects import parse_object
from vlmdemo.evals.scoring.places import as_marks
from vlmdemo.families.request import TASKS_WITH_OBJECT
from vlmdemo.media import parse_region

T = TypeVar("T")

_LARGEST = 2e9
_NUMBERS = re.compile(r"\d'?(?:\s*+[,;]\s*+|\s++)'?\d")
_MEANINGS = {"file": "the file", "prompt": "the prompt", "expected": "the right answer", "places": "the true places"}


def read_table(table: Path, asking: BatchSpec, find: Finder | None = None, largest: float = _LARGEST) -> QuestionSet:
    """Without `find`, paths are relative to the table's folder."""
    try:
        sheet = read_sheet(table, asking.encoding, largest)
        if is_coco(sheet):
            sheet, asking = coco_sheet(sheet), replace(asking, task=asking.task or "detect")
        reader = _Reader(table.name, sheet, asking, find or beside(table.parent))
        return QuestionSet(reader.questions(), reader.notes())
    except UserError as error:
        raise UserError(f"{table.name}{',' if str(error).startswith('row') else ''} {error}") from None


class _Reader:
    def __init__(self, name: str, sheet: Sheet, asking: BatchSpec, find: Finder) -> None:
        self._name, self._sheet, self._asking, self._find = name, sheet, asking, find
        self._has_object = asking.task in TASKS_WITH_OBJECT
        self._roles = roles(sheet.headings, field_names(asking.fields), bool(asking.prompts), self._has_object)
        for role in ("region", "span"):  # a column of that name may as well hold "Europe"
            if not any(_NUMBERS.search(str(self._cell(row, role))) for row in sheet.rows):
                self._roles.pop(role, None)
        self._spellings, self._problems = dict[Path, str](), dict[str, str]()  # the first of each, for all its rows
        # VLMEvalKit holds each picture once, and other rows give that row's index in its place.
        indexed = ((row.cells.get("index"), self._cell(row, "file")) for row in sheet.rows)
        self._pictures = {at: cell for at, cell in indexed if isinstance(at, str) and len(str(cell)) > 64}
        self._by_index = (
            "options" in self._roles
            and all(map(self._is_index, sheet.rows))
            and not all(map(self._is_option, sheet.rows))
        )

    def _is_index(self, row: Row) -> bool:
        return str(self._cell(row, "expected")).isdecimal()

    def _is_option(self, row: Row) -> bool:
        answer, options = self._cell(row, "expected"), cells.unpacked(self._cell(row, "options"))
        return not isinstance(answer, Number) and isinstance(options, list) and answer in options

    def questions(self) -> list[Question]:
        """Rows that ask the same thing are one question: each gives a right answer, or one of its boxes."""
        found: dict[Question, list[str]] = {}
        for row in self._sheet.rows:
            try:
                for question in self._of_row(row):
                    found.setdefault(replace(question, expected=()), []).extend(question.expected)
            except UserError as error:
                raise UserError(f"row {row.number}: {error}") from None
        if not found:
            raise UserError("has no rows under its header.")
        return [replace(question, expected=self._merged(answers)) for question, answers in found.items()]

    def notes(self) -> list[str]:
        taken = [f"“{heading}” for {_MEANINGS[role]}" for role, heading in self._roles.items() if role in _MEANINGS]
        groups = {"the expected fields": lambda role: role.startswith("field "), "the true boxes": CORNERS.__contains__}
        groups["the options, which go into the prompt"] = (*LETTERS, "options", "hint").__contains__
        groups["questions and answers, each asked alone"] = "conversation".__eq__
        groups["the part of the file"] = ("page", "region", "span").__contains__
        for meaning, test in groups.items():
            if headings := [heading for role, heading in self._roles.items() if test(role)]:
                taken.append(f"{', '.join(headings)} for {meaning}")
        notes = [f"From {self._name}, it takes {'; '.join(taken)}.", *self._sheet.notes]
        if unused := [each for each in self._sheet.headings if each not in self._roles.values()]:
            notes.append(f"Columns not used: {', '.join(unused)}.")
        if self._by_index:
            notes.append("The right answers are numbers, so they are taken as options counted from 0.")
        return notes

    def _merged(self, answers: list[str]) -> tuple[str, ...]:
        if len(answers) > 1 and all(as_marks(each) is not None for each in answers):
            return (json.dumps([place for each in dict.fromkeys(answers) for place in json.loads(each)]),)
        return tuple(answers if self._asking.metric == "vqa" else dict.fromkeys(answers))  # which counts its annotators

    def _cell(self, row: Row, role: str) -> Any:
        return row.cells.get(self._roles.get(role, ""))

    def _read(self, row: Row, role: str, read: Callable[[Any], T]) -> T:
        try:
            return read(self._cell(row, role))
        except UserError as error:
            raise UserError(f"its {self._roles[role]} {error}.") from None

    def _of_row(self, row: Row) -> Iterator[Question]:
        if not any(str(self._cell(row, role) or "").strip() for role in self._roles if role not in ("region", "span")):
            return
        page = self._read(row, "page", cells.as_text).removesuffix(".0")  # pandas adds that where a column has blanks
        if page and not (page.isdecimal() and len(page) < 7 and int(page)):
            raise UserError(f"the page is {page!r}; it must be a whole number from 1.")
        region = parse_region(self._cell(row, "region") or None, self._cell(row, "span") or None)
        about = replace(self._file(row), page=int(page) if page else None, region=region, task=self._asking.task)
        if "conversation" in self._roles:
            pairs = self._read(row, "conversation", _exchanges)
            yield from (replace(about, prompt=prompt, expected=expected) for prompt, expected in pairs)
            return
        options = [text for letter in LETTERS if (text := self._read(row, letter, cells.as_text))]
        options = options or list(filter(None, self._read(row, "options", cells.as_texts)))
        options = [
            re.sub(rf"^\(?{letter}[.):] ", "", text) for letter, text in zip(ascii_uppercase, options, strict=False)
        ]
        expected = tuple(self._lettered(each, options) for each in self._expected(row))
        for prompt in self._prompts(row, expected):
            if options:
                listed = (f"{letter}. {text}" for letter, text in zip(ascii_uppercase, options, strict=False))
                lines = self._read(row, "hint", cells.as_text), prompt, *listed, "Answer with the option's letter."
                prompt = "\n".join(filter(None, lines))
            yield replace(about, prompt=prompt, expected=expected, options=tuple(options))

    def _file(self, row: Row) -> Question:
        file = self._read(row, "file", lambda cell: cells.as_file(self._pictures.get(str(cell)[:64], cell)))
        if isinstance(file, bytes):
            suffix = {b"\xff\xd8": "jpg", b"\x89P": "png", b"GI": "gif", b"RI": "webp"}.get(file[:2], "image")
            return Question(f"pictures/{hashlib.sha256(file).hexdigest()[:12]}.{suffix}", None, "", picture=file)
        if not file:
            raise UserError("it names no file. Fill in the file column, or delete the row.")
        try:
            path = self._find(file := PurePosixPath(file).as_posix())
        except UserError as error:
            return Question(
                file[:200],
                None,
                "",
                problem=self._problems.setdefault(file, f"{self._name}, row {row.number}: {error}"),
            )
        return Question(self._spellings.setdefault(path, file), path, "")

    def _prompts(self, row: Row, expected: tuple[str, ...]) -> list[str]:
        asking = self._asking
        parts = re.split(r"<image(?: 1)?>", self._read(row, "prompt", cells.as_text))
        if prompt := " ".join(map(str.strip, parts)).strip():
            return [prompt]
        if asking.prompts:
            return list(asking.prompts)
        if asking.fields or asking.columns_have_prompts or (asking.task and not self._has_object):
            return [""]
        if isinstance(shape := parse_object(next(iter(expected), "")), dict):
            return [f"Answer in JSON with the keys {', '.join(shape)}."]
        raise UserError(
            "it has no prompt. Fill in a prompt column, or give a prompt for all such rows. "
            f"The columns are {', '.join(self._sheet.headings)}."
        )

    def _expected(self, row: Row) -> list[str]:
        if CORNERS[0] in self._roles:
            return [self._read(row, CORNERS[0], lambda _: cells.as_places([self._cell(row, at) for at in CORNERS]))]
        if "places" in self._roles:
            return [self._read(row, "places", cells.as_places)]
        if self._has_object and self._asking.task != "count" and self._cell(row, "expected") not in (None, ""):
            return [self._read(row, "expected", cells.as_places)]
        fields = {
            name: self._read(row, f"field {name}", lambda cell, name=name: self._field(name, cell))  # type: ignore[misc]
            for name in field_names(self._asking.fields)
        }
        if fields := {name: value for name, value in fields.items() if value != ""}:  # a blank is not known
            return [json.dumps(fields, ensure_ascii=False, default=str)]
        return self._read(row, "expected", cells.as_answers)

    def _field(self, name: str, cell: Any) -> Any:
        shape = schema_of(self._asking.fields)["properties"][name]
        nested = isinstance(shape, dict) and shape.get("type") in ("array", "object")
        return (cells.unpacked(cell) or "") if nested or isinstance(cell, dict | list) else cells.as_text(cell)

    def _lettered(self, answer: str, options: list[str]) -> str:
        if self._by_index and answer.isdecimal() and int(answer) < len(options):
            return ascii_uppercase[int(answer)]
        is_letter = len(answer) == 1 and answer in ascii_uppercase[: len(options)]
        return ascii_uppercase[options.index(answer)] if answer in options and not is_letter else answer


def _exchanges(cell: Any) -> list[tuple[str, tuple[str, ...]]]:
    """LLaVA's turns, which alternate between the question and its answer."""
    try:
        texts = [cells.as_text(turn["value"]).replace("<image>", "").strip() for turn in cells.unpacked(cell)]
    except (KeyError, TypeError):
        raise UserError('must be a list of turns, each with a "value"') from None
    return [(text, tuple(filter(None, texts[at + 1 : at + 2]))) for at, text in enumerate(texts) if at % 2 == 0]
