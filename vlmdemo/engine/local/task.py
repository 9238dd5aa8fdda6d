"""A task is a job inside the device loop, with its state and the queue from which its caller reads its events.

A task is one of two kinds:

- A *request* is work that somebody is waiting for: an answer, an attention map or a load. (The class `Request` is
  something else: it holds the conversation and the options, for a task of either kind.)
- A *prefetch* is work done on a guess while a visitor is still typing. It loads the model, encodes the attachments
  and prefills the part of the prompt that is already known. The manual calls this "work ahead".

A task may use only the caches of its *visitor*, and the device is shared fairly among *clients*. The two are the
same, except in the Python API, whose chats and calls share their caches but are each a client.

A *batch cell* is a request from a batch run, which asks about many files in turn: it is one cell of that run's table
of answers. It has nothing to do with a *decode batch*, which is the sequences that take a decode step together.

A task is *waiting* until the scheduler starts it, and then *running* until it ends. A running prefetch can be
*preempted*, which makes it wait again. In either state, a task is *paused* while nobody reads its events.
"""

import math
import time
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Event
from typing import Any

from vlmdemo.engine.answer import Progress, Token
from vlmdemo.engine.job import Job
from vlmdemo.engine.local.admission import MemoryDemand
from vlmdemo.engine.local.loading import LoadedModel
from vlmdemo.engine.local.steps import DecodeStep, Steps, wrap_as_exception
from vlmdemo.engine.local.torch_lock import torch_lock

PAUSE_AFTER_S = 1.0  # A task runs on for this long after its events were last read.


class Task:
    """A job and its state.

    The caller's thread reads `events`, and sets `read_at` and `cancelled`. Only the loop's thread changes the rest.
    """

    def __init__(self, job: Job, demand: MemoryDemand) -> None:
        """Make a waiting task. `demand` is the memory that its job is expected to take."""
        self.job = job
        self.demand = demand
        self.visitor = job.request.visitor
        self.client = job.request.client or self.visitor
        self.is_prefetch = job.kind == "prefetch"
        self.is_batch_cell = job.request.is_batch_cell

        # Shared with the caller.
        self.events: SimpleQueue[Any] = SimpleQueue()  # The last item is the outcome that was passed to `end`.
        self.read_at = time.monotonic()  # When the caller last read an event, or infinity while it waits for one.
        self.cancelled = False
        self.ended = Event()
        self.status: Progress | None = Progress("Starting")  # Why the scheduler holds it up. None while it steps.
        self.progress: Progress | None = None  # What the job itself last said that it was doing.

        # How far the job has come.
        self._steps: Steps | None = None  # None unless the task is running.
        self.waits_for: Future | DecodeStep | None = None  # What must be done before the job can go on.
        self.has_model = False
        self.has_tokens = False

        # For the scheduler.
        self.service_time_s = 0.0  # The device time that the task has had, on the scheduler's virtual clock.
        self.arrived_at = time.monotonic()
        self.started_at = math.inf
        self.stepped_at = 0.0

    @property
    def is_running(self) -> bool:
        return self._steps is not None

    @property
    def has_ended(self) -> bool:
        return self.ended.is_set()

    @property
    def is_loading(self) -> bool:
        return self.is_running and not self.has_model

    @property
    def is_decoding(self) -> bool:
        return isinstance(self.waits_for, DecodeStep)

    @property
    def decode_step(self) -> DecodeStep:
        """The step that a decoding task is waiting for."""
        assert isinstance(self.waits_for, DecodeStep)
        return self.waits_for

    @property
    def unread_s(self) -> float:
        """The time since the caller last read an event, or minus infinity while it waits on an empty queue."""
        read_at = self.read_at  # Read it once, since the caller's thread changes it.
        if read_at == math.inf and self.events.empty():
            return -math.inf
        return max(time.monotonic() - read_at, 0)

    @property
    def is_paused(self) -> bool:
        """Whether nobody is reading the events. A load is never paused, since no other can begin before it ends."""
        return self.unread_s >= PAUSE_AFTER_S and not self.is_loading

    def start(self, steps: Steps) -> None:
        self._steps = steps
        self.started_at = time.monotonic()

    def advance(self) -> None:
        """Run the job for one step, and queue the events that it yields on the way. Its error ends only this task."""
        assert self._steps is not None
        self.waits_for = None
        self.status = None
        self.stepped_at = time.monotonic()
        try:
            for item in self._steps:
                if isinstance(item, Future | DecodeStep):
                    self.waits_for = item
                    return
                if isinstance(item, LoadedModel):
                    self.has_model = True
                    return
                self.events.put(item)
                if isinstance(item, Token):
                    self.has_tokens = True
                if isinstance(item, Progress):
                    self.progress = item
                    return  # It announces work that is still to be done, and that work is the next step.
        except BaseException as error:
            self.end(wrap_as_exception(error))
        else:
            self.end(True)

    def preempt(self) -> None:
        """Give up the model and the KV cache, and wait again. The work done so far stays in the model's caches."""
        cleanup_error = self._close_steps()
        if cleanup_error is not None:
            self.end(cleanup_error)

    def end(self, outcome: BaseException | bool) -> None:
        """Stop the job, and tell the caller how it ended: True if done, False if cancelled, or with an error."""
        cleanup_error = self._close_steps()
        self.events.put(outcome if cleanup_error is None else cleanup_error)
        self.ended.set()

    def _close_steps(self) -> Exception | None:
        """Run the job's clean-up, and return its error, if any.

        The error is not raised, because it would then end the task that this one is making way for.
        """
        steps = self._steps
        self._steps = None
        self.waits_for = None
        self.has_model = False
        if steps is None:
            return None
        try:
            with torch_lock:  # Clean-up copies parts of the KV cache.
                steps.close()
        except BaseException as error:
            return wrap_as_exception(error)
        return None
