"""Decides which tasks run, and whose step is next. Only the device loop's thread uses the scheduler.

The policy:

1. Clients take turns to start a waiting task, if the limits on running tasks and the free memory allow it.
2. While there is both prefill and decode work, each kind gets half of the device's time.
3. Within a kind, the least-served task goes next. If it decodes, others on its model join it in one batch.
4. A prefetch computes only while no request does. Its visitor's next task cancels it. It is preempted when a request
   needs its memory, or has to load another model than the one that the prefetch is loading.
5. A task whose stream is not read is paused after 1 s, and after 5 s it is ended if a request needs its memory.

`task.py` explains task, request, prefetch, client and visitor. Here "prefill" covers every step that is not a batched
decode step: also loading a model, encoding an image, and a token from a model that transformers' `generate` runs.
"""

import math
import time
from concurrent.futures import Future
from typing import Literal

from vlmdemo.core.errors import Busy, UserError
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import plural
from vlmdemo.engine.answer import Progress
from vlmdemo.engine.background import POLL_S
from vlmdemo.engine.local.admission import can_fit_together
from vlmdemo.engine.local.pool import Pool
from vlmdemo.engine.local.run import run_job
from vlmdemo.engine.local.steps import run_decode_batch
from vlmdemo.engine.local.task import Task
from vlmdemo.engine.local.torch_lock import torch_lock

MAX_RUNNING_PER_CLIENT = 8
EVICT_AFTER_S = 5.0  # A task that has gone unread for this long is ended if a request needs its memory.

# A new task starts this far below the others' service time. So a short prompt is prefilled in one go, and does not
# wait for a step of every long prompt between each two of its own.
_PREFILL_HEAD_START_S = 1.0

_EVICTED_MESSAGE = "This answer was stopped: nobody was reading it, and another request needed its memory."


