"""Reuse of the language model's cache by longest common prefix.

A running sequence owns its cache, and the last to end leaves its own as the idle one. When the next sequence parts from
that, the tail is shelved under its first token's key. The shelf is thus a tree in which conversations share their
beginnings.
"""

from collections.abc import Callable, Sequence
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


class PrefixCache:
    def __init__(self, new_cache: Callable[[], KVCache]) -> None:
        self._new_cache = new_cache
        self.running: list[KVCache] = []
        self.idle: KVCache | None = None
        self._idle_needs = 0  # the fewest of its tokens that are of any use
        self._last_cell: KVCache | None = None  # of a batch, whose next cell may be on the same file
        self._shelf: dict[bytes, _Run] = {}  # oldest first, which puts every run before the one it continues

    @property
    def shelved_bytes(self) -> int:
        return sum(run.nbytes for run in list(self._shelf.values()))  # the page asks from another thread

    def take(self, keys: Sequence[bytes], room: int, limit: int, evict_after: bool) -> KVCache:
        """A cache with the longest known beginning of `keys`, and `room` for more tokens than those."""
        kv, self.idle = self._new_cache() if self.idle is None else self.idle, None
        self._shelve_tail(kv, length := common_length(kv.token_keys, keys), limit)
        kv.truncate(length)
        kv.reserve(len(keys) + room)
        self._unshelve(kv, keys)
        for other in self.running:
            kv.extend(other.token_keys, other.buffers, kv.length, common_length(other.token_keys, keys))
        self._unshelve(kv, keys)
        self.trim_shelved(limit)
        self.running.append(kv)
        kv.evict_after, self._last_cell = evict_after, kv if evict_after else self._last_cell
        return kv

    @torch.inference_mode()
    def give_back(self, kv: KVCache, limit: int, needs: int) -> None:
        """With a `limit` of 0 it is dropped. No fewer than its first `needs` tokens can be reused."""
        self.running.remove(kv)
        outdated = kv.evict_after and kv is not self._last_cell
        if kv is self._last_cell:
            self._last_cell = None
        if limit and kv.token_keys and not outdated:
            earlier, self.idle, self._idle_needs = self.idle, kv, needs
            if earlier is not None:
                self._shelve_tail(earlier, common_length(earlier.token_keys, kv.token_keys), limit)

    @torch.inference_mode()
    def trim_idle(self, limit: int) -> None:
        if (kv := self.idle) is not None and kv.nbytes > limit:
            capacity, self.idle = limit * kv.capacity // kv.nbytes, None
            if capacity >= max(self._idle_needs, 1):
                kv.truncate(min(capacity, kv.length))
                kv.resize(capacity)
                self.idle = kv

    def trim_shelved(self, limit: int) -> None:
        held = self.shelved_bytes
        while self._shelf and held > limit:
            held -= self._shelf.pop(next(iter(self._shelf))).nbytes

    def _unshelve(self, kv: KVCache, keys: Sequence[bytes]) -> None:
        while kv.length < len(keys) and (run := self._shelf.pop(keys[kv.length], None)):
            kv.extend(run.keys, run.layers, 0, count := common_length(run.keys, keys[kv.length :]))
            self._shelve(run, count, len(run.keys))

    def _shelve_tail(self, kv: KVCache, start: int, limit: int) -> None:
        if start < kv.length and not kv.evict_after:
            most = limit * kv.capacity // kv.nbytes
            self._shelve(_Run(kv.token_keys, kv.buffers), start, min(kv.length, start + most))

    def _shelve(self, run: _Run, start: int, end: int) -> None:
        if start < end:
            self._shelf.pop(run.keys[start], None)
            self._shelf[run.keys[start]] = run.part(start, end)


def common_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    differing = (at for at, (mine, theirs) in enumerate(zip(one, other, strict=False)) if mine != theirs)
    return next(differing, min(len(one), len(other)))
