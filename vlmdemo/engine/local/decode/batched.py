"""The lean step on the model's shared KV cache, where one operation attends for all sequences of a batch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from vlmdemo.engine.local.decode.lean import LeanStep, Row
from vlmdemo.engine.local.reuse.shared import SharedCache


def step_batched(lean: LeanStep, shared: SharedCache, rows: Sequence[Row], length_multiple: int) -> Tensor:
    """Move the sequences into the shared cache, take a step, and return their logits in the order of `rows`.

    Attention reads a multiple of `length_multiple` tokens, for which the shared cache must have room.
    """
    cache_rows = shared.place([row.kv for row in rows], len(rows))
    rows_in_cache_order = [rows[cache_rows.index(cache_row)] for cache_row in range(len(rows))]
    longest = max(row.kv.length for row in rows) + 1
    length = math.ceil(longest / length_multiple) * length_multiple
    logits = forward_on_shared_cache(lean, shared.buffers, lean.upload_inputs(rows_in_cache_order), length)
    return select_rows(logits, cache_rows)


def select_rows(logits: Tensor, indices: list[int]) -> Tensor:
    """Return a copy of `logits[indices]`. That expression would make the host wait while the list is uploaded."""
    return torch.stack([logits[index] for index in indices])


def forward_on_shared_cache(lean: LeanStep, buffers: Sequence[Tensor], inputs: Tensor, length: int) -> Tensor:
    """Return the logits for the first rows of the shared cache, each of which is read up to `length` and masked.

    `inputs` is [3, rows]: the tokens, their positions, and the indices at which to write their keys and values. No
    shape depends on those numbers, so a CUDA graph can record this.
    """
    tokens, positions, write_indices = inputs
    row_count = len(write_indices)
    _, _, kv_heads, _, head_size = buffers[0].shape
    row_indices = torch.arange(row_count, device=inputs.device)
    is_padding = torch.arange(length, device=inputs.device) > write_indices[:, None]  # [rows, length]
    # Rounded to 16 bits, attention scores are up to 5% off. Only CUDA can multiply 16-bit matrices into float32.
    widens_scores = buffers[0].is_cuda and buffers[0].dtype != torch.float32
    mask = buffers[0].new_zeros(row_count, kv_heads, length, dtype=torch.float32 if widens_scores else None)
    mask = mask.masked_fill_(is_padding[:, None], -torch.inf).view(row_count * kv_heads, 1, length)

    def attend(layer_index: int, queries: Tensor, new_keys_and_values: Tensor, scale: float) -> Tensor:
        buffer = buffers[layer_index]
        buffer[:, row_indices, :, write_indices] = new_keys_and_values
        keys, values = buffer[:, :row_count, :, :length].view(2, row_count * kv_heads, length, head_size)
        # `scaled_dot_product_attention` would be slow here. With a mask, its GPU kernels leave each head's whole
        # length to a single block of threads.
        queries = queries.flatten(0, 1)
        if widens_scores:
            scores = mask.add(torch.bmm(queries, keys.mT, out_dtype=torch.float32), alpha=scale)
        else:
            scores = mask.baddbmm(queries, keys.mT, alpha=scale)
        return scores.softmax(-1).to(values.dtype).bmm(values)

    return lean.forward(tokens, positions, attend)
