"""The device on which models run: finding it, choosing its dtype and step sizes, and measuring its memory."""

import ctypes
import gc
import logging
import os
import sys
import time
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.settings import Settings
from vlmdemo.engine import gpu_probe
from vlmdemo.engine.local.decode.recordings import destroy_graphs_if_unused
from vlmdemo.engine.local.linear import bfloat16
from vlmdemo.engine.local.torch_lock import torch_lock
from vlmdemo.families.family import Family

log = logging.getLogger(__name__)

_DRIVER_POLL_S = 2
_CGROUP = Path("/sys/fs/cgroup")
_MAC_USABLE_SHARE = 2 / 3  # Of its memory. Metal recommends as much on the smaller Macs.
_AMPERE = 8  # The first compute capability with bfloat16 in hardware.


@dataclass(frozen=True)
class Device:
    """The CPU, Apple's GPU, or some CUDA cards: all usable ones for the pool, and those that hold it for a model."""

    kind: str  # cpu, mps or cuda
    name: str = "CPU"
    preferred_dtype: torch.dtype = torch.float32
    gpus: tuple[int, ...] = ()  # CUDA's indices of the cards
    card_count: int = 1  # How many cards are in use in all, which `narrow_to` does not change.
    four_bit_method: str = "nf4"
    uses_cuda_graphs: bool = False  # Whether the decode step is replayed as a CUDA graph.
    uses_bfloat16_tower: bool = False  # Whether a float32 model's vision tower multiplies its matrices in bfloat16.
    zero_gpu: bool = False  # On Hugging Face's ZeroGPU, CUDA exists only inside a `spaces.GPU` call.
    prefill_chunk_tokens: int = 256  # The tokens of one prefill step: a few seconds for a small model on a CPU.
    warning: str = ""  # Names a GPU that is here but cannot be used, and says how to fix that.

    def dtype(self, family: Family) -> torch.dtype:
        """Return the dtype for this family's models: the preferred one, unless they would overflow in it."""
        if self.preferred_dtype == torch.float16 and not family.float16_safe:
            return torch.float32
        return self.preferred_dtype

    @property
    def has_spare_core(self) -> bool:
        """Whether a running model leaves a CPU core free for other work, such as redrawing the page."""
        return self.kind != "cpu" or len(usable_cores()) > torch.get_num_threads()

    @property
    def tower_batch_size(self) -> int:
        """How many crops or frames the vision tower encodes in a step.

        One is enough to keep a CPU busy, and short steps let the Stop button act soonest.
        """
        return 8 if self.kind == "cuda" else 1

    @property
    def max_padding_tokens(self) -> int:
        """The most padding, on average per sequence, with which a batch's attention runs as one operation.

        Reading this much padding costs about as much as the extra operations to attend to a sequence separately.
        """
        return 384 if self.kind == "cpu" else 8192

    @property
    def attention_length_multiple(self) -> int:
        """What a batch's attention length is rounded up to. Apple's GPU compiles and keeps a program for each shape."""
        return 256 if self.kind == "mps" else 1

    def narrow_to(self, gpus: Iterable[int]) -> "Device":
        """Return this device with only these cards. One that has no choice of cards is returned as it is."""
        return replace(self, gpus=tuple(sorted(gpus))) if len(self.gpus) > 1 else self

    def shares_memory_with(self, other: "Device") -> bool:
        return not self.gpus or not set(self.gpus).isdisjoint(other.gpus)

    def synchronize(self) -> None:
        """Wait until the device has finished all work that was queued on it."""
        if self.kind == "mps":
            torch.mps.synchronize()
        for gpu in self.gpus:
            # Synchronizing a card that we do not use would create a CUDA context on it.
            if self.card_count == 1 or torch.cuda.memory_reserved(gpu):
                torch.cuda.synchronize(gpu)

    def total_bytes(self) -> int:
        """Return the device's memory, summed over its cards."""
        if self.kind == "cuda":
            return sum(_get_card_bytes(gpu) for gpu in self.gpus)
        return self.largest_card_bytes()

    def largest_card_bytes(self) -> int:
        """Return the device's memory, counting only the largest of several cards, as a model usually lives on one."""
        if self.kind == "cuda":
            return max(_get_card_bytes(gpu) for gpu in self.gpus)
        if self.kind == "mps":
            return torch.mps.recommended_max_memory()
        return _measure_host_memory().total_bytes

    def free_bytes(self) -> int:
        """Return the memory that new tensors could take, including what torch's allocator holds unused."""
        if self.kind == "cuda":
            return sum(self._measure_free_bytes_by_card().values())
        if self.kind == "mps":
            # Other programs do not count, since macOS compresses their memory or swaps it out to make room.
            return self.total_bytes() - torch.mps.current_allocated_memory()
        return _measure_host_memory().free_bytes

    def warn_if_others_must_give_way(self, needed_bytes: int) -> None:
        """Log a warning if a Mac has to compress other programs' memory to find this much."""
        if sys.platform != "darwin":
            return
        with suppress(RuntimeError):  # psutil up to 7.2 cannot read the figures of some versions of macOS.
            if psutil.virtual_memory().available < needed_bytes:
                log.warning("Other programs hold much of this Mac's memory. If the model is slow, close some of them.")

    def fragmented_bytes(self) -> int:
        """Return the part of `free_bytes` that lies in gaps inside torch's blocks, as fusing weights leaves them.

        Those gaps can hold caches, but not a model.
        """
        return sum(torch.cuda.memory_stats(gpu).get("inactive_split_bytes.all.current", 0) for gpu in self.gpus)

    def unloading_avoids_split(self, needed_bytes: int) -> bool:
        """Return whether a model would have to be split over cards now, but would fit on one with no other loaded."""
        if len(self.gpus) < 2:
            return False
        free_by_card = self._measure_free_bytes_by_card()
        free_now = max(free_by_card.values())
        free_after_unloading = max(free + torch.cuda.memory_allocated(gpu) for gpu, free in free_by_card.items())
        return free_now < needed_bytes <= free_after_unloading

    def choose_placement(self, needed_bytes: int) -> dict[str, Any]:
        """Return arguments for `from_pretrained`: one card where that is enough, as it is faster, or else all."""
        if self.kind != "cuda" or self.zero_gpu:
            return {"device_map": self.kind}
        free_by_card = self._measure_free_bytes_by_card()
        emptiest = max(free_by_card, key=lambda gpu: free_by_card[gpu])
        if len(free_by_card) == 1 or free_by_card[emptiest] >= needed_bytes:
            return {"device_map": f"cuda:{emptiest}"}
        return {"device_map": "auto", "max_memory": free_by_card}

    def release_memory(self) -> None:
        """Give the memory of objects that are no longer used back to the system."""
        gc.collect()
        if self.kind == "cuda":
            with suppress(RuntimeError):  # An earlier CUDA error is raised again here, and has been reported already.
                destroy_graphs_if_unused(min_unused=1)
                torch.cuda.empty_cache()
            _ask_driver_for_free_bytes.cache_clear()
        elif self.kind == "mps":
            with torch_lock:
                torch.mps.empty_cache()
        if sys.platform == "linux":
            with suppress(AttributeError):  # Only glibc has this function, and only glibc holds on to freed memory.
                ctypes.CDLL(None).malloc_trim(0)

    def _measure_free_bytes_by_card(self) -> dict[int, int]:
        return {gpu: _measure_free_bytes(gpu, is_only_card=self.card_count == 1) for gpu in self.gpus}


