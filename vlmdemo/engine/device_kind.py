"""The class of device, for commands that cannot afford to import torch."""

import platform

from vlmdemo.engine import nvidia


def guess_device_kind(device: str) -> str:
    if device != "auto":
        return device.partition(":")[0]
    if platform.system() == "Darwin":
        return "mps" if platform.machine() == "arm64" else "cpu"
    usable = any(nvidia.why_unusable(card, nvidia.torch_cuda_version()) is None for card in nvidia.cards())
    return "cuda" if usable else "cpu"
