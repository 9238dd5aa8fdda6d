"""How many API calls each caller has under way."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from vlmdemo.errors import Busy


class Callers:
    """A plain HTTP call has no session, so the engine would take each for another visitor."""

    def __init__(self, most: int) -> None:
        self._most, self._under_way = most, Counter[str]()

    @contextmanager
    def counted(self, caller: str) -> Iterator[None]:
        """`caller` is a login, or else an address."""
        self._under_way.update([caller])
        try:
            if self._under_way[caller] > self._most:
                raise Busy(f"The server is busy, with {self._most} calls from you under way. Retry in a moment.")
            yield
        finally:
            self._under_way.subtract([caller])
