"""A limit on the number of API calls that one caller has under way."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from vlmdemo.core.errors import Busy


class CallLimiter:
    """Counts each caller's calls, and refuses those over the limit.

    The engine cannot do this. A plain HTTP call has no session, so the engine would take each for another visitor.
    """

    def __init__(self, max_calls: int) -> None:
        self._max_calls = max_calls
        self._calls_under_way = Counter[str]()
        self._lock = threading.Lock()

    @contextmanager
    def admit(self, caller: str) -> Iterator[None]:
        """Count a call for the length of the block, or raise Busy. `caller` is a login, or else an IP address."""
        with self._lock:
            if self._calls_under_way[caller] >= self._max_calls:
                raise Busy(f"The server is busy, with {self._max_calls} calls from you under way. Retry in a moment.")
            self._calls_under_way[caller] += 1
        try:
            yield
        finally:
            with self._lock:
                self._calls_under_way[caller] -= 1
                if self._calls_under_way[caller] == 0:  # Forget a caller who has no calls left.
                    del self._calls_under_way[caller]
