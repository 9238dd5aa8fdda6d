"""FFmpeg's conversion of a frame to RGB."""

from functools import cache

import av
from av.video.reformatter import VideoReformatter
from PIL import Image

from vlmdemo.media.colour_codes import HDR_TRANSFERS


def converted(frame: av.VideoFrame) -> Image.Image:
    """With any transparency. Its colour space is left to `to_rgb`."""
    mode, layout = ("RGBA", "rgba") if _has_alpha(frame) else ("RGB", "rgb24")
    rgb = _converter().reformat(frame, format=layout)
    plane = rgb.planes[0]
    if plane.line_size < 0:  # stored bottom row first
        image = Image.frombytes(mode, (rgb.width, rgb.height), bytes(plane), "raw", mode, -plane.line_size, -1)
    else:
        image = Image.frombytes(mode, (rgb.width, rgb.height), memoryview(plane), "raw", mode, plane.line_size)
    codes = {"color_primaries": frame.color_primaries, "transfer_characteristics": frame.color_trc}
    image.info = {"nclx_profile": codes}
    return image


@cache
def _converter() -> VideoReformatter:
    return VideoReformatter()


def is_hdr(frame: av.VideoFrame) -> bool:
    return frame.color_trc in HDR_TRANSFERS


def _has_alpha(frame: av.VideoFrame) -> bool:
    return frame.format.has_palette or any(each.is_alpha for each in frame.format.components)
