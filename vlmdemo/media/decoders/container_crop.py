"""Read the crop that a file's container asks for, which neither Pillow nor PyAV reports.

MP4, MOV and AVIF are made of nested *boxes*, each with a length and a four-letter type. Matroska and WebM are made of
nested *elements*, each with an ID, a size and a value.
"""

import io
import re
import struct
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO

from vlmdemo.media.items import PixelBox, Size

CROPPED_NOTE = "Cropped, as its container asks."

_HEAD_BYTES = 2**16

_FIRST_BOX_TYPES = (b"ftyp", b"moov", b"wide", b"mdat")  # An MP4 or a MOV begins with one of these.
# A box's header has a 32-bit length and the type. If that length is 1, the real one follows in 64 bits.
_SHORT_HEADER_BYTES = 8
_LONG_HEADER = struct.Struct(">I4sQ")
# These limits keep a damaged file from taking long or filling the memory.
_MAX_BOX_COUNT = 64
_MAX_BOX_LENGTH = 2**48
_MAX_READ_BYTES = 2**26
# The clean aperture box is 40 (0x28) bytes long. It holds four fractions, each as two 32-bit numbers.
_CLAP_BOX = re.compile(rb"\0\0\0\x28clap(?P<fractions>.{32})", re.DOTALL)

# These are the IDs of Matroska's elements.
_EBML_HEADER_ID = b"\x1a\x45\xdf\xa3"
_CLUSTER_ID = b"\x1f\x43\xb6\x75"  # The frames are in clusters, and the tracks are described before the first.
_PIXEL_WIDTH_ID = b"\xb0"
_PIXEL_HEIGHT_ID = b"\xba"
_PIXEL_CROP_BOTTOM_ID = b"\x54\xaa"
_PIXEL_CROP_TOP_ID = b"\x54\xbb"
_PIXEL_CROP_LEFT_ID = b"\x54\xcc"
_PIXEL_CROP_RIGHT_ID = b"\x54\xdd"
_SIZED_NUMBER = rb"(?:\x81.|\x82..)"  # The size 0x81 announces a value of one byte, and 0x82 one of two.
_TRACK_START = _PIXEL_WIDTH_ID + _SIZED_NUMBER + _PIXEL_HEIGHT_ID  # A video track has a width and a height.
_WIDTH_ELEMENT = _PIXEL_WIDTH_ID + rb"(?P<width>%b)" % _SIZED_NUMBER
_REST_OF_TRACK = rb"(?P<rest>(?:(?!%b).){0,80})" % _TRACK_START  # Up to 80 bytes, but none of the next track.
_VIDEO_TRACK = re.compile(_WIDTH_ELEMENT + _PIXEL_HEIGHT_ID + _REST_OF_TRACK, re.DOTALL)
_PIXEL_CROP = re.compile(rb"(?P<id>\x54[\xaa\xbb\xcc\xdd])(?P<pixels>%b)" % _SIZED_NUMBER, re.DOTALL)


def find_video_crop(path: Path, size: Size, track_index: int) -> PixelBox | None:
    """Return the part to show of a video track whose frames have this size, or None to show all of it.

    `track_index` counts the tracks of every kind, including sound.
    """
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        if head.startswith(_EBML_HEADER_ID):
            return _find_matroska_crop(head, size)
        first_box_type = head[4:8]
        if first_box_type not in _FIRST_BOX_TYPES:
            return None
        movie_box = next(_read_boxes(file, b"moov"), b"")
    track_boxes = _read_boxes(io.BytesIO(movie_box), b"trak")
    track_box = next(islice(track_boxes, track_index, None), b"")
    return find_clean_aperture(track_box, size)


def find_clean_aperture(header: bytes, size: Size) -> PixelBox | None:
    """Return the crop in the first `clap` box of an AVIF, MP4 or MOV header, or None if there is no valid one.

    That box gives the crop's width and height, and the offset of its centre from the picture's.
    """
    match = _CLAP_BOX.search(header)
    if not match:
        return None
    fractions = list(struct.iter_unpack(">2i", match["fractions"]))
    if any(denominator == 0 for _, denominator in fractions):
        return None
    crop_width, crop_height, x_offset, y_offset = (numerator / denominator for numerator, denominator in fractions)
    width, height = size
    left = round((width - crop_width) / 2 + x_offset)
    top = round((height - crop_height) / 2 + y_offset)
    crop = (left, top, left + round(crop_width), top + round(crop_height))
    return crop if _is_proper_crop(crop, size) else None


def _read_boxes(file: IO[bytes], wanted_type: bytes) -> Iterator[bytes]:
    """Yield the content of each top-level box of this type."""
    position = 0
    for _ in range(_MAX_BOX_COUNT):
        file.seek(position)
        header = file.read(_LONG_HEADER.size).ljust(_LONG_HEADER.size, b"\0")
        length, box_type, long_length = _LONG_HEADER.unpack(header)
        header_length = _SHORT_HEADER_BYTES
        if length == 1:
            length = long_length
            header_length = _LONG_HEADER.size
        if not header_length <= length < _MAX_BOX_LENGTH:
            return
        if box_type == wanted_type:
            file.seek(position + header_length)
            yield file.read(min(length - header_length, _MAX_READ_BYTES))
        position += length


def _find_matroska_crop(head: bytes, size: Size) -> PixelBox | None:
    """Return the crop of the first video track that has this width.

    Its PixelCrop elements, which say how much to take off each side, follow its PixelWidth and PixelHeight.
    """
    width, height = size
    before_frames, _, _ = head.partition(_CLUSTER_ID)
    for track in _VIDEO_TRACK.finditer(before_frames):
        if _parse_sized_number(track["width"]) != width:
            continue
        margins = {match["id"]: _parse_sized_number(match["pixels"]) for match in _PIXEL_CROP.finditer(track["rest"])}
        crop = (
            margins.get(_PIXEL_CROP_LEFT_ID, 0),
            margins.get(_PIXEL_CROP_TOP_ID, 0),
            width - margins.get(_PIXEL_CROP_RIGHT_ID, 0),
            height - margins.get(_PIXEL_CROP_BOTTOM_ID, 0),
        )
        return crop if _is_proper_crop(crop, size) else None
    return None


def _parse_sized_number(size_and_value: bytes) -> int:
    return int.from_bytes(size_and_value[1:])


def _is_proper_crop(crop: PixelBox, size: Size) -> bool:
    """Return whether the box lies inside the picture, and leaves something out."""
    left, top, right, bottom = crop
    width, height = size
    is_inside = 0 <= left < right <= width and 0 <= top < bottom <= height
    return is_inside and crop != (0, 0, width, height)
