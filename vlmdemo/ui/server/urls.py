"""Pictures and downloads, made when the browser asks for them.

An address is a keyed hash that belongs to one opening of the page: it answers only under that page's login, and for
as long as that page is in use. Nothing is left on disk.
"""

import secrets
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from hashlib import blake2b
from typing import IO

from PIL import Image
from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from vlmdemo.core.errors import UserError
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.engine.checkpoints.preprocessing import load_pixels
from vlmdemo.families.layout import Visual
from vlmdemo.media import Clip, Media
from vlmdemo.ui.server.pages import Page, get_current_page
from vlmdemo.views.images import encode_jpeg, encode_png, shrink_image

SMALL_SIDE, VIEW_SIDE, FULL_SIDE = 360, 1400, 10_000  # longest sides
SQUARE_SIDE = 160  # squashed, as a global view is
_LOSSLESS_PIXELS = 5e6  # above this, a PNG takes too long to write
_MOST_KEPT = 20_000
_HEADERS = {"Cache-Control": "private, max-age=3600", "X-Content-Type-Options": "nosniff"}

Query = Mapping[str, str]

_key, _lock, _rebuilding = secrets.token_bytes(32), threading.Lock(), threading.Lock()
_sources: dict[str, tuple[Callable[[int, Query], Response], Page]] = {}  # least recently shown first


def make_picture_url_template(media: Media, side: int) -> str:
    """The address of a picture. Its `{}` is to be replaced by 0, or by a frame's index in a clip."""
    return _offer(partial(_picture, media, side), media, side)


def make_thumbnail_url(media: Media, side: int = SMALL_SIDE) -> str:
    return make_picture_url_template(media, side).format(media.indices.start if isinstance(media, Clip) else 0)


def make_video_url(clip: Clip) -> str:
    # Browsers go by the content, whatever video type is stated.
    return _offer(lambda _: FileResponse(clip.path, media_type="video/mp4"), clip).format(0)


def make_crop_url_template(checkpoint: Checkpoint, visual: Visual) -> str:
    """The address of the crops as the model gets them, numbered frame after frame."""
    layout = visual.layout
    cut = layout.setting, layout.resized, layout.frames, layout.stills
    return _offer(partial(_received, checkpoint, visual), checkpoint.id, checkpoint.folder, visual.media, cut)


def make_download_url(name: str, kind: str, write: Callable[[IO[bytes]], object], subject: str) -> str:
    """The address of a file that is written when it is asked for. `subject` tells it from others of its name."""

    def respond(_: int) -> Response:
        file = tempfile.TemporaryFile()  # noqa: SIM115 (closed once it is sent)
        write(file)
        file.seek(0)
        headers = {"Content-Disposition": f'attachment; filename="{name}"', "Cache-Control": "no-store"}
        if kind == "text/html":  # shown in a frame, with no access to the page
            headers = {"Content-Security-Policy": "sandbox allow-scripts allow-downloads", "Cache-Control": "no-store"}
        return StreamingResponse(iter(partial(file.read, 2**20), b""), 200, headers, kind, BackgroundTask(file.close))

    return _offer(respond, name, subject).format(0)


def make_json_url(make: Callable[[Query], object], *identity: object) -> str:
    """The address of what is made from its query string."""
    return _register(lambda _, query: JSONResponse(make(query)), identity).format(0)


def _offer(respond: Callable[[int], Response], *identity: object) -> str:
    return _register(lambda number, _: respond(number), identity)


def _register(respond: Callable[[int, Query], Response], identity: object) -> str:
    page = get_current_page()
    name = blake2b(repr((page.id, page.username, identity)).encode(), key=_key, digest_size=16).hexdigest()
    with _lock:
        _sources.pop(name, None)
        _sources[name] = respond, page
        if len(_sources) > _MOST_KEPT:
            del _sources[next(iter(_sources))]
    return f"pictures/{name}/{{}}"


def expire(seconds: float) -> None:
    """Take back the addresses of pages that have been idle for so long, and let go of their pixels."""
    oldest = time.monotonic() - seconds
    with _lock:
        old = [name for name, (_, page) in _sources.items() if page.seen < oldest]
        for name in old:
            del _sources[name]
    if old:
        _preview.cache_clear()
        _crops.cache_clear()


async def _admit(request: Request) -> Response:
    if not await request.app.is_authenticated(request):
        return PlainTextResponse("Log in first.", 401)
    username = await request.app.get_current_user(request)
    name, number = request.path_params["name"], request.path_params["number"]
    return await run_in_threadpool(_serve, name, number, request.query_params, username)


def _serve(name: str, number: int, query: Query, username: str | None) -> Response:
    try:
        respond, page = _sources[name]
        if page.username != username:
            raise LookupError(name)
        response = respond(number, query)
    except (LookupError, FileNotFoundError):
        return PlainTextResponse("This is no longer here. Reload the page.", 404)
    except UserError as error:
        return PlainTextResponse(str(error), 422)
    for header, value in _HEADERS.items():
        response.headers.setdefault(header, value)
    response.headers["Vary"] = "Cookie"  # or the browser's cache would answer the next login
    return response


ROUTE = Route("/pictures/{name}/{number:int}", _admit)


def _picture(media: Media, side: int, number: int) -> Response:
    media.path.stat()  # a deleted file must not live on in a cache
    if isinstance(media, Clip):
        (image,) = media.frames([range(media.timeline.count)[number]])
    else:
        image = media.load() if side == FULL_SIDE else _preview(media)
    if side == SQUARE_SIDE:
        image = image.resize((side, side), Image.Resampling.BICUBIC)
    if side == FULL_SIDE and image.width * image.height <= _LOSSLESS_PIXELS:
        return _png(image)
    return Response(encode_jpeg(shrink_image(image, side), 95 if side == FULL_SIDE else 88), media_type="image/jpeg")


@lru_cache(maxsize=16)
def _preview(media: Media) -> Image.Image:
    return media.load(VIEW_SIDE * 2 // 3)


def _received(checkpoint: Checkpoint, visual: Visual, number: int) -> Response:
    visual.media.path.stat()
    layout = visual.layout
    group, within = divmod(number, len(layout.crops) * layout.frames_per_group)
    with _rebuilding:  # the browser asks for all of a picture's crops at once, and one run makes them all
        crops = _crops(checkpoint, visual, group)
    return _png(crops[within])


@lru_cache(maxsize=4)
def _crops(checkpoint: Checkpoint, visual: Visual, group: int) -> list[Image.Image]:
    return load_pixels(checkpoint).render_pictures(visual, group)


def _png(image: Image.Image) -> Response:
    return Response(encode_png(image), media_type="image/png")
