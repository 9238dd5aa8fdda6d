"""A conversation as JSON, for a saved file and for the history.

The classes here are the format, and must go on reading every released version. Version 1 has no top-k, no presence
penalty, no options left to the model, no layouts, no `replaced`, no regions, trimming or closer looks, no fields or
columns' own prompts, and notes that are bare text. Version 2 has `replaced` in place of `earlier`, no removed
columns, and no `refused`.
"""

import base64
import json
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, model_validator

from vlmdemo.chat.column import Column
from vlmdemo.chat.conversation import MAX_COLUMNS, Conversation, RemovedColumn, ReplacedTurns, Thread
from vlmdemo.chat.exchange import Exchange, flatten_to_turns
from vlmdemo.core.errors import UserError
from vlmdemo.core.notes import Note, NoteKind
from vlmdemo.core.options import Budget, Options
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Answer, Closer, Finish, Started, Token
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.engine.closer import restrict_to_region
from vlmdemo.families.layout import Crop, Grid, Layout, Visual
from vlmdemo.families.plan import plan, plan_without_tokens
from vlmdemo.families.request import TASKS, Request, Turn
from vlmdemo.media import Clip, Media, MissingFile, Region, cut_region, open_media, parse_pages, show_pages

VERSION = 3

FindCheckpoint = Callable[[str], Checkpoint | None]  # a model's checkpoint, if it is known here
Positive = Annotated[int, Field(gt=0)]
_Size = tuple[Positive, Positive]
_Box = tuple[float, float, float, float]
_Edges = Annotated[tuple[float, ...], Field(min_length=2)]

_NO_LAYOUT = Note("no_layout", "Its tiles are not shown: the file does not hold them, and its model is not here.")


class NewerFormat(UserError):
    pass


class _Region(BaseModel):
    box: tuple[int, int, int, int] | None
    span: tuple[float, float] | None


class File(BaseModel):
    name: str
    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    page: Positive | None = None
    region: _Region | None = None


class _Options(BaseModel):
    budget: Positive | Literal["auto", "released"]
    system: str
    temperature: float | None
    top_p: float | None
    seed: int | None
    max_new_tokens: int | None
    pruning: float
    top_k: int | None = None
    presence_penalty: float | None = None
    trim: bool = False
    closer: bool = False
    fields: str = ""
    wording: str = ""


class _Visual(BaseModel):
    canvas: _Size
    resized: _Size
    crops: list[tuple[_Box, _Size, bool, _Box | None]]  # box, pixels, overview, kept
    grids: list[tuple[_Edges, _Edges, bool]]  # across, down, overview
    setting: int
    tiling: _Size
    frames: tuple[Annotated[int, Field(ge=0)], ...]
    frames_per_group: Positive
    stills: bool
    notes: list[tuple[NoteKind, str]]
    released_tokens: int
    pruning: float = Field(ge=0, lt=1)
    region: _Region | None = None  # what the model got of the whole, which trimming may have narrowed


class _Made(BaseModel):
    model: str
    source: str | None = None
    revision: str | None
    precision: str
    device: str
    budget: Positive | Literal["released"]
    seed: int | None
    versions: dict[str, str]
    family: str  # by its first model type
    weights_bytes: int
    prompt_tokens: int
    visual_tokens: int
    reused_tokens: int
    reasoning_open: bool
    notes: list[tuple[NoteKind, str] | str]
    prompt: str
    kept: list[str | None]  # base64
    answer_tokens: int | None = None
    cost: float | None = None
    options: _Options | None = None  # with the defaults filled in
    visuals: list[_Visual | None] | None = None  # for each input so far; None where it is as in the answer before
    settings_file: str | None = None


class _Asked(BaseModel):
    model: str
    four_bit: bool
    options: _Options


class _Answer(BaseModel):
    made: _Made | None
    refused: dict[int, str] = {}  # by the token's number: what a field's shape kept the model from writing there
    text: str  # for other readers; the tokens hold it too
    tokens: list[tuple[Annotated[int, Field(ge=0)] | None, str, float, float, tuple[tuple[str, float], ...]]]
    finish: Finish | None  # None: under way, or not asked yet


class _Closer(BaseModel):
    answers: list[_Answer] = Field(min_length=2)
    kept: int = Field(ge=0)
    input: int = Field(ge=0)
    chosen: bool


class _Exchange(_Answer):
    question: str
    task: str | None
    media: list[File]
    asked: _Asked | None
    error: str
    closer: _Closer | None = None


class _Tail(BaseModel):
    turn: int = Field(ge=0)
    exchanges: list[_Exchange] = Field(min_length=1)


