"""Serve the scripts and pictures that are the same for every visitor, at addresses that may be cached for ever.

An address holds a hash of the file's content, so a changed file has a new one. These files need no login, so nothing
that belongs to a visitor or to the settings may be published here. `urls.py` serves a visitor's own pictures.
"""

import hashlib
from pathlib import PurePosixPath

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

_HASH_LENGTH = 16
_HEADERS = {"Cache-Control": "public, max-age=31536000, immutable", "X-Content-Type-Options": "nosniff"}
# Python's `mimetypes` reads Windows' registry, where a script may be listed as plain text.
_MEDIA_TYPES = {
    ".js": "text/javascript",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".png": "image/png",
    ".webp": "image/webp",
    ".svg": "image/svg+xml",
}

_responses: dict[str, tuple[bytes, str]] = {}  # each file's content and media type, by the last part of its address


def publish(name: str, content: bytes) -> str:
    """Serve this content from now on, and return its address relative to the page. The name's suffix gives its type."""
    content_hash = hashlib.sha256(content).hexdigest()[:_HASH_LENGTH]
    unique_name = f"{content_hash}-{name}"
    _responses[unique_name] = (content, _MEDIA_TYPES[PurePosixPath(name).suffix])
    return f"bundled/{unique_name}"


async def _serve_file(request: Request) -> Response:
    unique_name = request.path_params["name"]
    if unique_name not in _responses:
        return PlainTextResponse("There is no such file. Reload the page.", status_code=404)
    content, media_type = _responses[unique_name]
    return Response(content, media_type=media_type, headers=_HEADERS)


ROUTE = Route("/bundled/{name}", _serve_file)
