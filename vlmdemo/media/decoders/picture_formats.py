"""Opening a picture with Pillow, and mending what Pillow gets wrong or leaves out in each format."""

import io
import mmap
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import pillow_heif
from PIL import Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from vlmdemo.media.decoders.container_crop import clean_aperture
from vlmdemo.media.decoders.truncated_jpeg import is_cut_jpeg

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # an editor's history can take megabytes

# Named, because Pillow also claims MPEG video, takes much for TGA, and hands EPS to Ghostscript.
_FORMATS = "JPEG PNG WEBP GIF TIFF BMP AVIF HEIF JPEG2000 ICO PPM PSD QOI PCX DDS"
_GREY_STEPS = {"L;2": 85, "L;4": 17}


@contextmanager
def forgiving() -> Iterator[None]:
    """The switch is the whole process's, and a decoding worker has one thread."""
    before, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, True
    try:
        yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = before


def identify(path: Path) -> ImageFile.ImageFile | None:
    """Open the file if it is a picture, and otherwise return None."""
    try:
        image = open_image(path)
    except UnidentifiedImageError:
        if is_cut_jpeg(path):  # FFmpeg would take it for a clip of one blank frame.
            raise OSError("it ends within its header") from None
        return None
    if _is_mjpeg(image, path):
        image.close()
        return None
    return image


def open_image(path: Path, mended: bytes | None = None) -> ImageFile.ImageFile:
    """Open the file, or its `mended` content in its place.

    `info` also gains `bit_depth` and `nclx_profile`, which is how the HEIF reader tells them, and `crop`.
    """
    with forgiving():  # of a wrong checksum on a PNG's optional chunk
        image = Image.open(io.BytesIO(mended) if mended else path, formats=_FORMATS.split())
    image.filename = ""  # with a name, Pillow maps an uncompressed file, and scrambles a TIFF that it must turn
    info, raw = image.info, image.tile[0].args if image.tile else None
    if image.format == "WEBP" and getattr(image, "is_animated", False):
        # What no frame covers is transparent, even where the header says that nothing is.
        vars(image).update(_mode="RGBA", rawmode="RGBA")
    elif image.format == "PNG" and "transparency" in info:  # the pixels are scaled to 8 bits, but not this colour
        if raw == "RGB;16B":
            info["transparency"] = tuple(each >> 8 for each in info["transparency"])
        elif raw in _GREY_STEPS:
            info["transparency"] *= _GREY_STEPS[raw]
    elif image.format == "BMP" and isinstance(raw, tuple) and raw[0] == "BGRX":
        with _mapped(path) as content:  # the fourth byte is unused only if it is always 0
            if content[image.tile[0].offset + 3 :: 4].strip(b"\0"):
                vars(image).update(_mode="RGBA", tile=[image.tile[0]._replace(args=("BGRA", *raw[1:]))])
    elif image.format in ("AVIF", "JPEG2000"):
        with _mapped(path) as content:
            info.update(_avif_tags(content[: 2**16]) if image.format == "AVIF" else _jpeg2000_tags(content))
            info["crop"] = clean_aperture(content[: 2**16], image.size) if image.format == "AVIF" else None
    return image


def _avif_tags(head: bytes) -> dict[str, object]:
    tags: dict[str, object] = {}
    if found := re.search(rb"colrnclx(.{4})", head, re.DOTALL):
        primaries, transfer = struct.unpack(">2H", found[1])
        tags["nclx_profile"] = {"color_primaries": primaries, "transfer_characteristics": transfer}
    if found := re.search(rb"pixi\0{4}.(.)", head, re.DOTALL):
        tags["bit_depth"] = found[1][0]
    return tags


def _jpeg2000_tags(content: mmap.mmap) -> dict[str, object]:
    found = re.search(rb"\xff\x4f\xff\x51.{38}(.)", content, re.DOTALL)
    return {"bit_depth": (found[1][0] & 0x7F) + 1} if found else {}


def _is_mjpeg(image: ImageFile.ImageFile, path: Path) -> bool:
    """JPEGs end to end. A camera may add a picture or two, but says so, or at least writes EXIF."""
    if image.format != "JPEG" or {"exif", "mp", "xmp"} & image.info.keys():
        return False
    with _mapped(path) as content:
        return len([each.start() for each in islice(re.finditer(rb"\xff\xd9\xff\xd8\xff", content), 3)]) == 3


@contextmanager
def _mapped(path: Path) -> Iterator[mmap.mmap]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content
