"""The class of device, for commands that cannot afford to import torch."""

import os
import platform
import shutil
import subprocess


def guess_device_kind(device: str) -> str:
    if device != "auto":
        return device.partition(":")[0]
    if platform.system() == "Darwin":
        return "mps" if platform.machine() == "arm64" else "cpu"
    tool = shutil.which("nvidia-smi")
    if tool is None or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "cpu"
    try:
        listing = subprocess.run([tool, "-L"], capture_output=True, text=True, timeout=10, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return "cpu"
    return "cuda" if listing.startswith("GPU") else "cpu"
