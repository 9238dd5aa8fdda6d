"""A server's steps all run on one thread.

Each thread that computes gets its own team of OpenMP workers, and once those outnumber the cores they sleep between
operations instead of spinning, which slows decoding badly.
"""

import threading
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

E = TypeVar("E")

_NAME = "vlmdemo-device"
_THREAD = ThreadPoolExecutor(1, _NAME)


def on_device_thread(steps: Generator[E, None, None]) -> Generator[E, None, None]:
    """The caller waits for each step, so errors and closing behave as they do without the thread."""
    try:
        while (event := _call(next, steps, None)) is not None:
            yield event
    finally:
        _call(steps.close)


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    thread = threading.current_thread()
    if thread is threading.main_thread() or thread.name.startswith(_NAME):  # a script has one thread anyway
        return function(*arguments)
    return _THREAD.submit(function, *arguments).result()
