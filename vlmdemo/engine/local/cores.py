"""The model's threads follow the cores that are really free.

Each operation waits for its slowest thread, so one that shares its core with another program stalls them all.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic, process_time

import psutil
import torch

from vlmdemo.engine.local.devices import Device, usable_cores

_WINDOW_S = 0.3
_IGNORED = 0.35  # of a core; less than a busy program gets while it competes with us
_QUOTA_FILE = Path("/sys/fs/cgroup/cpu.max")


class ThreadTuner:
    def __init__(self, device: Device, steady: bool = False) -> None:
        """`steady` keeps one number of threads, since rounding can differ with it."""
        self._steady = steady
        self._applies, self._most, self._free = device.kind == "cpu", 1, math.inf
        self._sample = monotonic(), _measure_other_processes_s()

    @contextmanager
    def manage_threads(self) -> Iterator[None]:
        """On the thread that computes. torch's own number, which the user may have set, is never passed."""
        usual = torch.get_num_threads()
        self._most = int(min(usual, _quota()))
        try:
            yield
        finally:
            if torch.get_num_threads() != usual:
                torch.set_num_threads(usual)

    def adjust(self) -> None:
        if not self._applies:
            return
        (then, before), now = self._sample, monotonic()
        if now - then > _WINDOW_S and not self._steady:
            self._sample = now, _measure_other_processes_s()
            self._free = len(usable_cores()) - math.ceil((self._sample[1] - before) / (now - then) - _IGNORED)
        if (threads := int(max(min(self._most, self._free), 1))) != torch.get_num_threads():
            torch.set_num_threads(threads)


def _measure_other_processes_s() -> float:
    """The time that other processes have spent on our cores."""
    usable = usable_cores()
    cores = [each for at, each in enumerate(psutil.cpu_times(percpu=True)) if at in usable]
    return sum(each.user + each.system + getattr(each, "nice", 0) for each in cores) - process_time()


def _quota() -> float:
    """A container sees all its host's cores, and torch would start a thread for each."""
    try:
        allowed, period = _QUOTA_FILE.read_text().split()
        return math.ceil(int(allowed) / int(period))
    except (OSError, ValueError):
        return math.inf
