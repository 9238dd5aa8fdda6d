"""While transformers builds a model, it changes torch's default dtype and more of its state, for every thread.

So meanwhile no other model may be built, and no step may run.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()
_waiting: set[int] = set()  # threads


@contextmanager
def building() -> Iterator[None]:
    _waiting.add(thread := threading.get_ident())
    try:
        with _lock:
            yield
    finally:
        _waiting.discard(thread)


@contextmanager
def stepping() -> Iterator[None]:
    while _waiting:  # a lock is not fair, and steps follow each other at once
        time.sleep(0.001)
    with _lock:
        yield
