"""Blind votes, in SQLite in the data folder."""

import json
import secrets
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from typing import Any, Literal

from vlmdemo.chat import saved
from vlmdemo.chat.conversation import Conversation
from vlmdemo.chat.record import get_provenance
from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.options import OPTIONS
from vlmdemo.core.settings import Settings

VERSION = 1
_SCHEMA = """CREATE TABLE IF NOT EXISTS votes (
    id TEXT PRIMARY KEY, time TEXT NOT NULL, outcome TEXT NOT NULL, winner INTEGER, turns INTEGER NOT NULL,
    columns TEXT NOT NULL)"""

_VISITORS_TEXT = [option.stored_name for option in OPTIONS if option.is_text]

Outcome = Literal["better", "tie", "all_bad"]
Vote = dict[str, Any]


class VoteStore:
    def __init__(self, settings: Settings) -> None:
        self.folder = settings.data_folder
        self._path, self._keep_prompts = self.folder / "votes.sqlite", settings.keep_prompts

    def add(self, conversation: Conversation, outcome: Outcome, winner: int | None) -> None:
        """`winner` is a column's number, in the order that they were shown."""
        id, time = secrets.token_hex(8), datetime.now(UTC).isoformat(timespec="seconds")
        columns = [
            {name: value for name, value in get_provenance(thread[-1]).items() if name not in _VISITORS_TEXT}
            | {"closer": thread[-1].answer.closer is not None, "prompts": column.texts_digest}
            for column, thread in zip(conversation.columns, conversation.threads, strict=True)
        ]
        with self._database() as database:
            row = id, time, outcome, winner, len(conversation.threads[0]), json.dumps(columns)
            database.execute("INSERT INTO votes VALUES (?, ?, ?, ?, ?, ?)", row)
            if self._keep_prompts:
                (self.folder / "conversations").mkdir(exist_ok=True)
                with (self.folder / "conversations" / f"{id}{saved.SUFFIX}").open("wb") as file:
                    saved.write(conversation, file)

    def read_all(self) -> Sequence[Vote]:
        if not self._path.exists():
            return []
        with self._database() as database:
            rows = database.execute("SELECT * FROM votes ORDER BY rowid").fetchall()
        return [{"version": VERSION, **row, "columns": json.loads(row["columns"])} for row in rows]

    def to_jsonl(self) -> str:
        return "".join(json.dumps(vote) + "\n" for vote in self.read_all())

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path, timeout=20)) as database, database:
                database.row_factory = sqlite3.Row
                (version,) = database.execute("PRAGMA user_version").fetchone()
                if version > VERSION:
                    raise UserError(f"The votes were stored by a newer vlmdemo (format {version}). Upgrade.")
                if not version:
                    database.executescript(f"{_SCHEMA}; PRAGMA user_version = {VERSION}")
                yield database
        except (OSError, sqlite3.Error) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            raise UserError(
                f"The votes cannot be stored or read ({cause}). Set VLMDEMO_DATA_DIR to a writable folder."
            ) from error
