"""Errors as CUDA, its libraries and Apple's GPU word them, raised while loading and while answering."""

import pytest
import torch

from tests.support import ask, user
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.engine import Engine
from vlmdemo.families.network import Network

FAILED = r"The CPU failed .*Restart vlmdemo.*vlmdemo doctor"


@pytest.mark.parametrize("stage", ["from_pretrained", "forward"])
@pytest.mark.parametrize(
    ("error", "message"),
    [
        (torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device"), FAILED),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), FAILED),
        (RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"), FAILED),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), "out of memory"),
        (RuntimeError("NVML_SUCCESS == r INTERNAL ASSERT FAILED at CUDACachingAllocator.cpp"), "out of memory"),
        (RuntimeError("Invalid buffer size: 21.05 GB"), "out of memory"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_device_is_blamed_and_not_the_download(tiny_model, monkeypatch, stage, error, message):
    def fail(*arguments, **options):
        raise error

    model = tiny_model("idefics3")
    monkeypatch.setattr(Network, stage, fail)
    with pytest.raises(UserError, match=message) as raised:
        ask(Engine(Settings(device="cpu")), model, user("Hi"))
    assert "download" not in str(raised.value)
