"""Where models run, in which dtype, and how much memory is there."""

import ctypes
import gc
import logging
import os
import sys
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import psutil
import torch

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.settings import Settings
from vlmdemo.engine import gpu_probe
from vlmdemo.families.family import Family

log = logging.getLogger(__name__)

_DRIVER_ASKED_EVERY_S = 2
_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Device:
    kind: str  # cpu, mps or cuda
    name: str = "CPU"
    preferred_dtype: torch.dtype = torch.float32
    gpus: tuple[int, ...] = ()
    four_bit_method: str = "nf4"
    graphs: bool = False  # whether the decode step is replayed as a CUDA graph
    zero_gpu: bool = False  # CUDA exists only inside a `spaces.GPU` call
    prefill_chunk_tokens: int = 256  # to a step of the prefill: a few seconds' work for a small model on a CPU
    warning: str = ""  # names a GPU that is here but cannot be used, and the cure

    def dtype(self, family: Family) -> torch.dtype:
        unsafe = self.preferred_dtype == torch.float16 and not family.float16_safe
        return torch.float32 if unsafe else self.preferred_dtype

    @property
    def has_spare_core(self) -> bool:
        return self.kind != "cpu" or len(usable_cores()) > torch.get_num_threads()

    @property
    def tower_batch_size(self) -> int:
        """Crops or frames to a step. One keeps a CPU busy, and lets Stop act soonest."""
        return 8 if self.kind == "cuda" else 1

    @property
    def max_padding_tokens(self) -> int:
        """The tokens that attention reads for a row in about the time that the row's own operations would take."""
        return 384 if self.kind == "cpu" else 8192

    def synchronize(self) -> None:
        if self.kind == "mps":
            torch.mps.synchronize()
        for gpu in self.gpus:
            if len(self.gpus) == 1 or torch.cuda.memory_reserved(gpu):  # an idle card gets no context
                torch.cuda.synchronize(gpu)

    def total_bytes(self) -> int:
        return sum(map(_gpu_total, self.gpus)) if self.kind == "cuda" else self.largest_card_bytes()

    def largest_card_bytes(self) -> int:
        """Of the largest GPU alone, where there are several. A model and its caches usually live on one."""
        if self.kind == "cuda":
            return max(map(_gpu_total, self.gpus))
        return torch.mps.recommended_max_memory() if self.kind == "mps" else _host_memory()[1]

    def free_bytes(self) -> int:
        if self.kind == "cuda":
            return sum(self._free_by_gpu().values())
        if self.kind == "mps":  # other programs draw on the same memory
            held = torch.mps.driver_allocated_memory()
            free = min(self.total_bytes() - held, psutil.virtual_memory().available)
            return free + held - torch.mps.current_allocated_memory()  # what torch's allocator has cached is free
        return _host_memory()[0]

    def fragmented_bytes(self) -> int:
        """Of those that are free: the gaps in torch's blocks, as fusing leaves them. They hold caches, but no model."""
        return sum(torch.cuda.memory_stats(gpu).get("inactive_split_bytes.all.current", 0) for gpu in self.gpus)

    def unloading_avoids_split(self, needed_bytes: int) -> bool:
        """Whether no single GPU has the room now, though one would if our own models left it."""
        if len(self.gpus) < 2:
            return False
        free = self._free_by_gpu()
        return max(free.values()) < needed_bytes <= max(free[gpu] + torch.cuda.memory_allocated(gpu) for gpu in free)

    def _free_by_gpu(self) -> dict[int, int]:
        return {gpu: _gpu_free(gpu, alone=len(self.gpus) == 1) for gpu in self.gpus}

    def choose_placement(self, needed_bytes: int) -> dict[str, Any]:
        """Arguments for `from_pretrained`: one GPU where that is enough, as it is faster, or else all of them."""
        if self.kind != "cuda" or self.zero_gpu:
            return {"device_map": self.kind}
        free = self._free_by_gpu()
        roomiest = max(free, key=free.__getitem__)
        if len(free) == 1 or free[roomiest] >= needed_bytes:
            return {"device_map": f"cuda:{roomiest}"}
        return {"device_map": "auto", "max_memory": free}

    def release_memory(self) -> None:
        """Hand what Python has dropped back to the system."""
        gc.collect()
        if self.kind == "cuda":
            with suppress(RuntimeError):  # an earlier CUDA error is raised again here, and is reported already
                torch.cuda.empty_cache()
            _free_by_driver.cache_clear()
        elif self.kind == "mps":
            torch.mps.empty_cache()
        if sys.platform == "linux":
            with suppress(AttributeError):  # only glibc has it, and only glibc hoards
                ctypes.CDLL(None).malloc_trim(0)


