"""Several projections of one input as a single product."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from vlmdemo.engine.local.linear.half import HalfPart
from vlmdemo.engine.local.linear.integer import BLOCK, Int4Linear, Int8Linear
from vlmdemo.engine.local.linear.onednn import OneDnnLinear


def fuse(parts: Sequence[Any]) -> Callable[[Tensor], Tensor]:
    """The parts go on working, as views of the whole, so no weight is held twice."""
    products = [product for _, alike in groupby(parts, type) for product in _products(list(alike))]
    return products[0] if len(products) == 1 else lambda states: torch.cat([each(states) for each in products], dim=-1)


def _products(alike: Sequence[Any]) -> list[Callable[[Tensor], Tensor]]:
    kind = type(alike[0])
    if kind is HalfPart:
        return [alike[0].whole.forward]
    if len(alike) > 1 and all(part.bias is None for part in alike):
        if kind in (nn.Linear, OneDnnLinear):
            return [_dense(alike)]
        if kind in (Int4Linear, Int8Linear) and not any(len(part.packed) % BLOCK for part in alike):
            return [_packed(alike)]
        if kind.__name__ == "Linear4bit" and all(map(_has_plain_blocks, alike)):
            return [_four_bit(alike)]
    return [part.forward for part in alike]


def _dense(parts: Sequence[nn.Linear]) -> Callable[[Tensor], Tensor]:
    rows = [part.out_features for part in parts]
    whole = type(parts[0])(parts[0].in_features, sum(rows), bias=False, device="meta")
    whole.weight = nn.Parameter(torch.cat([part.weight for part in parts]), requires_grad=False)
    for part, view in zip(parts, whole.weight.split(rows), strict=True):
        part.weight.data = view
    return whole.forward


def _packed(parts: Sequence[Any]) -> Callable[[Tensor], Tensor]:
    whole, rows = parts[0].stacked(parts), [len(part.packed) for part in parts]
    for part, packed, scales in zip(
        parts, whole.packed.split(rows), whole.scales.split(rows, whole.scales_axis), strict=True
    ):
        part.packed, part.scales = packed, scales
    return whole.forward


def _has_plain_blocks(part: Any) -> bool:
    """Scales that are quantized themselves have an offset for each layer, so they cannot be joined."""
    state = part.weight.quant_state
    return not state.nested and math.prod(state.shape) % state.blocksize == 0


def _four_bit(parts: Sequence[Any]) -> Callable[[Tensor], Tensor]:
    from bitsandbytes import matmul_4bit
    from bitsandbytes.functional import QuantState

    states, first = [part.weight.quant_state for part in parts], parts[0].weight.quant_state
    packed, scales = torch.cat([part.weight.data for part in parts]), torch.cat([each.absmax for each in states])
    rows, blocks = [len(part.weight) for part in parts], [len(each.absmax) for each in states]
    for part, own, own_scales in zip(parts, packed.split(rows), scales.split(blocks), strict=True):
        part.weight.data, part.weight.quant_state.absmax = own, own_scales
    shape = torch.Size([sum(each.shape[0] for each in states), first.shape[1]])
    whole = QuantState(scales, shape, first.code, first.blocksize, first.quant_type, first.dtype)
    return lambda inputs: matmul_4bit(inputs, packed, quant_state=whole)
