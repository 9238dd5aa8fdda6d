"""16-bit weights with float32 arithmetic. Decoding is bound by memory, so half the bytes take half the time.

Only FBGEMM's kernel does this quickly. It is for x86 alone and torch means to retire it, so it is tried before use.
"""

import platform
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

_MOST_ERROR = 1e-6  # relative to the largest weight; bfloat16's smallest values fall between float16's


class HalfLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.nbytes = 2 * linear.weight.numel()
        self._packed = torch.ops.quantized.linear_prepack_fp16(linear.weight, linear.bias)
        self._product = torch.ops.quantized.linear_dynamic_fp16._op  # torch's wrapper searches each call's arguments

    def forward(self, states: Tensor) -> Tensor:
        return self._product(states[None], self._packed)[0] if states.ndim == 1 else self._product(states, self._packed)


@cache
def is_available() -> bool:
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    try:
        linear = nn.Linear(8, 8, bias=False, device="meta")
        linear.weight = nn.Parameter(torch.ones(8, 8, dtype=torch.float32), requires_grad=False)
        return bool((HalfLinear(linear)(linear.weight) == 8).all())
    except (AttributeError, RuntimeError):
        return False


def use_half(model: Any, language_model: nn.Module) -> None:
    """For the language model and its head, wherever 16 bits hold the weights. A tower is bound by arithmetic."""
    places = [(language_model, path) for path, _ in language_model.named_modules() if path.endswith("_proj")]

    def convert(parent: nn.Module, path: str) -> None:
        linear = parent.get_submodule(path)
        if type(linear) is nn.Linear and not hasattr(linear, "_hf_hook") and _is_16_bit(linear.weight):
            parent.set_submodule(path, HalfLinear(linear))

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:  # the packing itself uses one
        list(threads.map(convert, *zip((model, "lm_head"), *places, strict=True)))


def _is_16_bit(weight: Tensor) -> bool:
    if not (weight.is_cpu and weight.dtype == torch.float32):
        return False
    # In NumPy and by pieces, which start no further threads and take little memory.
    pieces = [piece.numpy() for piece in weight.split(256)]
    largest = max(abs(piece).max() for piece in pieces)
    return bool(largest < 6e4 and all(abs(p.astype("float16") - p).max() <= _MOST_ERROR * largest for p in pieces))
