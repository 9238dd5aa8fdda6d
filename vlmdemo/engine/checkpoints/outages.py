"""Tracks which model servers have been seen running, and since when each has been down.

A server that was running is probably restarting, so it is waited for. All its requests share that one wait, or a server
that stays down would cost each cell of a batch the whole of it.
"""

import threading
import time
from dataclasses import dataclass

from vlmdemo.core.settings import Server

_FORGET_AFTER_S = 60  # An outage that no request has met for this long may be over, so the next one waits anew.


@dataclass(eq=False)
class Outage:
    """A time in which a server has failed every request. Its times are on the monotonic clock."""

    began_at: float
    last_failure_at: float

    @property
    def duration_s(self) -> float:
        return time.monotonic() - self.began_at


_seen_urls: set[str] = set()
_outages: dict[tuple[str, str], Outage] = {}  # By address and model, since a router may lose only one of its models.
_lock = threading.Lock()


def record_seen(server: Server) -> None:
    """Note that a server runs at this address, even if its model may not be ready."""
    _seen_urls.add(server.url)


def was_seen(server: Server) -> bool:
    return server.url in _seen_urls


def record_answer(server: Server) -> None:
    """Note that the model has begun an answer, which ends any outage."""
    record_seen(server)
    with _lock:
        _outages.pop((server.url, server.served_as), None)


def record_failure(server: Server) -> Outage:
    """Note that a request found the server down, and return the outage that this begins or prolongs."""
    now = time.monotonic()
    with _lock:
        outage = _find_outage(server) or Outage(began_at=now, last_failure_at=now)
        outage.last_failure_at = now
        _outages[server.url, server.served_as] = outage
    return outage


def measure_wait_s(server: Server) -> float | None:
    """Return how long this server has been waited for, or None if it is not being waited for."""
    outage = _find_outage(server)
    if outage is None or outage.duration_s >= server.timeout_s:
        return None
    return outage.duration_s


def _find_outage(server: Server) -> Outage | None:
    outage = _outages.get((server.url, server.served_as))
    if outage is None or time.monotonic() - outage.last_failure_at > _FORGET_AFTER_S:
        return None
    return outage
