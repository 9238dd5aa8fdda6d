"""Plans a batch's cells, and turns the outcome of a cell into its scored result line."""

import json
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from vlmdemo.chat.column import Column
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Progress
from vlmdemo.evals.batches.questions import Question
from vlmdemo.evals.batches.storage.results import VERSION, VERSION_1_SCORES, Line, has_answer, is_incomplete
from vlmdemo.evals.scoring.scorer import SCORE_KEYS, ScoringContext, score_answer
from vlmdemo.families.marks import Mark
from vlmdemo.media import Media, cut_region, open_media, parse_pages

# What came of asking a cell: the record of a new answer, an `error`, or the line that an earlier run stored.
Outcome = dict[str, Any]

# A stored line loses these fields when it is used again, since they are worked out afresh.
_STALE_FIELDS = {*SCORE_KEYS, *VERSION_1_SCORES, "grade", "metric"}


@dataclass(eq=False)
class Cell:
    """One question, on one picture, page or clip, in one column."""

    question: Question
    media: Media | None  # None if the file cannot be opened.
    column: Column
    problem: str  # Why the file cannot be opened. A cell with a problem fails without being asked.
    key: str = ""  # A hash of everything that the answer depends on. See `column_model`.
    line: Line | None = None  # The result, once the cell is done.

    @property
    def page(self) -> int | None:
        return self.media.page if self.media else self.question.page


class _OpenedQuestion(NamedTuple):
    """A question with one picture, page or clip of its file, or with the reason why there is none."""

    question: Question
    media: Media | None
    problem: str = ""


def plan_cells(
    questions: Sequence[Question], columns: Sequence[Column], settings: Settings
) -> Generator[Progress, None, list[Cell]]:
    """Open every file, yielding progress, and return the cells.

    All the cells about one input follow each other, so that a model encodes it only once.
    """
    questions_by_file: dict[str, list[Question]] = {}
    for question in questions:
        questions_by_file.setdefault(question.file, []).append(question)
    file_count = len(questions_by_file)
    cells = []
    for index, file_questions in enumerate(questions_by_file.values()):
        yield Progress("Checking the files", index / file_count, detail=f"{index + 1:,} of {file_count:,}")
        for opened in sorted(_open_file(file_questions, settings), key=_get_page_and_region):
            cells += [Cell(opened.question, opened.media, column, opened.problem) for column in columns]
    return cells


def build_line(cell: Cell, outcome: Outcome, metric: str | None) -> Line:
    """Return a cell's result line, before any grade by hand.

    A stored answer is scored afresh too, so that a corrected `expected` needs no new answer.
    """
    question = cell.question
    line: Line = {
        "version": VERSION,
        "file": question.file,
        "page": cell.page,
        "prompt": question.prompt,
        "column": cell.column.spec,
        "model": outcome.get("model", cell.column.model),
    }
    for name, value in outcome.items():
        if name not in line and name not in _STALE_FIELDS:
            line[name] = value
    if not has_answer(outcome) and question.region and question.region.span:
        line["span"] = list(question.region.span)  # An answer's record has this already.

    line["expected"] = list(question.expected)
    line["asked_page"] = question.page
    line["key"] = cell.key
    if question.region:
        line["asked_region"] = str(question.region)
    if question.task:
        line["task"] = question.task
    if metric:
        line["metric"] = metric
    return line | _score_outcome(cell, outcome, metric)


def _score_outcome(cell: Cell, outcome: Outcome, metric: str | None) -> dict[str, Any]:
    """Return the score fields of a cell's line. There are none if nothing is expected."""
    question = cell.question
    if not question.expected:
        return {}
    if not cell.media or not has_answer(outcome):
        # What the model cannot do is wrong. Any other failure, such as a missing file, is not scored.
        return {"correct": 0} if outcome.get("model_failed") else {}
    context = ScoringContext(
        question=question.prompt,
        options=question.options,
        task=question.task,
        marks=[Mark.from_record(record) for record in outcome["marks"]],
        size=cell.media.whole.size,
    )
    text = outcome.get("final_answer") or outcome["text"]
    if is_incomplete(outcome) and outcome["data"] is not None:
        # `data` has the extracted fields without any half-written value, which must not be scored as an answer.
        text = json.dumps(outcome["data"], ensure_ascii=False)
    return score_answer(text, question.expected, context, metric)


def _open_file(questions: list[Question], settings: Settings) -> list[_OpenedQuestion]:
    """Open the one file that these questions are about. A question that names no page is put to every page."""
    media_by_asked_page: dict[int | None, list[Media]] = {}
    opened = []
    for question in questions:
        try:
            if question.path is None:
                raise UserError(question.problem)
            if question.page not in media_by_asked_page:
                page_range = parse_pages(str(question.page or ""))
                media_by_asked_page[question.page] = open_media(question.path, settings, page_range)
            pages = media_by_asked_page[question.page]
            opened_page = pages[0].page or 1  # A picture or a clip opens whatever page is asked for, and is page 1.
            if question.page and question.page != opened_page:
                raise UserError(f"{question.file} has no page {question.page}.")
            opened += [_OpenedQuestion(question, cut_region(media, question.region)) for media in pages]
        except UserError as error:
            opened.append(_OpenedQuestion(question, media=None, problem=str(error)))
    return opened


def _get_page_and_region(opened: _OpenedQuestion) -> tuple[int, str]:
    page = opened.media.page if opened.media else None
    return page or 0, str(opened.question.region or "")
