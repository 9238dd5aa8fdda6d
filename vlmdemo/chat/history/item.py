"""An item is one entry of the history: a chat, a comparison or a batch, with all that is needed to show it again.

An item starts *unlisted*, in memory only. It is *listed* (shown in the history, and stored) when `History.save`
first marks it as used, as at its first draft or answer. A chat or a comparison that becomes empty is unlisted again.

A *page* here is the app as it is open in one browser tab, and a *control* is one of its fields for a setting.
An item's *owner* is a login, whoever started the server, or else one browser.

Two random tokens tell its versions apart:

- The *revision* changes with its questions, columns or files. It shows whether a browser's page is out of date.
- The *stamp* changes with every write to the database. It shows whether another server has written the item.
"""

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
from vlmdemo.families.request import TASKS, Turn

ItemKind = Literal["chat", "comparison", "batch"]
VoteOutcome = Literal["better", "tie", "all_bad"]

_FREE_TEXT_CONTROLS = ("prompts", "system", "fields")  # A batch's prompts, the system prompt, the fields to extract.
_MAX_TITLE_TEXT_LENGTH = 80
_MAX_EMPTY_DRAFTS = 20
_MAX_REMEMBERED_CHANGES = 100


def _make_revision() -> str:
    return secrets.token_hex(4)


class ItemSummary(NamedTuple):
    """An item's row in the history list."""

    id: str
    kind: ItemKind
    title: str
    updated: float  # When it was last used, as a Unix time.
    size: int = 0  # The bytes that it takes in the data folder.
    is_unsaved: bool = False  # Whether its latest changes could not be stored.


class RoundVote(BaseModel):
    """The vote that ended a blind round, and the answers that it was cast on."""

    outcome: VoteOutcome
    winner: int | None  # The position of the better column.
    turn_count: int
    answers_digest: str  # It shows whether a retry or a change of columns has replaced those answers since.


class Round(BaseModel):
    """The state of a comparison. In a blind round, the columns are anonymous until the user has voted."""

    blind: bool = False  # The position of the Blind switch. It takes effect at a conversation's first message.
    secret: bool = False  # Whether the columns' identities are hidden now.
    result: str = ""  # The sentence that reports the vote.
    vote: RoundVote | None = None
    diff: list[int] = [0, 1]  # The two columns whose answers are compared word by word.


class BatchRun(BaseModel):
    """The outcome of a batch's last run. It is kept until a later run changes the results."""

    total: int = 0  # The number of cells, which are the answers that the batch asks for.
    resumed: int = 0  # How many of those cells an earlier run had already done.
    error: str = ""
    ended: bool = True  # It is stored as False during the run, so it stays False if the server is killed.
    is_judging_unfinished: bool = False  # Whether the run had a judge, and was stopped or failed before its end.
    setup: str = ""  # A digest of the files' names, the columns and the controls. Earlier versions stored none.


class TableChoices(BaseModel):
    """What the user has said about how a batch's table is to be read. `BatchSpec` explains each."""

    roles: dict[str, str] = {}
    label_format: str | None = None
    date_order: Literal["dmy", "mdy"] | None = None


class VerdictChoices(BaseModel):
    """The judge and the reference column that the user has chosen for a batch. `BatchSpec` explains each."""

    judge: str = ""  # A model's id.
    criteria: str = ""
    reference: str = ""  # A column's spec. It stays when that column is removed, and holds again if it comes back.


class State(BaseModel):
    """Everything about an item except its conversation and its files. The history stores it under these names."""

    revision: str = Field(default_factory=_make_revision)
    controls: dict[str, Any] = {}  # Each control's value as it was typed, by the control's name.
    drafts: dict[str, Draft] = {}  # By the draft's id.
    round: Round = Round()  # Only a comparison uses it.
    # One of the page's built-in examples may set the budget. This holds the example's budget and then the user's own,
    # which comes back when the user starts a new conversation.
    example_budget: tuple[str, str] | None = None
    example_model: tuple[str, str] | None = None  # The same, for an example that runs on another model.
    run: BatchRun | None = None
    # By the table's file name, so that they hold for a corrected copy of it, and not for another table.
    table_choices: dict[str, TableChoices] = {}
    verdict_choices: VerdictChoices = VerdictChoices()  # Only a batch uses it.


class _Change(NamedTuple):
    """A record that a page changed an item."""

    previous_revision: str
    page_id: str


