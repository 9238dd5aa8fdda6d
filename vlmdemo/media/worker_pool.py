"""Decoders run in worker processes, so that one that hangs or crashes costs one request."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from typing import Any

from vlmdemo.core.errors import UserError
from vlmdemo.media.protocol import ALIVE, FAILED, ITEM, Job

_AT_ONCE = 4  # which bounds the memory that decoding takes
_TURN_S = 5  # after which a slow file no longer counts, so that a few that hang cannot hold up everyone
# A decoder that crashes ends with another signal, such as SIGSEGV. Windows lacks some of these.
_SENT_FROM_OUTSIDE = {each for each in signal.Signals if each.name in ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP")}


class _Killed(UserError):
    """Something else than the app ended a worker, such as a person or a system that is short of memory."""


class _Worker:
    def __init__(self) -> None:
        path = os.pathsep.join(each or os.curdir for each in sys.path)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "vlmdemo.media.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is the app's to handle
        )
        self._hung = False

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def begin(self, job: Job) -> None:
        assert self._process.stdin
        with suppress(OSError):  # `reply` will find it dead
            pickle.dump(job, self._process.stdin)
            self._process.stdin.flush()

    def reply(self, job: Job) -> tuple[str, Any]:
        assert self._process.stdout
        kind, value = ALIVE, None
        while kind == ALIVE:
            watchdog = threading.Timer(min(job.seconds, 1e6), self._give_up)
            watchdog.start()
            try:
                kind, value = pickle.load(self._process.stdout)
            except (EOFError, OSError, pickle.UnpicklingError):
                raise self._explain_end(job) from None
            finally:
                watchdog.cancel()
        return kind, value

    def end(self) -> None:
        with suppress(OSError), self._process:
            self._process.kill()

    def _explain_end(self, job: Job) -> UserError:
        """Return the error that says why the worker ended before its job did."""
        if self._hung:
            return UserError(
                f"{job.name} was still being decoded after {job.seconds:g} s, so it may be damaged. "
                "Export it again, or raise VLMDEMO_DECODE_SECONDS."
            )
        with suppress(subprocess.TimeoutExpired):
            status = self._process.wait(timeout=5)  # Its pipe closes a moment before it has ended.
            if -status in _SENT_FROM_OUTSIDE:
                return _Killed(
                    f"{job.name} could not be read, because its decoder was stopped from outside "
                    f"({signal.Signals(-status).name}). The machine may be short of memory. Try again."
                )
        return UserError(f"{job.name} crashed its decoder, so it is probably damaged. Export it again.")

    def _give_up(self) -> None:
        self._hung = True
        self._process.kill()


class _Workers:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._idle: list[_Worker] = []
        self._turns = threading.Semaphore(_AT_ONCE)

    def take(self) -> _Worker:
        """The one used last, which may still hold the picture."""
        with suppress(IndexError):
            while not (worker := self._idle.pop()).alive:
                worker.end()
            return worker
        return _Worker()

    def put_back(self, worker: _Worker) -> None:
        if len(self._idle) < _AT_ONCE:
            self._idle.append(worker)
        else:
            worker.end()

    @contextmanager
    def turn(self) -> Iterator[None]:
        once = threading.Lock()

        def give_back() -> None:
            if once.acquire(blocking=False):
                self._turns.release()

        self._turns.acquire()
        timer = threading.Timer(_TURN_S, give_back)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            give_back()


_workers = _Workers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_workers.forget)  # a child must not talk on its parent's pipes


def run_in_worker(job: Job) -> Generator[Any, None, None]:
    """Yield what the job yields. Closing this halfway kills its worker.

    If the worker is killed from outside, the job runs once more, and what was already yielded is skipped.
    """
    yielded = 0
    try:
        with closing(_run(job)) as items:
            for item in items:
                yield item
                yielded += 1
    except _Killed:
        with closing(_run(job)) as items:
            yield from islice(items, yielded, None)


def _run(job: Job) -> Generator[Any, None, None]:
    worker, kind = None, ITEM
    try:
        with _workers.turn():
            worker = _workers.take()
            worker.begin(job)
            kind, value = worker.reply(job)
        while kind == ITEM:
            yield value
            with _workers.turn():
                kind, value = worker.reply(job)
    finally:
        if worker and kind == ITEM:
            worker.end()
        elif worker:
            _workers.put_back(worker)
    if kind == FAILED:
        raise value


def warm_up_worker() -> None:
    """Start a worker now, so that the first upload does not wait for one."""
    _workers.put_back(_workers.take())
