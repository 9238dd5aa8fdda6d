"""The roles that a table's columns can have, and the headings by which each is known.

What a column holds is called its *role*. A role is one of:

- a key of `HEADINGS_BY_ROLE`, such as "file" or "expected";
- one of `FILE_ROLES`, for a question with several files;
- one of `INDEX_ROLES`, for a right answer that is an option's number;
- one of the `CORNERS` of a ground-truth box;
- one of the `OPTION_LETTERS` of a multiple-choice question;
- "field " and the name of a field to extract, such as "field total".
"""

import re
from collections.abc import Collection, Sequence

from vlmdemo.evals.batches.questions import TableError, TableReading

# These cover the layouts in which benchmarks are published. Where a table has several for one role, the first wins.
HEADINGS_BY_ROLE = {
    "file": (
        *("file", "files", "file_name", "file_path", "decoded_image", "image", "path", "image_path", "imgname"),
        *("image_name", "img", "images", "img_filename", "image_filename", "img_path", "image_file", "picture"),
        *("video", "videos", "video_path", "video_name", "video_file", "image_id", "video_id", "image_url", "vid"),
    ),
    "prompt": ("prompt", "prompts", "question", "query", "instruction"),
    "expected": (
        *("expected", "expected_answer", "answer", "answers", "label", "labels", "ground_truth", "gt", "gt_answer"),
        *("correct_answer", "target", "correct_choice", "correct_option", "answer_index", "answer_idx"),
    ),
    "places": ("boxes", "box", "bbox", "bboxes", "points", "point"),  # The ground-truth boxes or points.
    "options": ("options", "choices", "candidates", "option"),
    "hint": ("hint",),
    "unit": ("unit",),
    "precision": ("precision",),  # The number of decimal places.
    "conversation": ("conversations", "messages", "conversation"),
    "page": ("page",),
    "region": ("region",),
    "span": ("span",),
    "start": ("start", "start_time", "start_sec"),
    "end": ("end", "end_time", "end_sec"),
}
FILE_ROLES = ("file", *(f"file{number}" for number in range(2, 21)))
INDEX_ROLES = {"index0": 0, "index1": 1}  # Each with the number of the first option.
CORNERS = ("xmin", "ymin", "xmax", "ymax")
OPTION_LETTERS = tuple("ABCDEFGHIJ")
FIELD_ROLE_PREFIX = "field "
# The roles that a menu offers besides the fields, each with its meaning.
ROLE_TITLES = {
    "file": "File",
    "file2": "Second file",
    "prompt": "Prompt",
    "expected": "Right answer",
    "index0": "Right option, counted from 0",
    "index1": "Right option, counted from 1",
    "places": "True boxes or points",
    "options": "Options",
    "hint": "Hint",
    "unit": "Unit of the answer",
    "precision": "Decimal places of the answer",
    "conversation": "Conversation",
    "page": "Page",
    "region": "Region",
    "span": "Span",
    "start": "Start of the span",
    "end": "End of the span",
}
HEADER_SEARCH_ROWS = 50  # A title may stand above the header, which is looked for in this many rows.

# The normalized heading of one of several files, such as MMMU's image_1. The groups are its name and its number.
NUMBERED_FILE_HEADING = re.compile(r"(image|img|picture|file|video|imagepath)(\d\d?)")

_MAX_HEADINGS_IN_ERROR = 30
_MAX_HEADING_LENGTH_IN_ERROR = 40


def normalize_heading(heading: object) -> str:
    """Keep only a heading's letters and digits, in lower case, so that "File Name" equals "file_name"."""
    return re.sub(r"[\W_]", "", str(heading)).casefold()


_NORMALIZED_HEADINGS = {role: set(map(normalize_heading, names)) for role, names in HEADINGS_BY_ROLE.items()}


def score_as_header(cells: Sequence[object], chosen_headings: Collection[str] = ()) -> int:
    """Return how much a row looks like the header.

    That is the number of main roles whose headings it has, plus the number of headings that the user chose. It is 0 if
    the row has none of the latter, and none for a file or for a conversation, which may hold its files.
    """
    headings = {normalize_heading(cell) for cell in cells}
    roles = {role for role, names in _NORMALIZED_HEADINGS.items() if names & headings}
    has_file = bool(roles & {"file", "conversation"}) or any(map(NUMBERED_FILE_HEADING.fullmatch, headings))
    chosen_count = len(headings & {normalize_heading(heading) for heading in chosen_headings if heading})
    if not has_file and not chosen_count:
        return 0
    return has_file + len(roles & {"prompt", "expected", "page"}) + chosen_count


def has_heading_for(role: str, headings: Collection[str]) -> bool:
    """Tell whether one of these headings is a usual one for a role."""
    return not _NORMALIZED_HEADINGS[role].isdisjoint(map(normalize_heading, headings))


class NoQuestionsError(TableError):
    """A table has no column for the file or for the prompt, so it may not be meant as questions at all."""


class NoFileColumnError(NoQuestionsError):
    """A table has no column for the file. Whoever knows the user's controls adds how to name one."""


def make_no_header_error(headings: Sequence[object]) -> NoFileColumnError:
    """Return the error for a table without a file column. Its message follows the table's name."""
    names = [str(heading).strip() for heading in headings if str(heading).strip()]
    listed = ", ".join(name[:_MAX_HEADING_LENGTH_IN_ERROR] for name in names[:_MAX_HEADINGS_IN_ERROR])
    contents = f"Its columns are {listed}" if names else "It is empty"
    return NoFileColumnError(
        f"has no header row with a column for the file. {contents}. "
        "For the file, it takes file, image, video, path and the like. "
        f"For the prompt, it takes {', '.join(HEADINGS_BY_ROLE['prompt'])}.",
        TableReading(names, roles={}) if names else None,
    )
