"""A job in the device's loop, and the stream by which its caller reads it."""

import math
import time
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Event
from typing import Any

from vlmdemo.engine.answer import Progress, Token
from vlmdemo.engine.job import Job
from vlmdemo.engine.local.admission import Demand
from vlmdemo.engine.local.loading import LoadedModel
from vlmdemo.engine.local.steps import Decode, Steps, as_exception

PAUSE_AFTER_S = 1.0  # a job runs on for so long after its stream was last read


class Task:
    """The caller's thread reads `events` and sets `read_at` and `cancelled`. All else is the loop's to change."""

    def __init__(self, job: Job, demand: Demand) -> None:
        self.job, self.demand, self.visitor = job, demand, job.request.visitor
        self.client = job.request.client or self.visitor
        self.is_ahead = job.kind == "prefetch"  # work on a guess, while its visitor types
        self.events: SimpleQueue[Any] = SimpleQueue()  # the last is an error, or whether the job was done
        self.read_at = time.monotonic()  # infinite while the caller waits for an event
        self.cancelled, self.ended = False, Event()
        self.status: Progress | None = Progress("Starting")  # for the caller, while no event is on its way
        self.progress: Progress | None = None  # the latest
        self.steps: Steps | None = None  # None while it waits to be admitted
        self.waits_for: Future | Decode | None = None
        self.has_model = self.has_tokens = False
        self.served = 0.0  # its time on the device, on the scheduler's clock
        self.arrived_at, self.admitted_at, self.stepped_at = time.monotonic(), math.inf, 0.0

    @property
    def unread_s(self) -> float:
        read_at = self.read_at
        return -math.inf if read_at == math.inf and self.events.empty() else max(time.monotonic() - read_at, 0)

    @property
    def is_loading(self) -> bool:
        return self.steps is not None and not self.has_model

    @property
    def is_paused(self) -> bool:
        """A load goes on regardless, since no other can begin before it ends."""
        return self.unread_s >= PAUSE_AFTER_S and not self.is_loading

    def advance(self) -> None:
        """One step, and any events that follow it at once."""
        assert self.steps
        self.waits_for, self.status, self.stepped_at = None, None, time.monotonic()
        try:
            for step in self.steps:
                if isinstance(step, Future | Decode):
                    self.waits_for = step
                    return
                if isinstance(step, LoadedModel):
                    self.has_model = True
                    return
                self.events.put(step)
                self.has_tokens |= isinstance(step, Token)
                if isinstance(step, Progress):  # which comes before the work that it names
                    self.progress = step
                    return
        except BaseException as error:
            self.end(as_exception(error))
        else:
            self.end(True)

    def suspend(self) -> None:
        """Give up the model and the cache. What is done stays in the model's caches."""
        if error := self._close_steps():
            self.end(error)

    def end(self, outcome: BaseException | bool) -> None:
        self.events.put(self._close_steps() or outcome)
        self.ended.set()

    def _close_steps(self) -> Exception | None:
        """Run the job's clean-up, and return its error, which must not reach the task that it gives way to."""
        steps, self.steps, self.waits_for, self.has_model = self.steps, None, None, False
        try:
            if steps:
                steps.close()
        except BaseException as error:
            return as_exception(error)
        return None
