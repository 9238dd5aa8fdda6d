"""One visitor: the chat, the files that they attached, and the state of the other tabs."""

import secrets
import threading
import time
from typing import Any

from vlmdemo.errors import UserError
from vlmdemo.media import Media, open_media
from vlmdemo.settings import Settings
from vlmdemo.ui.thread import Thread

_KEPT_S, _MOST_KEPT = 86_400, 1000


class Session(Thread):
    def __init__(self, model: str) -> None:
        super().__init__()
        self.id, self.model = secrets.token_urlsafe(24), model
        self.tabs: dict[str, Any] = {}  # what the other tabs hold for this visitor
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
