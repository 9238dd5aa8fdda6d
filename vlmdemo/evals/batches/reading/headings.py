"""Which of a table's columns is taken for what. These names cover the layouts in which benchmarks are published."""

import re
from collections.abc import Sequence
from difflib import get_close_matches

from vlmdemo.core.errors import UserError

# Where a table has several names for one thing, the first wins.
NAMES = {
    "file": (
        *("file", "files", "file_name", "file_path", "decoded_image", "image", "path", "image_path", "imgname"),
        *("image_name", "img", "image_id"),
    ),
    "prompt": ("prompt", "prompts", "question", "query", "instruction"),
    "expected": (
        *("expected", "expected_answer", "answer", "answers", "label", "labels", "ground_truth", "gt", "gt_answer"),
        *("correct_answer", "target"),
    ),
    "places": ("boxes", "box", "bbox", "bboxes", "points", "point"),
    "options": ("options", "choices"),
    "hint": ("hint",),
    "conversation": ("conversations",),
    "page": ("page",),
    "region": ("region",),
    "span": ("span",),
}
CORNERS = ("xmin", "ymin", "xmax", "ymax")
LETTERS = "ABCDEFGHIJ"
_OBJECT = ("object", "class", "category", "label")  # what is to be found, beside its boxes


def bare(heading: object) -> str:
    return re.sub(r"[\W_]", "", str(heading)).casefold()


def known(headings: Sequence[object]) -> int:
    """How much a row looks like the header: 0 without a file column."""
    given = set(map(bare, headings))
    found = {role for role in ("file", "prompt", "expected", "page") if given & set(map(bare, NAMES[role]))}
    return len(found) if "file" in found else 0


def roles(headings: Sequence[str], fields: Sequence[str], has_prompts: bool, has_task: bool) -> dict[str, str]:
    """Headings by what they hold: a key of `NAMES`, a corner, an option's letter, or "field" and its name."""
    free, found = list(headings), dict[str, str]()

    def take(role: str, names: Sequence[str]) -> None:
        if role in found:
            return
        for name in names:
            alike = [each for each in free if bare(each) == bare(name)]
            if len(alike) > 1:
                raise UserError(f"has two columns that mean {role!r}. Remove or rename one.")
            if alike:
                found[role] = free.pop(free.index(alike[0]))
                return

    def has(names: Sequence[str]) -> bool:
        return set(map(bare, names)) <= set(map(bare, free))

    take("file", NAMES["file"])
    if "file" not in found:
        raise no_file_column(headings)
    for role in ("prompt", "expected"):
        take(role, [role])
    for name in fields:
        take(f"field {name}", [name])
    take("prompt", NAMES["prompt"])
    if has_task:
        take("places", NAMES["places"])
    if has_task and has(CORNERS):
        for corner in CORNERS:
            take(corner, [corner])
    if found.keys() & {"places", *CORNERS}:
        take("prompt", _OBJECT)
    elif not any(role.startswith("field ") for role in found):
        take("expected", NAMES["expected"])
    if has(LETTERS[:2]):
        for letter in LETTERS:
            take(letter, [letter])
    for role in ("conversation", "page", "region", "span", *(() if "A" in found else ["options"])):
        take(role, NAMES[role])
    if found.keys() & {"A", "options"}:
        take("hint", NAMES["hint"])
    # LLaVA and POPE call the question `text`, and an image folder its caption.
    is_question = bare(found.get("expected")) == "label" or not (has_prompts or bare(found["file"]) == "filename")
    take("prompt" if is_question and "prompt" not in found else "expected", ["text"])
    misspelt = [each for each in free if get_close_matches(each.lower(), ["expected"], cutoff=0.75)]
    if misspelt and "expected" not in found:
        raise UserError(f"has a column {misspelt[0]!r}, and none named expected. Rename it.")
    return found


def no_file_column(headings: Sequence[object]) -> UserError:
    names = [str(each)[:40] for each in headings if str(each).strip()]
    found = f"Its columns are {', '.join(names[:30])}" if names else "It is empty"
    return UserError(
        f"has no header row with a column for the file. {found}. "
        + " ".join(f"For the {role}, it takes {', '.join(NAMES[role])}." for role in ("file", "prompt"))
    )
