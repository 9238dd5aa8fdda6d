"""One chat, comparison or batch, with all that the page needs to show it again."""

import secrets
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from vlmdemo.chat.conversation import Conversation
from vlmdemo.chat.history.draft import Draft

ItemKind = Literal["chat", "comparison", "batch"]

_TEXT_CONTROLS = ("prompts", "system", "fields")
_TITLE_LENGTH = 80
_MOST_EMPTY_DRAFTS = 20
_MOST_CHANGES = 100


def _new_revision() -> str:
    return secrets.token_hex(4)


class ItemSummary(NamedTuple):
    id: str
    kind: ItemKind
    title: str
    updated: float
    size: int = 0  # bytes in the data folder
    is_unsaved: bool = False  # its latest changes could not be stored


class Round(BaseModel):
    """What a comparison holds besides its conversation."""

    blind: bool = False  # the switch, which applies from a conversation's first message
    secret: bool = False  # the columns have not been revealed
    result: str = ""  # of the vote
    diff: list[int] = [0, 1]  # the columns whose words are compared


class BatchRun(BaseModel):
    """What a batch's last run left. It stays so until a later run changes the results."""

    total: int = 0  # cells
    resumed: int = 0  # of those, how many an earlier run had done
    error: str = ""
    ended: bool = True


class State(BaseModel):
    """All of an item besides its conversation and its files. The history stores it in this shape."""

    revision: str = Field(default_factory=_new_revision)  # changes with the questions, the columns or the files
    controls: dict[str, Any] = {}  # each control's value as it was typed, by the control's name
    drafts: dict[str, Draft] = {}  # by id
    round: Round = Round()
    example_budget: tuple[str, str] | None = None  # the budget that an example set, and the one before it
    run: BatchRun | None = None


@dataclass(eq=False)
class Item:
    kind: ItemKind
    owner: str
    conversation: Conversation  # a batch has only its columns and shared options here
    state: State = field(default_factory=State)
    files: list[Path] = field(default_factory=list)  # a batch's inputs
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    name: str = ""  # as the owner renamed it
    updated: float | None = None  # None until it is worth listing
    stamp: str = ""  # of the stored copy that it was read from or last wrote; empty if there is none

    # What follows lasts only as long as the process.
    content_lock: threading.Lock = field(default_factory=threading.Lock)
    saving: threading.RLock = field(default_factory=threading.RLock)  # held while it is written or read again
    is_running: bool = False  # an answer or a batch is under way
    stop_requested: bool = False
    save_problem: str = ""  # why its latest changes are in memory only
    ever_attached: set[Path] = field(default_factory=set)  # for Delete, which must also find what was taken back
    deleted: bool = False
    seen: float = field(default_factory=time.monotonic)
    _changes: deque[tuple[str, str]] = field(default_factory=lambda: deque(maxlen=_MOST_CHANGES))

    @property
    def is_empty(self) -> bool:
        """Return whether it is a conversation that holds nothing which its owner could want back."""
        has_content = self.name or len(self.conversation) or self.unsent_drafts or self._prompt_text
        return self.kind != "batch" and not has_content

    @property
    def unsent_drafts(self) -> list[Draft]:
        """Return the drafts that hold something, the latest first."""
        drafts = [draft for draft in self.state.drafts.values() if not draft.is_empty]
        return sorted(drafts, key=lambda draft: -draft.version)

    @property
    def paths(self) -> list[Path]:
        attached = [path for draft in self.unsent_drafts for path in draft.paths]
        return [*self.files, *attached, *(media.path for media in self.conversation.media)]

    @property
    def title(self) -> str:
        if self.name:
            return self.name
        if len(self.conversation):
            first = self.conversation.get_exchange(0).question
            return _make_title(f"{first.task or ''} {first.text}", [media.path.name for media in first.media])
        if self.unsent_drafts:
            draft = self.unsent_drafts[0]
            return "Draft: " + _make_title(draft.text, [attachment.name for attachment in draft.attachments])
        return _make_title(self._prompt_text, [path.name for path in self.files])

    @property
    def _prompt_text(self) -> str:
        """Return the first text that has been written into its settings, such as a system prompt."""
        texts = [self.state.controls.get(name) for name in _TEXT_CONTROLS]
        texts += [text for column in self.conversation.columns for text in column.texts.values()]
        return next(filter(None, texts), "")

    @property
    def searchable(self) -> str:
        """Return the words of the conversation by which a search finds it."""
        texts = [self.title, *(path.name for path in self.files)]
        texts += [media.path.name for media in self.conversation.media]
        for column, thread in zip(self.conversation.columns, self.conversation.threads, strict=True):
            texts += [column.model, *column.texts.values()]
            for exchange in thread:
                texts += [exchange.question.text, exchange.answer.text]
                texts += [exchange.request.model, exchange.request.options.system] if exchange.request else []
        return "\n".join(dict.fromkeys(texts)).casefold()

    @property
    def searchable_state(self) -> str:
        """Return the words of the controls and the drafts by which a search finds it."""
        texts = [self.state.controls.get(name) or "" for name in _TEXT_CONTROLS]
        for draft in self.unsent_drafts:
            texts += [draft.text, *(attachment.name for attachment in draft.attachments)]
        return "\n".join(texts).casefold()

    def keep_draft(self, draft: Draft) -> None:
        """Keep a copy of a draft in place of any earlier version of it."""
        drafts = self.state.drafts | {draft.id: draft}
        empty = sorted((each for each in drafts.values() if each.is_empty), key=lambda each: -each.version)
        for old in empty[_MOST_EMPTY_DRAFTS:]:
            del drafts[old.id]
        self.state.drafts = drafts  # replaced whole, since other threads read it
        self.ever_attached.update(draft.paths)

    def record_change(self, page: str) -> None:
        """Start a new revision, so that other pages can tell that they are out of date."""
        self._changes.append((self.state.revision, page))
        self.state.revision = _new_revision()

    def has_changes_unseen_by(self, page: str, revision: str) -> bool:
        """Return whether anyone else has changed it since a page was shown this revision."""
        if revision == self.state.revision:
            return False
        for replaced_revision, changed_by in reversed(list(self._changes)):
            if changed_by != page:
                return True
            if replaced_revision == revision:
                return False
        return True

    def take_content(self, stored: "Item") -> None:
        """Become what another server has stored under the same id."""
        self.conversation, self.state, self.files = stored.conversation, stored.state, stored.files
        self.name, self.updated, self.stamp = stored.name, stored.updated, stored.stamp
        self._changes.clear()


def _make_title(text: str, file_names: list[str]) -> str:
    names = list(dict.fromkeys(file_names))
    files = f"{names[0]} and {len(names) - 1:,} more" if len(names) > 1 else "".join(names)
    opening = " ".join(text.split())[:_TITLE_LENGTH]
    return " · ".join(filter(None, [opening, files])) or "Empty"
