"""bitsandbytes, made to behave the same on every processor.

On those with AVX512-BF16 it would fetch a kernel from the hub when imported, and round its weights again to suit it.
On a Mac it would fetch one at first use.
"""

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
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it reports the missing kernel
    kernels = import_module("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import_module("bitsandbytes")
    finally:
        sys.modules["kernels"] = kernels
    if mps := sys.modules.get("bitsandbytes.backends.mps.ops"):
        mps._kernel_load_failed = True  # type: ignore[attr-defined]


def nf4_config(family: Family, dtype: torch.dtype) -> Any:
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=list(family.kept_out_of_4bit),
    )


def force_compute_dtype(model: Any, dtype: torch.dtype) -> None:
    """A checkpoint that was quantized elsewhere keeps its stored dtype, which may be slow or unsafe here."""
    if not getattr(model, "is_quantized", False):
        return
    for weight in model.parameters():
        # Packed weights may be stored as floats too.
        if weight.is_floating_point() and weight.dtype != dtype and not hasattr(weight, "quant_state"):
            weight.data = weight.data.to(dtype)
    for module in model.modules():
        if hasattr(module, "compute_dtype"):
            module.compute_dtype = dtype
            module.support_avx512bf16_for_cpu = False
