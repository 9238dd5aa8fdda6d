"""Find the first damaged spot in a video, so that a note can give its time.

`PacketChecker` finds the damage that shows without decoding, which is cheap enough for any clip.
`find_damage_by_decoding` finds more, and is used only on short clips.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import av
from av.container import InputContainer

from vlmdemo.media.decoding import send_heartbeat

LogEntry = tuple[int, str, str]  # FFmpeg's log level, the name of the demuxer or decoder, and the message

# These codecs never write many zeros in a row, so a long run of them is a part of the file that was lost.
_CODECS_WITHOUT_ZERO_RUNS = ("h264", "hevc", "mpeg4")
_LONG_ZERO_RUN = bytes(64)

# In MP4, a packet of H.264 or HEVC is a series of NAL units, each preceded by its length. The stream's configuration
# record (avcC or hvcC) has the field lengthSizeMinusOne in the two lowest bits of the byte at this offset.
_LENGTH_SIZE_OFFSETS = {"h264": 4, "hevc": 21}
_CONFIGURATION_VERSION = 1  # This is the record's first byte.
_NAL_LENGTH_BYTES = 4  # Only streams with this usual size of length are checked.


class PacketChecker:
    """Checks a stream's packets without decoding them. It must be given every packet, in order."""

    def __init__(self, container: InputContainer, stream: av.VideoStream, errors: list[LogEntry]) -> None:
        """`errors` is the list that `capture_ffmpeg_errors` fills while the packets are read."""
        self._demuxer = container.format.name
        self._errors = errors
        self._has_nal_lengths = _has_nal_lengths(stream)
        # AVI's demuxer logs nothing, and numbers the packets that it finds as if none were missing. So their sizes
        # are compared with those in the file's index.
        index_entries = stream.index_entries if self._demuxer == "avi" else ()
        self._indexed_sizes = iter([entry.size for entry in index_entries if entry.size])

    def is_damaged(self, packet: av.Packet) -> bool:
        """Return whether this packet is broken, or some were lost just before it."""
        if self._are_packets_lost_before(packet) or packet.is_corrupt or _has_long_zero_run(packet):
            return True
        return self._has_nal_lengths and not _are_nal_lengths_consistent(packet)

    def _are_packets_lost_before(self, packet: av.Packet) -> bool:
        """Return whether the demuxer passed over damage on its way here, which leaves no sign on the packet itself."""
        demuxer_logged_error = any(source == self._demuxer for _, source, _ in self._errors)
        self._errors.clear()
        expected_size = next(self._indexed_sizes, packet.size)
        return demuxer_logged_error or packet.size != expected_size


@contextmanager
def capture_ffmpeg_errors() -> Iterator[list[LogEntry]]:
    """Yield a list that collects the errors that FFmpeg logs.

    Nothing may be decoded meanwhile, because a decoder's threads could hang on Python's lock when they log.
    """
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as errors:
            yield errors
    finally:
        av.logging.set_level(None)


def find_damage_by_decoding(container: InputContainer, stream: av.VideoStream) -> float | None:
    """Decode the whole stream, and return the time in seconds of the first packet that fails, if any does.

    Failures before the first whole frame do not count, because a recording may begin in the middle of a stream.
    """
    stream.thread_type = "NONE"  # With threads, an error would be raised some packets after the one that caused it.
    stream.codec_context.options = {"err_detect": "explode"}  # The decoder raises, rather than conceal an error.
    has_decoded_frame = False
    with suppress(av.FFmpegError):
        for packet in container.demux(stream):
            send_heartbeat()
            try:
                if stream.codec_context.decode(packet):
                    has_decoded_frame = True
            except av.InvalidDataError:
                if has_decoded_frame:
                    return compute_packet_time(packet)
    return None


def compute_packet_time(packet: av.Packet) -> float:
    """Return a packet's time in seconds from the start of its stream."""
    timestamp = packet.pts or packet.dts or 0
    ticks = timestamp - (packet.stream.start_time or 0)
    return max(float(ticks * (packet.time_base or 0)), 0)


def _has_long_zero_run(packet: av.Packet) -> bool:
    if packet.stream.codec_context.name not in _CODECS_WITHOUT_ZERO_RUNS:
        return False
    without_padding = bytes(packet).rstrip(b"\0")
    return _LONG_ZERO_RUN in without_padding


def _has_nal_lengths(stream: av.VideoStream) -> bool:
    """Return whether each of the stream's NAL units is preceded by its length in four bytes."""
    offset = _LENGTH_SIZE_OFFSETS.get(stream.codec_context.name)
    record = stream.codec_context.extradata or b""
    if offset is None or len(record) <= offset or record[0] != _CONFIGURATION_VERSION:
        return False
    length_size = (record[offset] & 0b11) + 1
    return length_size == _NAL_LENGTH_BYTES


def _are_nal_lengths_consistent(packet: av.Packet) -> bool:
    """Return whether the lengths of a packet's NAL units add up to its size, apart from any zeros that pad it."""
    content = memoryview(packet)
    position = 0
    while position + _NAL_LENGTH_BYTES < len(content):
        unit_length = int.from_bytes(content[position : position + _NAL_LENGTH_BYTES])
        if unit_length == 0:
            break
        position += _NAL_LENGTH_BYTES + unit_length
    return 0 < position <= len(content) and not any(content[position:])
