"""A conversation puts the same questions to one or more columns. The page, the commands and both APIs all use it.

- A *column* is a model with its own settings. A chat has one column, and a comparison has several. Where a method
  takes `column` as a number, that is its position, from 0.
- An *exchange* is one question with one column's answer.
- A *thread* is one column's exchanges, in order. All threads of a conversation have the same length.
- A *turn* number is a position in the threads, from 0. The class `Turn` is one message, by the user or the model.
- A *conversion* is the answer to the task "markdown". Its message takes a turn for each page: see `conversion.py`.
- A *tail* is the end of a thread, from some turn on. Undo keeps the tails that an edit replaced.

Methods such as `ask`, `retry` and `edit` only add unanswered exchanges. `run` then has the models answer them.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from copy import copy
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from vlmdemo.chat.column import Column, assign_lanes
from vlmdemo.chat.conversion import (
    Conversion,
    find_message,
    flatten_to_turns,
    is_resumable,
    join_question,
    list_messages,
    split_question,
)
from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.searches import make_search_refusal
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Options
from vlmdemo.engine.answer import Event, Finished
from vlmdemo.engine.background import merge_streams
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.closer import ChosenRegion, CloserStart
from vlmdemo.engine.defaults import choose_sampling_after_loop
from vlmdemo.families.request import Request, Turn
from vlmdemo.media import Media, Region, cut_region

if TYPE_CHECKING:
    from vlmdemo.engine.engine import Engine

MAX_COLUMNS = 16
_MAX_FAILED_PAGES = 3  # A conversion ends once this many pages in a row have failed.

Thread = list[Exchange]


class ExchangeEvent(NamedTuple):
    """An event of an answer, with the exchange that it belongs to."""

    exchange: Exchange
    event: Event


EventStream = Generator[ExchangeEvent, None, None]


@dataclass
class ReplacedTurns:
    """The exchanges that were replaced by an edit, or by a retry that was stopped halfway. Undo restores them."""

    turn: int  # The first turn that was replaced.
    tails: list[Thread]  # For each column, its exchanges from that turn on.


@dataclass
class RemovedColumn:
    """A column that was removed, with everything that Undo needs to restore it."""

    position: int
    column: Column
    thread: Thread
    tails: list[Thread]  # The column's tail from each of the conversation's `replaced_turns`, as of its removal.


class Conversation:
    """The columns, their threads, and the changes that Undo can reverse."""

    def __init__(
        self,
        columns: Iterable[Column],
        shared: Options = Options(),
        visitor: str = "",
        earlier_turns: Sequence[Turn] = (),
    ) -> None:
        """Start a conversation with no questions.

        `shared` holds the options for all columns, which a column may override. `visitor` names who asks, such as a
        browser. A request reuses only what the engine cached for the same visitor. `earlier_turns` are messages that
        the caller keeps itself, as an HTTP client does. They are put at the start of every request.
        """
        self.columns = list(columns)
        self.shared = shared
        self.visitor = visitor
        # The scheduler shares the device fairly between clients. If this is empty, the visitor is the client.
        # The Python API sets it, since all its chats share one visitor.
        self.client = ""
        self._earlier_turns = tuple(earlier_turns)
        self.threads: list[Thread] = [[] for _ in self.columns]
        # These are the two stacks for Undo. The latest change is last.
        self.replaced_turns: list[ReplacedTurns] = []
        self.removed_columns: list[RemovedColumn] = []

    def __len__(self) -> int:
        """Return the number of questions."""
        return len(self.threads[0])

    @property
    def questions(self) -> list[Turn]:
        return [exchange.question for exchange in self.threads[0]]

    @property
    def media(self) -> list[Media]:
        """Return the media of all questions, including the questions that Undo could restore.

        All columns are asked the same questions, so the first column's are enough. That holds for a removed column
        too: Undo restores it before it takes back any of its questions.
        """
        exchanges = list(self.threads[0])
        for replaced in self.replaced_turns:
            exchanges += replaced.tails[0]
        return [media for exchange in exchanges for media in exchange.question.media]

    @property
    def first_unanswered_turn(self) -> int:
        """Return the first turn that some column has not finished answering, or `len(self)` if there is none."""
        unanswered_turns = [
            turn for thread in self.threads for turn, exchange in enumerate(thread) if not exchange.answer.finish
        ]
        return min(unanswered_turns, default=len(self))

    @property
    def next_to_restore(self) -> ReplacedTurns | RemovedColumn | None:
        """Return what Undo would restore now, or None if it would only take back the last message."""
        if self.removed_columns:
            removed = self.removed_columns[-1]
            # A column fits again only once the messages and edits since its removal have been undone.
            if len(removed.thread) == len(self) and len(removed.tails) == len(self.replaced_turns):
                return removed
        # Likewise, an edit is undone only once the messages that followed it have been taken back.
        if self.replaced_turns and self._last_message_start <= self.replaced_turns[-1].turn < len(self):
            return self.replaced_turns[-1]
        return None

    @property
    def _last_turn(self) -> int:
        return len(self) - 1

    @property
    def _last_message_start(self) -> int:
        return find_message(self.threads[0], self._last_turn).start if len(self) else 0

    def get_exchange(self, turn: int, column: int = 0) -> Exchange:
        """Return a column's exchange at a turn. Raise UserError if there is none, as when a page is out of date."""
        if not (0 <= column < len(self.threads) and 0 <= turn < len(self)):
            raise UserError("That message is no longer in the conversation.")
        return self.threads[column][turn]

    def get_message(self, turn: int) -> Turn:
        """Return the message that a turn belongs to, as the user sent it. That of a conversion has all its pages."""
        conversion = self.get_conversion(turn)
        return conversion.question if conversion else self.get_exchange(turn).question

    def get_conversion(self, turn: int, column: int = 0) -> Conversion | None:
        """Return the column's conversion that a turn is a page of, or None if that turn has another task."""
        if not self.get_exchange(turn, column).question.is_conversion:
            return None
        thread = self.threads[column]
        turns = find_message(thread, turn)
        return Conversion(turns, thread[turns.start : turns.stop])

    def build_request(self, column: int, turn: int, question: Turn) -> Request:
        """Return the request that asks a column a question, after the column's exchanges before `turn`.

        A conversion is asked without them. Given all its pages, this returns the request for the first.
        """
        if question.is_conversion:
            first_page = self._split_message(turn, question)[0] if len(question.media) != 1 else question
            return self.columns[column].make_request([first_page], self.shared, self.visitor)
        history = flatten_to_turns(self.threads[column][:turn])
        turns = (*self._earlier_turns, *history, question)
        return self.columns[column].make_request(turns, self.shared, self.visitor)

    def correct_box_format(self, turn: int, column: int, box_format: str | None) -> None:
        """Read an answer's boxes in another format, and likewise its model's other answers in that column."""
        request = self.get_exchange(turn, column).request
        if request is None:
            raise UserError("That question has not been asked yet.")
        for exchange in self.threads[column]:
            if exchange.request and exchange.request.model == request.model:
                exchange.correct_box_format(box_format)
        if self.columns[column].model == request.model:  # Its next answers follow too.
            self.columns[column] = replace(self.columns[column], box_format=box_format)

    # Changing the questions.

    def ask(self, question: Turn) -> None:
        """Add a question for every column. A conversion adds one for each of its pages."""
        questions = self._split_message(len(self), question)
        for thread in self.threads:
            thread += [Exchange(question) for question in questions]

    def _split_message(self, turn: int, question: Turn) -> list[Turn]:
        """Return the questions for a message at this turn. A conversion with no files is of the latest ones."""
        if question.is_conversion and not question.media:
            thread = self.threads[0][:turn]
            messages = [join_question(thread[turns.start : turns.stop]) for turns in list_messages(thread)]
            with_media = [message for message in (*self._earlier_turns, *messages) if message.media]
            question = question.with_media(with_media[-1].media if with_media else ())
        return split_question(question)

    def retry(self) -> None:
        """Ask every column the last question again. An earlier answer comes back if its retry fails."""
        question = self.get_exchange(self._last_turn).question
        if question.page_index:  # All the pages are converted again, and Undo brings the earlier ones back.
            self._replace_from(self._last_message_start, self.get_message(self._last_turn))
            return
        for thread in self.threads:
            thread[-1] = Exchange(question, previous=thread[-1])

    def edit(self, turn: int, question: Turn) -> None:
        """Replace a question and everything after it."""
        is_unchanged = self.get_message(turn) == question
        start = find_message(self.threads[0], turn).start
        if is_unchanged and start == self._last_message_start:
            self.retry()
        else:
            self._replace_from(start, question)

    def resume_conversion(self, turn: int, column: int | None = None) -> None:
        """Reopen the unfinished pages of the conversion that a turn belongs to, in one column or in all.

        A page that was cut off goes on where it ended, unless the column has another model by now.
        """
        reopened_count = 0
        for position in range(len(self.columns)) if column is None else [column]:
            conversion = self.get_conversion(turn, position)
            if conversion is None:
                continue
            for page_turn, page in zip(conversion.turns, conversion.pages, strict=True):
                if not is_resumable(page):
                    continue
                reopened_count += 1
                has_same_model = page.request and page.request.model == self.columns[position].model
                if page.can_continue and has_same_model and not page.error_type:
                    page.reopen(self.shared.max_new_tokens)
                else:
                    self.threads[position][page_turn] = Exchange(page.question)
        if not reopened_count:
            raise UserError("There are no pages left to convert.")

    def _replace_from(self, turn: int, question: Turn) -> None:
        questions = self._split_message(turn, question)
        tails = [thread[turn:] for thread in self.threads]
        self.replaced_turns.append(ReplacedTurns(turn, tails))
        for thread in self.threads:
            thread[turn:] = [Exchange(question) for question in questions]

    def undo(self) -> Turn | None:
        """Take back the last message, edit or removal of a column. Return the question that is no longer asked."""
        to_restore = self.next_to_restore
        if isinstance(to_restore, RemovedColumn):
            self._restore_column()
            return None
        question = self.get_message(self._last_turn)
        turn = to_restore.turn if to_restore else self._last_message_start
        if to_restore is None:
            for thread in self.threads:
                del thread[turn:]
            return question
        self.replaced_turns.pop()
        for thread, tail in zip(self.threads, to_restore.tails, strict=True):
            thread[turn:] = tail
        if turn < len(self) and self.get_message(turn) == question:
            return None  # Only the answers had been replaced.
        return question

    # Reworking one column's last answer.

    def continue_answer(self, column: int) -> None:
        """Reopen a column's last answer, so that the next run continues it from where it was cut off."""
        last = self.get_exchange(self._last_turn, column)
        if last.question.is_search:
            raise UserError("A search cannot be continued. Retry it, or search the span that is left.")
        if not last.can_continue:
            raise UserError("That answer cannot be continued. Retry it, or send a new message.")
        last.reopen(self.shared.max_new_tokens)  # The user may have changed the length since the answer began.

    def retry_after_loop(self, column: int) -> None:
        """Repeat a column's last request, with sampling settings that may get the model out of a repetition loop."""
        last = self.get_exchange(self._last_turn, column)
        if last.request is None:
            raise UserError("That question has not been asked yet.")
        sampling = choose_sampling_after_loop(resolve(last.request.model))
        options = last.request.options.with_sampling(sampling)
        options = replace(options, seed=None, max_new_tokens=self.shared.max_new_tokens)
        request = replace(last.request, options=options, answer_prefix=())
        self.threads[column][-1] = Exchange(last.question, request=request, previous=last)

    def retry_with_frames(self, column: int, frame_count: int) -> None:
        """Repeat a column's last request with this many frames of a clip. Later questions are not affected."""
        last = self.get_exchange(self._last_turn, column)
        if last.request is None:
            raise UserError("That question has not been asked yet.")
        options = replace(last.request.options, frames=frame_count)
        request = replace(last.request, options=options, answer_prefix=())
        self.threads[column][-1] = Exchange(last.question, request=request, previous=last)

    def look_closer(self, column: int, region: Region | None = None) -> None:
        """Redo a column's last answer with a closer look, which asks again about regions of the picture.

        The model chooses the regions. If the answer has had a closer look already, the user may give a `region` of
        the picture that it looked at. Otherwise `region` is ignored.
        """
        last = self.get_exchange(self._last_turn, column)
        if last.question.is_search:
            raise make_search_refusal("closer look")
        if not last.can_look_closer:
            raise UserError("A closer look needs an answer about a picture, from a model that runs here.")
        request = last.resolved_request
        earlier_closer = last.answer.closer
        start = CloserStart(first_answer=last.answer.first_look)
        if earlier_closer and region:
            picture = request.media[earlier_closer.input]
            chosen_region = ChosenRegion(earlier_closer.input, cut_region(picture, region))
            start = start._replace(chosen_region=chosen_region, earlier_looks=earlier_closer.answers[1:])
        request = replace(request, options=replace(request.options, closer=True))
        self.threads[column][-1] = Exchange(last.question, request=request, previous=last, closer_start=start)

    # Changing the columns.

    def add_column(self, column: Column) -> None:
        """Add a column. The next run asks it all the questions so far."""
        self.columns.append(column)
        for threads in self._list_thread_groups():
            threads.append([Exchange(exchange.question) for exchange in threads[0]])

    def remove_column(self, position: int) -> None:
        """Remove a column, in such a way that Undo can restore it with its answers."""
        thread = self.threads.pop(position)
        tails = [replaced.tails.pop(position) for replaced in self.replaced_turns]
        column = self.columns.pop(position)
        self.removed_columns.append(RemovedColumn(position, column, thread, tails))

    def reorder_columns(self, order: Sequence[int]) -> None:
        """Rearrange the columns. `order` lists their present positions in the new order."""
        self.columns = [self.columns[position] for position in order]
        for threads in self._list_thread_groups():
            threads[:] = [threads[position] for position in order]

    def _list_thread_groups(self) -> list[list[Thread]]:
        """Return every list that holds one thread for each column, and so must change when the columns do."""
        return [self.threads, *(replaced.tails for replaced in self.replaced_turns)]

    def _restore_column(self) -> None:
        if len(self.columns) >= MAX_COLUMNS:
            raise UserError(f"The removed column cannot come back, since there are {MAX_COLUMNS} already.")
        removed = self.removed_columns.pop()
        self.columns.insert(removed.position, removed.column)
        self.threads.insert(removed.position, removed.thread)
        for replaced, tail in zip(self.replaced_turns, removed.tails, strict=True):
            replaced.tails.insert(removed.position, tail)

    # Saving and loading.

    def copy_without_undo(self) -> "Conversation":
        """Return a shallow copy to share with others, without the turns and columns that were edited away or removed.

        The turns that an edit replaced are kept until that edit has its answers, since until then they are the only
        complete version.
        """
        duplicate = copy(self)
        duplicate.replaced_turns = []
        duplicate.removed_columns = []
        to_restore = self.next_to_restore
        if isinstance(to_restore, ReplacedTurns) and not all(thread[-1].has_succeeded for thread in self.threads):
            duplicate.replaced_turns = [to_restore]
        return duplicate

    def mark_interrupted(self, cause: str) -> bool:
        """Fail the answers that were under way when this conversation was stored. Return whether there were any."""
        interrupted = [exchange for exchange in self._list_unanswered() if exchange.request]
        last_exchanges = [thread[-1] for thread in self.threads if thread]
        # A question that no column has answered was interrupted too, even if no request had been sent yet.
        # If some column has answered it, the others may have been added since, and will catch up in the next run.
        if not any(exchange.answer.finish for exchange in last_exchanges):
            interrupted += last_exchanges
        for exchange in interrupted:
            if exchange.request or not exchange.question.page_index:
                exchange.mark_failed(cause)
        if interrupted:
            self._stop_open_pages()
        return bool(interrupted)

    # Answering.

    def run(self, engine: "Engine") -> EventStream:
        """Answer every unanswered exchange, and yield the events. Closing the generator stops every column."""
        with self.finish_answers_on_exit():
            yield from self.stream(engine)

    @contextmanager
    def finish_answers_on_exit(self, explain_stop: Callable[[], str] = lambda: "") -> Iterator[None]:
        """Give every column's last answer a final state when the block ends, however early that is.

        `explain_stop` returns the error to show on the answers that were cut short, or an empty string if the user
        asked to stop them.
        """
        unanswered_at_entry = self._list_unanswered()
        try:
            yield
        finally:
            for thread in self.threads:
                if not thread[-1].answer.finish:
                    thread[-1].answer.add(Finished("stopped"))
            self._stop_open_pages()
            cause = explain_stop()
            if cause:
                for exchange in unanswered_at_entry:
                    is_unasked_page = exchange.question.page_index and not exchange.request
                    if exchange.answer.finish == "stopped" and not is_unasked_page:
                        exchange.mark_failed(cause)
            self._commit_or_revert_retries()

    def stream(self, engine: "Engine") -> EventStream:
        """Yield the events of every unanswered exchange. Call this inside `finish_answers_on_exit`."""
        # The lanes run in parallel: one for all the columns on this machine, and one for each column on a server.
        column_lanes = assign_lanes(self.columns, engine.is_loaded)
        return merge_streams([self._stream_lane(engine, lane) for lane in column_lanes])

    def _list_unanswered(self) -> list[Exchange]:
        return [exchange for thread in self.threads for exchange in thread if not exchange.answer.finish]

    def _stop_open_pages(self) -> None:
        """Mark the unanswered pages as stopped, so that they wait for Resume and do not hold up the next question."""
        for exchange in self._list_unanswered():
            if exchange.question.is_conversion:
                exchange.answer.add(Finished("stopped"))

    def _stream_lane(self, engine: "Engine", column_indices: Sequence[int]) -> EventStream:
        """Answer these columns in order, since a column that is catching up needs each answer for the next."""
        for turns in list(list_messages(self.threads[0])):
            if len(turns) == 1:
                yield from self._stream_turns(engine, column_indices, turns)
                continue
            # One model converts all the pages before the next begins, so that each is loaded only once.
            for _, group in groupby(column_indices, key=self._get_weights):
                yield from self._stream_turns(engine, list(group), turns)

    def _get_weights(self, column: int) -> tuple[str, bool]:
        return self.columns[column].model, self.columns[column].four_bit

    def _stream_turns(self, engine: "Engine", column_indices: Sequence[int], turns: range) -> EventStream:
        for turn in turns:
            exchanges = []
            requests = []
            for column in column_indices:
                exchange = self.threads[column][turn]
                if not exchange.answer.finish and _has_given_up(self.threads[column][turns.start : turn]):
                    exchange.answer.add(Finished("stopped"))
                if not exchange.answer.finish:
                    exchanges.append(exchange)
                    requests.append(exchange.request or self.build_request(column, turn, exchange.question))
            if exchanges:
                yield from self._stream_turn(engine, exchanges, requests)

    def _stream_turn(self, engine: "Engine", exchanges: Sequence[Exchange], requests: Sequence[Request]) -> EventStream:
        """Send each exchange's request to the engine, and yield the events of the answers."""
        # Say who is asking now. No request has a client yet, and one that was read from disk has no visitor either.
        requests_to_send = [replace(request, visitor=self.visitor, client=self.client) for request in requests]
        closer_starts = [exchange.closer_start for exchange in exchanges]
        with engine.answer_together(requests_to_send, closer_starts) as engine_streams:
            streams = [
                _run_exchange(exchange, request, events)
                for exchange, request, events in zip(exchanges, requests, engine_streams, strict=True)
            ]
            if engine.max_concurrent_requests > 1:
                # Columns on one model run together, and share its decode steps. Different models run one after
                # another, so that only one of them needs to fit in memory.
                groups = _group_adjacent_streams(requests, streams)
            else:
                groups = [[stream] for stream in streams]
            for group in groups:
                yield from merge_streams(group)

    def _commit_or_revert_retries(self) -> None:
        """Decide, for each column that was retried, whether the new answer or the original stays.

        - A retry that succeeded replaces the original.
        - A retry that the user stopped after some text replaces it too, but Undo can restore the original.
        - After any other retry, the original comes back, unless it had no tokens.
        """
        undo_tails = []  # What Undo would restore. It needs a tail for every column, retried or not.
        has_partial_retry = False
        for thread in self.threads:
            latest = thread[-1]
            original = latest.previous
            latest.previous = None  # The retry has ended.
            if original is None or not original.has_content:  # There is no answer that could be lost.
                undo_tails.append([latest])
                continue
            undo_tails.append([original])
            if latest.answer.finish == "stopped" and latest.has_content:
                has_partial_retry = True
            elif not latest.has_succeeded:
                thread[-1] = _revert_retry(latest, original)
        if has_partial_retry:
            self.replaced_turns.append(ReplacedTurns(self._last_turn, undo_tails))


