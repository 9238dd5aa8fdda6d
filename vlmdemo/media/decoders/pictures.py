"""Decode the still pictures that Pillow reads: photos, and scans with pages.

A JPEG decodes much faster as a *draft*, at a fraction of its size. That is enough to check it and to preview it.
"""

import math
import secrets
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, Image, ImageFile, ImageSequence

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.media.decoders.colours import convert_to_rgb, is_high_bit_depth_grey
from vlmdemo.media.decoders.container_crop import CROPPED_NOTE
from vlmdemo.media.decoders.picture_formats import get_decoder_arguments, is_animated, open_image
from vlmdemo.media.decoders.truncated_jpeg import repair_truncated_jpeg
from vlmdemo.media.decoding import MediaInfo, check_pixels, send_heartbeat
from vlmdemo.media.items import Size
from vlmdemo.media.pages import Pages, select_pages

_JPEG_FORMATS = ("JPEG", "MPO")  # An MPO is a camera's JPEG with further pictures inside.
_DRAFT_SIDE = 1000  # A draft is not scaled below this many pixels on its longer side.

_UPRIGHT_ORIENTATION = 1
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)  # These EXIF orientations swap width and height.
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# These are bits of a TIFF's NewSubfileType.
_REDUCED_RESOLUTION_BIT = 0b001
_TRANSPARENCY_MASK_BIT = 0b100
_TIFF_HEADER_BYTES = 8
_CANON_RAW_SIGNATURE = b"CR"  # A CR2 file has it right after its TIFF header.
# A TIFF whose two resolutions differ by a ratio in this range has oblong pixels, as a fax does.
_MIN_FAX_ASPECT = 1.2
_MAX_FAX_ASPECT = 4.5


class _Source(NamedTuple):
    """Where one picture is. This is also its key in the cache."""

    path: Path
    format: str | None
    frame_index: int  # It is 0 except for the later pages of a TIFF.
    opening_id: str  # It is random, so that the cache is not used for a file that is opened again and may have changed.


class _Decoded(NamedTuple):
    image: Image.Image
    full_size: Size  # A draft's image is smaller than this.
    notes: tuple[str, ...]


def set_pixel_limit(max_pixels: int) -> None:
    """Make Pillow refuse larger pictures. It checks each header, page and frame before it decodes."""
    Image.MAX_IMAGE_PIXELS = (max_pixels + 1) // 2  # Pillow only warns at its setting, and refuses at twice that.


def clear_picture_cache() -> None:
    _decode.cache_clear()


def probe_pictures(image: ImageFile.ImageFile, path: Path, pages: Pages, settings: Settings) -> Iterator[MediaInfo]:
    """Yield a description of the picture, or of each wanted page of a TIFF."""
    frame_indices = _find_tiff_pages(image, path, pages, settings) if image.format == "TIFF" else [0]
    if len(frame_indices) > 1:
        page_count = len(frame_indices)
        page_numbers = select_pages(path, page_count, pages, settings.max_pages)
    else:  # A TIFF of one page is a picture like any other.
        page_count = 0
        page_numbers = [None]
    for page in page_numbers:
        frame_index = frame_indices[page - 1] if page else frame_indices[0]
        source = _Source(path, image.format, frame_index, opening_id=secrets.token_hex(8))
        # Decode it now, so that a damaged file is refused when it is attached.
        _, size, notes = _decode(source, as_draft=image.format in _JPEG_FORMATS)
        yield MediaInfo(size, notes, read=partial(_read_picture, source), page=page, page_count=page_count)


def _find_tiff_pages(tiff: ImageFile.ImageFile, path: Path, pages: Pages, settings: Settings) -> list[int]:
    """Return the indices of the frames that are pages, and not thumbnails or masks.

    A camera's raw file is refused, and so is a wanted page that has too many pixels.
    """
    first_frame_tags = tiff.getexif()
    frame_indices = []
    for frame_index, frame in enumerate(ImageSequence.Iterator(tiff)):
        send_heartbeat()
        subfile_type = frame.getexif().get(ExifTags.Base.NewSubfileType, 0)
        if subfile_type & (_REDUCED_RESOLUTION_BIT | _TRANSPARENCY_MASK_BIT):
            continue
        frame_indices.append(frame_index)
        page = len(frame_indices)
        if pages is None or any(page in run for run in pages):
            check_pixels(path.name, frame.size, settings)
    if _is_canon_raw(path) or not frame_indices or ExifTags.Base.DNGVersion in first_frame_tags:
        raise UserError(
            f"{path.name} is a camera's raw file, of which only a preview could be read. Export it as JPEG."
        )
    return frame_indices


