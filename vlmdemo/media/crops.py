"""The crop that a container asks for. Neither Pillow nor PyAV tells it."""

import re
import struct
from pathlib import Path
from typing import IO

from vlmdemo.media.items import PixelBox, Size

CROPPED = "Cropped, as its container asks."
_MOST_HEADER = 2**26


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


def video_crop(path: Path, size: Size) -> PixelBox | None:
    with path.open("rb") as file:
        if (head := file.read(2**16)).startswith(b"\x1a\x45\xdf\xa3"):
            return _matroska_crop(head, size)
        return clean_aperture(_movie_header(file), size) if head[4:8] in (b"ftyp", b"moov", b"wide", b"mdat") else None


def _movie_header(file: IO[bytes]) -> bytes:
    at = 0
    for _ in range(64):
        file.seek(at)
        length, kind, long_length = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
        if kind == b"moov":
            return file.read(min(length, _MOST_HEADER))
        if not 8 <= (length := long_length if length == 1 else length) < 2**48:
            break
        at += length
    return b""


def _matroska_crop(head: bytes, size: Size) -> PixelBox | None:
    """PixelCropLeft and the others follow the PixelWidth and PixelHeight of a track's Video element."""
    video = re.search(rb"\xb0(?:\x81.|\x82..)\xba.{0,80}", head.partition(b"\x1f\x43\xb6\x75")[0], re.DOTALL)
    found = re.findall(rb"\x54([\xaa\xbb\xcc\xdd])(?:\x81(.)|\x82(..))", video[0] if video else b"", re.DOTALL)
    cuts = {side: int.from_bytes(short or long) for side, short, long in found}
    left, top, right, bottom = (cuts.get(side, 0) for side in (b"\xcc", b"\xbb", b"\xdd", b"\xaa"))
    return _checked((left, top, size[0] - right, size[1] - bottom), size)


def _checked(box: PixelBox, size: Size) -> PixelBox | None:
    inside = 0 <= box[0] < box[2] <= size[0] and 0 <= box[1] < box[3] <= size[1]
    return box if inside and box != (0, 0, *size) else None
