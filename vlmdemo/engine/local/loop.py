"""One thread takes every step on the device, and callers read their events from queues. So none holds the device.

It must be one: each thread that computes gets its own team of OpenMP workers, and once those outnumber the cores they
sleep between operations instead of spinning, which slows decoding badly.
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

TOKEN_BUNCH_S = 0.1  # tokens are handed over in bunches, since each handover takes a core from the model
_SILENT_S = 1.5  # a caller can stop only between events


class DeviceLoop:
    def __init__(self, pool: Pool, settings: Settings) -> None:
        self._pool, self._scheduler = pool, Scheduler(pool, settings)
        self._cores = ThreadTuner(pool.device, steady=settings.max_running == 1)
        # Calls for the loop's thread to make, or None to wake it. No lock: the garbage collector closes streams too.
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None  # while there is any job
        self._starting, self._stopped = threading.Lock(), False
        _loops.add(self)

    def stream(self, job: Job) -> Generator[Any, None, bool]:
        """Returns whether the job was done, not dropped. Closing it ends the job before the device's next step."""
        task = Task(job, estimate_demand(job, self._pool))
        with self._starting:
            if self._stopped:
                raise SystemExit
            self._inbox.put(partial(self._scheduler.add, task))
            if not (self._thread and self._thread.is_alive()):  # a fork leaves it dead
                self._thread = threading.Thread(target=self._run, name=DEVICE_THREAD, daemon=True)
                self._thread.start()
        try:
            event, heard = None, time.monotonic()
            while not isinstance(event := self._read(task, isinstance(event, Token)), bool):
                if isinstance(event, BaseException):
                    raise event
                if not event and time.monotonic() - heard > _SILENT_S:
                    event = Progress("Waiting for the device") if task.has_tokens else task.progress
                if event:
                    yield event
                    heard = time.monotonic()
            return event
        finally:
            task.cancelled = True
            self._inbox.put(None)

    def stop(self) -> None:
        """For good, at the end of the process. Any caller that is left gets SystemExit, which ends a thread quietly."""
        with self._starting:
            self._stopped = True
        self._inbox.put(sys.exit)

    def cancel_prefetch(self, visitor: str) -> None:
        with self._starting:
            if self._thread:
                self._inbox.put(partial(self._scheduler.cancel_prefetch, visitor))

    def _read(self, task: Task, streaming: bool) -> Any:
        task.read_at = math.inf
        try:
            if task.events.empty():
                self._inbox.put(None)  # it may have been paused
                task.ended.wait(TOKEN_BUNCH_S if streaming else 0)
            return task.events.get(timeout=POLL_S)
        except Empty:
            return task.status
        finally:
            task.read_at = time.monotonic()

    def _run(self) -> None:
        scheduler, seen, due, idle = self._scheduler, None, 0.0, False
        try:
            with self._cores.manage_threads():
                while self._read_inbox(idle):
                    state = [(task, task.is_paused, task.has_model, task.has_tokens) for task in scheduler.tasks]
                    if state != seen or time.monotonic() > due:  # asking for the free memory is too slow for each step
                        seen, due = state, time.monotonic() + POLL_S
                        scheduler.admit()
                    self._cores.adjust()
                    stepped = scheduler.step()
                    for future in (task.waits_for for task in stepped if isinstance(task.waits_for, Future)):
                        future.add_done_callback(lambda _: self._inbox.put(None))
                    idle = not stepped
        except BaseException as error:  # no caller may be left waiting
            with self._starting:
                while not self._inbox.empty():
                    if call := self._inbox.get():
                        with suppress(BaseException):
                            call()
                for task in scheduler.tasks:
                    task.end(error)
                scheduler.tasks, self._thread = [], None

    def _read_inbox(self, idle: bool) -> bool:
        """Returns whether there is any work left."""
        self._scheduler.remove_ended()
        with suppress(Empty):
            call = self._inbox.get(idle and self._has_work(), POLL_S)
            while True:
                if call:
                    call()
                call = self._inbox.get_nowait()
        self._scheduler.remove_ended()
        if not self._has_work():
            with self._starting:
                if self._inbox.empty():
                    self._thread = None
                    return False
        return True

    def _has_work(self) -> bool:
        """Return whether there is a job, or a stopped load whose memory is still to be given back."""
        released = self._pool.release_stopped_load()
        return bool(self._scheduler.tasks) or not released


_loops = WeakSet[DeviceLoop]()


@atexit.register
def _stop_all() -> None:
    """Python would otherwise end a loop's thread inside a kernel, which aborts the process."""
    for loop in list(_loops):
        loop.stop()
    # The device's threads come first: as they end, they stop the work of their jobs' threads.
    for name in (DEVICE_THREAD, JOB_THREAD):
        for thread in threading.enumerate():  # also one that its loop has let go of, and that is still winding up
            if thread.name == name:
                thread.join()
