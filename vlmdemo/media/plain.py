"""Tell whether Pillow alone opens a file to the same pixels as we do. Such a file is called a *plain* picture."""

import hashlib
import pickle
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from PIL import Image, ImageOps

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.media.decoding import WorkerJob
from vlmdemo.media.items import Media, Picture
from vlmdemo.media.worker_pool import run_in_worker

# Any installation of Pillow reads these. Our workers also have a plugin for HEIC, which must not count.
_BUILT_IN_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")


@lru_cache(maxsize=256)
def is_plain_picture(media: Media) -> bool:
    """Decode the file both ways, and return whether the pixels are the same."""
    if not isinstance(media, Picture) or media.region:
        return False
    width, height = media.size
    job = WorkerJob(
        file_name=media.path.name,
        pickled_function=pickle.dumps(_hash_with_pillow_in_worker),
        timeout_s=Settings().decode_seconds,
        max_pixels=2 * width * height,  # Pillow warns from half of its limit on.
        arguments=(media.path,),
    )
    try:
        (pillow_digest,) = run_in_worker(job)
    except UserError:
        return False
    return bool(pillow_digest == _hash_pixels(media.load()))


def _hash_with_pillow_in_worker(path: Path) -> Iterator[str]:
    with Image.open(path, formats=_BUILT_IN_FORMATS) as image:
        yield _hash_pixels(ImageOps.exif_transpose(image).convert("RGB"))


def _hash_pixels(image: Image.Image) -> str:
    digest = hashlib.sha256(repr(image.size).encode())
    digest.update(image.tobytes())
    return digest.hexdigest()
