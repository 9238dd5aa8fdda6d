"""Turns a table's rows into questions, with notes that say which column was taken for what."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from vlmdemo.core.errors import UserError
from vlmdemo.core.fields import collect_field_schemas
from vlmdemo.core.units import plural
from vlmdemo.evals.batches.questions import BatchSpec, Question, QuestionFile, QuestionSet, TableError, TableReading
from vlmdemo.evals.batches.reading import choices, prompts, right_answers
from vlmdemo.evals.batches.reading.cell_values import (
    parse_answers,
    parse_container,
    parse_file,
    parse_phrases,
    parse_seconds,
    parse_text,
    parse_texts,
    split_files,
)
from vlmdemo.evals.batches.reading.coco import STATED_SIZE, convert_coco, is_coco
from vlmdemo.evals.batches.reading.decoding import RowError
from vlmdemo.evals.batches.reading.file_lookup import FileFinder, make_folder_finder
from vlmdemo.evals.batches.reading.headings import (
    CORNERS,
    FIELD_ROLE_PREFIX,
    FILE_ROLES,
    INDEX_ROLES,
    OPTION_LETTERS,
    NoQuestionsError,
)
from vlmdemo.evals.batches.reading.roles import RolePicker, describe_roles
from vlmdemo.evals.batches.reading.sheets import Row, Sheet, read_sheet
from vlmdemo.evals.batches.reading.true_places import PlaceReader
from vlmdemo.evals.scoring.objects import parse_object
from vlmdemo.evals.scoring.places import parse_places
from vlmdemo.families.request import TASKS_WITH_OBJECT
from vlmdemo.media import Region, parse_region

T = TypeVar("T")

_MAX_TABLE_BYTES = 2e9
_MAX_PAGE_DIGITS = 6
_MAX_ROW_INDEX_LENGTH = 64  # A file cell up to this long may be another row's index. A longer one may be a picture.
_MAX_MISSING_NAME_LENGTH = 200
_MAX_OBJECT_READINGS = 16
_SUFFIXES_BY_FIRST_BYTES = {b"\xff\xd8": "jpg", b"\x89P": "png", b"GI": "gif", b"RI": "webp"}
_WEB_ADDRESS = re.compile(r"(?:https?|ftp|s3|gs)://", re.IGNORECASE)


def read_table(
    table: Path, spec: BatchSpec, find_file: FileFinder | None = None, max_bytes: float = _MAX_TABLE_BYTES
) -> QuestionSet:
    """Return a table's questions, or raise a TableError.

    Without `find_file`, the paths in it are relative to the spec's folder of files, or else to its own folder.
    """
    find_file = find_file or make_folder_finder(spec.files or table.parent)
    reading = None
    try:
        sheet = read_sheet(table, spec.encoding, max_bytes, chosen_headings=list(spec.roles.values()))
        if is_coco(sheet):
            sheet = convert_coco(sheet)
            spec = replace(spec, task=spec.task or "detect", label_format=spec.label_format or "xywh/pixels")
        picker = RolePicker(sheet, spec, has_file=partial(_has_file, find_file))
        open_choices: set[str] = set()  # Like the roles, it is filled as far as the reading gets.
        reading = TableReading(sheet.headings, picker.roles, sheet.encoding, sheet.sample_line, open_choices)
        picker.assign_all()
        questions, notes = _TableReader(table.name, sheet, spec, picker.roles, find_file, open_choices).read()
        return QuestionSet(questions, notes, reading)
    except UserError as error:
        # The messages of this package begin with a verb or with "row N", so that they can follow the table's name.
        separator = ", " if str(error).startswith("row ") else " "
        message = f"{table.name}{separator}{error}"
        if isinstance(error, TableError):
            raise type(error)(message, reading or error.table) from None
        raise TableError(message, reading) from None


class _TableReader:
    """Reads the questions from a sheet. It addresses each cell by its column's role, which `headings` explains."""

    def __init__(
        self,
        table_name: str,
        sheet: Sheet,
        spec: BatchSpec,
        headings_by_role: dict[str, str],
        find_file: FileFinder,
        open_choices: set[str],
    ) -> None:
        """Decide how the sheet's pictures and right answers are given. What it leaves open goes into `open_choices`."""
        self._table_name = table_name
        self._sheet = sheet
        self._spec = spec
        self._headings_by_role = headings_by_role
        self._find_file = find_file
        self._open_choices = open_choices
        self._has_object_task = spec.task in TASKS_WITH_OBJECT
        self._answer_role = next((role for role in INDEX_ROLES if role in headings_by_role), "expected")
        self._notes: dict[str, str] = {}  # What the rows give cause to say, once for each kind.
        self._fileless_row_numbers: list[int] = []
        # Rows may spell a file's name differently. All reuse the first name, or the first error, to count as one file.
        self._names_by_path: dict[Path, str] = {}
        self._problems_by_name: dict[str, str] = {}

        self._pictures_by_row_index = self._index_embedded_pictures()
        self._first_option_index = self._find_first_option_index()
        self._places_role = self._choose_places_role()
        if self._places_role and not spec.label_format:
            open_choices.add("label_format")
        place_cells = [(row, self._get_places_cell(row)) for row in sheet.rows] if self._places_role else []
        self._place_reader = PlaceReader(spec, place_cells)

    def read(self) -> tuple[list[Question], list[str]]:
        """Return the questions, and sentences that tell the user how the table was understood."""
        questions, yes_and_no_notes = right_answers.convert_to_yes_and_no(self._read_questions())
        answer_cells = (
            self._get_cell(row, role)
            for role in self._headings_by_role
            if role == "expected" or role.startswith(FIELD_ROLE_PREFIX)
            for row in self._sheet.rows
        )
        questions, date_notes = right_answers.settle_date_order(questions, answer_cells, self._spec.date_order)
        if date_notes and not questions[0].date_order:
            self._open_choices.add("date_order")

        notes = [f"From {self._table_name}, it takes {describe_roles(self._headings_by_role)}.", *self._sheet.notes]
        if unused := self._list_unused_headings():
            notes.append(f"Columns not used: {', '.join(unused)}.")
        if numbers := self._fileless_row_numbers:
            notes.append(f"Left out as having no file: {plural(len(numbers), 'row')}. The first is row {numbers[0]}.")
        return questions, [*notes, *self._notes.values(), *self._place_reader.notes, *yes_and_no_notes, *date_notes]

    def _read_questions(self) -> list[Question]:
        """Return the questions. Rows that ask the same thing become one, to which each adds a right answer or a box."""
        answers_by_question: dict[Question, list[str]] = {}
        for row in self._sheet.rows:
            try:
                for question in self._read_row(row):
                    without_answers = replace(question, expected=())
                    answers_by_question.setdefault(without_answers, []).extend(question.expected)
            except TableError:
                raise
            except UserError as error:
                raise RowError(row.number, str(error)) from None
        if not answers_by_question:
            if self._fileless_row_numbers:
                raise UserError("names no file in any row. Name the column of the files with --map file=HEADING.")
            raise UserError(" ".join(["has no rows under its header that can be asked.", *self._place_reader.notes]))
        return [
            replace(question, expected=self._merge_answers(answers))
            for question, answers in answers_by_question.items()
        ]

    def _list_unused_headings(self) -> list[str]:
        return [heading for heading in self._sheet.headings if heading not in self._headings_by_role.values()]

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

    def _find_first_option_index(self) -> int | None:
        """Return the number from which the right answers count the options, or None if they do not count them."""
        if self._answer_role in INDEX_ROLES:
            return INDEX_ROLES[self._answer_role]
        answers_and_options = []
        for row in self._sheet.rows if self._headings_by_role.keys() & {"A", "options"} else ():
            try:
                options = self._read_options(row)
            except UserError as error:
                raise RowError(row.number, str(error)) from None
            if options and (answer := self._get_cell(row, "expected")):
                answers_and_options.append((answer, options))
        headings = self._headings_by_role
        first_index = choices.find_first_index(answers_and_options, headings.get("A", ""), headings.get("expected", ""))
        if first_index is not None:
            note = f"The right answers are numbers, so they are taken as options counted from {first_index}."
            self._notes["index"] = note
        return first_index

    def _choose_places_role(self) -> str | None:
        """Return the role of the column that has the true boxes or points, or of the first such column."""
        roles = [role for role in (*CORNERS, "places") if role in self._headings_by_role]
        if roles:
            return roles[0]
        if self._has_object_task and self._spec.task != "count" and "expected" in self._headings_by_role:
            return "expected"
        if self._spec.label_format:
            raise UserError(
                "has no true boxes or points for --label-format to describe. "
                "Give --task detect or --task point, and if need be --map boxes=HEADING."
            )
        return None

    def _get_places_cell(self, row: Row) -> Any:
        if self._places_role in CORNERS:
            return [self._get_cell(row, corner) for corner in CORNERS]
        return self._get_cell(row, self._places_role or "")

    def _get_cell(self, row: Row, role: str) -> Any:
        """Return the row's cell for a role, or None if it has none."""
        heading = self._headings_by_role.get(role)
        return None if heading is None else row.cells.get(heading)

    def _parse_cell(self, row: Row, role: str, parse: Callable[[Any], T]) -> T:
        return self._parse_value(self._get_cell(row, role), role, parse)

    def _parse_value(self, value: Any, role_for_errors: str, parse: Callable[[Any], T]) -> T:
        """Apply a parser of cells. If it fails, the error names the heading of the role's column."""
        try:
            return parse(value)
        except UserError as error:
            raise UserError(f"its {self._headings_by_role.get(role_for_errors, role_for_errors)} {error}.") from None

    def _read_row(self, row: Row) -> Iterator[Question]:
        """Yield a row's questions. It has several if it holds a conversation or phrases, or takes several prompts."""
        if self._is_blank(row):
            return
        file_cells = self._list_file_cells(row)
        if "conversation" in self._headings_by_role:
            yield from self._read_conversation(row, [cell for cell in file_cells if cell])
            return
        about_files = self._start_question(row, file_cells)
        if not about_files:
            return
        true_places = self._read_true_places(row, about_files)
        if true_places is None:
            return
        options = self._read_options(row)
        answers = true_places or self._read_expected(row, options)
        hint = self._parse_cell(row, "hint", parse_text)
        is_filled = [bool(cell) for cell in file_cells]
        for prompt in self._read_prompts(row, answers, is_filled, has_options=bool(options)):
            if options:
                prompt = choices.build_multiple_choice_prompt(hint, prompt, options)
            question = replace(about_files, prompt=prompt, expected=tuple(answers), options=tuple(options))
            if missing := prompts.find_missing_file(f"{self._get_cell(row, 'prompt')} {options}", is_filled):
                problem = f"{self._table_name}, row {row.number}: it speaks of {missing}, and has no such file."
                question = replace(question, more_files=(*question.more_files, QuestionFile(missing, None, problem)))
            elif question.more_files:
                question = replace(question, prompt=prompts.place_files(prompt, is_filled))
            yield question

    def _read_conversation(self, row: Row, file_cells: Sequence[Any]) -> Iterator[Question]:
        conversation = self._parse_cell(row, "conversation", partial(prompts.parse_conversation, row_files=file_cells))
        if conversation.has_system_turn:
            self._notes["system"] = "The conversations' system turns are not sent. To send one, give it as --system."
        for exchange in conversation.exchanges:
            about_files = self._start_question(row, exchange.files)
            if not about_files:
                return
            yield replace(about_files, prompt=exchange.prompt, expected=exchange.expected)

    def _is_blank(self, row: Row) -> bool:
        """Tell whether the row has nothing to ask about. A region or a span alone does not make a question."""
        cells = [self._get_cell(row, role) for role in self._headings_by_role if role not in ("region", "span")]
        return not any(cell and str(cell).strip() for cell in cells)

    def _list_file_cells(self, row: Row) -> list[Any]:
        """Return a cell for each of the row's files, in order. It is None for a numbered column that is blank."""
        cells = []
        for role in FILE_ROLES:
            if role in self._headings_by_role:
                cell = self._get_cell(row, role)
                possible_row_index = cell if isinstance(cell, str) else ""
                cells += split_files(self._pictures_by_row_index.get(possible_row_index, cell)) or [None]
        return cells

    def _start_question(self, row: Row, file_cells: Sequence[Any]) -> Question | None:
        """Return a question that has only its files and their part filled in, or None for a row that is only text."""
        files = [self._read_file(row, cell) for cell in file_cells if cell]
        if not files:
            if self._get_cell(row, "file") == "":  # Data sets write null for no file, so this one was forgotten.
                raise UserError("it names no file. Fill in the file column, or delete the row.")
            self._fileless_row_numbers.append(row.number)
            return None
        first, *more_files = files
        page = self._read_page(row)
        region = self._read_region(row)
        return Question(
            first.file,
            first.path,
            prompt="",
            page=page,
            problem=first.problem,
            region=region,
            task=self._spec.task,
            picture=first.picture,
            more_files=tuple(more_files),
            whole_document=not (page or region or self._spec.task),
        )

    def _read_page(self, row: Row) -> int | None:
        text = self._parse_cell(row, "page", parse_text)
        text = text.removesuffix(".0")  # pandas writes a column that has blanks as floats.
        if not text:
            return None
        if not text.isdecimal() or len(text) > _MAX_PAGE_DIGITS or int(text) == 0:
            raise UserError(f"the page is {text!r}; it must be a whole number from 1.")
        return int(text)

    def _read_region(self, row: Row) -> Region | None:
        times = [self._parse_cell(row, role, parse_seconds) for role in ("start", "end")]
        span = self._get_cell(row, "span") or None
        if span is None and times[1] is not None:
            span = [times[0] or 0, times[1]]
        elif span is None and times[0]:
            raise UserError("it has a start and no end. Fill in both, or neither.")
        return parse_region(self._get_cell(row, "region") or None, span)

    def _read_file(self, row: Row, cell: Any) -> QuestionFile:
        file = self._parse_value(cell, "file", parse_file)
        if isinstance(file, bytes):
            return QuestionFile(_name_embedded_picture(file), path=None, picture=file)
        if not file:
            raise UserError("it names no file. Fill in the file column, or delete the row.")
        is_address = bool(_WEB_ADDRESS.match(file))
        name = file if is_address else PurePosixPath(file).as_posix()
        try:
            path, is_elsewhere = self._find_file(name)
        except UserError as error:
            cause = str(error)
            if is_address:
                cause = f"{name} is a web address, and a batch fetches nothing. Download the files beside the table."
            problem = self._problems_by_name.setdefault(name, f"{self._table_name}, row {row.number}: {cause}")
            return QuestionFile(name[:_MAX_MISSING_NAME_LENGTH], path=None, problem=problem)
        if is_elsewhere:
            found = PurePosixPath(*path.parts[-2:])
            note = f"Files that are not where the table says are found by their names, such as {found} for {name}."
            self._notes.setdefault("elsewhere", note)
        return QuestionFile(self._names_by_path.setdefault(path, name), path)

    def _read_options(self, row: Row) -> list[str]:
        """Return the row's options, from a column for each or from one list."""
        texts = [self._parse_cell(row, letter, parse_text) for letter in OPTION_LETTERS]
        if not any(texts):
            texts = self._parse_cell(row, "options", parse_texts)
        return choices.clean_options(texts)

    def _read_prompts(self, row: Row, expected: list[str], is_filled: list[bool], has_options: bool) -> list[str]:
        """Return the row's own prompt or phrases, or else what stands in for them."""
        if self._places_role:
            texts = self._parse_cell(row, "prompt", parse_phrases)
        else:
            texts = [self._parse_cell(row, "prompt", parse_text)]
        has_own_prompt = any(texts)
        if sum(is_filled) == 1:
            texts = [prompts.place_files(text, is_filled) for text in texts]
        if any(texts) or (has_own_prompt and has_options):
            return texts
        spec = self._spec
        if spec.prompts:
            return list(spec.prompts)
        task_needs_no_prompt = spec.task and not self._has_object_task
        if spec.fields or spec.columns_have_prompts or task_needs_no_prompt:
            return [""]
        expected_object = parse_object(expected[0]) if expected else None
        if isinstance(expected_object, dict):
            return [f"Answer in JSON with the keys {', '.join(expected_object)}."]
        raise self._make_no_prompt_error(row)

    def _make_no_prompt_error(self, row: Row) -> UserError:
        problem = "it has no prompt. Fill in a prompt column, or give a prompt for all such rows."
        if "prompt" in self._headings_by_role:
            return UserError(problem)
        unused = self._list_unused_headings()
        if unused and not self._has_object_task:
            problem = (
                f"it has no prompt, and no fields are named. To extract {', '.join(unused)} and score them, "
                f'name them as the fields (--fields "{", ".join(unused)}"). Or else give a prompt.'
            )
        return NoQuestionsError(
            f"row {row.number}: {problem} The columns are {', '.join(self._sheet.headings)}. "
            "If one has the prompts, name it with --map prompt=HEADING."
        )

    def _read_true_places(self, row: Row, question: Question) -> list[str] | None:
        """Return the row's boxes and points as one answer, if it gives any, or None if the row is to be left out."""
        cell = self._get_places_cell(row)
        if not self._places_role or (self._places_role == "expected" and cell in (None, "")):
            return []
        read = partial(self._place_reader.read, question=question, stated_size=row.cells.get(STATED_SIZE))
        places = self._parse_value(cell, self._places_role, read)
        return None if places is None else [places]

    def _read_expected(self, row: Row, options: list[str]) -> list[str]:
        """Return the row's right answers. Its fields are returned as an object in JSON."""
        if objects := self._read_expected_objects(row):
            return objects
        answers = self._parse_cell(row, self._answer_role, parse_answers)
        if options:
            return [choices.convert_to_letter(answer, options, self._first_option_index) for answer in answers]
        question = str(self._get_cell(row, "prompt") or self._spec.prompts)
        return answers + right_answers.list_other_readings(self._get_cell(row, "expected"), question)

    def _read_expected_objects(self, row: Row) -> list[str]:
        """Return an object of the row's fields for each way in which their cells can be read, which is mostly one."""
        readings_by_name = {}
        for name, schema in collect_field_schemas(self._spec.fields).items():
            role = FIELD_ROLE_PREFIX + name
            value = self._parse_cell(row, role, partial(_parse_field, schema))
            if value != "":  # A blank cell means that the value is not known.
                readings_by_name[name] = [value, *right_answers.list_other_readings(self._get_cell(row, role), name)]
        if not readings_by_name:
            return []
        combinations = list(itertools.islice(itertools.product(*readings_by_name.values()), _MAX_OBJECT_READINGS))
        combinations.append(tuple(readings[-1] for readings in readings_by_name.values()))
        objects = [dict(zip(readings_by_name, values, strict=True)) for values in combinations]
        return list(dict.fromkeys(json.dumps(fields, ensure_ascii=False, default=str) for fields in objects))

    def _merge_answers(self, answers: list[str]) -> tuple[str, ...]:
        """Return a question's right answers, given those of all its rows."""
        distinct = tuple(dict.fromkeys(answers))
        if len(answers) > 1 and all(parse_places(answer) is not None for answer in answers):
            all_places = [place for answer in distinct for place in json.loads(answer)]
            return (json.dumps(all_places),)
        if self._spec.metric == "vqa":  # It counts how many annotators gave each answer.
            return tuple(answers)
        return distinct


