"""The history on disk. Its folder holds:

- `history.sqlite`, the database;
- `files/` and `staging/`, the attached files (see `FileStore`);
- `orphaned/`, the attached files of an earlier database that was lost, if there are any;
- `batches/ID/`, each batch's results;
- `locks/ID`, a lock file for each item;
- `secret`, the token in the link that the server starts with. A browser that opens that link gets the history of
  whoever started the server.

The database has three tables:

- `items` holds each item's title and conversation. Its column `bytes` estimates the item's size without its
  attachments: the characters of the conversation's JSON, plus the bytes of a batch's results.
- `states` holds each item's controls and drafts, which change often and can be written without the conversation.
  Its column `files` lists a batch's input files.
- `files` has a row for each stored file that an item uses.
"""

import json
import logging
import os
import re
import secrets
import shutil
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock

from vlmdemo.chat.history.files import FileStore, hash_file_cached
from vlmdemo.chat.history.item import Item, ItemSummary, State
from vlmdemo.chat.history.stored_state import FileReference, dump_state, load_state
from vlmdemo.chat.stored.reader import FindCheckpoint, NewerFormat, from_json
from vlmdemo.chat.stored.writer import to_json
from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import format_bytes

_DATABASE_VERSION = 2

_WRITE_LOCK_TIMEOUT_S = 20  # How long to wait for another writer.

_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS items (
    id TEXT PRIMARY KEY, owner TEXT NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL, title TEXT NOT NULL,
    updated REAL NOT NULL, bytes INTEGER NOT NULL, searchable TEXT NOT NULL, conversation TEXT NOT NULL)""",
    """CREATE TABLE IF NOT EXISTS states (
    item TEXT PRIMARY KEY REFERENCES items ON DELETE CASCADE, state TEXT NOT NULL, files TEXT NOT NULL)""",
    """CREATE TABLE IF NOT EXISTS files (
    item TEXT NOT NULL REFERENCES items ON DELETE CASCADE, sha256 TEXT NOT NULL, bytes INTEGER NOT NULL,
    PRIMARY KEY (item, sha256))""",
    "CREATE INDEX IF NOT EXISTS by_owner ON items (owner, updated)",
    "CREATE INDEX IF NOT EXISTS by_content ON files (sha256)",
)

# Version 1 left the models of earlier answers, the system prompt and the draft out of an item's search text.
_ADD_SEARCH_TEXT_TO_VERSION_1 = """
UPDATE items SET searchable = searchable || char(10) || casefold(
    (SELECT group_concat(DISTINCT value) FROM json_tree(conversation) WHERE key IN ('model', 'system')),
    (SELECT json_extract(state, '$.draft') FROM states WHERE item = items.id AND json_valid(state)),
    (SELECT json_extract(state, '$.system') FROM states WHERE item = items.id AND json_valid(state)))
WHERE json_valid(conversation)"""

# These SQL expressions read the JSON in `states.state`. They test it first, so one damaged row cannot fail a query.
# A row from version 1 has no stamp, and neither has a damaged one. Both get a fixed stamp until they are written again.
# Its text does not matter, but it cannot be empty, which would mean that the item is not stored.
_STAMP_SQL = "coalesce(CASE WHEN json_valid(state) THEN json_extract(state, '$.stamp') END, 'version-1')"
_STATE_SEARCH_TEXT_SQL = "coalesce(CASE WHEN json_valid(state) THEN json_extract(state, '$.searchable') END, '')"

# For each column that names stored files: the query that reads it as bytes, and the pattern of a digest in its JSON.
_DIGESTS_IN_JSON = {
    "SELECT CAST(conversation AS BLOB) FROM items": re.compile(rb'"sha256": ?"([0-9a-f]{64})'),
    "SELECT CAST(state AS BLOB) FROM states": re.compile(rb'\["([0-9a-f]{64})'),
    "SELECT CAST(files AS BLOB) FROM states": re.compile(rb'\["([0-9a-f]{64})'),
}

log = logging.getLogger(__name__)


class HistoryFull(UserError):
    """Storing an item would take its owner's history over the size limit."""


