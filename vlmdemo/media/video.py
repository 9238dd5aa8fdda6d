"""Video through PyAV: the timeline comes from the packets, and only the wanted stretches are decoded."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition
from PIL import Image

from vlmdemo.errors import UserError
from vlmdemo.media.frames import describe, upright
from vlmdemo.media.items import Size, Timeline
from vlmdemo.media.reading import Found, check_duration, check_pixels, still_alive
from vlmdemo.settings import Settings

_TEXT_ART = {"tty", "bin", "adf", "idf", "xbin"}  # FFmpeg would play a text file as a video
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop a WebM's transparency


@dataclass(frozen=True)
class _Source:
    path: Path
    size: Size
    stored: Size
    stamps: Sequence[int]  # each frame's presentation stamp, in order; empty if the container has none to trust
    keyframes: Sequence[int]


def open_video(path: Path, settings: Settings) -> Found:
    with _open(path) as (container, stream):
        stated = _stated_duration(container, stream)
        check_pixels(path.name, (stream.width, stream.height), settings)
        check_duration(path.name, stated, settings)
        packets = _Packets(container, stream, path.name, settings)
    with _open(path) as (container, stream):
        first = next(_decoded(container, stream), None)
        if first is None:
            raise UserError(f"{path.name} has no frame that can be decoded. Export it again as H.264 in MP4.")
        size, notes = describe(first, float(stream.sample_aspect_ratio or 1))
        check_pixels(path.name, size, settings)
    timeline, stamps = packets.timeline(first.pts)
    check_duration(path.name, timeline.duration, settings)
    if timeline.uneven_times:
        notes += ("Variable frame rate: sampled by the time on screen.",)
    if stated - timeline.duration > max(1, stated / 10):
        notes += (f"Its header states {stated:.1f} s, but it has pictures for {timeline.duration:.1f} s.",)
    if settings.video_reader == "decord":
        from vlmdemo.media.video_decord import decord_reader

        return Found(size, notes, decord_reader(path, size), None, timeline)
    source = _Source(path, size, (first.width, first.height), stamps, array("q", sorted(packets.keyframes)))
    return Found(size, notes, partial(_read, source), None, timeline)


def packet_lengths(path: Path) -> list[float]:
    """Each frame's seconds on screen, with no decoding. Of an AVIF's streams, the last is the animation."""
    with _open(path) as (container, _):
        stream = container.streams.video[-1]
        return [float((each.duration or 0) * (stream.time_base or 0)) for each in container.demux(stream) if each.size]


@contextmanager
def _open(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    unknown = f"{path.name} is not an image, a PDF or a video that can be read. If it should be one, it is damaged "
    unknown += "or cut short: copy or export it again."
    # Opened by its descriptor, so that FFmpeg is told no name and goes by the content alone.
    with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as file:
        try:
            # With no protocol allowed, a playlist cannot make FFmpeg open another file or a URL.
            container = av.open(file, "r", container_options={"protocol_whitelist": "none"}, metadata_errors="ignore")
        except (av.FFmpegError, OSError) as error:
            raise UserError(unknown) from error
        with container:
            kind = container.format.name
            if kind in _TEXT_ART or kind.startswith("image2") or kind.endswith("_pipe"):
                raise UserError(unknown)
            streams = [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]
            if not streams:
                raise UserError(f"{path.name} has no video stream, and these models cannot hear. Attach a picture.")
            stream = max(streams, key=lambda each: bool(each.disposition & Disposition.default))
            if stream.codec_context is None:
                raise UserError(f"{path.name} is in a codec that FFmpeg cannot decode. Export it as H.264 in MP4.")
            stream.thread_type = "AUTO"
            yield container, stream


def _stated_duration(container: InputContainer, stream: av.VideoStream) -> float:
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    # Matroska states where its clock ends.
    return max((container.duration or 0) - max(container.start_time or 0, 0), 0) / av.time_base


class _Packets:
    """Headers often lack or misstate the duration and the frame count, so they are read off the packets."""

    def __init__(self, container: InputContainer, stream: av.VideoStream, name: str, settings: Settings) -> None:
        self._fps, self._tick = float(stream.average_rate or stream.guessed_rate or 25), float(stream.time_base or 0)
        self._stamps, self.keyframes = array("q"), array("q")
        self._count, self._last = 0, (-(2**63), 0)  # the latest stamp, and that frame's length
        # AVI stamps packets in decoding order, which says nothing of when a reordered frame shows.
        self._stamped = not (container.format.name == "avi" and stream.codec_context.has_b_frames)
        for packet in container.demux(stream):
            if packet.size and not packet.is_discard:
                self._add(packet)
                still_alive()
                so_far = (self._last[0] - self._stamps[0]) * self._tick if self._stamped else self._count / self._fps
                check_duration(name, so_far, settings, so_far=True)

    def _add(self, packet: av.Packet) -> None:
        self._count += 1
        # Where recordings were joined, the clock starts again.
        if packet.pts is None or (packet.is_keyframe and self.keyframes and packet.pts < self._last[0] - 1):
            self._stamped = False
        elif self._stamped:
            self._stamps.append(packet.pts)
            self._last = max(self._last, (packet.pts, packet.duration or 0))
            if packet.is_keyframe:
                self.keyframes.append(packet.pts)

    def timeline(self, first_stamp: int | None) -> tuple[Timeline, Sequence[int]]:
        """From the first frame that decodes. With the frames' stamps, if they can be trusted."""
        if first_stamp is None or not self._stamped or first_stamp > self._last[0]:
            return Timeline(self._fps, self._count), ()
        stamps = array("q", (stamp for stamp, _ in groupby(sorted(self._stamps)) if stamp >= first_stamp))
        times = array("d", ((stamp - stamps[0]) * self._tick for stamp in stamps))
        last = self._last[1] * self._tick or (times[-1] - times[-2] if len(times) > 1 else 1 / self._fps)
        return Timeline.of(times, times[-1] + last, self._fps), stamps


def _decoded(container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    """From where the container stands."""
    decoder, tags = stream.codec_context, {name.lower(): value for name, value in stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and decoder.name in _ALPHA_DECODERS:
        decoder = av.VideoCodecContext.create(_ALPHA_DECODERS[decoder.name], "r")  # type: ignore[assignment]
    for packet in container.demux(stream):
        still_alive()
        yield from decoder.decode(packet)


def _read(source: _Source, numbers: Sequence[int]) -> Iterator[Image.Image]:
    done = 0
    for frame in _by_seeking(source, numbers) if source.stamps else ():
        done += 1
        yield upright(frame, source.size, source.stored)
    if done < len(numbers):
        for frame in _from_the_start(source, numbers[done:]):
            yield upright(frame, source.size, source.stored)


def _by_seeking(source: _Source, numbers: Sequence[int]) -> Iterator[av.VideoFrame]:
    """Ends early where seeks miss their frame."""
    with _open(source.path) as (container, stream):
        frames, position = _decoded(container, stream), source.stamps[0]
        for number in numbers:
            wanted, frame = source.stamps[number], None
            before = bisect_right(source.keyframes, wanted)
            # In a container with no index, a seek may land just past its key frame, so the one before is tried too.
            for attempt, keyframe in enumerate(reversed(source.keyframes[max(before - 2, 0) : before] or [position])):
                if attempt or keyframe > position:
                    container.seek(keyframe, stream=stream)
                    frames = _decoded(container, stream)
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
            yield frame
