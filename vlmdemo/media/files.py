"""A path to pictures and clips, whose decoding is left to a worker."""

import hashlib
import pickle
import stat
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from vlmdemo.core.errors import FileError, UserError
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import show_bytes
from vlmdemo.media.items import Clip, Media, Picture, PixelBox, Size
from vlmdemo.media.pages import Pages
from vlmdemo.media.protocol import Job
from vlmdemo.media.reading import explained
from vlmdemo.media.video_decord import check_installed
from vlmdemo.media.worker_pool import run_in_worker


def open_media(path: str | Path, settings: Settings = Settings(), pages: Pages = None) -> list[Media]:
    """One picture or clip, or a picture for each page."""
    path = Path(path).absolute()
    with explained(path.name):
        _check_file(path, settings)
    if settings.video_reader == "decord":
        check_installed()
    job = Job(path.name, pickle.dumps(_find), settings.decode_seconds, round(settings.max_megapixels * 1e6))
    found = list(run_in_worker(job._replace(arguments=(path, pages, settings))))
    with explained(path.name):  # last, so that no refusal waits for it
        digest = hash_file(path)
    media: list[Media] = []
    for size, notes, work, page, timeline, scalable, page_count in found:
        if timeline:
            media.append(Clip(path, digest, size, notes, timeline, partial(_frames, job._replace(work=work))))
        else:
            decode = partial(_picture, job._replace(work=work))
            media.append(
                Picture(path, digest, size, notes, decode, page=page, page_count=page_count, scalable=scalable)
            )
    return media


def hash_file(path: Path) -> str:
    """Return the SHA-256 of a file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _check_file(path: Path, settings: Settings) -> None:
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        raise UserError(f"{path.name} is a folder. Name the files in it.")
    if not stat.S_ISREG(status.st_mode):
        raise UserError(f"{path.name} is a pipe or a device, which can be read only once. Save it to a file first.")
    if not status.st_size:
        raise UserError(f"{path.name} is empty (0 bytes). Copy or download it again.")
    check_file_size(path.name, status.st_size, settings)


def check_file_size(name: str, size: int, settings: Settings) -> None:
    if size > settings.max_file_mb * 1e6:
        raise UserError(
            f"{name} is {show_bytes(size)}; the limit is {show_bytes(settings.max_file_mb * 1e6)}. "
            "Make it smaller, or raise VLMDEMO_MAX_FILE_MB."
        )


def _picture(job: Job, side: int | None, box: PixelBox | None = None, size: Size | None = None) -> Image.Image:
    with _as_file_error():
        (image,) = run_in_worker(job._replace(arguments=(side, box, size)))
    return image


def _frames(job: Job, numbers: Sequence[int]) -> Iterator[Image.Image]:
    with _as_file_error(), closing(run_in_worker(job._replace(arguments=(numbers,)))) as frames:
        for count, frame in enumerate(frames, 1):
            if count == len(numbers):
                next(frames, None)  # a caller who has all it wants may never come back to free the worker
            yield frame


@contextmanager
def _as_file_error() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise FileError(str(error)) from error


# What follows runs in the worker.


def _find(path: Path, pages: Pages, settings: Settings) -> Iterator[tuple[object, ...]]:
    from vlmdemo.media.decoders.probe import find

    for found in find(path, pages, settings):
        work = found.read if found.timeline else partial(_reduced, found.read, found.scalable)
        yield found.size, found.notes, pickle.dumps(work), found.page, found.timeline, found.scalable, found.page_count


def _reduced(
    read: Any, scalable: bool, side: int | None, box: PixelBox | None, size: Size | None
) -> Iterator[Image.Image]:
    image = read(side) if box is None else read(side, box, size) if scalable else read(None).crop(box)
    yield image.reduce(max(1, max(image.size) // side)) if side else image
