"""Stores the votes of blind rounds, in an SQLite file in the data folder."""

import json
import secrets
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from typing import Any

from vlmdemo.chat import saved
from vlmdemo.chat.column import Column
from vlmdemo.chat.conversation import Conversation
from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.history.item import VoteOutcome
from vlmdemo.chat.record import get_provenance
from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.options import OPTIONS
from vlmdemo.core.settings import Settings

VERSION = 1  # The version of the database's format.

_SCHEMA = """CREATE TABLE IF NOT EXISTS votes (
    id TEXT PRIMARY KEY, time TEXT NOT NULL, outcome TEXT NOT NULL, winner INTEGER, turns INTEGER NOT NULL,
    columns TEXT NOT NULL)"""
_LOCK_TIMEOUT_S = 20

# These options hold text that the visitor typed, which a vote does not keep.
_TEXT_OPTIONS = [option.stored_name for option in OPTIONS if option.is_text]

# A row of the table, plus "version". Under "columns" is a list with the model and settings of each column.
Vote = dict[str, Any]


class VoteStore:
    """The votes of all of this server's visitors."""

    def __init__(self, settings: Settings) -> None:
        self.folder = settings.data_folder
        self._path = self.folder / "votes.sqlite"
        self._keep_prompts = settings.keep_prompts

    @property
    def has_votes(self) -> bool:
        """Whether anyone has voted. The first vote creates the database, so this need not open it."""
        return self._path.exists()

    def add(self, conversation: Conversation, outcome: VoteOutcome, winner: int | None) -> None:
        """Store a vote. `winner` is the index of a column, in the order in which they were shown.

        The conversation itself is saved too only if the settings say to keep prompts.
        """
        vote_id = secrets.token_hex(8)
        time = datetime.now(UTC).isoformat(timespec="seconds")
        turn_count = len(conversation.threads[0])
        columns = [
            _describe_column(column, last_exchange=thread[-1])
            for column, thread in zip(conversation.columns, conversation.threads, strict=True)
        ]
        with self._open_database() as database:
            row = (vote_id, time, outcome, winner, turn_count, json.dumps(columns))
            database.execute("INSERT INTO votes VALUES (?, ?, ?, ?, ?, ?)", row)
            if self._keep_prompts:
                self._save_conversation(conversation, vote_id)

    def read_all(self) -> Sequence[Vote]:
        """Return every vote, oldest first."""
        if not self._path.exists():
            return []
        with self._open_database() as database:
            rows = database.execute("SELECT * FROM votes ORDER BY rowid").fetchall()
        return [{"version": VERSION, **row, "columns": json.loads(row["columns"])} for row in rows]

    def to_jsonl(self) -> str:
        return "".join(json.dumps(vote) + "\n" for vote in self.read_all())

    def _save_conversation(self, conversation: Conversation, vote_id: str) -> None:
        folder = self.folder / "conversations"
        folder.mkdir(exist_ok=True)
        with (folder / f"{vote_id}{saved.SUFFIX}").open("wb") as file:
            saved.write(conversation, file)

    @contextmanager
    def _open_database(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection, creating the database if need be. The block is one transaction."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            # The connection's own context commits or rolls back, but does not close it.
            with closing(sqlite3.connect(self._path, timeout=_LOCK_TIMEOUT_S)) as database, database:
                database.row_factory = sqlite3.Row
                (version,) = database.execute("PRAGMA user_version").fetchone()
                if version > VERSION:
                    raise UserError(f"The votes were stored by a newer vlmdemo (format {version}). Upgrade.")
                if version == 0:  # The database is new.
                    database.executescript(f"{_SCHEMA}; PRAGMA user_version = {VERSION}")
                yield database
        except (OSError, sqlite3.Error) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            raise UserError(
                f"The votes cannot be stored or read ({cause}). Set VLMDEMO_DATA_DIR to a writable folder."
            ) from error


def _describe_column(column: Column, last_exchange: Exchange) -> dict[str, Any]:
    """Return the model and settings that a vote records of a column. Its prompts are recorded only as a digest."""
    provenance = get_provenance(last_exchange)
    description = {name: value for name, value in provenance.items() if name not in _TEXT_OPTIONS}
    # The provenance leaves out this option, so record whether a closer look took place.
    description["closer"] = last_exchange.answer.closer is not None
    description["prompts"] = column.texts_digest
    return description
