"""Molmo2 takes a global view, then overlapping crops. Its setting is the most crops, or for video the most frames."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from vlmdemo.families.files import Json, SettingsFiles
from vlmdemo.families.geometry import Geometry, fit_to_budget, linspace, sample_at_rate
from vlmdemo.families.layout import Crop, Grid, Layout
from vlmdemo.media import Size, Timeline


@dataclass(frozen=True, kw_only=True)
class Molmo2Geometry(Geometry):
    context: int = 36_864
    crop: int = 378
    patch: int = 14
    margins: tuple[int, int] = (4, 4)  # patches that a crop discards towards the neighbour before and after it
    max_crops: int = 8
    pooling: tuple[int, int] = (2, 2)  # rows, columns
    video_pooling: tuple[int, int] = (3, 3)
    fps: float | None = 2
    max_frames: int = 384

    video_in_vllm = True

    @classmethod
    def from_files(cls, files: SettingsFiles) -> Self:
        image, video = files.image, files.video
        if video is files.preprocessor:  # no video settings of its own: the image's pooling must not stand in
            video = {}
        return cls(
            context=files.text.get("max_position_embeddings", cls.context),
            crop=image.get("size", {}).get("height", cls.crop),
            patch=image.get("patch_size", cls.patch),
            margins=tuple(image.get("overlap_margins", cls.margins)),
            max_crops=image.get("max_crops", cls.max_crops),
            pooling=tuple(image.get("pooling_size", cls.pooling)),
            video_pooling=tuple(video.get("pooling_size", cls.video_pooling)),
            fps=video.get("max_fps", cls.fps),
            max_frames=video.get("num_frames") or cls.max_frames,
        )

    @property
    def has_video(self) -> bool:
        return True

    def lay_out_image(self, size: Size, budget: int | None) -> Layout:
        settings = [self.forced_setting] if self.forced_setting else range(1, self.max_crops + 1)
        return fit_to_budget(settings, lambda max_crops: self._image(size, max_crops), budget)

    def lay_out_still(self, size: Size, budget: int) -> Layout:
        return self._image(size, self.forced_setting or 1)

    def lay_out_video(self, size: Size, timeline: Timeline, budget: int | None) -> Layout:
        view = (self.crop, self.crop)
        grid = self._grid(size, view, self.video_pooling)

        def build(most: int) -> Layout:
            if self.fps and timeline.duration <= (most - 1) / self.fps:
                frames = sample_at_rate(timeline, self.fps)
            else:
                frames = [int(at) for at in linspace(0, timeline.count - 1, min(most, timeline.count))]
            crops = (Crop((0, 0, *size), view),)
            return Layout(size, view, crops, (grid,), most, frames=tuple(frames), timeline=timeline)

        return fit_to_budget(range(1, self.max_frames + 1), build, budget)

    def _image(self, size: Size, max_crops: int) -> Layout:
        overlap = sum(self.margins) * self.patch
        stride = self.crop // self.patch * self.patch - overlap
        rows, columns = _tiling(size[0] - overlap, size[1] - overlap, stride, max_crops)
        resized = columns * stride + overlap, rows * stride + overlap
        across, down = size[0] / resized[0], size[1] / resized[1]
        view = (self.crop, self.crop)
        crops = [Crop((0, 0, *size), view, overview=True)]
        for top in range(0, rows * stride, stride):
            for left in range(0, columns * stride, stride):
                box = left * across, top * down, (left + self.crop) * across, (top + self.crop) * down
                kept_left, kept_right = self._kept(left, resized[0])
                kept_top, kept_bottom = self._kept(top, resized[1])
                kept = kept_left * across, kept_top * down, kept_right * across, kept_bottom * down
                crops.append(Crop(box, view, kept=kept))
        grids = self._grid(size, view, self.pooling, overview=True), self._grid(size, resized, self.pooling)
        return Layout(size, resized, tuple(crops), grids, max_crops, (rows, columns))

    def _kept(self, start: int, length: int) -> tuple[int, int]:
        """Along one axis. No margin is discarded at the picture's own edge."""
        before, after, end = *(margin * self.patch for margin in self.margins), start + self.crop
        return start + (before if start > 0 else 0), end - (after if end < length else 0)

    def build_vllm_options(self, layouts: Sequence[Layout], resized: bool) -> Json:
        return {} if layouts[0].is_video else {"max_crops": layouts[0].setting}  # a video comes alone

    def estimate_framing_tokens(self, layout: Layout) -> int:
        return layout.group_count * (7 if layout.is_video else 4 + sum(grid.rows for grid in layout.grids[1:]))

    def _grid(self, size: Size, resized: Size, pooling: tuple[int, int], overview: bool = False) -> Grid:
        def edges(length: int, patches: int, pool: int) -> tuple[float, ...]:
            # Pooling pads both ends, the far one first, so an end token may stand for fewer patches.
            tokens = math.ceil(patches / pool)
            before = (tokens * pool - patches) // 2
            return tuple(min(max(at * pool - before, 0), patches) * length / patches for at in range(tokens + 1))

        xs = edges(size[0], resized[0] // self.patch, pooling[1])
        return Grid(xs, edges(size[1], resized[1] // self.patch, pooling[0]), overview)


def _tiling(width: int, height: int, stride: int, max_crops: int) -> tuple[int, int]:
    """The tiling that enlarges the picture least or, if all shrink it, shrinks it least."""

    def scale(tiling: tuple[int, int]) -> float:
        # A side no longer than the overlap gives infinity or a negative number, as in the processor.
        sides = zip(tiling, (height, width), strict=True)
        return _float32(min(count * stride / length if length else math.inf for count, length in sides))

    tilings = [(rows, columns) for rows in range(1, max_crops + 1) for columns in range(1, max_crops // rows + 1)]
    tilings.sort(key=lambda tiling: (tiling[0] * tiling[1], tiling[0]))
    enlarging = [tiling for tiling in tilings if scale(tiling) >= 1]
    return min(enlarging, key=scale) if enlarging else max(tilings, key=scale)


def _float32(value: float) -> float:
    """The processor compares scales in single precision, which decides near ties."""
    return struct.unpack("f", struct.pack("f", value))[0]
