"""What a loaded model remembers between requests. It only ever saves time."""

from vlmdemo.engine.local.reuse.features import Features
from vlmdemo.engine.local.reuse.kv import KVCache
from vlmdemo.engine.local.reuse.prefixes import Prefixes


class Caches:
    def __init__(self, layers: int, device_kind: str) -> None:
        self.kv = KVCache(layers, block=1024 if device_kind == "cuda" else 256)
        self.prefixes, self.features = Prefixes(self.kv), Features()

    @property
    def nbytes(self) -> int:
        return self.kv.nbytes + self.features.nbytes + self.prefixes.shelved_bytes

    def trim(self, limit: int) -> None:
        """Keep first the latest conversation, then features, which save the most time for their size, then the rest."""
        self.prefixes.trim_live(limit)
        self.features.trim(limit - self.kv.nbytes)
        self.prefixes.trim_shelved(limit - self.kv.nbytes - self.features.nbytes)
