"""An animated GIF, PNG, WebP or AVIF as a clip."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path

from PIL import Image, ImageFile

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.media.decoders.picture_formats import open_image
from vlmdemo.media.decoders.pictures import upright
from vlmdemo.media.decoders.video import packet_lengths
from vlmdemo.media.items import Size, Timeline
from vlmdemo.media.reading import Found, check_duration, still_alive


def open_animation(image: ImageFile.ImageFile, path: Path, settings: Settings) -> Found:
    skipped = int(bool(image.info.get("default_image")))  # a PNG's picture for viewers that cannot animate
    numbers, times = range(skipped, getattr(image, "n_frames", 1)), [0.0]
    stated = _webp_delays(path) if image.format == "WEBP" else []
    with suppress(UserError):
        stated = stated or packet_lengths(path)
    delays = stated if len(stated) == len(numbers) else _decoded_delays(image, numbers)
    for time in accumulate(delay if delay > 0.0101 else 0.1 for delay in delays):  # as browsers play it
        check_duration(path.name, time, settings, so_far=True)
        times.append(time)
    with open_image(path) as fresh:
        fresh.seek(skipped)
        first, notes = upright(fresh)
    read, timeline = partial(_frames, path, skipped, first.size), Timeline.of(times[:-1], times[-1])
    return Found(first.size, ("An animation, read as a video.", *notes), read, None, timeline)


def _webp_delays(path: Path) -> list[float]:
    delays = []
    with path.open("rb") as file:
        file.seek(12)
        while len(header := file.read(24)) == 24:
            kind, size = struct.unpack_from("<4sI", header)
            if kind == b"ANMF":
                delays.append(int.from_bytes(header[20:23], "little") / 1000)
            file.seek(size + size % 2 - 16, 1)
    return delays


def _decoded_delays(image: ImageFile.ImageFile, numbers: range) -> Iterator[float]:
    """Pillow tells a frame's delay only by decoding it."""
    for number in numbers:
        still_alive()
        image.seek(number)
        image.load()
        yield image.info.get("duration", 0) / 1000


def _frames(path: Path, skipped: int, size: Size, numbers: Sequence[int]) -> Iterator[Image.Image]:
    with open_image(path) as image:
        for number in numbers:
            while image.tell() < number + skipped:  # each frame is drawn over the one before
                still_alive()
                image.seek(image.tell() + 1)
                image.load()
            frame = upright(image)[0]
            yield frame if frame.size == size else frame.crop((0, 0, *size))  # a GIF's frame may leave its canvas
