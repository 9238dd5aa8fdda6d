"""Makes torch's number of threads on a CPU follow the number of cores that other programs leave free.

Each operation waits for its slowest thread, so one thread that shares its core with another program stalls them all.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic, process_time

import psutil
import torch

from vlmdemo.engine.local.devices import Device, usable_cores

_WINDOW_S = 0.3  # Other programs' load is averaged over at least this long.
# A load of up to this share of a core is taken for noise. A busy program gets more, even while it competes with us.
_IGNORED_LOAD_CORES = 0.35
_QUOTA_FILE = Path("/sys/fs/cgroup/cpu.max")


class ThreadTuner:
    """Sets torch's number of threads. Call `adjust` before each step, inside `manage_threads`."""

    def __init__(self, device: Device, keep_constant: bool = False) -> None:
        """With `keep_constant`, other programs' load is ignored, since rounding differs with the number of threads."""
        self._is_cpu = device.kind == "cpu"
        self._keep_constant = keep_constant
        self._max_threads = 1
        self._free_cores = math.inf
        self._sampled_at = monotonic()
        self._others_cpu_time_s = _measure_other_processes_s()

    @contextmanager
    def manage_threads(self) -> Iterator[None]:
        """Take over torch's number of threads, and restore it afterwards. Enter this on the thread that computes.

        The number that torch has at the start, which the user may have set, is never exceeded.
        """
        original_threads = torch.get_num_threads()
        self._max_threads = int(min(original_threads, _read_quota_cores()))
        try:
            yield
        finally:
            if torch.get_num_threads() != original_threads:
                torch.set_num_threads(original_threads)

    def adjust(self) -> None:
        """Use one thread for each free core, and at least one."""
        if not self._is_cpu:
            return
        now = monotonic()
        if now - self._sampled_at > _WINDOW_S and not self._keep_constant:
            self._update_free_cores(now)
        threads = int(min(self._max_threads, self._free_cores))
        threads = max(threads, 1)
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)

    def _update_free_cores(self, now: float) -> None:
        others_cpu_time_s = _measure_other_processes_s()
        load_cores = (others_cpu_time_s - self._others_cpu_time_s) / (now - self._sampled_at)
        busy_cores = math.ceil(load_cores - _IGNORED_LOAD_CORES)
        self._free_cores = len(usable_cores()) - busy_cores
        self._sampled_at = now
        self._others_cpu_time_s = others_cpu_time_s


def _measure_other_processes_s() -> float:
    """Return the total CPU time that other processes have spent on the cores that this one may use."""
    our_cores = usable_cores()
    busy_s = 0.0
    for core, times in enumerate(psutil.cpu_times(percpu=True)):
        if core in our_cores:
            busy_s += times.user + times.system + getattr(times, "nice", 0)  # Windows has no `nice`.
    return busy_s - process_time()


def _read_quota_cores() -> float:
    """Return how many cores a container's CPU quota allows, or infinity if there is no quota.

    A container sees all of its host's cores, and torch would start a thread for each.
    """
    try:
        allowed_us, period_us = _QUOTA_FILE.read_text().split()
        return math.ceil(int(allowed_us) / int(period_us))
    except (OSError, ValueError):  # With no quota, the file is missing or its first word is "max".
        return math.inf
