"""The device loop: one thread that takes every step on the device, for all callers.

A caller hands in a job and reads its events from a queue, so a slow caller never holds up the device. The thread is
started with the first job, and ends when there is none left.

It must be a single thread. Each thread that computes gets its own team of OpenMP workers. Once those outnumber the
cores, they sleep between operations instead of spinning, which slows decoding badly.
"""

import atexit
import math
import sys
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any
from weakref import WeakSet

from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Progress, Token
from vlmdemo.engine.background import DEVICE_THREAD, JOB_THREAD, POLL_S
from vlmdemo.engine.job import Job
from vlmdemo.engine.local.admission import estimate_demand
from vlmdemo.engine.local.cores import ThreadTuner
from vlmdemo.engine.local.pool import Pool
from vlmdemo.engine.local.scheduler import Scheduler
from vlmdemo.engine.local.task import Task

# A caller lets tokens gather for this long, since each time that it wakes up it takes a core from the model.
GATHER_TOKENS_S = 0.1

# A caller can stop its stream only between two events, so it gets a progress event after this long without any.
_MAX_SILENCE_S = 1.5


class DeviceLoop:
    """Runs the jobs of all callers on one thread. Its public methods may be called from any thread."""

    def __init__(self, pool: Pool, settings: Settings) -> None:
        self._pool = pool
        self._scheduler = Scheduler(pool, settings)
        # Running one request at a time is the setting for answers that repeat exactly.
        self._thread_tuner = ThreadTuner(pool.device, keep_constant=settings.max_running == 1)

        # Calls for the loop's thread to make. Putting one in takes no lock, which matters because the garbage
        # collector closes streams too, on any thread and at any moment.
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()

        self._thread_lock = threading.Lock()  # It keeps the thread from ending just as a job is handed in.
        self._thread: threading.Thread | None = None
        self._is_stopped = False
        _all_loops.add(self)

    # On the callers' threads

    def stream(self, job: Job) -> Generator[Any, None, bool]:
        """Run a job and yield its events. Return True if it was done, or False if it was a prefetch that was cancelled.

        The job's error is raised here. Closing the generator ends the job before the device's next step.
        """
        task = Task(job, estimate_demand(job, self._pool))
        self._submit(task)
        try:
            return (yield from self._read_events(task))
        finally:
            task.cancelled = True
            self._wake()

    def cancel_prefetch(self, visitor: str) -> None:
        with self._thread_lock:
            if self._thread is not None:
                self._inbox.put(partial(self._scheduler.cancel_prefetch, visitor))

    def stop(self) -> None:
        """Stop for good, at the end of the process. Remaining callers get SystemExit, which ends a thread quietly."""
        with self._thread_lock:
            self._is_stopped = True
        self._inbox.put(sys.exit)

    def _submit(self, task: Task) -> None:
        """Hand a task to the loop's thread, and start that thread if there is none."""
        with self._thread_lock:
            if self._is_stopped:
                raise SystemExit
            self._inbox.put(partial(self._scheduler.add, task))
            if self._thread is None or not self._thread.is_alive():  # In a forked process, the thread is dead.
                self._thread = threading.Thread(target=self._run, name=DEVICE_THREAD, daemon=True)
                self._thread.start()

    def _wake(self) -> None:
        """Make the loop's thread look at its tasks again, if it is asleep on its inbox."""
        self._inbox.put(_do_nothing)

    def _read_events(self, task: Task) -> Generator[Any, None, bool]:
        """Yield a task's events, with progress events in any long gap. Return its outcome, or raise its error."""
        event = None
        last_event_at = time.monotonic()
        while True:
            event = self._read_event(task, follows_token=isinstance(event, Token))
            if isinstance(event, bool):  # The queue's last item is the task's outcome: a bool or an error.
                return event
            if isinstance(event, BaseException):
                raise event
            if event is None and time.monotonic() - last_event_at > _MAX_SILENCE_S:
                event = Progress("Waiting for the device") if task.has_tokens else task.progress
            if event is not None:
                yield event
                last_event_at = time.monotonic()

    def _read_event(self, task: Task, follows_token: bool) -> Any:
        """Wait briefly for the next item in a task's queue. If none comes, return its status, which may be None."""
        task.read_at = math.inf  # A task does not count as unread while its caller waits for it.
        try:
            if task.events.empty():
                self._wake()  # The task may have been paused while it was not read.
                if follows_token:
                    task.ended.wait(GATHER_TOKENS_S)
            return task.events.get(timeout=POLL_S)
        except Empty:
            return task.status
        finally:
            task.read_at = time.monotonic()

    # On the loop's thread

    def _run(self) -> None:
        try:
            with self._thread_tuner.manage_threads():
                self._step_until_done()
        except BaseException as error:
            self._end_all_tasks(error)

    def _step_until_done(self) -> None:
        """Take in new tasks, admit those that can start, and step them, until there is no work left."""
        scheduler = self._scheduler
        states_at_last_admission = None
        admission_due_at = 0.0
        is_idle = False
        while True:
            self._handle_inbox(wait=is_idle)
            if self._retire_if_done():
                return

            # Admission asks for the free memory, which is too slow to do at each step. So it runs when a task's state
            # has changed, and otherwise a few times a second.
            states = [(task, task.is_paused, task.has_model, task.has_tokens) for task in scheduler.tasks]
            if states != states_at_last_admission or time.monotonic() > admission_due_at:
                states_at_last_admission = states
                admission_due_at = time.monotonic() + POLL_S
                scheduler.admit()

            self._thread_tuner.adjust()
            stepped = scheduler.step()
            for task in stepped:
                if isinstance(task.waits_for, Future):
                    task.waits_for.add_done_callback(lambda _: self._wake())
            is_idle = not stepped

    def _handle_inbox(self, wait: bool) -> None:
        """Make all the calls in the inbox. With `wait`, block briefly for one, unless the thread is about to retire."""
        self._scheduler.remove_ended()
        should_block = wait and self._check_for_work()
        with suppress(Empty):
            call = self._inbox.get(block=should_block, timeout=POLL_S)
            while True:
                call()
                call = self._inbox.get_nowait()
        self._scheduler.remove_ended()

    def _check_for_work(self) -> bool:
        """Free a stopped load's memory if it has ended. Return whether a task or a stopped load is left."""
        is_load_released = self._pool.release_stopped_load()
        return bool(self._scheduler.tasks) or not is_load_released

    def _retire_if_done(self) -> bool:
        """Return whether nothing is left to do. If so, mark this thread as gone, so that the next job starts one."""
        if self._check_for_work():
            return False
        with self._thread_lock:
            if not self._inbox.empty():
                return False
            self._thread = None
            return True

    def _end_all_tasks(self, error: BaseException) -> None:
        """Pass the error that ends this thread to every caller, so that none is left waiting."""
        with self._thread_lock:
            while not self._inbox.empty():  # It may hold tasks that the scheduler does not have yet.
                call = self._inbox.get()
                with suppress(BaseException):
                    call()
            for task in self._scheduler.tasks:
                task.end(error)
            self._scheduler.tasks = []
            self._thread = None


def _do_nothing() -> None:
    pass


_all_loops = WeakSet[DeviceLoop]()


@atexit.register
def _stop_all_loops() -> None:
    """Stop the loops and wait for their threads. Python would end them inside a kernel, which aborts the process."""
    for loop in list(_all_loops):
        loop.stop()
    # The loops' threads come first: as they end, they stop the work of their jobs' threads.
    for name in (DEVICE_THREAD, JOB_THREAD):
        # Threads are found by name, since one that has retired from its loop may still be winding up.
        for thread in threading.enumerate():
            if thread.name == name:
                thread.join()
