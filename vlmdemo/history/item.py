"""One chat, comparison or batch, with all that the page needs to show it again."""

import secrets
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from vlmdemo.chat.conversation import Conversation

Kind = Literal["chat", "comparison", "batch"]

_TITLE_LENGTH = 80


class Summary(NamedTuple):
    id: str
    kind: Kind
    title: str
    updated: float


@dataclass(eq=False)
class Item:
    kind: Kind
    owner: str
    conversation: Conversation  # a batch has only its columns and shared options here
    state: dict[str, Any] = field(default_factory=dict)  # JSON: each control as it was typed, and the tab's own facts
    files: list[Path] = field(default_factory=list)  # attached and not yet sent, or a batch's inputs
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    name: str = ""  # as the owner renamed it
    updated: float | None = None  # None until it is worth listing

    # What follows lasts only as long as the process.
    busy: threading.Lock = field(default_factory=threading.Lock)  # held while it is changed or answered
    ever_attached: set[Path] = field(default_factory=set)  # for Delete, which must also find what was taken back
    stop_asked: bool = False
    deleted: bool = False
    revision: str = field(default_factory=lambda: secrets.token_hex(4))  # changes with its questions or columns
    seen: float = field(default_factory=time.monotonic)

    @property
    def paths(self) -> list[Path]:
        return [*self.files, *(item.path for item in self.conversation.media)]

    @property
    def title(self) -> str:
        first = self.conversation.questions[:1]
        text = " ".join(filter(None, [first[0].task, first[0].text])) if first else self.state.get("prompts") or ""
        names = list(dict.fromkeys(path.name for path in ([m.path for m in first[0].media] if first else self.files)))
        files = f"{names[0]} and {len(names) - 1:,} more" if len(names) > 1 else "".join(names)
        return self.name or " · ".join(filter(None, [" ".join(text.split())[:_TITLE_LENGTH], files])) or "Empty"

    @property
    def searchable(self) -> str:
        exchanges = [exchange for thread in self.conversation.threads for exchange in thread]
        texts = [self.title, self.state.get("prompts") or "", *(path.name for path in self.paths)]
        texts += [column.model for column in self.conversation.columns]
        texts += [text for each in exchanges for text in (each.question.text, each.answer.text)]
        return "\n".join(dict.fromkeys(texts)).casefold()
