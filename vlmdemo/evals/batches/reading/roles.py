"""Decides which role each of a table's columns has. The user's choices come first, and then the headings and cells.

Each error's message can follow the table's name.
"""

import mimetypes
import re
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from typing import Any

from vlmdemo.core.errors import UserError
from vlmdemo.core.fields import list_field_names
from vlmdemo.evals.batches.questions import SEARCH_TASK, BatchSpec
from vlmdemo.evals.batches.reading.cell_values import parse_answers, parse_container, split_files
from vlmdemo.evals.batches.reading.headings import (
    CORNERS,
    FIELD_ROLE_PREFIX,
    FILE_ROLES,
    HEADINGS_BY_ROLE,
    INDEX_ROLES,
    NUMBERED_FILE_HEADING,
    OPTION_LETTERS,
    ROLE_TITLES,
    make_no_header_error,
    normalize_heading,
)
from vlmdemo.evals.batches.reading.sheets import Sheet
from vlmdemo.evals.batches.reading.true_spans import SPAN_ROLES, TRUE_SPAN_HEADINGS, are_span_columns_true, has_spans
from vlmdemo.families.request import TASKS_WITH_OBJECT

# Beside boxes, these name what is to be found.
_OBJECT_HEADINGS = ("object", "class", "category", "label", "phrase", "expression", "sentence", "sentences", "sent")
_EVENT_HEADINGS = ("event", "action", "thing", "caption", "description", *_OBJECT_HEADINGS, "text")  # For a search.
_MIN_MISSPELLING_SIMILARITY = 0.75
_ROWS_TRIED_FOR_FILES = 20

# The normalized heading of one option, such as a0, option_1 or choice_b. The groups are its name and its place.
_OPTION_HEADING = re.compile(r"(a(?=\d)|option|choice|opt)([\da-j])")
# Two numbers in a row, as in "40,100", "2; 4.5" or "10 20", or in a printed list: ['40', '100']
_ADJACENT_NUMBERS = re.compile(r"\d'?(?:\s*+[,;]\s*+|\s++)'?\d")
# A time in a clip: 75.5 or 1:15.5
_TIME = re.compile(r"(?:\d++:){0,2}\d++(?:\.\d++)?")


