"""Blocking library calls, made to report progress like the rest of an answer."""

import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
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
