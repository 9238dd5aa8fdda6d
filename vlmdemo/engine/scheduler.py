"""One piece of work uses the device at a time, first come first served."""

import threading
from collections.abc import Generator, Iterator
from typing import TypeVar

from vlmdemo.answer import Progress
from vlmdemo.engine.background import POLL_S
from vlmdemo.units import plural

E = TypeVar("E")


class Scheduler:
    def __init__(self) -> None:
        self._queue: list[object] = []
        self._changed = threading.Condition()

    def run(self, work: Iterator[E]) -> Generator[E | Progress, None, None]:
        """Wait, yielding the place in the queue, then yield from `work`. Each step may run on another thread."""
        ticket = object()
        with self._changed:
            self._queue.append(ticket)
        try:
            while ahead := self._ahead(ticket):
                yield Progress(f"Waiting for {plural(ahead, 'earlier request')}")
            yield from work
        finally:
            with self._changed:
                self._queue.remove(ticket)
                self._changed.notify_all()

    def _ahead(self, ticket: object) -> int:
        with self._changed:
            self._changed.wait_for(lambda: self._queue[0] is ticket, POLL_S)
            return self._queue.index(ticket)
