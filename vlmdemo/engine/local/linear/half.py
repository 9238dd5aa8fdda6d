"""16-bit weights with float32 arithmetic. Decoding is bound by memory, so half the bytes take half the time.

Only FBGEMM's kernel does this quickly. It is for x86 alone and torch means to retire it, so it is tried before use.
"""

import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

_TOGETHER = ("q_proj", "k_proj", "v_proj"), ("o_proj",), ("gate_proj", "up_proj"), ("down_proj",)
_MOST_ERROR = 1e-6  # relative to the largest weight; bfloat16's smallest values fall between float16's


class HalfLinear(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.nbytes, self._packed = 2 * weight.numel(), torch.ops.quantized.linear_prepack_fp16(weight, None)
        self._product = torch.ops.quantized.linear_dynamic_fp16._op  # torch's wrapper searches each call's arguments

    def forward(self, states: Tensor) -> Tensor:
        return self._product(states[None], self._packed)[0] if states.ndim == 1 else self._product(states, self._packed)


class HalfPart(nn.Module):
    """One of several projections of the same input. Packed weights have no views, so they share one product."""

    def __init__(
        self, whole: HalfLinear, sizes: list[int], number: int, unread: dict[int, tuple[Tensor, Tensor]]
    ) -> None:
        super().__init__()
        self.whole, self._sizes, self._number, self._unread = whole, sizes, number, unread

    def forward(self, states: Tensor) -> Tensor:
        if self._number not in self._unread or self._unread[self._number][0] is not states:
            parts = self.whole(states).split(self._sizes, dim=-1)
            self._unread.update((number, (states, part)) for number, part in enumerate(parts))
        return self._unread.pop(self._number)[1]


@cache
def is_available() -> bool:
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    try:
        ones = torch.ones(8, 8, dtype=torch.float32)
        return bool((HalfLinear(ones)(ones) == 8).all())
    except (AttributeError, RuntimeError):
        return False


def use_half(model: Any, language_model: nn.Module, report: Callable[[], None] = lambda: None) -> None:
    """For the language model and its head, wherever 16 bits hold the weights. A tower is bound by arithmetic."""
    groups: list[tuple[nn.Module, tuple[str, ...]]] = [(model, ("lm_head",))]
    groups += [(each, names) for each in language_model.modules() for names in _TOGETHER if hasattr(each, names[0])]
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:  # the packing itself uses one
        for _ in threads.map(_convert, *zip(*groups, strict=True)):
            report()


def _convert(parent: nn.Module, names: tuple[str, ...]) -> None:
    parts: list[Any] = [getattr(parent, name) for name in names]
    plain = all(type(part) is nn.Linear and part.bias is None and not hasattr(part, "_hf_hook") for part in parts)
    if plain and all(_is_16_bit(part.weight) for part in parts):
        whole = HalfLinear(torch.cat([part.weight for part in parts]) if parts[1:] else parts[0].weight)
        sizes, unread = [part.out_features for part in parts], dict[int, tuple[Tensor, Tensor]]()
        for number, name in enumerate(names):
            setattr(parent, name, HalfPart(whole, sizes, number, unread) if parts[1:] else whole)


def _is_16_bit(weight: Tensor) -> bool:
    if not (weight.is_cpu and weight.dtype == torch.float32):
        return False
    # In NumPy and by pieces, which start no further threads and take little memory.
    pieces = [piece.numpy() for piece in weight.split(256)]
    largest = max(abs(piece).max() for piece in pieces)
    return bool(largest < 6e4 and all(abs(p.astype("float16") - p).max() <= _MOST_ERROR * largest for p in pieces))
