"""Finding a damaged spot in a video, so that it can be named."""

from contextlib import suppress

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
    """H.264 and HEVC escape their zeros, so a long run of them is a part of the file that was lost."""
    return packet.stream.codec_context.name in ("h264", "hevc") and bytes(64) in bytes(packet).rstrip(b"\0")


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
