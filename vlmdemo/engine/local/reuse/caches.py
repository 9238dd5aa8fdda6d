"""All the caches of one loaded model, and the order in which they are trimmed.

- The prefix cache (`prefixes.py`) holds KV caches: the running sequences', and earlier ones for reuse.
- The feature cache (`features.py`) holds the vision tower's outputs.
- The shared cache (`shared.py`) is one block of KV memory with a row for each sequence of a decode batch. A KV cache
  that sits in a row has no memory of its own, so its bytes count as the shared cache's.
"""

from functools import partial

from vlmdemo.engine.local.reuse.features import FeatureCache
from vlmdemo.engine.local.reuse.kv import KVCache
from vlmdemo.engine.local.reuse.prefixes import PrefixCache
from vlmdemo.engine.local.reuse.shared import SharedCache

# A KV cache grows by whole blocks of this many tokens.
_BLOCK_TOKENS = 256
_CUDA_BLOCK_TOKENS = 1024


class ModelCaches:
    """One model's prefix cache, feature cache and shared cache."""

    def __init__(self, layer_count: int, device_kind: str) -> None:
        block_tokens = _CUDA_BLOCK_TOKENS if device_kind == "cuda" else _BLOCK_TOKENS
        self.prefixes = PrefixCache(partial(KVCache, layer_count, block_tokens))
        self.features = FeatureCache()
        self.shared = SharedCache()

    @property
    def nbytes(self) -> int:
        """The size of all the caches together."""
        running_kvs = list(self.prefixes.running)  # A copy, since the UI reads this size from another thread.
        running_bytes = sum(_count_unshared_bytes(kv) for kv in running_kvs)
        return self.evictable_bytes + running_bytes + self.pinned_bytes

    @property
    def pinned_bytes(self) -> int:
        """The size of the shared cache while any sequence is running, since it cannot be given up then. Otherwise 0."""
        return self.shared.nbytes if self.prefixes.running else 0

    @property
    def evictable_bytes(self) -> int:
        """The size of all that is kept only for reuse, and that no running sequence needs."""
        return self._latest_conversation_bytes + self.features.nbytes + self.prefixes.shelved_bytes

    @property
    def idle_own_bytes(self) -> int:
        """The size of the idle KV cache, or 0 while it is only a view of the shared cache."""
        return _count_unshared_bytes(self.prefixes.idle)

    @property
    def _unpinned_shared_bytes(self) -> int:
        return self.shared.nbytes - self.pinned_bytes

    @property
    def _latest_conversation_bytes(self) -> int:
        """The size of the idle KV cache, together with the shared cache, in which it may still sit."""
        return self.idle_own_bytes + self._unpinned_shared_bytes

    def trim(self, limit_bytes: int, exempt_latest: bool = False) -> None:
        """Drop what is kept for reuse until it is within the limit.

        The latest conversation has the first claim. Features come next, since they save the most time for their size,
        and the shelf of earlier conversations comes last. With `exempt_latest`, the latest conversation stays whole
        and does not count against the limit.
        """
        if not exempt_latest:
            self._trim_latest_conversation(limit_bytes)
            limit_bytes -= self._latest_conversation_bytes
        self.features.trim(limit_bytes)
        self.prefixes.trim_shelf(limit_bytes - self.features.nbytes)

    def release_shared_cache(self) -> None:
        """Free the shared cache, unless a running sequence needs it. The idle KV cache is copied out of it."""
        if self._unpinned_shared_bytes > 0:
            self.shared.clear()

    def _trim_latest_conversation(self, limit_bytes: int) -> None:
        if self._unpinned_shared_bytes > 0 and self._latest_conversation_bytes > limit_bytes:
            # Clearing the shared cache copies the idle KV cache out of it. Trim first, so as to copy only what stays.
            self.prefixes.trim_idle(limit_bytes)
            self.shared.clear()
        self.prefixes.trim_idle(limit_bytes)


def _count_unshared_bytes(kv: KVCache | None) -> int:
    """Return the memory that a KV cache has of its own, which is none while it sits in a row of the shared cache."""
    if kv is None or kv.row is not None:
        return 0
    return kv.nbytes
