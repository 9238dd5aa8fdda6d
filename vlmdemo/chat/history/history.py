"""The items that are in use, over the store if there is one. Each is reached only through its owner.

Every change to an item happens inside `changing` or `noting`, which lock it, bring it up to date and store it.
Nothing is ever deleted for want of room: an item that cannot be stored stays in memory, and has a `save_problem`.
"""

import logging
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

from filelock import BaseFileLock, Timeout

from vlmdemo.chat.history.item import Item, ItemSummary
from vlmdemo.chat.history.store import Store
from vlmdemo.chat.stored.reader import FindCheckpoint
from vlmdemo.core.errors import Busy, UserError
from vlmdemo.core.settings import Settings

_MOST_IN_MEMORY = 3000
_STOP_WAIT_S = 60
_CHANGE_WAIT_S = 1  # a column's last edit may be just ahead of a message
_SERVER_STOPPED = "The server stopped before this answer was finished."
_ANSWERED_ELSEWHERE = "Another vlmdemo that uses the same data folder is still writing this answer."

log = logging.getLogger(__name__)


class History:
    def __init__(
        self, settings: Settings, scratch: Path, place: Callable[[str, str], Path], find: FindCheckpoint
    ) -> None:
        """`scratch` holds the results of batches that are not stored. `place` gives an owner's folder for a digest."""
        self._scratch, self._place, self._find = scratch, place, find
        self._items: dict[str, Item] = {}
        self._file_locks = WeakKeyDictionary[Item, BaseFileLock]()
        self._lock = threading.Lock()
        self.store: Store | None = None
        self.problem = ""  # why there is no store, where there should be one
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
        """Return an owner's item as it is now, also if another server has changed or deleted it."""
        item = self._items.get(id)
        if item is None:
            stored = self._load(id, owner)
            item = stored and self.add(stored)
        elif item.owner == owner and not item.content_lock.locked() and item.saving.acquire(blocking=False):
            try:
                with suppress(UserError):  # what is in memory still serves when the disk does not
                    self._refresh(item)
            finally:
                item.saving.release()
        if item is None or item.owner != owner or item.deleted:
            return None
        item.seen = time.monotonic()
        return item

    def list_in_memory(self) -> list[Item]:
        with self._lock:
            return list(self._items.values())

    def list_unsaved(self, owner: str) -> list[Item]:
        """Return an owner's items whose latest changes could not be stored."""
        return [item for item in self.list_in_memory() if item.owner == owner and item.save_problem]

    def list_summaries(self, owner: str, query: str = "") -> list[ItemSummary]:
        """List an owner's items that hold every word of the query, the latest first."""
        words = query.casefold().split()[:20]
        found = {summary.id: summary for summary in self.store.list_summaries(owner, words)} if self.store else {}
        for item in self.list_unsaved(owner) if self.store else self.list_in_memory():
            if item.owner != owner or not item.updated:
                continue
            text = f"{item.searchable}\n{item.searchable_state}" if words else ""
            if all(word in text for word in words):
                size = found[item.id].size if item.id in found else 0
                found[item.id] = ItemSummary(
                    item.id, item.kind, item.title, item.updated, size, bool(item.save_problem)
                )
        return sorted(found.values(), key=lambda summary: -summary.updated)

    def get_results_folder(self, item: Item) -> Path:
        """Return the folder of a batch's results."""
        return (
            self.store.get_results_folder(item.id)
            if self.store and self.has_stored_results(item)
            else self._scratch / item.id
        )

    def has_stored_results(self, item: Item) -> bool:
        """Return whether a batch's results go to the data folder, and so outlast this process."""
        return bool(item.stamp) and not (self._scratch / item.id).exists()

    @contextmanager
    def change_content(self, item: Item) -> Iterator[None]:
        """Give the block sole use of an item's conversation and files, and store the item however the block ends."""
        if not item.content_lock.acquire(timeout=_CHANGE_WAIT_S):
            activity = "the batch" if item.kind == "batch" else "the answer"
            raise Busy(f"Wait for {activity} to end, or stop it first.")
        try:
            with self._lock_out_other_servers(item):
                item.stop_requested = False
                try:
                    yield
                finally:
                    item.is_running = False
                    self.save(item, mark_used=False)
        finally:
            item.content_lock.release()

    @contextmanager
    def change_state(self, item: Item, with_conversation: bool = False) -> Iterator[None]:
        """Let the block change an item's controls, drafts or name, even during an answer, and store them.

        That is quick however long the conversation is, unless that is stored too.
        """
        with self._lock_out_other_servers(item), item.saving:
            yield
            # Until there is a conversation, the title comes from the controls or the draft.
            with_conversation = with_conversation or not len(item.conversation)
            self.save(
                item, mark_used=bool(item.unsent_drafts and not item.updated), with_conversation=with_conversation
            )

    def save(self, item: Item, mark_used: bool = True, with_conversation: bool = True) -> None:
        """Store an item that is listed. With `used`, list it first as the latest."""
        with item.saving:
            if mark_used:
                item.updated = time.time()
            if item.deleted or not item.updated:
                return
            try:
                if item.is_empty:
                    self._unlist(item)
                elif self.store:
                    # After a failure, the stored conversation is behind too.
                    with_conversation = with_conversation or bool(item.save_problem) or not item.stamp
                    self.store.save(item, self.get_results_folder(item), with_conversation)
                    self._move_results(item, self.store)
                item.save_problem = ""
            except UserError as error:
                item.save_problem = str(error)

    def retry_saving(self) -> None:
        """Store the items that could not be stored before, in case there is room now."""
        for item in self.list_in_memory():
            if item.save_problem:
                with suppress(UserError), self._lock_out_other_servers(item):
                    self.save(item, mark_used=False)

    def delete(self, id: str, owner: str) -> list[Path]:
        """Delete an item for good. Return the uploads that it held and nothing else does."""
        item = self._items.get(id)
        if item is None or item.owner != owner:
            if self.store:
                self.store.delete(id, owner)
            self.retry_saving()
            return []
        item.stop_requested = True
        if item.content_lock.acquire(timeout=_STOP_WAIT_S):
            item.content_lock.release()
        with item.saving:
            if self.store and item.stamp:
                self.store.delete(id, owner)  # first, so that a failure leaves all of it
            item.deleted = True
        self._forget(item)
        self.retry_saving()
        return list({*item.paths, *item.ever_attached} - self.list_paths_in_use())

    def hand_over(self, owner: str, new_owner: str) -> None:
        """Give all of one owner's items to another."""
        if self.store:
            self.store.hand_over(owner, new_owner)
        for item in self.list_in_memory():
            if item.owner == owner:
                item.owner = new_owner

    def expire(self, seconds: float) -> None:
        """Take what has been idle for so long out of memory. In a crowd, the empty ones go first."""
        idle = [item for item in self.list_in_memory() if not (item.content_lock.locked() or item.save_problem)]
        idle.sort(key=lambda item: (bool(item.updated), item.seen))
        for position, item in enumerate(idle):
            if time.monotonic() - item.seen > seconds or position < len(idle) - _MOST_IN_MEMORY:
                self._forget(item)

    def list_paths_in_use(self) -> set[Path]:
        return {path for item in self.list_in_memory() for path in item.paths}

    @contextmanager
    def _lock_out_other_servers(self, item: Item) -> Iterator[None]:
        """Hold the item's lock in the data folder, which this process's threads share, and take in what is stored."""
        if self.store is None:
            yield
            return
        with item.saving:
            lock = self._file_locks.setdefault(item, self.store.lock(item.id))
            was_held = lock.is_locked
            try:
                lock.acquire(timeout=_CHANGE_WAIT_S)
            except Timeout:
                raise Busy(f"This {item.kind} is in use in another vlmdemo with the same data folder.") from None
            except OSError:
                pass  # The folder cannot be written, which saving will report.
        try:
            if not was_held:
                with item.saving, suppress(UserError):
                    self._refresh(item)
            if item.deleted:
                raise UserError(f"This {item.kind} has been deleted.")
            yield
        finally:
            with item.saving:
                lock.release()
                if not lock.is_locked and (item.deleted or not item.stamp):
                    self.store.remove_lock(item.id)

    def _refresh(self, item: Item) -> None:
        """Take in what another server has done to an item since this one read or wrote it."""
        if self.store is None or not item.stamp or self.store.read_stamp(item.id) == item.stamp:
            return
        stored = self._load(item.id, item.owner)
        if item.save_problem:  # both versions have something that the other lacks
            self.add(_copy_as_new(item))
            item.save_problem = ""
        if stored:
            item.take_content(stored)
        else:
            item.deleted = True
            self._forget(item)

    def _load(self, id: str, owner: str) -> Item | None:
        item = self.store.load(id, owner, partial(self._place, owner), self._find) if self.store else None
        if item is None:
            return None
        cause = _ANSWERED_ELSEWHERE if self._is_locked_elsewhere(id) else _SERVER_STOPPED
        if item.conversation.mark_interrupted(cause):
            item.state.revision += "-interrupted"  # which a page that showed the answer under way has not seen
        return item

    def _is_locked_elsewhere(self, id: str) -> bool:
        item = self._items.get(id)
        own_lock = self._file_locks.get(item) if item else None
        if self.store is None or (own_lock and own_lock.is_locked):
            return False
        try:
            with self.store.lock(id).acquire(timeout=0):
                return False
        except OSError as error:
            return isinstance(error, Timeout)

    def _unlist(self, item: Item) -> None:
        """Take a draft that was cleared again off the list."""
        if self.store and item.stamp:
            self.store.delete(item.id, item.owner)
        item.updated, item.stamp = None, ""

    def _move_results(self, item: Item, store: Store) -> None:
        """Bring along the results of a batch that ran while it could not be stored."""
        scratch = self._scratch / item.id
        if scratch.exists() and not item.is_running:
            try:
                shutil.copytree(scratch, store.get_results_folder(item.id), dirs_exist_ok=True)
            except OSError as error:
                raise UserError("The batch's results cannot be stored. Make room on the history's disk.") from error
            shutil.rmtree(scratch)

    def _forget(self, item: Item) -> None:
        with self._lock:
            self._items.pop(item.id, None)
        shutil.rmtree(self._scratch / item.id, ignore_errors=True)


def _copy_as_new(item: Item) -> Item:
    copy = Item(item.kind, item.owner, item.conversation, item.state, item.files, updated=item.updated)
    return replace(copy, name=f"{item.title} (this server's copy)", save_problem=item.save_problem)
