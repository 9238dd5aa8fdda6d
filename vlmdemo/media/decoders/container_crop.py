"""The crop that a container asks for. Neither Pillow nor PyAV tells it."""

import io
import re
import struct
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO

from vlmdemo.media.items import PixelBox, Size

CROPPED = "Cropped, as its container asks."
_MOST_HEADER = 2**26
_MATROSKA_VIDEO = rb"\xb0(\x81.|\x82..)\xba((?:(?!\xb0(?:\x81.|\x82..)\xba).){0,80})"  # up to the next track's


def clean_aperture(header: bytes, size: Size) -> PixelBox | None:
    """From the `clap` box of an AVIF, MP4 or MOV: a size, and how far its middle lies from the picture's."""
    if not (found := re.search(rb"\0\0\0\x28clap(.{32})", header, re.DOTALL)):
        return None
    numbers = struct.unpack(">8i", found[1])
    if not all(numbers[1::2]):
        return None
    width, height, across, down = (over / under for over, under in zip(numbers[::2], numbers[1::2], strict=True))
    left, top = round((size[0] - width) / 2 + across), round((size[1] - height) / 2 + down)
    return _checked((left, top, left + round(width), top + round(height)), size)


def video_crop(path: Path, size: Size, track: int) -> PixelBox | None:
    with path.open("rb") as file:
        if (head := file.read(2**16)).startswith(b"\x1a\x45\xdf\xa3"):
            return _matroska_crop(head, size)
        if head[4:8] not in (b"ftyp", b"moov", b"wide", b"mdat"):
            return None
        movie = io.BytesIO(next(_boxes(file, b"moov"), b""))
    return clean_aperture(next(islice(_boxes(movie, b"trak"), track, None), b""), size)


def _boxes(file: IO[bytes], wanted: bytes) -> Iterator[bytes]:
    """The content of each top-level box of that kind."""
    at = 0
    for _ in range(64):
        file.seek(at)
        length, kind, long_length = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
        start, length = (16, long_length) if length == 1 else (8, length)
        if not start <= length < 2**48:
            return
        if kind == wanted:
            file.seek(at + start)
            yield file.read(min(length - start, _MOST_HEADER))
        at += length


def _matroska_crop(head: bytes, size: Size) -> PixelBox | None:
    """PixelCropLeft and the others follow the PixelWidth and PixelHeight of a track's Video element."""
    videos = re.findall(_MATROSKA_VIDEO, head.partition(b"\x1f\x43\xb6\x75")[0], re.DOTALL)
    video = next((rest for width, rest in videos if int.from_bytes(width[1:]) == size[0]), b"")
    found = re.findall(rb"\x54([\xaa\xbb\xcc\xdd])(?:\x81(.)|\x82(..))", video, re.DOTALL)
    cuts = {side: int.from_bytes(short or long) for side, short, long in found}
    left, top, right, bottom = (cuts.get(side, 0) for side in (b"\xcc", b"\xbb", b"\xdd", b"\xaa"))
    return _checked((left, top, size[0] - right, size[1] - bottom), size)


def _checked(box: PixelBox, size: Size) -> PixelBox | None:
    inside = 0 <= box[0] < box[2] <= size[0] and 0 <= box[1] < box[3] <= size[1]
    return box if inside and box != (0, 0, *size) else None
