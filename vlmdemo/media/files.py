"""Open a file as pictures or a clip. This process only checks and hashes it, and a worker process decodes it."""

import hashlib
import pickle
import stat
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from vlmdemo.core.errors import FileError, UserError
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import format_bytes
from vlmdemo.media.decoding import MediaInfo, WorkerJob, explain_errors
from vlmdemo.media.items import Clip, Media, Picture, PixelBox, Size, Timeline
from vlmdemo.media.pages import Pages
from vlmdemo.media.worker_pool import run_in_worker


class _ProbeResult(NamedTuple):
    """A `MediaInfo` as the worker sends it. Its `read` stays pickled, so that the app imports no decoder."""

    size: Size
    notes: tuple[str, ...]
    pickled_reader: bytes
    page: int | None
    page_count: int
    scalable: bool
    timeline: Timeline | None


def open_media(path: str | Path, settings: Settings = Settings(), pages: Pages = None) -> list[Media]:
    """Return the picture or clip in a file, or a picture for each of the wanted pages of a document."""
    path = Path(path).absolute()
    with explain_errors(path.name):
        _check_file(path, settings)
    if settings.video_reader == "decord":
        _check_decord_is_installed()
    probe_job = WorkerJob(
        file_name=path.name,
        pickled_function=pickle.dumps(_probe_in_worker),
        timeout_s=settings.decode_seconds,
        max_pixels=round(settings.max_megapixels * 1e6),
        arguments=(path, pages, settings),
    )
    results = list(run_in_worker(probe_job))
    with explain_errors(path.name):
        digest = hash_file(path)  # This comes last, so that a file that is refused is not hashed first.
    return [_build_media(path, digest, result, probe_job) for result in results]


def hash_file(path: Path) -> str:
    """Return the SHA-256 of a file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_file_size(file_name: str, size_bytes: int, settings: Settings) -> None:
    max_bytes = settings.max_file_mb * 1e6
    if size_bytes > max_bytes:
        raise UserError(
            f"{file_name} is {format_bytes(size_bytes)}; the limit is {format_bytes(max_bytes)}. "
            "Make it smaller, or raise VLMDEMO_MAX_FILE_MB."
        )


def _check_file(path: Path, settings: Settings) -> None:
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        raise UserError(f"{path.name} is a folder. Name the files in it.")
    if not stat.S_ISREG(status.st_mode):
        raise UserError(f"{path.name} is a pipe or a device, which can be read only once. Save it to a file first.")
    if status.st_size == 0:
        raise UserError(f"{path.name} is empty (0 bytes). Copy or download it again.")
    check_file_size(path.name, status.st_size, settings)


def _check_decord_is_installed() -> None:
    if find_spec("decord") is None:
        raise UserError(
            "The video reader is set to decord, which is not installed. "
            "Run pip install '.[decord]' in the project's folder (x86-64 only), or unset VLMDEMO_VIDEO_READER."
        )


def _build_media(path: Path, digest: str, result: _ProbeResult, probe_job: WorkerJob) -> Media:
    """Return a picture or clip whose pixels a worker decodes on demand, under the same limits as `probe_job`."""
    read_job = probe_job._replace(pickled_function=result.pickled_reader, arguments=())
    if result.timeline:
        return Clip(
            path=path,
            digest=digest,
            size=result.size,
            notes=result.notes,
            timeline=result.timeline,
            decode=partial(_fetch_frames, read_job),
        )
    return Picture(
        path=path,
        digest=digest,
        size=result.size,
        notes=result.notes,
        decode=partial(_fetch_picture, read_job),
        page=result.page,
        page_count=result.page_count,
        scalable=result.scalable,
    )


def _fetch_picture(
    read_job: WorkerJob, min_long_side: int | None, box: PixelBox | None = None, size: Size | None = None
) -> Image.Image:
    """Have a worker decode a picture, or the region of it in `box` at this `size`."""
    with _raise_as_file_error():
        (image,) = run_in_worker(read_job._replace(arguments=(min_long_side, box, size)))
    return image


def _fetch_frames(read_job: WorkerJob, frame_numbers: Sequence[int]) -> Iterator[Image.Image]:
    """Have a worker decode these frames of a clip, and yield them as they come."""
    job = read_job._replace(arguments=(frame_numbers,))
    with _raise_as_file_error(), closing(run_in_worker(job)) as frames:
        for received_count, frame in enumerate(frames, 1):
            if received_count == len(frame_numbers):
                # End the job now to free its worker. A caller that has its last frame may never ask for another.
                next(frames, None)
            yield frame


@contextmanager
def _raise_as_file_error() -> Iterator[None]:
    """Turn an error into a `FileError`, for which the chat suggests undoing the turn that attached the file."""
    try:
        yield
    except UserError as error:
        raise FileError(str(error)) from error


def _probe_in_worker(path: Path, pages: Pages, settings: Settings) -> Iterator[_ProbeResult]:
    from vlmdemo.media.decoders.probe import probe_file  # Only a worker may import the decoders.

    for info in probe_file(path, pages, settings):
        reader = info.read if info.timeline else partial(_read_picture_in_worker, info)
        yield _ProbeResult(
            size=info.size,
            notes=info.notes,
            pickled_reader=pickle.dumps(reader),
            page=info.page,
            page_count=info.page_count,
            scalable=info.scalable,
            timeline=info.timeline,
        )


def _read_picture_in_worker(
    info: MediaInfo, min_long_side: int | None, box: PixelBox | None, size: Size | None
) -> Iterator[Image.Image]:
    """Yield the one picture that `_fetch_picture` asks for. This is a generator because every job is one."""
    if box is None:
        image = info.read(min_long_side)
    elif info.scalable:
        image = info.read(min_long_side, box, size)
    else:
        image = info.read(None).crop(box)
    if min_long_side:
        reduction_factor = max(1, max(image.size) // min_long_side)
        image = image.reduce(reduction_factor)
    yield image
