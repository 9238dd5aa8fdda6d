"""Whatever Pillow reads: photos, and scans with pages."""

import math
import secrets
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path

from PIL import ExifTags, Image, ImageFile, ImageSequence

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.media.decoders.colours import to_rgb
from vlmdemo.media.decoders.container_crop import CROPPED
from vlmdemo.media.decoders.picture_formats import open_image
from vlmdemo.media.decoders.truncated_jpeg import close_jpeg
from vlmdemo.media.items import Size
from vlmdemo.media.pages import Pages, page_numbers
from vlmdemo.media.reading import Found, check_pixels, still_alive

_ROUGH_SIDE = 1000  # pixels; up to this, a JPEG is decoded at a fraction of its size
_SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_TAG, _FLIP = ExifTags.Base, Image.Transpose
_TURNS = {  # by EXIF orientation
    2: _FLIP.FLIP_LEFT_RIGHT,
    3: _FLIP.ROTATE_180,
    4: _FLIP.FLIP_TOP_BOTTOM,
    5: _FLIP.TRANSPOSE,
    6: _FLIP.ROTATE_270,
    7: _FLIP.TRANSVERSE,
    8: _FLIP.ROTATE_90,
}


def limit_pixels(most: int) -> None:
    """Pillow checks each header, page and frame before it decodes, and refuses twice its setting."""
    Image.MAX_IMAGE_PIXELS = -(-most // 2)


def open_pictures(image: ImageFile.ImageFile, path: Path, wanted: Pages, settings: Settings) -> Iterator[Found]:
    frames: list[int | None] = [*_tiff_pages(image, path, wanted, settings)] if image.format == "TIFF" else [None]
    page_count = len(frames) if len(frames) > 1 else 0  # A TIFF of one page is a picture like any other.
    for page in page_numbers(path, page_count, wanted, settings.max_pages) if page_count else [None]:
        source = path, frames[(page or 1) - 1], secrets.token_hex(8)
        _, size, notes = _decode(*source, _rough(image.format))  # now, so that a damaged file is refused when attached
        yield Found(size, notes, partial(_load, *source, image.format), page, page_count=page_count)


def _tiff_pages(image: ImageFile.ImageFile, path: Path, wanted: Pages, settings: Settings) -> list[int]:
    """The frames that are pages, and not thumbnails or masks."""
    first, pages = image.getexif(), []
    for number, frame in enumerate(ImageSequence.Iterator(image)):
        still_alive()
        if not frame.getexif().get(_TAG.NewSubfileType, 0) & 0b101:
            pages.append(number)
            if wanted is None or any(len(pages) in span for span in wanted):
                check_pixels(path.name, frame.size, settings)
    with path.open("rb") as file:
        canon = file.read(10)[8:] == b"CR"
    if canon or not pages or _TAG.DNGVersion in first:
        raise UserError(
            f"{path.name} is a camera's raw file, of which only a preview could be read. Export it as JPEG."
        )
    return pages


def _rough(kind: str | None, side: int | None = _ROUGH_SIDE) -> bool:
    """A JPEG decodes much faster at a fraction of its size, which does for checking it and for a preview."""
    return kind in ("JPEG", "MPO") and side is not None and side <= _ROUGH_SIDE


def _load(path: Path, frame: int | None, opening: str, kind: str | None, side: int | None) -> Image.Image:
    return _decode(path, frame, opening, _rough(kind, side))[0]


@lru_cache(maxsize=1)
def _decode(path: Path, frame: int | None, _opening: str, rough: bool) -> tuple[Image.Image, Size, tuple[str, ...]]:
    """With its whole size."""
    forget_last()  # or two large pictures would be held at once
    try:
        return _read(path, frame, rough)
    except OSError as error:
        with open_image(path) as image:
            if image.format not in ("JPEG", "MPO") or "truncated" not in str(error):
                raise
        closed = close_jpeg(path.read_bytes())
        if closed is None:
            raise
        picture, size, notes = _read(path, frame, rough, closed)
        return picture, size, (*notes, "The file's end is missing, so its last rows or its finest detail may be too.")


def _read(
    path: Path, frame: int | None, rough: bool, mended: bytes | None = None
) -> tuple[Image.Image, Size, tuple[str, ...]]:
    with open_image(path, mended) as image:
        if frame:
            image.info.clear()  # or the first page's profile and resolution would stay
            image.seek(frame)
        whole = image.size[:: -1 if rough and _orientation(image) in _SIDEWAYS else 1]
        if rough:
            scale = _ROUGH_SIDE / max(whole)
            image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
        notes = ["Reduced to 8 bits a colour."] if _is_deep(image) else []
        if image.format in ("MPO", "HEIF") and getattr(image, "n_frames", 1) > 1:
            notes.append("It holds further pictures; only the main one is used.")
        if notes and image.format == "JPEG2000":  # Pillow would round its brightest values up to black
            from vlmdemo.media.decoders.video import only_frame

            picture, more = to_rgb(only_frame(path, image.info))
        else:
            picture, more = upright(image)
        return picture, (whole[0], whole[1]) if rough else picture.size, (*more, *notes)


forget_last = _decode.cache_clear


def upright(image: ImageFile.ImageFile) -> tuple[Image.Image, tuple[str, ...]]:
    """The current frame in RGB, with a note for each thing that was done to it."""
    asked = _orientation(image) if image.format == "TIFF" else image.info.get("original_orientation")
    image.load()  # which turns TIFF and HEIF, and no other kind
    turn = _TURNS.get(_orientation(image))
    picture, notes = to_rgb(image)
    if picture is image:  # apart from its file. Only an animation draws on these pixels again.
        picture = image.copy() if getattr(image, "is_animated", False) else image._new(image.im)
    if (crop := image.info.get("crop")) and not getattr(image, "is_animated", False):
        picture, notes = picture.crop(crop), (CROPPED, *notes)
    if turn is not None:
        picture = picture.transpose(turn)
    if turn is not None or asked in _TURNS:
        notes = ("Turned upright, as its EXIF orientation asks.", *notes)
    across, down = map(float, image.info.get("dpi", (1, 1))) if image.format == "TIFF" else (1, 1)
    if across > 0 and down > 0 and 1.2 < max(across / down, down / across) < 4.5:  # as in a fax
        across, down = (down, across) if asked in _SIDEWAYS else (across, down)
        size = round(picture.width * max(down / across, 1)), round(picture.height * max(across / down, 1))
        picture, notes = picture.resize(size, Image.Resampling.BICUBIC), (*notes, "Stretched to square pixels.")
    picture.info = {}  # no profile or orientation may be applied twice, and no location travel on
    return picture, notes


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(_TAG.Orientation, 1))
    except Exception:
        return 1  # viewers show a picture whose EXIF is broken


def _is_deep(image: ImageFile.ImageFile) -> bool:
    """Whether the decoder itself drops bits."""
    raw = str(image.tile[0].args) if image.tile else ""
    return not image.mode.startswith(("I", "F")) and (";16" in raw or image.info.get("bit_depth", 8) > 8)
