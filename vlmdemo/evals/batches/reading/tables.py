"""Turns a table's rows into questions, with notes that say which column was taken for what."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from string import ascii_uppercase
from typing import Any, TypeVar

from vlmdemo.core.errors import UserError
from vlmdemo.core.fields import build_schema, list_field_names
from vlmdemo.evals.batches.questions import BatchSpec, Question, QuestionSet, TableReading
from vlmdemo.evals.batches.reading.cell_values import (
    parse_answers,
    parse_container,
    parse_conversation,
    parse_file,
    parse_ground_truth_places,
    parse_text,
    parse_texts,
)
from vlmdemo.evals.batches.reading.coco import convert_coco, is_coco
from vlmdemo.evals.batches.reading.file_lookup import FileFinder, make_folder_finder
from vlmdemo.evals.batches.reading.headings import CORNERS, FIELD_ROLE_PREFIX, OPTION_LETTERS, assign_roles
from vlmdemo.evals.batches.reading.sheets import Number, Row, RowError, Sheet, read_sheet
from vlmdemo.evals.scoring.objects import parse_object
from vlmdemo.evals.scoring.places import parse_places
from vlmdemo.families.request import TASKS_WITH_OBJECT
from vlmdemo.media import parse_region

T = TypeVar("T")

_MAX_TABLE_BYTES = 2e9
_MAX_PAGE_DIGITS = 6
_MAX_ROW_INDEX_LENGTH = 64  # A file cell up to this long may be another row's index. A longer one may be a picture.
_MAX_MISSING_NAME_LENGTH = 200
_SUFFIXES_BY_FIRST_BYTES = {b"\xff\xd8": "jpg", b"\x89P": "png", b"GI": "gif", b"RI": "webp"}

# Two numbers in a row, as in "40,100", "2; 4.5" or "10 20", or in a printed list: ['40', '100']
_ADJACENT_NUMBERS = re.compile(r"\d'?(?:\s*+[,;]\s*+|\s++)'?\d")
# Benchmarks mark the picture's place in a prompt with "<image>" or "<image 1>".
_IMAGE_PLACEHOLDER = re.compile(r"<image(?: 1)?>")

_MAIN_ROLE_MEANINGS = {
    "file": "the file",
    "prompt": "the prompt",
    "expected": "the right answer",
    "places": "the true places",
}


def read_table(
    table: Path, spec: BatchSpec, find_file: FileFinder | None = None, max_bytes: float = _MAX_TABLE_BYTES
) -> QuestionSet:
    """Return a table's questions. Without `find_file`, the paths in it are relative to its own folder."""
    try:
        sheet = read_sheet(table, spec.encoding, max_bytes)
        if is_coco(sheet):
            sheet = convert_coco(sheet)
            spec = replace(spec, task=spec.task or "detect")
        reader = _TableReader(table.name, sheet, spec, find_file or make_folder_finder(table.parent))
        reading = TableReading(sheet.headings, reader._headings_by_role)
        return QuestionSet(reader.read_questions(), reader.list_notes(), reading)
    except UserError as error:
        # The messages of this package begin with a verb or with "row N", so that they can follow the table's name.
        separator = ", " if isinstance(error, RowError) else " "
        raise UserError(f"{table.name}{separator}{error}") from None


