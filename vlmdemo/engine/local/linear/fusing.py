"""Fusing linear layers that read the same input, such as query, key and value, into one matrix product."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from vlmdemo.engine.local.linear.half import HalfPart
from vlmdemo.engine.local.linear.integer import BLOCK_ROWS, Int4Linear, Int8Linear
from vlmdemo.engine.local.linear.onednn import OneDnnLinear

Projection = Callable[[Tensor], Tensor]


def fuse(layers: Sequence[Any]) -> Projection:
    """Return a function that gives the outputs of all these layers side by side, in as few products as possible.

    Each layer can still be called alone. Their weights become views of the fused one, so that no weight is held twice.
    """
    projections: list[Projection] = []
    for _, same_class in groupby(layers, type):
        projections += _fuse_same_class(list(same_class))
    if len(projections) == 1:
        return projections[0]
    return lambda states: torch.cat([projection(states) for projection in projections], dim=-1)


def _fuse_same_class(layers: Sequence[Any]) -> list[Projection]:
    """Return one projection for layers of one class, or one for each where they cannot be fused."""
    layer_class = type(layers[0])
    if layer_class is HalfPart:  # These were fused when they were packed.
        return [layers[0].whole.forward]
    if len(layers) > 1 and all(layer.bias is None for layer in layers):
        if layer_class in (nn.Linear, OneDnnLinear):
            return [_fuse_dense(layers)]
        if layer_class in (Int4Linear, Int8Linear) and all(len(layer.packed) % BLOCK_ROWS == 0 for layer in layers):
            return [_fuse_integer(layers)]
        # bitsandbytes' class is known by its name, so that it need not be imported.
        if layer_class.__name__ == "Linear4bit" and all(_can_fuse_nf4(layer) for layer in layers):
            return [_fuse_nf4(layers)]
    return [layer.forward for layer in layers]


def _fuse_dense(layers: Sequence[nn.Linear]) -> Projection:
    row_counts = [layer.out_features for layer in layers]
    fused = type(layers[0])(layers[0].in_features, sum(row_counts), bias=False, device="meta")
    fused.weight = nn.Parameter(torch.cat([layer.weight for layer in layers]), requires_grad=False)
    for layer, weight in zip(layers, fused.weight.split(row_counts), strict=True):
        layer.weight.data = weight
    return fused.forward


def _fuse_integer(layers: Sequence[Any]) -> Projection:
    row_counts = [len(layer.packed) for layer in layers]
    fused = layers[0].concatenate(layers)
    packed_views = fused.packed.split(row_counts)
    scale_views = fused.scales.split(row_counts, fused.scales_axis)
    for layer, packed, scales in zip(layers, packed_views, scale_views, strict=True):
        layer.packed = packed
        layer.scales = scales
    return fused.forward


def _can_fuse_nf4(layer: Any) -> bool:
    """Return whether the layer's weights fill whole blocks, whose scales can be joined to another layer's.

    "Nested" scales are quantized themselves, with an offset for each layer, so they cannot.
    """
    state = layer.weight.quant_state
    return not state.nested and math.prod(state.shape) % state.blocksize == 0


def _fuse_nf4(layers: Sequence[Any]) -> Projection:
    from bitsandbytes import matmul_4bit
    from bitsandbytes.functional import QuantState

    quant_states = [layer.weight.quant_state for layer in layers]
    packed = torch.cat([layer.weight.data for layer in layers])
    scales = torch.cat([state.absmax for state in quant_states])  # bitsandbytes calls a block's scale its absmax.
    packed_views = packed.split([len(layer.weight) for layer in layers])
    scale_views = scales.split([len(state.absmax) for state in quant_states])
    for layer, packed_view, scale_view in zip(layers, packed_views, scale_views, strict=True):
        layer.weight.data = packed_view
        layer.weight.quant_state.absmax = scale_view

    first = quant_states[0]
    shape = torch.Size([sum(state.shape[0] for state in quant_states), first.shape[1]])
    fused_state = QuantState(scales, shape, first.code, first.blocksize, first.quant_type, first.dtype)
    return lambda inputs: matmul_4bit(inputs, packed, quant_state=fused_state)
