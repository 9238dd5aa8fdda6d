"""Open a picture with Pillow, and make up for what Pillow gets wrong or leaves out in each format."""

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

from vlmdemo.media.decoders.container_crop import find_clean_aperture
from vlmdemo.media.decoders.truncated_jpeg import is_truncated_jpeg

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
# An editor's history can take megabytes of a PNG's text chunk, and Pillow would refuse the file.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY

# Without this list, Pillow would claim MPEG video, mistake other files for TGA, and run Ghostscript on EPS.
_FORMATS = (
    "JPEG",
    "PNG",
    "WEBP",
    "GIF",
    "TIFF",
    "BMP",
    "AVIF",
    "HEIF",
    "JPEG2000",
    "ICO",
    "PPM",
    "PSD",
    "QOI",
    "PCX",
    "DDS",
)
# Pillow scales 2-bit and 4-bit greys to 8 bits by these factors. The keys are its raw modes, which name stored pixels.
_GREY_SCALE_FACTORS = {"L;2": 85, "L;4": 17}

_AVIF_HEADER_BYTES = 2**16
# A `colr` box of type `nclx` begins with two H.273 codes of 16 bits each.
_AVIF_COLOUR_BOX = re.compile(rb"colrnclx(?P<codes>.{4})", re.DOTALL)
# A `pixi` box has four bytes of version and flags, the number of channels, and then the bits of each channel.
_AVIF_PIXEL_BOX = re.compile(rb"pixi\0{4}.(?P<bits>.)", re.DOTALL)
# A codestream starts with the markers SOC and SIZ. The field Ssiz of its first component comes 38 bytes later.
_JPEG2000_SIZ = re.compile(rb"\xff\x4f\xff\x51.{38}(?P<ssiz>.)", re.DOTALL)

_JPEG_BOUNDARY = re.compile(rb"\xff\xd9\xff\xd8\xff")  # One JPEG's EOI marker is followed by the next one's SOI.
_MIN_MJPEG_BOUNDARIES = 3


def open_if_picture(path: Path) -> ImageFile.ImageFile | None:
    """Open the file if it is a picture, and otherwise return None."""
    try:
        image = open_image(path)
    except UnidentifiedImageError:
        if is_truncated_jpeg(path):  # FFmpeg would take it for a clip of one blank frame.
            raise OSError("it ends within its header") from None
        return None
    if _is_mjpeg(image, path):
        image.close()
        return None
    return image


def open_image(path: Path, repaired_content: bytes | None = None) -> ImageFile.ImageFile:
    """Open the file, or `repaired_content` in its place, without decoding the pixels yet.

    The image's `info` may gain `bit_depth` and `nclx_profile`, which are the keys that pillow-heif uses for a HEIF.
    An AVIF's also gains `crop`, the box that its container asks for or None.
    """
    source = io.BytesIO(repaired_content) if repaired_content else path
    with _tolerate_bad_checksums():
        image = Image.open(source, formats=_FORMATS)
    # Given a name, Pillow memory-maps an uncompressed file, and then scrambles a TIFF that it must rotate.
    image.filename = ""

    if image.format == "WEBP" and is_animated(image):
        # What no frame covers is transparent, even where the header says that nothing is.
        vars(image).update(_mode="RGBA", rawmode="RGBA")  # Pillow has no public way to set the mode.
    elif image.format == "PNG":
        _scale_transparent_colour(image)
    elif image.format == "BMP":
        _restore_bmp_alpha(image, path)
    elif image.format == "AVIF":
        _add_avif_info(image, path)
    elif image.format == "JPEG2000":
        _add_jpeg2000_info(image, path)
    return image


def is_animated(image: Image.Image) -> bool:
    """Return whether the file has several frames. Pillow defines the attribute only for formats that can."""
    return getattr(image, "is_animated", False)


def get_decoder_arguments(image: ImageFile.ImageFile) -> object:
    """Return what Pillow will pass to its decoder. That is usually the raw mode, or a tuple that begins with it."""
    return image.tile[0].args if image.tile else None


@contextmanager
def _tolerate_bad_checksums() -> Iterator[None]:
    """Let Pillow open a PNG that has a wrong checksum on an optional chunk.

    The switch is global, which is safe because a worker decodes on one thread.
    """
    previous = ImageFile.LOAD_TRUNCATED_IMAGES
    ImageFile.LOAD_TRUNCATED_IMAGES = True
    try:
        yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = previous


def _scale_transparent_colour(png: ImageFile.ImageFile) -> None:
    """Scale the colour in a PNG's `tRNS` chunk to 8 bits. Pillow scales the pixels, but not this colour."""
    if "transparency" not in png.info:
        return
    raw_mode = get_decoder_arguments(png)
    if raw_mode == "RGB;16B":
        png.info["transparency"] = tuple(channel >> 8 for channel in png.info["transparency"])
    elif isinstance(raw_mode, str) and raw_mode in _GREY_SCALE_FACTORS:
        png.info["transparency"] *= _GREY_SCALE_FACTORS[raw_mode]


def _restore_bmp_alpha(bmp: ImageFile.ImageFile, path: Path) -> None:
    """Read the fourth byte of a 32-bit BMP's pixels as alpha, unless it is 0 in all of them. Pillow ignores it."""
    arguments = get_decoder_arguments(bmp)
    if not isinstance(arguments, tuple) or arguments[0] != "BGRX":
        return
    tile = bmp.tile[0]
    with _map_file(path) as content:
        fourth_bytes = content[tile.offset + 3 :: 4]
    if fourth_bytes.strip(b"\0"):
        tile_with_alpha = tile._replace(args=("BGRA", *arguments[1:]))
        vars(bmp).update(_mode="RGBA", tile=[tile_with_alpha])  # Pillow has no public way to set the mode.


def _add_avif_info(avif: ImageFile.ImageFile, path: Path) -> None:
    with path.open("rb") as file:
        header = file.read(_AVIF_HEADER_BYTES)
    colour_box = _AVIF_COLOUR_BOX.search(header)
    if colour_box:
        primaries, transfer = struct.unpack(">2H", colour_box["codes"])
        avif.info["nclx_profile"] = {"color_primaries": primaries, "transfer_characteristics": transfer}
    pixel_box = _AVIF_PIXEL_BOX.search(header)
    if pixel_box:
        avif.info["bit_depth"] = ord(pixel_box["bits"])
    avif.info["crop"] = find_clean_aperture(header, avif.size)


def _add_jpeg2000_info(image: ImageFile.ImageFile, path: Path) -> None:
    with _map_file(path) as content:
        siz = _JPEG2000_SIZ.search(content)
        if siz:
            # The top bit of Ssiz says whether samples are signed, and the rest is their depth less one.
            image.info["bit_depth"] = (ord(siz["ssiz"]) & 0x7F) + 1


def _is_mjpeg(image: ImageFile.ImageFile, path: Path) -> bool:
    """Return whether this is a Motion JPEG video, which is many JPEGs end to end.

    A camera may append a picture or two to a photo. But it says so in Multi-Picture or XMP data, or at least has EXIF.
    """
    if image.format != "JPEG" or any(key in image.info for key in ("exif", "mp", "xmp")):
        return False
    with _map_file(path) as content:
        boundary_count = sum(1 for _ in islice(_JPEG_BOUNDARY.finditer(content), _MIN_MJPEG_BOUNDARIES))
    return boundary_count == _MIN_MJPEG_BOUNDARIES


@contextmanager
def _map_file(path: Path) -> Iterator[mmap.mmap]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content
