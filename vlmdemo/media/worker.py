"""The process that decodes: `python -m vlmdemo.media.worker`. `isolation.py` is its other end.

It reads pickled jobs, and for each writes any number of `ALIVE` and `ITEM` messages and then `DONE` or `FAILED`.
"""

import faulthandler
import os
import pickle
import sys
import threading
from contextlib import suppress
from typing import IO

from vlmdemo.core.errors import UserError
from vlmdemo.media import reading
from vlmdemo.media.decoders.pictures import forget_last, limit_pixels
from vlmdemo.media.protocol import ALIVE, DONE, FAILED, ITEM, Job

_KEEP_LAST_S = 10


def serve(jobs: IO[bytes], replies: IO[bytes]) -> None:
    while True:
        # Opening a picture is nearly always followed by loading it, but an idle worker should hold nothing.
        idle = threading.Timer(_KEEP_LAST_S, forget_last)
        idle.daemon = True
        idle.start()
        job = pickle.load(jobs)
        idle.cancel()
        _run(job, replies)


def _run(job: Job, replies: IO[bytes]) -> None:
    def send(kind: str, value: object = None) -> None:
        faulthandler.cancel_dump_traceback_later()  # the reader may pause for as long as it likes
        pickle.dump((kind, value), replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()
        if kind in (ALIVE, ITEM):
            watch()

    def watch() -> None:
        """The app kills a worker that hangs. This ends one that has outlived the app."""
        faulthandler.dump_traceback_later(min(2 * job.seconds + 5, 1e6), exit=True)

    watch()
    limit_pixels(job.max_pixels)
    _limit_memory(int(2e9 + 20 * job.max_pixels))
    try:
        with reading.explained(job.name, job.max_pixels), reading.reporting_to(lambda: send(ALIVE)):
            for item in pickle.loads(job.work)(*job.arguments):
                send(ITEM, item)
    except UserError as error:
        send(FAILED, error)
    else:
        send(DONE)


def _limit_memory(most: int) -> None:
    if sys.platform == "linux":
        import resource

        with suppress(ValueError, OverflowError):  # a stricter limit is in force
            resource.setrlimit(resource.RLIMIT_DATA, (most, resource.getrlimit(resource.RLIMIT_DATA)[1]))


if __name__ == "__main__":
    private = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # native libraries print
    with suppress(EOFError, BrokenPipeError):
        serve(sys.stdin.buffer, private)
    os._exit(0)