class Store:
    """The history's folder. Several servers may share it, so a server holds an item's file lock to write that item.

    A failure of the disk or the database is raised as a UserError.
    """

    def __init__(self, settings: Settings) -> None:
        self.folder = settings.data_folder / "history"
        self._settings = settings
        self._database_path = self.folder / "history.sqlite"
        self._files = FileStore(self.folder)
        try:
            self._create_or_upgrade()
        except UserError:
            if not self._database_path.is_file():
                raise
            # A read-only or full folder is still useful if its database can be read.
            self._check_readable()

    def get_results_folder(self, item_id: str) -> Path:
        return self.folder / "batches" / item_id

    def make_file_lock(self, item_id: str) -> BaseFileLock:
        """Return a lock, not yet acquired, that keeps other servers from writing an item."""
        return FileLock(self.folder / "locks" / item_id, thread_local=False)

    def remove_lock_file(self, item_id: str) -> None:
        """Remove an item's lock file. That is safe only if the item is not stored, so no other server can want it."""
        with suppress(OSError):
            (self.folder / "locks" / item_id).unlink()

    def read_secret(self) -> str:
        """Return the secret that gives a browser the history of whoever started the server. The first call makes it.

        If it cannot be written, the one that is returned is valid until this process ends.
        """
        path = self.folder / "secret"
        new_secret = secrets.token_hex(24)
        # The transaction serves as a lock, so that two servers that start together get the same secret.
        with suppress(OSError, UserError), self._transaction():
            has_secret = path.exists() and path.stat().st_size > 0
            if not has_secret:
                descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
                with os.fdopen(descriptor, "w") as file:
                    file.write(new_secret)
        try:
            return path.read_text(encoding="utf-8").strip() or new_secret
        except OSError:
            return new_secret

    def list_summaries(self, owner: str, words: Sequence[str]) -> list[ItemSummary]:
        """Return a summary of each of an owner's items that holds all these case-folded words, the latest first."""
        search_text = f"searchable || char(10) || {_STATE_SEARCH_TEXT_SQL}"
        word_conditions = f" AND instr({search_text}, ?)" * len(words)
        size = "items.bytes + (SELECT total(files.bytes) FROM files WHERE files.item = items.id)"
        query = (
            f"SELECT id, kind, title, updated, CAST({size} AS INTEGER) FROM items JOIN states ON item = id "
            f"WHERE owner = ?{word_conditions} ORDER BY updated DESC"
        )
        parameters = [owner, *(_replace_lone_surrogates(word) for word in words)]
        with self._connect() as database:
            return [ItemSummary(*row) for row in database.execute(query, parameters)]

    def count_used_bytes(self, owner: str) -> int:
        """Return the bytes that an owner's items take."""
        with self._connect() as database:
            return _sum_owner_bytes(database, owner)

    def read_stamp(self, item_id: str) -> str:
        """Return the stamp of an item's last write, or an empty string if the item is not stored."""
        with self._connect() as database:
            row = database.execute(f"SELECT {_STAMP_SQL} FROM states WHERE item = ?", (item_id,)).fetchone()
        return row[0] if row else ""

    def save(self, item: Item, results_folder: Path, with_conversation: bool = True) -> None:
        """Write an item and its files, and give it a new stamp. Raise HistoryFull if there is no room for it.

        A batch's `results_folder` counts towards its size. Without `with_conversation`, its row in `items` is left as
        it is. The slow work of hashing and copying files is done before the database is locked.
        """
        with _translate_storage_errors():
            state = item.state.model_copy(deep=True)  # A snapshot, since other threads may change the state.
            digests = _hash_inputs_and_attachments(item, state)
            paths_by_digest = {digest: path for path, digest in digests.items()}
            paths_by_digest |= {media.digest: media.path for media in item.conversation.media}
            file_sizes = self._files.measure_sizes(paths_by_digest)
            conversation_json = to_json(item.conversation) if with_conversation else None
            self._check_size_limit(item, file_sizes, conversation_json)
            stored_state = dump_state(item, state, digests)
            input_files = [FileReference(digests[path], path.name) for path in item.files if path in digests]
            with self._files.stage(paths_by_digest) as staged_folder, self._transaction() as database:
                if conversation_json is not None:
                    _write_item_row(database, item, conversation_json, results_folder)
                state_row = (item.id, json.dumps(stored_state), json.dumps(input_files))
                database.execute("REPLACE INTO states VALUES (?, ?, ?)", state_row)
                dropped_digests = _replace_file_rows(database, item.id, file_sizes)
                self._files.commit(paths_by_digest, staged_folder)
        item.stamp = stored_state["stamp"]
        if dropped_digests:
            self._remove_unused_files()

    def load(
        self, item_id: str, owner: str, get_restore_folder: Callable[[str], Path], find_checkpoint: FindCheckpoint
    ) -> Item | None:
        """Read an item, or return None if this owner has none with that id.

        Each of its files is made available under its original name, in the folder that `get_restore_folder` returns
        for its digest.
        """
        query = (
            f"SELECT kind, name, updated, conversation, state, files, {_STAMP_SQL} "
            "FROM items JOIN states ON item = id WHERE id = ? AND owner = ?"
        )
        with self._connect() as database:
            row = database.execute(query, (item_id, owner)).fetchone()
        if row is None:
            return None
        kind, name, updated, conversation_json, state_json, files_json, stamp = row

        def restore_file(digest: str, file_name: str) -> Path:
            return self._files.restore(digest, get_restore_folder(digest) / file_name)

        try:
            conversation = from_json(
                conversation_json, lambda file: restore_file(file.sha256, file.name), self._settings, find_checkpoint
            )
            state, input_paths = load_state(kind, state_json, json.loads(files_json), restore_file)
        except NewerFormat as error:
            raise UserError(error.describe(f"That {kind}")) from None
        except OSError as error:
            raise UserError(f"The files of that {kind} cannot be read ({error.strerror}).") from error
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(f"That {kind} is damaged in the data folder ({first_line(error)}).") from error
        return Item(
            kind=kind,
            owner=owner,
            conversation=conversation,
            state=state,
            files=input_paths,
            id=item_id,
            name=name,
            updated=updated,
            stamp=stamp,
        )

    def delete(self, item_id: str, owner: str) -> None:
        """Delete an owner's item, its results, and each of its files that no other item uses."""
        statement = "DELETE FROM items WHERE id = ? AND owner = ?"
        try:
            with self._transaction() as database:
                deleted_count = database.execute(statement, (item_id, owner)).rowcount
        except UserError:
            # Deleting is how the user makes room on a full disk, where the journal cannot be written.
            with self._transaction(journal_mode="MEMORY") as database:
                deleted_count = database.execute(statement, (item_id, owner)).rowcount
        if deleted_count:
            shutil.rmtree(self.get_results_folder(item_id), ignore_errors=True)
            self.remove_lock_file(item_id)
            self._remove_unused_files()

    def hand_over(self, owner: str, new_owner: str) -> None:
        """Give all of one owner's items to another. Nothing is written if there are none."""
        with self._connect() as database:
            has_items = database.execute("SELECT 1 FROM items WHERE owner = ?", (owner,)).fetchone()
        if has_items:
            with self._transaction() as database:
                database.execute("UPDATE items SET owner = ? WHERE owner = ?", (new_owner, owner))

    def _check_readable(self) -> None:
        """Raise UserError if the database cannot answer a query."""
        self.count_used_bytes(owner="")

    def _create_or_upgrade(self) -> None:
        """Create the folders and the tables, or upgrade those of an earlier version."""
        with _translate_storage_errors():
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
        with self._transaction() as database:
            is_new_database = not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'items'").fetchone()
            for statement in _SCHEMA:
                database.execute(statement)
            if _read_version(database) == 1:
                database.create_function("casefold", -1, _join_and_casefold)  # It takes any number of arguments.
                database.execute(_ADD_SEARCH_TEXT_TO_VERSION_1)
            database.execute(f"PRAGMA user_version = {_DATABASE_VERSION}")
            (self.folder / "batches").mkdir(exist_ok=True)
            (self.folder / "locks").mkdir(exist_ok=True)
            self._files.prepare()
            if is_new_database:
                self._set_aside_orphaned_files()
        self._remove_unused_files()

    def _set_aside_orphaned_files(self) -> None:
        """Move away the files that a lost database left behind, which would otherwise be removed as unused."""
        digests = self._files.list_digests()
        if not digests:
            return
        orphaned_folder = self.folder / "orphaned"
        self._files.move_out(digests, orphaned_folder)
        log.warning("The history's database was missing or empty. Its attachments are now in %s.", orphaned_folder)

    def _check_size_limit(self, item: Item, file_sizes: Mapping[str, int], conversation_json: str | None) -> None:
        """Raise HistoryFull if saving the item would make it grow, and take its owner's history over the limit."""
        owner_has_file = "SELECT 1 FROM files JOIN items ON item = id WHERE sha256 = ? AND owner = ?"
        with self._connect() as database:
            added_bytes = 0
            for digest, size in file_sizes.items():
                if not database.execute(owner_has_file, (digest, item.owner)).fetchone():
                    added_bytes += size
            if conversation_json is not None:
                row = database.execute("SELECT length(conversation) FROM items WHERE id = ?", (item.id,)).fetchone()
                stored_length = row[0] if row else 0
                added_bytes += len(conversation_json) - stored_length
            limit_bytes = self._settings.history_gb * 1e9
            if added_bytes > 0 and _sum_owner_bytes(database, item.owner) + added_bytes > limit_bytes:
                raise HistoryFull(f"The history has no more room within its limit of {format_bytes(limit_bytes)}.")

    def _remove_unused_files(self) -> None:
        """Remove the files that no item uses. If that fails, the next deletion or the next start removes them."""
        with suppress(UserError), self._transaction() as database:
            recorded_digests = {digest for (digest,) in database.execute("SELECT sha256 FROM files")}
            unrecorded_digests = self._files.list_digests() - recorded_digests
            if unrecorded_digests:
                # The `files` table may be damaged, so check the items themselves before removing anything.
                self._files.remove(unrecorded_digests - _find_digests_in_items(database))

    @contextmanager
    def _transaction(self, journal_mode: str = "DELETE") -> Iterator[sqlite3.Connection]:
        """Yield a connection in a write transaction. It locks out every other writer, and a kill rolls it back."""
        # Used as a context, the connection commits if the block succeeds, and rolls back if it raises.
        with self._connect() as database, database:
            database.executescript(
                f"PRAGMA journal_mode = {journal_mode}; "
                "PRAGMA foreign_keys = ON; "
                "PRAGMA secure_delete = ON; "  # This overwrites deleted text in the database's file.
                "BEGIN IMMEDIATE"
            )
            yield database

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        """Yield a new connection. Refuse a database that a newer version of the program has written."""
        with _translate_storage_errors():
            connection = sqlite3.connect(self._database_path, timeout=_WRITE_LOCK_TIMEOUT_S)
            with closing(connection):
                version = _read_version(connection)
                if version > _DATABASE_VERSION:
                    raise UserError(f"The history was stored by a newer vlmdemo (format {version}). Upgrade.")
                yield connection


