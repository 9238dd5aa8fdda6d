"""Work on other threads, made to look like the rest of an answer: a generator that closing stops."""

import sys
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from contextvars import copy_context
from functools import partial
from itertools import chain, islice
from queue import SimpleQueue
from typing import Any, TypeVar

from vlmdemo.engine.answer import Progress

T = TypeVar("T")
ReportProgress = Callable[[Progress], None]

POLL_S = 0.25
DEVICE_THREAD = "vlmdemo-device"
JOB_THREAD = "vlmdemo-job"  # it loads a model or prepares inputs for a job on the device
_MOST_UNREAD = 1000


class _Abandoned(BaseException):
    """Not an Exception, so that no library's retry loop swallows it."""


def run_in_thread(work: Callable[[], T], daemon: bool = False, name: str | None = None) -> Future[T]:
    """A thread of its own, since one that lives on would keep a team of OpenMP workers that slow the model's."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=daemon, name=name).start()
    return future


def run_with_progress(
    work: Callable[[ReportProgress], T],
    first: Progress,
    on_device: bool = False,
    on_abandon: Callable[[Future[T]], None] | None = None,
) -> Generator[Any, None, T]:
    """Run `work` on a thread and yield its latest report.

    Closing the generator returns at once, and makes the next report raise inside `work`. If the work is still
    running then, `on_abandon` gets its future. A step `on_device` must not block, so it yields the future to wait for.
    """
    latest, abandoned = first, False

    def report(progress: Progress) -> None:
        nonlocal latest
        if abandoned:
            raise _Abandoned
        latest = progress

    yield first
    future = run_in_thread(partial(work, report), daemon=True, name=JOB_THREAD if on_device else None)
    try:
        while not wait([future], 0 if on_device else POLL_S).done:
            yield latest
            if on_device:
                yield future
    finally:
        abandoned = True
        if on_abandon and not future.done():
            on_abandon(future)
    return future.result()


def merge_streams(lanes: Sequence[Generator[T, None, None]]) -> Generator[T, None, None]:
    """Run generators at once, and yield their items as they come. Closing waits for each one's step.

    Each starts when the one before has its first item, and all pause while nobody reads.
    """
    if len(lanes) == 1:
        yield from lanes[0]
        return
    arrived: SimpleQueue[tuple[T] | Future[None]] = SimpleQueue()
    closed, running = threading.Event(), len(lanes)
    may_start = [threading.Event() for _ in range(running + 1)]
    may_start[0].set()

    def run(number: int) -> None:
        may_start[number].wait()
        try:
            with closing(lanes[number]):
                for item in () if closed.is_set() else lanes[number]:
                    arrived.put((item,))
                    may_start[number + 1].set()
                    while arrived.qsize() > _MOST_UNREAD and not closed.is_set():
                        closed.wait(POLL_S)
                    if closed.is_set():
                        return
        finally:
            may_start[number + 1].set()

    # ZeroGPU finds the visitor in the context. Daemons, so that an unread stream cannot keep the process from ending.
    futures = [run_in_thread(partial(copy_context().run, run, number), daemon=True) for number in range(running)]
    try:
        for future in futures:
            future.add_done_callback(arrived.put)
        while running:
            if isinstance(each := arrived.get(), Future):
                running -= 1
                each.result()
            else:
                yield each[0]
    finally:
        closed.set()
        # The garbage collector may close this where the lanes could never end.
        if not (sys.is_finalizing() or threading.current_thread().name == DEVICE_THREAD):
            wait(futures)


def merge_with_limit(streams: Sequence[Generator[T, None, None]], at_once: int) -> Generator[T, None, None]:
    """Run so many at a time. Each starts when the one before has its first item."""
    waiting, starting = iter(streams), threading.Lock()

    def lane() -> Generator[T, None, None]:
        while True:
            with starting:
                if (stream := next(waiting, None)) is None:
                    return
                first = list(islice(stream, 1))
            with closing(stream):
                yield from chain(first, stream)

    return merge_streams([lane() for _ in streams[:at_once]])
