"""Find a video's timeline without decoding it. Headers often lack or misstate it, so it is read from the packets."""

from array import array
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import av
from av.container import InputContainer
from av.format import Flags

from vlmdemo.core.settings import Settings
from vlmdemo.media.decoders.video_container import DEFAULT_FPS, read_packets
from vlmdemo.media.decoders.video_damage import PacketChecker, capture_ffmpeg_errors, compute_packet_time
from vlmdemo.media.decoding import check_duration
from vlmdemo.media.items import Timeline

_UNFINISHED_AVI_FRAMES = 2**30  # An AVI's header states this count if it was never filled in, as after a pipe or crash.
_MAX_GAP_S = 10  # In a broadcast format, a longer gap means that recordings were joined. FFmpeg has the same threshold.
_SEEK_MARGIN_S = 1  # A seek for a frame after some time aims this far past it.
_LOWEST_TIMESTAMP = -(2**63)


def read_stated_duration(container: InputContainer, stream: av.VideoStream) -> float:
    """Return the duration in seconds that the header states, or 0 if it states none."""
    demuxer = container.format.name
    if demuxer == "avi" and stream.frames == _UNFINISHED_AVI_FRAMES:
        return 0
    # An ASF (WMV) stream's duration is the time at which it ends, which is too long if its clock starts late.
    if stream.duration and stream.time_base and demuxer != "asf":
        ticks = stream.duration
        if demuxer == "avi":
            # FFmpeg guesses the duration of an AVI that was cut short from what is left. The frame count is the
            # header's own, and a frame is one tick.
            ticks = max(ticks, stream.frames)
        return float(ticks * stream.time_base)
    # Fall back on the container's duration. In Matroska and ASF, that is the end of a clock that need not start at 0.
    end = container.duration or 0
    start = max(container.start_time or 0, 0)
    return max(end - start, 0) / av.time_base  # The container's times are in microseconds.


def find_frame_time_after(container: InputContainer, stream: av.VideoStream, time_s: float) -> float:
    """Return the time of a frame that lies after `time_s`, or some earlier time if none is found.

    FFmpeg seeks there much faster than we could walk through the packets.
    """
    if not stream.time_base or stream.start_time is None or _can_clock_jump(container):
        return 0
    with suppress(av.FFmpegError, OSError, OverflowError):
        target = stream.start_time + int((time_s + _SEEK_MARGIN_S) / stream.time_base)
        container.seek(target, stream=stream, backward=False)
        packet = next(container.demux(stream))
        return float(((packet.pts or 0) - stream.start_time) * stream.time_base)
    return 0


def _can_clock_jump(container: InputContainer) -> bool:
    """Return whether this is a broadcast format such as MPEG-TS, whose timestamps may be discontinuous."""
    return Flags.ts_discont in Flags(container.format.flags)


class _FrameTiming(NamedTuple):
    timestamp: int
    duration_ticks: int  # It is 0 if the packet does not say.