def find_device(settings: Settings) -> Device:
    """Return the device that the settings ask for. `auto` prefers CUDA, then Apple's GPU, then the CPU."""
    kind, _, index = settings.device.partition(":")
    gpus: tuple[int, ...] = ()
    warning = ""
    if kind in ("auto", "cuda"):
        gpus, warning = _find_usable_gpus(int(index) if index else None)

    is_present = {"cuda": bool(gpus), "mps": torch.backends.mps.is_available(), "cpu": True}
    if kind == "auto":
        kind = next(candidate for candidate in is_present if is_present[candidate])
    if not is_present[kind]:
        raise UserError(
            warning or f"The device {settings.device} was asked for, but PyTorch does not see it. Try --device auto."
        )
    if warning:
        log.warning("%s", warning)

    device = _set_up_device(kind, gpus)
    if settings.four_bit_method == "int4" and kind != "cpu":
        raise UserError(
            f"The 4-bit method int4 runs only on a CPU. Choose nf4 for this {device.name}, or --device cpu."
        )
    return replace(
        device,
        preferred_dtype=device.preferred_dtype if settings.dtype == "auto" else getattr(torch, settings.dtype),
        card_count=max(len(device.gpus), 1),
        four_bit_method="int4" if kind == "cpu" and settings.four_bit_method != "nf4" else "nf4",
        uses_cuda_graphs=kind == "cuda" and settings.cuda_graphs,
        uses_bfloat16_tower=kind == "cpu" and _should_round_tower(settings),
        zero_gpu=settings.zero_gpu,
        warning=warning,
    )


def _should_round_tower(settings: Settings) -> bool:
    """Return whether a CPU is to multiply in bfloat16 in vision towers, and log why not if that was asked for."""
    if not settings.bfloat16_tower:
        return False
    if settings.dtype != "auto":
        log.warning("bfloat16_tower has no effect, since dtype is set to %s.", settings.dtype)
        return False
    if not bfloat16.is_faster():
        log.warning("bfloat16_tower has no effect, since this processor would be slower with it.")
        return False
    return True


