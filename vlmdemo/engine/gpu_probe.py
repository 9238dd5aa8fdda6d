"""NVIDIA's cards as the driver lists them, and why PyTorch might not use one. It imports no torch."""

import os
import platform
import runpy
import shutil
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple


def guess_device_kind(device: str) -> str:
    if device != "auto":
        return device.partition(":")[0]
    if platform.system() == "Darwin":
        return "mps" if platform.machine() == "arm64" else "cpu"
    usable = any(why_unusable(card, read_torch_cuda_version()) is None for card in list_cards())
    return "cuda" if usable else "cpu"


Capability = tuple[int, int]

_OLDEST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version
_OLDEST_CARD = {12: (5, 0), 13: (7, 5)}
_IDLE_MIB = 100  # less than any CUDA context takes
_WHEELS = "https://download.pytorch.org/whl"


class Card(NamedTuple):
    name: str
    driver: int | None = None  # the major version
    capability: Capability | None = None


def list_cards() -> list[Card]:
    """Empty if CUDA_VISIBLE_DEVICES hides them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    names = [line.partition(": ")[2].partition(" (UUID")[0] for line in _smi("-L") if line.startswith("GPU")]
    if not names:
        return []
    # Asked apart, since an old driver refuses a query that names the capability.
    drivers, capabilities = (dict(enumerate(map(_version, _query(name)))) for name in ("driver_version", "compute_cap"))
    return [Card(name, (drivers.get(at) or (None,))[0], capabilities.get(at)) for at, name in enumerate(names)]


def read_free_bytes() -> dict[str, int]:
    """By UUID. Unlike torch's own query, this leaves no CUDA context on the cards."""
    free = {}
    for line in _query("uuid,memory.free,memory.used,compute_mode"):
        match line.removeprefix("GPU-").split(", "):
            case [uuid, unused, used, mode] if unused.isdecimal() and used.isdecimal():
                taken = mode == "Prohibited" or (mode.startswith("Exclusive") and int(used) > _IDLE_MIB)
                free[uuid] = 0 if taken else int(unused) * 2**20
    return free


def read_torch_cuda_version() -> str | None:
    """The CUDA that the installed torch was built for, or None for a CPU build."""
    spec = find_spec("torch")
    return runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"] if spec and spec.origin else None


def why_unusable(card: Card, cuda: str | None, architectures: Sequence[str] = ()) -> str | None:
    """The cause and its cure, where one is known. `architectures` are torch's, such as sm_80 and compute_120."""
    if cuda is None:
        return f"this PyTorch was built without CUDA. {_cure(card)}"
    major = int(cuda.partition(".")[0])
    if card.capability and not _has_kernels(card.capability, major, architectures):
        capability = "{}.{}".format(*card.capability)
        return f"this PyTorch has no kernels for its compute capability, {capability}. {_cure(card)}"
    if card.driver and card.driver < (oldest := _OLDEST_DRIVER.get(major, 0)):
        cause = f"its driver, version {card.driver}, is too old for this PyTorch's CUDA {cuda}"
        if card.driver < _OLDEST_DRIVER[12] or _needs_cuda_13(card):
            return f"{cause}. Update the NVIDIA driver to {oldest} or newer."
        return f"{cause}. Update the NVIDIA driver to {oldest} or newer, or run: {_install('cu126')}"
    return None


def _has_kernels(capability: Capability, cuda_major: int, architectures: Sequence[str]) -> bool:
    if not architectures:
        return capability >= _OLDEST_CARD.get(cuda_major, max(_OLDEST_CARD.values()))
    for architecture in architectures:
        kind, _, number = architecture.rstrip("af").partition("_")
        if not number.isdecimal():  # one of AMD's
            return True
        # A binary runs on later cards of its own generation, and PTX on any later card.
        built = divmod(int(number), 10)
        if built <= capability and (kind == "compute" or built[0] == capability[0]):
            return True
    return False


def _needs_cuda_13(card: Card) -> bool:
    return bool(card.capability and card.capability >= (10, 0))


def _cure(card: Card) -> str:
    if card.capability and card.capability < _OLDEST_CARD[12]:
        return "No PyTorch that vlmdemo runs on supports so old a card."
    old_card = card.capability and card.capability < _OLDEST_CARD[13]
    old_driver = card.driver and card.driver < _OLDEST_DRIVER[13] and not _needs_cuda_13(card)
    major = 12 if old_card or old_driver else 13
    command = _install("cu126" if major == 12 else "cu130")
    if card.driver and card.driver < _OLDEST_DRIVER[major]:
        return f"Update the NVIDIA driver to {_OLDEST_DRIVER[major]} or newer, and run: {command}"
    return f"To mend that, run: {command}"


def _install(build: str) -> str:
    """With this very Python, whose environment may not be activated."""
    python = subprocess.list2cmdline([sys.executable])
    return f"{python} -m pip install --force-reinstall torch torchvision --index-url {_WHEELS}/{build}"


def _version(text: str) -> tuple[int, int] | None:
    major, _, minor = text.strip().partition(".")
    minor = minor.partition(".")[0]
    return (int(major), int(minor)) if major.isdecimal() and minor.isdecimal() else None


def _query(fields: str) -> list[str]:
    return _smi(f"--query-gpu={fields}", "--format=csv,noheader,nounits")


def _smi(*arguments: str) -> list[str]:
    if (tool := shutil.which("nvidia-smi")) is None:
        return []
    try:
        done = subprocess.run([tool, *arguments], capture_output=True, text=True, timeout=10, check=False)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return []
    return done.stdout.splitlines()
