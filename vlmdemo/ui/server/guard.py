"""Guards around Gradio. Nothing that a visitor sends may make the server fetch a URL or read an arbitrary file.

Left alone, Gradio does both: it downloads a file that is given as a URL, it relays `/file=<URL>`, and it has routes
that run FFmpeg. The guards also keep one login's uploads from another, and limit the total size of the uploads.

The classes here are ASGI middleware.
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

from vlmdemo.core.owner_advice import word_for_visitor
from vlmdemo.ui.server.uploads import Uploads

_API_PREFIX = "/gradio_api/"
# These are the routes under that prefix which the page and the API clients need.
_NEEDED_ROUTES = re.compile(
    r"(queue|call|run|api|heartbeat)/.*"
    r"|file=(?!\W*\w{2,}:).*"  # A file, but nothing that starts with a URL scheme. A drive letter is allowed.
    r"|(info|openapi\.json|upload|upload_progress|cancel|reset|startup-events|app_id|user|login_check|theme\.css)/?",
    re.DOTALL,
)


class NeededRoutesOnly:
    """Refuses every route of Gradio's API that this app does not need."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_api_request = scope["type"] == "http" and _API_PREFIX in scope.get("path", "")
        if is_api_request and not _NEEDED_ROUTES.fullmatch(_get_api_route(scope)):
            await PlainTextResponse("This server does not offer that.", status_code=403)(scope, receive, send)
        else:
            await self._app(scope, receive, send)


class NoCachedPage:
    """Keeps the browser from caching HTML. After a logout, Back must ask the server, and so get the login form."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_uncached(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                if headers.get("content-type", "").startswith("text/html"):
                    headers["cache-control"] = "no-store"
            await send(message)

        await self._app(scope, receive, send_uncached)


class OwnUploadsOnly:
    """Serves only the examples and a login's own uploads.

    Gradio would serve an upload to anyone who has its URL, and looks for any path on the disk before it refuses it.
    """

    def __init__(self, app: ASGIApp, uploads: Uploads) -> None:
        self._app = app
        self._uploads = uploads

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Refuse a download of any other file, and record the login as the owner of what it uploads."""
        route = _get_api_route(scope)
        username = None
        if scope["type"] == "http":
            username = await scope["app"].get_current_user(Request(scope))
        if route.startswith("file="):
            requested_path = self._uploads.resolve_path(route.removeprefix("file="))
            if requested_path is None or (username and not self._uploads.is_allowed(requested_path, username)):
                await PlainTextResponse("That file is not yours.", status_code=403)(scope, receive, send)
                return
        if not username or not route.startswith(("file=", "upload")):
            await self._app(scope, receive, send)
            return

        # Both downloads and uploads get here. Only the response to an upload has an owner to record.
        async def send_and_record_owner(message: Message) -> None:
            if message["type"] == "http.response.start":
                # Without this header, the browser's cache would serve the file to the next login.
                message["headers"] = [*message["headers"], (b"vary", b"Cookie")]
            elif _is_upload_route(route) and message.get("body", b"").startswith(b"["):
                # Gradio answers a successful upload with a JSON list of the paths where it put the files.
                for path in json.loads(message["body"]):
                    self._uploads.add_owner(Path(path).resolve(), username)
            await send(message)

        await self._app(scope, receive, send_and_record_owner)


class UploadsWithinLimit:
    """Refuses an upload that would take the uploads folder over its size limit."""

    def __init__(self, app: ASGIApp, uploads: Uploads, max_gb: float) -> None:
        self._app = app
        self._uploads = uploads
        self._max_gb = max_gb
        self._reserved_bytes = 0  # The sum of the declared lengths of the uploads that are under way.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Refuse an upload that does not fit, or else reserve its declared length while it is under way."""
        if scope["type"] != "http" or not _is_upload_route(_get_api_route(scope)):
            await self._app(scope, receive, send)
            return
        used_bytes = await run_in_threadpool(self._uploads.count_used_bytes)
        free_bytes = self._max_gb * 1e9 - used_bytes - self._reserved_bytes
        refusal = word_for_visitor(
            f"The server holds at most {self._max_gb:g} GB of uploads, and this one does not fit. "
            "Delete some entries from the history, or raise VLMDEMO_MAX_UPLOADS_GB."
        )
        declared_bytes = int(Request(scope).headers.get("content-length", 0))
        if declared_bytes > free_bytes:
            await PlainTextResponse(refusal, status_code=413)(scope, receive, send)
            return

        # An upload need not declare its length, so its bytes are also counted as they arrive.
        async def receive_within_limit() -> Message:
            nonlocal free_bytes
            message = await receive()
            free_bytes -= len(message.get("body", b""))
            if free_bytes < 0:
                raise HTTPException(413, refusal)
            return message

        self._reserved_bytes += declared_bytes
        try:
            await self._app(scope, receive_within_limit, send)
        finally:
            self._reserved_bytes -= declared_bytes


def admit_only_uploads(blocks: gr.Blocks, uploads: Uploads) -> None:
    """Check every event's inputs before Gradio reads them, so that they can name only uploads and bundled examples."""
    original_process_api = blocks.process_api

    async def process_api_with_check(block_fn: Any, inputs: list[Any], **options: Any) -> Any:
        is_first_step = options.get("iterator") is None  # The later steps of a stream do not read the inputs again.
        if is_first_step:
            username = getattr(options.get("request"), "username", None)
            _check_nested_files(inputs, uploads, username)
        return await original_process_api(block_fn, inputs, **options)

    blocks.process_api = process_api_with_check  # type: ignore[method-assign, assignment]


def _check_nested_files(value: Any, uploads: Uploads, username: str | None) -> None:
    """Check every file at any depth of a JSON value. Gradio describes a file by a dictionary with the key "path"."""
    if isinstance(value, dict):
        if "path" in value:
            _check_file(value, uploads, username)
        for child in value.values():
            _check_nested_files(child, uploads, username)
    elif isinstance(value, list):
        for child in value:
            _check_nested_files(child, uploads, username)


def _check_file(file_data: dict[str, Any], uploads: Uploads, username: str | None) -> None:
    """Refuse a file that this user may not read. Otherwise, replace its path by the checked one, and drop its URL."""
    path = uploads.resolve_path(file_data["path"])
    if path is None or "://" in file_data["path"]:
        raise gr.Error("Only uploaded files are read, not paths or URLs. Upload the file.", print_exception=False)
    if not uploads.is_allowed(path, username):
        raise gr.Error("An attached file is another login's. Reload the page.", print_exception=False)
    file_data["path"] = str(uploads.restore_name(path, file_data.get("orig_name")))
    file_data["url"] = None


def _get_api_route(scope: Scope) -> str:
    """Return the part of a request's path after Gradio's API prefix, or an empty string if it has no such prefix."""
    _, _, route = scope.get("path", "").partition(_API_PREFIX)
    return route


def _is_upload_route(route: str) -> bool:
    return route.rstrip("/") == "upload"
