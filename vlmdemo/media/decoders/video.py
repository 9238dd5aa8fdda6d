"""Probe a video: check it against the limits, and find its size, its timeline and anything to note about it.

`video_container` explains the terms. Each step opens the file anew, so that it reads from the start.
"""

from array import array
from functools import partial
from pathlib import Path

from PIL import Image

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import format_size
from vlmdemo.media.decoders.container_crop import find_video_crop
from vlmdemo.media.decoders.video_container import decode_frames, list_video_streams, open_container
from vlmdemo.media.decoders.video_damage import find_damage_by_decoding
from vlmdemo.media.decoders.video_frames import convert_frame, is_stream_interlaced, list_frame_notes, plan_frame_format
from vlmdemo.media.decoders.video_reading import VideoSource, read_frames, read_frames_with_decord
from vlmdemo.media.decoders.video_timeline import PacketIndex, find_frame_time_after, read_stated_duration
from vlmdemo.media.decoding import MediaInfo, check_duration, check_pixels
from vlmdemo.media.items import Timeline

_MAX_FULLY_DECODED_PIXELS = 5e8  # A clip with fewer pixels in all its frames is decoded whole, to look for damage.


def probe_video(path: Path, settings: Settings) -> MediaInfo:
    """Describe a video as a clip. Refuse one that is too large or too long, or has no frame that can be decoded."""
    stated_duration_s = _check_header(path, settings)
    with open_container(path) as (container, stream):
        packet_index = PacketIndex(container, stream, path.name, settings)

    with open_container(path) as (container, stream):
        is_interlaced = is_stream_interlaced(stream)
        first_frame = next(decode_frames(container, stream), None)
        if first_frame is None:
            raise UserError(f"{path.name} has no frame that can be decoded. Export it again as H.264 in MP4.")
        stored_size = (first_frame.width, first_frame.height)
        frame_format = plan_frame_format(
            first_frame,
            crop=find_video_crop(path, stored_size, stream.index),
            pixel_aspect=float(stream.sample_aspect_ratio or 1),
            is_interlaced=is_interlaced,
        )
        notes = list_frame_notes(first_frame, frame_format)
        stream_count = len(list_video_streams(container))
        if stream_count > 1:
            notes.append(f"It has {stream_count} video streams; the one of {format_size(stored_size)} is used.")
        check_pixels(path.name, frame_format.size, settings)
        # A frame can be skipped only where each packet is known to be a whole frame, and not one field of it.
        can_skip_frames = stream.codec_context.name in ("h264", "hevc") and not first_frame.interlaced_frame

    timeline, timestamps = packet_index.build_timeline(first_frame.pts)
    check_duration(path.name, timeline.duration, settings)
    if packet_index.is_fps_assumed:
        notes.append(f"It states no frame rate, so {packet_index.fps:g} a second is assumed.")
    notes += _list_damage_notes(
        path, packet_index, total_pixels=timeline.count * first_frame.width * first_frame.height
    )
    notes += _list_timing_notes(timeline, stated_duration_s)

    if settings.video_reader == "decord":
        read = partial(read_frames_with_decord, path, frame_format.size)
        next(read([0]))  # Read a frame now, so that a clip that decord cannot read is refused when it is attached.
    else:
        keyframe_timestamps = array("q", sorted(packet_index.keyframe_timestamps))
        read = partial(read_frames, VideoSource(path, frame_format, timestamps, keyframe_timestamps, can_skip_frames))
    return MediaInfo(frame_format.size, tuple(notes), read, timeline=timeline)


def decode_still_picture(path: Path) -> Image.Image:
    """Decode a picture with FFmpeg, for a file that Pillow would get wrong."""
    with open_container(path) as (container, stream):
        return convert_frame(next(decode_frames(container, stream)))


def _check_header(path: Path, settings: Settings) -> float:
    """Refuse a clip that is plainly too large or too long, before reading it all. Return its stated duration, or 0."""
    with open_container(path) as (container, stream):
        stated_duration_s = read_stated_duration(container, stream)
        check_pixels(path.name, (stream.width, stream.height), settings)
        check_duration(path.name, stated_duration_s, settings)
        if not stated_duration_s:
            late_frame_s = find_frame_time_after(container, stream, settings.max_minutes * 60)
            check_duration(path.name, late_frame_s, settings, is_lower_bound=True)
    return stated_duration_s


def _list_damage_notes(path: Path, packet_index: PacketIndex, total_pixels: int) -> list[str]:
    """Return a note that gives the time of the first damaged spot, or none if no damage is found."""
    damage_s = packet_index.first_damage_s
    if damage_s is None and total_pixels < _MAX_FULLY_DECODED_PIXELS:
        with open_container(path) as (container, stream):
            damage_s = find_damage_by_decoding(container, stream)
    if damage_s is None:
        return []
    return [f"It is damaged near {damage_s:.1f} s. Frames there are skipped or smeared, as in a player."]


def _list_timing_notes(timeline: Timeline, stated_duration_s: float) -> list[str]:
    """Return a note if the clip is much shorter than it says, or else if its frame rate varies."""
    tolerance_s = max(1, stated_duration_s / 10)
    if stated_duration_s - timeline.duration > tolerance_s:
        return [f"Its header states {stated_duration_s:.1f} s, but it has pictures for {timeline.duration:.1f} s."]
    if timeline.uneven_times:
        return ["Variable frame rate: sampled by the time on screen."]
    return []
