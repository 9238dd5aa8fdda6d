"""Telling a device's own errors from those of a file or a request."""

import re
from typing import TYPE_CHECKING

import torch

from vlmdemo.core.errors import UserError, first_line

if TYPE_CHECKING:
    from vlmdemo.engine.local.devices import Device

# Only CUDA's own allocator has an exception class for it. The NVML assertion is how that fails on a slice of a GPU,
# as on ZeroGPU, and the buffer size is Apple's.
_NO_MEMORY = re.compile(
    r"out of memory|allocate memory|_STATUS_ALLOC_FAILED|NVML_SUCCESS == |Invalid buffer size", re.IGNORECASE
)
_DEVICE = re.compile(
    r"\bCUDA (\w+ )?(error|initialization)|CU(BLAS|DNN)_STATUS_|cuDNN error|NVIDIA driver|kernel image"
)


class Overflow(UserError):
    @classmethod
    def in_dtype(cls, dtype: object) -> "Overflow":
        return cls(f"The model overflowed in {dtype}. Set VLMDEMO_DTYPE=float32 and start again.")


class DeviceFailure(UserError):
    """After most of these, CUDA refuses all further work in the process."""

    @classmethod
    def from_error(cls, error: BaseException, device: "Device") -> "DeviceFailure":
        way = "Retry." if device.zero_gpu else "Restart vlmdemo; if it happens again, run `vlmdemo doctor`."
        return cls(f"The {device.name} failed ({first_line(error)}). {way}")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError | OSError) and bool(_NO_MEMORY.search(str(error)))
    )


def is_device_failure(error: BaseException) -> bool:
    """Other than a lack of memory."""
    named = isinstance(error, RuntimeError) and _DEVICE.search(str(error))
    return bool(named or isinstance(error, torch.AcceleratorError)) and not is_out_of_memory(error)
