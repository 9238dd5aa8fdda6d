"""Runs work on other threads, behind the interface that the whole engine uses: a generator that stops when closed."""

import sys
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from itertools import islice
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from vlmdemo.engine.answer import Progress

T = TypeVar("T")
ReportProgress = Callable[[Progress], None]

POLL_S = 0.25  # How often a waiting generator yields, which gives its caller a chance to close it.
DEVICE_THREAD = "vlmdemo-device"  # The name of the thread that computes on the device.
JOB_THREAD = "vlmdemo-job"  # The name of the threads that `run_with_progress` starts for the device's thread.
_MAX_UNREAD_ITEMS = 1000


class _Abandoned(BaseException):
    """Ends work whose result nobody waits for. It is no Exception, so that no library's retry loop swallows it."""


def run_in_thread(work: Callable[[], T], daemon: bool = False, name: str | None = None) -> Future[T]:
    """Start `work` on a new thread, and return the future of its result.

    There is no thread pool, because an idle thread would keep its OpenMP workers alive, and they slow the model down.
    """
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
    first_progress: Progress,
    on_device: bool = False,
    on_abandon: Callable[[Future[T]], None] | None = None,
) -> Generator[Any, None, T]:
    """Run `work` on a thread, keep yielding the latest progress that it has reported, and return its result.

    Closing the generator returns at once, and makes the next report raise inside `work`. If the work is still
    running then, `on_abandon` is called with its future.

    Set `on_device` if the device's thread iterates this generator. That thread must not block, so the generator then
    also yields the work's future, for the scheduler to wait on.
    """
    latest_progress = first_progress
    is_abandoned = False

    def report(progress: Progress) -> None:
        nonlocal latest_progress
        if is_abandoned:
            raise _Abandoned
        latest_progress = progress

    yield first_progress
    future = run_in_thread(partial(work, report), daemon=True, name=JOB_THREAD if on_device else None)
    timeout_s = 0 if on_device else POLL_S
    try:
        while not wait([future], timeout_s).done:
            yield latest_progress
            if on_device:
                yield future
    finally:
        is_abandoned = True
        if on_abandon and not future.done():
            on_abandon(future)
    return future.result()


@dataclass(slots=True)
class _Item(Generic[T]):
    """Wraps a stream's item in the queue, to tell it from the future that marks a stream's end."""

    value: T


def merge_streams(streams: Sequence[Generator[T, None, None]]) -> Generator[T, None, None]:
    """Run the generators on a thread each, and yield their items as they come.

    Each starts once the one before it has yielded its first item. They all pause while too many items are unread.
    An error in one is raised here. Closing this generator waits until each has finished its current step.
    """
    if len(streams) == 1:
        yield from streams[0]
        return

    queue: SimpleQueue[_Item[T] | Future[None]] = SimpleQueue()
    closed = threading.Event()
    may_start = [threading.Event() for _ in range(len(streams) + 1)]  # The last stream sets a spare one.
    may_start[0].set()

    def read_stream(index: int) -> None:
        may_start[index].wait()
        try:
            with closing(streams[index]) as stream:
                if closed.is_set():
                    return
                for value in stream:
                    queue.put(_Item(value))
                    may_start[index + 1].set()
                    while queue.qsize() > _MAX_UNREAD_ITEMS and not closed.is_set():
                        closed.wait(POLL_S)
                    if closed.is_set():
                        return
        finally:
            may_start[index + 1].set()

    readers = []
    for index in range(len(streams)):
        context = copy_context()  # ZeroGPU finds the visitor in the context variables.
        # The threads are daemons, so that an unread stream cannot keep the process from ending.
        readers.append(run_in_thread(partial(context.run, read_stream, index), daemon=True))
    try:
        for reader in readers:
            reader.add_done_callback(queue.put)
        running_count = len(readers)
        while running_count > 0:
            arrival = queue.get()
            if isinstance(arrival, Future):
                running_count -= 1
                arrival.result()  # This raises the stream's error, if it had one.
            else:
                yield arrival.value
    finally:
        closed.set()
        # The garbage collector may close this generator at exit or on the device's thread. Waiting there would hang,
        # because the streams could never end.
        is_on_device_thread = threading.current_thread().name == DEVICE_THREAD
        if not (sys.is_finalizing() or is_on_device_thread):
            wait(readers)


def merge_with_limit(streams: Sequence[Generator[T, None, None]], max_running: int) -> Generator[T, None, None]:
    """Merge the generators as `merge_streams` does, in the same starting order, but run only so many at a time."""
    waiting_streams = iter(streams)
    start_lock = threading.Lock()

    def run_waiting_streams() -> Generator[T, None, None]:
        while True:
            with start_lock:  # It is held until the stream has yielded once, so that the next one starts after that.
                stream = next(waiting_streams, None)
                if stream is None:
                    return
                first_items = list(islice(stream, 1))
            with closing(stream):
                yield from first_items
                yield from stream

    worker_count = min(max_running, len(streams))
    return merge_streams([run_waiting_streams() for _ in range(worker_count)])
