"""One browser under one login: whose history it sees, and the files that it has opened."""

import hashlib
import secrets
import threading
import time
from copy import copy
from pathlib import Path
from typing import Any

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.media import Media, Pages, TooManyPages, open_media
from vlmdemo.ui.server.pages import get_current_page

MACHINE_OWNER = ""  # the owner of the history of whoever started the server

_MOST_KEPT = 1000
_FAILURE_KEPT_S = 30  # so that a file that hangs its decoder does not do so again for each event


class Visitor:
    def __init__(self, id: str = "", owner: str = "") -> None:
        self.id, self.owner = id, owner  # the id keeps its caches in the engine apart; the owner, its history
        self.typed_models: list[str] = []  # ids that this visitor typed
        self.tiles_choices: Any = None  # the Tiles tab's choices
        self.seen = time.monotonic()
        self._opened: dict[tuple[Path, Pages], list[Media]] = {}
        self._failed: dict[tuple[Path, Pages], tuple[UserError, float]] = {}
        self._opening = threading.Lock()  # several events ask for a new file at once

    def open_file(self, path: Path, settings: Settings, pages: Pages = None) -> list[Media]:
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

    def has_several_pages(self, path: Path, settings: Settings) -> bool:
        try:
            return len(self.open_file(path, settings)) > 1
        except UserError as error:
            return isinstance(error, TooManyPages)

    def list_opened_media(self) -> list[Media]:
        """All that was attached and has not been deleted, latest first."""
        return [item for media in reversed(list(self._opened.values())) for item in media if item.path.exists()]


class Visitors:
    def __init__(self, secret: str = "", login_is_shared: bool = False) -> None:
        """A browser that presents the `secret` gets the history of the machine's owner. Without one, none does."""
        self.owner_secret, self._login_is_shared = secret, login_is_shared
        self._kept: dict[str, Visitor] = {}

    def get_current(self, token: str) -> Visitor:
        """Return the visitor of the event that is being handled. A tab may outlive its login, so that is read anew."""
        return self.get(token, get_current_page().username)

    def get(self, token: str, username: str | None) -> Visitor:
        """Return a browser's visitor. Its `token` is its own secret, then perhaps a dot and the owner's."""
        own_secret, _, presented = token.partition(".")
        id = hashlib.sha256(repr((username, own_secret)).encode(errors="replace")).hexdigest()
        visitor = self._kept.setdefault(id, Visitor(id, username if username and not self._login_is_shared else id))
        if self.is_owner_secret(presented) and not username:
            visitor.owner = MACHINE_OWNER  # for good, so that its tabs from before it had the secret follow
        visitor.seen = time.monotonic()
        return visitor

    def is_owner_secret(self, text: str) -> bool:
        return bool(self.owner_secret) and secrets.compare_digest(
            text.encode(errors="replace"), self.owner_secret.encode()
        )

    def expire(self, seconds: float) -> None:
        for at, visitor in enumerate(sorted(self._kept.copy().values(), key=lambda each: -each.seen)):
            if at >= _MOST_KEPT or time.monotonic() - visitor.seen > seconds:
                del self._kept[visitor.id]

    def collect_paths(self, but_for_owner: str | None = None) -> set[Path]:
        others = (visitor for visitor in self._kept.copy().values() if visitor.owner != but_for_owner)
        return {media.path for visitor in others for media in visitor.list_opened_media()}
