"""The caches of a loaded model's running sequences, and what it remembers between requests to save time."""

from functools import partial

from vlmdemo.engine.local.reuse.features import FeatureCache
from vlmdemo.engine.local.reuse.kv import KVCache
from vlmdemo.engine.local.reuse.prefixes import PrefixCache
from vlmdemo.engine.local.reuse.shared import SharedCache


class ModelCaches:
    def __init__(self, layers: int, device_kind: str) -> None:
        self.prefixes = PrefixCache(partial(KVCache, layers, block=1024 if device_kind == "cuda" else 256))
        self.features, self.shared = FeatureCache(), SharedCache()

    @property
    def nbytes(self) -> int:
        return self.kept_bytes + _own_bytes(*self.prefixes.running) + self.pinned_bytes

    @property
    def pinned_bytes(self) -> int:
        """The shared cache, while it cannot be given up."""
        return self.shared.nbytes if self.prefixes.running else 0

    @property
    def kept_bytes(self) -> int:
        """What no running sequence needs."""
        return self._latest_bytes() + self.features.nbytes + self.prefixes.shelved_bytes

    def trim(self, limit: int, spare_latest: bool = False) -> None:
        """Keep first the latest conversation, then features, which save the most time for their size, then the rest.

        With `spare_latest`, that conversation stays whole and does not count.
        """
        if not spare_latest:
            if self.shared.nbytes - self.pinned_bytes and self._latest_bytes() > limit:
                self.prefixes.trim_idle(limit)  # first, so that what is about to go is not copied out
                self.shared.clear()
            self.prefixes.trim_idle(limit)
            limit -= self._latest_bytes()
        self.features.trim(limit)
        self.prefixes.trim_shelved(limit - self.features.nbytes)

    def _latest_bytes(self) -> int:
        return _own_bytes(self.prefixes.idle) + self.shared.nbytes - self.pinned_bytes


def _own_bytes(*caches: KVCache | None) -> int:
    return sum(kv.nbytes for kv in caches if kv is not None and kv.row is None)
