"""Qwen3-VL's preprocessing as arithmetic.

It sees the whole picture as one crop, stretched so that each side is a multiple of 32 pixels and the area lies
within a range. Its size setting is the maximum area. For a video, areas are summed over the frames.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from vlmdemo.families.files import Json, SettingsFiles
from vlmdemo.families.geometry import MIN_TOKENS_PER_FRAME, Geometry, fit_to_budget, linspace
from vlmdemo.families.layout import Layout
from vlmdemo.media import Size, Timeline

_MAX_ASPECT_RATIO = 200  # The processor refuses a thinner picture.
_MIN_TOKENS = 4  # The minimum in Qwen's own utilities.
_DEFAULT_FRAME_TOKEN_CAP = 768
# As in the processor, `frame_token_cap` allows each frame at least this multiple of a whole video's minimum area.
_MIN_AREA_MARGIN = 1.05
_MARKER_TOKENS = 2  # The start and the end of a picture, or of a pair of frames.
_TIMESTAMP_TOKENS = 6  # Roughly those of "<1.2 seconds>".


@dataclass(frozen=True, kw_only=True)
class Qwen3VLGeometry(Geometry):
    context: int = 262_144
    patch: int = 16  # The side of a patch, in pixels.
    merge: int = 2  # The side of a token, in patches.
    frames_per_group: int = 2
    image_area: tuple[int, int] = (65_536, 16_777_216)  # The minimum and the maximum, in pixels.
    video_area: tuple[int, int] = (4_096, 25_165_824)  # The same, summed over the frames.
    fps: float = 2  # The rate at which frames are sampled.
    frame_range: tuple[int, int] = (4, 768)  # The minimum and the maximum number of frames.
    frame_token_cap: int | None = None  # The maximum tokens in a frame's grid, if the processor has such a limit.

    can_mix_media = True
    can_prune = True
    video_in_vllm = True
    accepts_presized = True

    @classmethod
    def from_files(cls, files: SettingsFiles) -> Self:
        image = files.image
        video = files.video
        min_frames, max_frames = cls.frame_range
        frame_token_cap = None
        if video.get("cap_pixels_per_frame"):
            frame_token_cap = video.get("max_video_tokens", _DEFAULT_FRAME_TOKEN_CAP)
        return cls(
            context=files.text.get("max_position_embeddings", cls.context),
            patch=image.get("patch_size", cls.patch),
            merge=image.get("merge_size", cls.merge),
            frames_per_group=video.get("temporal_patch_size", cls.frames_per_group),
            image_area=_read_area_range(image, cls.image_area),
            video_area=_read_area_range(video, cls.video_area),
            fps=video.get("fps") or cls.fps,
            frame_range=(video.get("min_frames", min_frames), video.get("max_frames", max_frames)),
            frame_token_cap=frame_token_cap,
        )

    @property
    def token_side(self) -> int:
        """The side of the square that one token stands for, in pixels."""
        return self.patch * self.merge

    @property
    def has_video(self) -> bool:
        return True

    def lay_out_image(self, size: Size, budget: int | None) -> Layout:
        canvas = _pad_if_too_thin(size)
        min_area, released_area = self.image_area

        def lay_out(max_area: int) -> Layout:
            resized = self._compute_resized(canvas, 1, min_area, max_area)
            return Layout.from_single_crop(canvas, resized, self.token_side, setting=max_area)

        return fit_to_budget(self._list_areas(1, released_area), lay_out, budget)

    def lay_out_video(self, size: Size, timeline: Timeline, budget: int | None) -> Layout | None:
        min_frames, max_frames = self.frame_range
        wanted_frames = max(int(timeline.duration * self.fps), min_frames)
        frame_count = min(wanted_frames, max_frames, timeline.count)
        if frame_count < self.frames_per_group:
            return None
        released = self.lay_out_frames(size, timeline, frame_count, None)
        if budget is None or released.visual_tokens <= budget:
            return released
        # Frames are shrunk first. Some are dropped only if they would otherwise become too small.
        min_group_tokens = min(released.group_tokens, MIN_TOKENS_PER_FRAME)
        max_groups = max(1, budget // min_group_tokens)
        frame_count = min(frame_count, max_groups * self.frames_per_group)
        return self.lay_out_frames(size, timeline, frame_count, budget)

    @property
    def video_frame_counts(self) -> range:
        return range(self.frames_per_group, self.frame_range[1] + 1)

    def lay_out_frames(self, size: Size, timeline: Timeline, frame_count: int, budget: int | None) -> Layout:
        frames = tuple(round(position) for position in linspace(0, timeline.count - 1, frame_count))
        # The processor repeats the last frame to fill the last group.
        filled_count = math.ceil(frame_count / self.frames_per_group) * self.frames_per_group
        canvas = _pad_if_too_thin(size)
        # It also first enlarges a frame whose shorter side is less than one token.
        enlargement = max(1, self.token_side / min(canvas))
        enlarged = int(canvas[0] * enlargement), int(canvas[1] * enlargement)
        min_area, released_area = self.video_area
        if self.frame_token_cap:
            frame_area = min(self.frame_token_cap * self.token_side**2, released_area // frame_count)
            released_area = frame_count * max(frame_area, int(min_area * _MIN_AREA_MARGIN))

        def lay_out(max_area: int) -> Layout:
            resized = self._compute_resized(enlarged, filled_count, min_area, max_area)
            layout = Layout.from_single_crop(canvas, resized, self.token_side, setting=max_area)
            return replace(layout, frames=frames, timeline=timeline, frames_per_group=self.frames_per_group)

        return fit_to_budget(self._list_areas(filled_count, released_area), lay_out, budget)

    def build_vllm_options(self, layouts: Sequence[Layout], presized: bool) -> Json:
        image_areas = []
        video_areas = []
        for layout in layouts:
            if layout.is_video:
                frame_count = layout.group_count * layout.frames_per_group
                video_areas.append(frame_count * math.prod(layout.resized))
            elif presized:
                image_areas.append(math.prod(layout.resized))
            else:
                image_areas.append(layout.setting)
        options = {}
        if image_areas:
            options["images_kwargs"] = {"size": build_size_option(image_areas, self.image_area)}
        if video_areas:
            options["videos_kwargs"] = {"size": build_size_option(video_areas, self.video_area)}
        return options

    def build_processor_options(self, layouts: Sequence[Layout]) -> Json:
        images = [layout for layout in layouts if not layout.is_video]
        videos = [layout for layout in layouts if layout.is_video]
        options = self.build_vllm_options(images, presized=False)
        if videos:  # A processor takes one setting for all videos. If theirs differ, the exported script says so.
            options["videos_kwargs"] = {"size": build_size_option([videos[-1].setting], self.video_area)}
        return options

    def estimate_framing_tokens(self, layout: Layout) -> int:
        timestamp_tokens = _TIMESTAMP_TOKENS if layout.is_video else 0
        return layout.group_count * (_MARKER_TOKENS + timestamp_tokens)

    def _list_areas(self, frame_count: int, released_area: int) -> range:
        """Return the size settings that a budget may choose from."""
        smallest_area = frame_count * _MIN_TOKENS * self.token_side**2
        return range(min(smallest_area, released_area), released_area + 1)

    def _compute_resized(self, size: Size, frame_count: int, min_area: int, max_area: int) -> Size:
        """Return the size that the processor's `smart_resize` gives. The areas are summed over the frames."""
        side = self.token_side
        min_area = min(min_area, max_area)
        original_area = frame_count * size[0] * size[1]
        width, height = (round(length / side) * side for length in size)
        rounded_area = frame_count * width * height
        if rounded_area > max_area:
            reduction = math.sqrt(original_area / max_area)
            width, height = (max(1, math.floor(length / reduction / side)) * side for length in size)
        elif rounded_area < min_area:
            enlargement = math.sqrt(min_area / original_area)
            width, height = (math.ceil(length * enlargement / side) * side for length in size)
        return width, height


def build_size_option(areas: Sequence[int], released_range: tuple[int, int]) -> Json:
    """Return the processor's `size` option that allows all these areas. Despite their names, its "edges" are areas."""
    released_min_area = released_range[0]
    return {"shortest_edge": min(released_min_area, *areas), "longest_edge": max(areas)}


def _read_area_range(settings: Json, released_range: tuple[int, int]) -> tuple[int, int]:
    """Return the minimum and the maximum area from a processor's settings, which have two ways to state them."""
    size = settings.get("size") or {}
    min_area = settings.get("min_pixels") or size.get("shortest_edge", released_range[0])
    max_area = settings.get("max_pixels") or size.get("longest_edge", released_range[1])
    return min_area, max_area


def _pad_if_too_thin(size: Size) -> Size:
    min_side = math.ceil(max(size) / _MAX_ASPECT_RATIO)
    return max(size[0], min_side), max(size[1], min_side)
