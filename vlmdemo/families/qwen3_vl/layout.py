"""Qwen3-VL stretches the whole picture to a multiple of 32 pixels within an area. Its setting is that area."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from vlmdemo.families.files import Json, SettingsFiles
from vlmdemo.families.geometry import FRAME_TOKENS_FLOOR, Geometry, fit_to_budget, linspace
from vlmdemo.families.layout import Layout
from vlmdemo.media import Size, Timeline

_MAX_ASPECT = 200
_FEWEST_TOKENS = 4  # the floor in Qwen's own utilities


@dataclass(frozen=True, kw_only=True)
class Qwen3VLGeometry(Geometry):
    context: int = 262_144
    patch: int = 16
    merge: int = 2
    frames_per_group: int = 2
    image_area: tuple[int, int] = (65_536, 16_777_216)
    video_area: tuple[int, int] = (4_096, 25_165_824)  # summed over the frames
    fps: float = 2
    frame_range: tuple[int, int] = (4, 768)
    frame_token_cap: int | None = None

    can_mix_media = True
    can_prune = True
    video_in_vllm = True
    accepts_presized = True

    @classmethod
    def from_files(cls, files: SettingsFiles) -> Self:
        image, video = files.image, files.video
        return cls(
            context=files.text.get("max_position_embeddings", cls.context),
            patch=image.get("patch_size", cls.patch),
            merge=image.get("merge_size", cls.merge),
            frames_per_group=video.get("temporal_patch_size", cls.frames_per_group),
            image_area=_area(image, cls.image_area),
            video_area=_area(video, cls.video_area),
            fps=video.get("fps") or cls.fps,
            frame_range=(video.get("min_frames", cls.frame_range[0]), video.get("max_frames", cls.frame_range[1])),
            frame_token_cap=video.get("max_video_tokens", 768) if video.get("cap_pixels_per_frame") else None,
        )

    @property
    def token_side(self) -> int:
        return self.patch * self.merge

    @property
    def has_video(self) -> bool:
        return True

    def lay_out_image(self, size: Size, budget: int | None) -> Layout:
        canvas = _padded(size)

        def build(area: int) -> Layout:
            return Layout.single(canvas, self._resized(canvas, 1, self.image_area[0], area), self.token_side, area)

        return fit_to_budget(self._areas(1, self.image_area[1]), build, budget)

    def lay_out_video(self, size: Size, timeline: Timeline, budget: int | None) -> Layout | None:
        fewest, most = self.frame_range
        count = min(max(int(timeline.duration * self.fps), fewest), most, timeline.count)
        if count < self.frames_per_group:
            return None
        released = self._video(size, timeline, count, None)
        if budget is None or released.visual_tokens <= budget:
            return released
        groups = max(1, budget // min(released.group_tokens, FRAME_TOKENS_FLOOR))
        return self._video(size, timeline, min(count, groups * self.frames_per_group), budget)

    def build_vllm_options(self, layouts: Sequence[Layout], resized: bool) -> Json:
        options = {}
        for scope, is_video, least in (("images", False, self.image_area[0]), ("videos", True, self.video_area[0])):
            if group := [each for each in layouts if each.is_video == is_video]:
                bounds = [each.setting for each in group]
                if is_video or resized:
                    frames = [each.group_count * each.frames_per_group if is_video else 1 for each in group]
                    bounds = [count * math.prod(each.resized) for count, each in zip(frames, group, strict=True)]
                size = {"shortest_edge": min(least, *bounds), "longest_edge": max(bounds)}
                options[f"{scope}_kwargs"] = {"size": size}
        return options

    def build_processor_options(self, layouts: Sequence[Layout]) -> Json:
        options = self.build_vllm_options([each for each in layouts if not each.is_video], False)
        for area in (each.setting for each in layouts if each.is_video):
            options["videos_kwargs"] = {"size": {"shortest_edge": min(self.video_area[0], area), "longest_edge": area}}
        return options

    def estimate_framing_tokens(self, layout: Layout) -> int:
        return layout.group_count * (8 if layout.is_video else 2)

    def _video(self, size: Size, timeline: Timeline, count: int, budget: int | None) -> Layout:
        frames = tuple(round(at) for at in linspace(0, timeline.count - 1, count))
        padded_count = math.ceil(count / self.frames_per_group) * self.frames_per_group
        canvas = _padded(size)
        grow = max(1, self.token_side / min(canvas))
        grown = int(canvas[0] * grow), int(canvas[1] * grow)
        least, most = self.video_area
        if self.frame_token_cap:
            most = count * max(min(self.frame_token_cap * self.token_side**2, most // count), int(least * 1.05))

        def build(area: int) -> Layout:
            layout = Layout.single(canvas, self._resized(grown, padded_count, least, area), self.token_side, area)
            return replace(layout, frames=frames, timeline=timeline, frames_per_group=self.frames_per_group)

        return fit_to_budget(self._areas(padded_count, most), build, budget)

    def _areas(self, frames: int, most: int) -> range:
        return range(min(frames * _FEWEST_TOKENS * self.token_side**2, most), most + 1)

    def _resized(self, size: Size, frames: int, least: int, most: int) -> Size:
        side, least, area = self.token_side, min(least, most), frames * size[0] * size[1]
        width, height = (round(length / side) * side for length in size)
        if frames * width * height > most:
            shrink = math.sqrt(area / most)
            width, height = (max(1, math.floor(length / shrink / side)) * side for length in size)
        elif frames * width * height < least:
            grow = math.sqrt(least / area)
            width, height = (math.ceil(length * grow / side) * side for length in size)
        return width, height


def _area(settings: Json, released: tuple[int, int]) -> tuple[int, int]:
    size = settings.get("size") or {}  # the "edges" are areas
    return (
        settings.get("min_pixels") or size.get("shortest_edge", released[0]),
        settings.get("max_pixels") or size.get("longest_edge", released[1]),
    )


def _padded(size: Size) -> Size:
    shortest = math.ceil(max(size) / _MAX_ASPECT)
    return max(size[0], shortest), max(size[1], shortest)
