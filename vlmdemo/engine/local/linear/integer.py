"""Linear layers for a CPU whose weights are quantized to 4 or 8 bits, on torch's packed kernels.

Both kernels are fast only for bfloat16 inputs, so the layers round their inputs to that.
"""

from collections.abc import Sequence
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

GROUP_SIZE = 32  # The number of int4 weights that share a scale. With 64, small models misread text.
BLOCK_ROWS = 64  # The int4 kernel interleaves this many rows, so a packed weight can be cut only at its multiples.
_CHUNK_WEIGHTS = 2**19  # Quantizing this many at a time keeps the work in the processor's cache.
_OUTPUTS_MULTIPLE = 16  # The int4 kernel accepts only a multiple of this many outputs.
_REFINEMENT_PASSES = 3
_TINY = 1e-30  # Keeps a scale from being 0.
_EXACT_LOGIT_COUNT = 16  # This many of the highest logits are computed again in float32.


class _QuantizedLinear(nn.Module):
    packed: Tensor  # The integers, with one row for each output.
    scales: Tensor
    scales_axis: ClassVar[int] = 0  # The axis of `scales` that runs over the outputs.

    def __init__(self, packed: Tensor, scales: Tensor) -> None:
        super().__init__()
        self.register_buffer("packed", packed)
        self.register_buffer("scales", scales)
        self.bias: Tensor | None = None

    @classmethod
    def concatenate(cls, layers: Sequence[Self]) -> Self:
        """Return one layer with the outputs of all these. All but the last must have whole blocks of rows."""
        packed = torch.cat([layer.packed for layer in layers])
        scales = torch.cat([layer.scales for layer in layers], cls.scales_axis)
        return cls(packed, scales)

    def multiply(self, vectors: Tensor) -> Tensor:
        """Return the product of bfloat16 vectors, [vectors, inputs], with the weight."""
        raise NotImplementedError

    def forward(self, states: Tensor) -> Tensor:
        is_matrix = states.ndim == 2  # as in a decode step, which is spared the reshaping
        vectors = states if is_matrix else states.reshape(-1, states.shape[-1])
        output = self.multiply(vectors.bfloat16().contiguous()).type_as(states)
        if self.bias is not None:
            output = output + self.bias
        return output if is_matrix else output.view(*states.shape[:-1], -1)


class Int4Linear(_QuantizedLinear):
    """A layer in which each weight is (its 4-bit integer - 8) * scale + offset.

    `scales` is [inputs / GROUP_SIZE, outputs, 2], and holds the scale and the offset of each group.
    """

    scales_axis = 1

    @staticmethod
    def can_quantize(linear: nn.Linear) -> bool:
        """Return whether the kernel accepts this layer's shape."""
        return linear.in_features % GROUP_SIZE == 0 and linear.out_features % _OUTPUTS_MULTIPLE == 0

    @classmethod
    def from_weight(cls, weight: Tensor) -> Self:
        blocks_per_chunk = max(1, _CHUNK_WEIGHTS // weight.shape[1] // BLOCK_ROWS)
        chunks = weight.split(blocks_per_chunk * BLOCK_ROWS)
        return cls.concatenate([cls(*_quantize_to_int4(chunk.float())) for chunk in chunks])

    def multiply(self, vectors: Tensor) -> Tensor:
        return torch._weight_int4pack_mm_for_cpu(vectors, self.packed, GROUP_SIZE, self.scales.contiguous())


def _quantize_to_int4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the packed integers and the scales of an `Int4Linear` for this weight."""
    groups = weight.view(len(weight), -1, GROUP_SIZE)
    # At first, level -8 is each group's lowest weight, and level 7 its highest.
    lowest, highest = groups.aminmax(dim=-1, keepdim=True)
    scale = (highest - lowest) / 15
    offset = (7 * lowest + 8 * highest) / 15
    mean_weight = groups.mean(-1, keepdim=True)

    # Each pass rounds the weights to levels, and then fits the scale and offset to those levels by least squares.
    for _ in range(_REFINEMENT_PASSES):
        levels = _round_to_levels(groups, scale, offset)
        mean_level = levels.mean(-1, keepdim=True)
        levels -= mean_level
        covariance = (levels * groups).sum(-1, keepdim=True)
        variance = levels.square_().sum(-1, keepdim=True)
        scale = covariance / variance.clamp(min=1e-6)
        offset = mean_weight - scale * mean_level

    scale = scale.bfloat16()
    offset = offset.bfloat16()
    integers = _round_to_levels(groups, scale, offset).add_(8).int().view_as(weight)
    packed = torch._convert_weight_to_int4pack_for_cpu(integers, innerKTiles=1)
    return packed, torch.cat([scale, offset], dim=-1).transpose(0, 1)


def _round_to_levels(groups: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    """Return the nearest of the 16 levels, from -8 to 7, for each weight."""
    return (groups - offset).div_(scale.clamp(min=_TINY)).round_().clamp_(-8, 7)


class Int8Linear(_QuantizedLinear):
    """A layer in which each weight is its 8-bit integer times the scale of its row."""

    @classmethod
    def from_weight(cls, weight: Tensor) -> Self:
        integers = torch.empty(weight.shape, dtype=torch.int8)
        scales = torch.empty(len(weight), dtype=torch.bfloat16)
        rows_per_chunk = max(1, _CHUNK_WEIGHTS // weight.shape[1])
        for start in range(0, len(weight), rows_per_chunk):
            rows = slice(start, start + rows_per_chunk)
            scales[rows] = weight[rows].abs().amax(-1).float().clamp(min=_TINY) / 127
            integers[rows] = (weight[rows].float() / scales[rows, None]).round_().clamp_(-127, 127)
        return cls(integers, scales)

    def multiply(self, vectors: Tensor) -> Tensor:
        return torch._weight_int8pack_mm(vectors, self.packed, self.scales)


class Int8Head(Int8Linear):
    """The output layer. bfloat16 would round the highest logits into ties, so those are computed again in float32."""

    def forward(self, states: Tensor) -> Tensor:
        vectors = states.view(-1, states.shape[-1])
        logits = super().forward(vectors).float()
        top_tokens = logits.topk(_EXACT_LOGIT_COUNT, sorted=False).indices  # [vectors, top tokens]
        top_weights = self.packed[top_tokens].float()  # [vectors, top tokens, inputs]
        exact_logits = top_weights.bmm(vectors.float()[..., None])[..., 0] * self.scales[top_tokens]
        return logits.scatter_(1, top_tokens, exact_logits).view(*states.shape[:-1], -1)
