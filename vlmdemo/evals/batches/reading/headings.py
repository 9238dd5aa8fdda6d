"""Decides from a table's headings what each of its columns holds.

What a column holds is called its *role*. A role is one of:

- a key of `HEADINGS_BY_ROLE`, such as "file" or "expected";
- one of the `CORNERS` of a ground-truth box;
- one of the `OPTION_LETTERS` of a multiple-choice question;
- "field " and the name of a field to extract, such as "field total".
"""

import re
from collections.abc import Sequence
from difflib import get_close_matches

from vlmdemo.core.errors import UserError

# These cover the layouts in which benchmarks are published. Where a table has several for one role, the first wins.
HEADINGS_BY_ROLE = {
    "file": (
        "file",
        "files",
        "file_name",
        "file_path",
        "decoded_image",
        "image",
        "path",
        "image_path",
        "imgname",
        "image_name",
        "img",
        "image_id",
    ),
    "prompt": ("prompt", "prompts", "question", "query", "instruction"),
    "expected": (
        "expected",
        "expected_answer",
        "answer",
        "answers",
        "label",
        "labels",
        "ground_truth",
        "gt",
        "gt_answer",
        "correct_answer",
        "target",
    ),
    "places": ("boxes", "box", "bbox", "bboxes", "points", "point"),  # The ground-truth boxes or points.
    "options": ("options", "choices"),
    "hint": ("hint",),
    "conversation": ("conversations",),
    "page": ("page",),
    "region": ("region",),
    "span": ("span",),
}
CORNERS = ("xmin", "ymin", "xmax", "ymax")
OPTION_LETTERS = tuple("ABCDEFGHIJ")
FIELD_ROLE_PREFIX = "field "
# The roles that a menu offers besides the fields, each with its meaning.
ROLE_TITLES = {
    "file": "File",
    "file2": "Second file",
    "prompt": "Prompt",
    "expected": "Right answer",
    "places": "True boxes or points",
    "options": "Options",
    "hint": "Hint",
    "conversation": "Conversation",
    "page": "Page",
    "region": "Region",
    "span": "Span",
    "start": "Start of the span",
    "end": "End of the span",
}
HEADER_SEARCH_ROWS = 50  # A title may stand above the header, which is looked for in this many rows.

_OBJECT_HEADINGS = ("object", "class", "category", "label")  # Beside boxes, these name what is to be found.
_MIN_MISSPELLING_SIMILARITY = 0.75
_MAX_HEADINGS_IN_ERROR = 30
_MAX_HEADING_LENGTH_IN_ERROR = 40


def score_as_header(cells: Sequence[object]) -> int:
    """Return how much a row looks like the header.

    That is the number of main roles whose headings it has, or 0 if it has no heading for the file.
    """
    headings = {_normalize(cell) for cell in cells}
    named_roles = [
        role
        for role in ("file", "prompt", "expected", "page")
        if any(_normalize(name) in headings for name in HEADINGS_BY_ROLE[role])
    ]
    return len(named_roles) if "file" in named_roles else 0


