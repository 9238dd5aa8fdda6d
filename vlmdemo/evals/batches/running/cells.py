"""Plans a batch's cells, and turns the outcome of a cell into its scored result line."""

import json
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from vlmdemo.chat.column import Column
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Progress
from vlmdemo.evals.batches.agreement import AGREEMENT_KEYS, measure_agreement
from vlmdemo.evals.batches.questions import Question, QuestionFile
from vlmdemo.evals.batches.storage.line_marks import has_coordinates
from vlmdemo.evals.batches.storage.results import VERSION, VERSION_1_SCORES, Line, has_answer, is_incomplete
from vlmdemo.evals.documents.comparison import DocumentCheck
from vlmdemo.evals.scoring.places import parse_places
from vlmdemo.evals.scoring.scorer import SCORE_KEYS, ScoringContext, score_answer
from vlmdemo.evals.spans import decode_spans, score_moments
from vlmdemo.families.marks import Mark
from vlmdemo.families.request import PROMPT_SLOT, Turn, TurnPart
from vlmdemo.media import Clip, Media, cut_region, open_media, parse_pages

# What came of asking a cell: the record of a new answer, an `error`, or the line that an earlier run stored.
Outcome = dict[str, Any]

# A stored line loses these fields when it is used again, since they are worked out afresh.
_STALE_FIELDS = {*SCORE_KEYS, *VERSION_1_SCORES, *AGREEMENT_KEYS, "grade", "judged", "metric"}

# For each of a question's files, what the model is shown of it: a picture, a clip, or one or all pages of a document.
MediaByFile = tuple[tuple[Media, ...], ...]


@dataclass(eq=False)
class Cell:
    """One question, with all that the model is shown for it, in one column."""

    question: Question
    media_by_file: MediaByFile  # Empty if a file cannot be opened.
    column: Column
    problem: str  # Why a file cannot be opened. A cell with a problem fails without being asked.
    key: str = ""  # A hash of everything that the answer depends on. See `column_model`.
    line: Line | None = None  # The result, once the cell is done.
    check: DocumentCheck | None = None  # What a converted page lost and invented, if it has a reference.

    @property
    def media(self) -> Media | None:
        """The picture or clip of the first file, or its first page."""
        return self.media_by_file[0][0] if self.media_by_file else None

    @property
    def all_media(self) -> tuple[Media, ...]:
        """The pictures, pages and clips, in the order in which the model gets them."""
        return self.make_turn().media if self.media_by_file else ()

    @property
    def page(self) -> int | None:
        """The page of the first file, if only one of several is shown."""
        if not self.media_by_file:
            return self.question.page
        first_page, *other_pages = self.media_by_file[0]
        return None if other_pages else first_page.page

    @property
    def files(self) -> tuple[str, ...]:
        """The names of all the files, if the question has several. Otherwise it is empty."""
        return tuple(file.file for file in self.question.files) if self.question.more_files else ()

    @property
    def more_digests(self) -> list[str]:
        """The SHA-256 of each file after the first."""
        return [media[0].digest for media in self.media_by_file[1:]]

    def make_turn(self) -> Turn:
        parts: list[TurnPart] = []
        for part in self.question.arrange_parts(self.media_by_file):
            parts += [part] if isinstance(part, str) else part
        return Turn(role="user", parts=tuple(parts), task=self.question.task)


class _OpenedQuestion(NamedTuple):
    """A question with what the model is shown for it, or with the reason why that cannot be opened."""

    question: Question
    media_by_file: MediaByFile
    problem: str = ""


def check_column_prompts(questions: Sequence[Question], columns: Sequence[Column]) -> None:
    """Refuse a column whose own prompt would take the place of different questions, and be scored on their answers."""
    prompts = {question.prompt for question in questions if question.expected}
    for column in columns:
        if len(prompts) > 1 and column.prompt and PROMPT_SLOT not in column.prompt:
            raise UserError(
                f"The own prompt of {column.title} would replace {len(prompts):,} different questions, so its answers "
                f"could not be scored. Put {PROMPT_SLOT} in it where the question belongs."
            )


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
        for opened in sorted(_open_questions(file_questions, settings), key=_get_input_sort_key):
            cells += [Cell(opened.question, opened.media_by_file, column, opened.problem) for column in columns]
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
    if question.region and question.region.span and not line.get("span"):
        # A failure has no record, and a record has the span of the last input, whereas a row's is that of its first.
        line["span"] = list(question.region.span)

    line["expected"] = list(question.expected)
    line["asked_page"] = question.page
    line["key"] = cell.key
    if cell.files:
        line["files"] = list(cell.files)
    if question.region:
        line["asked_region"] = str(question.region)
    if question.task:
        line["task"] = question.task
    if metric:
        line["metric"] = metric
    return line | _score_outcome(cell, outcome, metric)


