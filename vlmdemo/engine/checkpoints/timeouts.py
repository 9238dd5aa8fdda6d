"""A time limit for calls of the hub's client, which has none for some requests and retries others for minutes."""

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

_SKIP_FOR_S = 60

_deadline = ContextVar[float | None]("hub_deadline", default=None)
_is_optional = ContextVar("hub_call_is_optional", default=False)
_is_forbidden = ContextVar("hub_call_is_forbidden", default=False)
_timed_out_at: dict[str, float] = {}  # by the hub's address


def call_with_timeout(call: Callable[[], T], seconds: float) -> T:
    """Return what a call of the hub's client returns, or raise TimeoutError when it has taken `seconds`."""
    endpoint, now = constants.ENDPOINT, time.monotonic()
    if _is_optional.get() and endpoint in _timed_out_at and now - _timed_out_at[endpoint] < _SKIP_FOR_S:
        raise TimeoutError("the hub did not answer a moment ago")
    outcome: Future[T] = Future()

    def run() -> None:
        _deadline.set(now + seconds)
        try:
            _install_hook()
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    # A thread, because a socket's timeout covers neither a name lookup nor the client's pauses between retries.
    threading.Thread(target=run, daemon=True).start()
    if not wait([outcome], seconds).done:
        _timed_out_at[endpoint] = time.monotonic()
        raise TimeoutError(f"the hub did not answer within {seconds:g} s")
    _timed_out_at.pop(endpoint, None)
    return outcome.result()


@contextmanager
def skip_silent_hub() -> Iterator[None]:
    """Fail hub calls at once if one has just timed out, so that a list of models does not wait for each of them."""
    token = _is_optional.set(True)
    try:
        yield
    finally:
        _is_optional.reset(token)


@contextmanager
def forbid_hub_calls() -> Iterator[None]:
    """Keep a library on this thread to the files on disk.

    A checkpoint's settings can name another repository, which transformers would fetch with no progress and no Stop.
    """
    with suppress(Exception):  # a client that cannot be built, as with a wrong proxy setting, calls nobody
        _install_hook()
    token = _is_forbidden.set(True)
    try:
        yield
    finally:
        _is_forbidden.reset(token)


def _install_hook() -> None:
    """Add our hook to the hub's client, which is built anew after a failed connection and after a fork."""
    hooks = huggingface_hub.get_session().event_hooks["request"]
    if _limit_request not in hooks:
        hooks.append(_limit_request)


def _limit_request(request: Any) -> None:
    """Make a call that was given up close its connection and stop retrying. Others' requests are left alone."""
    if _is_forbidden.get():
        raise errors.OfflineModeIsEnabled(f"{request.url} is not downloaded, and loading a model does not fetch it.")
    deadline = _deadline.get()
    if deadline is None:
        return
    remaining = deadline - time.monotonic()
    if remaining <= 0:
        raise TimeoutError("the hub did not answer in time")
    # The extra second lets the caller time out first, and lets a file that is nearly here reach the cache.
    request.extensions["timeout"] = dict.fromkeys(("connect", "read", "write", "pool"), remaining + 1)
