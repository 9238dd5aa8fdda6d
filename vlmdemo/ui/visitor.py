"""Who is using the page: whose history a browser sees, and which files it has opened.

A visitor is one browser under one login. The browser identifies itself by a token: a random secret of its own, which
may be followed by a dot and the owner's secret. The owner's secret is in the URL that vlmdemo prints when it starts,
and opens the history of whoever started the server. Nothing but the token and the login decides whose history a
browser sees. In particular, the request's headers do not.
"""

import hashlib
import secrets
import threading
import time
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.media import Media, Pages, TooManyPages, open_media
from vlmdemo.ui.server.pages import get_current_page

MACHINE_OWNER = ""  # the name under which the history of whoever started the server is kept

_MAX_VISITORS = 1000
# A failure to open a file is remembered, so that a file that hangs its decoder does not do so again for each event.
_REMEMBER_FAILURE_S = 30


class _Failure(NamedTuple):
    """Why a file could not be opened, and when."""

    error: UserError
    failed_at: float


class Visitor:
    """One browser under one login."""

    def __init__(self, id: str = "", owner: str = MACHINE_OWNER) -> None:
        self.id = id  # keeps this visitor's caches in the engine apart from those of others
        self.owner = owner  # whose history this visitor sees: a login, `MACHINE_OWNER`, or the visitor's own id
        self.typed_models: list[str] = []  # the ids of models that are not listed, but that this visitor has named
        self.tiles_choices: Any = None  # a `TilesChoices`, once the Tiles tab has been used
        self.last_seen = time.monotonic()
        self._opened_files: dict[tuple[Path, Pages], list[Media]] = {}
        self._failures: dict[tuple[Path, Pages], _Failure] = {}
        self._open_lock = threading.Lock()  # several events ask for a new file at once

    def open_file(self, path: Path, settings: Settings, pages: Pages = None) -> list[Media]:
        """Return a file's pictures, pages or clip. The file is opened only the first time."""
        key = (path, pages)
        if key in self._opened_files:
            return self._opened_files[key]
        with self._open_lock:
            failure = self._failures.get(key)
            if failure and time.monotonic() - failure.failed_at < _REMEMBER_FAILURE_S:
                raise copy(failure.error)
            if key not in self._opened_files:  # another event may have opened it while this one waited
                try:
                    self._opened_files[key] = open_media(path, settings, pages)
                except UserError as error:
                    self._failures[key] = _Failure(copy(error), time.monotonic())
                    raise
        return self._opened_files[key]

    def has_several_pages(self, path: Path, settings: Settings) -> bool:
        """Return whether a file has pages to choose from. One that cannot be read has none."""
        try:
            return len(self.open_file(path, settings)) > 1
        except TooManyPages:
            return True
        except UserError:
            return False

    def list_opened_media(self) -> list[Media]:
        """Return all that this visitor has opened and that has not been deleted since, the latest file first."""
        files = list(self._opened_files.values())
        return [media for file in reversed(files) for media in file if media.path.exists()]


class Visitors:
    """The visitors that the server has seen lately."""

    def __init__(self, owner_secret: str = "", login_is_shared: bool = False) -> None:
        """If `owner_secret` is empty, no browser gets the history of the machine's owner.

        With `login_is_shared`, many people use one login, so each browser has a history of its own.
        """
        self.owner_secret = owner_secret
        self._login_is_shared = login_is_shared
        self._by_id: dict[str, Visitor] = {}

    def get_current(self, token: str) -> Visitor:
        """Return the visitor whose event is being handled.

        The login is read anew for each event, since a page may stay open after its login has ended.
        """
        return self.get(token, get_current_page().username)

    def get(self, token: str, username: str | None) -> Visitor:
        """Return the visitor for a browser's token and login, and create it if it is new."""
        browser_secret, _, offered_secret = token.partition(".")
        identity = repr((username, browser_secret))
        visitor_id = hashlib.sha256(identity.encode(errors="replace")).hexdigest()
        owner = username if username and not self._login_is_shared else visitor_id
        visitor = self._by_id.setdefault(visitor_id, Visitor(visitor_id, owner))
        if self.is_owner_secret(offered_secret) and not username:
            # This lasts, so that it also holds for the pages that the browser opened before it had the secret.
            visitor.owner = MACHINE_OWNER
        visitor.last_seen = time.monotonic()
        return visitor

    def is_owner_secret(self, text: str) -> bool:
        if not self.owner_secret:
            return False
        return secrets.compare_digest(text.encode(errors="replace"), self.owner_secret.encode())

    def expire(self, max_idle_s: float) -> None:
        """Forget the visitors that have been idle for too long, and the idlest ones if there are too many."""
        latest_first = sorted(self._by_id.copy().values(), key=lambda visitor: visitor.last_seen, reverse=True)
        for rank, visitor in enumerate(latest_first):
            idle_s = time.monotonic() - visitor.last_seen
            if rank >= _MAX_VISITORS or idle_s > max_idle_s:
                del self._by_id[visitor.id]

    def collect_paths(self, except_owner: str | None = None) -> set[Path]:
        """Return the files that visitors have opened, leaving out the visitors who see one owner's history."""
        visitors = [visitor for visitor in self._by_id.copy().values() if visitor.owner != except_owner]
        return {media.path for visitor in visitors for media in visitor.list_opened_media()}
