"""A video's timeline, with no decoding. Headers often lack or misstate it, so it is read off the packets."""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby

import av
from av.container import InputContainer
from av.format import Flags

from vlmdemo.core.settings import Settings
from vlmdemo.media.decoders.video_damage import Losses, adds_up, has_lengths, is_blanked, logged_errors, seconds_of
from vlmdemo.media.items import Timeline
from vlmdemo.media.reading import check_duration, still_alive

_UNFINISHED_AVI = 2**30  # frames in a header that was never filled in, as after a pipe or a crash
_JUMP_S = 10  # in a broadcast's clock, a longer gap is a join, as FFmpeg has it


def stated_duration(container: InputContainer, stream: av.VideoStream) -> float:
    kind = container.format.name
    if kind == "avi" and stream.frames == _UNFINISHED_AVI:
        return 0
    if stream.duration and stream.time_base and kind != "asf":
        # Of an AVI that was cut short, FFmpeg guesses the duration from what is left.
        return float(max(stream.duration, (stream.frames if kind == "avi" else 0)) * stream.time_base)
    # Matroska and ASF state where their clock ends.
    return max((container.duration or 0) - max(container.start_time or 0, 0), 0) / av.time_base


def time_past(container: InputContainer, stream: av.VideoStream, seconds: float) -> float:
    """The time of a frame that lies past `seconds`, or else any less. FFmpeg skips there faster than we could walk."""
    if stream.time_base and stream.start_time is not None and Flags.ts_discont not in Flags(container.format.flags):
        with suppress(av.FFmpegError, OSError, OverflowError):
            container.seek(stream.start_time + int((seconds + 1) / stream.time_base), stream=stream, backward=False)
            return float(((next(container.demux(stream)).pts or 0) - stream.start_time) * stream.time_base)
    return 0


def demuxed(container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
    """As far as the container can be read. The last is empty, which drains a decoder."""
    try:
        for packet in container.demux(stream):
            still_alive()
            yield packet
    except av.InvalidDataError:
        if container.format.name != "mpjpeg":  # which always ends so
            raise
        yield av.Packet()


class Packets:
    def __init__(self, container: InputContainer, stream: av.VideoStream, name: str, settings: Settings) -> None:
        flags = Flags(container.format.flags)
        bare = Flags.no_timestamps in flags  # then the average rate is only FFmpeg's default
        self._fps = float((None if bare else stream.average_rate) or stream.guessed_rate or 25)
        self._tick, self._joins = float(stream.time_base or 0), Flags.ts_discont in flags
        self._stamps, self.keyframes = array("q"), array("q")
        self._count, self._last = 0, (-(2**63), 0)  # the latest stamp, and that frame's length
        # AVI stamps packets in decoding order. That tells when the picture changes, but not to which frame.
        self._stamped, self._seekable = True, not (container.format.name == "avi" and stream.codec_context.has_b_frames)
        self._delay = stream.codec_context.reorder_depth
        guessed = bare and not stream.codec_context.framerate
        self.notes = (f"It states no frame rate, so {self._fps:g} a second is assumed.",) if guessed else ()
        self.damaged_at: float | None = None  # as far as can be told with no decoding
        framed = has_lengths(stream)
        with logged_errors() as errors:
            losses = Losses(container, stream, errors)
            for packet in (each for each in demuxed(container, stream) if each.size and not each.is_discard):
                broken = packet.is_corrupt or is_blanked(packet) or (framed and not adds_up(packet))
                if (losses.before(packet) or broken) and self.damaged_at is None:
                    self.damaged_at = seconds_of(packet)
                self._add(packet)
                so_far = (self._last[0] - self._stamps[0]) * self._tick if self._stamped else self._count / self._fps
                check_duration(name, so_far, settings, so_far=True)

    def _add(self, packet: av.Packet) -> None:
        self._count += 1
        stamp = packet.pts if self._seekable else packet.dts
        if stamp is None or (self.keyframes and self._is_join(stamp, packet.is_keyframe)):
            self._stamped = False
        elif self._stamped:
            self._stamps.append(stamp)
            self._last = max(self._last, (stamp, packet.duration or 0))
            if packet.is_keyframe:
                self.keyframes.append(stamp)

    def _is_join(self, stamp: int, is_keyframe: bool) -> bool:
        """Where recordings were joined, the clock starts again or leaps."""
        step = stamp - self._last[0]
        return (is_keyframe and step < -1) or (self._joins and step * self._tick > _JUMP_S)

    def timeline(self, first_stamp: int | None) -> tuple[Timeline, Sequence[int]]:
        """From the first frame that decodes. With the frames' stamps, if frames can be found by them."""
        # A frame shows when the packet is due that lies the decoder's delay after it.
        first = first_stamp if self._seekable else min(self._stamps[self._delay :], default=None)
        if first is None or not self._stamped or first > self._last[0]:
            return Timeline(self._fps, self._count), ()
        stamps = array("q", (stamp for stamp, _ in groupby(sorted(self._stamps)) if stamp >= first))
        stamps.extend(self._last[0] + step + 1 for step in range(0 if self._seekable else self._delay))
        times = array("d", ((stamp - stamps[0]) * self._tick for stamp in stamps))
        last = self._last[1] * self._tick or (times[-1] - times[-2] if len(times) > 1 else 1 / self._fps)
        return Timeline.of(times, times[-1] + last, self._fps), stamps if self._seekable else ()
