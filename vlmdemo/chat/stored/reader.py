"""Read a conversation from JSON in any released version of the format that `schema.py` defines."""

import base64
import json
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from vlmdemo.chat.column import COLUMN_OPTIONS, Column
from vlmdemo.chat.conversation import Conversation, RemovedColumn, ReplacedTurns, Thread
from vlmdemo.chat.conversion import flatten_to_turns
from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.stored.schema import (
    VERSION,
    StoredAnswer,
    StoredCloser,
    StoredColumn,
    StoredConversation,
    StoredExchange,
    StoredFile,
    StoredNote,
    StoredRegion,
    StoredScan,
    StoredStarted,
    StoredVisual,
)
from vlmdemo.core.errors import UserError
from vlmdemo.core.notes import Note
from vlmdemo.core.options import Options
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Answer, Closer, Scan, Started, Token
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.engine.closer import restrict_to_region
from vlmdemo.families.layout import Crop, Grid, Layout, Visual
from vlmdemo.families.plan import plan, plan_without_tokens
from vlmdemo.families.request import TASKS, Request, Turn
from vlmdemo.media import Clip, Media, MissingFile, Region, cut_region, format_pages, open_media, parse_pages

FindCheckpoint = Callable[[str], Checkpoint | None]  # Returns a model's checkpoint, if the model is known here.
LocateFile = Callable[[StoredFile], Path]  # Returns a path that has an attachment's content and its original name.

_UNKNOWN_SIZE = (1, 1)  # For a missing file, since an attachment's size is not stored.
_NO_LAYOUT = Note("no_layout", "Its tiles are not shown: the file does not hold them, and its model is not here.")


class NewerFormat(UserError):
    """A later release stored the conversation. The message lacks its subject, which `describe` adds."""

    def describe(self, conversation_name: str) -> str:
        return f"{conversation_name} {self}"


def from_json(
    text: str | bytes, locate_file: LocateFile, settings: Settings, find_checkpoint: FindCheckpoint
) -> Conversation:
    """Return the conversation that the JSON holds. Damage raises ValueError, or another built-in error.

    An attachment that is not at the path from `locate_file` becomes a `MissingFile`.
    """
    content = json.loads(text)
    if content["version"] > VERSION:
        raise NewerFormat(f"was saved by a newer vlmdemo (format {content['version']}). Upgrade.")
    stored = StoredConversation.model_validate(content)
    _check_columns_match(stored)
    reader = _ThreadReader(_AttachmentOpener(stored, locate_file, settings), find_checkpoint)

    columns = [_read_column(stored_column) for stored_column in stored.columns]
    conversation = Conversation(columns, Options.from_stored(stored.shared.model_dump()))
    conversation.replaced_turns = [ReplacedTurns(tail.turn, []) for tail in stored.columns[0].earlier]
    for position, stored_column in enumerate(stored.columns):
        thread, tails = reader.read_thread_and_tails(stored_column)
        conversation.threads[position] = thread
        for replaced, tail in zip(conversation.replaced_turns, tails, strict=True):
            replaced.tails.append(tail)
    for removed in stored.removed:
        column = _read_column(removed)
        thread, tails = reader.read_thread_and_tails(removed)
        conversation.removed_columns.append(RemovedColumn(removed.position, column, thread, tails))
    return conversation


def _check_columns_match(stored: StoredConversation) -> None:
    """Raise ValueError unless all columns have the same turns, now and after any number of undos."""

    def measure_tails(column: StoredColumn) -> list[tuple[int, int]]:
        return [(tail.turn, len(tail.exchanges)) for tail in column.earlier]

    first = stored.columns[0]
    for column in stored.columns:
        if len(column.exchanges) != len(first.exchanges) or measure_tails(column) != measure_tails(first):
            raise ValueError("its columns differ in length")
    for removed in stored.removed:
        if measure_tails(removed) != measure_tails(first)[: len(removed.earlier)]:
            raise ValueError("a removed column does not fit the others")


def _read_column(stored: StoredColumn) -> Column:
    option_values = {name: getattr(stored, name) for name in COLUMN_OPTIONS}
    return Column(stored.model, stored.four_bit, **option_values)


class _AttachmentOpener:
    """Opens a conversation's attachments, each file only once."""

    def __init__(self, stored: StoredConversation, locate_file: LocateFile, settings: Settings) -> None:
        self._locate_file = locate_file
        # The limit is on one message's pages. All the messages together may ask about more pages of a document.
        self._settings = replace(settings, max_pages=sys.maxsize)
        self._open_files: dict[tuple[str, str], list[Media]] = {}  # By digest and name.
        self._pages_by_digest: defaultdict[str, list[int]] = defaultdict(list)
        for exchange in _list_all_exchanges(stored):
            for file in exchange.media:
                if file.page:
                    self._pages_by_digest[file.sha256].append(file.page)

    def open(self, file: StoredFile) -> Media:
        """Return the picture, page or clip that was attached, cut to its region."""
        key = (file.sha256, file.name)
        if key not in self._open_files:
            path = self._locate_file(file)
            if not path.exists():
                placeholder = MissingFile(path, digest=file.sha256, size=_UNKNOWN_SIZE, notes=(), page=file.page)
                return _apply_region(placeholder, file.region)
            # Open only the pages that were asked about, since the document may have very many.
            pages = parse_pages(format_pages(self._pages_by_digest[file.sha256]))
            self._open_files[key] = open_media(path, self._settings, pages)
        matching_pages = [media for media in self._open_files[key] if media.page == file.page]
        (media,) = matching_pages  # This raises ValueError if the file has no such page.
        if media.digest != file.sha256:
            raise ValueError(f"{media.path.name} has changed")
        return _apply_region(media, file.region)


