"""The pulse is a heartbeat request that each open page posts every few seconds.

With it, the page hands in its drafts, and learns whether it is out of date. It is plain HTTP and not a Gradio event,
because a page's Gradio events do not resume once its connection has broken. The browser's half is
parts/status/status.js, which uses the field names that are declared here.
"""

import hashlib
import json
from typing import Any, TypedDict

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

_MAX_BODY_BYTES = 16_000_000
# These limits are far beyond any real use. They only keep one visitor from making an item grow without end.
# A draft that is refused stays in the browser.
_MAX_DRAFTS_PER_ITEM = 50
_MAX_ATTACHMENTS_PER_DRAFT = 5000


class ShownItem(BaseModel):
    """The item that one tab shows."""

    id: str
    revision: str
    busy: bool | None = None  # Whether it shows an answer under way. It is None for a tab with no transcript.


class PulseReport(BaseModel):
    """The body of the request."""

    token: str  # It identifies the browser: see `ui/visitor.py`.
    visitor: str  # The id of the visitor for whom the page was drawn.
    page: str = Field(max_length=64)
    tabs: dict[ItemKind, ShownItem] = {}
    drafts: dict[str, DraftCopy] = Field(default={}, max_length=20)  # The drafts not stored yet, by their item's id.


class PulseReply(TypedDict):
    """The body of the response. The route adds "build" to it."""

    stored: dict[str, int]  # The version of each draft that was stored, by its item's id.
    outdated: list[ItemKind]  # The tabs that must be drawn again.
    listed: dict[str, bool]  # Whether each item that is shown is listed in the history, by its id.
    problem: str  # Why some of the visitor's items cannot be saved, if that is so.


class Pulse:
    """The handler of the pulse. Add `route` to the server."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._history = services.history
        self._build_id = ""  # It is computed at the first request, since the page is not complete until it is served.
        self.route = Route("/pulse", self._handle_request, methods=["POST"])

    def handle_report(self, report: PulseReport, username: str | None) -> PulseReply | None:
        """Store a page's drafts, and say what it has missed. Return None if the browser now has another login."""
        visitor = self._services.visitors.get(report.token, username)
        if visitor.id != report.visitor:
            return None
        page = get_page(report.page, username)
        stored_versions = {}
        for item_id, draft in report.drafts.items():
            was_stored = self._store_draft(item_id, draft, visitor, username)
            if was_stored:
                stored_versions[item_id] = draft.version
        items = {kind: self._find_item(shown.id, visitor) for kind, shown in report.tabs.items()}
        return PulseReply(
            stored=stored_versions,
            outdated=[kind for kind, item in items.items() if _is_outdated(page, report.tabs[kind], item)],
            listed={item.id: item.is_listed for item in items.values() if item},
            problem=describe_save_problem(self._history, visitor.owner),
        )

    async def _handle_request(self, request: Request) -> Response:
        if not await request.app.is_authenticated(request):
            return PlainTextResponse("Log in first.", status_code=401)
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > _MAX_BODY_BYTES:
                    return PlainTextResponse("That draft is too long to be stored.", status_code=413)
            report = PulseReport.model_validate(json.loads(body))
        except (ValueError, RecursionError, ClientDisconnect):
            return PlainTextResponse("That is not a page's report.", status_code=400)
        username = await request.app.get_current_user(request)
        reply = await run_in_threadpool(self.handle_report, report, username)
        if reply is None:
            return PlainTextResponse("That page is another login's.", status_code=401)
        if not self._build_id:
            self._build_id = _compute_build_id(request.app.get_blocks().config)
        return JSONResponse({**reply, "build": self._build_id})

    def _store_draft(self, item_id: str, draft: DraftCopy, visitor: Visitor, username: str | None) -> bool:
        """Keep a copy of a draft in its item, and return whether that worked."""
        item = self._find_item(item_id, visitor)
        if item is None or len(draft.attachments) > _MAX_ATTACHMENTS_PER_DRAFT:
            return False
        replaces_known_draft = any(draft_id in item.state.drafts for draft_id in (draft.id, *draft.absorbed))
        adds_a_draft = not draft.is_empty and not replaces_known_draft
        if adds_a_draft and len(item.unsent_drafts) >= _MAX_DRAFTS_PER_ITEM:
            return False
        try:
            draft_with_paths = locate_files(draft, item, self._services.uploads, username)
            with self._history.change_state(item):
                record_draft(item, draft_with_paths, draft.absorbed)
        except UserError:  # Another server is using the item. The page sends the draft again with its next pulse.
            return False
        return True

    def _find_item(self, item_id: str, visitor: Visitor) -> Item | None:
        """Return a visitor's item, or None if it is gone or cannot be read."""
        try:
            return self._history.get(item_id, visitor.owner)
        except UserError:
            return None


def _is_outdated(page: Page, shown: ShownItem, item: Item | None) -> bool:
    """Return whether a tab of this page must be drawn again."""
    if item is None:
        return True
    tab_state = page.tabs.get(item.kind)
    if tab_state is None or not tab_state.is_drawn:  # The server has restarted, or has forgotten the page.
        return True
    if item.has_changes_unseen_by(page.id, shown.revision):
        return True
    if shown.busy is None or tab_state.is_answering:  # The Batch tab's timer or the answer's stream reports the end.
        return False
    return shown.busy != item.is_running


def _compute_build_id(gradio_config: dict[str, Any]) -> str:
    """Return a hash of how the page's events are wired. A page reloads itself when this changes, as in an upgrade."""
    wiring = [(event["id"], event["targets"], event["inputs"]) for event in gradio_config["dependencies"]]
    return hashlib.sha256(json.dumps(wiring).encode()).hexdigest()[:12]
