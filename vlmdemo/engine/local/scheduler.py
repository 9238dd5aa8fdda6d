"""One piece of work uses the device at a time: requests in order of arrival, and work done ahead when there is none."""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TypeVar

from vlmdemo.answer import Progress
from vlmdemo.engine.background import POLL_S
from vlmdemo.errors import UserError
from vlmdemo.request import Request
from vlmdemo.units import plural

E = TypeVar("E")


@dataclass(eq=False)
class _Ticket:
    request: Request
    ahead: bool
    dropped: bool = False
    progress: Progress | None = None

    @property
    def counts(self) -> bool:
        return not (self.ahead or self.request.evict_after)

    @property
    def model(self) -> tuple[str, bool]:
        return self.request.model, self.request.four_bit


class Scheduler:
    def __init__(self, most_waiting: int) -> None:
        self._most_waiting = most_waiting
        self._queue: list[_Ticket] = []  # the first holds the device
        self._changed = threading.Condition()

    def run(self, request: Request, work: Iterator[E]) -> Generator[E | Progress, None, None]:
        """Wait, yielding the place in the queue, then yield from `work`. Each step may run on another thread."""
        with self._queued(_Ticket(request, ahead=False)) as ticket:
            while earlier := self._wait(ticket):
                yield _waiting(ticket, earlier)
            yield from work

    def run_ahead(
        self, request: Request, start: Callable[[], Generator[Progress, None, None]], loading: Callable[[], bool]
    ) -> Generator[Progress, None, bool]:
        """Work that gives way at any step and is started again later. Returns whether it was done, not dropped."""
        with self._queued(_Ticket(request, ahead=True)) as ticket:
            while not ticket.dropped:
                if self._wait(ticket):
                    yield Progress("Waiting for the device")
                    continue
                with closing(start()) as steps:
                    for ticket.progress in steps:
                        if self._must_give_way(ticket, loading()):
                            break
                        yield ticket.progress
                    else:
                        return True
                with self._changed:
                    self._queue.append(self._queue.pop(0))
                    self._changed.notify_all()
        return False

    def drop_ahead(self, visitor: str) -> None:
        with self._changed:
            for ticket in self._queue:
                ticket.dropped |= ticket.ahead and ticket.request.visitor == visitor

    @contextmanager
    def _queued(self, ticket: _Ticket) -> Iterator[_Ticket]:
        with self._changed:
            # A batch holds one place at a time and goes to the back for each cell, so it is never refused.
            if ticket.counts and sum(each.counts for each in self._queue[1:]) >= self._most_waiting:
                raise UserError(
                    f"The server is busy, with {plural(self._most_waiting, 'request')} waiting. Retry in a moment."
                )
            self.drop_ahead(ticket.request.visitor)  # whatever a visitor wants now outdates it
            self._queue.append(ticket)
            self._queue[1:] = sorted(self._queue[1:], key=lambda each: each.ahead)
        try:
            yield ticket
        finally:
            with self._changed:
                self._queue.remove(ticket)
                self._changed.notify_all()

    def _wait(self, ticket: _Ticket) -> list[_Ticket]:
        with self._changed:
            self._changed.wait_for(lambda: self._queue[0] is ticket, POLL_S)
            return self._queue[: self._queue.index(ticket)]

    def _must_give_way(self, ticket: _Ticket, loading: bool) -> bool:
        with self._changed:
            following = next((each for each in self._queue[1:] if not each.dropped), None)
        if following and loading and following.model == ticket.model:
            return False  # a load cannot be resumed, and the next in line wants this very one
        return ticket.dropped or (following is not None and not following.ahead)


def _waiting(ticket: _Ticket, earlier: list[_Ticket]) -> Progress:
    if requests := sum(not each.ahead for each in earlier):
        return Progress(f"Waiting for {plural(requests, 'earlier request')}")
    own = earlier[0].request.visitor == ticket.request.visitor
    return (earlier[0].progress if own else None) or Progress("Starting")
