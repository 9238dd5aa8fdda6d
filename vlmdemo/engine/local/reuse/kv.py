"""One sequence's keys and values, in buffers that are written in place."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin


class _Layer(CacheLayerMixin):
    is_sliding = False
    buffer: Tensor  # [keys and values, heads, capacity, width], on the layer's own device

    def __init__(self) -> None:
        super().__init__()
        self.length = self.capacity = 0
        self.is_initialized = False

    def lazy_initialization(self, keys: Tensor, values: Tensor) -> None:
        self.buffer = keys.new_empty(2, keys.shape[1], self.capacity, keys.shape[3])
        self.is_initialized = True

    def update(self, keys: Tensor, values: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        start, self.length = self.length, self.length + keys.shape[2]
        self.buffer[:1, :, start : self.length], self.buffer[1:, :, start : self.length] = keys, values
        return self.buffer[:1, :, : self.length], self.buffer[1:, :, : self.length]

    def resize(self, capacity: int) -> None:
        self.capacity = capacity
        if self.is_initialized:
            kept = self.buffer[:, :, : self.length]
            self.lazy_initialization(kept, kept)
            self.buffer[:, :, : self.length] = kept

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1


class KVCache(Cache):
    def __init__(self, layers: int, block: int) -> None:
        super().__init__(layers=[_Layer() for _ in range(layers)])
        self.block = block  # buffers grow by whole blocks of tokens
        self.capacity = 0
        self.token_keys: list[bytes] = []  # one for each token; whoever extends the buffers extends these
        self.row: int | None = None  # of the model's `SharedCache`, while the buffers are views of that
        self.evict_after = False  # a batch's cell, which is not worth shelving

    @property
    def buffers(self) -> list[Tensor]:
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
        del self.token_keys[length:]
        self.length = length

    def extend(self, token_keys: Sequence[bytes], buffers: Sequence[Tensor], start: int, end: int) -> None:
        """By a stretch of another cache."""
        if start < end:
            for layer, buffer in zip(self.layers, buffers, strict=True):
                layer.update(*buffer[:, :, start:end].chunk(2))
            self.token_keys += token_keys[start:end]

    def reserve(self, tokens: int) -> None:
        """Make room for so many tokens in all, and give back what a far longer conversation left."""
        wanted = -(-tokens // self.block) * self.block
        if tokens > self.capacity or (self.capacity > 4 * wanted and self.row is None):
            self.resize(wanted)

    def ensure_capacity(self, tokens: int) -> None:
        if tokens > self.capacity:
            self.reserve(tokens)

    def resize(self, capacity: int) -> None:
        self.row = None
        for layer in self.layers:
            layer.resize(capacity)
        self.capacity = capacity

    def move_to(self, buffers: Sequence[Tensor], row: int) -> None:
        for layer, buffer in zip(self.layers, buffers, strict=True):
            buffer[:, :, : layer.length] = layer.buffer[:, :, : layer.length]
            buffer[:, :, layer.length :] = 0  # no mask hides a NaN that an earlier sequence left
            layer.buffer, layer.capacity = buffer, buffer.shape[2]
        self.capacity, self.row = buffers[0].shape[2], row
