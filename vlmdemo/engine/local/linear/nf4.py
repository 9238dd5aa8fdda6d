"""4-bit NF4 weights through bitsandbytes, set up so that it behaves in the same way on every machine."""

import logging
import sys
from functools import cache
from importlib import import_module
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from vlmdemo.families.family import Family


@cache
def import_bitsandbytes() -> None:
    """Import bitsandbytes without letting it download a kernel from the hub.

    On a processor with AVX512-BF16 it would fetch one as it is imported, and on a Mac at its first use.
    """
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # It would report the missing kernel.
    # It downloads through the `kernels` package, and None in `sys.modules` makes the import of that fail.
    kernels = import_module("kernels")  # It is put back afterwards.
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import_module("bitsandbytes")
    finally:
        sys.modules["kernels"] = kernels
    mac_backend = sys.modules.get("bitsandbytes.backends.mps.ops")
    if mac_backend:
        mac_backend._kernel_load_failed = True  # type: ignore[attr-defined]


def nf4_config(family: Family, dtype: torch.dtype) -> Any:
    """Return the `quantization_config` that loads a model of this family in NF4, to compute in `dtype`."""
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=list(family.kept_out_of_4bit),
    )


def force_compute_dtype(model: Any, dtype: torch.dtype) -> None:
    """Make a quantized model compute in `dtype`.

    A checkpoint that was quantized elsewhere would keep its stored dtype, which may be slow or overflow here.
    """
    if not getattr(model, "is_quantized", False):
        return
    for weight in model.parameters():
        is_packed = hasattr(weight, "quant_state")  # Packed bits may be stored in a float dtype, and must stay.
        if weight.is_floating_point() and weight.dtype != dtype and not is_packed:
            weight.data = weight.data.to(dtype)
    for module in model.modules():
        if hasattr(module, "compute_dtype"):
            module.compute_dtype = dtype
            # With AVX512-BF16, bitsandbytes would round the weights once more to suit its kernel for that.
            module.support_avx512bf16_for_cpu = False
