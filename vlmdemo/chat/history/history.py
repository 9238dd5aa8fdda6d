"""The history that the page uses: the items in memory, backed by a `Store` on disk if the settings allow one.

An item can be reached only by giving its owner. Every change to it happens inside `change_content` or `change_state`,
which lock it, reload it if another server has written it, and save it afterwards.

Nothing is ever deleted to make room. An item that cannot be stored stays in memory, and has a `save_problem`.
"""

import logging
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

from filelock import BaseFileLock, Timeout

from vlmdemo.chat.history.item import Item, ItemSummary
from vlmdemo.chat.history.store import Store
from vlmdemo.chat.stored.reader import FindCheckpoint
from vlmdemo.core.errors import Busy, UserError
from vlmdemo.core.settings import Settings

_MAX_IDLE_ITEMS_IN_MEMORY = 3000
_MAX_SEARCH_WORDS = 20
_STOP_TIMEOUT_S = 60
# Wait briefly for a lock, because the user may send a message while a change to a column is still being handled.
_LOCK_TIMEOUT_S = 1
_SERVER_STOPPED = "The server stopped before this answer was finished."
_ANSWERED_ELSEWHERE = "Another vlmdemo that uses the same data folder is still writing this answer."

log = logging.getLogger(__name__)


class History:
    """All owners' items. Several threads use it at once, and several servers may share its store."""

    def __init__(
        self,
        settings: Settings,
        scratch_folder: Path,
        get_restore_folder: Callable[[str, str], Path],
        find_checkpoint: FindCheckpoint,
    ) -> None:
        """Open the store, if the history is to be kept on disk.

        `scratch_folder` holds the results of batches that are not stored. `get_restore_folder` takes an owner and a
        digest, and returns the folder in which that stored file is made available under its original name.
        `find_checkpoint` looks up the checkpoint of a model that a stored conversation names.
        """
        self._scratch_folder = scratch_folder
        self._get_restore_folder = get_restore_folder
        self._find_checkpoint = find_checkpoint
        self._items: dict[str, Item] = {}
        self._items_lock = threading.Lock()
        self._file_locks = WeakKeyDictionary[Item, BaseFileLock]()  # See `_lock_out_other_servers`.
        self.store: Store | None = None
        self.open_problem = ""  # Why the store could not be opened.
        # If other machines can reach the server and there is no login, nobody's history is kept on disk.
        if settings.history and (settings.login or settings.on_loopback):
            try:
                self.store = Store(settings)
            except UserError as error:
                self.open_problem = str(error)
                log.warning("%s", error)

    # Finding items.

    def add(self, item: Item) -> Item:
        """Keep an item in memory and return it. If one with the same id is there already, return that one instead."""
        with self._items_lock:
            return self._items.setdefault(item.id, item)

    def get(self, item_id: str, owner: str) -> Item | None:
        """Return an owner's item as it is now, even if another server has changed it. Return None if there is none."""
        item = self._items.get(item_id)
        if item is None:
            stored_item = self._load(item_id, owner)
            if stored_item is None:
                return None
            item = self.add(stored_item)
        elif item.owner == owner:
            self._refresh_if_idle(item)
        if item.owner != owner or item.is_deleted:
            return None
        item.last_seen = time.monotonic()
        return item

    def list_in_memory(self) -> list[Item]:
        with self._items_lock:
            return list(self._items.values())

    def list_unsaved(self, owner: str) -> list[Item]:
        """Return an owner's items whose latest changes could not be stored."""
        return [item for item in self.list_in_memory() if item.owner == owner and item.save_problem]

    def list_summaries(self, owner: str, query: str = "") -> list[ItemSummary]:
        """Return a summary of each of an owner's listed items that holds every word of the query, the latest first."""
        words = query.casefold().split()[:_MAX_SEARCH_WORDS]
        if self.store:
            summaries = {summary.id: summary for summary in self.store.list_summaries(owner, words)}
            unstored_items = self.list_unsaved(owner)
        else:
            summaries = {}
            unstored_items = self.list_in_memory()
        for item in unstored_items:
            if not item.updated:  # It is unlisted.
                continue
            if item.owner != owner or not _has_all_words(item, words):
                continue
            stored_summary = summaries.get(item.id)
            summaries[item.id] = ItemSummary(
                id=item.id,
                kind=item.kind,
                title=item.title,
                updated=item.updated,
                size=stored_summary.size if stored_summary else 0,
                is_unsaved=bool(item.save_problem),
            )
        return sorted(summaries.values(), key=lambda summary: summary.updated, reverse=True)

    def list_paths_in_use(self) -> set[Path]:
        """Return the files that the items in memory hold, which must not be removed from the uploads folder."""
        return {path for item in self.list_in_memory() for path in item.paths}

    def get_results_folder(self, item: Item) -> Path:
        """Return the folder of a batch's results."""
        if self.store and self.has_stored_results(item):
            return self.store.get_results_folder(item.id)
        return self._scratch_folder / item.id

    def has_stored_results(self, item: Item) -> bool:
        """Return whether a batch's results go to the data folder, and so outlast this process.

        Results that were begun in the scratch folder stay there until `_move_results_to_store` has moved them.
        """
        return bool(item.stamp) and not (self._scratch_folder / item.id).exists()

    # Changing items.

    @contextmanager
    def change_content(self, item: Item) -> Iterator[None]:
        """Give the block sole use of an item's conversation and files, and save the item however the block ends.

        Raise Busy if an answer or a batch is under way in it.
        """
        if not item.content_lock.acquire(timeout=_LOCK_TIMEOUT_S):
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
        """Let the block change an item's controls, drafts or name, even during an answer, and then save them.

        That is quick however long the conversation is. `with_conversation` also writes the conversation and the title.
        """
        with self._lock_out_other_servers(item), item.storage_lock:
            yield
            if not len(item.conversation):
                # Until the first question, the title comes from the controls or the draft, so it may have changed.
                with_conversation = True
            has_first_draft = bool(item.unsent_drafts) and not item.is_listed
            self.save(item, mark_used=has_first_draft, with_conversation=with_conversation)

    def save(self, item: Item, mark_used: bool = True, with_conversation: bool = True) -> None:
        """Store an item if it is listed. A failure is not raised, but recorded in the item's `save_problem`.

        With `mark_used`, the item becomes the most recently used one, and is listed if it was not.
        """
        with item.storage_lock:
            if mark_used:
                item.updated = time.time()
            if item.is_deleted or not item.is_listed:
                return
            try:
                if item.is_empty:
                    self._unlist(item)
                elif self.store:
                    # After a failed save, the stored conversation may be out of date too.
                    if item.save_problem or not item.stamp:
                        with_conversation = True
                    self.store.save(item, self.get_results_folder(item), with_conversation)
                    self._move_results_to_store(item, self.store)
                item.save_problem = ""
            except UserError as error:
                item.save_problem = str(error)

    def retry_saving(self) -> None:
        """Store the items that could not be stored before, in case there is room now."""
        for item in self.list_in_memory():
            if item.save_problem:
                with suppress(UserError), self._lock_out_other_servers(item):
                    self.save(item, mark_used=False)

    def delete(self, item_id: str, owner: str) -> list[Path]:
        """Stop an item's work and delete it permanently. Return the uploads that it held and no other item holds."""
        item = self._items.get(item_id)
        if item is None or item.owner != owner:
            if self.store:
                self.store.delete(item_id, owner)
            self.retry_saving()
            return []
        item.stop_requested = True
        item.wait_until_idle(_STOP_TIMEOUT_S)
        with item.storage_lock:
            # Delete from the store first, so that a failure there leaves the whole item in place.
            if self.store and item.stamp:
                self.store.delete(item_id, owner)
            item.is_deleted = True
        self._drop_from_memory(item)
        self.retry_saving()
        item_paths = {*item.paths, *item.ever_attached}
        return list(item_paths - self.list_paths_in_use())

    def hand_over(self, owner: str, new_owner: str) -> None:
        """Give all of one owner's items to another, as when a browser first opens the link with the store's secret."""
        if self.store:
            self.store.hand_over(owner, new_owner)
        for item in self.list_in_memory():
            if item.owner == owner:
                item.owner = new_owner

    def expire(self, max_idle_s: float) -> None:
        """Drop items from memory if they have been idle for too long, or if there are too many idle items."""
        idle_items = [item for item in self.list_in_memory() if not (item.content_lock.locked() or item.save_problem)]
        # When there are too many, the unlisted ones go first, and then those that have been idle for longest.
        idle_items.sort(key=lambda item: (item.is_listed, item.last_seen))
        excess_count = len(idle_items) - _MAX_IDLE_ITEMS_IN_MEMORY
        for position, item in enumerate(idle_items):
            idle_s = time.monotonic() - item.last_seen
            if idle_s > max_idle_s or position < excess_count:
                self._drop_from_memory(item)

    def _unlist(self, item: Item) -> None:
        """Take an item off the list and out of the store, as when its only draft has been cleared."""
        if self.store and item.stamp:
            self.store.delete(item.id, item.owner)
        item.updated = None
        item.stamp = ""

    def _move_results_to_store(self, item: Item, store: Store) -> None:
        """Move a batch's results into the data folder, if it ran while it could not be stored."""
        scratch_results = self._scratch_folder / item.id
        if not scratch_results.exists() or item.is_running:
            return
        try:
            shutil.copytree(scratch_results, store.get_results_folder(item.id), dirs_exist_ok=True)
        except OSError as error:
            raise UserError("The batch's results cannot be stored. Make room on the history's disk.") from error
        shutil.rmtree(scratch_results)

    def _drop_from_memory(self, item: Item) -> None:
        with self._items_lock:
            self._items.pop(item.id, None)
        shutil.rmtree(self._scratch_folder / item.id, ignore_errors=True)

    # Sharing the store with other servers.

    @contextmanager
    def _lock_out_other_servers(self, item: Item) -> Iterator[None]:
        """Hold the item's file lock during the block, and first reload the item if another server has written it.

        The lock is reentrant, and all threads of this process share it.
        """
        if self.store is None:
            yield
            return
        with item.storage_lock:
            file_lock = self._file_locks.setdefault(item, self.store.make_file_lock(item.id))
            was_already_held = file_lock.is_locked
            try:
                file_lock.acquire(timeout=_LOCK_TIMEOUT_S)
            except Timeout:
                raise Busy(f"This {item.kind} is in use in another vlmdemo with the same data folder.") from None
            except OSError:
                pass  # The folder cannot be written, which saving will report.
        try:
            if not was_already_held:
                with item.storage_lock, suppress(UserError):
                    self._refresh(item)
            if item.is_deleted:
                raise UserError(f"This {item.kind} has been deleted.")
            yield
        finally:
            with item.storage_lock:
                file_lock.release()
                is_stored = bool(item.stamp) and not item.is_deleted
                if not file_lock.is_locked and not is_stored:
                    self.store.remove_lock_file(item.id)

    def _refresh_if_idle(self, item: Item) -> None:
        """Refresh an item without waiting, unless this server is changing or saving it."""
        if item.content_lock.locked():
            return
        if not item.storage_lock.acquire(blocking=False):
            return
        try:
            with suppress(UserError):  # If the disk cannot be read, the copy in memory is still usable.
                self._refresh(item)
        finally:
            item.storage_lock.release()

    def _refresh(self, item: Item) -> None:
        """Reload or drop an item if another server has changed or deleted it since this server read or wrote it."""
        if self.store is None or not item.stamp:
            return
        if self.store.read_stamp(item.id) == item.stamp:
            return
        stored_item = self._load(item.id, item.owner)
        if item.save_problem:
            # Each version has changes that the other lacks, so keep both.
            self.add(_copy_under_new_id(item))
            item.save_problem = ""
        if stored_item:
            item.replace_content(stored_item)
        else:
            item.is_deleted = True
            self._drop_from_memory(item)

    def _load(self, item_id: str, owner: str) -> Item | None:
        """Read an item from the store. In the copy that is returned, answers that were under way show an error."""
        if self.store is None:
            return None
        item = self.store.load(item_id, owner, partial(self._get_restore_folder, owner), self._find_checkpoint)
        if item is None:
            return None
        cause = _ANSWERED_ELSEWHERE if self._is_locked_by_other_server(item_id) else _SERVER_STOPPED
        if item.conversation.mark_interrupted(cause):
            # Change the revision, so that a page that still shows the answer as under way is redrawn.
            item.state.revision += "-interrupted"
        return item

    def _is_locked_by_other_server(self, item_id: str) -> bool:
        if self.store is None:
            return False
        item = self._items.get(item_id)
        our_lock = self._file_locks.get(item) if item else None
        if our_lock and our_lock.is_locked:
            return False
        try:
            with self.store.make_file_lock(item_id).acquire(timeout=0):
                return False
        except Timeout:
            return True
        except OSError:
            return False


def _has_all_words(item: Item, words: Sequence[str]) -> bool:
    if not words:
        return True
    text = f"{item.conversation_search_text}\n{item.state_search_text}"
    return all(word in text for word in words)


def _copy_under_new_id(item: Item) -> Item:
    """Return a new item with this server's unsaved version of an item, and a name that says so."""
    return Item(
        kind=item.kind,
        owner=item.owner,
        conversation=item.conversation,
        state=item.state,
        files=item.files,
        name=f"{item.title} (this server's copy)",
        updated=item.updated,
        save_problem=item.save_problem,
    )
