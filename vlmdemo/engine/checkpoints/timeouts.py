"""Limits the calls of the hub's client, which has no timeout for some requests and retries others for minutes.

The client is shared by the whole process, so the limits are held in context variables. A hook on the client reads
them before each request, and leaves other code's requests alone.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import constants, errors

T = TypeVar("T")

_SKIP_AFTER_TIMEOUT_S = 60
# A request may outlast its call by this much, so that the caller times out first, and so that a file that is nearly
# here still reaches the cache.
_GRACE_S = 1

_deadline = ContextVar[float | None]("hub_deadline", default=None)
_should_skip_unresponsive = ContextVar("skip_unresponsive_hub", default=False)
_is_forbidden = ContextVar("hub_call_is_forbidden", default=False)
_last_timeout_by_endpoint: dict[str, float] = {}  # When a call to each hub address last timed out.

# The client logs each retry with its raw error. Our calls explain their own failures, so those records are dropped.
logging.getLogger("huggingface_hub.utils._http").addFilter(lambda _record: _deadline.get() is None)


def call_with_timeout(call: Callable[[], T], timeout_s: float) -> T:
    """Return what a call of the hub's client returns, or raise TimeoutError if it takes too long."""
    endpoint = constants.ENDPOINT
    if _should_skip_unresponsive.get() and _has_just_timed_out(endpoint):
        raise TimeoutError("the hub did not answer a moment ago")
    deadline = time.monotonic() + timeout_s
    outcome: Future[T] = Future()

    def run() -> None:
        _deadline.set(deadline)
        try:
            _install_hook()
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    # This needs a thread, because a socket's timeout covers neither a name lookup nor the pauses between retries.
    threading.Thread(target=run, daemon=True).start()
    if not wait([outcome], timeout_s).done:
        _last_timeout_by_endpoint[endpoint] = time.monotonic()
        raise TimeoutError(f"the hub did not answer within {timeout_s:g} s")
    _last_timeout_by_endpoint.pop(endpoint, None)
    return outcome.result()


@contextmanager
def skip_unresponsive_hub() -> Iterator[None]:
    """Fail hub calls at once if one has just timed out, so that a list of models does not wait for each of them."""
    token = _should_skip_unresponsive.set(True)
    try:
        yield
    finally:
        _should_skip_unresponsive.reset(token)


@contextmanager
def forbid_hub_calls() -> Iterator[None]:
    """Make every request to the hub from this thread fail, so that a library uses only the files on disk.

    A checkpoint can name another repository, whose download would show no progress and could not be stopped.
    """
    with suppress(Exception):  # A client that cannot be built, as with a wrong proxy setting, makes no requests either.
        _install_hook()
    token = _is_forbidden.set(True)
    try:
        yield
    finally:
        _is_forbidden.reset(token)


def _has_just_timed_out(endpoint: str) -> bool:
    timed_out_at = _last_timeout_by_endpoint.get(endpoint)
    return timed_out_at is not None and time.monotonic() - timed_out_at < _SKIP_AFTER_TIMEOUT_S


def _install_hook() -> None:
    """Add our hook to the hub's client, which is built anew after a failed connection and after a fork."""
    hooks = huggingface_hub.get_session().event_hooks["request"]
    if _limit_request not in hooks:
        hooks.append(_limit_request)


def _limit_request(request: Any) -> None:
    """Apply this thread's limits to a request, so that a call that timed out closes its connection and stops."""
    if _is_forbidden.get():
        raise errors.OfflineModeIsEnabled(f"{request.url} is not downloaded, and loading a model does not fetch it.")
    deadline = _deadline.get()
    if deadline is None:
        return
    remaining_s = deadline - time.monotonic()
    if remaining_s <= 0:
        raise TimeoutError("the hub did not answer in time")
    request.extensions["timeout"] = dict.fromkeys(("connect", "read", "write", "pool"), remaining_s + _GRACE_S)
