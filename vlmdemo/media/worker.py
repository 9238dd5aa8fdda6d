"""Run decoding jobs in a process of their own: `python -m vlmdemo.media.worker`.

The worker reads pickled jobs from standard input, and writes pickled replies to standard output. `decoding` defines
both, and `worker_pool` is the app's end of the pipes.
"""

import faulthandler
import os
import pickle
import sys
import threading
from contextlib import suppress
from typing import IO

from vlmdemo.core.errors import UserError
from vlmdemo.media.decoders.pictures import clear_picture_cache, set_pixel_limit
from vlmdemo.media.decoding import MAX_TIMER_S, Reply, ReplyKind, WorkerJob, explain_errors, forward_heartbeats

# Opening a picture is nearly always followed by loading it, so the last one is cached. An idle worker should hold
# nothing, so the cache is cleared after this long without a job.
_CACHE_LIFETIME_S = 10
_BASE_MEMORY_BYTES = 2e9
_MEMORY_BYTES_PER_PIXEL = 20
_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2


def main() -> None:
    # Native libraries print to standard output, which would corrupt the replies. So the replies get a private copy
    # of that pipe, and standard output itself is pointed at standard error.
    replies = os.fdopen(os.dup(_STDOUT_DESCRIPTOR), "wb")
    os.dup2(_STDERR_DESCRIPTOR, _STDOUT_DESCRIPTOR)
    with suppress(EOFError, BrokenPipeError):  # The app has ended.
        _serve(sys.stdin.buffer, replies)
    os._exit(0)


def _serve(jobs: IO[bytes], replies: IO[bytes]) -> None:
    while True:
        idle_timer = threading.Timer(_CACHE_LIFETIME_S, clear_picture_cache)
        idle_timer.daemon = True
        idle_timer.start()
        job = pickle.load(jobs)
        idle_timer.cancel()
        _run_job(job, replies)


def _run_job(job: WorkerJob, replies: IO[bytes]) -> None:
    def send(kind: ReplyKind, value: object = None) -> None:
        _stop_watchdog()  # Writing blocks until the app reads, and the app may pause for as long as it likes.
        pickle.dump(Reply(kind, value), replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()
        if kind in (ReplyKind.HEARTBEAT, ReplyKind.ITEM):
            _start_watchdog(job)

    _start_watchdog(job)
    set_pixel_limit(job.max_pixels)
    _set_memory_limit(int(_BASE_MEMORY_BYTES + _MEMORY_BYTES_PER_PIXEL * job.max_pixels))
    try:
        with explain_errors(job.file_name, job.max_pixels), forward_heartbeats(lambda: send(ReplyKind.HEARTBEAT)):
            function = pickle.loads(job.pickled_function)
            for item in function(*job.arguments):
                send(ReplyKind.ITEM, item)
    except UserError as error:
        send(ReplyKind.FAILED, error)
    else:
        send(ReplyKind.DONE)


def _start_watchdog(job: WorkerJob) -> None:
    """Make this process exit if it stays silent for much longer than the job's timeout.

    The app kills a worker that hangs, so this only ends one that has outlived the app.
    """
    deadline_s = min(2 * job.timeout_s + 5, MAX_TIMER_S)
    faulthandler.dump_traceback_later(deadline_s, exit=True)


def _stop_watchdog() -> None:
    faulthandler.cancel_dump_traceback_later()


def _set_memory_limit(max_bytes: int) -> None:
    if sys.platform == "linux":
        import resource

        _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
        with suppress(ValueError, OverflowError):  # A stricter limit is in force, or ours is too large to be set.
            resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, hard_limit))


if __name__ == "__main__":
    main()
