"""Work on other threads, made to look like the rest of an answer: a generator that closing stops."""

import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from contextvars import copy_context
from queue import SimpleQueue
from typing import TypeVar

from vlmdemo.answer import Progress

T = TypeVar("T")
Report = Callable[[Progress], None]

POLL_S = 0.25


class _Abandoned(BaseException):
    """Not an Exception, so that no library's retry loop swallows it."""


def with_progress(work: Callable[[Report], T], first: Progress, join: bool) -> Generator[Progress, None, T]:
    """Run `work` on a thread and yield its latest report.

    Closing the generator makes the next report raise inside `work`; with `join`, closing waits for that.
    """
    future: Future[T] = Future()
    latest, abandoned = first, False

    def report(progress: Progress) -> None:
        nonlocal latest
        if abandoned:
            raise _Abandoned
        latest = progress

    def run() -> None:
        try:
            future.set_result(work(report))
        except BaseException as error:
            future.set_exception(error)

    yield first
    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        while not wait([future], POLL_S).done:
            yield latest
    finally:
        abandoned = True
        if join:
            thread.join()
    return future.result()


def merge_streams(lanes: Sequence[Generator[T, None, None]]) -> Generator[list[T], None, None]:
    """Run generators at once, and yield all that has come since the last time. Closing waits for each one's step."""
    if len(lanes) == 1:
        with closing(lanes[0]):
            yield from ([item] for item in lanes[0])
        return
    arrived: SimpleQueue[tuple[T] | Future[None]] = SimpleQueue()
    closed, running = threading.Event(), len(lanes)

    def run(lane: Generator[T, None, None]) -> None:
        with closing(lane):
            for item in lane:
                arrived.put((item,))
                if closed.is_set():
                    return

    with ThreadPoolExecutor(max(running, 1)) as threads:
        try:
            for lane in lanes:  # ZeroGPU finds the visitor in the context
                threads.submit(copy_context().run, run, lane).add_done_callback(arrived.put)
            while running:
                bunch = [arrived.get() for _ in range(max(arrived.qsize(), 1))]
                if items := [each[0] for each in bunch if isinstance(each, tuple)]:
                    yield items
                for ended in (each for each in bunch if isinstance(each, Future)):
                    running -= 1
                    ended.result()
        finally:
            closed.set()
