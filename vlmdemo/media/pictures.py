"""Whatever Pillow reads: photos, scans with pages, and animations."""

import io
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from pathlib import Path

import pillow_heif
from PIL import ExifTags, Image, ImageCms, ImageOps, ImageSequence, UnidentifiedImageError

from vlmdemo.errors import UserError
from vlmdemo.media.items import Clip, Media, Picture, Timeline
from vlmdemo.media.pages import Pages, page_numbers

pillow_heif.register_heif_opener()

# Named, because Pillow also claims MPEG video and hands EPS to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF", "JPEG2000", "ICO", "PPM")
_ANIMATED = {"GIF", "PNG", "WEBP", "AVIF"}


def open_pictures(path: Path, digest: str, wanted: Pages, max_pages: int) -> list[Media]:
    """Nothing if the file is not an image."""
    try:
        image = Image.open(path, formats=_FORMATS)
    except UnidentifiedImageError:
        return []
    except Image.DecompressionBombError:
        raise UserError(f"{path.name} has too many pixels to decode safely. Scale it down first.") from None
    with image:
        count = getattr(image, "n_frames", 1)
        if count > 1 and image.format in _ANIMATED:
            return [_animation(image, path, digest)]
        pages: Sequence[int | None] = page_numbers(path, count, wanted, max_pages) if image.format == "TIFF" else [None]
    pictures: list[Media] = []
    for page in pages:
        upright, notes = _decode(path, digest, page)  # now, so that a damaged file is refused when it is attached
        pictures.append(Picture(path, digest, upright.size, notes, partial(_load, path, digest, page), page))
    return pictures


def _load(path: Path, digest: str, page: int | None) -> Image.Image:
    return _decode(path, digest, page)[0]


@lru_cache(maxsize=1)  # opening a picture is nearly always followed by loading it
def _decode(path: Path, _digest: str, page: int | None) -> tuple[Image.Image, tuple[str, ...]]:
    with Image.open(path, formats=_FORMATS) as image:
        if page:
            image.seek(page - 1)
        turned = image.getexif().get(ExifTags.Base.Orientation, 1) in range(2, 9)
        ImageOps.exif_transpose(image, in_place=True)
        rgb, notes = _to_rgb(image)
    return rgb, ("Turned upright, as its EXIF orientation asks.",) * turned + notes


def _to_rgb(image: Image.Image) -> tuple[Image.Image, tuple[str, ...]]:
    notes = []
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):  # a plain conversion would clip at 255
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
        notes.append("Reduced from 16 to 8 bits.")
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if image.getchannel("A").getextrema() != (255, 255):
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
            notes.append("Transparent parts were put on white.")
    if image.mode == "CMYK":
        notes.append("Converted from CMYK to RGB.")
    else:
        image = image.convert("RGB")
    if profile and (managed := _to_srgb(image, profile)):
        return managed, (*notes, "Colours converted from its own profile to sRGB.")
    return image if image.mode == "RGB" else image.convert("RGB"), tuple(notes)


def _to_srgb(image: Image.Image, profile: bytes) -> Image.Image | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "srgb" in ImageCms.getProfileDescription(source).lower():
            return None
        return ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB")
    except (OSError, ImageCms.PyCMSError):
        return None  # viewers also ignore a profile that is broken or meant for another mode


def _animation(image: Image.Image, path: Path, digest: str) -> Clip:
    delays = []
    for frame in ImageSequence.Iterator(image):
        frame.load()  # WebP and AVIF state a frame's delay only once it is decoded
        delay = frame.info.get("duration", 0)
        delays.append((delay if delay > 10 else 100) / 1000)  # as browsers play it
    *times, duration = accumulate(delays, initial=0.0)
    notes = ("An animation, read as a video.",)
    return Clip(path, digest, image.size, notes, Timeline.of(times, duration), partial(_animation_frames, path))


def _animation_frames(path: Path, numbers: Sequence[int]) -> Iterator[Image.Image]:
    with Image.open(path, formats=_FORMATS) as image:
        for number in numbers:
            image.seek(number)
            yield _to_rgb(image)[0]
