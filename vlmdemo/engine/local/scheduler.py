"""Which jobs run, and whose step is next. Only the loop's thread comes here."""

import math
import time
from concurrent.futures import Future
from itertools import compress

from vlmdemo.core.errors import Busy, UserError
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import plural
from vlmdemo.engine.answer import Progress
from vlmdemo.engine.background import POLL_S
from vlmdemo.engine.local.admission import can_fit_together
from vlmdemo.engine.local.build_lock import stepping
from vlmdemo.engine.local.loading import LoadedModel
from vlmdemo.engine.local.pool import Pool
from vlmdemo.engine.local.run import run_job
from vlmdemo.engine.local.steps import Decode, decode
from vlmdemo.engine.local.task import Task

MAX_RUNNING_PER_CLIENT = 8
EVICT_AFTER_S = 5.0  # unread for so long, a job is ended if another needs its memory
_HEAD_START_S = 1.0  # so that a short prompt is read before the next round of others' long ones
_UNREAD = "This answer was stopped: nobody was reading it, and another request needed its memory."


class Scheduler:
    def __init__(self, pool: Pool, settings: Settings) -> None:
        self._pool, self._settings = pool, settings
        self.tasks: list[Task] = []  # in order of arrival
        self._turns: dict[str, float] = {}  # when each client last came, or had a job begin or end
        # For reading prompts and for decoding: the time that the least served task has had.
        self._clocks = {False: 0.0, True: 0.0}
        self._owed = 0.0  # to decoding, which gets as much time as all the reading together

    @property
    def running(self) -> list[Task]:
        return [task for task in self.tasks if task.steps]

    def add(self, task: Task) -> None:
        self.cancel_prefetch(task.visitor)  # whatever a visitor wants now outdates it
        self.tasks.append(task)
        self._turns.setdefault(task.client, time.monotonic())
        self.admit()
        # A batch sends a cell when another has ended, so it is never refused.
        waiting = [each for each in self.tasks if not (each.steps or each.is_ahead or each.job.request.evict_after)]
        clients, most = [each.client for each in waiting], self._settings.max_queue
        # One client's queue is no reason to refuse another's first request.
        if task in waiting and len(set(clients) if clients.count(task.client) == 1 else clients) > most:
            task.end(Busy(f"The server is busy, with {plural(most, 'request')} waiting. Retry in a moment."))
            self.tasks.remove(task)

    def cancel_prefetch(self, visitor: str) -> None:
        for task in self.tasks:
            task.cancelled |= task.is_ahead and task.visitor == visitor

    def remove_ended(self) -> None:
        for task in self.tasks:
            if task.cancelled and not task.ended.is_set() and not (task.is_ahead and self._loads_for_another(task)):
                task.end(False)
            if task.ended.is_set() and task.has_tokens:
                self._turns[task.client] = time.monotonic()
        self.tasks = [task for task in self.tasks if not task.ended.is_set()]
        self._turns = {task.client: self._turns[task.client] for task in self.tasks}

    def admit(self) -> None:
        """Clients take turns, and work ahead comes last."""
        self.remove_ended()
        waiting = [task for task in self.tasks if not (task.steps or task.is_paused)]
        blocked: Task | None = None  # the first that lacks memory
        while waiting:
            waiting.remove(task := min(waiting, key=lambda each: (each.is_ahead, self._turns[each.client])))
            try:
                if (blocked is None or self._may_pass(task, blocked)) and self._has_place(task):
                    if self._make_room(task):
                        self._start(task)
                        continue
                    blocked = blocked or task
                task.status = self._status(task)
            except Exception as error:  # it must not reach the loop, which would end every task
                task.end(error)
        self.remove_ended()

    def step(self) -> list[Task]:
        """Returns those that took part."""
        with stepping():
            tasks, began = self._next_tasks(), time.perf_counter()
            decodes = bool(batch := [task.waits_for for task in tasks if isinstance(task.waits_for, Decode)])
            if decodes:
                decode(batch)
                tasks = list(compress(tasks, [each.outcome is not None for each in batch]))
                batch.clear()  # a failed step's tensors must be free to go
            for task in tasks:
                task.advance()
        self.charge(tasks, decodes, time.perf_counter() - began)
        return tasks

    def charge(self, tasks: list[Task], decodes: bool, seconds: float) -> None:
        self._owed += -seconds if decodes else seconds
        for task in tasks:
            begins = not decodes and _decodes(task)
            task.served = -math.inf if begins else (self._clocks[True] if decodes else task.served) + seconds

    def _start(self, task: Task) -> None:
        task.steps, task.served = run_job(task.job, self._pool), -math.inf
        task.admitted_at = self._turns[task.client] = time.monotonic()
        task.advance()  # as far as its model, so that the pool keeps that

    def _next_tasks(self) -> list[Task]:
        """The one of its kind that has had the least time. If it decodes, so do all others on its model."""
        ready = [task for task in self.running if not task.is_paused and _is_ready(task)]
        if any(not task.is_ahead for task in self._active()):
            for task in (task for task in ready if task.is_ahead and not task.is_loading):
                task.status = self._status(task)
            ready = [task for task in ready if task.is_loading or not task.is_ahead]
        if len(kinds := set(map(_decodes, ready))) < 2:
            self._owed = 0.0
        if not ready:
            return []
        decodes = self._owed > 0 if len(kinds) == 2 else kinds.pop()
        ready = [task for task in ready if _decodes(task) == decodes]
        for task in ready:  # time that it could not use is not saved up
            task.served = max(task.served, self._clocks[decodes] - (0 if decodes else _HEAD_START_S))
        ready.sort(key=lambda task: task.served)
        self._clocks[decodes] = max(self._clocks[decodes], ready[0].served)
        if not decodes:
            return ready[:1]
        model = _decoding_model(ready[0])
        batch = [task for task in ready if _decoding_model(task) is model]
        return batch[: self._settings.max_running]

    def _may_pass(self, task: Task, blocked: Task) -> bool:
        """A client's first request may, for as long as the other has to wait anyway."""
        running = [each for each in self.running if not each.is_ahead]
        is_first = all(each.client != task.client for each in running)
        return is_first and any(each.admitted_at < blocked.arrived_at for each in running)

    def _active(self) -> list[Task]:
        return [task for task in self.running if not task.is_paused]

    def _has_place(self, task: Task) -> bool:
        if task.is_ahead:
            return all(each is task or each.is_paused or (each.is_ahead and not each.steps) for each in self.tasks)
        active = [each for each in self._active() if not each.is_ahead]
        own = [each for each in active if each.client == task.client]
        # A visitor's files are read one after another, since the next request may reuse much of the last.
        reading = task.job.visuals and any(
            each.visitor == task.visitor and each.job.visuals and not each.has_tokens for each in active
        )
        if reading or len(own) >= MAX_RUNNING_PER_CLIENT or len(active) >= self._settings.max_running:
            return False
        if self._pool.find(task.job.checkpoint, task.job.request.four_bit):
            return True
        for each in self.running:  # one load at a time
            if each.is_ahead and each.is_loading and not self._loads_for_another(each):
                each.suspend()
        return not any(each.is_loading for each in self.running)

    def _make_room(self, task: Task) -> bool:
        def fits(others: list[Task]) -> bool:
            return not others or can_fit_together([each.demand for each in (*others, task)], self._pool)

        if fits(self.running):
            return True
        idle = [each for each in self.running if each.is_ahead or (each.is_paused and each.unread_s > EVICT_AFTER_S)]
        if task.is_ahead or not fits([each for each in self.running if each not in idle]):
            return False
        for each in sorted(idle, key=lambda each: not each.is_ahead):
            if fits(self.running):
                break
            if each.is_ahead:
                each.suspend()
            else:
                each.end(UserError(_UNREAD))
        return True

    def _loads_for_another(self, task: Task) -> bool:
        """A load cannot be resumed."""
        wanted = (each.demand.model for each in self.tasks if not (each is task or each.cancelled))
        return task.is_loading and task.demand.model in wanted

    def _status(self, task: Task) -> Progress:
        if task.is_ahead:
            return Progress("Waiting for the device")
        earlier = self.tasks[: self.tasks.index(task)]
        if count := len({each for each in (*earlier, *self.running) if not each.is_ahead}):
            return Progress(f"Waiting for {plural(count, 'earlier request')}")
        own = (each.progress for each in earlier if each.visitor == task.visitor)  # and no word of another's files
        return next(own, None) or Progress("Starting")


def _decodes(task: Task) -> bool:
    return isinstance(task.waits_for, Decode)


def _decoding_model(task: Task) -> LoadedModel:
    """Return the weights that a task's decode step needs. A batch runs on one set of weights, whatever its name."""
    assert isinstance(task.waits_for, Decode)
    return task.waits_for.model


def _is_ready(task: Task) -> bool:
    if not isinstance(task.waits_for, Future):
        return True
    return task.waits_for.done() or (task.is_loading and time.monotonic() - task.stepped_at > POLL_S)
