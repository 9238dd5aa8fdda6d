"""Counts a batch's finished cells, and estimates the time left."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from vlmdemo.chat.column import Column
from vlmdemo.core.settings import Server
from vlmdemo.core.units import format_duration
from vlmdemo.engine.answer import Progress
from vlmdemo.engine.checkpoints.outages import measure_wait_s


class _TimeSpent(NamedTuple):
    seconds: float = 0.0
    answer_count: int = 0


class ProgressTracker:
    """Estimates from each column's pace so far. A column that has not begun is taken to be like the others."""

    def __init__(self, cell_count: int, pending_columns: Iterable[Column]) -> None:
        """`pending_columns` has a column once for each of its cells that is not done."""
        self._cell_count = cell_count
        self._pending_counts = Counter(pending_columns)
        self._time_spent: dict[Column, _TimeSpent] = {}
        self._last_local_end_time = 0.0
        self._status = self._describe_status()  # It changes with each cell, and is asked for at each token.

    def record_failure(self, column: Column) -> None:
        """Count a cell as done. A failure says nothing of the column's pace."""
        self._pending_counts[column] -= 1
        self._status = self._describe_status()

    def record_answer(self, column: Column, start_time: float) -> None:
        """Count a cell as done, and add the time since its start, by `time.monotonic`, to its column."""
        self._pending_counts[column] -= 1
        now = time.monotonic()
        if not column.server:
            # Cells on this machine overlap, so each is timed from the end of the one before.
            start_time = max(start_time, self._last_local_end_time)
            self._last_local_end_time = now
        spent = self._time_spent.get(column, _TimeSpent())
        self._time_spent[column] = _TimeSpent(spent.seconds + now - start_time, spent.answer_count + 1)
        self._status = self._describe_status()

    def describe(self, activity: str) -> Progress:
        """Return a progress event such as "9 of 14 done, about 5 s left: cat.png in Qwen3-VL-2B"."""
        return self._describe_outage() or Progress(self._status.stage, self._status.fraction, detail=activity)

    def _describe_status(self) -> Progress:
        done_count = self._cell_count - sum(self._pending_counts.values())
        message = f"{done_count:,} of {self._cell_count:,} done"
        seconds_left = self._estimate_seconds_left()
        if seconds_left is not None:
            message += f", about {format_duration(seconds_left)} left"
        return Progress(message, done_count / max(self._cell_count, 1))

    def _describe_outage(self) -> Progress | None:
        """Return an event on a server that the batch is waiting for, or None if there is none."""
        for column, pending_count in self._pending_counts.items():
            server = column.server
            waited_s = measure_wait_s(server) if server and pending_count else None
            if server and waited_s is not None:
                limit = f"{waited_s:.0f} s of at most {server.timeout_s:g} s"
                stage = f"{self._status.stage}; waiting for the server of {column.title} to come back"
                return Progress(stage, self._status.fraction, detail=limit)
        return None

    def _estimate_seconds_left(self) -> float | None:
        time_spent = self._time_spent.copy()  # Another thread may add a column meanwhile.
        if not time_spent:
            return None
        seconds_per_cell = {column: spent.seconds / spent.answer_count for column, spent in time_spent.items()}
        typical_seconds = fmean(seconds_per_cell.values())
        # The servers and this machine, which is None here, work side by side. So the slowest of them decides.
        seconds_by_server: dict[Server | None, float] = defaultdict(float)
        for column, pending_count in self._pending_counts.items():
            seconds = pending_count * seconds_per_cell.get(column, typical_seconds)
            concurrency = column.server.concurrency if column.server else 1
            seconds_by_server[column.server] += seconds / concurrency
        return max(seconds_by_server.values())
