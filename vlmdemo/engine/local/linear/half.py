"""Linear layers for a CPU that hold their weights in float16 and compute in float32.

Decoding is limited by memory bandwidth, so half the bytes take half the time. Only FBGEMM's kernel does this quickly.
It exists only for x86 and torch means to retire it, so `is_available` tries it before it is used.

In torch 2.14, oneDNN's successor to that kernel takes 300 times as long, and float16 arithmetic rounds 700 times as
much.
"""

import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# The projections in each group read the same input, so they are packed as one matrix.
_PROJECTION_GROUPS = (("q_proj", "k_proj", "v_proj"), ("o_proj",), ("gate_proj", "up_proj"), ("down_proj",))
# The most that float16 may change a weight, as a share of the largest weight. Some change must be allowed, since
# float16 cannot hold the smallest bfloat16 values exactly.
_MAX_ROUNDING_ERROR = 1e-6
_MAX_WEIGHT = 6e4  # float16 overflows just above this.
_ROWS_PER_CHECK = 256


class HalfLinear(nn.Module):
    """A linear layer with no bias, whose weight is packed in float16."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.nbytes = 2 * weight.numel()
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight, None)
        # `_op` bypasses torch's Python wrapper, which would search the arguments of each call.
        self._kernel = torch.ops.quantized.linear_dynamic_fp16._op

    def forward(self, states: Tensor) -> Tensor:
        if states.ndim == 1:
            return self.forward(states[None])[0]
        # Otherwise torch asks the packed weight for `__torch_function__`. That raises an exception in C++, which takes
        # longer than a small layer's product.
        with torch._C.DisableTorchFunctionSubclass():
            return self._kernel(states, self._packed)


class _PendingOutput(NamedTuple):
    """The output of one part, computed together with another part's, and the input that it belongs to."""

    states: Tensor
    output: Tensor


class HalfPart(nn.Module):
    """One projection of a group, such as the query of query, key and value.

    A packed weight cannot be sliced. So the first part that is called computes the outputs of the whole group, and
    leaves the others' in `pending`, a dictionary by the parts' indices that the group shares.
    """

    def __init__(self, whole: HalfLinear, sizes: list[int], index: int, pending: dict[int, _PendingOutput]) -> None:
        super().__init__()
        self.whole = whole
        self._sizes = sizes
        self._index = index
        self._pending = pending

    def forward(self, states: Tensor) -> Tensor:
        waiting = self._pending.get(self._index)
        if waiting is None or waiting.states is not states:
            for index, output in enumerate(self.whole(states).split(self._sizes, dim=-1)):
                self._pending[index] = _PendingOutput(states, output)
        return self._pending.pop(self._index).output


@cache
def is_available() -> bool:
    """Return whether this machine has the kernel, and whether it gives a right result."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    try:
        ones = torch.ones(8, 8, dtype=torch.float32)
        return bool((HalfLinear(ones)(ones) == 8).all())
    except (AttributeError, RuntimeError):
        return False


def pack_in_float16(model: Any, language_model: nn.Module, report: Callable[[], None] = lambda: None) -> None:
    """Replace the linear layers of the language model and its head, wherever float16 holds their weights.

    The vision tower stays as it is, since arithmetic limits its speed. `report` is called after each group of layers.
    """
    groups: list[tuple[nn.Module, tuple[str, ...]]] = [(model, ("lm_head",))]
    for module in language_model.modules():
        groups += [(module, names) for names in _PROJECTION_GROUPS if hasattr(module, names[0])]
    # Packing one weight uses a single thread, so several are packed at once.
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        for _ in threads.map(lambda group: _replace_group(*group), groups):
            report()


def _replace_group(parent: nn.Module, names: tuple[str, ...]) -> None:
    """Replace these layers of `parent` by packed ones, if all of them allow it."""
    layers: list[Any] = [getattr(parent, name) for name in names]
    if not all(_is_plain_linear(layer) and _fits_in_float16(layer.weight) for layer in layers):
        return
    if len(layers) == 1:
        setattr(parent, names[0], HalfLinear(layers[0].weight))
        return
    whole = HalfLinear(torch.cat([layer.weight for layer in layers]))
    sizes = [layer.out_features for layer in layers]
    pending: dict[int, _PendingOutput] = {}
    for index, name in enumerate(names):
        setattr(parent, name, HalfPart(whole, sizes, index, pending))


def _is_plain_linear(layer: Any) -> bool:
    # accelerate adds `_hf_hook` to a layer that it moves between devices.
    return type(layer) is nn.Linear and layer.bias is None and not hasattr(layer, "_hf_hook")


def _fits_in_float16(weight: Tensor) -> bool:
    """Return whether this is a float32 weight on the CPU that rounding to float16 would leave all but unchanged."""
    if not (weight.is_cpu and weight.dtype == torch.float32):
        return False
    # NumPy starts no further threads, and checking by pieces takes little memory.
    pieces = [piece.numpy() for piece in weight.split(_ROWS_PER_CHECK)]
    largest = max(abs(piece).max() for piece in pieces)
    if not largest < _MAX_WEIGHT:  # Unlike `>=`, this also refuses NaN.
        return False
    return all(abs(piece.astype("float16") - piece).max() <= _MAX_ROUNDING_ERROR * largest for piece in pieces)
