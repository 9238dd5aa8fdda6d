"""URLs for pictures, videos, downloads and JSON, whose content is produced only when the browser asks for it.

Each `make_...` function registers how to produce something, and returns a relative URL, `pictures/KEY/NUMBER`. That
one route serves every kind of content, despite its name. The number selects a frame or a crop. A *URL template* has
`{}` in its place, which the caller or the browser fills in.

The key is a keyed hash of the page and of what is served, so the same content keeps its URL when a page is redrawn.
A URL works only under that page's login, and only while that page is in use. Nothing is left on disk.
"""

import secrets
import threading
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import lru_cache
from hashlib import blake2b
from typing import IO, NamedTuple

from PIL import Image
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from vlmdemo.core.errors import UserError
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.engine.checkpoints.preprocessing import load_pixels
from vlmdemo.families.layout import Visual
from vlmdemo.media import Clip, Media
from vlmdemo.ui.server.downloads import respond_with_download
from vlmdemo.ui.server.pages import Page, get_current_page
from vlmdemo.views.images import encode_jpeg, encode_png, shrink_image

# These are the sizes in which a picture is served, as its longest side in pixels.
SMALL_SIDE = 360
VIEW_SIDE = 1400
FULL_SIDE = 10_000
SQUARE_SIDE = 160  # In this size the picture is squashed to a square, as in a model's global view of it.

_MIN_PREVIEW_SIDE = VIEW_SIDE * 2 // 3  # A decoder may shrink a preview this far, to save time.
_MAX_PNG_PIXELS = 5e6  # A larger PNG takes too long to encode.
_FULL_JPEG_QUALITY = 95
_PREVIEW_JPEG_QUALITY = 88
_MAX_RESOURCES = 20_000
_DEFAULT_HEADERS = {"Cache-Control": "private, max-age=3600", "X-Content-Type-Options": "nosniff"}

Query = Mapping[str, str]
_Responder = Callable[[int, Query], Response]  # It is given the URL's number and its query string.


class _Resource(NamedTuple):
    """What a URL serves, and the page that it belongs to."""

    respond: _Responder
    page: Page


_hash_secret = secrets.token_bytes(32)
_resources: dict[str, _Resource] = {}  # By key, with the least recently registered first.
_resources_lock = threading.Lock()
_crops_lock = threading.Lock()
# The page whose resource is being served. Any URL in that response belongs to the same page.
_served_page: ContextVar[Page | None] = ContextVar("served_page", default=None)


# Making URLs.


def make_picture_url_template(media: Media, side: int) -> str:
    """Return the URL template of a picture or a clip's frames. The number is 0 for a picture, or a frame's index."""
    return _register(lambda number, _query: _respond_with_picture(media, side, number), identity=(media, side))


def make_thumbnail_url(media: Media, side: int = SMALL_SIDE) -> str:
    """Return the URL of a picture, or of a clip's first frame."""
    frame_index = media.indices.start if isinstance(media, Clip) else 0
    return make_picture_url_template(media, side).format(frame_index)


def make_video_url(clip: Clip) -> str:
    """Return the URL of a clip's video file."""

    def respond(_number: int, _query: Query) -> Response:
        # Browsers detect the real format from the content, whichever video type is stated.
        return FileResponse(clip.path, media_type="video/mp4")

    return _register(respond, identity=(clip,)).format(0)


def make_crop_url_template(checkpoint: Checkpoint, visual: Visual) -> str:
    """Return the URL template of an input's crops as the model receives them. They are numbered frame after frame."""
    layout = visual.layout
    # `setting` is the family's size setting, and `stills` says whether a clip's frames go in as separate pictures.
    layout_identity = (layout.setting, layout.resized, layout.sent, layout.frames, layout.stills)
    identity = (checkpoint.id, checkpoint.folder, visual.media, layout_identity)
    return _register(lambda number, _query: _respond_with_crop(checkpoint, visual, number), identity)


def make_download_url(file_name: str, media_type: str, write: Callable[[IO[bytes]], object], subject: str) -> str:
    """Return the URL of a file that `write` produces on request.

    Files of the same name get different URLs only if they differ in `subject`, which may be an item's id.
    """

    def respond(_number: int, _query: Query) -> Response:
        return respond_with_download(file_name, media_type, write)

    return _register(respond, identity=(file_name, subject)).format(0)


def make_json_url(compute: Callable[[Query], object], *identity: object) -> str:
    """Return the URL of the JSON that `compute` makes from a query string.

    `identity` must hold every other value that the result depends on, since equal identities share a URL.
    """
    return _register(lambda _number, query: JSONResponse(compute(query)), identity).format(0)