class PacketIndex:
    """Walks once through a stream's packets, and keeps their timestamps and the time of the first damage.

    The walk refuses a clip as soon as it has run past the limit on duration. Timestamps are kept in arrays of 64-bit
    integers, since a long clip has very many.
    """

    def __init__(self, container: InputContainer, stream: av.VideoStream, file_name: str, settings: Settings) -> None:
        """Read all of the stream's packets from the container, without decoding them."""
        codec = stream.codec_context
        # A bare stream has no container around it, and its average rate is only FFmpeg's default.
        is_bare_stream = Flags.no_timestamps in Flags(container.format.flags)
        average_rate = None if is_bare_stream else stream.average_rate
        self.fps = float(average_rate or stream.guessed_rate or DEFAULT_FPS)
        self.is_fps_assumed = is_bare_stream and not codec.framerate
        self.keyframe_timestamps = array("q")
        self.first_damage_s: float | None = None  # This is only the damage that shows without decoding.

        self._tick_s = float(stream.time_base or 0)
        self._can_clock_jump = _can_clock_jump(container)
        # AVI stamps its packets in decoding order, which B-frames make differ from the order on screen. Such
        # timestamps give the times at which frames appear, but cannot be used to find a particular frame.
        self._has_only_decoding_order = container.format.name == "avi" and codec.has_b_frames
        self._decoder_delay = codec.reorder_depth  # How many packets the decoder holds back, to put them in order.

        self._packet_count = 0
        self._timestamps = array("q")
        self._are_timestamps_usable = True
        self._last_shown = _FrameTiming(_LOWEST_TIMESTAMP, 0)  # The frame with the highest timestamp so far.

        with capture_ffmpeg_errors() as errors:
            checker = PacketChecker(container, stream, errors)
            for packet in read_packets(container, stream):
                if not packet.size or packet.is_discard:
                    continue
                if checker.is_damaged(packet) and self.first_damage_s is None:
                    self.first_damage_s = compute_packet_time(packet)
                self._add_packet(packet)
                check_duration(file_name, self._elapsed_s, settings, is_lower_bound=True)

    def build_timeline(self, first_frame_timestamp: int | None) -> tuple[Timeline, Sequence[int]]:
        """Return the timeline, and the timestamp of each frame if frames can be found by their timestamps.

        The timeline starts at the first frame that can be decoded, whose `pts` is given.
        """
        start = first_frame_timestamp
        if self._has_only_decoding_order:
            # A frame shows at the time of the packet that lies the decoder's delay after it.
            start = min(self._timestamps[self._decoder_delay :], default=None)
        if start is None or not self._are_timestamps_usable or start > self._last_shown.timestamp:
            return Timeline(self.fps, self._packet_count), ()

        timestamps = array("q")
        for timestamp in sorted(self._timestamps):
            is_repeated = len(timestamps) > 0 and timestamp == timestamps[-1]
            if timestamp >= start and not is_repeated:
                timestamps.append(timestamp)
        if self._has_only_decoding_order:
            # The frames that the decoder still holds after the last packet follow it, one tick apart.
            after_last = self._last_shown.timestamp + 1
            timestamps.extend(range(after_last, after_last + self._decoder_delay))

        times = array("d", ((timestamp - timestamps[0]) * self._tick_s for timestamp in timestamps))
        duration_s = times[-1] + self._estimate_last_frame_duration(times)
        timeline = Timeline.from_times(times, duration_s, stated_fps=self.fps)
        if self._has_only_decoding_order:
            return timeline, ()
        return timeline, timestamps

    @property
    def _elapsed_s(self) -> float:
        """The duration of the packets that have been added so far."""
        if self._are_timestamps_usable:
            return (self._last_shown.timestamp - self._timestamps[0]) * self._tick_s
        return self._packet_count / self.fps

    def _add_packet(self, packet: av.Packet) -> None:
        self._packet_count += 1
        if not self._are_timestamps_usable:
            return
        timestamp = packet.dts if self._has_only_decoding_order else packet.pts
        if timestamp is None or self._is_start_of_joined_recording(timestamp, packet.is_keyframe):
            self._are_timestamps_usable = False
            return
        self._timestamps.append(timestamp)
        self._last_shown = max(self._last_shown, _FrameTiming(timestamp, packet.duration or 0))
        if packet.is_keyframe:
            self.keyframe_timestamps.append(timestamp)

    def _is_start_of_joined_recording(self, timestamp: int, is_keyframe: bool) -> bool:
        """Return whether the clock starts again or leaps here, as it does where two recordings were joined."""
        if not self.keyframe_timestamps:
            return False
        step_ticks = timestamp - self._last_shown.timestamp
        # Frames that are not keyframes may be stored out of order. A step back of a single tick is tolerated.
        starts_again = is_keyframe and step_ticks < -1
        leaps = self._can_clock_jump and step_ticks * self._tick_s > _MAX_GAP_S
        return starts_again or leaps

    def _estimate_last_frame_duration(self, times: Sequence[float]) -> float:
        stated_s = self._last_shown.duration_ticks * self._tick_s
        if stated_s:
            return stated_s
        if len(times) > 1:
            return times[-1] - times[-2]
        return 1 / self.fps