def assign_roles(
    headings: Sequence[str], field_names: Sequence[str], has_prompts: bool, has_object_task: bool
) -> dict[str, str]:
    """Return the heading for each role that the table fills. No heading gets two roles.

    `has_prompts` says that the user gave prompts apart from the table. `has_object_task` says that the task is about
    a named object, such as detecting it, so that the table may hold boxes or points.
    """
    picker = _HeadingPicker(headings)
    picker.assign("file")
    if "file" not in picker.roles:
        raise make_no_header_error(headings)

    # The fields choose before the roles' synonyms do, since a field may be called "label" or "question".
    picker.assign("prompt", ["prompt"])
    picker.assign("expected", ["expected"])
    for name in field_names:
        picker.assign(FIELD_ROLE_PREFIX + name, [name])
    picker.assign("prompt")

    if has_object_task:
        picker.assign("places")
        if picker.has_all(CORNERS):
            picker.assign_by_own_name(CORNERS)
    has_places = bool(picker.roles.keys() & {"places", *CORNERS})
    has_fields = any(role.startswith(FIELD_ROLE_PREFIX) for role in picker.roles)
    if has_places:
        picker.assign("prompt", _OBJECT_HEADINGS)
    if not has_places and not has_fields:  # Places and fields are the right answer themselves.
        picker.assign("expected")

    if picker.has_all(["A", "B"]):
        picker.assign_by_own_name(OPTION_LETTERS)
    for role in ("conversation", "page", "region", "span"):
        picker.assign(role)
    if "A" not in picker.roles:
        picker.assign("options")
    if picker.roles.keys() & {"A", "options"}:
        picker.assign("hint")

    picker.assign(_choose_role_of_text_column(picker.roles, has_prompts), ["text"])
    if "expected" not in picker.roles:
        _refuse_misspelt_expected(picker.unassigned)
    return picker.roles


def make_no_header_error(headings: Sequence[object]) -> UserError:
    """Return the error for a table without a file column. Its message follows the table's name."""
    names = [str(heading)[:_MAX_HEADING_LENGTH_IN_ERROR] for heading in headings if str(heading).strip()]
    contents = f"Its columns are {', '.join(names[:_MAX_HEADINGS_IN_ERROR])}" if names else "It is empty"
    return UserError(
        f"has no header row with a column for the file. {contents}. "
        f"For the file, it takes {', '.join(HEADINGS_BY_ROLE['file'])}. "
        f"For the prompt, it takes {', '.join(HEADINGS_BY_ROLE['prompt'])}."
    )


class _HeadingPicker:
    """Hands out a table's headings to roles, first come, first served."""

    def __init__(self, headings: Sequence[str]) -> None:
        self.unassigned = list(headings)
        self.roles: dict[str, str] = {}

    def assign(self, role: str, names: Sequence[str] | None = None) -> None:
        """If the role has no heading yet, give it the first of these names that is free.

        The names default to those that `HEADINGS_BY_ROLE` lists for the role.
        """
        if role in self.roles:
            return
        for name in names or HEADINGS_BY_ROLE[role]:
            matching = [heading for heading in self.unassigned if _normalize(heading) == _normalize(name)]
            if len(matching) > 1:
                raise UserError(f"has two columns that mean {role!r}. Remove or rename one.")
            if matching:
                self.roles[role] = matching[0]
                self.unassigned.remove(matching[0])
                return

    def assign_by_own_name(self, roles: Sequence[str]) -> None:
        """Give each role the heading of the same name."""
        for role in roles:
            self.assign(role, [role])

    def has_all(self, names: Sequence[str]) -> bool:
        """Tell whether each of these names is a heading that is still free."""
        free = {_normalize(heading) for heading in self.unassigned}
        return all(_normalize(name) in free for name in names)


def _choose_role_of_text_column(roles: dict[str, str], has_prompts: bool) -> str:
    """Return the role for a column called `text`.

    In LLaVA's and POPE's tables it is the question, and POPE has the answer under `label`. In a Hugging Face
    imagefolder, whose file column is `file_name`, it is the caption.
    """
    if "prompt" in roles:
        return "expected"
    if _normalize(roles.get("expected", "")) == "label":
        return "prompt"
    is_imagefolder = _normalize(roles["file"]) == "filename"
    return "expected" if has_prompts or is_imagefolder else "prompt"


def _refuse_misspelt_expected(headings: Sequence[str]) -> None:
    for heading in headings:
        if get_close_matches(heading.lower(), ["expected"], cutoff=_MIN_MISSPELLING_SIMILARITY):
            raise UserError(f"has a column {heading!r}, and none named expected. Rename it.")


def _normalize(heading: object) -> str:
    """Keep only a heading's letters and digits, in lower case, so that "File Name" equals "file_name"."""
    return re.sub(r"[\W_]", "", str(heading)).casefold()