class _Column(BaseModel):
    model: str
    four_bit: bool
    budget: Budget | None
    temperature: float | None
    top_p: float | None
    seed: int | None
    pruning: float | None
    top_k: int | None = None
    presence_penalty: float | None = None
    trim: bool = False
    closer: bool = False
    prompt: str = ""
    system: str = ""
    exchanges: list[_Exchange]
    earlier: list[_Tail] = []  # what Undo brings back, the latest last

    @model_validator(mode="before")
    @classmethod
    def _upgrade_version_2(cls, column: Any) -> Any:
        if not (isinstance(column, dict) and isinstance(column.get("replaced"), dict)):
            return column
        by_turn = sorted(column["replaced"].items(), key=lambda pair: int(pair[0]))
        return column | {"earlier": [{"turn": turn, "exchanges": exchanges} for turn, exchanges in by_turn]}


class _RemovedColumn(_Column):
    position: int = Field(ge=0)


class _Conversation(BaseModel):
    version: int
    kind: Literal["chat", "comparison"]
    shared: _Options
    columns: list[_Column] = Field(min_length=1, max_length=MAX_COLUMNS)
    removed: list[_RemovedColumn] = []  # the latest last


def from_json(
    text: str | bytes, path_of: Callable[[File], Path], settings: Settings, find: FindCheckpoint
) -> Conversation:
    """Read a conversation of any version. Damage raises ValueError, or another built-in error.

    `path_of` gives a file's content under its own name. Where nothing is at that path, a placeholder stands in.
    """
    content = json.loads(text)
    if content["version"] > VERSION:
        raise NewerFormat(f"was saved by a newer vlmdemo (format {content['version']}). Upgrade.")
    stored = _Conversation.model_validate(content)
    _check_shape(stored)
    reader = _Reader(stored, path_of, settings, find)
    conversation = Conversation(map(_column, stored.columns), Options.from_stored(stored.shared.model_dump()))
    conversation.replaced_turns = [ReplacedTurns(tail.turn, []) for tail in stored.columns[0].earlier]
    for position, column in enumerate(stored.columns):
        conversation.threads[position], tails = reader.read_column(column)
        for replaced, tail in zip(conversation.replaced_turns, tails, strict=True):
            replaced.tails.append(tail)
    for removed in stored.removed:
        conversation.removed_columns.append(
            RemovedColumn(removed.position, _column(removed), *reader.read_column(removed))
        )
    return conversation


def _check_shape(stored: _Conversation) -> None:
    """Raise ValueError unless all columns have the same turns, now and after any number of undos."""

    def shape_of_tails(column: _Column) -> list[tuple[int, int]]:
        return [(tail.turn, len(tail.exchanges)) for tail in column.earlier]

    first = stored.columns[0]
    for column in stored.columns:
        if len(column.exchanges) != len(first.exchanges) or shape_of_tails(column) != shape_of_tails(first):
            raise ValueError("its columns differ in length")
    for removed in stored.removed:
        if shape_of_tails(removed) != shape_of_tails(first)[: len(removed.earlier)]:
            raise ValueError("a removed column does not fit the others")


def _column(stored: _Column) -> Column:
    return Column(**stored.model_dump(exclude={"exchanges", "earlier", "position"}))


