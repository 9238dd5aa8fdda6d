"""Finds out about this machine's GPUs without importing torch or starting CUDA.

NVIDIA's cards are read through NVML, the driver's management library, which `nvidia-smi` uses too. The rest of the
module explains why the installed PyTorch cannot use a card, and which command fixes that.
"""

import os
import platform
import re
import runpy
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pynvml

T = TypeVar("T")
Capability = tuple[int, int]  # A card's compute capability, such as (8, 9).

# These three are keyed by CUDA's major version.
_OLDEST_DRIVER = {12: 525, 13: 580}
_OLDEST_CAPABILITY = {12: (5, 0), 13: (7, 5)}
_TORCH_BUILD = {12: "cu126", 13: "cu130"}

_NEEDS_CUDA_13_FROM = (10, 0)  # PyTorch's build for CUDA 12.6 has no kernels for this capability or later ones.
_TORCH_INDEX_URL = "https://download.pytorch.org/whl"
_PLAIN_WINDOWS_PATH = re.compile(r"[\w:\\.~-]+")  # No shell needs quotes around it.
_MAX_IDLE_BYTES = 100 * 2**20  # Any CUDA context takes more than this.
_EXCLUSIVE_MODES = (pynvml.NVML_COMPUTEMODE_EXCLUSIVE_THREAD, pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)


class Card(NamedTuple):
    """An NVIDIA card. What could not be found out is None."""

    name: str
    driver: int | None = None  # The driver's major version.
    capability: Capability | None = None


def guess_device_kind(device: str) -> str:
    """Return cpu, cuda or mps for the `device` setting, for commands that cannot afford to import torch."""
    if device != "auto":
        return device.partition(":")[0]
    if platform.system() == "Darwin":
        return "mps" if platform.machine() == "arm64" else "cpu"
    has_usable_card = any(why_unusable(card, read_torch_cuda_version()) is None for card in list_cards())
    return "cuda" if has_usable_card else "cpu"


def list_cards() -> list[Card]:
    """Return the driver's cards. The list is empty with no driver, or if CUDA_VISIBLE_DEVICES hides them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    return _query_cards(_read_card)


def read_free_bytes() -> dict[str, int]:
    """Return each card's free memory by its UUID. Unlike torch's query, this leaves no CUDA context on the cards.

    A card is left out if the driver cannot tell how much of it this process may use.
    """
    return dict(_query_cards(_read_uuid_and_free_bytes))


def read_torch_cuda_version() -> str | None:
    """Return the CUDA version that the installed torch was built for, or None for a CPU build."""
    spec = find_spec("torch")
    if spec is None or not spec.origin:
        return None
    version_file = Path(spec.origin).with_name("version.py")
    return runpy.run_path(str(version_file))["cuda"]


def why_unusable(card: Card, cuda_version: str | None, architectures: Sequence[str] = ()) -> str | None:
    """Return why PyTorch cannot use the card and how to fix that, or None if no reason is known.

    `architectures` are those that torch has kernels for, such as sm_80 and compute_120. Without them, the CUDA
    version decides which cards are too old.
    """
    if cuda_version is None:
        return f"this PyTorch was built without CUDA. {_suggest_fix(card)}"

    cuda_major = int(cuda_version.partition(".")[0])
    if card.capability and not _has_kernels(card.capability, cuda_major, architectures):
        major, minor = card.capability
        return f"this PyTorch has no kernels for its compute capability, {major}.{minor}. {_suggest_fix(card)}"

    if not _is_driver_too_old(card, cuda_major):
        return None
    cause = f"its driver, version {card.driver}, is too old for this PyTorch's CUDA {cuda_version}"
    update = f"Update the NVIDIA driver to {_OLDEST_DRIVER[cuda_major]} or newer"
    if _is_driver_too_old(card, cuda_major=12) or _needs_cuda_13(card):
        return f"{cause}. {update}."
    return f"{cause}. {update}, or run: {_format_install_command(cuda_major=12)}"


def _query_cards(read: Callable[[Any], T | None]) -> list[T]:
    """Call `read` with each card's NVML handle, and return the results. A card that fails or gives None is skipped."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # There is no driver, or it does not work.
        return []
    results = []
    with suppress(pynvml.NVMLError):
        try:
            for index in range(pynvml.nvmlDeviceGetCount()):
                with suppress(pynvml.NVMLError):
                    results.append(read(pynvml.nvmlDeviceGetHandleByIndex(index)))
        finally:
            pynvml.nvmlShutdown()  # So that a forked process, such as ZeroGPU's worker, inherits no open session.
    return [result for result in results if result is not None]