class RolePicker:
    """Hands out a table's headings to roles, first come, first served. No heading gets two roles."""

    def __init__(self, sheet: Sheet, spec: BatchSpec, has_file: Callable[[Any], bool]) -> None:
        """`has_file` tells whether a cell holds a picture, or names a file that can be found."""
        self.roles: dict[str, str] = {}  # After an error, these are the roles that were settled before it.
        self._sheet = sheet
        self._spec = spec
        self._has_file = has_file
        self._free_headings = list(sheet.headings)
        self._closed_roles: set[str] = set()  # The user gave these no column.

    def assign_all(self) -> None:
        """Fill `roles` with the heading of each role that the table has."""
        self._assign_chosen()
        self._assign_files()
        if self._spec.task == SEARCH_TASK:
            self._assign_for_search()
            return
        self._assign("conversation", is_suitable=self._holds_lists)
        self._assign("conversation", ["ground_truth"], is_suitable=self._holds_donut_questions)
        if not self.roles.keys() & {"file", "conversation"}:
            raise make_no_header_error(self._sheet.headings)

        # The fields choose before the roles' synonyms do, since a field may be called "label" or "question".
        self._assign("prompt", ["prompt"])
        self._assign("expected", ["expected"])
        for name in list_field_names(self._spec.fields):
            self._assign(FIELD_ROLE_PREFIX + name, [name])
        has_places = self._assign_places()
        self._assign_answer_form()
        self._assign("prompt")
        if has_places:
            self._assign("prompt", _OBJECT_HEADINGS)
        has_fields = any(role.startswith(FIELD_ROLE_PREFIX) for role in self.roles)
        if not has_places and not has_fields:  # Places and fields are the right answer themselves.
            self._assign_expected()

        self._assign_options()
        self._assign_parts_of_file()
        self._assign(self._choose_role_of_text_column(), ["text"])
        if self._is_open("expected"):
            _refuse_misspelt_expected(self._free_headings)

    def _assign_chosen(self) -> None:
        for name, chosen_heading in self._spec.roles.items():
            role = _parse_role(name, list_field_names(self._spec.fields))
            if not chosen_heading:
                self._closed_roles.add(role)
                continue
            headings = self._sheet.headings
            matching = [chosen_heading] if chosen_heading in headings else _match_headings(headings, [chosen_heading])
            if not matching:
                raise UserError(f"has no column {chosen_heading!r}. Its columns are {', '.join(headings)}.")
            if matching[0] not in self._free_headings or role in self.roles:
                raise UserError(f"cannot have {matching[0]!r} as {role}: a column has one role, and a role one column.")
            self._give(role, matching[0])
        if self.roles.keys() & INDEX_ROLES:
            self._closed_roles.add("expected")

    def _assign_files(self) -> None:
        """Give the file role to the candidate column that leads to the most files, or to the first in a tie."""
        numbered = _list_series(self._free_headings, NUMBERED_FILE_HEADING)
        candidates = _match_headings(self._free_headings, HEADINGS_BY_ROLE["file"]) + numbered[:1]
        if candidates and self._is_open("file"):
            self._give("file", max(candidates, key=self._count_files) if len(candidates) > 1 else candidates[0])
        if "file" in self.roles:
            # With `image` as the file, `image_2` is a second one only if it does hold files.
            is_series = bool(NUMBERED_FILE_HEADING.fullmatch(normalize_heading(self.roles["file"])))
            further = [heading for heading in numbered if heading in self._free_headings]
            if is_series or any(map(self._count_files, further)):
                for role, heading in zip(FILE_ROLES[1:], further, strict=False):
                    self._assign(role, [heading])
            # In a file that mixes pictures and clips, each row fills only one of these columns.
            self._assign("file2", ["image", "images", "video", "videos"], is_suitable=self._fills_gaps_in_files)

    def _fills_gaps_in_files(self, heading: str) -> bool:
        rows = [row for row in self._sheet.rows if split_files(row.cells.get(heading))]
        return bool(rows) and not any(split_files(row.cells.get(self.roles["file"])) for row in rows)

    def _count_files(self, heading: str) -> int:
        return sum(map(self._has_file, self._list_cells(heading)[:_ROWS_TRIED_FOR_FILES]))

    def _assign_for_search(self) -> None:
        """Assign the columns that name what is to be found, and that say when it shows."""
        if "file" not in self.roles:
            raise make_no_header_error(self._sheet.headings)
        self._assign("expected", ["expected", *TRUE_SPAN_HEADINGS], is_suitable=self._is_filled)
        # A `label` may well name the thing, and an `answer` may belong to another question.
        self._assign("expected", is_suitable=lambda heading: any(map(has_spans, self._list_cells(heading))))
        self._assign("prompt", [*HEADINGS_BY_ROLE["prompt"], *_EVENT_HEADINGS])
        if "expected" in self.roles:
            self._assign_parts_of_file()
            return
        self._assign("region", is_suitable=self._holds_adjacent_numbers)
        if not self.roles.keys() & set(SPAN_ROLES):
            self._assign("span")
        if "span" not in self.roles:
            self._assign("start")
            self._assign("end")
        if not self.roles.keys() & set(SPAN_ROLES):
            self._assign("expected", is_suitable=self._is_filled)  # Its rows then report what cannot be read.
        if self._is_open("expected"):
            _refuse_misspelt_expected([heading for heading in self._free_headings if self._is_filled(heading)])

    def _assign_places(self) -> bool:
        """Assign the columns of the true boxes or points, and return whether there are any."""
        if self._spec.task in TASKS_WITH_OBJECT:
            if "xmin" not in self.roles:
                self._assign("places")
            if self._has_all(CORNERS):
                self._assign_by_own_name(CORNERS)
        if not self.roles.keys() & {"places", *CORNERS}:
            return False
        if self._spec.task not in TASKS_WITH_OBJECT:
            raise UserError(f"has true boxes or points, which need a task. Give {self._spec.controls.place_tasks}.")
        # RefCOCO is published for describing a box, with one question for all rows and the phrases under `answer`.
        questions = {str(cell) for heading in self._match_free(["question"]) for cell in self._list_cells(heading)}
        if len(questions) == 1 and self._spec.task != "count":
            self._assign("prompt", ["answer"], is_suitable=self._holds_phrases)
        return True

    def _assign_expected(self) -> None:
        """Assign the right answer's column. Raise an error if another could be it too, and says something else."""
        if not self._is_open("expected"):
            return
        self._assign("expected")
        if "expected" not in self.roles:
            # A fine-tuning file, which lists `images`, has the answer here. Elsewhere, this is a model's old one.
            if self.roles.get("file") in ("images", "videos"):
                self._assign("expected", ["output", "response"])
            return
        heading = self.roles["expected"]
        for rival in self._match_free(HEADINGS_BY_ROLE["expected"]):
            for row in self._sheet.rows:
                if _contradicts(row.cells.get(rival), row.cells.get(heading)):
                    del self.roles["expected"]  # It is not settled after all.
                    ways = [self._spec.controls.name_role("expected", each) for each in (heading, rival)]
                    raise UserError(
                        f"has two columns that could be the right answer, and they differ in row {row.number}. "
                        f"Choose {' or '.join(ways)}."
                    )

    def _assign_answer_form(self) -> None:
        """Assign MathVista's columns that say how to write the answer. Its `query` is the question with all of that."""
        if not self._has_all(["unit", "precision"]):
            return
        self._assign("prompt", ["query"], is_suitable=lambda heading: bool(self._list_cells(heading)))
        if normalize_heading(self.roles.get("prompt", "")) != "query":
            self._assign_by_own_name(["unit", "precision"])

    def _assign_options(self) -> None:
        if "options" not in self.roles:
            series = _list_series(self._free_headings, _OPTION_HEADING)
            if self._has_all(["A", "B"]):
                self._assign_by_own_name(OPTION_LETTERS)
            elif len(series) > 1 and "A" not in self.roles:
                for letter, heading in zip(OPTION_LETTERS, series, strict=False):
                    self._assign(letter, [heading])
        if "A" not in self.roles:
            self._assign("options")
        if self.roles.keys() & {"A", "options"}:
            self._assign("hint")

    def _assign_parts_of_file(self) -> None:
        self._assign("page")
        for role in ("region", "span"):  # A column called "region" that holds "Europe" is left unused.
            self._assign(role, is_suitable=self._holds_adjacent_numbers)
        has_both_ends = all(role in self.roles or self._match_free(HEADINGS_BY_ROLE[role]) for role in ("start", "end"))
        if has_both_ends and "span" not in self.roles and self._names_clips():
            for role in ("start", "end"):
                self._assign(role, is_suitable=self._holds_times)

    def _choose_role_of_text_column(self) -> str:
        """Return the role for a column called `text`.

        In LLaVA's and POPE's tables it is the question, and POPE has the answer under `label`. In a Hugging Face
        imagefolder, whose file column is `file_name`, it is the caption. For a task such as reading, it is the result.
        """
        task = self._spec.task
        if "prompt" in self.roles or (task and task not in TASKS_WITH_OBJECT):
            return "expected"
        if normalize_heading(self.roles.get("expected", "")) == "label":
            return "prompt"
        is_imagefolder = normalize_heading(self.roles.get("file", "")) == "filename" and not task
        return "expected" if self._spec.prompts or is_imagefolder else "prompt"

    def _assign(
        self, role: str, names: Sequence[str] | None = None, is_suitable: Callable[[str], bool] = lambda _: True
    ) -> None:
        """If the role is open, give it the first of these names that is a free and suitable heading.

        The names default to those that `HEADINGS_BY_ROLE` lists for the role.
        """
        for name in names or HEADINGS_BY_ROLE[role]:
            if not self._is_open(role):
                return
            matching = list(filter(is_suitable, self._match_free([name])))
            if len(matching) > 1:
                raise UserError(f"has two columns that mean {role!r}. Remove or rename one.")
            if matching:
                self._give(role, matching[0])

    def _assign_by_own_name(self, roles: Sequence[str]) -> None:
        for role in roles:
            self._assign(role, [role])

    def _give(self, role: str, heading: str) -> None:
        self.roles[role] = heading
        self._free_headings.remove(heading)

    def _is_open(self, role: str) -> bool:
        return role not in self.roles and role not in self._closed_roles

    def _match_free(self, names: Sequence[str]) -> list[str]:
        return _match_headings(self._free_headings, names)

    def _has_all(self, names: Sequence[str]) -> bool:
        """Tell whether each of these names is a heading that is still free."""
        return all(self._match_free([name]) for name in names)

    def _list_cells(self, heading: str) -> list[Any]:
        """Return the column's cells that are not blank."""
        return [row.cells[heading] for row in self._sheet.rows if row.cells.get(heading)]

    def _is_filled(self, heading: str) -> bool:
        return any(row.cells.get(heading) not in (None, "") for row in self._sheet.rows)

    def _holds_lists(self, heading: str) -> bool:
        return any(isinstance(parse_container(cell), list) for cell in self._list_cells(heading))

    def _holds_phrases(self, heading: str) -> bool:
        return self._holds_lists(heading) or len(set(map(str, self._list_cells(heading)))) > 1

    def _holds_donut_questions(self, heading: str) -> bool:
        return any("gt_parses" in text and "question" in text for text in map(str, self._list_cells(heading)[:1]))

    def _holds_adjacent_numbers(self, heading: str) -> bool:
        return any(_ADJACENT_NUMBERS.search(str(cell)) for cell in self._list_cells(heading))

    def _holds_times(self, heading: str) -> bool:
        return all(_TIME.fullmatch(str(cell).strip()) for cell in self._list_cells(heading))

    def _names_clips(self) -> bool:
        heading = self.roles.get("file", "")
        names = (cell for cell in self._list_cells(heading)[:_ROWS_TRIED_FOR_FILES] if isinstance(cell, str))
        media_types = (mimetypes.guess_type(name)[0] or "" for name in names)
        return "video" in heading.lower() or any(media_type.startswith("video/") for media_type in media_types)


