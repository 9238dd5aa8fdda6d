"""float32 linear layers through oneDNN. On AMD processors, torch's default, Intel's MKL, has about half its speed."""

import platform
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn


class OneDnnLinear(nn.Linear):
    def forward(self, states: Tensor) -> Tensor:
        # The last three arguments describe an activation to apply afterwards, of which there is none.
        return torch.ops.mkldnn._linear_pointwise(states, self.weight, self.bias, "none", [], "")


@cache
def is_faster() -> bool:
    """Return whether oneDNN should be used here.

    The processor's maker decides, and not a timed trial, so that one machine always rounds in the same way.
    """
    return is_amd() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def is_amd() -> bool:
    try:
        processor = Path("/proc/cpuinfo").read_text()
    except OSError:
        processor = platform.processor()
    return "AuthenticAMD" in processor


def use_onednn(model: nn.Module) -> None:
    """Switch the model's float32 linear layers on the CPU to oneDNN, in place."""
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.is_cpu and module.weight.dtype == torch.float32:
            module.__class__ = OneDnnLinear
