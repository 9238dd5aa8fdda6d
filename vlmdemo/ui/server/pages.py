"""What the server knows of each open page: whose it is, and what each of its tabs shows.

A *page* is one loading of the app in a browser, which Gradio calls a session. A *tab* is one of the app's own tabs,
such as Chat or Batch. Each but the Tiles tab shows one item of the history, and has a `TabState`.
"""

import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradio.context import LocalContext

from vlmdemo.chat.history.draft import Draft

_MAX_CHANGES_REMEMBERED = 32  # far more than a visitor makes while one event is on its way


@dataclass
class TabState:
    """What one tab of one page shows. Another page may show the same item with other settings and another draft."""

    item_id: str
    controls: dict[str, Any]  # Each control's value, by the control's name.
    model: str  # The model that is chosen in the Chat tab's selector.
    draft: Draft = field(default_factory=Draft)
    is_answering: bool = False  # Whether this tab has asked for an answer, and is being sent its updates.
    redrawn_turns: set[int] = field(default_factory=set)  # The turns that each of those updates redraws.
    loaded_models: set[tuple[str, str]] | None = None  # The id and precision of each that the selector shows as loaded.
    report_revision: str = ""  # It is part of the URL of a batch's report, so changing it reloads the report.
    replaces: str = ""  # The id of a lost item that this one replaces. The browser carries that item's draft over.
    is_drawn: bool = False  # Whether this process has drawn the tab. If not, the URLs of its pictures do not work.


class _Change(NamedTuple):
    control_hash: int
    time_ms: float  # On the page's own clock.


@dataclass
class Page:
    """One loading of the app in a browser."""

    id: str
    username: str | None
    last_seen: float = 0.0  # On the clock of `time.monotonic`.
    tabs: dict[str, TabState] = field(default_factory=dict)  # By the kind of item that the tab shows.
    _changes: deque[_Change] = field(default_factory=lambda: deque(maxlen=_MAX_CHANGES_REMEMBERED))

    def admit_change(self, widget_id: str | None, data: Any) -> bool:
        """Record a widget's event, and return whether it still counts.

        Events can overtake each other on their way. One that sets a control has the control's `name` and a `time`, and
        does not count if a later change of that control has arrived already. A button's event has no `time`.
        """
        time_ms = getattr(data, "time", None)
        if time_ms is None:
            return True
        change = _Change(hash((widget_id, str(data.name))), float(time_ms))
        earlier_arrivals = list(self._changes)  # a copy, since another thread may add to them
        self._changes.append(change)
        return not any(
            other.control_hash == change.control_hash and other.time_ms > change.time_ms for other in earlier_arrivals
        )


class _PageKey(NamedTuple):
    page_id: str
    username: str | None


_pages: dict[_PageKey, Page] = {}
_pages_lock = threading.Lock()


def get_page(page_id: str, username: str | None) -> Page:
    """Return a page's record, and mark it as in use. After a restart or a long pause, the record is a new one."""
    with _pages_lock:
        page = _pages.setdefault(_PageKey(page_id, username), Page(page_id, username))
        page.last_seen = time.monotonic()
    return page


def get_current_page() -> Page:
    """Return the page whose event is being handled. Outside an event, return an anonymous page."""
    request = LocalContext.request.get(None)
    if not request:
        return get_page("", None)
    return get_page(request.session_hash or "", request.username)


def expire(max_idle_s: float) -> None:
    """Forget the pages that have been idle for longer than this."""
    cutoff = time.monotonic() - max_idle_s
    with _pages_lock:
        expired_keys = [key for key, page in _pages.items() if page.last_seen < cutoff]
        for key in expired_keys:
            del _pages[key]
