"""One visitor's chat. This, and never what the page displays, is what models are sent."""

import secrets
import threading
import time
from dataclasses import dataclass, field, replace
from typing import Any

from vlmdemo.answer import Attention, Progress
from vlmdemo.conversation import Turn
from vlmdemo.errors import UserError
from vlmdemo.exchange import Exchange
from vlmdemo.media import Media, open_media
from vlmdemo.settings import Settings

_KEPT_S, _MOST_KEPT = 86_400, 1000


@dataclass
class Look:
    """The attention for one token of an answer, or how far it is."""

    token: int
    progress: Progress = field(default_factory=lambda: Progress("Starting"))
    attention: Attention | None = None
    error: str = ""


@dataclass(eq=False)
class Entry(Exchange):
    """An exchange, with how the page shows it."""

    view: str = ""  # the prose, or one of `reply.VIEWS`
    look: Look | None = None
    drawn: tuple[Any, ...] = (None, "")  # its viewers, after what they were drawn from
    replaced: list["Entry"] = field(default_factory=list)  # by a retry or an edit; kept until this has an answer


class Session:
    def __init__(self, model: str) -> None:
        self.id, self.model = secrets.token_urlsafe(24), model
        self.exchanges: list[Entry] = []
        self.own_models: list[str] = []  # ids that this visitor typed
        self.controls: dict[Any, Any] = {}  # as last seen, by component, for a reloaded page
        self.shown_loaded: set[tuple[str, str]] = set()  # the models that the page lists as loaded
        self.stop_asked = False
        self.busy = threading.Lock()  # held while an answer is under way
        self.seen = time.monotonic()
        self._opened: dict[str, list[Media]] = {}

    def __deepcopy__(self, memo: object) -> "Session":
        """Gradio starts each visitor on a copy of the initial state."""
        return Session(self.model)

    def open(self, path: str, settings: Settings) -> list[Media]:
        if path not in self._opened:
            self._opened[path] = open_media(path, settings)
        return self._opened[path]

    def opened(self) -> list[Media]:
        """All that was ever attached, latest first."""
        return [item for media in reversed(self._opened.values()) for item in media]

    def media(self, paths: list[str], settings: Settings) -> tuple[Media, ...]:
        found: list[Media] = []
        for number, path in enumerate(paths, 1):
            try:
                found += self.open(path, settings)
            except UserError as error:
                raise UserError(f"{error} To send without it, remove attachment {number} of {len(paths)}.") from error
        return tuple(found)

    def turns(self) -> tuple[Turn, ...]:
        """Reasoning stays out, and a question that got no answer stays in."""
        turns = []
        for exchange in self.exchanges:
            turns.append(exchange.question)
            if exchange.answer.text:
                turns.append(Turn("assistant", exchange.answer.text))
        return tuple(turns)

    def ask(self, question: Turn) -> None:
        self.exchanges.append(Entry(_checked(question)))

    def ask_again(self, at: int, text: str | None = None) -> None:
        """Replace an exchange and all that follow it."""
        old = self.entry(at)
        question = old.question if text is None else _checked(replace(old.question, text=text))
        self.exchanges[at:] = [Entry(question, replaced=old.replaced or self.exchanges[at:])]

    def settle(self) -> None:
        """After an answer has ended. A retry that brought nothing gives the earlier answer back."""
        last = self.exchanges[-1]
        if last.answer.tokens:
            last.replaced = []
        elif len(last.replaced) == 1 and last.replaced[0].question == last.question and last.replaced[0].answer.tokens:
            self.exchanges[-1] = replace(last.replaced[0], error=last.error and f"The retry failed. {last.error}")
        elif last.error and any(each.answer.tokens for each in last.replaced):
            last.error += " Undo brings back what this edit replaced."

    def undo(self, at: int) -> Turn:
        undone = self.entry(at)
        self.exchanges[at:] = undone.replaced if any(each.answer.tokens for each in undone.replaced) else []
        return undone.question

    def entry(self, at: int) -> Entry:
        if not 0 <= at < len(self.exchanges):
            raise UserError("That message is no longer in the conversation.")
        return self.exchanges[at]


class Sessions:
    """Chats outlive their page, which Gradio reloads whenever the connection drops."""

    def __init__(self) -> None:
        self._kept: dict[str, Session] = {}
        self._lock = threading.Lock()

    def resume(self, id: str, new: Session) -> Session:
        with self._lock:
            recent = sorted(self._kept.values(), key=lambda each: each.seen)[-_MOST_KEPT:]
            self._kept = {each.id: each for each in recent if time.monotonic() - each.seen < _KEPT_S}
            return self._kept.get(id) or self._kept.setdefault(new.id, new)


def _checked(question: Turn) -> Turn:
    if not question.text.strip() and not question.media and not question.task:
        raise UserError("Type a message or attach a file first.")
    return replace(question, text=question.text.strip())
