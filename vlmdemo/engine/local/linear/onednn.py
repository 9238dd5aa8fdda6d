"""float32 products through oneDNN. torch's default, Intel's MKL, runs at about half the speed on AMD processors."""

import platform
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn


class OneDnnLinear(nn.Linear):
    def forward(self, states: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(states, self.weight, self.bias, "none", [], "")


@cache
def is_faster() -> bool:
    """By the maker and not by a trial, so that one machine always rounds the same way."""
    try:
        processor = Path("/proc/cpuinfo").read_text()
    except OSError:
        processor = platform.processor()
    return "AuthenticAMD" in processor and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def use_onednn(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.is_cpu and module.weight.dtype == torch.float32:
            module.__class__ = OneDnnLinear