def _score_outcome(cell: Cell, outcome: Outcome, metric: str | None) -> dict[str, Any]:
    """Return the score fields of a cell's line. There are none if nothing is expected. See also `conversions`."""
    question = cell.question
    if not question.expected or question.is_conversion:
        return {}
    if not cell.media or not has_answer(outcome):
        # What the model cannot do is wrong. Any other failure, such as a missing file, is not scored.
        return {"correct": 0} if outcome.get("model_failed") else {}
    if question.is_search and isinstance(cell.media, Clip):
        whole_span = (0, cell.media.timeline.duration)
        searched = question.region.span if question.region else None
        return score_moments(outcome["moments"], question.expected, searched or whole_span)
    context = ScoringContext(
        question=question.prompt,
        options=question.options,
        task=question.task,
        marks=[Mark.from_record(record) for record in outcome["marks"]],
        size=cell.media.whole.size,
        date_order=question.date_order,
    )
    text = outcome.get("final_answer") or outcome["text"]
    if is_incomplete(outcome) and outcome["data"] is not None:
        # `data` has the extracted fields without any half-written value, which must not be scored as an answer.
        text = json.dumps(outcome["data"], ensure_ascii=False)
    score = score_answer(text, question.expected, context, metric)
    if has_unread_marks(outcome | score):
        score |= {"unsure": True, "given": "no box or point could be read from its numbers"}
    return score


def add_agreement(cells: Sequence[Cell], reference: Column) -> None:
    """Add to each finished cell's line its agreement with the reference column's answer to the same question."""
    reference_lines = {(cell.question, cell.page): cell.line for cell in cells if cell.column == reference}
    for cell in cells:
        if cell.line is None:
            continue
        question = cell.question
        context = ScoringContext(question.prompt, question.options, question.task, date_order=question.date_order)
        sizes = [media.whole.size for media in cell.all_media]
        cell.line |= measure_agreement(cell.line, reference.spec, reference_lines[question, cell.page], context, sizes)


def has_unread_marks(line: Line) -> bool:
    """Tell whether marks were expected, and the answer has coordinates that were not read as any."""
    return line.get("rule") == "F1" and not line["marks"] and has_coordinates(line["text"])


def _open_questions(questions: list[Question], settings: Settings) -> list[_OpenedQuestion]:
    """Open the files of these questions, which have the same first file."""

    @cache
    def open_pages(file: QuestionFile, page: int | None) -> tuple[Media, ...]:
        if file.path is None:
            raise UserError(file.problem)
        pages = open_media(file.path, settings, parse_pages(str(page or "")))
        opened_page = pages[0].page or 1  # A picture or a clip opens whatever page is asked for, and is page 1.
        if page and page != opened_page:
            raise UserError(f"{file.file} has no page {page}.")
        return tuple(pages)

    opened = []
    for question in questions:
        try:
            # A question's page and region are those of its first file.
            pages = tuple(cut_region(page, question.region) for page in open_pages(question.files[0], question.page))
            if question.is_conversion and question.more_files:
                raise UserError(f"{question.file} shares its row with other files. To convert them, give each a row.")
            if question.is_search:
                _check_search(question, pages[0])
            if question.is_asked_once:
                media_by_file = (pages, *(open_pages(file, None) for file in question.more_files))
                _check_shown_together(question, media_by_file, settings)
                opened.append(_OpenedQuestion(question, media_by_file))
            else:
                opened += [_OpenedQuestion(question, ((page,),)) for page in pages]
        except UserError as error:
            opened.append(_OpenedQuestion(question, media_by_file=(), problem=str(error)))
    return opened


def _check_search(question: Question, media: Media) -> None:
    """Refuse a search that is not of one clip, or whose true spans cannot be about that clip."""
    if question.more_files:
        raise UserError(f"{question.file} shares its row with other files. To search them, give each a row.")
    if not isinstance(media, Clip):
        raise UserError(f"{question.file} is not a video, so it has no moments to find.")
    duration_s = media.timeline.duration
    for start_s, _ in decode_spans(question.expected):
        if start_s >= duration_s:
            raise UserError(
                f"A true span begins at {start_s:g} s, and {question.file} lasts only {duration_s:.1f} s. "
                "Give the times in seconds, or as 1:15.5."
            )


def _check_shown_together(question: Question, media_by_file: MediaByFile, settings: Settings) -> None:
    """Refuse a question that cannot be asked, or scored, on all these pictures at once."""
    count = sum(len(media) for media in media_by_file)
    shown = f"The question about {question.file} has {count:,} pages or pictures"
    if count > settings.max_attachments:
        raise UserError(
            f"{shown}; the limit is {settings.max_attachments:,}. Give its row a page, or raise "
            "VLMDEMO_MAX_ATTACHMENTS."
        )
    has_places = any(parse_places(answer) is not None for answer in question.expected)
    if count > 1 and has_places and question.task != "count":
        raise UserError(f"{shown}, and true boxes or points can be on only one. Give its row one file and a page.")


def _get_input_sort_key(opened: _OpenedQuestion) -> tuple[int, str, list[str]]:
    question = opened.question
    pages = opened.media_by_file[0] if opened.media_by_file else ()
    page = pages[0].page if len(pages) == 1 else None
    return page or 0, str(question.region or ""), [file.file for file in question.more_files]
