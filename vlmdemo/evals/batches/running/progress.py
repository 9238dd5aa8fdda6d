"""How far a batch is, and the time left."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable

from vlmdemo.chat.column import Column
from vlmdemo.core.settings import Server
from vlmdemo.core.units import show_duration
from vlmdemo.engine.answer import Progress


class Clock:
    """Goes by each column's pace so far. A column that has not begun is taken to be like the others."""

    def __init__(self, total: int, due: Iterable[Column]) -> None:
        """`due` has a column once for each of its cells that is not done."""
        self._total, self._due, self._spent = total, Counter(due), dict[Column, tuple[float, int]]()
        self._last_end = 0.0  # of a cell on this machine

    def tick(self, column: Column, began: float | None) -> None:
        """Cells on this machine overlap, so each counts from the end of the last."""
        self._due[column] -= 1
        if began is not None:
            now = time.monotonic()
            seconds = now - (began if column.server else max(began, self._last_end))
            self._last_end = self._last_end if column.server else now
            spent, count = self._spent.get(column, (0, 0))
            self._spent[column] = spent + seconds, count + 1

    def progress(self, doing: str) -> Progress:
        done, left = self._total - sum(self._due.values()), ""
        if paces := {column: spent / count for column, (spent, count) in self._spent.copy().items()}:
            usual = sum(paces.values()) / len(paces)
            lanes = defaultdict[Server | None, float](float)  # each server works beside this machine
            for column, due in self._due.items():
                lanes[column.server] += (
                    due * paces.get(column, usual) / (column.server.concurrency if column.server else 1)
                )
            left = f", about {show_duration(max(lanes.values()))} left"
        return Progress(f"{done:,} of {self._total:,} done{left}: {doing}", done / self._total)