def _register(respond: _Responder, identity: object) -> str:
    """Register a resource for the current page, and return its URL template. Equal identities get the same URL."""
    page = _served_page.get() or get_current_page()
    description = repr((page.id, page.username, identity))
    key = blake2b(description.encode(), key=_hash_secret, digest_size=16).hexdigest()
    with _resources_lock:
        _resources.pop(key, None)  # Inserting it again moves it to the end.
        _resources[key] = _Resource(respond, page)
        if len(_resources) > _MAX_RESOURCES:
            oldest_key = next(iter(_resources))
            del _resources[oldest_key]
    return f"pictures/{key}/{{}}"


def expire(max_idle_s: float) -> None:
    """Revoke the URLs of the pages that have been idle for longer than this, and free the cached images."""
    cutoff = time.monotonic() - max_idle_s
    with _resources_lock:
        expired_keys = [key for key, resource in _resources.items() if resource.page.last_seen < cutoff]
        for key in expired_keys:
            del _resources[key]
    if expired_keys:
        _load_preview.cache_clear()
        _render_crops.cache_clear()


# Serving them.


async def _handle_request(request: Request) -> Response:
    if not await request.app.is_authenticated(request):
        return PlainTextResponse("Log in first.", status_code=401)
    username = await request.app.get_current_user(request)
    key = request.path_params["key"]
    number = request.path_params["number"]
    return await run_in_threadpool(_serve_resource, key, number, request.query_params, username)


ROUTE = Route("/pictures/{key}/{number:int}", _handle_request)


def _serve_resource(key: str, number: int, query: Query, username: str | None) -> Response:
    """Respond with a resource. Another login's resource gets the same response as one that does not exist."""
    try:
        resource = _resources[key]
        if resource.page.username != username:
            raise LookupError(key)
        response = _respond_for_page(resource, number, query)
    except (LookupError, FileNotFoundError):
        return PlainTextResponse("This is no longer here. Reload the page.", status_code=404)
    except UserError as error:
        return PlainTextResponse(str(error), status_code=422)
    for header, value in _DEFAULT_HEADERS.items():
        response.headers.setdefault(header, value)
    response.headers["Vary"] = "Cookie"  # Without this, the browser's cache would serve it to the next login.
    return response


def _respond_for_page(resource: _Resource, number: int, query: Query) -> Response:
    previous = _served_page.set(resource.page)
    try:
        return resource.respond(number, query)
    finally:
        _served_page.reset(previous)


def _respond_with_picture(media: Media, side: int, frame_index: int) -> Response:
    _check_file_exists(media)
    if isinstance(media, Clip):
        if frame_index >= media.timeline.count:
            raise IndexError(frame_index)
        (image,) = media.load_frames([frame_index])
    elif side == FULL_SIDE:
        image = media.load()
    else:
        image = _load_preview(media)
    if side == SQUARE_SIDE:
        image = image.resize((side, side), Image.Resampling.BICUBIC)
    if side == FULL_SIDE and image.width * image.height <= _MAX_PNG_PIXELS:
        return Response(encode_png(image), media_type="image/png")
    quality = _FULL_JPEG_QUALITY if side == FULL_SIDE else _PREVIEW_JPEG_QUALITY
    return Response(encode_jpeg(shrink_image(image, side), quality), media_type="image/jpeg")


def _respond_with_crop(checkpoint: Checkpoint, visual: Visual, crop_number: int) -> Response:
    _check_file_exists(visual.media)
    # A group is the frames that the model encodes together. A picture has only one.
    crops_per_group = len(visual.layout.crops) * visual.layout.frames_per_group
    group, index_in_group = divmod(crop_number, crops_per_group)
    # The browser asks for all crops at once. With the lock, the first request renders them and the rest use the cache.
    with _crops_lock:
        crops = _render_crops(checkpoint, visual, group)
    return Response(encode_png(crops[index_in_group]), media_type="image/png")


def _check_file_exists(media: Media) -> None:
    """Raise FileNotFoundError if the file has been deleted, so that it is not served from a cache."""
    media.path.stat()


@lru_cache(maxsize=16)
def _load_preview(media: Media) -> Image.Image:
    """Decode a picture for any size but the full one. The decoder may scale it down to save time."""
    return media.load(min_long_side=_MIN_PREVIEW_SIDE)


@lru_cache(maxsize=4)
def _render_crops(checkpoint: Checkpoint, visual: Visual, group: int) -> list[Image.Image]:
    return load_pixels(checkpoint).render_pictures(visual, group)
