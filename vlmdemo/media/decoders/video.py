"""Video through PyAV: only the wanted stretches are decoded."""

import re
from array import array
from bisect import bisect_right
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from av.stream import Disposition
from PIL import Image

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import show_size
from vlmdemo.media.decoders.container_crop import video_crop
from vlmdemo.media.decoders.video_damage import first_damage
from vlmdemo.media.decoders.video_frames import converted, describe, states_interlacing, upright
from vlmdemo.media.decoders.video_timeline import Packets, demuxed, stated_duration, time_past
from vlmdemo.media.items import PixelBox, Size
from vlmdemo.media.reading import Found, check_duration, check_pixels

_TEXT_ART = {"tty", "bin", "adf", "idf", "xbin"}  # FFmpeg would play a text file as a video
# Before version 19, PyAV raises on a tag that is not UTF-8.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
_PICTURES = {"jpeg_pipe", "j2k_pipe"}  # for MJPEG and for `only_frame`
_MOST_CHECKED_PIXELS = 5e8  # in all frames, for a clip to be decoded whole when it is opened
_MOST_LOST = 50  # frames in a row that damage may take before the clip is refused
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop a WebM's transparency


@dataclass(frozen=True)
class _Source:
    path: Path
    size: Size
    stored: Size
    crop: PixelBox | None
    interlaced: bool  # by its container
    stamps: Sequence[int]  # each frame's presentation stamp, in order; empty if the container has none to trust
    keyframes: Sequence[int]
    skips: bool  # whether a packet is a whole frame, so that it can be left out

    def upright(self, frame: av.VideoFrame) -> Image.Image:
        return upright(frame, self.size, self.stored, self.crop, self.interlaced)


def open_video(path: Path, settings: Settings) -> Found:
    with _open(path) as (container, stream):
        stated = stated_duration(container, stream)
        check_pixels(path.name, (stream.width, stream.height), settings)
        check_duration(path.name, stated, settings)
        if not stated:
            check_duration(path.name, time_past(container, stream, settings.max_minutes * 60), settings, so_far=True)
    with _open(path) as (container, stream):
        packets = Packets(container, stream, path.name, settings)
    with _open(path) as (container, stream):
        interlaced = states_interlacing(stream)
        first = next(_decoded(container, stream), None)
        if first is None:
            raise UserError(f"{path.name} has no frame that can be decoded. Export it again as H.264 in MP4.")
        crop = video_crop(path, stored := (first.width, first.height), stream.index)
        size, notes = describe(first, float(stream.sample_aspect_ratio or 1), crop, interlaced)
        if (count := len(_video_streams(container))) > 1:
            notes += (f"It has {count} video streams; the one of {show_size(stored)} is used.",)
        check_pixels(path.name, size, settings)
        skips = stream.codec_context.name in ("h264", "hevc") and not first.interlaced_frame
    timeline, stamps = packets.timeline(first.pts)
    check_duration(path.name, timeline.duration, settings)
    notes += packets.notes
    damaged = packets.damaged_at
    if damaged is None and timeline.count * first.width * first.height < _MOST_CHECKED_PIXELS:
        with _open(path) as (container, stream):
            damaged = first_damage(container, stream)
    if damaged is not None:
        notes += (f"It is damaged near {damaged:.1f} s. Frames there are skipped or smeared, as in a player.",)
    if stated - timeline.duration > max(1, stated / 10):
        notes += (f"Its header states {stated:.1f} s, but it has pictures for {timeline.duration:.1f} s.",)
    elif timeline.uneven_times:
        notes += ("Variable frame rate: sampled by the time on screen.",)
    if settings.video_reader == "decord":
        from vlmdemo.media.video_decord import decord_reader

        return Found(size, notes, decord_reader(path, size), None, timeline)
    source = _Source(path, size, stored, crop, interlaced, stamps, array("q", sorted(packets.keyframes)), skips)
    return Found(size, notes, partial(_read, source), None, timeline)


def only_frame(path: Path, info: dict[Any, Any]) -> Image.Image:
    """Of a picture, which keeps the `info` that Pillow found."""
    with _open(path) as (container, stream):
        image = converted(next(_decoded(container, stream)))
    image.info = info
    return image


def packet_lengths(path: Path) -> list[float]:
    """Each frame's seconds on screen, with no decoding. Of an AVIF's streams, the last is the animation."""
    with _open(path) as (container, _):
        stream = container.streams.video[-1]
        return [float((each.duration or 0) * (stream.time_base or 0)) for each in container.demux(stream) if each.size]


