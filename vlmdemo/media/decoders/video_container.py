"""Open a video with PyAV, which wraps FFmpeg, and read its packets and frames.

A *container*, such as MP4, holds *streams*. A *demuxer* splits a stream into *packets*, and a decoder turns packets
into frames. A *timestamp* counts ticks of the stream's time base. A packet's `pts` says when its frame is presented,
and its `dts` when it is decoded.
"""

import re
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from av.stream import Disposition

from vlmdemo.core.errors import UserError
from vlmdemo.media.decoding import send_heartbeat

DEFAULT_FPS = 25  # FFmpeg assumes this rate too, where a file states none.

_TEXT_ART_DEMUXERS = {"tty", "bin", "adf", "idf", "xbin"}  # With these, FFmpeg would play a text file as a video.
# Of FFmpeg's demuxers for pictures, only these are used: for Motion JPEG, and for a JPEG 2000 of more than 8 bits.
_ALLOWED_PICTURE_DEMUXERS = {"jpeg_pipe", "j2k_pipe"}
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders drop a WebM's transparency.
# PyAV 18, the oldest version that is supported, raises on a tag that is not UTF-8.
_TAG_OPTIONS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
_DURATION_UNDER_A_MINUTE = re.compile(r"00:00:(?P<seconds>\d++\.?\d*)")


@contextmanager
def open_container(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Open a file, and yield it with its main video stream. Refuse a file that has none that can be decoded."""
    # The file is opened again by its descriptor, so that FFmpeg is told no name and goes by the content alone.
    with path.open("rb") as named_file, open(named_file.fileno(), "rb", closefd=False) as file:
        try:
            # With no protocol allowed, a playlist cannot make FFmpeg open another file or a URL.
            container = av.open(file, "r", container_options={"protocol_whitelist": "none"}, **_TAG_OPTIONS)
        except (av.FFmpegError, OSError) as error:
            raise _make_unknown_format_error(path) from error
        with container:
            if not _is_allowed_demuxer(container.format.name):
                raise _make_unknown_format_error(path)
            streams = list_video_streams(container)
            if not streams:
                raise UserError(f"{path.name} has no video stream, and these models cannot hear. Attach a picture.")
            stream = max(streams, key=_rank_stream)
            if stream.codec_context is None:
                raise UserError(f"{path.name} is in a codec that FFmpeg cannot decode. Export it as H.264 in MP4.")
            stream.thread_type = "AUTO"
            yield container, stream


def list_video_streams(container: InputContainer) -> list[av.VideoStream]:
    """Return the video streams, apart from cover art."""
    return [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]


def read_packets(container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
    """Yield a stream's packets from the container's position on. The last is empty, which drains a decoder."""
    try:
        for packet in container.demux(stream):
            send_heartbeat()
            yield packet
    except av.InvalidDataError:
        if container.format.name != "mpjpeg":  # Multipart JPEG always ends with this error.
            raise
        yield av.Packet()


def decode_frames(
    container: InputContainer, stream: av.VideoStream, wanted_timestamps: Container[int] | None = None
) -> Iterator[av.VideoFrame]:
    """Yield a stream's frames from the container's position on, passing over damaged packets as players do.

    Given `wanted_timestamps`, the decoder skips any other frame that no frame depends on.
    """
    decoder = stream.codec_context
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and decoder.name in _ALPHA_DECODERS:
        decoder = av.VideoCodecContext.create(_ALPHA_DECODERS[decoder.name], "r")  # type: ignore[assignment]
    for packet in read_packets(container, stream):
        if wanted_timestamps is not None:
            may_be_wanted = packet.pts is None or packet.pts in wanted_timestamps
            decoder.skip_frame = "DEFAULT" if may_be_wanted else "NONREF"
        with suppress(av.InvalidDataError):
            yield from decoder.decode(packet)


def _make_unknown_format_error(path: Path) -> UserError:
    return UserError(
        f"{path.name} is not an image, a PDF or a video that can be read. If it should be one, it is damaged, "
        "cut short or of a rare kind: copy it again, or export it as PNG or MP4."
    )


def _is_allowed_demuxer(name: str) -> bool:
    is_for_pictures = name.startswith("image2") or name.endswith("_pipe")
    if is_for_pictures:
        return name in _ALLOWED_PICTURE_DEMUXERS
    return name not in _TEXT_ART_DEMUXERS


def _rank_stream(stream: av.VideoStream) -> tuple[bool, int, bool]:
    """Return a key by which the main stream is the greatest: it moves, it is the largest, and it is the default.

    Many muxers mark the first stream as the default, so that decides only among streams of one size.
    """
    is_moving = not _is_single_frame(stream)
    area = stream.width * stream.height if stream.codec_context else 0
    is_default = bool(stream.disposition & Disposition.default)
    return is_moving, area, is_default


def _is_single_frame(stream: av.VideoStream) -> bool:
    # Matroska does not count frames, but its muxers tag each stream with its duration.
    duration_tag = _DURATION_UNDER_A_MINUTE.fullmatch(stream.metadata.get("DURATION", ""))
    if duration_tag:
        frame_count = float(duration_tag["seconds"]) * float(stream.average_rate or DEFAULT_FPS)
        return frame_count < 1.5
    return stream.frames == 1
