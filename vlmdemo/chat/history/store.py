"""The history in the data folder: SQLite, the files that its items hold, and a folder for each batch's results."""

import json
import os
import secrets
import shutil
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock

from vlmdemo.chat.history.files import FileStore, digest_of
from vlmdemo.chat.history.item import Item, ItemSummary
from vlmdemo.chat.history.stored_state import dump_state, load_state
from vlmdemo.chat.stored.reader import FindCheckpoint, NewerFormat, from_json
from vlmdemo.chat.stored.writer import to_json
from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import show_bytes

VERSION = 2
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
# Version 1 could not be searched by the models that answered earlier, the system prompt or the draft.
_INDEX_VERSION_1 = """
UPDATE items SET searchable = searchable || char(10) || casefold(
    (SELECT group_concat(DISTINCT value) FROM json_tree(conversation) WHERE key IN ('model', 'system')),
    (SELECT json_extract(state, '$.draft') FROM states WHERE item = items.id AND json_valid(state)),
    (SELECT json_extract(state, '$.system') FROM states WHERE item = items.id AND json_valid(state)))
WHERE json_valid(conversation)"""
_STATE_FIELD = "CASE WHEN json_valid(state) THEN json_extract(state, '$.{}') END"
_STAMP = f"coalesce({_STATE_FIELD.format('stamp')}, 'version-1')"
_WAIT_S = 20  # for another writer


class HistoryFull(UserError):
    """Storing this would take its owner's history over the limit."""


