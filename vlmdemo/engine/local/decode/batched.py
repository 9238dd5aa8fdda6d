"""The lean step on the shared cache, where one operation attends for all the rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vlmdemo.engine.local.decode.lean import LeanStep, Row
from vlmdemo.engine.local.reuse.shared import SharedCache


def batched_step(lean: LeanStep, shared: SharedCache, rows: Sequence[Row]) -> Tensor:
    numbers = shared.place([row.kv for row in rows], len(rows))
    inputs = lean.uploaded([rows[numbers.index(number)] for number in range(len(rows))])
    return rows_of(forward(lean, shared.buffers, inputs, max(row.kv.length for row in rows) + 1), numbers)


def rows_of(logits: Tensor, numbers: list[int]) -> Tensor:
    """Indexing by the list would make the host wait while it is uploaded."""
    return torch.stack([logits[number] for number in numbers])


def forward(lean: LeanStep, buffers: Sequence[Tensor], inputs: Tensor, length: int) -> Tensor:
    """For the buffers' first rows, up to `length`. No shape depends on the inputs' values, as a graph needs."""
    (tokens, positions, slots), (_, _, heads, _, width), device = inputs, buffers[0].shape, inputs.device
    numbers, unseen = torch.arange(len(slots), device=device), torch.arange(length, device=device) > slots[:, None]
    mask = buffers[0].new_zeros(len(slots), heads, length).masked_fill_(unseen[:, None], -torch.inf).view(-1, 1, length)

    def attend(layer: int, queries: Tensor, new: Tensor, scale: float) -> Tensor:
        buffers[layer][:, numbers, :, slots] = new
        keys, values = buffers[layer][:, : len(slots), :, :length].view(2, -1, length, width)
        # With a mask, a GPU's fused kernels would give each head's whole length to a single block of threads.
        return mask.baddbmm(queries.flatten(0, 1), keys.mT, alpha=scale).softmax(-1).bmm(values)

    return lean.forward(tokens, positions, attend)