def usable_cores() -> set[int]:
    """Return the numbers of the CPU cores on which this process may run."""
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _set_up_device(kind: str, gpus: tuple[int, ...]) -> Device:
    """Return a device of this kind with the defaults that suit its hardware."""
    if kind == "cpu":
        return Device("cpu", "CPU", torch.float32)  # bfloat16 is three times slower on most processors.
    if kind == "mps":
        dtype = torch.bfloat16 if torch.backends.mps.is_macos_or_newer(14, 0) else torch.float16
        return Device("mps", "Apple GPU", dtype, prefill_chunk_tokens=1024)

    # The newest cards would prefer cuDNN's attention, which builds a new plan whenever the length changes. In
    # decoding, that is at every token.
    torch.backends.cuda.enable_cudnn_sdp(False)
    name = torch.cuda.get_device_name(gpus[0])
    if len(gpus) > 1:
        name = f"{len(gpus)} × {name}"
    if all(torch.cuda.get_device_capability(gpu)[0] >= _AMPERE for gpu in gpus):
        return Device("cuda", name, torch.bfloat16, gpus, prefill_chunk_tokens=4096)
    # Older cards only emulate bfloat16, so they get float16. Their chunks are smaller because, before torch 2.14,
    # their attention holds every score of a chunk in memory.
    return Device("cuda", name, torch.float16, gpus, prefill_chunk_tokens=1024)


def _find_usable_gpus(only_index: int | None) -> tuple[tuple[int, ...], str]:
    """Return the indices of the cards that torch can use, and a warning about the first one that it cannot, if any."""
    with warnings.catch_warnings(record=True) as torch_warnings:
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        cards = {
            gpu: gpu_probe.Card(torch.cuda.get_device_name(gpu), None, torch.cuda.get_device_capability(gpu))
            for gpu in range(count)
            if only_index in (None, gpu)
        }
    if not count:
        return (), _explain_missing_cuda(torch_warnings)
    if not torch.version.cuda:  # This torch was built for AMD's cards, of which we know nothing.
        return tuple(cards), ""

    usable = []
    warning = ""
    for gpu, card in cards.items():
        cause = gpu_probe.why_unusable(card, torch.version.cuda, torch.cuda.get_arch_list())
        if not cause:
            usable.append(gpu)
        elif not warning:
            warning = f"The {card.name} is not used: {cause}"
    return tuple(usable), warning


def _explain_missing_cuda(torch_warnings: list[warnings.WarningMessage]) -> str:
    """Return why torch sees no card though the driver has one, or an empty text if the driver has none either."""
    cards = gpu_probe.list_cards()
    if not cards:
        return ""
    cause = gpu_probe.why_unusable(cards[0], torch.version.cuda)
    if not cause:
        detail = ""
        if torch_warnings:
            as_error = Exception(torch_warnings[0].message)  # `first_line` takes an exception.
            detail = f" ({first_line(as_error)})"
        cause = f"PyTorch cannot start CUDA{detail}. Check CUDA_VISIBLE_DEVICES, and after a new driver, reboot."
    return f"The {cards[0].name} is not used: {cause}"


def _get_card_bytes(gpu: int) -> int:
    return torch.cuda.get_device_properties(gpu).total_memory


def _measure_free_bytes(gpu: int, is_only_card: bool) -> int:
    reserved_bytes = torch.cuda.memory_reserved(gpu)
    if not is_only_card and not reserved_bytes:
        # Asking CUDA would create a context of some hundred MB on a card that we may never use. The driver needs none.
        uuid = str(torch.cuda.get_device_properties(gpu).uuid)
        free_by_uuid = _ask_driver_for_free_bytes(time.monotonic() // _DRIVER_POLL_S)
        if uuid in free_by_uuid:
            return free_by_uuid[uuid]
    try:
        free_bytes, _ = torch.cuda.mem_get_info(gpu)
        return free_bytes + reserved_bytes - torch.cuda.memory_allocated(gpu)
    except RuntimeError:  # Another program has the card in exclusive use, or it has failed.
        return 0


@lru_cache(maxsize=1)
def _ask_driver_for_free_bytes(time_slot: float) -> dict[str, int]:
    """Return each card's free memory by its UUID. The answer is cached until `time_slot` changes."""
    return gpu_probe.read_free_bytes()


class _HostMemory(NamedTuple):
    free_bytes: int
    total_bytes: int


def _measure_host_memory() -> _HostMemory:
    """Return the RAM of this machine, or of the container if that has a lower limit."""
    if sys.platform == "darwin":
        # What macOS calls available leaves out all that it would compress, so only our own memory counts as taken.
        total_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        usable_bytes = int(total_bytes * _MAC_USABLE_SHARE)
        return _HostMemory(usable_bytes - psutil.Process().memory_info().rss, total_bytes)
    memory = psutil.virtual_memory()
    # The kernel counts weights that are mapped straight from their files as available, though they are in use.
    free_bytes = memory.available - getattr(psutil.Process().memory_info(), "shared", 0)
    # In a container, the figures above are the host's. The container's own limit is that of its cgroup.
    try:
        limit_bytes = int((_CGROUP / "memory.max").read_text())
        statistics = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        used_bytes = int(statistics["anon"]) + int(statistics["file_mapped"])
    except (OSError, ValueError, KeyError):  # There is no container, or its limit is "max".
        return _HostMemory(free_bytes, memory.total)
    return _HostMemory(min(free_bytes, limit_bytes - used_bytes), min(memory.total, limit_bytes))