def _has_file(find_file: FileFinder, cell: Any) -> bool:
    """Tell whether a cell holds a picture, or names a file that can be found. Of several, the first decides."""
    try:
        files = [parse_file(file) for file in split_files(cell)[:1]]
        return any(isinstance(file, bytes) or (file and find_file(file).path.is_file()) for file in files)
    except (UserError, OSError):
        return False


def _parse_field(schema: Any, cell: Any) -> Any:
    """Return a field's expected value: a list or object where its cell has one and its schema may, or else text."""
    if isinstance(cell, dict | list) or _may_be_nested(schema):
        value = parse_container(cell)
        if isinstance(value, dict | list):
            return value or ""
    return parse_text(cell)


def _may_be_nested(schema: Any) -> bool:
    """Tell whether a schema may allow a list or an object. One that only refers to another is taken to."""
    if not isinstance(schema, dict):
        return True
    if alternatives := schema.get("anyOf") or schema.get("oneOf"):
        return any(map(_may_be_nested, alternatives))
    types = schema.get("type", "object")
    return "array" in types or "object" in types  # `types` is one name, or a list of them.


def _name_embedded_picture(picture: bytes) -> str:
    """Return the path in the output folder to which a picture from inside a table is written."""
    suffix = _SUFFIXES_BY_FIRST_BYTES.get(picture[:2], "image")
    return f"pictures/{hashlib.sha256(picture).hexdigest()[:12]}.{suffix}"