class Scheduler:
    """Holds the waiting and running tasks. `admit` starts waiting ones, and `step` advances running ones."""

    def __init__(self, pool: Pool, settings: Settings) -> None:
        self._pool = pool
        self._settings = settings
        self.tasks: list[Task] = []  # In order of arrival.

        # When each client arrived, or last had a task start or finish an answer. The earliest client goes next.
        self._client_served_at: dict[str, float] = {}

        # Virtual clocks, as in fair queueing. Each follows the service time of the least-served task of its kind.
        self._prefill_clock_s = 0.0
        self._decode_clock_s = 0.0

        # The time spent on prefill less the time spent on decoding, while both have had work.
        self._decode_credit_s = 0.0

    @property
    def running(self) -> list[Task]:
        """The tasks that have started, including the paused ones, which still hold their memory."""
        return [task for task in self.tasks if task.is_running]

    @property
    def waiting(self) -> list[Task]:
        """The tasks that have not started yet, or were preempted."""
        return [task for task in self.tasks if not task.is_running]

    @property
    def _active_requests(self) -> list[Task]:
        """The running requests that are not paused. These count towards `max_running`."""
        return [task for task in self.running if not task.is_prefetch and not task.is_paused]

    # Adding and removing tasks

    def add(self, task: Task) -> None:
        """Queue a task, and start it at once if it can. If the queue is full, the task ends with `Busy`."""
        self.cancel_prefetch(task.visitor)  # Whatever the visitor asks for now makes an earlier guess obsolete.
        self.tasks.append(task)
        self._client_served_at.setdefault(task.client, time.monotonic())
        self.admit()
        if self._is_over_queue_limit(task):
            waiting_requests = plural(self._settings.max_queue, "request")
            task.end(Busy(f"The server is busy, with {waiting_requests} waiting. Retry in a moment."))
            self.tasks.remove(task)

    def cancel_prefetch(self, visitor: str) -> None:
        for task in self.tasks:
            if task.is_prefetch and task.visitor == visitor:
                task.cancelled = True

    def remove_ended(self) -> None:
        """End the cancelled tasks, and forget all that have ended."""
        for task in self.tasks:
            if task.cancelled and not task.has_ended and not self._is_loading_for_another(task):
                task.end(False)
            if task.has_ended and task.has_tokens:
                self._client_served_at[task.client] = time.monotonic()
        self.tasks = [task for task in self.tasks if not task.has_ended]
        self._client_served_at = {task.client: self._client_served_at[task.client] for task in self.tasks}

    def _is_over_queue_limit(self, task: Task) -> bool:
        """Return whether a task that was just added has to wait, and makes the queue longer than `max_queue`."""
        # A batch run sends a cell only when another has ended, so its cells are neither counted nor refused.
        queue = [other for other in self.waiting if not other.is_prefetch and not other.is_batch_cell]
        if task not in queue:
            return False
        clients = [other.client for other in queue]
        if clients.count(task.client) == 1:
            # A client's first request is not refused for another's long queue. So count clients here, not requests.
            return len(set(clients)) > self._settings.max_queue
        return len(queue) > self._settings.max_queue

    def _is_loading_for_another(self, task: Task) -> bool:
        """Return whether this is a prefetch that is loading a model which another task wants too.

        Such a prefetch is neither ended nor preempted, because a load that is stopped has to start from scratch.
        """
        if not (task.is_prefetch and task.is_loading):
            return False
        others = [other for other in self.tasks if other is not task and not other.cancelled]
        return any(other.demand.model_key == task.demand.model_key for other in others)

    # Admission: from waiting to running

    def admit(self) -> None:
        """Start every waiting task that can start, and tell the others what they are waiting for."""
        self.remove_ended()
        candidates = [task for task in self.waiting if not task.is_paused]
        blocked: Task | None = None  # The first task that lacks memory. Later tasks must not starve it.
        while candidates:
            # The order changes as tasks start, since starting one sends its client to the back.
            task = min(candidates, key=self._rank_for_admission)
            candidates.remove(task)
            try:
                result = self._try_to_start(task, blocked)
                if result == "lacks memory" and blocked is None:
                    blocked = task
                if result != "started":
                    task.status = self._describe_wait(task)
            except Exception as error:  # It must not reach the loop, which would end every task.
                task.end(error)
        self.remove_ended()

    def _try_to_start(self, task: Task, blocked: Task | None) -> Literal["started", "lacks turn", "lacks memory"]:
        """Start a task if it can start, which may preempt or end others, and return what became of it."""
        if blocked is not None and not self._can_overtake(task, blocked):
            return "lacks turn"
        if not self._is_within_running_limits(task):
            return "lacks turn"
        if not self._make_way_for_load(task):
            return "lacks turn"
        if not self._make_room(task):
            return "lacks memory"
        self._start(task)
        return "started"

    def _rank_for_admission(self, task: Task) -> tuple[bool, float]:
        """Return a sort key that puts requests before prefetches, and then the client that has waited longest."""
        return task.is_prefetch, self._client_served_at[task.client]

    def _can_overtake(self, task: Task, blocked: Task) -> bool:
        """Return whether `task` may start before `blocked`, which is ahead of it but lacks memory.

        It may if its client has no request running, but only while `blocked` has to wait anyway, for a request that
        was already running when `blocked` arrived. So newcomers cannot starve `blocked`.
        """
        requests = [other for other in self.running if not other.is_prefetch]
        if any(request.client == task.client for request in requests):
            return False
        return any(request.started_at < blocked.arrived_at for request in requests)

    def _is_within_running_limits(self, task: Task) -> bool:
        """Return whether the limits on what runs at the same time let this task start."""
        if task.is_prefetch:
            # It starts only if every other task is paused, or is a prefetch that is waiting too.
            others = [other for other in self.tasks if other is not task and not other.is_paused]
            return all(other.is_prefetch and not other.is_running for other in others)

        active = self._active_requests
        if len(active) >= self._settings.max_running:
            return False
        same_client = [other for other in active if other.client == task.client]
        if len(same_client) >= MAX_RUNNING_PER_CLIENT:
            return False
        if task.job.visuals:
            # A visitor's prompts with media are prefilled one after another, since each may reuse much of the last.
            same_visitor = [other for other in active if other.visitor == task.visitor]
            return not any(other.job.visuals and not other.has_tokens for other in same_visitor)
        return True

    def _make_way_for_load(self, task: Task) -> bool:
        """Return whether the task's model is loaded, or can be loaded now. Only one model loads at a time.

        For a request's load, a prefetch's load is preempted.
        """
        if task.is_prefetch:
            return True  # The running limits let it start only when no other task is loading.
        if self._pool.find(task.job.checkpoint, task.job.request.four_bit) is not None:
            return True
        for other in self.running:
            if other.is_prefetch and other.is_loading and not self._is_loading_for_another(other):
                other.preempt()
        return not any(other.is_loading for other in self.running)

    def _make_room(self, task: Task) -> bool:
        """Return whether there is memory for the task. For a request, take it from prefetches and unread tasks."""
        if self._can_fit_beside(task, self.running):
            return True
        if task.is_prefetch:
            return False

        prefetches = [other for other in self.running if other.is_prefetch]
        unread = [other for other in self.running if not other.is_prefetch and _is_evictable(other)]
        victims = prefetches + unread  # Prefetches go first, since they can be run again.
        survivors = [other for other in self.running if other not in victims]
        if not self._can_fit_beside(task, survivors):
            return False

        for victim in victims:
            if self._can_fit_beside(task, self.running):
                break
            if victim.is_prefetch:
                victim.preempt()
            else:
                victim.end(UserError(_EVICTED_MESSAGE))
        return True

    def _can_fit_beside(self, task: Task, others: list[Task]) -> bool:
        if not others:
            return True  # Waiting would not help. If the job is too large even alone, it says so itself.
        demands = [other.demand for other in others]
        return can_fit_together([*demands, task.demand], self._pool)

    def _start(self, task: Task) -> None:
        task.start(run_job(task.job, self._pool))
        task.service_time_s = -math.inf  # `_schedule_prefill` raises it to just below the others'.
        self._client_served_at[task.client] = task.started_at
        with torch_lock:
            task.advance()  # If its model is loaded, this step marks it as in use, so that the pool keeps it.

    def _describe_wait(self, task: Task) -> Progress:
        """Return the status to show for a task that cannot go on yet."""
        if task.is_prefetch:
            return Progress("Waiting for the device")

        earlier = self.tasks[: self.tasks.index(task)]
        requests_ahead = {other for other in earlier + self.running if not other.is_prefetch}
        if requests_ahead:
            return Progress(f"Waiting for {plural(len(requests_ahead), 'earlier request')}")

        # Only prefetches are ahead. Show the visitor's own, and never another's, whose progress names their files.
        for prefetch in earlier:
            if prefetch.visitor == task.visitor:
                return prefetch.progress or Progress("Starting")
        return Progress("Starting")

    # Stepping the running tasks

    def step(self) -> list[Task]:
        """Run one prefill step or one batched decode step, and return the tasks that took part, if any."""
        with torch_lock:
            tasks = self._schedule()
            if not tasks:
                return []
            began = time.perf_counter()
            is_decode = tasks[0].is_decoding
            if is_decode:
                tasks = _decode(tasks)
            for task in tasks:
                task.advance()

        seconds = time.perf_counter() - began
        if is_decode:
            self.record_decode(tasks, seconds)
        else:
            self.record_prefill(tasks[0], seconds)
        return tasks

    def record_prefill(self, task: Task, seconds: float) -> None:
        """Charge a prefill step to its task, and credit decoding with the same time."""
        self._decode_credit_s += seconds
        if task.is_decoding:
            task.service_time_s = -math.inf  # Its prefill just ended, so it goes to the front of the decoding tasks.
        else:
            task.service_time_s += seconds

    def record_decode(self, batch: list[Task], seconds: float) -> None:
        """Put every task of a decode batch at the same service time: the clock's, plus the time of this step."""
        self._decode_credit_s -= seconds
        for task in batch:
            task.service_time_s = self._decode_clock_s + seconds

    def _schedule(self) -> list[Task]:
        """Pick the next tasks to step: the least-served prefill, or the decodes on one model, or none."""
        ready = self._find_ready()
        prefills = [task for task in ready if not task.is_decoding]
        decodes = [task for task in ready if task.is_decoding]

        if not prefills or not decodes:
            self._decode_credit_s = 0.0  # Neither kind is owed anything for time in which it had no work.
        if decodes and self._decode_credit_s >= 0:
            return self._schedule_decode(decodes)
        if prefills:
            return [self._schedule_prefill(prefills)]
        return []

    def _find_ready(self) -> list[Task]:
        """Return the running tasks that can take a step now. While a request is active, a prefetch may only load."""
        ready = [task for task in self.running if not task.is_paused and _can_step(task)]
        prefetches = [task for task in ready if task.is_prefetch and not task.is_loading]
        if prefetches and self._active_requests:
            for prefetch in prefetches:
                prefetch.status = self._describe_wait(prefetch)
                ready.remove(prefetch)
        return ready

    def _schedule_prefill(self, prefills: list[Task]) -> Task:
        """Return the least-served task."""
        task = _sort_by_service_time(prefills, floor_s=self._prefill_clock_s - _PREFILL_HEAD_START_S)[0]
        self._prefill_clock_s = max(self._prefill_clock_s, task.service_time_s)
        return task

    def _schedule_decode(self, decodes: list[Task]) -> list[Task]:
        """Return the least-served task, together with the others that decode on its model."""
        decodes = _sort_by_service_time(decodes, floor_s=self._decode_clock_s)
        least_served = decodes[0]
        self._decode_clock_s = max(self._decode_clock_s, least_served.service_time_s)
        # A batch runs on one set of weights, and two loaded models can have the same name, so compare by identity.
        model = least_served.decode_step.model
        batch = [task for task in decodes if task.decode_step.model is model]
        return batch[: self._settings.max_running]


def _is_evictable(task: Task) -> bool:
    return task.is_paused and task.unread_s > EVICT_AFTER_S


def _can_step(task: Task) -> bool:
    """Return whether the task can go on. One that waits for a load goes on now and then, to report the progress."""
    future = task.waits_for
    if not isinstance(future, Future) or future.done():
        return True
    return task.is_loading and time.monotonic() - task.stepped_at > POLL_S


def _sort_by_service_time(tasks: list[Task], floor_s: float) -> list[Task]:
    """Raise each task's service time to at least `floor_s`, and return the tasks with the least served first.

    The floor keeps a task from saving up the time in which it was waiting or paused, and then hogging the device.
    """
    for task in tasks:
        task.service_time_s = max(task.service_time_s, floor_s)
    return sorted(tasks, key=lambda task: task.service_time_s)


def _decode(tasks: list[Task]) -> list[Task]:
    """Run the tasks' decode steps as a batch, and return the tasks whose step has an outcome.

    The steps are not kept beyond this call: a failed one holds its tensors, which its job must be able to free.
    """
    run_decode_batch([task.decode_step for task in tasks])
    return [task for task in tasks if task.decode_step.outcome is not None]
