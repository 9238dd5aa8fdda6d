"""The types that describe what a batch is to ask."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from vlmdemo.core.box_format import BOX_FORMAT_RULE, BOX_FORMATS
from vlmdemo.core.errors import UserError
from vlmdemo.evals.batches.controls import ControlNames
from vlmdemo.evals.scoring.metrics import METRICS
from vlmdemo.families.request import TASKS
from vlmdemo.media import Region

T = TypeVar("T")

CONVERSION_TASK = "markdown"
SEARCH_TASK = "when"

DateOrder = Literal["dmy", "mdy"]
DATE_ORDERS = ("dmy", "mdy")

# In the prompt of a question with several files, "<image 2>" is the place of the second.
FILE_PLACEHOLDER = re.compile(r"<image ([1-9]\d?)>")


class QuestionFile(NamedTuple):
    """One of a question's files. Its fields mean the same as those of `Question`."""

    file: str
    path: Path | None
    problem: str = ""
    picture: bytes = b""


class ReferenceFile(NamedTuple):
    """A `.md` or `.txt` file with the true text of a whole document."""

    path: Path
    text: str


@dataclass(frozen=True)
class Question:
    """One prompt about one file or several, with its right answers if they are known."""

    file: str  # The name by which the results show the file.
    path: Path | None  # None if the file is missing (see `problem`), or still inside its table (see `picture`).
    prompt: str
    expected: tuple[str, ...] = ()  # Any of these is right. Objects and boxes are JSON. For spans, see evals/spans.py.
    page: int | None = None  # None asks about each page in turn, unless `whole_document` is set.
    problem: str = ""  # Why the file cannot be found.
    region: Region | None = None  # The part to ask about: a box in pixels, a clip's *span* in seconds, or both.
    options: tuple[str, ...] = ()  # The options of a multiple-choice question, which the prompt lists too.
    task: str | None = None  # A built-in request, such as "detect", which each model family phrases in its own words.
    picture: bytes = b""  # A picture that is embedded in the table, until it has been written to `path`.
    more_files: tuple[QuestionFile, ...] = ()  # The files after the first. The prompt may mark the place of each.
    whole_document: bool = False  # If the file has several pages, they are all shown at once, for one answer.
    date_order: DateOrder | None = None  # How to read a date such as 09/01/2019, if that is known.
    reference: ReferenceFile | None = None  # What a conversion is held against, if nothing is expected.

    @property
    def is_conversion(self) -> bool:
        """Whether the file is to be converted to Markdown, which is done page by page."""
        return self.task == CONVERSION_TASK

    @property
    def is_search(self) -> bool:
        """Whether the prompt names a thing or an event, whose moments are to be found in a clip."""
        return self.task == SEARCH_TASK

    @property
    def is_asked_once(self) -> bool:
        """Whether all the pages of its file are shown together, and not each in turn."""
        # A right answer with no page is true of the document, and could not be held against each of its pages.
        return not self.is_conversion and bool(self.whole_document or self.more_files or self.expected)

    @property
    def files(self) -> tuple[QuestionFile, ...]:
        """All the question's files, in order."""
        return (QuestionFile(self.file, self.path, self.problem, self.picture), *self.more_files)

    def arrange_parts(self, media: Sequence[T]) -> list[str | T]:
        """Return the prompt's text with the media in their places, as the parts of a turn.

        With several files, `media` has one item for each. A file goes where the prompt first names it, and a later
        mention stays text. Media that have no place in the prompt, such as a document's pages, come before it.
        """
        if not self.more_files:
            return [*media, self.prompt]
        unplaced = dict(enumerate(media, 1))
        parts: list[str | T] = []
        position = 0
        for placeholder in FILE_PLACEHOLDER.finditer(self.prompt):
            number = int(placeholder[1])
            if number in unplaced:
                parts += [self.prompt[position : placeholder.start()], unplaced.pop(number)]
                position = placeholder.end()
        return [*unplaced.values(), *parts, self.prompt[position:]]


@dataclass(frozen=True)
class BatchSpec:
    """The user's settings for how a batch's files become questions, and how the answers are scored."""

    prompts: Sequence[str] = ()  # These are put to each file, or to those rows of a table that have no prompt.
    fields: str = ""  # The fields to extract, as names or a JSON Schema.
    task: str | None = None
    metric: str | None = None
    limit: int | None = None  # The size of the sample, if not every question is to be asked.
    encoding: str | None = None  # The table's text encoding.
    columns_have_prompts: bool = False  # Every column has a prompt of its own, so a question needs none.
    # The heading that the user chose for each of these roles (see `reading.headings`). "" gives a role no column.
    roles: Mapping[str, str] = field(default_factory=dict)
    files: Path | None = None  # The folder of the table's files, if that is not the table's own.
    label_format: str | None = None  # How the table's true boxes are written, as one of `BOX_FORMATS`.
    date_order: DateOrder | None = None
    judge: str | None = None  # The id of the model that chooses between the columns' answers.
    criteria: str = ""  # What the judge is to look for.
    reference: str | None = None  # The spec of the column that the others are held against. It is added if it is new.
    controls: ControlNames = field(default_factory=ControlNames, compare=False)  # How messages name these settings.

    def __post_init__(self) -> None:
        _check_choice("task", self.task, TASKS)
        _check_choice("metric", self.metric, METRICS)
        _check_choice("date order", self.date_order, DATE_ORDERS)
        if self.label_format is not None and self.label_format not in BOX_FORMATS:
            raise UserError(f"The label format is {self.label_format!r}; it must be {BOX_FORMAT_RULE}.")
        if self.metric and self.task == SEARCH_TASK:
            raise UserError(f"{TASKS[SEARCH_TASK]} is scored by overlap in time. Leave out the metric.")
        if self.limit is not None and self.limit < 1:
            raise UserError(f"The limit is {self.limit}; it must be at least 1 question.")
        if self.criteria and not self.judge:
            raise UserError("The criteria are for a judge, and there is none. Name one with --judge, or drop them.")


class TableReading(NamedTuple):
    """How a table was understood, so that the user can check it and choose otherwise."""

    headings: list[str]
    roles: dict[str, str]  # The heading of each role that has one, in the form of `BatchSpec.roles`.
    encoding: str | None = None  # The text encoding, if it is not Unicode.
    sample_line: str = ""  # A line that shows whether that encoding is the right one.
    # Of "label_format" and "date_order", those that the table does not state, and that matter for it.
    open_choices: Collection[str] = ()


class TableError(UserError):
    """A table cannot be made into questions. If its header was found, `table` says how far it was understood."""

    def __init__(self, message: str, table: TableReading | None = None) -> None:
        super().__init__(message)
        self.table = table


class QuestionSet(NamedTuple):
    """The questions from a source, and notes on how it was read, which the user sees before any work."""

    questions: list[Question]
    notes: list[str]
    table: TableReading | None = None  # None if the source is not a table.


def _check_choice(name: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise UserError(f"The {name} is {value!r}; it must be one of {', '.join(choices)}.")
