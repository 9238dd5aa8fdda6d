"""Nothing that a visitor sends may make the server fetch an address or read a file that was not uploaded.

Gradio offers both: it downloads a file that is given as a URL, relays `/file=<URL>`, and has routes that run FFmpeg.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import gradio as gr
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from vlmdemo.bundled import FOLDER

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


def admit_only_uploads(page: gr.Blocks, folder: Path) -> None:
    """Every event's inputs pass here before Gradio looks at them."""
    preprocess = page.preprocess_data

    async def checked(block_fn: Any, inputs: list[Any], *others: Any, **options: Any) -> Any:
        _check(inputs, folder)
        return await preprocess(block_fn, inputs, *others, **options)

    page.preprocess_data = checked  # type: ignore[method-assign]


def _check(value: Any, folder: Path) -> None:
    if isinstance(value, dict) and "path" in value:
        try:
            path = Path(value["path"]).resolve()
        except (TypeError, ValueError, OSError):
            path = Path()
        if not (path.is_relative_to(folder) or path.is_relative_to(FOLDER.resolve())) or "://" in value["path"]:
            raise gr.Error("Only uploaded files are read, not paths or URLs. Upload the file.", print_exception=False)
        value.update(path=str(_as_named(path, value.get("orig_name"), folder)), url=None)
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check(each, folder)


def _as_named(path: Path, name: object, folder: Path) -> Path:
    """Gradio drops some characters from an upload's name, so the file gets a second name that has them."""
    if isinstance(name, str) and path.parent.parent == folder and name == Path(name).name != path.name:
        with suppress(OSError, ValueError):  # the file system may not take it
            with suppress(FileExistsError):
                os.link(path, path.with_name(name))
            if path.with_name(name).is_file():
                return path.with_name(name)
    return path