@contextmanager
def _translate_storage_errors() -> Iterator[None]:
    """Raise an error of the disk or of SQLite as a UserError that says what to do."""
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise UserError(
            f"The history cannot be stored or read ({cause}). "
            "Make room on its disk, or set VLMDEMO_DATA_DIR to a writable folder."
        ) from error


def _read_version(database: sqlite3.Connection) -> int:
    return database.execute("PRAGMA user_version").fetchone()[0]


def _find_digests_in_items(database: sqlite3.Connection) -> set[str]:
    """Return the digests of the files that any item names. The JSON is only searched, since it may be damaged too."""
    digests: set[str] = set()
    for query, pattern in _DIGESTS_IN_JSON.items():
        for (content,) in database.execute(query):
            digests.update(digest.decode() for digest in pattern.findall(content or b""))
    return digests


def _hash_inputs_and_attachments(item: Item, state: State) -> dict[Path, str]:
    """Return the digest of each of a batch's inputs and each of the drafts' attachments that still exists."""
    paths = list(item.files)
    for draft in state.drafts.values():
        paths += draft.paths
    return {path: hash_file_cached(path) for path in paths if path.exists()}


def _write_item_row(database: sqlite3.Connection, item: Item, conversation_json: str, results_folder: Path) -> None:
    """Insert or update an item's row in `items`."""
    size = len(conversation_json)
    for path in results_folder.rglob("*"):
        with suppress(FileNotFoundError):  # A running batch replaces its files.
            size += path.stat().st_size
    row = {
        "id": item.id,
        "owner": item.owner,
        "kind": item.kind,
        "name": _replace_lone_surrogates(item.name),
        "title": _replace_lone_surrogates(item.title),
        "searchable": _replace_lone_surrogates(item.conversation_search_text),
        "updated": item.updated,
        "bytes": size,
        "conversation": conversation_json,
    }
    database.execute(
        "INSERT INTO items (id, owner, kind, name, title, searchable, updated, bytes, conversation) "
        "VALUES (:id, :owner, :kind, :name, :title, :searchable, :updated, :bytes, :conversation) "
        "ON CONFLICT (id) DO UPDATE SET name = :name, title = :title, searchable = :searchable, "
        "updated = :updated, bytes = :bytes, conversation = :conversation",
        row,
    )