def _read_card(handle: Any) -> Card:
    driver_version = pynvml.nvmlSystemGetDriverVersion()  # Such as 580.65.06.
    driver_major = driver_version.partition(".")[0]
    try:
        capability = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    except pynvml.NVMLError:  # An old driver does not tell it.
        capability = None
    return Card(
        name=pynvml.nvmlDeviceGetName(handle),
        driver=int(driver_major) if driver_major.isdecimal() else None,
        capability=capability,
    )


def _read_uuid_and_free_bytes(handle: Any) -> tuple[str, int] | None:
    if _is_partitioned(handle):
        return None  # NVML's figures would be those of the whole card, and not of this process's slice.
    uuid = pynvml.nvmlDeviceGetUUID(handle).removeprefix("GPU-")  # Torch writes it without the prefix.
    # Version 1 of this query counts the driver's own reserve as used, which makes an idle card look busy.
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
    mode = pynvml.nvmlDeviceGetComputeMode(handle)
    is_held_by_another_process = mode in _EXCLUSIVE_MODES and memory.used > _MAX_IDLE_BYTES
    if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED or is_held_by_another_process:
        return uuid, 0
    return uuid, memory.free


def _is_partitioned(handle: Any) -> bool:
    """Return whether the card is split into slices by MIG (Multi-Instance GPU)."""
    try:
        current_mode, _pending_mode = pynvml.nvmlDeviceGetMigMode(handle)
    except pynvml.NVMLError:  # Most cards do not support MIG.
        return False
    return current_mode == pynvml.NVML_DEVICE_MIG_ENABLE


def _has_kernels(capability: Capability, cuda_major: int, architectures: Sequence[str]) -> bool:
    if not architectures:
        strictest = max(_OLDEST_CAPABILITY.values())
        return capability >= _OLDEST_CAPABILITY.get(cuda_major, strictest)
    for architecture in architectures:
        kind, _, number = architecture.rstrip("af").partition("_")  # Variants have a suffix, as in sm_90a.
        if not number.isdecimal():  # It is one of AMD's, which these rules do not cover.
            return True
        built_for = divmod(int(number), 10)  # 86 stands for the capability (8, 6).
        # A binary (sm) runs on later cards of its own generation, and PTX (compute) on any later card.
        is_same_generation = built_for[0] == capability[0]
        if built_for <= capability and (kind == "compute" or is_same_generation):
            return True
    return False


def _needs_cuda_13(card: Card) -> bool:
    return card.capability is not None and card.capability >= _NEEDS_CUDA_13_FROM


def _is_card_too_old(card: Card, cuda_major: int) -> bool:
    return card.capability is not None and card.capability < _OLDEST_CAPABILITY[cuda_major]


def _is_driver_too_old(card: Card, cuda_major: int) -> bool:
    return card.driver is not None and card.driver < _OLDEST_DRIVER.get(cuda_major, 0)


def _suggest_fix(card: Card) -> str:
    """Return a sentence that says how to get a PyTorch build that runs on this card."""
    if _is_card_too_old(card, cuda_major=12):
        return "No PyTorch that vlmdemo runs on supports so old a card."
    can_avoid_driver_update = _is_driver_too_old(card, cuda_major=13) and not _needs_cuda_13(card)
    should_use_cuda_12 = _is_card_too_old(card, cuda_major=13) or can_avoid_driver_update
    cuda_major = 12 if should_use_cuda_12 else 13
    command = _format_install_command(cuda_major)
    if _is_driver_too_old(card, cuda_major):
        return f"Update the NVIDIA driver to {_OLDEST_DRIVER[cuda_major]} or newer, and run: {command}"
    return f"To mend that, run: {command}"


def _format_install_command(cuda_major: int) -> str:
    """Return the command that installs this build. On Windows it comes twice, if the two shells need it differently."""
    python = sys.executable  # The full path, since its environment may not be activated.
    index_url = f"{_TORCH_INDEX_URL}/{_TORCH_BUILD[cuda_major]}"
    arguments = f"-m pip install --force-reinstall torch torchvision --index-url {index_url}"
    if platform.system() != "Windows":
        return f"{shlex.quote(python)} {arguments}"
    if _PLAIN_WINDOWS_PATH.fullmatch(python):
        return f"{python} {arguments}"
    # PowerShell takes a quoted path for a mere string unless & comes first, which Command Prompt refuses.
    escaped = python.replace("'", "''").replace("’", "’’")
    return f"""& '{escaped}' {arguments} (in PowerShell), or "{python}" {arguments} (in Command Prompt)"""
