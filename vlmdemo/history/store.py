"""The history in the data folder: SQLite, each file once under its SHA-256, and a folder for each batch's results."""

import hashlib
import json
import os
import secrets
import shutil
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from vlmdemo.chat.stored import Find, NewerFormat, from_json, to_json
from vlmdemo.errors import UserError, first_line
from vlmdemo.history.item import Item, Summary
from vlmdemo.settings import Settings

VERSION = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS items (
    id TEXT PRIMARY KEY, owner TEXT NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL, title TEXT NOT NULL,
    updated REAL NOT NULL, bytes INTEGER NOT NULL, searchable TEXT NOT NULL, conversation TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS states (
    item TEXT PRIMARY KEY REFERENCES items ON DELETE CASCADE, state TEXT NOT NULL, files TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS files (
    item TEXT NOT NULL REFERENCES items ON DELETE CASCADE, sha256 TEXT NOT NULL, bytes INTEGER NOT NULL,
    PRIMARY KEY (item, sha256));
CREATE INDEX IF NOT EXISTS by_owner ON items (owner, updated);
CREATE INDEX IF NOT EXISTS by_content ON files (sha256);
"""


class Store:
    def __init__(self, settings: Settings) -> None:
        self.folder, self._settings = settings.data_folder / "history", settings
        self._lock = threading.RLock()  # so that no file is removed between its copying and its row
        with self._database() as database:
            database.executescript(f"{_SCHEMA} PRAGMA user_version = {VERSION}")
            for name in ("files", "batches"):
                (self.folder / name).mkdir(exist_ok=True)
            self._remove_unused_files(database)

    def results(self, id: str) -> Path:
        return self.folder / "batches" / id

    def summaries(self, owner: str, words: Sequence[str]) -> list[Summary]:
        """The latest first."""
        found = "".join(" AND instr(searchable, ?)" for _ in words)
        with self._database() as database:
            query = f"SELECT id, kind, title, updated FROM items WHERE owner = ?{found} ORDER BY updated DESC"
            return [Summary(*row) for row in database.execute(query, (owner, *map(_storable, words)))]

    def used_bytes(self, owner: str, but_for: str = "") -> int:
        theirs = "owner = :owner AND id != :id"
        files = f"SELECT DISTINCT sha256, files.bytes FROM files JOIN items ON item = id WHERE {theirs}"
        query = f"SELECT (SELECT total(bytes) FROM ({files})) + total(bytes) FROM items WHERE {theirs}"
        with self._database() as database:
            return int(database.execute(query, {"owner": owner, "id": but_for}).fetchone()[0])

    def larger_than(self, owner: str, size: float) -> list[str]:
        """Their ids, the latest first."""
        own = "bytes + (SELECT total(bytes) FROM files WHERE item = id)"
        query = f"SELECT id FROM items WHERE owner = ? AND {own} > ? ORDER BY updated DESC"
        with self._database() as database:
            return [id for (id,) in database.execute(query, (owner, size))]

    def save(self, item: Item, whole: bool = True) -> None:
        """Without `whole`, only its controls and unsent files, which is quick however long the conversation is."""
        with self._database() as database:
            if item.deleted:
                return
            attached = [(_digest(path, path.stat().st_mtime_ns), path) for path in item.files if path.exists()]
            files = dict(attached) | {media.digest: media.path for media in item.conversation.media}
            sizes = [(item.id, digest, self._keep(path, digest)) for digest, path in files.items()]
            if whole:
                text, results = to_json(item.conversation), self.results(item.id).glob("*")
                size = len(text) + sum(path.stat().st_size for path in results)
                texts = map(_storable, (item.name, item.title, item.searchable))
                database.execute(
                    "INSERT INTO items (name, title, searchable, id, owner, kind, updated, bytes, conversation) "
                    "VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9) ON CONFLICT (id) DO UPDATE SET "
                    "name = ?1, title = ?2, searchable = ?3, updated = ?7, bytes = ?8, conversation = ?9",
                    (*texts, item.id, item.owner, item.kind, item.updated, size, text),
                )
            names = json.dumps([(digest, path.name) for digest, path in attached])
            database.execute("REPLACE INTO states VALUES (?, ?, ?)", (item.id, json.dumps(item.state), names))
            before = database.execute("DELETE FROM files WHERE item = ? RETURNING sha256", (item.id,)).fetchall()
            database.executemany("INSERT INTO files VALUES (?, ?, ?)", sizes)
            database.commit()
            if {digest for (digest,) in before} - files.keys():
                self._remove_unused_files(database)

    def load(self, id: str, owner: str, place: Callable[[str], Path], find: Find) -> Item | None:
        """`place` gives the folder in which the file with a digest is to get its own name again."""
        with self._database() as database:
            query = "SELECT kind, name, updated, conversation, state, files FROM items JOIN states ON item = id"
            row = database.execute(f"{query} WHERE id = ? AND owner = ?", (id, owner)).fetchone()
        if row is None:
            return None

        def restored(digest: str, name: str) -> Path:
            if not (path := place(digest) / name).exists():
                _link_or_copy(self.folder / "files" / digest, path)
            return path

        kind, name, updated, text, state, files = row
        try:
            conversation = from_json(text, lambda file: restored(file.sha256, file.name), self._settings, find)
            paths = [restored(*file) for file in json.loads(files)]
        except NewerFormat as error:
            raise UserError(f"That {kind} {error}") from None
        except (OSError, ValueError, LookupError) as error:
            raise UserError(f"That {kind} is damaged in the data folder ({first_line(error)}).") from error
        last = [thread[-1] for thread in conversation.threads if thread]
        if not any(exchange.answer.finish for exchange in last):  # or some columns were added, and will catch up
            for exchange in last:
                exchange.answer.finish, exchange.error = "error", "The server stopped before it could answer. Retry."
        return Item(kind, owner, conversation, json.loads(state), paths, id, name, updated)

    def delete(self, id: str, owner: str) -> None:
        with self._database() as database:
            if database.execute("DELETE FROM items WHERE id = ? AND owner = ?", (id, owner)).rowcount:
                database.commit()
                shutil.rmtree(self.results(id), ignore_errors=True)
                self._remove_unused_files(database)

    def _keep(self, path: Path, digest: str) -> int:
        if not (kept := self.folder / "files" / digest).exists():
            _link_or_copy(path, kept)
        return kept.stat().st_size

    def _remove_unused_files(self, database: sqlite3.Connection) -> None:
        database.execute("BEGIN IMMEDIATE")  # which keeps out any other vlmdemo that shares the folder
        used = {digest for (digest,) in database.execute("SELECT sha256 FROM files")}
        for path in (self.folder / "files").iterdir():
            if path.name not in used:
                path.unlink(missing_ok=True)

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        """In one transaction, which a kill rolls back."""
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            with self._lock, closing(sqlite3.connect(self.folder / "history.sqlite", 20)) as database, database:
                (version,) = database.execute("PRAGMA user_version").fetchone()
                if version > VERSION:
                    raise UserError(f"The history was stored by a newer vlmdemo (format {version}). Upgrade.")
                # secure_delete overwrites what is deleted.
                database.executescript("PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON; BEGIN IMMEDIATE")
                yield database
        except (OSError, sqlite3.Error) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            raise UserError(
                f"The history cannot be stored or read ({cause}). Set VLMDEMO_DATA_DIR to a writable folder."
            ) from error


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()  # SQLite refuses a lone surrogate


@lru_cache(maxsize=20_000)
def _digest(path: Path, _changed: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _link_or_copy(source: Path, path: Path) -> None:
    """`path` appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):  # across file systems
        os.link(source, path)
        return
    shutil.copyfile(source, partial := path.with_name(f".{secrets.token_hex(8)}"))
    partial.replace(path)
