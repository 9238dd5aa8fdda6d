"""A decoded video frame to an upright RGB picture."""

import struct
from functools import cache

import av
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from PIL import Image, ImageOps

from vlmdemo.media.colours import HDR_TRANSFERS, to_rgb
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
        "Converted from HDR; the brightest highlights become white.": _is_hdr(frame),
        f"Reduced from {bits} to 8 bits.": bits > 8 and not _is_hdr(frame),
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


def from_hdr(image: Image.Image, primaries: int, transfer: int) -> Image.Image:
    frame = av.VideoFrame.from_image(image)
    frame.color_primaries, frame.color_trc = primaries, transfer
    return converted(frame)


def converted(frame: av.VideoFrame) -> Image.Image:
    """With any transparency. HDR is brought to sRGB; other colours are left to `to_rgb`."""
    mode, layout = ("RGBA", "rgba") if _has_alpha(frame) else ("RGB", "rgb24")
    hdr = _is_hdr(frame)
    trc, primaries = (ColorTrc.IEC61966_2_1, ColorPrimaries.BT709) if hdr else (None, None)
    rgb = _converter(hdr).reformat(frame, format=layout, dst_color_trc=trc, dst_color_primaries=primaries)
    plane = rgb.planes[0]
    if plane.line_size < 0:  # stored bottom row first
        image = Image.frombytes(mode, (rgb.width, rgb.height), bytes(plane), "raw", mode, -plane.line_size, -1)
    else:
        image = Image.frombytes(mode, (rgb.width, rgb.height), memoryview(plane), "raw", mode, plane.line_size)
    image.info = {} if hdr else {"nclx_profile": {"color_primaries": frame.color_primaries}}
    return image


@cache
def _converter(_hdr: bool) -> VideoReformatter:
    """Kept, since the tables for HDR take seconds to build."""
    return VideoReformatter()


def _is_hdr(frame: av.VideoFrame) -> bool:
    return frame.color_trc in HDR_TRANSFERS


def _has_alpha(frame: av.VideoFrame) -> bool:
    return frame.format.has_palette or any(each.is_alpha for each in frame.format.components)


def _turn(frame: av.VideoFrame) -> Image.Transpose | None:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    entries = (a, 0, 0, d) if abs(a) + abs(d) >= abs(b) + abs(c) else (0, b, c, 0)  # the nearest quarter turn
    return _TURNS.get(tuple((each > 0) - (each < 0) for each in entries))  # type: ignore[arg-type]
