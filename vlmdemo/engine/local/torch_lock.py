"""Keeps threads from using torch at the same time, where that is unsafe.

While transformers builds a model's modules, it changes torch's default dtype and other global state, for every thread.
On Apple's GPU, any two operations at once can crash the process. So the device loop holds this lock for its steps, and
a load holds it for its build, or on Apple's GPU for all its work.
"""

import os
import threading
import time
from collections import deque

_MIN_TURN_S = 0.1  # A long holder keeps the lock for this long before it lets the others have a turn.


class _FairLock:
    """A re-entrant lock that threads get in the order in which they ask.

    Python's own locks are not fair, and steps follow each other at once, so a load might never get one of those.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget the holder and all waiting threads."""
        self._changed = threading.Condition()
        self._threads: deque[int] = deque()  # The first holds the lock, and the rest wait for it.
        self._depth = 0  # How often the holder has entered.
        self._held_since = 0.0

    def __enter__(self) -> None:
        thread = threading.get_ident()
        with self._changed:
            if thread not in self._threads:
                self._wait_for_turn(thread)
            self._depth += 1

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._depth -= 1
            if self._depth == 0:
                self._threads.popleft()
                self._changed.notify_all()

    def let_others_in(self) -> None:
        """Give the waiting threads their turn, if this one has had a fair one and is in no inner block. Then go on."""
        if self._depth == 1 and time.monotonic() - self._held_since >= _MIN_TURN_S:
            self.__exit__()
            self.__enter__()

    def _wait_for_turn(self, thread: int) -> None:
        self._threads.append(thread)
        try:
            self._changed.wait_for(lambda: self._threads[0] == thread)
        except BaseException:  # Ctrl+C must not leave this thread in the queue.
            self._threads.remove(thread)
            self._changed.notify_all()
            raise
        self._held_since = time.monotonic()


torch_lock = _FairLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=torch_lock.reset)  # ZeroGPU's worker has none of its parent's other threads.
