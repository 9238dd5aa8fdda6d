"""Video through PyAV: the timeline comes from the packets, and only the wanted stretches are decoded."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition
from PIL import Image

from vlmdemo.errors import UserError
from vlmdemo.media.items import Clip, Size, Timeline

_TEXT_ART = {"tty", "bin", "adf", "idf", "xbin"}  # FFmpeg would play a text file as a video


@dataclass(frozen=True)
class _Source:
    path: Path
    size: Size
    stamps: tuple[int, ...]  # each frame's presentation stamp, in order; empty if the container has none
    keyframes: tuple[int, ...]


def open_video(path: Path, digest: str, reader: str) -> Clip:
    with _open(path) as (container, stream):
        first = next(container.decode(stream), None)
        if first is None:
            raise UserError(f"{path.name} has no frame that can be decoded. Export it again as H.264 in MP4.")
        size, notes = _upright_size(first, float(stream.sample_aspect_ratio or 1))
    with _open(path) as (container, stream):
        timeline, stamps, keyframes = _index(container, stream, first.pts)
    if timeline.uneven_times:
        notes += ("Variable frame rate: sampled by the time on screen.",)
    if reader == "decord":
        from vlmdemo.media.video_decord import decord_reader

        return Clip(path, digest, size, notes, timeline, decord_reader(path, size))
    return Clip(path, digest, size, notes, timeline, partial(_read, _Source(path, size, stamps, keyframes)))


@contextmanager
def _open(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    unknown = f"{path.name} is not an image, a PDF or a video that can be read. If it should be one, it is damaged "
    unknown += "or cut short: copy or export it again."
    with path.open("rb") as file:
        try:
            # With no protocol allowed, a playlist cannot make FFmpeg open another file or a URL.
            container = av.open(file, "r", container_options={"protocol_whitelist": "none"}, metadata_errors="ignore")
        except (av.FFmpegError, OSError) as error:
            raise UserError(unknown) from error
        with container:
            if container.format.name in _TEXT_ART or container.format.name.startswith(("image2", "svg")):
                raise UserError(unknown)
            streams = [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]
            if not streams:
                raise UserError(f"{path.name} has no video stream, and these models cannot hear. Attach a picture.")
            streams[0].thread_type = "AUTO"
            yield container, streams[0]


def _upright_size(frame: av.VideoFrame, pixel_aspect: float) -> tuple[Size, tuple[str, ...]]:
    width, height = round(frame.width * pixel_aspect), frame.height
    notes: tuple[str, ...] = () if width == frame.width else ("Stretched to square pixels.",)
    if turns := _quarter_turns(frame):
        notes += ("Turned upright, as its container asks.",)
    return ((height, width) if turns % 2 else (width, height)), notes


def _quarter_turns(frame: av.VideoFrame) -> int:
    return round(frame.rotation / 90) % 4


def _index(
    container: InputContainer, stream: av.VideoStream, first_stamp: int | None
) -> tuple[Timeline, tuple[int, ...], tuple[int, ...]]:
    """Headers often lack or misstate the duration and the frame count, so read them off the packets."""
    packets = [(p.pts, p.duration, p.is_keyframe) for p in container.demux(stream) if p.size and not p.is_discard]
    fps = float(stream.average_rate or stream.guessed_rate or 25)
    # AVI stamps packets in decoding order, which says nothing of when a frame shows.
    if first_stamp is None or container.format.name == "avi" or any(stamp is None for stamp, _, _ in packets):
        return Timeline(fps, len(packets)), (), ()
    lengths = {stamp: length for stamp, length, _ in packets if stamp is not None and stamp >= first_stamp}
    stamps = sorted(lengths)
    tick = float(stream.time_base or 0)
    times = [(stamp - stamps[0]) * tick for stamp in stamps]
    last_length = (lengths[stamps[-1]] or 0) * tick or (times[-1] - times[-2] if len(times) > 1 else 1 / fps)
    keyframes = sorted(stamp for stamp, _, key in packets if key and stamp is not None)
    return Timeline.of(times, times[-1] + last_length, fps), tuple(stamps), tuple(keyframes)


def _read(source: _Source, numbers: Sequence[int]) -> Iterator[Image.Image]:
    done = 0
    for frame in _by_seeking(source, numbers) if source.stamps else ():
        done += 1
        yield _upright(frame, source.size)
    if done < len(numbers):
        for frame in _from_the_start(source, numbers[done:]):
            yield _upright(frame, source.size)


def _by_seeking(source: _Source, numbers: Sequence[int]) -> Iterator[av.VideoFrame]:
    """Ends early where a seek misses its frame, as happens in containers with no index."""
    with _open(source.path) as (container, stream):
        frames, position = container.decode(stream), source.stamps[0]
        for number in numbers:
            wanted = source.stamps[number]
            before = bisect_right(source.keyframes, wanted)
            if before and source.keyframes[before - 1] > position:
                container.seek(source.keyframes[before - 1], stream=stream)
                frames = container.decode(stream)
            frame = next((frame for frame in frames if frame.pts is None or frame.pts >= wanted), None)
            if frame is None or frame.pts != wanted:
                return
            position = wanted
            yield frame


def _from_the_start(source: _Source, numbers: Sequence[int]) -> Iterator[av.VideoFrame]:
    with _open(source.path) as (container, stream):
        frames = container.decode(stream)
        frame, position = next(frames), 0
        for number in numbers:
            # A last packet that holds no picture leaves the one before it on screen.
            while position < number and (following := next(frames, None)):
                frame, position = following, position + 1
            yield frame


def _upright(frame: av.VideoFrame, size: Size) -> Image.Image:
    image = frame.to_image().rotate(90 * _quarter_turns(frame), expand=True)
    return image if image.size == size else image.resize(size, Image.Resampling.BICUBIC)
