"""Telling a device's own errors, such as a lack of memory, from those of a file or a request.

torch has an exception class for only some of them, so the others are known by their messages.
"""

import re

import torch

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.engine.local.devices import Device

# "NVML_SUCCESS == " is how CUDA's allocator fails on a slice of a GPU, as on ZeroGPU. "Invalid buffer size" is how
# Apple's GPU refuses a tensor that is too large.
_OUT_OF_MEMORY_MESSAGE = re.compile(
    r"out of memory|allocate memory|_STATUS_ALLOC_FAILED|NVML_SUCCESS == |Invalid buffer size", re.IGNORECASE
)
_DEVICE_FAILURE_MESSAGE = re.compile(
    r"\bCUDA (\w+ )?(error|initialization)|CU(BLAS|DNN)_STATUS_|cuDNN error|NVIDIA driver|kernel image"
)


class Overflow(UserError):
    """The model's logits are not numbers, because a value exceeded the range of its dtype."""

    @classmethod
    def in_dtype(cls, dtype: object) -> "Overflow":
        return cls(f"The model overflowed in {dtype}. Set VLMDEMO_DTYPE=float32 and start again.")


class DeviceFailure(UserError):
    """The GPU or its driver failed. After most such errors, CUDA refuses all further work in the process."""

    @classmethod
    def from_error(cls, error: BaseException, device: Device) -> "DeviceFailure":
        # ZeroGPU gives the next request a new process.
        advice = "Retry." if device.zero_gpu else "Restart vlmdemo; if it happens again, run `vlmdemo doctor`."
        return cls(f"The {device.name} failed ({first_line(error)}). {advice}")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError | OSError) and bool(_OUT_OF_MEMORY_MESSAGE.search(str(error)))


def is_device_failure(error: BaseException) -> bool:
    """Return whether the GPU or its driver failed, for any reason other than a lack of memory."""
    if is_out_of_memory(error):
        return False
    if isinstance(error, torch.AcceleratorError):
        return True
    return isinstance(error, RuntimeError) and bool(_DEVICE_FAILURE_MESSAGE.search(str(error)))