@dataclass(eq=False)
class Item:
    """A chat, a comparison or a batch. Change it only inside `History.change_content` or `History.change_state`."""

    kind: ItemKind
    owner: str
    conversation: Conversation  # A batch keeps only its columns and shared options here.
    state: State = field(default_factory=State)
    files: list[Path] = field(default_factory=list)  # A batch's input files.
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    name: str = ""  # The title that the owner gave it, if any.
    updated: float | None = None  # When it was last used, as a Unix time. It is None while the item is unlisted.
    stamp: str = ""  # The stamp that this server last read or wrote. It is empty while the item is not stored.

    # The remaining fields are not stored.

    # This lock is held while the conversation or the files are changed, and for the whole of an answer or a batch.
    content_lock: threading.Lock = field(default_factory=threading.Lock)
    # This lock is held while the item is written to the store or reloaded from it.
    storage_lock: threading.RLock = field(default_factory=threading.RLock)
    is_running: bool = False  # The page sets it when an answer or a batch starts, and `change_content` clears it.
    stop_requested: bool = False  # The loop that runs the answer or the batch polls this.
    save_problem: str = ""  # Why its latest changes are only in memory.
    # Every upload that its drafts have held, so that deleting the item also removes those that were detached.
    ever_attached: set[Path] = field(default_factory=set)
    is_deleted: bool = False
    last_seen: float = field(default_factory=time.monotonic)
    _changes: deque[_Change] = field(default_factory=lambda: deque(maxlen=_MAX_REMEMBERED_CHANGES))

    @property
    def is_listed(self) -> bool:
        """Return whether the history shows this item."""
        return bool(self.updated)

    @property
    def is_empty(self) -> bool:
        """Return whether this is a chat or a comparison with nothing in it that its owner could want back."""
        if self.kind == "batch":
            return False
        return not (self.name or len(self.conversation) or self.unsent_drafts or self._find_first_free_text())

    @property
    def unsent_drafts(self) -> list[Draft]:
        """Return the drafts that are not empty, the latest first."""
        drafts = [draft for draft in self.state.drafts.values() if not draft.is_empty]
        return sorted(drafts, key=lambda draft: draft.version, reverse=True)

    @property
    def paths(self) -> list[Path]:
        """Return the paths of all its files: a batch's inputs, the drafts' attachments and the conversation's media."""
        draft_paths = [path for draft in self.unsent_drafts for path in draft.paths]
        media_paths = [media.path for media in self.conversation.media]
        return [*self.files, *draft_paths, *media_paths]

    @property
    def title(self) -> str:
        """Return the owner's name for it, or else a title made from its first question, its draft or its settings."""
        if self.name:
            return self.name
        if len(self.conversation):
            return make_question_title(self.conversation.get_exchange(0).question)
        drafts = self.unsent_drafts
        if drafts:
            file_names = [attachment.name for attachment in drafts[0].attachments]
            return "Draft: " + _make_title(drafts[0].text, file_names)
        return _make_title(self._find_first_free_text(), [path.name for path in self.files])

    def _find_first_free_text(self) -> str:
        """Return the first prompt, system prompt or list of fields in its controls or columns, or an empty string."""
        texts = [self.state.controls.get(name) for name in _FREE_TEXT_CONTROLS]
        for column in self.conversation.columns:
            texts += column.texts.values()
        for text in texts:
            if text:
                return text
        return ""

    @property
    def conversation_search_text(self) -> str:
        """Return the case-folded text by which a search finds its title, files, models, questions and answers."""
        texts = [self.title]
        texts += [path.name for path in self.files]
        texts += [media.path.name for media in self.conversation.media]
        for column, thread in zip(self.conversation.columns, self.conversation.threads, strict=True):
            texts += [column.model, *column.texts.values()]
            for exchange in thread:
                texts += [exchange.question.text, exchange.answer.text]
                if exchange.request:
                    texts += [exchange.request.model, exchange.request.options.system]
        distinct_texts = dict.fromkeys(texts)
        return "\n".join(distinct_texts).casefold()

    @property
    def state_search_text(self) -> str:
        """Return the case-folded text by which a search finds its controls and drafts."""
        texts = [self.state.controls.get(name) or "" for name in _FREE_TEXT_CONTROLS]
        for draft in self.unsent_drafts:
            texts.append(draft.text)
            texts += [attachment.name for attachment in draft.attachments]
        return "\n".join(texts).casefold()

    def keep_draft(self, draft: Draft) -> None:
        """Keep a draft in place of any earlier version of it, and forget the oldest empty drafts."""
        # Build a new dictionary, since other threads may be reading the present one.
        drafts = self.state.drafts | {draft.id: draft}
        empty_drafts = [candidate for candidate in drafts.values() if candidate.is_empty]
        empty_drafts.sort(key=lambda empty_draft: empty_draft.version, reverse=True)
        for old_draft in empty_drafts[_MAX_EMPTY_DRAFTS:]:
            del drafts[old_draft.id]
        self.state.drafts = drafts
        self.ever_attached.update(draft.paths)

    def record_change(self, page_id: str) -> None:
        """Start a new revision after a change by this page, so that other pages can tell that they are out of date."""
        self._changes.append(_Change(self.state.revision, page_id))
        self.state.revision = _make_revision()

    def has_changes_unseen_by(self, page_id: str, revision: str) -> bool:
        """Return whether anyone but this page has changed the item since the page was shown this revision."""
        if revision == self.state.revision:
            return False
        for change in reversed(list(self._changes)):  # It is copied, since another thread may add to it.
            if change.page_id != page_id:
                return True
            if change.previous_revision == revision:
                return False
        return True  # The revision is older than the changes that are remembered.

    def wait_until_idle(self, timeout_s: float) -> None:
        """Wait until no change, answer or batch is under way in this item, or until the timeout."""
        if self.content_lock.acquire(timeout=timeout_s):
            self.content_lock.release()

    def replace_content(self, stored: "Item") -> None:
        """Replace everything that is stored of this item with the version that another server has written."""
        self.conversation = stored.conversation
        self.state = stored.state
        self.files = stored.files
        self.name = stored.name
        self.updated = stored.updated
        self.stamp = stored.stamp
        self._changes.clear()


def make_question_title(question: Turn) -> str:
    """Return the title of a conversation that begins with this question."""
    task = TASKS.get(question.task or "", "")
    text = ": ".join(part for part in (task, question.text.strip()) if part)
    return _make_title(text, [media.path.name for media in question.media])


def _make_title(text: str, file_names: list[str]) -> str:
    """Return a title such as "What is this? · cat.png and 2 more"."""
    parts = []
    opening = " ".join(text.split())[:_MAX_TITLE_TEXT_LENGTH]
    if opening:
        parts.append(opening)
    distinct_names = list(dict.fromkeys(file_names))
    if len(distinct_names) > 1:
        parts.append(f"{distinct_names[0]} and {len(distinct_names) - 1:,} more")
    elif distinct_names and distinct_names[0]:
        parts.append(distinct_names[0])
    return " · ".join(parts) or "Empty"
