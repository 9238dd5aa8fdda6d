"""Turn a decoded video frame into an upright RGB picture, as a player shows it.

An *interlaced* frame is woven from two *fields*, its even and its odd rows, which were recorded at different times.
Where something has moved between them, its edges look like a comb.
"""

import struct
from functools import cache
from typing import NamedTuple

import av
from av.video.reformatter import VideoReformatter
from PIL import Image, ImageChops, ImageFilter, ImageOps

from vlmdemo.media.decoders.colour_spaces import HDR_TRANSFERS
from vlmdemo.media.decoders.colours import convert_to_rgb
from vlmdemo.media.decoders.container_crop import CROPPED_NOTE
from vlmdemo.media.items import PixelBox, Size

# A container asks for a rotation or a mirroring with a display matrix. The keys are the signs of its top left entries,
# which FFmpeg calls a, b, c and d.
_TRANSPOSE_BY_SIGNS = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
_SIDEWAYS_TRANSPOSES = (
    Image.Transpose.ROTATE_90,
    Image.Transpose.ROTATE_270,
    Image.Transpose.TRANSPOSE,
    Image.Transpose.TRANSVERSE,
)
_FIELD_ORDER_PROGRESSIVE = 1  # In FFmpeg's AVFieldOrder, 0 is unknown, and all higher values are interlaced.
_MIN_COMBING_LEVELS = 8  # Where something has moved, the fields differ by more than this on average, out of 255.


class FrameFormat(NamedTuple):
    """How every frame of a clip is brought to the same upright size. It is worked out from the first frame."""

    stored_size: Size
    crop: PixelBox | None  # It is in the stored frame's pixels.
    size: Size  # The size after cropping, stretching to square pixels and turning upright.
    is_stretched: bool
    is_interlaced: bool  # The stream says so for all its frames. A single frame may say so too.


def is_stream_interlaced(stream: av.VideoStream) -> bool:
    """Return whether a stream says that it is interlaced, which matters for codecs that do not mark each frame.

    MPEG-2 does mark them, and a film on a DVD is progressive whatever its stream says.
    """
    codec = stream.codec_context
    return codec.field_order > _FIELD_ORDER_PROGRESSIVE and codec.name != "mpeg2video"


def plan_frame_format(
    first_frame: av.VideoFrame, crop: PixelBox | None, pixel_aspect: float, is_interlaced: bool
) -> FrameFormat:
    """Return the format of a clip's frames. `pixel_aspect` is the width of a stored pixel over its height."""
    stored_size = (first_frame.width, first_frame.height)
    left, top, right, bottom = crop or (0, 0, *stored_size)
    cropped_width = right - left
    width = max(1, round(cropped_width * pixel_aspect))
    height = bottom - top
    is_sideways = _find_transpose(first_frame) in _SIDEWAYS_TRANSPOSES
    return FrameFormat(
        stored_size=stored_size,
        crop=crop,
        size=(height, width) if is_sideways else (width, height),
        is_stretched=width != cropped_width,
        is_interlaced=is_interlaced,
    )


def list_frame_notes(frame: av.VideoFrame, frame_format: FrameFormat) -> list[str]:
    """Return a note for each thing that `render_upright` does to this frame."""
    notes = []
    if frame_format.is_stretched:
        notes.append("Stretched to square pixels.")
    if frame_format.crop is not None:
        notes.append(CROPPED_NOTE)
    if frame_format.is_interlaced or frame.interlaced_frame:
        notes.append("Interlaced: where something moves, one of the two fields is used.")
    if _find_transpose(frame) is not None:
        notes.append("Turned upright, as its container asks.")

    is_hdr = frame.color_trc in HDR_TRANSFERS
    bits = max(component.bits for component in frame.format.components)
    if is_hdr:
        notes.append("Converted from HDR, with its highlights dimmed to fit.")
    elif bits > 8:
        notes.append(f"Reduced from {bits} to 8 bits.")
    _, colour_notes = convert_to_rgb(convert_frame(frame), note_colour_space=not is_hdr)
    return [*notes, *colour_notes]


def render_upright(frame: av.VideoFrame, frame_format: FrameFormat) -> Image.Image:
    image, _ = convert_to_rgb(convert_frame(frame))
    image.info = {}
    is_interlaced = frame_format.is_interlaced or frame.interlaced_frame
    if is_interlaced and image.height > 2:
        image = _deinterlace(image)
    if image.size != frame_format.stored_size:  # This happens in a recording of a window that was resized.
        image = ImageOps.pad(image, frame_format.stored_size, color="black")
    if frame_format.crop:
        image = image.crop(frame_format.crop)
    transpose = _find_transpose(frame)
    if transpose is not None:
        image = image.transpose(transpose)
    if image.size != frame_format.size:
        image = image.resize(frame_format.size, Image.Resampling.BICUBIC)
    return image


def convert_frame(frame: av.VideoFrame) -> Image.Image:
    """Return a frame as an RGB or RGBA image. It is still in its own colour space, which its `info` names."""
    has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
    mode = "RGBA" if has_alpha else "RGB"
    converted = _get_reformatter().reformat(frame, format="rgba" if has_alpha else "rgb24")
    size = (converted.width, converted.height)
    plane = converted.planes[0]
    if plane.line_size < 0:  # The bottom row is stored first, which the last argument tells Pillow.
        image = Image.frombytes(mode, size, bytes(plane), "raw", mode, -plane.line_size, -1)
    else:
        image = Image.frombytes(mode, size, memoryview(plane), "raw", mode, plane.line_size)
    codes = {"color_primaries": frame.color_primaries, "transfer_characteristics": frame.color_trc}
    image.info = {"nclx_profile": codes}
    return image


@cache
def _get_reformatter() -> VideoReformatter:
    """Return the one reformatter that all frames share, so that FFmpeg need not set up its conversion for each."""
    return VideoReformatter()


def _deinterlace(image: Image.Image) -> Image.Image:
    """Return the picture with its combed parts taken from one field alone.

    FFmpeg's filters for this need the neighbouring frames, which a reader that seeks does not have.
    """
    width, height = image.size
    # This affine transform takes row y from row 2y. Pillow maps their centres, and 2 * (y + 0.5) - 0.5 is 2y + 0.5.
    every_other_row = (1, 0, 0, 0, 2, -0.5)
    field = image.transform((width, height // 2), Image.Transform.AFFINE, every_other_row)
    from_one_field = field.resize(image.size, Image.Resampling.BILINEAR)
    difference = ImageChops.difference(image, from_one_field).convert("L").filter(ImageFilter.BoxBlur(2))
    combed_mask = difference.point(lambda level: 255 if level > _MIN_COMBING_LEVELS else 0)
    return Image.composite(from_one_field, image, combed_mask)


def _find_transpose(frame: av.VideoFrame) -> Image.Transpose | None:
    """Return what turns a frame upright, or None if it is upright. Any angle is rounded to a quarter turn."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))  # The matrix is 3 × 3, stored row by row.
    keeps_axes = abs(a) + abs(d) >= abs(b) + abs(c)
    if keeps_axes:
        return _TRANSPOSE_BY_SIGNS.get((_get_sign(a), 0, 0, _get_sign(d)))
    return _TRANSPOSE_BY_SIGNS.get((0, _get_sign(b), _get_sign(c), 0))


def _get_sign(number: int) -> int:
    if number == 0:
        return 0
    return 1 if number > 0 else -1
