"""Decode an animated GIF, PNG, WebP or AVIF as a clip.

A frame's *delay* is its time on screen, in seconds. Its *position* is the number by which Pillow seeks to it.
"""

import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from PIL import Image, ImageFile

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.media.decoders.picture_formats import open_image
from vlmdemo.media.decoders.pictures import load_upright
from vlmdemo.media.decoders.video_container import open_container
from vlmdemo.media.decoding import MediaInfo, check_duration, send_heartbeat
from vlmdemo.media.items import Size, Timeline

# Browsers show a frame for 100 ms if it asks for 10 ms or less. The threshold leaves room for a rounding error.
_MAX_IGNORED_DELAY_S = 0.0101
_DEFAULT_DELAY_S = 0.1

# A WebP is a RIFF header followed by chunks, each with a type and a size. An ANMF chunk holds one frame. It begins
# with 12 bytes of position and size, 3 bytes of duration in milliseconds, and a byte of flags.
_RIFF_HEADER_BYTES = 12
_CHUNK_HEADER_BYTES = 8
_ANMF_START = struct.Struct("<4sI12x3sx")


def probe_animation(image: ImageFile.ImageFile, path: Path, settings: Settings) -> MediaInfo:
    """Describe an animation as a clip, with the timeline that its delays give. Refuse one that is too long."""
    # An animated PNG may begin with a default image, which is only for viewers that cannot animate.
    first_position = 1 if image.info.get("default_image") else 0
    positions = range(first_position, getattr(image, "n_frames", 1))

    start_times = []
    elapsed_s = 0.0
    for delay_s in _read_delays(image, path, positions):
        start_times.append(elapsed_s)
        elapsed_s += delay_s if delay_s > _MAX_IGNORED_DELAY_S else _DEFAULT_DELAY_S
        check_duration(path.name, elapsed_s, settings, is_lower_bound=True)

    with open_image(path) as reopened:  # Reading the delays may have moved `image` to its last frame.
        reopened.seek(first_position)
        first_frame, notes = load_upright(reopened)
    return MediaInfo(
        size=first_frame.size,
        notes=("An animation, read as a video.", *notes),
        read=partial(_read_frames, path, first_position, first_frame.size),
        timeline=Timeline.from_times(start_times, duration=elapsed_s),
    )


def _read_delays(image: ImageFile.ImageFile, path: Path, positions: range) -> Iterable[float]:
    """Return each frame's delay, from the file's structure if possible. Pillow tells it only by decoding the frame."""
    delays = _read_webp_delays(path) if image.format == "WEBP" else []
    if not delays:
        with suppress(UserError):
            delays = _read_delays_with_ffmpeg(path)
    if len(delays) == len(positions):
        return delays
    return _read_delays_by_decoding(image, positions)


def _read_webp_delays(path: Path) -> list[float]:
    delays: list[float] = []
    with path.open("rb") as file:
        file.seek(_RIFF_HEADER_BYTES)
        while True:
            chunk_start = file.read(_ANMF_START.size)
            if len(chunk_start) < _ANMF_START.size:
                return delays
            chunk_type, payload_size, duration_ms = _ANMF_START.unpack(chunk_start)
            if chunk_type == b"ANMF":
                delays.append(int.from_bytes(duration_ms, "little") / 1000)
            chunk_size = _CHUNK_HEADER_BYTES + payload_size + payload_size % 2  # A chunk is padded to an even size.
            file.seek(chunk_size - len(chunk_start), os.SEEK_CUR)


def _read_delays_with_ffmpeg(path: Path) -> list[float]:
    with open_container(path) as (container, _):
        stream = container.streams.video[-1]  # An AVIF has several streams, of which the last is the animation.
        time_base = stream.time_base or 0
        return [float((packet.duration or 0) * time_base) for packet in container.demux(stream) if packet.size]


def _read_delays_by_decoding(image: ImageFile.ImageFile, positions: range) -> Iterator[float]:
    for position in positions:
        send_heartbeat()
        image.seek(position)
        image.load()
        yield image.info.get("duration", 0) / 1000


def _read_frames(path: Path, first_position: int, size: Size, frame_numbers: Sequence[int]) -> Iterator[Image.Image]:
    with open_image(path) as image:
        for frame_number in frame_numbers:
            # Each frame is drawn over the one before, so none can be skipped.
            while image.tell() < first_position + frame_number:
                send_heartbeat()
                image.seek(image.tell() + 1)
                image.load()
            frame, _ = load_upright(image)
            if frame.size != size:  # A GIF's frame may reach past its canvas.
                frame = frame.crop((0, 0, *size))
            yield frame
