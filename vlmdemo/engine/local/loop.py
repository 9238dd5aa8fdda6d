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

from vlmdemo.answer import Token
from vlmdemo.engine.background import POLL_S
from vlmdemo.engine.job import Job
from vlmdemo.engine.local.admission import demand_of
from vlmdemo.engine.local.cores import Cores
from vlmdemo.engine.local.pool import Pool
from vlmdemo.engine.local.scheduler import Scheduler
from vlmdemo.engine.local.task import Task
from vlmdemo.settings import Settings

TOGETHER_S = 0.1  # tokens are handed over in bunches, since each handover takes a core from the model


class DeviceLoop:
    def __init__(self, pool: Pool, settings: Settings) -> None:
        self._pool, self._scheduler, self._cores = pool, Scheduler(pool, settings), Cores(pool.device)
        # Calls for the loop's thread to make, or None to wake it. No lock: the garbage collector closes streams too.
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None  # while there is any job
        self._starting = threading.Lock()

    def stream(self, job: Job) -> Generator[Any, None, bool]:
        """Returns whether the job was done, not dropped. Closing it waits for the step that is under way."""
        task = Task(job, demand_of(job, self._pool))
        with self._starting:
            self._inbox.put(partial(self._scheduler.add, task))
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="vlmdemo-device", daemon=True)
                self._thread.start()
            thread = self._thread
        try:
            event = None
            while not isinstance(event := self._read(task, isinstance(event, Token)), bool):
                if isinstance(event, Exception):
                    raise event
                if event:
                    yield event
            return event
        finally:
            task.cancelled = True
            self._inbox.put(None)
            while thread.is_alive() and thread is not threading.current_thread() and not task.ended.wait(POLL_S):
                if task.is_ahead:  # whose load may go on for another
                    break

    def drop_ahead(self, visitor: str) -> None:
        with self._starting:
            if self._thread:
                self._inbox.put(partial(self._scheduler.drop_ahead, visitor))

    def _read(self, task: Task, streaming: bool) -> Any:
        task.read_at = math.inf
        try:
            if task.events.empty():
                self._inbox.put(None)  # it may have been paused
                task.ended.wait(TOGETHER_S if streaming else 0)
            return task.events.get(timeout=POLL_S)
        except Empty:
            return task.status
        finally:
            task.read_at = time.monotonic()

    def _run(self) -> None:
        scheduler, seen, due, idle = self._scheduler, None, 0.0, False
        atexit.register(stop := partial(self._stop, threading.current_thread()))
        try:
            with self._cores.chosen():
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
        except BaseException as error:  # a fault of the loop's own must not leave any caller waiting
            with self._starting:
                while not self._inbox.empty():
                    with suppress(Exception):
                        (self._inbox.get() or bool)()
                for task in scheduler.tasks:
                    task.end(error if isinstance(error, Exception) else False)
                scheduler.tasks, self._thread = [], None
        finally:
            atexit.unregister(stop)

    def _read_inbox(self, idle: bool) -> bool:
        """Returns whether there is any job left."""
        self._scheduler.remove_ended()
        with suppress(Empty):
            call = self._inbox.get(idle and bool(self._scheduler.tasks), POLL_S)
            while True:
                if call:
                    call()
                call = self._inbox.get_nowait()
        self._scheduler.remove_ended()
        if not self._scheduler.tasks:
            with self._starting:
                if self._inbox.empty():
                    self._thread = None
                    return False
        return True

    def _stop(self, thread: threading.Thread) -> None:
        """Python would otherwise end the thread inside a kernel, which aborts the process."""
        self._inbox.put(sys.exit)
        thread.join()