class _TableReader:
    """Reads the questions from a sheet. It addresses each cell by its column's role, which `headings` explains."""

    def __init__(self, table_name: str, sheet: Sheet, spec: BatchSpec, find_file: FileFinder) -> None:
        """Decide what each of the sheet's columns holds, and how its pictures and right answers are given."""
        self._table_name = table_name
        self._sheet = sheet
        self._spec = spec
        self._find_file = find_file
        self._has_object_task = spec.task in TASKS_WITH_OBJECT
        self._headings_by_role = assign_roles(
            sheet.headings,
            list_field_names(spec.fields),
            has_prompts=bool(spec.prompts),
            has_object_task=self._has_object_task,
        )
        # These roles need coordinates or times. A column called "region" that holds "Europe" is left unused.
        for role in ("region", "span"):
            if not self._has_adjacent_numbers(role):
                self._headings_by_role.pop(role, None)
        self._pictures_by_row_index = self._index_embedded_pictures()
        self._answers_are_option_indices = self._are_answers_option_indices()
        # Rows may spell a file's name differently. All reuse the first name, or the first error, to count as one file.
        self._names_by_path: dict[Path, str] = {}
        self._problems_by_name: dict[str, str] = {}

    def read_questions(self) -> list[Question]:
        """Return the questions. Rows that ask the same thing become one, to which each adds a right answer or a box."""
        answers_by_question: dict[Question, list[str]] = {}
        for row in self._sheet.rows:
            try:
                for question in self._read_row(row):
                    without_answers = replace(question, expected=())
                    answers_by_question.setdefault(without_answers, []).extend(question.expected)
            except UserError as error:
                raise RowError(row.number, str(error)) from None
        if not answers_by_question:
            raise UserError("has no rows under its header.")
        return [
            replace(question, expected=self._merge_answers(answers))
            for question, answers in answers_by_question.items()
        ]

    def list_notes(self) -> list[str]:
        """Return sentences that tell the user how the table was understood."""
        notes = [f"From {self._table_name}, it takes {_describe_roles(self._headings_by_role)}.", *self._sheet.notes]
        unused = [heading for heading in self._sheet.headings if heading not in self._headings_by_role.values()]
        if unused:
            notes.append(f"Columns not used: {', '.join(unused)}.")
        if self._answers_are_option_indices:
            notes.append("The right answers are numbers, so they are taken as options counted from 0.")
        return notes

    def _has_adjacent_numbers(self, role: str) -> bool:
        return any(_ADJACENT_NUMBERS.search(str(self._get_cell(row, role))) for row in self._sheet.rows)

    def _index_embedded_pictures(self) -> dict[str, Any]:
        """Return the file cells that may hold a picture, by the value in their row's `index` column.

        VLMEvalKit's tables embed each picture in one row only. In other rows, the file cell is that row's index.
        """
        pictures = {}
        for row in self._sheet.rows:
            row_index = row.cells.get("index")
            cell = self._get_cell(row, "file")
            if isinstance(row_index, str) and len(str(cell)) > _MAX_ROW_INDEX_LENGTH:
                pictures[row_index] = cell
        return pictures

    def _are_answers_option_indices(self) -> bool:
        """Tell whether the right answers are positions in a list of options, rather than the options themselves."""
        if "options" not in self._headings_by_role:
            return False
        rows = self._sheet.rows
        are_all_whole_numbers = all(str(self._get_cell(row, "expected")).isdecimal() for row in rows)
        if not are_all_whole_numbers:
            return False
        are_all_options = all(self._is_answer_an_option(row) for row in rows)  # Such as "4", of "3", "4" and "5".
        return not are_all_options

    def _is_answer_an_option(self, row: Row) -> bool:
        """Tell whether the row's right answer is stored as text, and is one of its options."""
        answer = self._get_cell(row, "expected")
        options = parse_container(self._get_cell(row, "options"))
        is_stored_as_text = not isinstance(answer, Number)
        return is_stored_as_text and isinstance(options, list) and answer in options

    def _get_cell(self, row: Row, role: str) -> Any:
        """Return the row's cell for a role, or None if it has none."""
        heading = self._headings_by_role.get(role, "")
        return row.cells.get(heading)

    def _parse_cell(self, row: Row, role: str, parse: Callable[[Any], T]) -> T:
        return self._parse_value(self._get_cell(row, role), role, parse)

    def _parse_value(self, value: Any, role_for_errors: str, parse: Callable[[Any], T]) -> T:
        """Apply a parser from `cell_values`. If it fails, the error names the heading of the role's column."""
        try:
            return parse(value)
        except UserError as error:
            raise UserError(f"its {self._headings_by_role[role_for_errors]} {error}.") from None

    def _read_row(self, row: Row) -> Iterator[Question]:
        """Yield a row's questions. It has several if it holds a conversation, or takes the user's prompts."""
        if self._is_blank(row):
            return
        page = self._read_page(row)
        region = parse_region(self._get_cell(row, "region") or None, self._get_cell(row, "span") or None)
        without_prompt = replace(self._read_file(row), page=page, region=region, task=self._spec.task)
        without_prompt = replace(without_prompt, whole_document=not (page or region or self._spec.task))
        if "conversation" in self._headings_by_role:
            for prompt, expected in self._parse_cell(row, "conversation", parse_conversation):
                yield replace(without_prompt, prompt=prompt, expected=expected)
            return
        options = self._read_options(row)
        expected = tuple(self._convert_to_letter(answer, options) for answer in self._read_expected(row))
        for prompt in self._read_prompts(row, expected):
            if options:
                hint = self._parse_cell(row, "hint", parse_text)
                prompt = _build_multiple_choice_prompt(hint, prompt, options)
            yield replace(without_prompt, prompt=prompt, expected=expected, options=tuple(options))

    def _is_blank(self, row: Row) -> bool:
        """Tell whether the row has nothing to ask about. A region or a span alone does not make a question."""
        cells = [self._get_cell(row, role) for role in self._headings_by_role if role not in ("region", "span")]
        return not any(cell and str(cell).strip() for cell in cells)

    def _read_page(self, row: Row) -> int | None:
        text = self._parse_cell(row, "page", parse_text)
        text = text.removesuffix(".0")  # pandas writes a column that has blanks as floats.
        if not text:
            return None
        if not text.isdecimal() or len(text) > _MAX_PAGE_DIGITS or int(text) == 0:
            raise UserError(f"the page is {text!r}; it must be a whole number from 1.")
        return int(text)

    def _read_file(self, row: Row) -> Question:
        """Return a question that has only the row's file filled in."""
        cell = self._get_cell(row, "file")
        possible_row_index = str(cell)[:_MAX_ROW_INDEX_LENGTH]
        cell = self._pictures_by_row_index.get(possible_row_index, cell)
        file = self._parse_value(cell, "file", parse_file)
        if isinstance(file, bytes):
            return Question(_name_embedded_picture(file), path=None, prompt="", picture=file)
        if not file:
            raise UserError("it names no file. Fill in the file column, or delete the row.")
        name = PurePosixPath(file).as_posix()
        try:
            path = self._find_file(name)
        except UserError as error:
            problem = self._problems_by_name.setdefault(name, f"{self._table_name}, row {row.number}: {error}")
            return Question(name[:_MAX_MISSING_NAME_LENGTH], path=None, prompt="", problem=problem)
        return Question(self._names_by_path.setdefault(path, name), path=path, prompt="")

    def _read_options(self, row: Row) -> list[str]:
        """Return the row's options, from columns A, B and so on or from one list, without a leading "A." or "(A)"."""
        texts = [self._parse_cell(row, letter, parse_text) for letter in OPTION_LETTERS]
        if not any(texts):
            texts = self._parse_cell(row, "options", parse_texts)
        options = [text for text in texts if text]
        return [
            re.sub(rf"^\(?{letter}[.):] ", "", option) for letter, option in zip(ascii_uppercase, options, strict=False)
        ]

    def _read_prompts(self, row: Row, expected: tuple[str, ...]) -> list[str]:
        """Return the row's own prompt, or else what stands in for it."""
        parts = _IMAGE_PLACEHOLDER.split(self._parse_cell(row, "prompt", parse_text))
        prompt = " ".join(part.strip() for part in parts).strip()
        if prompt:
            return [prompt]
        spec = self._spec
        if spec.prompts:
            return list(spec.prompts)
        task_needs_no_prompt = spec.task and not self._has_object_task
        if spec.fields or spec.columns_have_prompts or task_needs_no_prompt:
            return [""]
        expected_object = parse_object(expected[0]) if expected else None
        if isinstance(expected_object, dict):
            return [f"Answer in JSON with the keys {', '.join(expected_object)}."]
        raise UserError(
            "it has no prompt. Fill in a prompt column, or give a prompt for all such rows. "
            f"The columns are {', '.join(self._sheet.headings)}."
        )

    def _read_expected(self, row: Row) -> list[str]:
        """Return the row's right answers. Boxes, points and fields are returned as one answer in JSON."""
        if "xmin" in self._headings_by_role:
            box = [self._get_cell(row, corner) for corner in CORNERS]
            return [self._parse_value(box, role_for_errors="xmin", parse=parse_ground_truth_places)]
        if "places" in self._headings_by_role:
            return [self._parse_cell(row, "places", parse_ground_truth_places)]
        expects_places = self._has_object_task and self._spec.task != "count"
        if expects_places and self._get_cell(row, "expected") not in (None, ""):
            return [self._parse_cell(row, "expected", parse_ground_truth_places)]
        fields = self._read_expected_fields(row)
        if fields:
            return [json.dumps(fields, ensure_ascii=False, default=str)]
        return self._parse_cell(row, "expected", parse_answers)

    def _read_expected_fields(self, row: Row) -> dict[str, Any]:
        fields = {}
        for name in list_field_names(self._spec.fields):
            schema = build_schema(self._spec.fields)["properties"][name]
            value = self._parse_cell(row, FIELD_ROLE_PREFIX + name, partial(_parse_field, schema))
            if value != "":  # A blank cell means that the value is not known.
                fields[name] = value
        return fields

    def _convert_to_letter(self, answer: str, options: list[str]) -> str:
        """Return the letter of the option that a right answer gives by its index or its text, or else the answer."""
        if self._answers_are_option_indices and answer.isdecimal() and int(answer) < len(options):
            return ascii_uppercase[int(answer)]
        is_letter_already = len(answer) == 1 and answer in ascii_uppercase[: len(options)]
        if answer in options and not is_letter_already:
            return ascii_uppercase[options.index(answer)]
        return answer

    def _merge_answers(self, answers: list[str]) -> tuple[str, ...]:
        """Return a question's right answers, given those of all its rows."""
        distinct = tuple(dict.fromkeys(answers))
        if len(answers) > 1 and all(parse_places(answer) is not None for answer in answers):
            all_places = [place for answer in distinct for place in json.loads(answer)]
            return (json.dumps(all_places),)
        if self._spec.metric == "vqa":  # It counts how many annotators gave each answer.
            return tuple(answers)
        return distinct


