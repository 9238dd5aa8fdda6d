"""What a batch is to ask."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from vlmdemo.core.errors import UserError
from vlmdemo.evals.scoring.metrics import METRICS
from vlmdemo.families.request import TASKS
from vlmdemo.media import Region


@dataclass(frozen=True)
class Question:
    file: str  # as it is reported
    path: Path | None  # None: it cannot be found, and `problem` says so
    prompt: str
    expected: tuple[str, ...] = ()  # any of them is right. Objects and boxes are JSON.
    page: int | None = None  # None: each page
    problem: str = ""
    region: Region | None = None
    options: tuple[str, ...] = ()  # of a multiple choice, which the prompt lists too
    task: str | None = None
    picture: bytes = b""  # one that the table holds, until it is written to `path`


@dataclass(frozen=True)
class BatchSpec:
    """What the user said besides the files."""

    prompts: Sequence[str] = ()  # for each file, or for the rows that have none
    fields: str = ""
    task: str | None = None
    metric: str | None = None
    limit: int | None = None
    encoding: str | None = None
    columns_have_prompts: bool = False  # every column has a prompt that takes the question's place

    def __post_init__(self) -> None:
        for name, value, known in (("task", self.task, TASKS), ("metric", self.metric, METRICS)):
            if value is not None and value not in known:
                raise UserError(f"The {name} is {value!r}; it must be one of {', '.join(known)}.")
        if self.limit is not None and self.limit < 1:
            raise UserError(f"The limit is {self.limit}; it must be at least 1 question.")


class QuestionSet(NamedTuple):
    questions: list[Question]
    notes: list[str]  # to be shown before any work
