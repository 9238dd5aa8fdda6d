"""The routes of `vlmdemo open`. Each needs the token in the printed address, which other users of the machine lack."""

import hashlib
import json
import os
import secrets
import shlex
from collections.abc import Awaitable, Callable
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.evals.batches.storage.results import REPORT_HTML, RESULTS_JSONL, ResultsFolder
from vlmdemo.ui.assets import ICON, UI_FOLDER
from vlmdemo.ui.batch.downloads import list_downloads, render_links, write_download
from vlmdemo.ui.batch.grading import store_changes
from vlmdemo.ui.opened.folder import check_folder
from vlmdemo.ui.server.access import NoOtherSites
from vlmdemo.ui.server.downloads import respond_with_download
from vlmdemo.views.viewer_html import join_files, read_viewer_style

_Handler = Callable[[Request], Awaitable[Response]]

# In load order. opened.js stands in for what Gradio gives a widget's script.
_SCRIPTS = ("static/session.js", "opened/opened.js", "batch/grading.js")
STYLES = ("opened/opened.css",)
_HEADERS = {"Cache-Control": "no-store", "Referrer-Policy": "no-referrer", "X-Content-Type-Options": "nosniff"}
_WRONG_TOKEN_MESSAGE = "Open the whole address that `vlmdemo open` printed. It is a new one at each start."


class OpenedBatch:
    """Serves one results folder. `app` is the ASGI application, and `token` the secret that its addresses need."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # The browser keeps unsaved grades under this id, so that they never reach a folder that is opened later.
        self._id = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:24]
        self.token = secrets.token_hex(24)
        routes = [
            Route("/", self._guard(self._send_page)),
            Route("/icon.svg", lambda _request: Response(ICON.read_bytes(), media_type="image/svg+xml")),
            Route("/files/{name}", self._guard(self._send_file)),
            Route("/events/grade", self._guard(self._handle_event), methods=["POST"]),
        ]
        # The default settings are those of a private server, whatever the user has set for `vlmdemo serve`.
        self.app = Starlette(routes=routes, middleware=[Middleware(NoOtherSites, Settings(host="127.0.0.1"))])

    def _guard(self, handler: _Handler) -> _Handler:
        """Return a handler that first checks the token, and that shows a UserError as plain text."""

        async def respond(request: Request) -> Response:
            offered = request.query_params.get("token", "")
            if not secrets.compare_digest(offered.encode(), self.token.encode()):
                return PlainTextResponse(_WRONG_TOKEN_MESSAGE, status_code=403)
            try:
                response = await handler(request)
            except UserError as error:
                response = PlainTextResponse(str(error).encode(errors="replace"), status_code=409)
            response.headers.update(_HEADERS)
            return response

        return respond

    async def _send_page(self, _request: Request) -> Response:
        await run_in_threadpool(check_folder, self._folder)  # A run may have begun since the start.
        query = f"?token={self.token}"
        urls = {name: f"files/{name}{query}" for name in list_downloads(self._folder)}
        template = Path(__file__).with_name("opened.html").read_text(encoding="utf-8")
        page = template.format(
            folder=escape(str(self._folder)),
            out=escape(shlex.quote(str(self._folder))),
            batch=self._id,
            links=render_links(urls),
            report=f"files/{REPORT_HTML}{query}",
            relay=(UI_FOLDER / "batch" / "grading.html").read_text(encoding="utf-8"),
            style=read_viewer_style() + join_files(UI_FOLDER, STYLES),
            script=join_files(UI_FOLDER, _SCRIPTS),
        )
        return HTMLResponse(page.encode(errors="replace"))

    async def _send_file(self, request: Request) -> Response:
        name = request.path_params["name"]
        media_type = list_downloads(self._folder).get(name)
        if media_type is None:
            return PlainTextResponse("The batch has no such file now. Reload the page.", status_code=404)
        write = partial(write_download, self._folder, name)
        return await run_in_threadpool(respond_with_download, name, media_type, write)

    async def _handle_event(self, request: Request) -> Response:
        """Store what grading.js sends, and reply as the Batch tab does."""
        try:
            data = json.loads(await request.body())
            reply = {"request": data["request"]}
            batch, changes = data["batch"], data["changes"]
        except (ValueError, LookupError, TypeError):
            return PlainTextResponse("That is not a request of this page.", status_code=400)
        try:
            reply |= await run_in_threadpool(self._store, batch, changes)
        except UserError as error:
            reply["error"] = str(error)
        return JSONResponse(reply)

    def _store(self, batch: str, changes: Any) -> dict[str, Any]:
        if batch != self._id:
            raise UserError("They belong to another folder. Open that one on this port to save them.")
        if not (self._folder / RESULTS_JSONL).is_file():
            raise UserError(f"{self._folder} no longer holds the batch.")
        return store_changes(ResultsFolder(self._folder), changes)