class Store:
    """Several servers may share it. One that writes an item holds that item's `lock`."""

    def __init__(self, settings: Settings) -> None:
        self.folder = settings.data_folder / "history"
        self._settings = settings
        self._path = self.folder / "history.sqlite"
        self._files = FileStore(self.folder)
        try:
            self._prepare()
        except UserError:
            if not self._path.is_file():
                raise
            self.count_used_bytes(
                ""
            )  # A folder that is read-only or full still serves, provided that this can read it.

    def get_results_folder(self, id: str) -> Path:
        return self.folder / "batches" / id

    def lock(self, id: str) -> BaseFileLock:
        """Return the lock that keeps other servers from writing an item."""
        return FileLock(self.folder / "locks" / id, thread_local=False)

    def remove_lock(self, id: str) -> None:
        """Remove the lock's file of an item that is not stored, and that no other server can therefore want."""
        with suppress(OSError):
            (self.folder / "locks" / id).unlink()

    def read_secret(self) -> str:
        """Return the secret that gives a browser the history of this folder's owner. The first call makes it."""
        path, secret = self.folder / "secret", secrets.token_hex(24)
        # Where it cannot be kept, it serves until this process ends.
        with suppress(OSError, UserError), self._transaction():
            if not (path.exists() and path.stat().st_size):
                with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
                    file.write(secret)
        with suppress(OSError):
            return path.read_text(encoding="utf-8").strip() or secret
        return secret

    def list_summaries(self, owner: str, words: Sequence[str]) -> list[ItemSummary]:
        """List an owner's items that hold all these words, the latest first."""
        text = f"searchable || char(10) || coalesce({_STATE_FIELD.format('searchable')}, '')"
        conditions = "".join(f" AND instr({text}, ?)" for _ in words)
        size = "bytes + (SELECT total(bytes) FROM files WHERE item = id)"
        query = (
            f"SELECT id, kind, title, updated, CAST({size} AS INTEGER) FROM items JOIN states ON item = id "
            f"WHERE owner = ?{conditions} ORDER BY updated DESC"
        )
        with self._connect() as database:
            return [ItemSummary(*row) for row in database.execute(query, (owner, *map(_make_storable, words)))]

    def count_used_bytes(self, owner: str) -> int:
        with self._connect() as database:
            return _add_up(database, owner)

    def read_stamp(self, id: str) -> str:
        """Return what tells an item's last write from any other, or nothing if it is not stored."""
        with self._connect() as database:
            row = database.execute(f"SELECT {_STAMP} FROM states WHERE item = ?", (id,)).fetchone()
        return row[0] if row else ""

    def save(self, item: Item, results: Path, whole: bool = True) -> None:
        """Write an item, whose results lie in `results`. Without `whole`, its conversation stays as it is stored."""
        with _explain_errors():
            state = item.state.model_copy(deep=True)
            unsent = [*item.files, *(path for draft in state.drafts.values() for path in draft.paths)]
            digests = {path: digest_of(path) for path in unsent if path.exists()}
            files = {digest: path for path, digest in digests.items()}
            files |= {media.digest: media.path for media in item.conversation.media}
            sizes = self._files.measure(files)
            conversation = to_json(item.conversation) if whole else None
            self._check_room(item, sizes, conversation)
            stored_state = dump_state(item, state, digests)
            inputs = [(digests[path], path.name) for path in item.files if path in digests]
            with self._files.stage(files) as staged, self._transaction() as database:
                if conversation is not None:
                    _write_item(database, item, conversation, results)
                row = item.id, json.dumps(stored_state), json.dumps(inputs)
                database.execute("REPLACE INTO states VALUES (?, ?, ?)", row)
                dropped = _list_files(database, item.id, sizes)
                self._files.keep(files, staged)
        item.stamp = stored_state["stamp"]
        if dropped:
            self._remove_unused_files()

    def load(self, id: str, owner: str, place: Callable[[str], Path], find: FindCheckpoint) -> Item | None:
        """Read an item. `place` gives the folder in which the file with a digest is to get its own name again."""
        query = f"SELECT kind, name, updated, conversation, state, files, {_STAMP} FROM items JOIN states ON item = id"
        with self._connect() as database:
            row = database.execute(f"{query} WHERE id = ? AND owner = ?", (id, owner)).fetchone()
        if row is None:
            return None

        def restore(digest: str, name: str) -> Path:
            return self._files.restore(digest, place(digest) / name)

        kind, name, updated, text, stored_state, files, stamp = row
        try:
            conversation = from_json(text, lambda file: restore(file.sha256, file.name), self._settings, find)
            state, inputs = load_state(kind, stored_state, json.loads(files), restore)
        except NewerFormat as error:
            raise UserError(f"That {kind} {error}") from None
        except OSError as error:
            raise UserError(f"The files of that {kind} cannot be read ({error.strerror}).") from error
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(f"That {kind} is damaged in the data folder ({first_line(error)}).") from error
        return Item(kind, owner, conversation, state, inputs, id, name, updated, stamp)

    def delete(self, id: str, owner: str) -> None:
        statement = "DELETE FROM items WHERE id = ? AND owner = ?"
        try:
            with self._transaction() as database:
                was_there = database.execute(statement, (id, owner)).rowcount
        except UserError:
            # Deleting is how a full disk gets room again, and the journal would need some of it first.
            with self._transaction(journal="MEMORY") as database:
                was_there = database.execute(statement, (id, owner)).rowcount
        if was_there:
            shutil.rmtree(self.get_results_folder(id), ignore_errors=True)
            self.remove_lock(id)
            self._remove_unused_files()

    def hand_over(self, owner: str, new_owner: str) -> None:
        with self._connect() as database:
            has_items = database.execute("SELECT 1 FROM items WHERE owner = ?", (owner,)).fetchone()
        if has_items:
            with self._transaction() as database:
                database.execute("UPDATE items SET owner = ? WHERE owner = ?", (new_owner, owner))

    def _prepare(self) -> None:
        """Make the folder and the tables, or upgrade those of an earlier version."""
        with _explain_errors():
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
        with self._transaction() as database:
            for statement in _SCHEMA:
                database.execute(statement)
            if database.execute("PRAGMA user_version").fetchone() == (1,):
                database.create_function("casefold", -1, lambda *texts: "\n".join(filter(None, texts)).casefold())
                database.execute(_INDEX_VERSION_1)
            database.execute(f"PRAGMA user_version = {VERSION}")
            for name in ("batches", "locks"):
                (self.folder / name).mkdir(exist_ok=True)
            self._files.prepare()
        self._remove_unused_files()

    def _check_room(self, item: Item, sizes: Mapping[str, int], conversation: str | None) -> None:
        """Raise HistoryFull if the item would grow, and take its owner's history over the limit."""
        owned = "SELECT 1 FROM files JOIN items ON item = id WHERE sha256 = ? AND owner = ?"
        with self._connect() as database:
            new = [digest for digest in sizes if not database.execute(owned, (digest, item.owner)).fetchone()]
            growth = sum(sizes[digest] for digest in new)
            if conversation is not None:
                row = database.execute("SELECT length(conversation) FROM items WHERE id = ?", (item.id,)).fetchone()
                growth += len(conversation) - (row[0] if row else 0)
            limit = self._settings.history_gb * 1e9
            if growth > 0 and _add_up(database, item.owner) + growth > limit:
                raise HistoryFull(f"The history has no more room within its limit of {show_bytes(limit)}.")

    def _remove_unused_files(self) -> None:
        # What is left now goes with the next deletion or start.
        with suppress(UserError), self._transaction() as database:
            self._files.remove_all_but({digest for (digest,) in database.execute("SELECT sha256 FROM files")})

    @contextmanager
    def _transaction(self, journal: str = "DELETE") -> Iterator[sqlite3.Connection]:
        """Write in one transaction, which keeps out every other writer, and which a kill rolls back."""
        with self._connect() as database, database:
            # secure_delete overwrites what is deleted.
            database.executescript(
                f"PRAGMA journal_mode = {journal}; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON; BEGIN IMMEDIATE"
            )
            yield database

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        with _explain_errors(), closing(sqlite3.connect(self._path, _WAIT_S)) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > VERSION:
                raise UserError(f"The history was stored by a newer vlmdemo (format {version}). Upgrade.")
            yield database


