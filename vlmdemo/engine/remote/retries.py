"""Decides whether a request that a server has failed is sent again, and after how long."""

import random
import time
from email.utils import parsedate_to_datetime
from typing import NamedTuple

import openai

from vlmdemo.core.settings import Server
from vlmdemo.engine.answer import Progress
from vlmdemo.engine.checkpoints import outages

_BUSY_STATUSES = (429, 529)
_FAILING_STATUSES = (500, 504)
_BAD_GATEWAY_STATUS = 502  # A proxy gives this while the server behind it is down.
_UNAVAILABLE_STATUS = 503  # A server gives this while it loads its model, or has too much to do.
_MAX_ATTEMPTS_IF_FAILING = 3
_MIN_PAUSE_S = 0.1
_MAX_BACKOFF_S = 20
_MAX_BACKOFF_IN_OUTAGE_S = 4


class Pause(NamedTuple):
    seconds: float
    progress: Progress  # What to show meanwhile.


class Retries:
    """The retries of one request, whose pauses come to at most `Server.timeout_s`."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._pause_count = 0
        self._total_pause_s = 0.0
        self._failure_count = 0
        self._outages_met: set[outages.Outage] = set()

    def choose_pause(self, error: openai.APIStatusError | openai.APIConnectionError) -> Pause | None:
        """Return the pause before the next attempt, or None if asking again would not help."""
        if isinstance(error, openai.APIStatusError):
            pause = self._choose_pause_after_status(error)
        elif outages.was_seen(self._server):
            pause = self._wait_out_outage(may_be_our_doing=True)
        else:  # The address is probably wrong, or the server was never started.
            return None
        if pause is None or self._total_pause_s + pause.seconds > self._server.timeout_s:
            return None
        self._pause_count += 1
        self._total_pause_s += pause.seconds
        return pause

    def _choose_pause_after_status(self, error: openai.APIStatusError) -> Pause | None:
        status = error.status_code
        requested_s = _parse_retry_after(error.response.headers.get("retry-after", ""))
        if status in (_BAD_GATEWAY_STATUS, _UNAVAILABLE_STATUS):
            outages.record_seen(self._server)
            return self._wait_out_outage(status == _BAD_GATEWAY_STATUS, requested_s)
        if status in _FAILING_STATUSES:
            self._failure_count += 1
            if self._failure_count >= _MAX_ATTEMPTS_IF_FAILING:
                return None
        elif status not in _BUSY_STATUSES or error.code == "insufficient_quota":
            return None
        pause_s = requested_s or self._compute_backoff_s(_MAX_BACKOFF_S)
        stage = "The server is busy" if status in _BUSY_STATUSES else "The server failed"
        return Pause(pause_s, Progress(stage, detail=f"asking again in {pause_s:.0f} s"))

    def _wait_out_outage(self, may_be_our_doing: bool, requested_s: float | None = None) -> Pause | None:
        outage = outages.record_failure(self._server)
        if may_be_our_doing:
            # If the server keeps answering others between this request's failures, the request itself brings them on.
            self._outages_met.add(outage)
            if len(self._outages_met) > _MAX_ATTEMPTS_IF_FAILING:
                return None
        timeout_s = self._server.timeout_s
        remaining_s = timeout_s - outage.duration_s
        if remaining_s <= 0:
            return None
        pause_s = requested_s or min(self._compute_backoff_s(_MAX_BACKOFF_IN_OUTAGE_S), remaining_s)
        detail = f"{outage.duration_s:.0f} s of at most {timeout_s:g} s"
        return Pause(pause_s, Progress("Waiting for the server to come back", detail=detail))

    def _compute_backoff_s(self, max_s: float) -> float:
        backoff_s = min(2**self._pause_count, max_s)
        return backoff_s * random.uniform(1, 1.3)  # The jitter spreads out the retries of concurrent requests.


def _parse_retry_after(header: str) -> float | None:
    """Return the seconds that a Retry-After header asks for, as a number or as a date. Return None if it is neither."""
    try:
        is_number = header[:1].isdigit()
        seconds = float(header) if is_number else parsedate_to_datetime(header).timestamp() - time.time()
    except ValueError:
        return None
    return max(seconds, _MIN_PAUSE_S)
