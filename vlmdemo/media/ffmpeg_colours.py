"""FFmpeg's conversion of a frame to RGB, which also brings HDR down to sRGB."""

from functools import cache

import av
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from PIL import Image

from vlmdemo.media.colour_codes import HDR_TRANSFERS


def from_hdr(image: Image.Image, primaries: int, transfer: int) -> Image.Image:
    frame = av.VideoFrame.from_image(image)
    frame.color_primaries, frame.color_trc = primaries, transfer
    return converted(frame)


def converted(frame: av.VideoFrame) -> Image.Image:
    """With any transparency. HDR is brought to sRGB; other colours are left to `to_rgb`."""
    mode, layout = ("RGBA", "rgba") if _has_alpha(frame) else ("RGB", "rgb24")
    hdr = is_hdr(frame)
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


def is_hdr(frame: av.VideoFrame) -> bool:
    return frame.color_trc in HDR_TRANSFERS


def _has_alpha(frame: av.VideoFrame) -> bool:
    return frame.format.has_palette or any(each.is_alpha for each in frame.format.components)