def _replace_file_rows(database: sqlite3.Connection, item_id: str, file_sizes: Mapping[str, int]) -> set[str]:
    """Record which files an item uses. Return the digests of those that it used before and no longer does."""
    old_rows = database.execute("DELETE FROM files WHERE item = ? RETURNING sha256", (item_id,)).fetchall()
    new_rows = [(item_id, digest, size) for digest, size in file_sizes.items()]
    database.executemany("INSERT INTO files VALUES (?, ?, ?)", new_rows)
    old_digests = {digest for (digest,) in old_rows}
    return old_digests - file_sizes.keys()


def _sum_owner_bytes(database: sqlite3.Connection, owner: str) -> int:
    """Return the bytes that an owner's items take. A file that several of them use counts once."""
    distinct_files = "SELECT DISTINCT sha256, files.bytes FROM files JOIN items ON item = id WHERE owner = :owner"
    file_bytes = f"SELECT total(bytes) FROM ({distinct_files})"
    query = f"SELECT ({file_bytes}) + total(items.bytes) FROM items WHERE owner = :owner"
    return int(database.execute(query, {"owner": owner}).fetchone()[0])


def _join_and_casefold(*texts: str | None) -> str:
    return "\n".join(text for text in texts if text).casefold()


def _replace_lone_surrogates(text: str) -> str:
    """Return the text with a question mark for each half of a surrogate pair, which SQLite would refuse."""
    return text.encode(errors="replace").decode()
