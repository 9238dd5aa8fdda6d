"""One visitor: the chat, the files that they attached, and the state of the other tabs."""

import secrets
import threading
import time
from copy import copy
from pathlib import Path
from typing import Any

from vlmdemo.conversation import Turn
from vlmdemo.engine.checks import check_message
from vlmdemo.errors import UserError
from vlmdemo.media import Media, Pages, TooManyPages, open_media, parse_pages
from vlmdemo.settings import Settings
from vlmdemo.ui.draft import Draft
from vlmdemo.ui.thread import Thread

_MOST_KEPT = 1000
_FAILURE_KEPT_S = 30  # so that a file that hangs its decoder does not do so again for each event


class Session(Thread):
    def __init__(self, model: str) -> None:
        super().__init__()
        self.id, self.model = secrets.token_urlsafe(24), model
        self.tabs: dict[str, Any] = {}  # what the other tabs hold for this visitor
        self.own_models: list[str] = []  # ids that this visitor typed
        self.controls: dict[Any, Any] = {}  # as last seen, by component, for a reloaded page
        self.shown_loaded: set[tuple[str, str]] = set()  # the models that the page lists as loaded
        self.files: set[Path] = set()  # uploads that it holds, besides those that it has opened
        self.stop_asked = False
        self.busy = threading.Lock()  # held while an answer is under way
        self.seen = time.monotonic()
        self._opened: dict[tuple[str, Pages], list[Media]] = {}
        self._failed: dict[tuple[str, Pages], tuple[UserError, float]] = {}
        self._opening = threading.Lock()  # several events ask for a new file at once

    def __deepcopy__(self, memo: object) -> "Session":
        """Gradio starts each visitor on a copy of the initial state."""
        return Session(self.model)

    def open(self, path: str | Path, settings: Settings, pages: Pages = None) -> list[Media]:
        key, self.seen = (str(path), pages), time.monotonic()
        if key not in self._opened:
            with self._opening:
                failure, when = self._failed.get(key, (None, 0.0))
                if failure and time.monotonic() - when < _FAILURE_KEPT_S:
                    raise copy(failure)
                try:
                    self._opened[key] = self._opened.get(key) or open_media(path, settings, pages)
                except UserError as error:
                    self._failed[key] = copy(error), time.monotonic()
                    raise
        return self._opened[key]

    def has_pages(self, path: str, settings: Settings) -> bool:
        try:
            return len(self.open(path, settings)) > 1
        except UserError as error:
            return isinstance(error, TooManyPages)

    def opened(self) -> list[Media]:
        """All that was ever attached, latest first."""
        return [item for media in reversed(list(self._opened.values())) for item in media]

    def question(self, draft: Draft, task: str | None, settings: Settings) -> Turn:
        check_message(draft.text, len(draft.files), settings)
        found, pages = list[Media](), parse_pages(draft.pages)
        for number, path in enumerate(draft.files, 1):
            try:
                found += self.open(path, settings, pages)
            except UserError as error:
                way = f"To send without it, remove attachment {number} of {len(draft.files)}."
                raise UserError(f"{error} {way}") from error
        return Turn("user", draft.text, tuple(found), task or None)


class Sessions:
    """Chats outlive their page, which Gradio reloads whenever the connection drops."""

    def __init__(self) -> None:
        self._kept: dict[str, Session] = {}
        self._lock = threading.Lock()

    def resume(self, id: str, new: Session) -> Session:
        with self._lock:
            session = self._kept.get(id) or self._kept.setdefault(new.id, new)
            session.seen = time.monotonic()
            return session

    def expire(self, seconds: float) -> set[Path]:
        """Forget those that have been idle for so long, and return the files of the others."""
        with self._lock:
            recent = sorted(self._kept.values(), key=lambda each: each.seen)[-_MOST_KEPT:]
            self._kept = {each.id: each for each in recent if time.monotonic() - each.seen < seconds}
            kept = list(self._kept.values())
        return {path for each in kept for path in (*each.files.copy(), *(item.path for item in each.opened()))}