@contextmanager
def _explain_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise UserError(
            f"The history cannot be stored or read ({cause}). "
            "Make room on its disk, or set VLMDEMO_DATA_DIR to a writable folder."
        ) from error


def _write_item(database: sqlite3.Connection, item: Item, conversation: str, results: Path) -> None:
    size = len(conversation)
    for path in results.glob("*"):
        with suppress(FileNotFoundError):  # a batch that is running replaces its files
            size += path.stat().st_size
    texts = map(_make_storable, (item.name, item.title, item.searchable))
    database.execute(
        "INSERT INTO items (name, title, searchable, id, owner, kind, updated, bytes, conversation) "
        "VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9) ON CONFLICT (id) DO UPDATE SET "
        "name = ?1, title = ?2, searchable = ?3, updated = ?7, bytes = ?8, conversation = ?9",
        (*texts, item.id, item.owner, item.kind, item.updated, size, conversation),
    )


def _list_files(database: sqlite3.Connection, id: str, sizes: Mapping[str, int]) -> set[str]:
    """Record which files an item holds. Return the digests of those that it held before and no longer does."""
    before = database.execute("DELETE FROM files WHERE item = ? RETURNING sha256", (id,)).fetchall()
    database.executemany("INSERT INTO files VALUES (?, ?, ?)", [(id, digest, size) for digest, size in sizes.items()])
    return {digest for (digest,) in before} - sizes.keys()


def _add_up(database: sqlite3.Connection, owner: str) -> int:
    """Return the bytes that an owner's items take. A file that several of them hold counts once."""
    files = "SELECT DISTINCT sha256, files.bytes FROM files JOIN items ON item = id WHERE owner = :owner"
    query = f"SELECT (SELECT total(bytes) FROM ({files})) + total(bytes) FROM items WHERE owner = :owner"
    return int(database.execute(query, {"owner": owner}).fetchone()[0])


def _make_storable(text: str) -> str:
    return text.encode(errors="replace").decode()  # SQLite refuses a lone surrogate
