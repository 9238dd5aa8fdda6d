"""Nothing that a visitor sends may make the server fetch an address or read a file that was not uploaded.

Gradio offers both: it downloads a file that is given as a URL, relays `/file=<URL>`, and has routes that run FFmpeg.
"""

import json
import re
from pathlib import Path
from typing import Any

import gradio as gr
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vlmdemo.core.bundled import FOLDER
from vlmdemo.ui.server.uploads import Uploads

_API = "/gradio_api/"
_NEEDED = re.compile(
    r"(queue|call|run|api|heartbeat)/.*|file=(?!\W*\w{2,}:).*"
    r"|(info|openapi\.json|upload|upload_progress|cancel|reset|startup-events|app_id|user|login_check|theme\.css)/?",
    re.DOTALL,
)


class NeededRoutesOnly:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        _, found, route = scope.get("path", "").partition(_API)
        respond = self._app
        if scope["type"] == "http" and found and not _NEEDED.fullmatch(route):
            respond = PlainTextResponse("This server does not offer that.", 403)
        await respond(scope, receive, send)


class NoCachedPage:
    """After a logout, Back must ask the server for the page, which then answers with the login form."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def sending(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                if headers.get("content-type", "").startswith("text/html"):
                    headers["cache-control"] = "no-store"
            await send(message)

        await self._app(scope, receive, sending)


class OwnUploadsOnly:
    """Gradio would serve one login's uploads to any other that has their address."""

    def __init__(self, app: ASGIApp, uploads: Uploads) -> None:
        self._app, self._uploads = app, uploads

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = scope.get("path", "").partition(_API)[2]
        username = await scope["app"].get_current_user(Request(scope)) if scope["type"] == "http" else None

        async def sending(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"vary", b"Cookie")]
            elif route.rstrip("/") == "upload" and message.get("body", b"").startswith(b"["):
                for path in json.loads(message["body"]):
                    self._uploads.claim(Path(path).resolve(), username or "")
            await send(message)

        if not (username and route.startswith(("file=", "upload"))):
            await self._app(scope, receive, send)
        elif route.startswith("file=") and not self._uploads.allows(_resolved(route.removeprefix("file=")), username):
            await PlainTextResponse("That file is not yours.", 403)(scope, receive, send)
        else:
            await self._app(scope, receive, sending)


class UploadsWithinLimit:
    """Bytes are counted as they come too, since an upload need not state its length."""

    def __init__(self, app: ASGIApp, uploads: Uploads, most_gb: float) -> None:
        self._app, self._uploads, self._most_gb = app, uploads, most_gb
        self._arriving = 0  # as stated by the uploads that are under way

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"].partition(_API)[2].rstrip("/") != "upload":
            return await self._app(scope, receive, send)
        room = self._most_gb * 1e9 - await run_in_threadpool(self._uploads.size) - self._arriving
        full = (
            f"The server holds at most {self._most_gb:g} GB of uploads, and this one does not fit. "
            "Delete some entries from the history, or raise VLMDEMO_MAX_UPLOADS_GB."
        )
        if (stated := int(Request(scope).headers.get("content-length", 0))) > room:
            return await PlainTextResponse(full, 413)(scope, receive, send)

        async def counting() -> Message:
            nonlocal room
            message = await receive()
            if (room := room - len(message.get("body", b""))) < 0:
                raise HTTPException(413, full)
            return message

        self._arriving += stated
        try:
            return await self._app(scope, counting, send)
        finally:
            self._arriving -= stated


def admit_only_uploads(page: gr.Blocks, uploads: Uploads) -> None:
    """Every event's inputs pass here before Gradio looks at them."""
    process = page.process_api

    async def checked(block_fn: Any, inputs: list[Any], **options: Any) -> Any:
        if options.get("iterator") is None:  # the later steps of a stream do not read them again
            _check(inputs, uploads, getattr(options.get("request"), "username", None))
        return await process(block_fn, inputs, **options)

    page.process_api = checked  # type: ignore[method-assign, assignment]


def _check(value: Any, uploads: Uploads, username: str | None) -> None:
    if isinstance(value, dict) and "path" in value:
        path = _resolved(value["path"])
        uploaded = path.is_relative_to(uploads.folder)
        if uploaded and not uploads.allows(path, username):
            raise gr.Error("An attached file is another login's. Reload the page.", print_exception=False)
        if not (uploaded or path.is_relative_to(FOLDER.resolve())) or "://" in value["path"]:
            raise gr.Error("Only uploaded files are read, not paths or URLs. Upload the file.", print_exception=False)
        value.update(path=str(uploads.restore_name(path, value.get("orig_name"))), url=None)
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check(each, uploads, username)


def _resolved(path: Any) -> Path:
    try:
        return Path(path).resolve()
    except (TypeError, ValueError, OSError):
        return Path()