@contextmanager
def _open(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    unknown = f"{path.name} is not an image, a PDF or a video that can be read. If it should be one, it is damaged, "
    unknown += "cut short or of a rare kind: copy it again, or export it as PNG or MP4."
    # Opened by its descriptor, so that FFmpeg is told no name and goes by the content alone.
    with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as file:
        try:
            # With no protocol allowed, a playlist cannot make FFmpeg open another file or a URL.
            container = av.open(file, "r", container_options={"protocol_whitelist": "none"}, **_ANY_TAGS)
        except (av.FFmpegError, OSError) as error:
            raise UserError(unknown) from error
        with container:
            kind = container.format.name
            if kind in _TEXT_ART or kind.startswith("image2") or (kind.endswith("_pipe") and kind not in _PICTURES):
                raise UserError(unknown)
            if not (streams := _video_streams(container)):
                raise UserError(f"{path.name} has no video stream, and these models cannot hear. Attach a picture.")
            stream = max(streams, key=_importance)
            if stream.codec_context is None:
                raise UserError(f"{path.name} is in a codec that FFmpeg cannot decode. Export it as H.264 in MP4.")
            stream.thread_type = "AUTO"
            yield container, stream


def _video_streams(container: InputContainer) -> list[av.VideoStream]:
    return [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]


def _importance(stream: av.VideoStream) -> tuple[bool, int, bool]:
    """Many muxers mark the first stream as the default, so that decides only among those of one size."""
    area = stream.width * stream.height if stream.codec_context else 0
    return not _is_still(stream), area, bool(stream.disposition & Disposition.default)


def _is_still(stream: av.VideoStream) -> bool:
    """Matroska counts no frames, but its muxers tag each stream with a length."""
    if found := re.fullmatch(r"00:00:(\d++\.?\d*)", stream.metadata.get("DURATION", "")):
        return float(found[1]) * float(stream.average_rate or 25) < 1.5
    return stream.frames == 1


def _decoded(
    container: InputContainer, stream: av.VideoStream, wanted: Container[int] | None = None
) -> Iterator[av.VideoFrame]:
    """From where the container stands. Given the `wanted` stamps, it skips other frames that none depends on."""
    decoder, tags = stream.codec_context, {name.lower(): value for name, value in stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and decoder.name in _ALPHA_DECODERS:
        decoder = av.VideoCodecContext.create(_ALPHA_DECODERS[decoder.name], "r")  # type: ignore[assignment]
    for packet in demuxed(container, stream):
        if wanted is not None:
            decoder.skip_frame = "DEFAULT" if packet.pts is None or packet.pts in wanted else "NONREF"
        with suppress(av.InvalidDataError):  # as players do
            yield from decoder.decode(packet)


def _read(source: _Source, numbers: Sequence[int]) -> Iterator[Image.Image]:
    done = 0
    for frame in _by_seeking(source, numbers) if source.stamps else ():
        done += 1
        yield source.upright(frame)
    if done < len(numbers):
        for frame in _from_the_start(source, numbers[done:]):
            yield source.upright(frame)


def _by_seeking(source: _Source, numbers: Sequence[int]) -> Iterator[av.VideoFrame]:
    """Ends early where seeks fail or miss their frame."""
    with _open(source.path) as (container, stream):
        stamps = {source.stamps[number] for number in numbers} if source.skips else None
        frames, position = _decoded(container, stream, stamps), source.stamps[0]
        for number in numbers:
            wanted, frame = source.stamps[number], None
            before = bisect_right(source.keyframes, wanted)
            # In a container with no index, a seek may land just past its key frame, so the one before is tried too.
            for attempt, keyframe in enumerate(reversed(source.keyframes[max(before - 2, 0) : before] or [position])):
                if attempt or keyframe > position:
                    try:
                        container.seek(keyframe, stream=stream)
                    except av.FFmpegError:
                        return
                    frames = _decoded(container, stream, stamps)
                frame = next((frame for frame in frames if frame.pts is None or frame.pts >= wanted), None)
                if frame and frame.pts == wanted:
                    break
            if frame is None or frame.pts != wanted:
                return
            position = wanted
            yield frame


def _from_the_start(source: _Source, numbers: Sequence[int]) -> Iterator[av.VideoFrame]:
    with _open(source.path) as (container, stream):
        frames = _decoded(container, stream)
        frame, position = next(frames), 0
        for number in numbers:
            # A packet that holds no picture leaves the one before it on screen.
            while position < number and (following := next(frames, None)):
                frame, position = following, position + 1
                if source.stamps and frame.pts is not None:
                    position = bisect_right(source.stamps, frame.pts) - 1
            if abs(position - number) > _MOST_LOST:
                raise ValueError(f"frame {number + 1:,} and those around it cannot be decoded")
            yield frame