def _list_all_exchanges(stored: StoredConversation) -> Iterator[StoredExchange]:
    """Yield every exchange, also those that were edited away or are in a removed column."""
    for column in (*stored.columns, *stored.removed):
        yield from column.exchanges
        for tail in column.earlier:
            yield from tail.exchanges


def _check_follows_page(stored: StoredExchange, thread: Thread) -> None:
    previous = thread[-1].question if thread else Turn.from_user()
    if not (stored.task == "markdown" and previous.is_conversion and previous.page_index == stored.page_index - 1):
        raise ValueError("the pages of a conversion are out of order")


class _ThreadReader:
    """Turns stored exchanges into live ones. `previous_visuals` are always the inputs of the answer one turn back."""

    def __init__(self, attachments: _AttachmentOpener, find_checkpoint: FindCheckpoint) -> None:
        self._attachments = attachments
        self._find_checkpoint = find_checkpoint

    def read_thread_and_tails(self, stored: StoredColumn) -> tuple[Thread, list[Thread]]:
        """Return a column's exchanges, and the tails that Undo brings back."""
        thread = self._read_exchanges(stored.exchanges, preceding=[])
        tails: list[Thread] = []
        # A tail follows the turns that are there once all later edits have been undone, so go back edit by edit.
        thread_after_undo = thread
        for stored_tail in reversed(stored.earlier):
            preceding = thread_after_undo[: stored_tail.turn]
            tail = self._read_exchanges(stored_tail.exchanges, preceding)
            tails.insert(0, tail)
            thread_after_undo = preceding + tail
        return thread, tails

    def _read_exchanges(self, stored_exchanges: Sequence[StoredExchange], preceding: Thread) -> Thread:
        thread = list(preceding)
        earlier_turns: tuple[Turn, ...] = ()
        flattened_count = 0
        previous_visuals: Sequence[Visual] = ()  # The writer also starts each tail with none.
        for stored in stored_exchanges:
            if stored.page_index:
                _check_follows_page(stored, thread)
            if stored.task == "markdown":  # A page is sent alone.
                exchange = self._read_exchange(stored, (), previous_visuals)
            else:
                earlier_turns += flatten_to_turns(thread[flattened_count:])
                flattened_count = len(thread)
                exchange = self._read_exchange(stored, earlier_turns, previous_visuals)
            thread.append(exchange)
            previous_visuals = exchange.visuals
        return thread[len(preceding) :]

    def _read_exchange(
        self, stored: StoredExchange, earlier_turns: Sequence[Turn], previous_visuals: Sequence[Visual]
    ) -> Exchange:
        """Return the question and its answer, with the request rebuilt from `earlier_turns` if one was stored."""
        if stored.task is not None and stored.task not in TASKS:
            raise ValueError(f"it has the unknown task {stored.task!r}")
        media = [self._attachments.open(file) for file in stored.media]
        question = replace(Turn.from_user(stored.question, media, stored.task), page_index=stored.page_index)
        answer = _read_bare_answer(stored)
        if not stored.asked:
            return Exchange(question, answer, stored.error)

        options = Options.from_stored(stored.asked.options.model_dump())
        request = Request(stored.asked.model, (*earlier_turns, question), options, stored.asked.four_bit)
        answered_request = request
        if stored.closer:
            answer.closer = self._read_closer(stored.closer, request, previous_visuals)
            if answer.is_of_region:
                answered_request = restrict_to_region(request, request.media[stored.closer.input])
        if stored.made:
            answer.started = self._read_started(stored.made, answered_request, previous_visuals)
        if stored.scan:
            answer.scan = _read_scan(stored.scan, request, answer)
        return Exchange(question, answer, stored.error, request)

    def _read_closer(self, stored: StoredCloser, request: Request, previous_visuals: Sequence[Visual]) -> Closer:
        # The first answer saw all the inputs. The others each saw a region of one input. This request still holds
        # that input as it was attached, and `_read_visual` cuts each answer's stored region from it.
        region_request = restrict_to_region(request, request.media[stored.input])
        answers = []
        for index, stored_answer in enumerate(stored.answers):
            answer = _read_bare_answer(stored_answer)
            if stored_answer.made:
                answered_request = request if index == 0 else region_request
                answer.started = self._read_started(stored_answer.made, answered_request, previous_visuals)
            answers.append(answer)
        if stored.kept >= len(answers) or not all(answer.started for answer in answers):
            raise ValueError("a closer look lacks an answer")
        return Closer(tuple(answers), stored.kept, stored.input, stored.chosen)

    def _read_started(self, stored: StoredStarted, request: Request, previous_visuals: Sequence[Visual]) -> Started:
        """Return an answer's `Started` event, with the request's inputs laid out as the model got them."""
        budget = None if stored.budget == "released" else stored.budget
        notes = [_read_note(note) for note in stored.notes]
        if stored.visuals is not None:
            visuals = _read_visuals(stored.visuals, request.media, previous_visuals)
        else:
            # Version 1 did not store layouts, so compute them again if the model is known here.
            # They can be trusted only if they add up to the stored number of visual tokens.
            checkpoint = self._find_checkpoint(stored.model)
            visuals = plan(checkpoint.geometry, request.media, budget, request.options.pruning) if checkpoint else []
            if sum(visual.tokens for visual in visuals) != stored.visual_tokens:
                visuals = [plan_without_tokens(media) for media in request.media]
                notes.append(_NO_LAYOUT)
        return Started(
            model=stored.model,
            source=stored.source,
            revision=stored.revision,
            precision=stored.precision,
            device=stored.device,
            budget=budget,
            seed=stored.seed,
            versions=tuple(stored.versions.items()),
            family=stored.family,
            weights_bytes=stored.weights_bytes,
            prompt_tokens=stored.prompt_tokens,
            visual_tokens=stored.visual_tokens,
            reused_tokens=stored.reused_tokens,
            reasoning_open=stored.reasoning_open,
            notes=tuple(notes),
            prompt=stored.prompt,
            kept=tuple(base64.b64decode(mask) if mask else None for mask in stored.kept),
            answer_tokens=stored.answer_tokens,
            cost=stored.cost,
            options=Options.from_stored(stored.options.model_dump()) if stored.options else request.options,
            visuals=tuple(visuals),
            settings_file=stored.settings_file,
            mark_format=stored.mark_format,
        )


