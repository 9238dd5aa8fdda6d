"""Which jobs run, and whose step is next. Only the loop's thread comes here."""

import time
from concurrent.futures import Future
from itertools import compress

from vlmdemo.answer import Progress
from vlmdemo.engine.background import POLL_S
from vlmdemo.engine.local.admission import fit_together
from vlmdemo.engine.local.pool import Pool
from vlmdemo.engine.local.run import run
from vlmdemo.engine.local.steps import Decode, decode
from vlmdemo.engine.local.task import Task
from vlmdemo.errors import UserError
from vlmdemo.settings import Settings
from vlmdemo.units import plural

RUNNING_PER_VISITOR = 8
EVICT_AFTER_S = 5.0  # unread for so long, a job is ended if another needs its memory
_UNREAD = "This answer was stopped: nobody was reading it, and another request needed its memory."


class Scheduler:
    def __init__(self, pool: Pool, settings: Settings) -> None:
        self._pool, self._settings = pool, settings
        self.tasks: list[Task] = []  # in order of arrival
        self._turns: dict[str, float] = {}  # when each visitor last had a job admitted
        self._clock = 0.0

    @property
    def running(self) -> list[Task]:
        return [task for task in self.tasks if task.steps]

    def add(self, task: Task) -> None:
        self.drop_ahead(task.visitor)  # whatever a visitor wants now outdates it
        self.tasks.append(task)
        self.admit()
        # A batch sends a cell when another has ended, so it is never refused.
        waiting = [each for each in self.tasks if not (each.steps or each.is_ahead or each.job.request.evict_after)]
        visitors, most = [each.visitor for each in waiting], self._settings.max_queue
        # One visitor's queue is no reason to refuse another's first request.
        if task in waiting and len(set(visitors) if visitors.count(task.visitor) == 1 else visitors) > most:
            task.end(UserError(f"The server is busy, with {plural(most, 'request')} waiting. Retry in a moment."))
            self.tasks.remove(task)

    def drop_ahead(self, visitor: str) -> None:
        for task in self.tasks:
            task.cancelled |= task.is_ahead and task.visitor == visitor

    def remove_ended(self) -> None:
        for task in self.tasks:
            if task.cancelled and not task.ended.is_set() and not (task.is_ahead and self._loads_for_another(task)):
                task.end(False)
        self.tasks = [task for task in self.tasks if not task.ended.is_set()]
        self._turns = {task.visitor: self._turns.get(task.visitor, 0) for task in self.tasks}

    def admit(self) -> None:
        """Visitors take turns, and work ahead comes last."""
        self.remove_ended()
        waiting, starved = [task for task in self.tasks if not (task.steps or task.is_paused)], False
        while waiting:
            waiting.remove(task := min(waiting, key=lambda each: (each.is_ahead, self._turns[each.visitor])))
            if not starved and self._has_place(task):
                if self._make_room(task):
                    self._turns[task.visitor] = time.monotonic()
                    task.steps, task.served = run(task.job, self._pool), self._clock
                    task.advance()  # as far as its model, so that the pool keeps that
                    continue
                # Others may pass it for as long as it has to wait anyway.
                starved = not any(each.steps and not each.is_ahead for each in self.tasks[: self.tasks.index(task)])
            task.status = self._status(task)
        self.remove_ended()

    def step(self) -> list[Task]:
        """Returns those that took part."""
        tasks, began = self._next_tasks(), time.perf_counter()
        if batch := [task.waits_for for task in tasks if isinstance(task.waits_for, Decode)]:
            decode(batch)
            tasks = list(compress(tasks, [each.outcome is not None for each in batch]))
            batch.clear()  # a failed step's tensors must be free to go
        for task in tasks:
            task.advance()
        self.charge(tasks, time.perf_counter() - began)
        return tasks

    def _next_tasks(self) -> list[Task]:
        """The one that has had the least time. If it decodes, so do all others on its model."""
        ready = [task for task in self.running if not task.is_paused and _is_ready(task)]
        if any(not task.is_ahead for task in self._active()):
            for task in (task for task in ready if task.is_ahead and not task.is_loading):
                task.status = self._status(task)
            ready = [task for task in ready if task.is_loading or not task.is_ahead]
        if not ready:
            return []
        for task in ready:  # no credit for the time that it could not use
            task.served = max(task.served, self._clock)
        ready.sort(key=lambda task: task.served)
        first, self._clock = ready[0], ready[0].served
        if not isinstance(first.waits_for, Decode):
            return [first]
        batch = [
            each for each in ready if isinstance(each.waits_for, Decode) and each.demand.model == first.demand.model
        ]
        return batch[: self._settings.max_running]

    def charge(self, tasks: list[Task], seconds: float) -> None:
        for task in tasks:
            task.served = self._clock + seconds

    def _active(self) -> list[Task]:
        return [task for task in self.running if not task.is_paused]

    def _has_place(self, task: Task) -> bool:
        if task.is_ahead:
            return all(each is task or each.is_paused or (each.is_ahead and not each.steps) for each in self.tasks)
        active = [each for each in self._active() if not each.is_ahead]
        own = [each for each in active if each.visitor == task.visitor]
        # A visitor's files are read one after another, since the next request may reuse much of the last.
        reading = task.job.visuals and any(each.job.visuals and not each.has_tokens for each in own)
        if reading or len(own) >= RUNNING_PER_VISITOR or len(active) >= self._settings.max_running:
            return False
        if self._pool.find(task.job.checkpoint, task.job.request.four_bit):
            return True
        for each in self.running:  # one load at a time
            if each.is_ahead and each.is_loading and not self._loads_for_another(each):
                each.suspend()
        return not any(each.is_loading for each in self.running)

    def _make_room(self, task: Task) -> bool:
        def fits(others: list[Task]) -> bool:
            return not others or fit_together([each.demand for each in (*others, task)], self._pool)

        if fits(self.running):
            return True
        idle = [each for each in self.running if each.is_ahead or (each.is_paused and each.unread_s > EVICT_AFTER_S)]
        if task.is_ahead or not fits([each for each in self.running if each not in idle]):
            return False
        for each in sorted(idle, key=lambda each: not each.is_ahead):
            if not fits(self.running):
                each.suspend() if each.is_ahead else each.end(UserError(_UNREAD))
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


def _is_ready(task: Task) -> bool:
    if not isinstance(task.waits_for, Future):
        return True
    return task.waits_for.done() or (task.is_loading and time.monotonic() - task.stepped_at > POLL_S)