def _is_canon_raw(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(_TIFF_HEADER_BYTES)
        return file.read(len(_CANON_RAW_SIGNATURE)) == _CANON_RAW_SIGNATURE


def _read_picture(source: _Source, min_long_side: int | None) -> Image.Image:
    draft_is_enough = min_long_side is not None and min_long_side <= _DRAFT_SIDE
    return _decode(source, as_draft=draft_is_enough and source.format in _JPEG_FORMATS).image


@lru_cache(maxsize=1)
def _decode(source: _Source, *, as_draft: bool) -> _Decoded:
    """Decode a picture, and repair it if it is a JPEG that is cut short."""
    clear_picture_cache()  # The cache would drop the last picture only after this call, and so hold two at once.
    try:
        return _decode_uncached(source, as_draft)
    except OSError as error:
        with open_image(source.path) as image:
            if image.format not in _JPEG_FORMATS or not _is_truncation_error(error):
                raise
        repaired_content = repair_truncated_jpeg(source.path.read_bytes())
        if repaired_content is None:
            raise
        decoded = _decode_uncached(source, as_draft, repaired_content)
        note = "The file's end is missing, so its last rows or its finest detail may be too."
        return decoded._replace(notes=(*decoded.notes, note))


def _is_truncation_error(error: OSError) -> bool:
    """Return whether Pillow ran out of data. It has no error class or code for that, only its message."""
    return "truncated" in str(error)


def _decode_uncached(source: _Source, as_draft: bool, repaired_content: bytes | None = None) -> _Decoded:
    """Return a picture or a page in upright RGB, with its full size and notes on what was done to it."""
    with open_image(source.path, repaired_content) as image:
        if source.frame_index > 0:
            image.info.clear()  # Otherwise the first page's colour profile and resolution would stay.
            image.seek(source.frame_index)
        full_size = _switch_to_draft(image) if as_draft else None

        file_notes = []
        loses_bits = _is_reduced_by_pillow(image)
        if loses_bits:
            file_notes.append("Reduced to 8 bits a colour.")
        if image.format in ("MPO", "HEIF") and getattr(image, "n_frames", 1) > 1:
            file_notes.append("It holds further pictures; only the main one is used.")

        if loses_bits and image.format == "JPEG2000":
            # Pillow would round its brightest values up until they overflow to black, so FFmpeg decodes it.
            from vlmdemo.media.decoders.video import decode_still_picture

            picture = decode_still_picture(source.path)
            picture.info = image.info
            picture, notes = convert_to_rgb(picture)
        else:
            picture, notes = load_upright(image)
        return _Decoded(picture, full_size or picture.size, (*notes, *file_notes))


def _switch_to_draft(jpeg: ImageFile.ImageFile) -> Size:
    """Make a JPEG decode as a draft, and return the upright size that it has in full."""
    width, height = jpeg.size
    is_sideways = _read_orientation(jpeg) in _SIDEWAYS_ORIENTATIONS
    scale = _DRAFT_SIDE / max(width, height)
    jpeg.draft(None, (math.ceil(width * scale), math.ceil(height * scale)))
    return (height, width) if is_sideways else (width, height)


def _is_reduced_by_pillow(image: ImageFile.ImageFile) -> bool:
    """Return whether the file has more than 8 bits a channel, of which Pillow's decoder keeps only 8."""
    if is_high_bit_depth_grey(image):
        return False
    has_16_bit_raw_mode = ";16" in str(get_decoder_arguments(image))
    return has_16_bit_raw_mode or image.info.get("bit_depth", 8) > 8


def load_upright(image: ImageFile.ImageFile) -> tuple[Image.Image, tuple[str, ...]]:
    """Return the current frame as a viewer shows it, in RGB, with a note for each thing that was done to it."""
    # Pillow itself applies the orientation of a TIFF or a HEIF as it loads, and leaves that of other formats to us.
    # A TIFF's tag is gone after loading, so it is read first. pillow-heif keeps a HEIF's as `original_orientation`.
    applied_orientation = _read_orientation(image) if image.format == "TIFF" else image.info.get("original_orientation")
    image.load()
    remaining_orientation = _read_orientation(image)
    transpose = _TRANSPOSE_BY_ORIENTATION.get(remaining_orientation)

    picture, notes = convert_to_rgb(image)
    if picture is image:
        # Detach it from its file. `_new` makes a plain image that shares the pixels. An animation needs a copy,
        # because its next frame is drawn over them.
        picture = image.copy() if is_animated(image) else image._new(image.im)

    crop = image.info.get("crop")
    if crop and not is_animated(image):
        picture = picture.crop(crop)
        notes = (CROPPED_NOTE, *notes)

    if transpose is not None:
        picture = picture.transpose(transpose)
    if transpose is not None or applied_orientation in _TRANSPOSE_BY_ORIENTATION:
        notes = ("Turned upright, as its EXIF orientation asks.", *notes)

    if image.format == "TIFF":
        is_sideways = applied_orientation in _SIDEWAYS_ORIENTATIONS
        stretched_size = _find_size_with_square_pixels(picture.size, image.info.get("dpi", (1, 1)), is_sideways)
        if stretched_size:
            picture = picture.resize(stretched_size, Image.Resampling.BICUBIC)
            notes = (*notes, "Stretched to square pixels.")

    picture.info = {}  # No colour profile or orientation may be applied twice, and no GPS location may travel on.
    return picture, notes


def _find_size_with_square_pixels(size: Size, stored_dpi: tuple[float, float], is_sideways: bool) -> Size | None:
    """Return the size to which an upright TIFF with oblong pixels must be stretched, or None for any other TIFF."""
    x_dpi, y_dpi = map(float, stored_dpi)
    if is_sideways:
        x_dpi, y_dpi = y_dpi, x_dpi
    if not (x_dpi > 0 and y_dpi > 0):
        return None
    pixel_aspect = max(x_dpi / y_dpi, y_dpi / x_dpi)
    if not _MIN_FAX_ASPECT < pixel_aspect < _MAX_FAX_ASPECT:
        return None
    width, height = size
    if x_dpi < y_dpi:
        return round(width * pixel_aspect), height
    return width, round(height * pixel_aspect)


def _read_orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, _UPRIGHT_ORIENTATION))
    except Exception:
        return _UPRIGHT_ORIENTATION  # Viewers still show a picture whose EXIF is broken.
