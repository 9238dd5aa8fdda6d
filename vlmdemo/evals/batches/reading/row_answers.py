"""Reads a row's options and its right answers, other than boxes and points."""

import itertools
import json
from collections.abc import Sequence
from functools import partial
from string import ascii_uppercase
from typing import Any

from vlmdemo.core.errors import UserError
from vlmdemo.core.fields import collect_field_schemas
from vlmdemo.evals.batches.questions import SEARCH_TASK, BatchSpec
from vlmdemo.evals.batches.reading import choices, right_answers
from vlmdemo.evals.batches.reading.cell_values import (
    parse_answers,
    parse_container,
    parse_text,
    parse_texts,
)
from vlmdemo.evals.batches.reading.decoding import RowError
from vlmdemo.evals.batches.reading.headings import (
    FIELD_ROLE_PREFIX,
    INDEX_ROLES,
    OPTION_LETTERS,
)
from vlmdemo.evals.batches.reading.role_cells import RoleCells
from vlmdemo.evals.batches.reading.sheets import Row
from vlmdemo.evals.batches.reading.true_spans import read_true_spans
from vlmdemo.evals.scoring.places import parse_places
from vlmdemo.evals.spans import decode_spans, encode_spans

_MAX_OBJECT_READINGS = 16
_WITHHELD_ANSWER = "?"  # MMMU's test split has this in every row.


class AnswerReader:
    """Reads the right answers of one table's rows."""

    def __init__(self, cells: RoleCells, spec: BatchSpec) -> None:
        """Decide from the whole column whether the right answers are options' letters, texts or numbers."""
        self.notes: list[str] = []
        self._cells = cells
        self._spec = spec
        self._answer_role = next((role for role in INDEX_ROLES if role in cells.roles), "expected")
        answers_and_options = self._list_answers_with_options()
        self._first_option_index = self._find_first_option_index(answers_and_options)
        self._are_option_texts = choices.are_option_texts(answers_and_options)
        self._are_withheld = all(cells.get(row, "expected") == _WITHHELD_ANSWER for row in cells.sheet.rows)

    def read_options(self, row: Row) -> list[str]:
        """Return the row's options, from a column for each or from one list."""
        texts = [self._cells.parse(row, letter, choices.parse_option_or_hint) for letter in OPTION_LETTERS]
        if not any(texts):
            texts = self._cells.parse(row, "options", parse_texts)
        return choices.clean_options(texts)

    def read_expected(self, row: Row, options: list[str]) -> list[str]:
        """Return the row's right answers. Its fields are returned as an object in JSON."""
        if self._spec.task == SEARCH_TASK:
            return read_true_spans(self._cells, row)
        if objects := self._read_expected_objects(row):
            return objects
        if self._are_withheld:
            return []
        answers = self._cells.parse(row, self._answer_role, parse_answers)
        if options and answers and self._are_option_texts and self._first_option_index is None:
            return [ascii_uppercase[options.index(self._cells.get(row, "expected"))]]
        if options:
            return [choices.convert_to_letter(answer, options, self._first_option_index) for answer in answers]
        question = str(self._cells.get(row, "prompt") or self._spec.prompts)
        return answers + right_answers.list_other_readings(self._cells.get(row, "expected"), question)

    def merge_answers(self, answers: list[str]) -> tuple[str, ...]:
        """Return a question's right answers, given those of all its rows."""
        if answers and self._spec.task == SEARCH_TASK:
            return (encode_spans(decode_spans(answers)),)
        distinct = tuple(dict.fromkeys(answers))
        if len(answers) > 1 and all(parse_places(answer) is not None for answer in answers):
            all_places = [place for answer in distinct for place in json.loads(answer)]
            return (json.dumps(all_places),)
        if self._spec.metric == "vqa":  # It counts how many annotators gave each answer.
            return tuple(answers)
        return distinct

    def _read_expected_objects(self, row: Row) -> list[str]:
        """Return an object of the row's fields for each way in which their cells can be read, which is mostly one."""
        readings_by_name = {}
        for name, schema in collect_field_schemas(self._spec.fields).items():
            role = FIELD_ROLE_PREFIX + name
            value = self._cells.parse(row, role, partial(_parse_field, schema))
            if value != "":  # A blank cell means that the value is not known.
                readings_by_name[name] = [value, *right_answers.list_other_readings(self._cells.get(row, role), name)]
        if not readings_by_name:
            return []
        combinations = list(itertools.islice(itertools.product(*readings_by_name.values()), _MAX_OBJECT_READINGS))
        combinations.append(tuple(readings[-1] for readings in readings_by_name.values()))
        objects = [dict(zip(readings_by_name, values, strict=True)) for values in combinations]
        return list(dict.fromkeys(json.dumps(fields, ensure_ascii=False, default=str) for fields in objects))

    def _list_answers_with_options(self) -> list[tuple[Any, list[str]]]:
        """Return the right answer's cell and the options of each row that has both."""
        answers_and_options = []
        for row in self._cells.sheet.rows if self._cells.roles.keys() & {"A", "options"} else ():
            try:
                options = self.read_options(row)
            except UserError as error:
                raise RowError(row.number, str(error)) from None
            if options and (answer := self._cells.get(row, "expected")):
                answers_and_options.append((answer, options))
        return answers_and_options

    def _find_first_option_index(self, answers_and_options: Sequence[tuple[Any, list[str]]]) -> int | None:
        """Return the number from which the right answers count the options, or None if they do not count them."""
        if self._answer_role in INDEX_ROLES:
            return INDEX_ROLES[self._answer_role]
        first_index = choices.find_first_index(answers_and_options, self._cells.roles, self._spec.controls)
        if first_index is not None:
            self.notes.append(
                f"The right answers are numbers, so they are taken as options counted from {first_index}."
            )
        return first_index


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
