"""What the server knows of each open page: whose it is, and what each of its tabs shows."""

import threading
import time
from dataclasses import dataclass, field
from typing import Any

from gradio.context import LocalContext

from vlmdemo.chat.history.draft import Draft


@dataclass
class TabView:
    """One tab of one page. Another page may show the same item with other settings and another draft."""

    item_id: str
    controls: dict[str, Any]
    model: str  # in the Chat tab's selector
    draft: Draft = field(default_factory=Draft)
    is_answering: bool = False  # it has asked for an answer, whose updates it is being sent
    redrawn_turns: set[int] = field(default_factory=set)  # those that each of these updates holds
    loaded_models: object = None  # those that the selector lists as loaded
    report_revision: str = ""  # part of the address of a batch's report, which loads again when that changes
    replaces: str = ""  # the id of a lost item, whose draft the browser carries over
    is_drawn: bool = False  # by this process, so that the addresses of its pictures are alive


@dataclass
class Page:
    id: str
    username: str | None
    seen: float = 0.0
    tabs: dict[str, TabView] = field(default_factory=dict)  # by the kind of their item


_pages: dict[tuple[str, str | None], Page] = {}
_lock = threading.Lock()


def get_page(id: str, username: str | None) -> Page:
    """Return a page's record, which is new after a restart or a long pause. Asking for it keeps it alive."""
    with _lock:
        page = _pages.setdefault((id, username), Page(id, username))
        page.seen = time.monotonic()
    return page


def get_current_page() -> Page:
    """Return the page whose event is being handled."""
    request = LocalContext.request.get(None)
    return get_page(request.session_hash or "", request.username) if request else get_page("", None)


def expire(seconds: float) -> None:
    """Forget the pages that have been idle for so long."""
    oldest = time.monotonic() - seconds
    with _lock:
        for key in [key for key, page in _pages.items() if page.seen < oldest]:
            del _pages[key]
