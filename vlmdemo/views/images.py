"""Shrink and encode pictures, for the browser and for files."""

import base64
import io

from PIL import Image

_DEFAULT_JPEG_QUALITY = 88
_MAX_SUBSAMPLED_QUALITY = 80  # Above this quality, a JPEG keeps its colour at full resolution.


def shrink_image(image: Image.Image, max_side: int) -> Image.Image:
    """Return a copy whose longer side is at most `max_side`."""
    scale = min(1, max_side / max(image.size))
    width = max(1, round(image.width * scale))
    height = max(1, round(image.height * scale))
    return image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=1.5)


def encode_jpeg(image: Image.Image, quality: int = _DEFAULT_JPEG_QUALITY) -> bytes:
    subsampling = "4:4:4" if quality > _MAX_SUBSAMPLED_QUALITY else "4:2:0"
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality, subsampling=subsampling)
    return buffer.getvalue()


def encode_png(image: Image.Image) -> bytes:
    """Return the picture as a PNG with the fastest compression and no colour profile."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1, icc_profile=None)
    return buffer.getvalue()


def encode_data_url(image: Image.Image, quality: int = _DEFAULT_JPEG_QUALITY) -> str:
    """Return the picture as a JPEG in a `data:` URL."""
    return "data:image/jpeg;base64," + base64.b64encode(encode_jpeg(image, quality)).decode()
