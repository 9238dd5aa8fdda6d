"""Prefix caching: a new sequence starts from the longest prefix of its prompt that has been computed before.

Computed tokens are in one of three places:

- A *running* sequence owns its KV cache. A new sequence can copy from it.
- The last sequence to end leaves its KV cache as the *idle* one. The next sequence takes that over without a copy, so
  a follow-up question in the same conversation has only its new tokens to prefill.
- Where the new prompt differs from the idle cache, the rest of that cache is copied to the *shelf*, as a *segment*
  that is filed under its first token's key. A token's key depends on all the tokens before it (see `keys.py`), so the
  shelf is a tree in which conversations share their beginnings.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vlmdemo.engine.local.reuse.kv import KVCache


@dataclass(frozen=True)
class _Segment:
    """Consecutive tokens from a KV cache."""

    token_keys: list[bytes]
    buffers: list[Tensor]  # For each layer, [keys and values, heads, tokens, width].

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers)

    def copy_range(self, start: int, end: int) -> "_Segment":
        buffers = [buffer[:, :, start:end].clone() for buffer in self.buffers]
        return _Segment(self.token_keys[start:end], buffers)


class PrefixCache:
    """Lends KV caches to one model's sequences. Each calls `take` when it begins, and `give_back` when it ends."""

    def __init__(self, make_kv_cache: Callable[[], KVCache]) -> None:
        self._make_kv_cache = make_kv_cache
        self.running: list[KVCache] = []
        self.idle: KVCache | None = None
        self._idle_min_reusable_tokens = 0  # Cut to fewer tokens than this, the idle cache would be of no use.
        # Of the batch cells (see task.py), only the latest to start is kept, as the next may be about the same file.
        self._latest_batch_cell: KVCache | None = None
        # The oldest segment comes first, and is dropped first. A conversation's end is shelved before the beginning
        # that it shares with the next one. So ends are dropped before the beginnings, without which they are useless.
        self._shelf: dict[bytes, _Segment] = {}

    @property
    def shelved_bytes(self) -> int:
        segments = list(self._shelf.values())  # A copy, since the UI reads this size from another thread.
        return sum(segment.nbytes for segment in segments)

    def take(
        self, token_keys: Sequence[bytes], reserved_tokens: int, shelf_limit_bytes: int, is_batch_cell: bool
    ) -> KVCache:
        """Return a KV cache that holds the longest known prefix of a prompt.

        It has room for the whole prompt and `reserved_tokens` more.
        """
        kv = self._make_kv_cache() if self.idle is None else self.idle
        self.idle = None
        common_tokens = count_common_prefix(kv.token_keys, token_keys)
        self._shelve_tail(kv, common_tokens, shelf_limit_bytes)
        kv.truncate(common_tokens)
        kv.reserve(len(token_keys) + reserved_tokens)

        self._extend_from_shelf(kv, token_keys)
        self._extend_from_running(kv, token_keys)
        self._extend_from_shelf(kv, token_keys)  # A segment may go on from where a running sequence's tokens end.
        self.trim_shelf(shelf_limit_bytes)

        self.running.append(kv)
        kv.is_batch_cell = is_batch_cell
        if is_batch_cell:
            self._latest_batch_cell = kv
        return kv

    @torch.inference_mode()
    def give_back(self, kv: KVCache, limit_bytes: int, min_reusable_tokens: int) -> None:
        """Make the KV cache of a sequence that has ended the idle one. With a limit of 0, drop it.

        A prefix of it that is shorter than `min_reusable_tokens` cannot be reused.
        """
        self.running.remove(kv)
        if kv is self._latest_batch_cell:
            self._latest_batch_cell = None
        elif kv.is_batch_cell:
            return  # A later cell of the batch has started.
        if limit_bytes == 0 or not kv.token_keys:
            return

        previous = self.idle
        self.idle = kv
        self._idle_min_reusable_tokens = min_reusable_tokens
        if previous is not None:
            common_tokens = count_common_prefix(previous.token_keys, kv.token_keys)
            self._shelve_tail(previous, common_tokens, limit_bytes)

    @torch.inference_mode()
    def trim_idle(self, limit_bytes: int) -> None:
        """Cut the idle KV cache down to the limit, or drop it if too little of it would be left."""
        kv = self.idle
        if kv is None or kv.nbytes <= limit_bytes:
            return
        capacity = _count_tokens_within(kv, limit_bytes)
        self.idle = None  # If resizing it fails, it stays dropped.
        if capacity >= max(self._idle_min_reusable_tokens, 1):
            kv.truncate(min(capacity, kv.length))
            kv.resize(capacity)
            self.idle = kv

    def trim_shelf(self, limit_bytes: int) -> None:
        """Drop the oldest segments until the rest are within the limit."""
        total_bytes = self.shelved_bytes
        while self._shelf and total_bytes > limit_bytes:
            oldest = next(iter(self._shelf))
            total_bytes -= self._shelf.pop(oldest).nbytes

    def _extend_from_running(self, kv: KVCache, token_keys: Sequence[bytes]) -> None:
        """Copy into `kv` any further tokens of the prompt that a running sequence has computed."""
        for other in self.running:
            common_tokens = count_common_prefix(other.token_keys, token_keys)
            kv.extend(other.token_keys, other.buffers, kv.length, common_tokens)

    def _extend_from_shelf(self, kv: KVCache, token_keys: Sequence[bytes]) -> None:
        """Move into `kv` any further tokens of the prompt that are on the shelf."""
        while kv.length < len(token_keys):
            segment = self._shelf.pop(token_keys[kv.length], None)
            if segment is None:
                return
            common_tokens = count_common_prefix(segment.token_keys, token_keys[kv.length :])
            kv.extend(segment.token_keys, segment.buffers, 0, common_tokens)
            self._shelve(segment, common_tokens, len(segment.token_keys))  # The part that differs goes back.

    def _shelve_tail(self, kv: KVCache, start: int, limit_bytes: int) -> None:
        """Shelve as many of the cache's tokens after the first `start` as the limit holds. Skip a batch cell's."""
        if start >= kv.length or kv.is_batch_cell:
            return
        end = min(kv.length, start + _count_tokens_within(kv, limit_bytes))
        self._shelve(_Segment(kv.token_keys, kv.buffers), start, end)

    def _shelve(self, segment: _Segment, start: int, end: int) -> None:
        """Copy a range of a segment's tokens to the shelf, as its newest entry."""
        if start >= end:
            return
        first_key = segment.token_keys[start]
        self._shelf.pop(first_key, None)  # Otherwise the new entry would keep the old one's place in the order.
        self._shelf[first_key] = segment.copy_range(start, end)


def count_common_prefix(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return how many items at the start of two sequences are equal."""
    for index, (first_item, second_item) in enumerate(zip(first, second, strict=False)):
        if first_item != second_item:
            return index
    return min(len(first), len(second))


def _count_tokens_within(kv: KVCache, limit_bytes: int) -> int:
    """Return how many tokens of this KV cache fit in the limit."""
    return limit_bytes * kv.capacity // kv.nbytes
