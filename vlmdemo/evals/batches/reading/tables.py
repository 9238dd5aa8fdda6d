"""Turns a table's rows into questions, with notes that say which column was taken for what."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from vlmdemo.core.errors import UserError
from vlmdemo.evals.batches.questions import (
    SEARCH_TASK,
    BatchSpec,
    Question,
    QuestionFile,
    QuestionSet,
    TableError,
    TableReading,
)
from vlmdemo.evals.batches.reading import choices, prompts, right_answers
from vlmdemo.evals.batches.reading.cell_values import (
    parse_phrases,
    parse_text,
)
from vlmdemo.evals.batches.reading.coco import STATED_SIZE, convert_coco, is_coco
from vlmdemo.evals.batches.reading.decoding import RowError
from vlmdemo.evals.batches.reading.file_lookup import FileFinder, make_folder_finder
from vlmdemo.evals.batches.reading.headings import (
    CORNERS,
    NoFileColumnError,
    NoQuestionsError,
    has_heading_for,
)
from vlmdemo.evals.batches.reading.role_cells import RoleCells
from vlmdemo.evals.batches.reading.roles import RolePicker, describe_roles
from vlmdemo.evals.batches.reading.row_answers import AnswerReader
from vlmdemo.evals.batches.reading.row_files import FileReader, has_file
from vlmdemo.evals.batches.reading.sheets import Row, read_sheet, spread_nested_questions
from vlmdemo.evals.batches.reading.true_places import PlaceReader
from vlmdemo.evals.batches.reading.true_spans import spread_sentences
from vlmdemo.evals.scoring.objects import parse_object
from vlmdemo.evals.spans import NO_SPANS
from vlmdemo.families.request import TASKS_WITH_OBJECT

_MAX_TABLE_BYTES = 2e9


def read_table(
    table: Path, spec: BatchSpec, find_file: FileFinder | None = None, max_bytes: float = _MAX_TABLE_BYTES
) -> QuestionSet:
    """Return a table's questions, or raise a TableError.

    Without `find_file`, the paths in it are relative to the spec's folder of files, or else to its own folder.
    """
    find_file = find_file or make_folder_finder(spec.files or table.parent)
    reading = None
    try:
        sheet = spread_nested_questions(read_sheet(table, spec, max_bytes))
        if spec.task == SEARCH_TASK:
            sheet = spread_sentences(sheet)
        elif is_coco(sheet):
            sheet = convert_coco(sheet)
            spec = replace(spec, task=spec.task or "detect", label_format=spec.label_format or "xywh/pixels")
        picker = RolePicker(sheet, spec, has_file=partial(has_file, find_file))
        open_choices: set[str] = set()  # Like the roles, it is filled as far as the reading gets.
        reading = TableReading(sheet.headings, picker.roles, sheet.encoding, sheet.sample_line, open_choices)
        picker.assign_all()
        questions, notes = _TableReader(
            table.name, RoleCells(sheet, picker.roles), spec, find_file, open_choices
        ).read()
        return QuestionSet(questions, notes, reading)
    except UserError as error:
        # The messages of this package begin with a verb or with "row N", so that they can follow the table's name.
        separator = ", " if str(error).startswith("row ") else " "
        message = f"{table.name}{separator}{error}"
        if isinstance(error, NoFileColumnError):
            message += f" Name another with {spec.controls.name_role('file')}."
        if isinstance(error, TableError):
            raise type(error)(message, reading or error.table) from None
        raise TableError(message, reading) from None


class _TableReader:
    """Puts each row's files, prompt and right answers together as questions."""

    def __init__(
        self, table_name: str, cells: RoleCells, spec: BatchSpec, find_file: FileFinder, open_choices: set[str]
    ) -> None:
        """Decide how the sheet's pictures and right answers are given. What it leaves open goes into `open_choices`."""
        self._table_name = table_name
        self._cells = cells
        self._spec = spec
        self._open_choices = open_choices
        self._has_object_task = spec.task in TASKS_WITH_OBJECT
        self._has_system_turns = False
        self._files = FileReader(table_name, cells, spec.task, find_file)
        self._answers = AnswerReader(cells, spec)
        self._places_role = self._choose_places_role()
        if self._places_role and not spec.label_format:
            open_choices.add("label_format")
        place_cells = [(row, self._get_places_cell(row)) for row in cells.sheet.rows] if self._places_role else []
        self._place_reader = PlaceReader(spec, place_cells, cells.roles.get("places"))

    def read(self) -> tuple[list[Question], list[str]]:
        """Return the questions, and sentences that tell the user how the table was understood."""
        questions, yes_and_no_notes = right_answers.convert_to_yes_and_no(self._read_questions())
        self._place_reader.refuse_two_readings()
        questions, date_notes = right_answers.settle_date_order(questions, self._cells, self._spec)
        if date_notes and not all(question.date_order for question in questions):
            self._open_choices.add("date_order")

        roles_in_words = describe_roles(self._cells.roles, self._spec.task)
        notes = [f"From {self._table_name}, it takes {roles_in_words}.", *self._cells.sheet.notes]
        if unused := self._cells.list_unused_headings():
            notes.append(f"Columns not used: {', '.join(unused)}.")
        place_headings = [heading for heading in unused if has_heading_for("places", [heading])]
        if place_headings and not self._has_object_task:
            notes.append(f"To score against “{place_headings[0]}”, give {self._spec.controls.place_tasks}.")
        notes += [*self._files.notes, *self._answers.notes, *self._place_reader.notes]
        if self._has_system_turns:
            system = self._spec.controls.system
            notes.append(f"The conversations' system turns are not sent. To send one, give it as {system}.")
        return questions, [*notes, *yes_and_no_notes, *date_notes]

    def _read_questions(self) -> list[Question]:
        """Return the questions. Rows that ask the same thing become one, to which each adds a right answer or a box."""
        answers_by_question: dict[Question, list[str]] = {}
        for row in self._cells.sheet.rows:
            try:
                for question in self._read_row(row):
                    without_answers = replace(question, expected=())
                    answers = answers_by_question.setdefault(without_answers, [])
                    answers.extend(question.expected)
                    if question.is_search and answers and (answers[0] == NO_SPANS) != (answers[-1] == NO_SPANS):
                        raise UserError("it contradicts an earlier row: one gives a span, and the other none.")
            except TableError:
                raise
            except UserError as error:
                raise RowError(row.number, str(error)) from None
        if not answers_by_question:
            if self._files.fileless_row_numbers:
                control = self._spec.controls.name_role("file")
                raise UserError(f"names no file in any row. Name the column of the files with {control}.")
            raise UserError(" ".join(["has no rows under its header that can be asked.", *self._place_reader.notes]))
        return [
            replace(question, expected=self._answers.merge_answers(answers))
            for question, answers in answers_by_question.items()
        ]

    def _choose_places_role(self) -> str | None:
        """Return the role of the column that has the true boxes or points, or of the first such column."""
        roles = [role for role in (*CORNERS, "places") if role in self._cells.roles]
        if roles:
            return roles[0]
        if self._has_object_task and self._spec.task not in ("count", SEARCH_TASK) and "expected" in self._cells.roles:
            return "expected"
        if self._spec.label_format:
            controls = self._spec.controls
            raise UserError(
                f"has no true boxes or points for {controls.name_label_format()} to describe. "
                f"Give {controls.place_tasks}, and if need be {controls.name_role('places')}."
            )
        return None

    def _get_places_cell(self, row: Row) -> Any:
        if self._places_role in CORNERS:
            return [self._cells.get(row, corner) for corner in CORNERS]
        return self._cells.get(row, self._places_role or "")

    def _read_row(self, row: Row) -> Iterator[Question]:
        """Yield a row's questions. It has several if it holds a conversation or phrases, or takes several prompts."""
        if self._is_blank(row):
            return
        file_cells = self._files.list_file_cells(row)
        if "conversation" in self._cells.roles:
            yield from self._read_conversation(row, [cell for cell in file_cells if cell])
            return
        about_files = self._files.start_question(row, file_cells)
        if not about_files:
            return
        true_places = self._read_true_places(row, about_files)
        if true_places is None:
            return
        options = self._answers.read_options(row)
        answers = true_places or self._answers.read_expected(row, options)
        hint = self._cells.parse(row, "hint", choices.parse_option_or_hint)
        unit = self._cells.parse(row, "unit", parse_text)
        decimal_places = self._cells.parse(row, "precision", parse_text)
        is_filled = [bool(cell) for cell in file_cells]
        for prompt in self._read_prompts(row, answers, is_filled, has_options=bool(options)):
            if options:
                prompt = choices.build_multiple_choice_prompt(hint, prompt, options)
            else:
                prompt = prompts.add_answer_form(prompt, unit, decimal_places)
            question = replace(about_files, prompt=prompt, expected=tuple(answers), options=tuple(options))
            if missing := prompts.find_missing_file(f"{self._cells.get(row, 'prompt')} {options}", is_filled):
                problem = f"{self._table_name}, row {row.number}: it speaks of {missing}, and has no such file."
                question = replace(question, more_files=(*question.more_files, QuestionFile(missing, None, problem)))
            elif question.more_files:
                question = replace(question, prompt=prompts.place_files(prompt, is_filled))
            yield question

    def _read_conversation(self, row: Row, file_cells: Sequence[Any]) -> Iterator[Question]:
        conversation = self._cells.parse(row, "conversation", partial(prompts.parse_conversation, row_files=file_cells))
        self._has_system_turns |= conversation.has_system_turn
        for exchange in conversation.exchanges:
            about_files = self._files.start_question(row, exchange.files)
            if not about_files:
                return
            yield replace(about_files, prompt=exchange.prompt, expected=exchange.expected)

    def _is_blank(self, row: Row) -> bool:
        """Tell whether the row has nothing to ask about. A region or a span alone does not make a question."""
        cells = [self._cells.get(row, role) for role in self._cells.roles if role not in ("region", "span")]
        return not any(cell and str(cell).strip() for cell in cells)

    def _read_prompts(self, row: Row, expected: list[str], is_filled: list[bool], has_options: bool) -> list[str]:
        """Return the row's own prompt or phrases, or else what stands in for them."""
        if self._places_role:
            texts = self._cells.parse(row, "prompt", parse_phrases)
        else:
            texts = [self._cells.parse(row, "prompt", parse_text)]
        has_own_prompt = any(texts)
        if sum(is_filled) == 1:
            texts = [prompts.place_files(text, is_filled) for text in texts]
        if any(texts) or (has_own_prompt and has_options):
            return texts
        spec = self._spec
        if spec.prompts:
            return list(spec.prompts)
        task_needs_no_prompt = spec.task and not self._has_object_task
        is_asked_in_picture = has_options and "prompt" not in self._cells.roles  # As in MMMU-Pro's vision setting.
        if spec.fields or spec.columns_have_prompts or task_needs_no_prompt or is_asked_in_picture:
            return [""]
        expected_object = parse_object(expected[0]) if expected else None
        if isinstance(expected_object, dict):
            return [f"Answer in JSON with the keys {', '.join(expected_object)}."]
        raise self._make_no_prompt_error(row)

    def _make_no_prompt_error(self, row: Row) -> UserError:
        problem = "it has no prompt. Fill in a prompt column, or give a prompt for all such rows."
        if "prompt" in self._cells.roles:
            return UserError(problem)
        unused = self._cells.list_unused_headings()
        if unused and not self._has_object_task:
            problem = (
                f"it has no prompt, and no fields are named. To extract {', '.join(unused)} and score them, "
                f"name them as the fields ({self._spec.controls.name_fields(unused)}). Or else give a prompt."
            )
        return NoQuestionsError(
            f"row {row.number}: {problem} The columns are {', '.join(self._cells.sheet.headings)}. "
            f"If one has the prompts, name it with {self._spec.controls.name_role('prompt')}."
        )

    def _read_true_places(self, row: Row, question: Question) -> list[str] | None:
        """Return the row's boxes and points as one answer, if it gives any, or None if the row is to be left out."""
        cell = self._get_places_cell(row)
        if not self._places_role or (self._places_role == "expected" and cell in (None, "")):
            return []
        if question.more_files and self._spec.task != "count":
            raise UserError(
                f"it has true boxes or points and {len(question.files)} files, and does not say which they are in. "
                "Give each file a row of its own."
            )
        read = partial(self._place_reader.read, question=question, stated_size=row.cells.get(STATED_SIZE))
        places = self._cells.parse_value(cell, self._places_role, read)
        return None if places is None else [places]
