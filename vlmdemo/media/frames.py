"""A decoded video frame to an upright RGB picture."""

import struct

import av
from PIL import Image, ImageOps

from vlmdemo.media.colours import to_rgb
from vlmdemo.media.ffmpeg_colours import converted, is_hdr
from vlmdemo.media.items import Size

_FLIP = Image.Transpose
# By the signs of the display matrix's first two rows.
_TURNS = {
    (-1, 0, 0, 1): _FLIP.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): _FLIP.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): _FLIP.ROTATE_180,
    (0, -1, 1, 0): _FLIP.ROTATE_90,
    (0, 1, -1, 0): _FLIP.ROTATE_270,
    (0, 1, 1, 0): _FLIP.TRANSPOSE,
    (0, -1, -1, 0): _FLIP.TRANSVERSE,
}
_SIDEWAYS = (_FLIP.ROTATE_90, _FLIP.ROTATE_270, _FLIP.TRANSPOSE, _FLIP.TRANSVERSE)


def describe(frame: av.VideoFrame, pixel_aspect: float) -> tuple[Size, tuple[str, ...]]:
    """Its upright size, and what `upright` does to it."""
    width, height = max(1, round(frame.width * pixel_aspect)), frame.height
    turn, bits = _turn(frame), max(each.bits for each in frame.format.components)
    done = {
        "Stretched to square pixels.": width != frame.width,
        "Turned upright, as its container asks.": turn is not None,
        "Converted from HDR; the brightest highlights become white.": is_hdr(frame),
        f"Reduced from {bits} to 8 bits.": bits > 8 and not is_hdr(frame),
    }
    notes = *(note for note in done if done[note]), *to_rgb(converted(frame))[1]
    return ((height, width) if turn in _SIDEWAYS else (width, height)), notes


def upright(frame: av.VideoFrame, size: Size, stored: Size) -> Image.Image:
    """`size` is what the clip's first frame, of the `stored` size, comes to."""
    image = to_rgb(converted(frame))[0]
    image.info = {}
    if image.size != stored:  # a recording of a window that was resized
        image = ImageOps.pad(image, stored, color="black")
    if (turn := _turn(frame)) is not None:
        image = image.transpose(turn)
    return image if image.size == size else image.resize(size, Image.Resampling.BICUBIC)


def _turn(frame: av.VideoFrame) -> Image.Transpose | None:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    entries = (a, 0, 0, d) if abs(a) + abs(d) >= abs(b) + abs(c) else (0, b, c, 0)  # the nearest quarter turn
    return _TURNS.get(tuple((each > 0) - (each < 0) for each in entries))  # type: ignore[arg-type]
