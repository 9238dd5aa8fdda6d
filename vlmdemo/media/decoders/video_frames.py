"""A decoded video frame to an upright RGB picture."""

import struct

import av
from PIL import Image, ImageChops, ImageFilter, ImageOps

from vlmdemo.media.decoders.colours import CONVERTED, to_rgb
from vlmdemo.media.decoders.container_crop import CROPPED
from vlmdemo.media.ffmpeg_colours import converted, is_hdr
from vlmdemo.media.items import PixelBox, Size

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
_PROGRESSIVE = 1  # FFmpeg's field order; 0 is unknown, and the rest are interlaced
_COMBED = 8  # levels by which the fields differ on average, where something has moved
_SIDEWAYS = (_FLIP.ROTATE_90, _FLIP.ROTATE_270, _FLIP.TRANSPOSE, _FLIP.TRANSVERSE)


def states_interlacing(stream: av.VideoStream) -> bool:
    """For codecs that do not mark their frames. MPEG-2 does, and a film on a DVD is progressive whatever it states."""
    return stream.codec_context.field_order > _PROGRESSIVE and stream.codec_context.name != "mpeg2video"


def describe(
    frame: av.VideoFrame, pixel_aspect: float, crop: PixelBox | None, interlaced: bool
) -> tuple[Size, tuple[str, ...]]:
    """Its upright size, and what `upright` does to it."""
    left, top, right, bottom = crop or (0, 0, frame.width, frame.height)
    width, height = max(1, round((right - left) * pixel_aspect)), bottom - top
    turn, bits = _turn(frame), max(each.bits for each in frame.format.components)
    done = {
        "Stretched to square pixels.": width != right - left,
        CROPPED: crop is not None,
        "Interlaced: where something moves, one of the two fields is used.": interlaced or frame.interlaced_frame,
        "Turned upright, as its container asks.": turn is not None,
        "Converted from HDR, with its highlights dimmed to fit.": is_hdr(frame),
        f"Reduced from {bits} to 8 bits.": bits > 8 and not is_hdr(frame),
    }
    colours = [note for note in to_rgb(converted(frame))[1] if not (is_hdr(frame) and note == CONVERTED)]
    notes = *(note for note in done if done[note]), *colours
    return ((height, width) if turn in _SIDEWAYS else (width, height)), notes


def upright(frame: av.VideoFrame, size: Size, stored: Size, crop: PixelBox | None, interlaced: bool) -> Image.Image:
    """`size` is what the clip's first frame, of the `stored` size, comes to."""
    image = to_rgb(converted(frame))[0]
    image.info = {}
    if (interlaced or frame.interlaced_frame) and image.height > 2:
        image = _deinterlaced(image)
    if image.size != stored:  # a recording of a window that was resized
        image = ImageOps.pad(image, stored, color="black")
    image = image.crop(crop) if crop else image
    if (turn := _turn(frame)) is not None:
        image = image.transpose(turn)
    return image if image.size == size else image.resize(size, Image.Resampling.BICUBIC)


def _deinterlaced(image: Image.Image) -> Image.Image:
    """FFmpeg's filters want the neighbouring frames, which a reader that seeks does not have."""
    width, height = image.size
    field = image.transform((width, height // 2), Image.Transform.AFFINE, (1, 0, 0, 0, 2, -0.5))
    smooth = field.resize(image.size, Image.Resampling.BILINEAR)
    combed = ImageChops.difference(image, smooth).convert("L").filter(ImageFilter.BoxBlur(2))
    return Image.composite(smooth, image, combed.point(lambda value: 255 * (value > _COMBED)))


def _turn(frame: av.VideoFrame) -> Image.Transpose | None:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    entries = (a, 0, 0, d) if abs(a) + abs(d) >= abs(b) + abs(c) else (0, b, c, 0)  # the nearest quarter turn
    return _TURNS.get(tuple((each > 0) - (each < 0) for each in entries))  # type: ignore[arg-type]
