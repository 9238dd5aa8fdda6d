"""The route by which an open page hands in its drafts, and learns whether it is out of date.

It is plain HTTP, and none of Gradio's events, since those all stop for good when the connection breaks once.
The browser's half is parts/status/status.js.
"""

import hashlib
import json
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from vlmdemo.chat.history.item import Item, ItemKind
from vlmdemo.core.errors import UserError
from vlmdemo.ui.parts.history.history_dialog import describe_save_problem
from vlmdemo.ui.parts.message_box.drafts import locate_files, record_draft
from vlmdemo.ui.parts.tabs.address import DraftCopy
from vlmdemo.ui.server.pages import Page, get_page
from vlmdemo.ui.services import Services
from vlmdemo.ui.visitor import Visitor

_MOST_BYTES = 16_000_000
# Far beyond any real use, so that one visitor cannot make an item grow without end. The browser keeps what is refused.
_MOST_DRAFTS, _MOST_ATTACHMENTS = 50, 5000


class Shown(BaseModel):
    """What one tab shows."""

    id: str
    revision: str
    busy: bool | None = None  # None where the tab finds out by itself when its work ends


class PulseReport(BaseModel):
    token: str
    visitor: str
    page: str = Field(max_length=64)
    tabs: dict[ItemKind, Shown] = {}
    drafts: dict[str, DraftCopy] = Field(default={}, max_length=20)  # those not stored yet, by their item's id


class Pulse:
    def __init__(self, services: Services) -> None:
        self._services, self._history = services, services.history
        self._build = ""  # named at the first request, since the page's wiring is complete only once it is served
        self.route = Route("/pulse", self._respond, methods=["POST"])

    def answer(self, report: PulseReport, username: str | None) -> dict[str, Any] | None:
        """Store a page's drafts, and say what it has missed. Return None if it is now another login's."""
        visitor = self._services.visitors.get(report.token, username)
        if visitor.id != report.visitor:
            return None
        page = get_page(report.page, username)
        stored = {id: copy.version for id, copy in report.drafts.items() if self._store(id, copy, visitor, username)}
        items = {kind: self._find(shown.id, visitor) for kind, shown in report.tabs.items()}
        return {
            "stored": stored,
            "outdated": [kind for kind, item in items.items() if _is_outdated(page, report.tabs[kind], item)],
            "listed": {item.id: bool(item.updated) for item in items.values() if item},
            "problem": describe_save_problem(self._history, visitor.owner),
        }

    async def _respond(self, request: Request) -> Response:
        if not await request.app.is_authenticated(request):
            return PlainTextResponse("Log in first.", 401)
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > _MOST_BYTES:
                    return PlainTextResponse("That draft is too long to be stored.", 413)
            report = PulseReport.model_validate(json.loads(body))
        except (ValueError, RecursionError, ClientDisconnect):
            return PlainTextResponse("That is not a page's report.", 400)
        answer = await run_in_threadpool(self.answer, report, await request.app.get_current_user(request))
        if answer is None:
            return PlainTextResponse("That page is another login's.", 401)
        self._build = self._build or _name_build(request.app.get_blocks().config)
        return JSONResponse(answer | {"build": self._build})

    def _store(self, id: str, copy: DraftCopy, visitor: Visitor, username: str | None) -> bool:
        """Keep a copy of a draft, and return whether that worked."""
        item = self._find(id, visitor)
        if item is None or len(copy.attachments) > _MOST_ATTACHMENTS:
            return False
        is_new = not copy.is_empty and item.state.drafts.keys().isdisjoint([copy.id, *copy.absorbed])
        if is_new and len(item.unsent_drafts) >= _MOST_DRAFTS:
            return False
        try:
            draft = locate_files(copy, item, self._services.uploads, username)
            with self._history.change_state(item):
                record_draft(item, draft, copy.absorbed)
        except UserError:  # another server has the item, so the page tries again
            return False
        return True

    def _find(self, id: str, visitor: Visitor) -> Item | None:
        with suppress(UserError):
            return self._history.get(id, visitor.owner)
        return None


def _is_outdated(page: Page, shown: Shown, item: Item | None) -> bool:
    view = page.tabs.get(item.kind) if item else None
    if item is None or view is None or not view.is_drawn:
        return True
    if item.has_changes_unseen_by(page.id, shown.revision):
        return True
    return shown.busy is not None and shown.busy != item.is_running and not view.is_answering


def _name_build(config: dict[str, Any]) -> str:
    """Return a name for the page's wiring. A page that was loaded under another must be loaded again."""
    wiring = [(event["id"], event["targets"], event["inputs"]) for event in config["dependencies"]]
    return hashlib.sha256(json.dumps(wiring).encode()).hexdigest()[:12]