def describe_roles(headings_by_role: dict[str, str], task: str | None) -> str:
    """Return words such as: “image” for the file; “question” for the prompt; A, B for the options."""
    meanings = {
        "file": "the file",
        "prompt": "the prompt",
        "expected": "the right answer",
        "index0": "the right option, counted from 0",
        "index1": "the right option, counted from 1",
        "places": "the true places",
    }
    phrases = [f"“{heading}” for {meanings[role]}" for role, heading in headings_by_role.items() if role in meanings]
    roles_by_meaning = {
        "further files": FILE_ROLES[1:],
        "the expected fields": [role for role in headings_by_role if role.startswith(FIELD_ROLE_PREFIX)],
        "the true boxes": CORNERS,
        "the options, which go into the prompt": [*OPTION_LETTERS, "options", "hint"],
        "the form of the answer, which goes into the prompt": ["unit", "precision"],
        "questions and answers, each asked alone": ["conversation"],
        "the part of the file": ["page", "region", "span", "start", "end"],
    }
    if are_span_columns_true(headings_by_role, task):
        roles_by_meaning |= {"the part of the file": ["page", "region"], "the true spans": SPAN_ROLES}
    for meaning, roles in roles_by_meaning.items():
        headings = [heading for role, heading in headings_by_role.items() if role in roles]
        if headings:
            phrases.append(f"{', '.join(headings)} for {meaning}")
    return "; ".join(phrases)


