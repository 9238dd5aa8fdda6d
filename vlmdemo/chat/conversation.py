"""The same questions put to one or more columns. The page, the commands and both APIs all talk through this."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from copy import copy
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING

from vlmdemo.chat.column import Column, assign_lanes
from vlmdemo.chat.exchange import Exchange, flatten_to_turns
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Options
from vlmdemo.engine.answer import Event, Finished
from vlmdemo.engine.background import merge_streams
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.closer import CloserStart
from vlmdemo.engine.defaults import choose_sampling_after_loop
from vlmdemo.families.request import Request, Turn
from vlmdemo.media import Media, Region, cut_region

if TYPE_CHECKING:
    from vlmdemo.engine.engine import Engine

Thread = list[Exchange]  # one column's side of the conversation
ExchangeEvent = tuple[Exchange, Event]

MAX_COLUMNS = 16


@dataclass
class ReplacedTurns:
    """What an edit, or a retry that was stopped halfway, took away: each column's exchanges from `turn` on."""

    turn: int
    tails: list[Thread]


@dataclass
class RemovedColumn:
    """A column that was taken out, with all that it needs to come back."""

    position: int
    column: Column
    thread: Thread
    tails: list[Thread]  # its share of each of the conversation's `replaced` at that time


class Conversation:
    def __init__(
        self, columns: Iterable[Column], shared: Options = Options(), visitor: str = "", earlier: Sequence[Turn] = ()
    ) -> None:
        """`visitor` says whose caches it may use. `earlier` are turns that the caller keeps, as an HTTP client does."""
        self.columns, self.shared, self.visitor, self._earlier = list(columns), shared, visitor, tuple(earlier)
        self.client = ""  # see Request
        self.threads: list[Thread] = [[] for _ in self.columns]
        # What Undo can bring back, the latest last.
        self.replaced_turns: list[ReplacedTurns] = []
        self.removed_columns: list[RemovedColumn] = []

    def __len__(self) -> int:
        return len(self.threads[0])

    @property
    def questions(self) -> list[Turn]:
        return [exchange.question for exchange in self.threads[0]]

    @property
    def media(self) -> list[Media]:
        """All that it holds, including what Undo would bring back."""
        threads = self.threads[0], *(replaced.tails[0] for replaced in self.replaced_turns)
        return [item for thread in threads for exchange in thread for item in exchange.question.media]

    @property
    def first_unanswered_turn(self) -> int:
        """The number of the first question that some column has yet to answer."""
        waiting = (at for thread in self.threads for at, exchange in enumerate(thread) if not exchange.answer.finish)
        return min(waiting, default=len(self))

    @property
    def next_to_restore(self) -> ReplacedTurns | RemovedColumn | None:
        """Return what Undo would bring back now, or None if it would only take back the last message."""
        if self.removed_columns:
            removed = self.removed_columns[-1]
            if len(removed.thread) == len(self) and len(removed.tails) == len(self.replaced_turns):
                return removed
        if self.replaced_turns and self.replaced_turns[-1].turn == len(self) - 1:
            return self.replaced_turns[-1]
        return None

    def get_exchange(self, turn: int, column: int = 0) -> Exchange:
        if not (0 <= column < len(self.threads) and 0 <= turn < len(self)):
            raise UserError("That message is no longer in the conversation.")
        return self.threads[column][turn]

    def build_request(self, column: int, turn: int, *more: Turn) -> Request:
        """With the column's exchanges before `turn`, and then `more`."""
        turns = *self._earlier, *flatten_to_turns(self.threads[column][:turn]), *more
        return self.columns[column].make_request(turns, self.shared, self.visitor)

    def ask(self, question: Turn) -> None:
        for thread in self.threads:
            thread.append(Exchange(question))

    def retry(self) -> None:
        question = self.get_exchange(len(self) - 1).question
        for thread in self.threads:
            thread[-1] = Exchange(question, previous=thread[-1])

    def edit(self, turn: int, question: Turn) -> None:
        """Replace a question and all that follows it."""
        if self.get_exchange(turn).question == question and turn == len(self) - 1:
            self.retry()
            return
        self.replaced_turns.append(ReplacedTurns(turn, [thread[turn:] for thread in self.threads]))
        for thread in self.threads:
            thread[turn:] = [Exchange(question)]

    def undo(self) -> Turn | None:
        """Take back the last message, edit or removal of a column. Return the question that is no longer asked."""
        restored = self.next_to_restore
        if isinstance(restored, RemovedColumn):
            self._restore_column()
            return None
        turn = len(self) - 1
        question = self.get_exchange(turn).question
        tails = self.replaced_turns.pop().tails if restored else [[] for _ in self.threads]
        for thread, tail in zip(self.threads, tails, strict=True):
            thread[turn:] = tail
        is_still_asked = tails[0] and tails[0][0].question == question
        return None if is_still_asked else question

    def continue_answer(self, column: int) -> None:
        last = self.get_exchange(len(self) - 1, column)
        if not last.can_continue:
            raise UserError("That answer cannot be continued. Retry it, or send a new message.")
        last.reopen(self.shared.max_new_tokens)

    def resample(self, column: int) -> None:
        """Ask the last question again as it was asked, but with sampling that may get the model out of its loop."""
        last = self.get_exchange(len(self) - 1, column)
        if last.request is None:
            raise UserError("That question has not been asked yet.")
        options = last.request.options.with_sampling(choose_sampling_after_loop(resolve(last.request.model)))
        options = replace(options, seed=None, max_new_tokens=self.shared.max_new_tokens)
        request = replace(last.request, options=options, answer_prefix=())
        self.threads[column][-1] = Exchange(last.question, request=request, previous=last)

    def look_closer(self, column: int, region: Region | None = None) -> None:
        """At the last answer. With a `region`, there and not where the model would choose."""
        last = self.get_exchange(len(self) - 1, column)
        if not last.can_look_closer:
            raise UserError("A closer look needs an answer about a picture, from a model that runs here.")
        request, closer = last.resolved_request, last.answer.closer
        chosen = (closer.input, cut_region(request.media[closer.input], region)) if closer and region else None
        request = replace(request, options=replace(request.options, closer=True))
        start = CloserStart(last.answer.first_look, chosen)
        self.threads[column][-1] = Exchange(last.question, request=request, previous=last, closer_start=start)

    def add_column(self, column: Column) -> None:
        """The next run asks it all the questions so far."""
        self.columns.append(column)
        for threads in self._by_column():
            threads.append([Exchange(exchange.question) for exchange in threads[0]])

    def remove_column(self, position: int) -> None:
        """Take a column out, so that Undo can bring it back with its answers."""
        thread, *tails = (threads.pop(position) for threads in self._by_column())
        self.removed_columns.append(RemovedColumn(position, self.columns.pop(position), thread, tails))

    def reorder_columns(self, order: Sequence[int]) -> None:
        self.columns = [self.columns[position] for position in order]
        for threads in self._by_column():
            threads[:] = [threads[position] for position in order]

    def copy_without_undo(self) -> "Conversation":
        """Return a copy to hand to others, which lacks what was edited away or removed.

        What an edit replaced stays until that edit has its answers, since it is the only whole version until then.
        """
        shared = copy(self)
        shared.replaced_turns, shared.removed_columns = [], []
        restored = self.next_to_restore
        if isinstance(restored, ReplacedTurns) and not all(thread[-1].has_succeeded for thread in self.threads):
            shared.replaced_turns = [restored]
        return shared

    def mark_interrupted(self, cause: str) -> bool:
        """End the answers that were under way when this conversation was stored. Return whether there were any."""
        exchanges = [exchange for thread in self.threads for exchange in thread]
        interrupted = [exchange for exchange in exchanges if exchange.request and not exchange.answer.finish]
        last_round = [thread[-1] for thread in self.threads if thread]
        # If some column has answered, the others may have been added since, and will catch up.
        if not any(exchange.answer.finish for exchange in last_round):
            interrupted += last_round
        for exchange in interrupted:
            exchange.answer.finish, exchange.error = "error", cause
        return bool(interrupted)

    def run(self, engine: "Engine") -> Generator[ExchangeEvent, None, None]:
        """Answer all that is open. Closing the generator stops every column."""
        with self.finish_answers_on_exit():
            yield from self.stream(engine)

    @contextmanager
    def finish_answers_on_exit(self, explain_stop: Callable[[], str] = lambda: "") -> Iterator[None]:
        """Settle the open answers when the block ends, however early that is.

        `explain_stop` says why they were cut short, or returns nothing if the user asked for it.
        """
        open_exchanges = [exchange for thread in self.threads for exchange in thread if not exchange.answer.finish]
        try:
            yield
        finally:
            for thread in self.threads:
                if not thread[-1].answer.finish:
                    thread[-1].answer.add(Finished("stopped"))
            cause = explain_stop()
            for exchange in open_exchanges:
                if cause and exchange.answer.finish == "stopped":
                    exchange.answer.finish, exchange.error = "error", cause
            self._settle_retries()

    def stream(self, engine: "Engine") -> Generator[ExchangeEvent, None, None]:
        """Yield the events of every open answer. Call it inside `answering`."""
        return merge_streams([self._lane(engine, columns) for columns in assign_lanes(self.columns, engine.is_loaded)])

    def _by_column(self) -> list[list[Thread]]:
        """Return every list that holds one thread for each column."""
        return [self.threads, *(replaced.tails for replaced in self.replaced_turns)]

    def _restore_column(self) -> None:
        if len(self.columns) >= MAX_COLUMNS:
            raise UserError(f"The removed column cannot come back, since there are {MAX_COLUMNS} already.")
        removed = self.removed_columns.pop()
        self.columns.insert(removed.position, removed.column)
        for threads, thread in zip(self._by_column(), [removed.thread, *removed.tails], strict=True):
            threads.insert(removed.position, thread)

    def _lane(self, engine: "Engine", columns: Sequence[int]) -> Generator[ExchangeEvent, None, None]:
        # Question by question, since a column that is catching up needs each answer for the next.
        for turn in range(self.first_unanswered_turn, len(self)):
            due = {at: self.threads[at][turn] for at in columns if not self.threads[at][turn].answer.finish}
            requests = [each.request or self.build_request(at, turn, each.question) for at, each in due.items()]
            sent = [replace(request, visitor=self.visitor, client=self.client) for request in requests]
            with engine.answer_together(sent, [each.closer_start for each in due.values()]) as streams:
                runs = list(map(_answer, due.values(), requests, streams))
                # Columns on one model share its steps. Models take turns, so that only one needs to fit.
                keys = (
                    [(each.model, each.four_bit) for each in requests] if engine.max_concurrent_requests > 1 else runs
                )
                for _, together in groupby(zip(keys, runs, strict=True), itemgetter(0)):
                    yield from merge_streams([run for _, run in together])

    def _settle_retries(self) -> None:
        """Let a retry replace the earlier answer only if it succeeded, or if the user stopped it after some text."""
        earlier_round, is_half_replaced = [], False
        for thread in self.threads:
            retry = thread[-1]
            earlier, retry.previous = retry.previous, None
            if earlier is None or not earlier.answer.tokens:
                earlier_round.append([retry])
                continue
            earlier_round.append([earlier])
            if retry.answer.finish == "stopped" and retry.answer.tokens:
                is_half_replaced = True
            elif not retry.has_succeeded:
                attempt = "closer look" if retry.closer_start else "retry"
                error = f"The {attempt} failed. {retry.error}" if retry.error else earlier.error
                thread[-1] = replace(earlier, error=error)
        if is_half_replaced:
            self.replaced_turns.append(ReplacedTurns(len(self) - 1, earlier_round))


def _answer(
    exchange: Exchange, request: Request, events: Generator[Event, None, None]
) -> Generator[ExchangeEvent, None, None]:
    exchange.request = request
    with closing(exchange.run(events)) as added:
        yield from ((exchange, event) for event in added)
