"""Weights as small integers, on torch's packed CPU kernels. Both kernels are fast only for bfloat16 inputs."""

from collections.abc import Sequence
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

GROUP = 32  # weights that share a scale; with 64, small models misread text
BLOCK = 64  # rows that the kernel interleaves
_CHUNK = 2**19  # weights quantized at a time, so that the work stays in the processor's cache
_REFINEMENTS = 3


class _Packed(nn.Module):
    packed: Tensor  # one row for each output
    scales: Tensor
    scales_axis: ClassVar[int] = 0  # the one that runs over the outputs

    def __init__(self, packed: Tensor, scales: Tensor) -> None:
        super().__init__()
        self.register_buffer("packed", packed)
        self.register_buffer("scales", scales)
        self.bias: Tensor | None = None

    @classmethod
    def stacked(cls, parts: Sequence[Self]) -> Self:
        """All but the last must have whole blocks of rows."""
        return cls(
            torch.cat([part.packed for part in parts]), torch.cat([part.scales for part in parts], cls.scales_axis)
        )

    def product(self, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, states: Tensor) -> Tensor:
        if states.ndim != 2:
            return _Packed.forward(self, states.reshape(-1, states.shape[-1])).view(*states.shape[:-1], -1)
        product = self.product(states.bfloat16().contiguous()).type_as(states)
        return product if self.bias is None else product + self.bias


class Int4Linear(_Packed):
    """The scales are [columns / GROUP, rows, 2]: a weight is (its integer - 8) * the first + the second."""

    scales_axis = 1

    @staticmethod
    def takes(linear: nn.Linear) -> bool:
        return linear.in_features % GROUP == 0 and linear.out_features % 16 == 0

    @classmethod
    def of(cls, weight: Tensor) -> Self:
        rows = max(1, _CHUNK // weight.shape[1] // BLOCK) * BLOCK
        return cls.stacked([cls(*_pack(part.float())) for part in weight.split(rows)])

    def product(self, rows: Tensor) -> Tensor:
        return torch._weight_int4pack_mm_for_cpu(rows, self.packed, GROUP, self.scales.contiguous())


def _pack(weight: Tensor) -> tuple[Tensor, Tensor]:
    groups = weight.view(len(weight), -1, GROUP)
    low, high = groups.aminmax(dim=-1, keepdim=True)
    scale, zero = (high - low) / 15, (7 * low + 8 * high) / 15
    mean = groups.mean(-1, keepdim=True)

    def levels() -> Tensor:
        return (groups - zero).div_(scale.clamp(min=1e-30)).round_().clamp_(-8, 7)

    for _ in range(_REFINEMENTS):  # the least-squares line through each group's levels, then its levels again
        centred = levels()
        middle = centred.mean(-1, keepdim=True)
        centred -= middle
        scale = (centred * groups).sum(-1, keepdim=True) / centred.square_().sum(-1, keepdim=True).clamp(min=1e-6)
        zero = mean - scale * middle
    scale, zero = scale.bfloat16(), zero.bfloat16()
    integers = levels().add_(8).int().view_as(weight)
    return torch._convert_weight_to_int4pack_for_cpu(integers, 1), torch.cat([scale, zero], dim=-1).transpose(0, 1)


class Int8Linear(_Packed):
    """With one scale for each row."""

    @classmethod
    def of(cls, weight: Tensor) -> Self:
        whole = cls(torch.empty(weight.shape, dtype=torch.int8), torch.empty(len(weight), dtype=torch.bfloat16))
        rows = max(1, _CHUNK // weight.shape[1])
        for part, integers, scales in zip(*(each.split(rows) for each in (weight, *whole.buffers())), strict=True):
            scales[:] = part.abs().amax(-1).float().clamp(min=1e-30) / 127
            integers[:] = (part.float() / scales[:, None]).round_().clamp_(-127, 127)
        return whole

    def product(self, rows: Tensor) -> Tensor:
        return torch._weight_int8pack_mm(rows, self.packed, self.scales)


class Int8Head(Int8Linear):
    def forward(self, states: Tensor) -> Tensor:
        rows = states.view(-1, states.shape[-1])
        logits = super().forward(rows).float()
        # bfloat16 would round the leaders into ties, so those are worked out again.
        leaders = logits.topk(16, sorted=False).indices
        exact = self.packed[leaders].float().bmm(rows.float()[..., None])[..., 0] * self.scales[leaders]
        return logits.scatter_(1, leaders, exact).view(*states.shape[:-1], -1)
