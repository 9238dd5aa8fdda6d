"""One browser under one login: whose history it sees, and the files that it has opened."""

import hashlib
import threading
import time
from copy import copy
from pathlib import Path
from typing import Any

from gradio.context import LocalContext

from vlmdemo.errors import UserError
from vlmdemo.media import Media, Pages, TooManyPages, open_media
from vlmdemo.settings import Settings
from vlmdemo.ui.server.addresses import current_page

_MOST_KEPT = 1000
_FAILURE_KEPT_S = 30  # so that a file that hangs its decoder does not do so again for each event
_PROXIED = {"forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip"}


class Visitor:
    def __init__(self, id: str = "", owner: str = "") -> None:
        self.id, self.owner = id, owner  # the id keeps its caches in the engine apart; the owner, its history
        self.own_models: list[str] = []  # ids that this visitor typed
        self.tiles: Any = None  # the Tiles tab's choices
        self.seen = time.monotonic()
        self._opened: dict[tuple[Path, Pages], list[Media]] = {}
        self._failed: dict[tuple[Path, Pages], tuple[UserError, float]] = {}
        self._opening = threading.Lock()  # several events ask for a new file at once

    def open(self, path: Path, settings: Settings, pages: Pages = None) -> list[Media]:
        if (key := (path, pages)) not in self._opened:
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

    def has_pages(self, path: Path, settings: Settings) -> bool:
        try:
            return len(self.open(path, settings)) > 1
        except UserError as error:
            return isinstance(error, TooManyPages)

    def opened(self) -> list[Media]:
        """All that was attached and has not been deleted, latest first."""
        return [item for media in reversed(list(self._opened.values())) for item in media if item.path.exists()]


class Visitors:
    def __init__(self, settings: Settings) -> None:
        self._on_loopback, self._kept = settings.on_loopback and settings.history, dict[str, Visitor]()

    def current(self, token: str) -> Visitor:
        """`token` is the browser's own secret. The login is read anew for each event, as a tab may outlive it."""
        request, username = LocalContext.request.get(None), current_page().username
        id = hashlib.sha256(repr((username, token)).encode(errors="replace")).hexdigest()
        # On loopback every browser is this machine's user, unless a proxy brings others in.
        local = self._on_loopback and not (request and _PROXIED & set(map(str.lower, request.headers)))
        visitor = self._kept.setdefault(id, Visitor(id, username or ("" if local else id)))
        visitor.seen = time.monotonic()
        return visitor

    def expire(self, seconds: float) -> None:
        for at, visitor in enumerate(sorted(self._kept.copy().values(), key=lambda each: -each.seen)):
            if at >= _MOST_KEPT or time.monotonic() - visitor.seen > seconds:
                del self._kept[visitor.id]

    def paths(self, but_for_owner: str | None = None) -> set[Path]:
        others = (visitor for visitor in self._kept.copy().values() if visitor.owner != but_for_owner)
        return {media.path for visitor in others for media in visitor.opened()}