def _parse_field(schema: Any, cell: Any) -> Any:
    """Return a field's expected value: a list or object where its schema or its cell has one, and otherwise text."""
    schema_is_nested = isinstance(schema, dict) and schema.get("type") in ("array", "object")
    if schema_is_nested or isinstance(cell, dict | list):
        return parse_container(cell) or ""
    return parse_text(cell)


def _name_embedded_picture(picture: bytes) -> str:
    """Return the path in the output folder to which a picture from inside a table is written."""
    suffix = _SUFFIXES_BY_FIRST_BYTES.get(picture[:2], "image")
    return f"pictures/{hashlib.sha256(picture).hexdigest()[:12]}.{suffix}"


def _build_multiple_choice_prompt(hint: str, prompt: str, options: list[str]) -> str:
    lines = [text for text in (hint, prompt) if text]
    lines += [f"{letter}. {option}" for letter, option in zip(ascii_uppercase, options, strict=False)]
    lines.append("Answer with the option's letter.")
    return "\n".join(lines)


def _describe_roles(headings_by_role: dict[str, str]) -> str:
    """Return words such as: “image” for the file; “question” for the prompt; A, B for the options."""
    phrases = [
        f"“{heading}” for {_MAIN_ROLE_MEANINGS[role]}"
        for role, heading in headings_by_role.items()
        if role in _MAIN_ROLE_MEANINGS
    ]
    roles_by_meaning = {
        "the expected fields": [role for role in headings_by_role if role.startswith(FIELD_ROLE_PREFIX)],
        "the true boxes": CORNERS,
        "the options, which go into the prompt": [*OPTION_LETTERS, "options", "hint"],
        "questions and answers, each asked alone": ["conversation"],
        "the part of the file": ["page", "region", "span"],
    }
    for meaning, roles in roles_by_meaning.items():
        headings = [heading for role, heading in headings_by_role.items() if role in roles]
        if headings:
            phrases.append(f"{', '.join(headings)} for {meaning}")
    return "; ".join(phrases)
