"""Several projections of one input as a single product."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vlmdemo.engine.linear.integer import BLOCK, Int4Linear
from vlmdemo.engine.linear.onednn import OneDnnLinear


def fuse(parts: Sequence[Any]) -> Callable[[Tensor], Tensor]:
    """The parts go on working, as views of the whole, so no weight is held twice."""
    kinds = {type(part) for part in parts}
    if len(parts) == 1:
        return parts[0].forward
    if all(part.bias is None for part in parts):
        if kinds in ({nn.Linear}, {OneDnnLinear}):
            return _dense(parts)
        if kinds == {Int4Linear} and not any(len(part.packed) % BLOCK for part in parts):
            return _packed(parts)
    return lambda states: torch.cat([part(states) for part in parts], dim=-1)


def _dense(parts: Sequence[nn.Linear]) -> Callable[[Tensor], Tensor]:
    rows = [part.out_features for part in parts]
    whole = type(parts[0])(parts[0].in_features, sum(rows), bias=False, device="meta")
    whole.weight = nn.Parameter(torch.cat([part.weight for part in parts]), requires_grad=False)
    for part, view in zip(parts, whole.weight.split(rows), strict=True):
        part.weight.data = view
    return whole.forward


def _packed(parts: Sequence[Int4Linear]) -> Callable[[Tensor], Tensor]:
    whole, rows = Int4Linear.stacked(parts), [len(part.packed) for part in parts]
    for part, packed, scales in zip(parts, whole.packed.split(rows), whole.scales.split(rows, dim=1), strict=True):
        part.packed, part.scales = packed, scales
    return whole.forward