def _parse_role(name: str, field_names: Sequence[str]) -> str:
    """Return the role that the user means: by its own name, a field's name, or one of the role's usual headings."""
    field_roles = [FIELD_ROLE_PREFIX + field for field in field_names]
    roles = [*HEADINGS_BY_ROLE, *FILE_ROLES, *INDEX_ROLES, *CORNERS, *OPTION_LETTERS, *field_roles]
    meanings = [(role, role) for role in roles] + list(zip(field_names, field_roles, strict=True))
    meanings += [(heading, role) for role, headings in HEADINGS_BY_ROLE.items() for heading in headings]
    for spelling, role in meanings:
        if normalize_heading(spelling) == normalize_heading(name):
            return role
    raise UserError(
        f"cannot have a column as {name!r}, which is no role. The roles are {', '.join(ROLE_TITLES)}, "
        f"{', '.join(CORNERS)}, an option's letter, and the name of one of the fields."
    )


def _match_headings(headings: Sequence[str], names: Iterable[str]) -> list[str]:
    """Return the headings that are one of these names, in the order of the names."""
    return [heading for name in names for heading in headings if normalize_heading(heading) == normalize_heading(name)]


def _list_series(headings: Sequence[str], pattern: re.Pattern[str]) -> list[str]:
    """Return the first series of headings such as a0, a1 and a2, in order. The pattern's groups are name and place."""
    matches = {heading: match for heading in headings if (match := pattern.fullmatch(normalize_heading(heading)))}
    name = next((match[1] for match in matches.values()), "")
    series = [heading for heading, match in matches.items() if match[1] == name]
    return sorted(series, key=lambda heading: matches[heading][2].zfill(2))


def _contradicts(rival_cell: Any, cell: Any) -> bool:
    """Tell whether the rival cell has right answers, none of which is in the other cell."""
    try:
        rival_answers, answers = ({answer.casefold() for answer in parse_answers(each)} for each in (rival_cell, cell))
    except UserError:
        return False  # If that cell is used, its row reports the problem.
    return bool(rival_answers) and not rival_answers & answers


def _refuse_misspelt_expected(headings: Sequence[str]) -> None:
    for heading in headings:
        if get_close_matches(heading.lower(), ["expected"], cutoff=_MIN_MISSPELLING_SIMILARITY):
            raise UserError(f"has a column {heading!r}, and none named expected. Rename it.")
