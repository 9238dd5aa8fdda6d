"""The items that are in use, over the store if there is one. Each is reached only through its owner."""

import logging
import shutil
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from vlmdemo.chat.stored import Find
from vlmdemo.errors import UserError
from vlmdemo.history.item import Item, Summary
from vlmdemo.history.store import Store
from vlmdemo.settings import Settings

_MOST_IN_MEMORY = 3000
_STOP_WAIT_S = 60

log = logging.getLogger(__name__)


class History:
    def __init__(self, settings: Settings, scratch: Path, place: Callable[[str, str], Path], find: Find) -> None:
        """`scratch` holds batches' results where there is no store. `place` gives an owner's folder for a digest."""
        self._limit, self._scratch, self._place, self._find = settings.history_gb * 1e9, scratch, place, find
        self._items: dict[str, Item] = {}
        self._lock = threading.RLock()
        self.store, self.problem = None, ""  # why there is no store, where there should be one
        if settings.history and (settings.login or settings.on_loopback):
            try:
                self.store = Store(settings)
            except UserError as error:
                self.problem = str(error)
                log.warning("%s", error)

    def add(self, item: Item) -> Item:
        with self._lock:
            return self._items.setdefault(item.id, item)

    def get(self, id: str, owner: str) -> Item | None:
        item = self._items.get(id)
        if item is None and self.store:
            # Outside the lock, since opening its files takes time.
            loaded = self.store.load(id, owner, partial(self._place, owner), self._find)
            item = loaded and self.add(loaded)
        if item is None or item.owner != owner:
            return None
        item.seen = time.monotonic()
        return item

    def in_memory(self) -> list[Item]:
        with self._lock:
            return list(self._items.values())

    def summaries(self, owner: str, query: str = "") -> list[Summary]:
        """Of those that hold every word of the query, the latest first."""
        words = query.casefold().split()[:20]
        if self.store:
            return self.store.summaries(owner, words)
        found = (each for each in self.in_memory() if each.owner == owner and all(w in each.searchable for w in words))
        listed = [Summary(each.id, each.kind, each.title, each.updated) for each in found if each.updated]
        return sorted(listed, key=lambda each: -each.updated)

    def results(self, item: Item) -> Path:
        return self.store.results(item.id) if self.store else self._scratch / item.id

    def save(self, item: Item, used: bool = True) -> list[str]:
        """List it, and with `used` as the latest. Returns the titles of the old ones that had to make room."""
        item.updated = time.time() if used or not item.updated else item.updated
        if self.store is None:
            return []
        self.store.save(item)
        removed = []
        if self.store.used_bytes(item.owner) > self._limit:
            # No deleting would make room for an entry that is over the limit by itself, so the latest does not count.
            exempt, *too_large = self.store.larger_than(item.owner, self._limit) or [""]
            kept = {item.id, exempt, *(each.id for each in self.in_memory() if each.busy.locked())}
            oldest_first = reversed(self.store.summaries(item.owner, ()))
            for old in sorted(oldest_first, key=lambda each: each.id not in too_large):
                if old.id in kept:
                    continue
                if self.store.used_bytes(item.owner, exempt) <= self._limit:
                    break
                self.delete(old.id, item.owner)
                removed.append(old.title)
        return removed

    def save_controls(self, item: Item) -> None:
        if self.store and item.updated:
            self.store.save(item, whole=item.kind == "batch")  # whose title and search words are its prompts

    def delete(self, id: str, owner: str) -> list[Path]:
        """Returns the uploads that it held and nothing else does."""
        item = self._items.get(id)
        if item and item.owner == owner:
            item.deleted = item.stop_asked = True
            if item.busy.acquire(timeout=_STOP_WAIT_S):
                item.busy.release()
            self._forget(item)
        if self.store:
            self.store.delete(id, owner)
        return list({*item.paths, *item.ever_attached} - self.paths()) if item and item.deleted else []

    def expire(self, seconds: float) -> None:
        """Take what has been idle for so long out of memory. In a crowd, the empty ones go first."""
        idle = sorted((each for each in self.in_memory() if not each.busy.locked()), key=_worth)
        for at, item in enumerate(idle):
            if time.monotonic() - item.seen > seconds or at < len(idle) - _MOST_IN_MEMORY:
                self._forget(item)

    def paths(self) -> set[Path]:
        return {path for item in self.in_memory() for path in item.paths}

    def _forget(self, item: Item) -> None:
        with self._lock:
            self._items.pop(item.id, None)
        shutil.rmtree(self._scratch / item.id, ignore_errors=True)


def _worth(item: Item) -> tuple[bool, float]:
    return bool(item.updated), item.seen
