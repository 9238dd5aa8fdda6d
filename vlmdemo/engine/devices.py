"""Where models run, in which dtype, and how much memory is there."""

import ctypes
import gc
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from vlmdemo.errors import UserError
from vlmdemo.families.family import Family
from vlmdemo.settings import Settings

_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Device:
    kind: str  # cpu, mps or cuda
    name: str = "CPU"
    preferred_dtype: torch.dtype = torch.float32
    gpus: tuple[int, ...] = ()
    four_bit_method: str = "nf4"
    graphs: bool = False  # whether the decode step is replayed as a CUDA graph
    lent: bool = False  # for one call at a time, as on ZeroGPU; until then it is only imitated

    def dtype(self, family: Family) -> torch.dtype:
        unsafe = self.preferred_dtype == torch.float16 and not family.float16_safe
        return torch.float32 if unsafe else self.preferred_dtype

    @property
    def has_spare_core(self) -> bool:
        usable = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        return self.kind != "cpu" or usable > torch.get_num_threads()

    def total_bytes(self) -> int:
        if self.kind == "cuda":
            return sum(torch.cuda.mem_get_info(gpu)[1] for gpu in self.gpus)
        if self.kind == "mps":
            return torch.mps.recommended_max_memory()
        return _host_memory()[1]

    def free_bytes(self) -> int:
        if self.kind == "cuda":
            return sum(map(_gpu_free, self.gpus))
        if self.kind == "mps":
            return self.total_bytes() - torch.mps.current_allocated_memory()
        return _host_memory()[0]

    def placement(self, needed_bytes: int) -> dict[str, Any]:
        """Arguments for `from_pretrained`: one GPU where that is enough, as it is faster, or else all of them."""
        if self.kind != "cuda" or self.lent:
            return {"device_map": self.kind}
        free = {gpu: _gpu_free(gpu) for gpu in self.gpus}
        roomiest = max(free, key=free.__getitem__)
        if len(free) == 1 or free[roomiest] >= needed_bytes:
            return {"device_map": f"cuda:{roomiest}"}
        return {"device_map": "auto", "max_memory": free}

    def release_memory(self) -> None:
        """Hand what Python has dropped back to the system."""
        gc.collect()
        if self.kind == "cuda":
            torch.cuda.empty_cache()
        elif self.kind == "mps":
            torch.mps.empty_cache()
        if sys.platform == "linux":
            with suppress(AttributeError):  # only glibc has it, and only glibc hoards
                ctypes.CDLL(None).malloc_trim(0)


def find_device(settings: Settings) -> Device:
    kind, _, index = settings.device.partition(":")
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if kind == "auto":
        kind = next(kind for kind, present in available.items() if present)
    if not available[kind] or (index and int(index) >= torch.cuda.device_count()):
        raise UserError(f"The device {settings.device} was asked for, but PyTorch does not see it. Try --device auto.")
    gpus: tuple[int, ...] = ()
    if kind == "cuda":
        gpus = (int(index),) if index else tuple(range(torch.cuda.device_count()))
        name = (f"{len(gpus)} × " if len(gpus) > 1 else "") + torch.cuda.get_device_name(gpus[0])
        # Older cards only emulate bfloat16.
        dtype = "bfloat16" if all(torch.cuda.get_device_capability(gpu)[0] >= 8 for gpu in gpus) else "float16"
    elif kind == "mps":
        name, dtype = "Apple GPU", "bfloat16" if torch.backends.mps.is_macos_or_newer(14, 0) else "float16"
    else:
        name, dtype = "CPU", "float32"  # bfloat16 is three times slower on most processors
    if settings.four_bit_method == "int4" and kind != "cpu":
        raise UserError(f"The 4-bit method int4 runs only on a CPU. Choose nf4 for this {name}, or --device cpu.")
    method = "int4" if kind == "cpu" and settings.four_bit_method != "nf4" else "nf4"
    preferred = getattr(torch, dtype if settings.dtype == "auto" else settings.dtype)
    return Device(kind, name, preferred, gpus, method, kind == "cuda" and settings.cuda_graphs, settings.zero_gpu)


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA has an exception class for it.
    text = str(error).lower()
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError | OSError) and ("out of memory" in text or "allocate memory" in text)
    )


def _gpu_free(gpu: int) -> int:
    return torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)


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
