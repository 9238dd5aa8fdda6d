"""Keeps the building of a model apart from all other work with torch.

While transformers builds a model's modules, it changes torch's default dtype and other global state, for every thread.
So meanwhile no other model may be built, and no step may run.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_POLL_S = 0.001

_lock = threading.RLock()
_builder_threads: set[int] = set()  # The threads that are building a model, or waiting to.


@contextmanager
def lock_for_build() -> Iterator[None]:
    """Hold the lock while a model is built."""
    thread = threading.get_ident()
    _builder_threads.add(thread)
    try:
        with _lock:
            yield
    finally:
        _builder_threads.discard(thread)


@contextmanager
def lock_for_step() -> Iterator[None]:
    """Hold the lock for one step on the device, after any builders have had their turn."""
    # Python's locks are not fair, and steps follow each other at once, so a builder might otherwise never get the lock.
    while _builder_threads:
        time.sleep(_POLL_S)
    with _lock:
        yield