def _read_bare_answer(stored: StoredAnswer) -> Answer:
    """Return an answer that has only its tokens and its finish."""
    tokens = [Token(*token, refused=stored.refused.get(index, "")) for index, token in enumerate(stored.tokens)]
    return Answer(tokens=tokens, finish=stored.finish)


def _read_scan(stored: StoredScan, request: Request, answer: Answer) -> Scan:
    is_of_clip = stored.input < len(request.media) and isinstance(request.media[stored.input], Clip | MissingFile)
    if not (answer.started and request.turns[-1].is_search and is_of_clip):
        raise ValueError("a search does not fit its question")
    return Scan(**stored.model_dump())


def _read_visuals(
    stored_visuals: Sequence[StoredVisual | None], media: Sequence[Media], previous_visuals: Sequence[Visual]
) -> list[Visual]:
    visuals = []
    for index, (stored, item) in enumerate(zip(stored_visuals, media, strict=True)):
        visuals.append(_read_visual(stored, item) if stored else previous_visuals[index])
    return visuals


def _read_visual(stored: StoredVisual, media: Media) -> Visual:
    media = _apply_region(media, stored.region)
    layout = Layout(
        canvas=stored.canvas,
        resized=stored.resized,
        crops=tuple(Crop(*crop) for crop in stored.crops),
        grids=tuple(Grid(*grid) for grid in stored.grids),
        setting=stored.setting,
        tiling=stored.tiling,
        frames=stored.frames,
        frames_per_group=stored.frames_per_group,
        stills=stored.stills,
        notes=tuple(Note(*note) for note in stored.notes),
        basis=stored.basis or ("exact" if stored.grids else "unknown"),
        token_count=stored.token_count,
        sent=stored.sent,
    )
    if isinstance(media, Clip):
        layout = replace(layout, timeline=media.timeline)
    if not _has_fitting_frames(layout, media):
        raise ValueError(f"the frames of {media.name} do not fit it")
    return Visual(media, layout, stored.released_tokens, stored.pruning)


def _has_fitting_frames(layout: Layout, media: Media) -> bool:
    """Tell whether a clip's layout names frames that the clip has, and a picture's layout names none."""
    if isinstance(media, MissingFile):
        return True
    if isinstance(media, Clip):
        return bool(layout.frames) and max(layout.frames) < layout.timeline.count
    return not layout.frames


def _apply_region(media: Media, stored: StoredRegion | None) -> Media:
    region = Region(stored.box, stored.span) if stored else None
    if isinstance(media, MissingFile):
        return replace(media, region=region)
    if region == media.region:
        return media
    return cut_region(media, region)


def _read_note(stored: StoredNote | str) -> Note:
    if not isinstance(stored, str):
        return Note(*stored)
    # Version 1 stored only the text, so infer the kind from the wording that version 1 used.
    if stored.startswith("The server cut the input differently"):
        return Note("server_layout", stored)
    if "timed still" in stored:
        return Note("stills", stored)
    return Note("layout", stored)
