"""Reuse of the language model's cache by longest common prefix.

The live cache holds one conversation. When the next one parts from it, the tail is shelved under its first token's
key. The shelf is thus a tree in which conversations share their beginnings, and no token is stored twice.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vlmdemo.engine.local.reuse.kv import KVCache


@dataclass(frozen=True)
class _Run:
    keys: list[bytes]
    layers: list[Tensor]

    def part(self, start: int, end: int) -> "_Run":
        return _Run(self.keys[start:end], [layer[:, :, start:end].clone() for layer in self.layers])

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)


class Prefixes:
    def __init__(self, kv: KVCache) -> None:
        self._kv = kv
        self.live: list[bytes] = []  # the keys of the tokens in `kv`; whoever extends one extends the other
        self._shelf: dict[bytes, _Run] = {}  # oldest first, which puts every run before the one it continues
        self._fleeting = False  # whether the live conversation is not worth shelving

    @property
    def shelved_bytes(self) -> int:
        return sum(run.nbytes for run in self._shelf.values())

    def restore(self, keys: Sequence[bytes], limit: int, room: int, evict_after: bool = False) -> int:
        """Make the live cache the longest known beginning of `keys`, with `room` for more, and return its length."""
        length = common_length(self.live, keys)
        if length < len(self.live) and not self._fleeting:
            most = limit * self._kv.capacity // self._kv.nbytes
            self._shelve(_Run(self.live, self._kv.buffers), length, min(len(self.live), length + most))
        self._fleeting = evict_after
        self.cut(length)
        self._kv.reserve(len(keys) + room)
        while length < len(keys) and (run := self._shelf.pop(keys[length], None)):
            count = common_length(run.keys, keys[length:])
            for buffer, layer in zip(self._kv.buffers, run.layers, strict=True):
                buffer[:, :, length : length + count] = layer[:, :, :count]
            self.live += run.keys[:count]
            self._kv.length = length = length + count
            self._shelve(run, count, len(run.keys))
        self.trim_shelved(limit)
        return length

    def cut(self, length: int) -> None:
        del self.live[length:]
        self._kv.length = length

    @torch.inference_mode()
    def trim_live(self, limit: int) -> None:
        if self._kv.nbytes > limit:
            capacity = limit * self._kv.capacity // self._kv.nbytes
            self.cut(min(capacity, len(self.live)))
            self._kv.resize(capacity)

    def trim_shelved(self, limit: int) -> None:
        held = self.shelved_bytes
        while self._shelf and held > limit:
            held -= self._shelf.pop(next(iter(self._shelf))).nbytes

    def _shelve(self, run: _Run, start: int, end: int) -> None:
        if start < end:
            self._shelf.pop(run.keys[start], None)
            self._shelf[run.keys[start]] = run.part(start, end)


def common_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    differing = (at for at, (mine, theirs) in enumerate(zip(one, other, strict=False)) if mine != theirs)
    return next(differing, min(len(one), len(other)))
