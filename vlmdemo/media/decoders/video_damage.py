"""Finding a damaged spot in a video, so that it can be named."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import av
from av.container import InputContainer

from vlmdemo.media.reading import still_alive


def seconds_of(packet: av.Packet) -> float:
    return max(float(((packet.pts or packet.dts or 0) - (packet.stream.start_time or 0)) * (packet.time_base or 0)), 0)


def has_lengths(stream: av.VideoStream) -> bool:
    """Whether each packet is a row of units, each after its length in four bytes, as H.264 and HEVC are in MP4."""
    at, extra = {"h264": 4, "hevc": 21}.get(stream.codec_context.name), stream.codec_context.extradata or b""
    return at is not None and len(extra) > at and extra[0] == 1 and extra[at] & 3 == 3


def adds_up(packet: av.Packet) -> bool:
    content, at = memoryview(packet), 0
    while at + 4 < len(content) and (length := int.from_bytes(content[at : at + 4])):
        at += 4 + length
    return 0 < at <= len(content) and not any(content[at:])  # zeros may pad it


def is_blanked(packet: av.Packet) -> bool:
    """These codecs never write many zeros in a row, so a long run is a part of the file that was lost."""
    return packet.stream.codec_context.name in ("h264", "hevc", "mpeg4") and bytes(64) in bytes(packet).rstrip(b"\0")


class Losses:
    """Packets that a demuxer passes over on its way to the next sound one, which leave no mark on those that stay."""

    def __init__(self, container: InputContainer, stream: av.VideoStream, errors: list[tuple[int, str, str]]) -> None:
        self._demuxer, self._errors = container.format.name, errors
        # AVI's demuxer logs nothing, and numbers the packets that it finds as if none were missing.
        entries = stream.index_entries if self._demuxer == "avi" else ()
        self._indexed = iter([each.size for each in entries if each.size])

    def before(self, packet: av.Packet) -> bool:
        logged = any(name == self._demuxer for _, name, _ in self._errors)
        self._errors.clear()
        return logged or next(self._indexed, packet.size) != packet.size


@contextmanager
def logged_errors() -> Iterator[list[tuple[int, str, str]]]:
    """FFmpeg's, with their level and source. Not while decoding, whose threads could hang on Python's lock."""
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as errors:
            yield errors
    finally:
        av.logging.set_level(None)


def first_damage(container: InputContainer, stream: av.VideoStream) -> float | None:
    """By decoding it all. Before the first whole frame, a recording that began in mid-stream is not damaged."""
    stream.thread_type, stream.codec_context.options, begun = "NONE", {"err_detect": "explode"}, False
    with suppress(av.FFmpegError):
        for packet in container.demux(stream):
            still_alive()
            try:
                begun |= bool(stream.codec_context.decode(packet))
            except av.InvalidDataError:
                if begun:
                    return seconds_of(packet)
    return None
