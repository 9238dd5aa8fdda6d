"""The same questions put to one or more columns. The page, the commands and both APIs all talk through this."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING

from vlmdemo.answer import Event, Finished
from vlmdemo.chat.column import Column, lanes
from vlmdemo.chat.exchange import Exchange, turns_of
from vlmdemo.checkpoints import resolve
from vlmdemo.engine.background import merge_streams
from vlmdemo.engine.closer import Start
from vlmdemo.engine.defaults import sampling_after_loop
from vlmdemo.errors import UserError
from vlmdemo.media import Media, Region, cut
from vlmdemo.request import Options, Request, Turn

if TYPE_CHECKING:
    from vlmdemo.engine.engine import Engine

Thread = list[Exchange]  # one column's side of the conversation
Step = tuple[Exchange, Event]


class Conversation:
    def __init__(
        self, columns: Iterable[Column], shared: Options = Options(), visitor: str = "", earlier: Sequence[Turn] = ()
    ) -> None:
        """`visitor` says whose caches it may use. `earlier` are turns that the caller keeps, as an HTTP client does."""
        self.columns, self.shared, self.visitor, self._earlier = list(columns), shared, visitor, tuple(earlier)
        self.client = ""  # see Request
        self.threads: list[Thread] = [[] for _ in self.columns]
        # By the number of an edited question that has no answer yet: each column's exchanges from there on, for Undo.
        self.replaced: dict[int, list[Thread]] = {}

    def __len__(self) -> int:
        return len(self.threads[0])

    @property
    def questions(self) -> list[Turn]:
        return [exchange.question for exchange in self.threads[0]]

    @property
    def media(self) -> list[Media]:
        """All that it holds, including what Undo would bring back."""
        threads = self.threads[0], *(tails[0] for tails in self.replaced.values())
        return [item for thread in threads for exchange in thread for item in exchange.question.media]

    @property
    def first_open(self) -> int:
        """The number of the first question that some column has yet to answer."""
        waiting = (at for thread in self.threads for at, exchange in enumerate(thread) if not exchange.answer.finish)
        return min(waiting, default=len(self))

    def exchange(self, turn: int, column: int = 0) -> Exchange:
        if not (0 <= column < len(self.threads) and 0 <= turn < len(self)):
            raise UserError("That message is no longer in the conversation.")
        return self.threads[column][turn]

    def request(self, column: int, turn: int, *more: Turn) -> Request:
        """With the column's exchanges before `turn`, and then `more`."""
        turns = *self._earlier, *turns_of(self.threads[column][:turn]), *more
        return self.columns[column].request(turns, self.shared, self.visitor)

    def ask(self, question: Turn) -> None:
        for thread in self.threads:
            thread.append(Exchange(question))

    def retry(self) -> None:
        question = self.exchange(len(self) - 1).question
        for thread in self.threads:
            thread[-1] = Exchange(question, previous=thread[-1])

    def edit(self, turn: int, question: Turn) -> None:
        """Replace a question and all that follows it."""
        if self.exchange(turn).question == question and turn == len(self) - 1:
            self.retry()
            return
        self.replaced = {at: tails for at, tails in self.replaced.items() if at <= turn}
        tails = [thread[turn:] for thread in self.threads]
        if any(exchange.answer.tokens for tail in tails for exchange in tail):
            self.replaced.setdefault(turn, tails)
        for thread in self.threads:
            thread[turn:] = [Exchange(question)]

    def undo(self) -> Turn:
        """Take back the last question. If it was an edit that got no answer, what it replaced comes back."""
        turn = len(self) - 1
        question, tails = self.exchange(turn).question, self.replaced.pop(turn, None)
        for at, thread in enumerate(self.threads):
            thread[turn:] = tails[at] if tails else []
        return question

    def continue_answer(self, column: int) -> None:
        last = self.exchange(len(self) - 1, column)
        if not last.can_continue:
            raise UserError("That answer cannot be continued. Retry it, or send a new message.")
        last.reopen(self.shared.max_new_tokens)

    def resample(self, column: int) -> None:
        """Ask the last question again as it was asked, but with sampling that may get the model out of its loop."""
        last = self.exchange(len(self) - 1, column)
        if last.request is None:
            raise UserError("That question has not been asked yet.")
        options = last.request.options.with_sampling(sampling_after_loop(resolve(last.request.model)))
        options = replace(options, seed=None, max_new_tokens=self.shared.max_new_tokens)
        request = replace(last.request, options=options, answer_prefix=())
        self.threads[column][-1] = Exchange(last.question, request=request, previous=last)

    def look_closer(self, column: int, region: Region | None = None) -> None:
        """At the last answer. With a `region`, there and not where the model would choose."""
        last = self.exchange(len(self) - 1, column)
        if not last.can_look_closer:
            raise UserError("A closer look needs an answer about a picture, from a model that runs here.")
        request, closer = last.resolved_request, last.answer.closer
        chosen = (closer.input, cut(request.media[closer.input], region)) if closer and region else None
        request = replace(request, options=replace(request.options, closer=True))
        start = Start(last.answer.first_look, chosen)
        self.threads[column][-1] = Exchange(last.question, request=request, previous=last, closer_from=start)

    def add_column(self, column: Column) -> None:
        """The next run asks it all the questions so far."""
        self.columns.append(column)
        for threads in (self.threads, *self.replaced.values()):
            threads.append([Exchange(exchange.question) for exchange in threads[0]])

    def keep_columns(self, numbers: Sequence[int]) -> None:
        """These alone, in this order."""
        self.columns = [self.columns[at] for at in numbers]
        for threads in (self.threads, *self.replaced.values()):
            threads[:] = [threads[at] for at in numbers]

    def run(self, engine: "Engine") -> Generator[Step, None, None]:
        """Answer all that is open. Closing the generator stops every column."""
        try:
            yield from merge_streams([self._lane(engine, each) for each in lanes(self.columns, engine.is_loaded)])
        finally:
            self._end_run()

    def _lane(self, engine: "Engine", columns: Sequence[int]) -> Generator[Step, None, None]:
        # Question by question, since a column that is catching up needs each answer for the next.
        for turn in range(self.first_open, len(self)):
            due = {at: self.threads[at][turn] for at in columns if not self.threads[at][turn].answer.finish}
            requests = [each.request or self.request(at, turn, each.question) for at, each in due.items()]
            sent = [replace(request, visitor=self.visitor, client=self.client) for request in requests]
            with engine.answers(sent, [each.closer_from for each in due.values()]) as streams:
                runs = list(map(_answer, due.values(), requests, streams))
                # Columns on one model share its steps. Models take turns, so that only one needs to fit.
                keys = [(each.model, each.four_bit) for each in requests] if engine.most_at_once > 1 else runs
                for _, together in groupby(zip(keys, runs, strict=True), itemgetter(0)):
                    yield from merge_streams([run for _, run in together])

    def _end_run(self) -> None:
        """A retry that brought nothing gives the earlier answer back."""
        turn = len(self) - 1
        if any(thread[turn].answer.tokens for thread in self.threads):
            self.replaced.pop(turn, None)
        for thread in self.threads:
            last = thread[turn]
            previous, last.previous = last.previous, None
            if not last.answer.finish:
                last.answer.add(Finished("stopped"))
            if previous and previous.answer.tokens and not last.answer.tokens:
                attempt = "closer look" if last.closer_from else "retry"
                thread[turn] = replace(previous, error=last.error and f"The {attempt} failed. {last.error}")


def _answer(exchange: Exchange, request: Request, events: Generator[Event, None, None]) -> Generator[Step, None, None]:
    exchange.request = request
    with closing(exchange.run(events)) as added:
        yield from ((exchange, event) for event in added)
