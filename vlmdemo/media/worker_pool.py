"""Run decoders in worker processes, so that one that hangs or crashes costs only one request.

This is the app's end of the pipes, and `worker` is the other. Waiting for a worker's next reply takes a *slot*, and
the number of slots bounds the memory that decoding takes.
"""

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
from vlmdemo.media.decoding import MAX_TIMER_S, Reply, ReplyKind, WorkerJob

_SLOT_COUNT = 4
_MAX_IDLE_WORKERS = _SLOT_COUNT
_MAX_SLOT_S = 5  # After this, a slow file goes on without its slot, so that a few that hang cannot hold up everyone.
# These signals come from outside, unlike the SIGSEGV of a crash. They are chosen by name, since Windows lacks some.
_EXTERNAL_SIGNALS = {number for number in signal.Signals if number.name in ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP")}


class _KilledFromOutside(UserError):
    """Something other than the app ended a worker, such as a person or a system that is short of memory."""


class _Worker:
    """One worker process, which runs one job at a time."""

    def __init__(self) -> None:
        # The worker finds the same modules as the app. In sys.path, an empty entry means the current folder.
        python_path = os.pathsep.join(entry or os.curdir for entry in sys.path)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "vlmdemo.media.worker"],  # -P keeps Python from adding the current folder.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # Each of NumPy's OpenBLAS threads reserves about 40 MB, which counts against the worker's memory limit.
            env=os.environ | {"PYTHONPATH": python_path, "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the app to handle, and must not reach the worker.
        )
        self._has_timed_out = False

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send_job(self, job: WorkerJob) -> None:
        assert self._process.stdin
        with suppress(OSError):  # If the process has died, `receive_reply` will say why.
            pickle.dump(job, self._process.stdin)
            self._process.stdin.flush()

    def receive_reply(self, job: WorkerJob) -> Reply:
        """Return the next reply that is not a heartbeat. Raise if the worker dies, or is silent for too long."""
        assert self._process.stdout
        while True:
            watchdog = threading.Timer(min(job.timeout_s, MAX_TIMER_S), self._kill_for_timeout)
            watchdog.start()
            try:
                reply: Reply = pickle.load(self._process.stdout)
            except (EOFError, OSError, pickle.UnpicklingError):
                raise self._explain_death(job) from None
            finally:
                watchdog.cancel()
            if reply.kind is not ReplyKind.HEARTBEAT:
                return reply

    def close(self) -> None:
        """Kill the process, close its pipes and wait for it to end."""
        with suppress(OSError), self._process:
            self._process.kill()

    def _kill_for_timeout(self) -> None:
        self._has_timed_out = True
        self._process.kill()

    def _explain_death(self, job: WorkerJob) -> UserError:
        """Return the error that says why the worker ended before its job did."""
        if self._has_timed_out:
            return UserError(
                f"{job.file_name} was still being decoded after {job.timeout_s:g} s, so it may be damaged. "
                "Export it again, or raise VLMDEMO_DECODE_SECONDS."
            )
        with suppress(subprocess.TimeoutExpired):
            return_code = self._process.wait(timeout=5)  # Its pipe closes a moment before it has ended.
            signal_number = -return_code  # Popen reports a fatal signal as a negative return code.
            if signal_number in _EXTERNAL_SIGNALS:
                return _KilledFromOutside(
                    f"{job.file_name} could not be read, because its decoder was stopped from outside "
                    f"({signal.Signals(signal_number).name}). The machine may be short of memory. Try again."
                )
        return UserError(f"{job.file_name} crashed its decoder, so it is probably damaged. Export it again.")


class _WorkerPool:
    """The idle workers and the slots. Any thread may use it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget all workers without ending them, and free all slots."""
        self._idle_workers: list[_Worker] = []
        self._slots = threading.Semaphore(_SLOT_COUNT)

    def take_worker(self) -> _Worker:
        """Return the idle worker that was used last, since it may still have the picture cached, or else a new one."""
        while True:
            try:
                worker = self._idle_workers.pop()
            except IndexError:
                return _Worker()
            if worker.is_alive:
                return worker
            worker.close()

    def put_back(self, worker: _Worker) -> None:
        if len(self._idle_workers) < _MAX_IDLE_WORKERS:
            self._idle_workers.append(worker)
        else:
            worker.close()

    @contextmanager
    def hold_slot(self) -> Iterator[None]:
        """Wait for a slot, and hold it until the block ends or `_MAX_SLOT_S` has passed."""
        right_to_release = threading.Lock()  # The timer or the block's end takes it, whichever comes first.

        def release_once() -> None:
            if right_to_release.acquire(blocking=False):
                self._slots.release()

        self._slots.acquire()
        timer = threading.Timer(_MAX_SLOT_S, release_once)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            release_once()


_pool = _WorkerPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)  # A forked child must not talk on its parent's pipes.


def warm_up_worker() -> None:
    """Start a worker now, so that the first upload does not wait for one."""
    _pool.put_back(_pool.take_worker())


def run_in_worker(job: WorkerJob) -> Generator[Any, None, None]:
    """Yield what the job yields. Closing this halfway kills its worker.

    If the worker is killed from outside, the job runs once more, and what was already yielded is skipped.
    """
    yielded_count = 0
    try:
        with closing(_run_once(job)) as items:
            for item in items:
                yield item
                yielded_count += 1
    except _KilledFromOutside:
        with closing(_run_once(job)) as items:
            yield from islice(items, yielded_count, None)


def _run_once(job: WorkerJob) -> Generator[Any, None, None]:
    worker = None
    job_has_ended = False
    try:
        with _pool.hold_slot():
            worker = _pool.take_worker()
            worker.send_job(job)
            reply = worker.receive_reply(job)
        while reply.kind is ReplyKind.ITEM:
            yield reply.value
            with _pool.hold_slot():
                reply = worker.receive_reply(job)
        job_has_ended = True
    finally:
        if worker and job_has_ended:
            _pool.put_back(worker)
        elif worker:
            worker.close()  # It has died, or is still in the middle of this job.
    if reply.kind is ReplyKind.FAILED:
        raise reply.value