def find_device(settings: Settings) -> Device:
    kind, _, index = settings.device.partition(":")
    gpus, warning = _usable_gpus(int(index) if index else None) if kind in ("auto", "cuda") else ((), "")
    available = {"cuda": bool(gpus), "mps": torch.backends.mps.is_available(), "cpu": True}
    if kind == "auto":
        kind = next(kind for kind, present in available.items() if present)
    if not available[kind]:
        raise UserError(
            warning or f"The device {settings.device} was asked for, but PyTorch does not see it. Try --device auto."
        )
    if warning:
        log.warning("%s", warning)
    if kind == "cuda":
        # The newest cards would prefer cuDNN's attention, which builds a plan for each new length, so at each token.
        torch.backends.cuda.enable_cudnn_sdp(False)
        name = (f"{len(gpus)} × " if len(gpus) > 1 else "") + torch.cuda.get_device_name(gpus[0])
        ampere = all(torch.cuda.get_device_capability(gpu)[0] >= 8 for gpu in gpus)
        # Older cards only emulate bfloat16. Before torch 2.14 their attention also holds every score of a step.
        dtype, prefill = ("bfloat16", 4096) if ampere else ("float16", 1024)
    elif kind == "mps":
        name, prefill = "Apple GPU", 1024
        dtype = "bfloat16" if torch.backends.mps.is_macos_or_newer(14, 0) else "float16"
    else:
        name, dtype, prefill = "CPU", "float32", 256  # bfloat16 is three times slower on most processors
    if settings.four_bit_method == "int4" and kind != "cpu":
        raise UserError(f"The 4-bit method int4 runs only on a CPU. Choose nf4 for this {name}, or --device cpu.")
    method = "int4" if kind == "cpu" and settings.four_bit_method != "nf4" else "nf4"
    preferred = getattr(torch, dtype if settings.dtype == "auto" else settings.dtype)
    graphs = kind == "cuda" and settings.cuda_graphs
    return Device(kind, name, preferred, gpus, method, graphs, settings.zero_gpu, prefill, warning)


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if sys.platform == "linux" else set(range(os.cpu_count() or 1))


def _usable_gpus(only: int | None) -> tuple[tuple[int, ...], str]:
    """With a warning about the first card that is here and is not among them."""
    cuda = torch.version.cuda
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        seen = {
            gpu: gpu_probe.Card(torch.cuda.get_device_name(gpu), None, torch.cuda.get_device_capability(gpu))
            for gpu in range(count)
            if only in (None, gpu)
        }
    if count:
        built_for = torch.cuda.get_arch_list()  # a torch built for AMD's cards has no CUDA version
        causes = {gpu: cuda and gpu_probe.why_unusable(card, cuda, built_for) for gpu, card in seen.items()}
        unusable = [f"The {seen[gpu].name} is not used: {cause}" for gpu, cause in causes.items() if cause]
        return tuple(gpu for gpu, cause in causes.items() if not cause), next(iter(unusable), "")
    for card in gpu_probe.list_cards()[:1]:
        said = f" ({first_line(Exception(complaints[0].message))})" if complaints else ""
        unknown = f"PyTorch cannot start CUDA{said}. Check CUDA_VISIBLE_DEVICES, and after a new driver, reboot."
        return (), f"The {card.name} is not used: {gpu_probe.why_unusable(card, cuda) or unknown}"
    return (), ""


def _gpu_total(gpu: int) -> int:
    return torch.cuda.get_device_properties(gpu).total_memory


def _gpu_free(gpu: int, alone: bool) -> int:
    """Asking CUDA makes a context of some hundred MB, so of a card that we may never use, the driver is asked."""
    reserved = torch.cuda.memory_reserved(gpu)
    if not (alone or reserved):
        uuid = str(torch.cuda.get_device_properties(gpu).uuid)
        if (free := _free_by_driver(time.monotonic() // _DRIVER_ASKED_EVERY_S).get(uuid)) is not None:
            return free
    try:
        return torch.cuda.mem_get_info(gpu)[0] + reserved - torch.cuda.memory_allocated(gpu)
    except RuntimeError:  # another program has it in exclusive use, or it has failed
        return 0


@lru_cache(maxsize=1)
def _free_by_driver(period: float) -> dict[str, int]:
    return gpu_probe.read_free_bytes()


def _host_memory() -> tuple[int, int]:
    """Free and total. In a container the kernel's figures are the host's, and the limit is the cgroup's."""
    memory = psutil.virtual_memory()
    # Weights mapped straight from their files count as available, though they are in use.
    free = memory.available - getattr(psutil.Process().memory_info(), "shared", 0)
    try:
        limit = int((_CGROUP / "memory.max").read_text())
        stat = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        used = int(stat["anon"]) + int(stat["file_mapped"])
    except (OSError, ValueError, KeyError):
        return free, memory.total
    return min(free, limit - used), min(memory.total, limit)