def _has_given_up(earlier_pages: Sequence[Exchange]) -> bool:
    """Return whether the pages that were last asked have all failed, as when the model's server is down."""
    last_asked = [page for page in earlier_pages if page.request][-_MAX_FAILED_PAGES:]
    return len(last_asked) == _MAX_FAILED_PAGES and all(page.answer.finish == "error" for page in last_asked)


def _run_exchange(exchange: Exchange, request: Request, events: Generator[Event, None, None]) -> EventStream:
    """Add the engine's events to an exchange's answer, and yield each one together with the exchange."""
    exchange.request = request
    with closing(exchange.run(events)) as recorded_events:
        for event in recorded_events:
            yield ExchangeEvent(exchange, event)


def _group_adjacent_streams(requests: Sequence[Request], streams: Sequence[EventStream]) -> list[list[EventStream]]:
    """Group the streams of neighbouring requests that use the same model at the same precision."""
    models = [(request.model, request.four_bit) for request in requests]
    groups = []
    for _, indices in groupby(range(len(streams)), key=lambda index: models[index]):
        groups.append([streams[index] for index in indices])
    return groups


def _revert_retry(retry: Exchange, original: Exchange) -> Exchange:
    """Return the original exchange with the retry's error, if any. It is a copy, since Undo may hold the original."""
    if not retry.error:
        return copy(original)
    attempt = "closer look" if retry.closer_start else "retry"
    return replace(original, error=f"The {attempt} failed. {retry.error}")
