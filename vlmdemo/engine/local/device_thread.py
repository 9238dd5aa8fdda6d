"""A server's steps all run on one thread.

Each thread that computes gets its own team of OpenMP workers, and once those outnumber the cores they sleep between
operations instead of spinning, which slows decoding badly.
"""

import threading
import time
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from vlmdemo.answer import Token

E = TypeVar("E")

_NAME = "vlmdemo-device"
_THREAD = ThreadPoolExecutor(1, _NAME)
_TOGETHER_S = 0.1  # tokens are handed over in bunches, since each handover takes a core from the model


def on_device_thread(steps: Generator[E, None, None]) -> Generator[E, None, None]:
    """The caller waits for the steps, so errors and closing behave as they do without the thread."""
    thread = threading.current_thread()
    if thread is threading.main_thread() or thread.name.startswith(_NAME):  # a script has one thread anyway
        yield from steps
        return
    events: list[E] = []
    try:
        while True:
            streaming, events = bool(events) and isinstance(events[-1], Token), []
            advanced = _THREAD.submit(_advance, steps, events, _TOGETHER_S if streaming else 0)
            wait([advanced])
            yield from events  # also those that came before an error
            if not advanced.result():
                return
    finally:
        _THREAD.submit(steps.close).result()


def _advance(steps: Generator[E, None, None], events: list[E], seconds: float) -> bool:
    """Returns whether there is more."""
    until = time.monotonic() + seconds
    for event in steps:
        events.append(event)
        if time.monotonic() >= until:
            return True
    return False