class _Reader:
    def __init__(
        self, stored: _Conversation, path_of: Callable[[File], Path], settings: Settings, find: FindCheckpoint
    ) -> None:
        self._path_of, self._find = path_of, find
        self._settings = replace(settings, max_pages=sys.maxsize)
        self._opened: dict[tuple[str, str], list[Media]] = {}
        self._pages: defaultdict[str, list[int]] = defaultdict(list)
        for column in (*stored.columns, *stored.removed):
            for exchange in chain(column.exchanges, *(tail.exchanges for tail in column.earlier)):
                for file in exchange.media:
                    if file.page:
                        self._pages[file.sha256].append(file.page)

    def read_column(self, stored: _Column) -> tuple[Thread, list[Thread]]:
        """Return a column's exchanges, and the tails that Undo brings back."""
        thread = self._thread(stored.exchanges, [])
        tails: list[Thread] = []
        undone = thread  # each tail follows the turns that are there once the later ones have been undone
        for tail in reversed(stored.earlier):
            before = undone[: tail.turn]
            tails.insert(0, self._thread(tail.exchanges, before))
            undone = before + tails[0]
        return thread, tails

    def _thread(self, stored: Sequence[_Exchange], before: Thread) -> Thread:
        thread, turns = list[Exchange](), flatten_to_turns(before)
        for each in stored:
            if each.task is not None and each.task not in TASKS:
                raise ValueError(f"it has the unknown task {each.task!r}")
            question = Turn.from_user(each.question, tuple(map(self._media, each.media)), each.task)
            exchange = Exchange(question, _answer(each), each.error)
            if asked := each.asked:
                options = Options.from_stored(asked.options.model_dump())
                exchange.request = Request(asked.model, (*turns, question), options, asked.four_bit)
                self._complete(exchange.answer, each, exchange.request, thread[-1].visuals if thread else ())
            thread.append(exchange)
            turns += flatten_to_turns([exchange])
        return thread

    def _complete(self, answer: Answer, stored: _Exchange, request: Request, before: Sequence[Visual]) -> None:
        if closer := stored.closer:
            answers, on_one = (
                tuple(map(_answer, closer.answers)),
                restrict_to_region(request, request.media[closer.input]),
            )
            for each, part, asked in zip(answers, closer.answers, chain([request], repeat(on_one)), strict=False):
                each.started = self._started(part.made, asked, before) if part.made else None
            if not (closer.kept < len(answers) and all(each.started for each in answers)):
                raise ValueError("a closer look lacks an answer")
            answer.closer = Closer(answers, closer.kept, closer.input, closer.chosen)
            request = on_one if closer.kept else request
        answer.started = self._started(stored.made, request, before) if stored.made else None

    def _media(self, file: File) -> Media:
        key = file.sha256, file.name
        if key not in self._opened:
            path = self._path_of(file)
            if not path.exists():
                return _cut(MissingFile(path, file.sha256, (1, 1), (), page=file.page), file.region)
            # Only the pages that were asked about: the document may have very many.
            pages = parse_pages(show_pages(self._pages[file.sha256]))
            self._opened[key] = open_media(path, self._settings, pages)
        (item,) = (each for each in self._opened[key] if each.page == file.page)
        if item.digest != file.sha256:
            raise ValueError(f"{item.path.name} has changed")
        return _cut(item, file.region)

    def _started(self, made: _Made, request: Request, before: Sequence[Visual]) -> Started:
        budget, notes = None if made.budget == "released" else made.budget, list(map(_note, made.notes))
        if made.visuals is not None:
            pairs = enumerate(zip(made.visuals, request.media, strict=True))
            visuals = [_visual(stored, media) if stored else before[at] for at, (stored, media) in pairs]
        else:  # only its own model's layouts will do, and only if they come to the tokens that were counted
            checkpoint = self._find(made.model)
            visuals = plan(checkpoint.geometry, request.media, budget, request.options.pruning) if checkpoint else []
            if sum(visual.tokens for visual in visuals) != made.visual_tokens:
                visuals = list(map(plan_without_tokens, request.media))
                notes.append(_NO_LAYOUT)
        return Started(
            **made.model_dump(exclude={"budget", "versions", "kept", "options", "notes", "visuals"}),
            options=Options.from_stored(made.options.model_dump()) if made.options else request.options,
            budget=budget,
            versions=tuple(made.versions.items()),
            kept=tuple(base64.b64decode(mask) if mask else None for mask in made.kept),
            notes=tuple(notes),
            visuals=tuple(visuals),
        )


def _answer(stored: _Answer) -> Answer:
    tokens = [Token(*token, stored.refused.get(number, "")) for number, token in enumerate(stored.tokens)]
    return Answer(tokens=tokens, finish=stored.finish)


def _cut(media: Media, stored: _Region | None) -> Media:
    region = Region(stored.box, stored.span) if stored else None
    if isinstance(media, MissingFile):
        return replace(media, region=region)
    return media if region == media.region else cut_region(media, region)


def _visual(stored: _Visual, media: Media) -> Visual:
    media = _cut(media, stored.region)
    layout = Layout(
        **stored.model_dump(exclude={"crops", "grids", "notes", "released_tokens", "pruning", "region"}),
        crops=tuple(Crop(*crop) for crop in stored.crops),
        grids=tuple(Grid(*grid) for grid in stored.grids),
        notes=tuple(Note(*note) for note in stored.notes),
    )
    if isinstance(media, Clip):
        layout = replace(layout, timeline=media.timeline)
    fits = bool(layout.frames) == isinstance(media, Clip) and all(at < layout.timeline.count for at in layout.frames)
    if not (fits or isinstance(media, MissingFile)):
        raise ValueError(f"the frames of {media.name} do not fit it")
    return Visual(media, layout, stored.released_tokens, stored.pruning)


def _note(stored: tuple[NoteKind, str] | str) -> Note:
    if not isinstance(stored, str):
        return Note(*stored)
    if stored.startswith("The server cut the input differently"):  # version 1's words, which no longer change
        return Note("server_layout", stored)
    return Note("stills" if "timed still" in stored else "layout", stored)
