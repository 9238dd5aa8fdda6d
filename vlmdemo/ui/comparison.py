"""One visitor's comparison: a thread for each column, all with the same questions."""

import secrets
import threading
from collections.abc import Generator
from contextlib import closing

from vlmdemo.answer import Finished
from vlmdemo.checkpoints import resolve
from vlmdemo.compare.column import Column, lanes
from vlmdemo.compare.saved import Saved
from vlmdemo.compare.votes import Outcome, Votes
from vlmdemo.conversation import Options, Request, Turn
from vlmdemo.engine.background import together
from vlmdemo.engine.checks import check_task
from vlmdemo.engine.defaults import with_defaults
from vlmdemo.engine.engine import Engine
from vlmdemo.errors import UserError
from vlmdemo.exchange import history
from vlmdemo.settings import Settings
from vlmdemo.ui import columns as editing
from vlmdemo.ui.answering import answer
from vlmdemo.ui.thread import Entry, Thread

COUNTS = range(2, 5)


class Comparison:
    def __init__(self, columns: list[Column]) -> None:
        self.columns, self.threads = list(columns), [Thread() for _ in columns]
        self.shared = Options()  # as last sent
        self.blind = False  # whether the next conversation is to be
        self.order: list[int] | None = None  # the columns as they are shown, for as long as that is a secret
        self.result = ""  # of the vote on this conversation
        self.pair = [0, 1]  # the columns of the word diff
        self.stop_asked = False
        self.busy = threading.Lock()

    @property
    def questions(self) -> list[Turn]:
        return [entry.question for entry in self.threads[0].exchanges]

    @property
    def shown(self) -> list[Thread]:
        return [self.threads[at] for at in self.order] if self.order else self.threads

    @property
    def can_vote(self) -> bool:
        entries = [entry for thread in self.threads for entry in thread.exchanges]
        whole = all(each.answer.finish not in (None, "stopped", "error") and not each.error for each in entries)
        return bool(self.order and entries) and whole

    def thread(self, at: int) -> Thread:
        if self.order or not 0 <= at < len(self.threads):
            raise UserError("That answer is no longer shown.")
        return self.threads[at]

    def edit(self, name: str, value: str | bool) -> None:
        """A new column is asked all the questions so far, with the next message or Retry."""
        if self.order:
            raise UserError("The columns cannot change during a blind round. Vote, or clear it.")
        what, at = editing.edit(self.columns, name, value, COUNTS)
        if what == "add":
            self.threads.append(Thread(map(Entry, self.questions)))
        elif what == "remove":
            del self.threads[at]
            self.pair = [0, 1]

    def ask(self, question: Turn, device_kind: str) -> None:
        blind = self.order or (self.blind and not self.questions)
        refusals = []
        for column in self.columns if question.task else ():
            try:
                check_task(resolve(column.model), (*self.questions, question))
            except UserError as error:
                refusals.append(error)
        # In a blind round, one column's refusal would name it.
        if refusals and (blind or len(refusals) == len(self.columns)):
            raise refusals[0]
        if blind and len({_resolved(column, device_kind) for column in self.columns}) < len(self.columns):
            raise UserError("Two columns are the same, so a vote would say nothing. Change one.")
        for thread in self.threads:
            thread.ask(question)
        if blind and not self.order:
            self.order = secrets.SystemRandom().sample(range(len(self.columns)), len(self.columns))

    def retry(self) -> None:
        for thread in self.threads:
            thread.ask_again(len(thread.exchanges) - 1)

    def undo(self) -> Turn:
        question = self.threads[0].entry(len(self.questions) - 1).question
        for thread in self.threads:
            thread.exchanges.pop()
        if not self.questions:
            self.clear()
        return question

    def clear(self) -> None:
        self.threads, self.order, self.result = [Thread() for _ in self.columns], None, ""

    def run(self, engine: Engine, visitor: str) -> Generator[None, None, None]:
        """Answer all that is open, yielding whenever it is worth redrawing."""

        def request_of(at: int, number: int) -> Request:
            entries = self.threads[at].exchanges[: number + 1]
            return entries[-1].request or self.columns[at].request(history(entries), self.shared, visitor)

        def lane(numbers: list[int]) -> Generator[None, None, None]:
            # Question by question, since a column that is catching up needs each answer for the next.
            for number in range(len(self.questions)):
                due = [at for at in numbers if not self.threads[at].exchanges[number].answer.finish]
                requests = [request_of(at, number) for at in due]
                with engine.answers(requests) as streams:
                    for at, request, events in zip(due, requests, streams, strict=True):
                        if self.stop_asked:
                            return
                        entry = self.threads[at].exchanges[number]
                        entry.request = request
                        yield from answer(entry, engine, events, lambda: self.stop_asked)
                        yield

        try:
            with closing(together([lane(numbers) for numbers in lanes(self.columns, engine.is_loaded)])) as steps:
                for _ in steps:
                    yield
        finally:
            for thread in self.threads:
                if not thread.exchanges[-1].answer.finish:
                    thread.exchanges[-1].answer.add(Finished("stopped"))
                thread.settle()

    def vote(self, votes: Votes, outcome: Outcome, winner: int | None) -> None:
        if not (self.order and self.can_vote) or (winner is not None and winner not in self.order):
            raise UserError("There is nothing to vote on: that needs a blind round in which every column has answered.")
        votes.add(self._in_order(), outcome, winner)
        said = {"tie": "a tie", "all_bad": "all are bad"}.get(outcome) or f"{editing.LETTERS[winner or 0]} is better"
        self.reveal(f"Your vote is in: {said}.")

    def reveal(self, result: str) -> None:
        self.columns, self.threads, self.order, self.result = self._in_order().columns, self.shown, None, result

    def saved(self) -> Saved:
        if self.order:
            raise UserError("A blind round can be saved once it is revealed.")
        return self._in_order()

    def _in_order(self) -> Saved:
        columns = [self.columns[at] for at in self.order or range(len(self.columns))]
        return Saved("comparison", columns, [list(thread.exchanges) for thread in self.shown], self.shared)


def _resolved(column: Column, device_kind: str) -> tuple[object, ...]:
    checkpoint = resolve(column.model)
    options = with_defaults(column.options(Options()), checkpoint, (), Settings())
    budget = checkpoint.budget(options.budget, device_kind)
    return column.model, column.four_bit, budget, options.sampling, options.pruning
