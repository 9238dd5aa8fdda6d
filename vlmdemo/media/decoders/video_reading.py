"""Read chosen frames of a video, and decode as little else as possible.

A decoder can start only at a *keyframe*, so a frame is reached by seeking to the keyframe before it. Where that does
not work, the video is decoded from the start.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import av
from PIL import Image

from vlmdemo.core.errors import UserError
from vlmdemo.media.decoders.video_container import decode_frames, open_container
from vlmdemo.media.decoders.video_frames import FrameFormat, render_upright
from vlmdemo.media.items import Size

_MAX_LOST_FRAMES = 50  # Damage may take this many frames in a row before it is an error.


class VideoSource(NamedTuple):
    """What probing a video has found out that reading it needs."""

    path: Path
    frame_format: FrameFormat
    timestamps: Sequence[int]  # Each frame's `pts`, by frame number. It is empty if the container has none to trust.
    keyframe_timestamps: Sequence[int]  # They ascend.
    can_skip_frames: bool


def read_frames(source: VideoSource, frame_numbers: Sequence[int]) -> Iterator[Image.Image]:
    """Yield the frames with these ascending numbers, upright and in RGB."""
    read_count = 0
    if source.timestamps:
        for frame in _read_by_seeking(source, frame_numbers):
            read_count += 1
            yield render_upright(frame, source.frame_format)
    if read_count < len(frame_numbers):
        for frame in _read_from_start(source, frame_numbers[read_count:]):
            yield render_upright(frame, source.frame_format)


def read_frames_with_decord(path: Path, size: Size, frame_numbers: Sequence[int]) -> Iterator[Image.Image]:
    """Yield these frames with decord, for those who choose it in the settings. The timeline still comes from PyAV."""
    import decord

    try:
        reader = decord.VideoReader(str(path))
        for frame_number in frame_numbers:
            image = Image.fromarray(reader[frame_number].asnumpy())
            yield image.resize(size, Image.Resampling.BICUBIC)
    except (decord.DECORDError, RuntimeError, IndexError) as error:
        raise UserError(
            f"decord cannot read {path.name}; it fails on AV1 and webcam WebM. Unset VLMDEMO_VIDEO_READER to use PyAV."
        ) from error


def _read_by_seeking(source: VideoSource, frame_numbers: Sequence[int]) -> Iterator[av.VideoFrame]:
    """Yield these frames, but stop early if a seek fails or misses its frame."""
    with open_container(source.path) as (container, stream):
        targets = [source.timestamps[frame_number] for frame_number in frame_numbers]
        wanted_timestamps = set(targets) if source.can_skip_frames else None
        frames = decode_frames(container, stream, wanted_timestamps)
        decoded_up_to = source.timestamps[0]
        for target in targets:
            keyframes = _list_keyframes_before(source, target)
            frame = None
            # A seek saves work only if a keyframe lies between the decoder and the target.
            if not keyframes or keyframes[0] <= decoded_up_to:
                frame = _decode_until(frames, target)
                keyframes = keyframes[1:]  # Seeking to the nearer one would only decode the same frames again.
            elif decoded_up_to == source.timestamps[0]:
                # The first frame names the encoder. Without that, FFmpeg garbles what some versions of x264 wrote.
                next(frames, None)
            while frame is None and keyframes:
                try:
                    container.seek(keyframes.pop(0), stream=stream)
                except av.FFmpegError:
                    return
                frames = decode_frames(container, stream, wanted_timestamps)
                frame = _decode_until(frames, target)
            if frame is None:
                return
            decoded_up_to = target
            yield frame


def _list_keyframes_before(source: VideoSource, timestamp: int) -> list[int]:
    """Return the last two keyframes up to a timestamp, the nearer one first.

    In a container with no index, a seek may land just past its keyframe, so the one before is worth trying too.
    """
    end = bisect_right(source.keyframe_timestamps, timestamp)
    start = max(end - 2, 0)
    return list(reversed(source.keyframe_timestamps[start:end]))


def _decode_until(frames: Iterator[av.VideoFrame], timestamp: int) -> av.VideoFrame | None:
    """Return the frame with this timestamp, or None if the frames pass it, run out or have no timestamps."""
    for frame in frames:
        if frame.pts == timestamp:
            return frame
        if frame.pts is None or frame.pts > timestamp:
            return None
    return None


def _read_from_start(source: VideoSource, frame_numbers: Sequence[int]) -> Iterator[av.VideoFrame]:
    """Yield these frames by decoding all that come before them. A neighbour stands in for a frame that is lost."""
    with open_container(source.path) as (container, stream):
        frames = decode_frames(container, stream)
        frame = next(frames)
        current_number = 0
        for wanted_number in frame_numbers:
            while current_number < wanted_number:
                next_frame = next(frames, None)
                if next_frame is None:
                    break  # A packet that holds no picture leaves the one before it on screen.
                frame = next_frame
                if source.timestamps and frame.pts is not None:
                    current_number = bisect_right(source.timestamps, frame.pts) - 1
                else:
                    current_number += 1
            if abs(current_number - wanted_number) > _MAX_LOST_FRAMES:
                raise ValueError(f"frame {wanted_number + 1:,} and those around it cannot be decoded")
            yield frame
