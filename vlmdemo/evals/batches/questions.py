"""The types that describe what a batch is to ask."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from vlmdemo.core.errors import UserError
from vlmdemo.evals.scoring.metrics import METRICS
from vlmdemo.families.request import TASKS
from vlmdemo.media import Region


@dataclass(frozen=True)
class Question:
    """One prompt about one file, with its right answers if they are known."""

    file: str  # The name by which the results show the file.
    path: Path | None  # None if the file is missing (see `problem`), or still inside its table (see `picture`).
    prompt: str
    expected: tuple[str, ...] = ()  # Any of these is right. Objects and boxes are written as JSON.
    page: int | None = None  # None asks about every page.
    problem: str = ""  # Why the file cannot be found.
    region: Region | None = None  # The part to ask about: a box in pixels, a clip's *span* in seconds, or both.
    options: tuple[str, ...] = ()  # The options of a multiple-choice question, which the prompt lists too.
    task: str | None = None  # A built-in request, such as "detect", which each model family phrases in its own words.
    picture: bytes = b""  # A picture that is embedded in the table, until it has been written to `path`.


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

    def __post_init__(self) -> None:
        _check_choice("task", self.task, TASKS)
        _check_choice("metric", self.metric, METRICS)
        if self.limit is not None and self.limit < 1:
            raise UserError(f"The limit is {self.limit}; it must be at least 1 question.")


class QuestionSet(NamedTuple):
    """The questions from a source, and notes on how it was read, which the user sees before any work."""

    questions: list[Question]
    notes: list[str]


def _check_choice(name: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise UserError(f"The {name} is {value!r}; it must be one of {', '.join(choices)}.")
