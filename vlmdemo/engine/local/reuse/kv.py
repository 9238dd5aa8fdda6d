"""The KV cache of one sequence: the attention keys and values of its tokens, in buffers that are written in place.

transformers' own cache copies all of its tokens at each step. This one is allocated ahead, so that a step only writes
its new token, and so that it can be truncated and used again for another prompt that begins the same way.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

_MAX_OVERSIZE = 4  # A cache shrinks when it has more than this many times the room that is asked for.


class _LayerCache(CacheLayerMixin):
    """The cache of one decoder layer, with the methods that transformers' attention calls."""

    is_sliding = False
    buffer: Tensor  # [2 (keys, values), KV heads, capacity, head size], on the layer's own device

    def __init__(self) -> None:
        super().__init__()
        self.length = 0
        self.capacity = 0
        self.is_initialized = False

    def lazy_initialization(self, keys: Tensor, values: Tensor) -> None:
        self._allocate_like(keys)
        self.is_initialized = True

    def update(self, keys: Tensor, values: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
        """Append new keys and values, [1, KV heads, tokens, head size], and return those of all tokens so far."""
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        start = self.length
        self.length += keys.shape[2]
        self.buffer[:1, :, start : self.length] = keys
        self.buffer[1:, :, start : self.length] = values
        return self.buffer[:1, :, : self.length], self.buffer[1:, :, : self.length]

    def resize(self, capacity: int) -> None:
        """Copy the tokens into a new buffer with room for `capacity` of them."""
        self.capacity = capacity
        if self.is_initialized:
            in_use = self.buffer[:, :, : self.length]
            self._allocate_like(in_use)
            self.buffer[:, :, : self.length] = in_use

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """Return the length and the offset of the keys that the attention mask must cover."""
        return self.length + query_length, 0

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1  # transformers' sign for a cache with no limit

    def _allocate_like(self, example: Tensor) -> None:
        """Replace the buffer by an empty one with the example's dtype, device, heads and head size."""
        _, heads, _, head_size = example.shape
        self.buffer = example.new_empty(2, heads, self.capacity, head_size)


class KVCache(Cache):
    """The caches of all layers for one sequence. `length` tokens are in use, and there is room for `capacity`."""

    def __init__(self, layer_count: int, block_size: int) -> None:
        super().__init__(layers=[_LayerCache() for _ in range(layer_count)])
        self.block_size = block_size  # The buffers grow by multiples of this many tokens.
        self.capacity = 0
        # A hash for each token, of it and all before it (see keys.py). Whoever appends tokens appends their hashes.
        self.token_keys: list[bytes] = []
        # While the buffers are views of a row of the model's `SharedCache`, this is that row.
        self.row: int | None = None
        # The cache of a batch cell (see task.py) is kept only until the next cell starts, and is never shelved.
        self.is_batch_cell = False

    @property
    def buffers(self) -> list[Tensor]:
        """Each layer's buffer. There are none until the first tokens have been written."""
        return [layer.buffer for layer in self.layers if layer.is_initialized]

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers)

    @property
    def length(self) -> int:
        return self.layers[0].length

    @length.setter
    def length(self, length: int) -> None:
        for layer in self.layers:
            layer.length = length

    def truncate(self, length: int) -> None:
        """Forget all tokens after the first `length`."""
        del self.token_keys[length:]
        self.length = length

    def extend(self, token_keys: Sequence[bytes], buffers: Sequence[Tensor], start: int, end: int) -> None:
        """Append the tokens from `start` to `end` of another cache, given as its token keys and its buffers."""
        if start >= end:
            return
        for layer, buffer in zip(self.layers, buffers, strict=True):
            keys, values = buffer[:, :, start:end].chunk(2)
            layer.update(keys, values)
        self.token_keys += token_keys[start:end]

    def reserve(self, tokens: int) -> None:
        """Make room for this many tokens in all, and give back the memory that a far longer conversation left."""
        capacity = math.ceil(tokens / self.block_size) * self.block_size
        is_oversized = self.row is None and self.capacity > _MAX_OVERSIZE * capacity
        if tokens > self.capacity or is_oversized:
            self.resize(capacity)

    def ensure_capacity(self, tokens: int) -> None:
        """Make room for this many tokens in all. Unlike `reserve`, this never shrinks the cache."""
        if tokens > self.capacity:
            self.reserve(tokens)

    def resize(self, capacity: int) -> None:
        """Copy the tokens into new buffers of the cache's own, which takes it out of the shared cache."""
        self.row = None
        for layer in self.layers:
            layer.resize(capacity)
        self.capacity = capacity

    def move_to(self, buffers: Sequence[Tensor], row: int) -> None:
        """Copy the tokens into these views of a row of the shared cache, and use those as buffers from now on."""
        capacity = buffers[0].shape[2]
        for layer, buffer in zip(self.layers, buffers, strict=True):
            buffer[:, :, : layer.length] = layer.buffer[:, :, : layer.length]
            # An earlier sequence may have left a NaN in the row, which would get through an attention mask.
            buffer[:, :, layer.length :] = 0
            layer.buffer = buffer
            layer.capacity = capacity
        self.capacity = capacity
        self.row = row
