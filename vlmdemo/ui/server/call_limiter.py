"""How many API calls each caller has under way."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from vlmdemo.core.errors import Busy


class CallLimiter:
    """A plain HTTP call has no session, so the engine would take each for another visitor."""

    def __init__(self, most: int) -> None:
        self._most, self._under_way, self._lock = most, Counter[str](), threading.Lock()

    @contextmanager
    def admit(self, caller: str) -> Iterator[None]:
        """`caller` is a login, or else an address."""
        with self._lock:
            if self._under_way[caller] >= self._most:
                raise Busy(f"The server is busy, with {self._most} calls from you under way. Retry in a moment.")
            self._under_way[caller] += 1
        try:
            yield
        finally:
            with self._lock:
                self._under_way -= Counter([caller])  # which forgets a caller who has none left
