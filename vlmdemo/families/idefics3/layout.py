"""Idefics3 takes an even grid of tiles, then a global view. Its setting is the longest edge, or the most frames."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from vlmdemo.families.files import Json, SettingsFiles
from vlmdemo.families.geometry import Geometry, fit_to_budget, linspace
from vlmdemo.families.layout import Crop, Grid, Layout
from vlmdemo.media import Size, Timeline

_LONGEST_EDGE_CAP = 4096


@dataclass(frozen=True, kw_only=True)
class Idefics3Geometry(Geometry):
    context: int = 131_072
    tile: int = 364
    longest_edge: int = 1456
    tile_tokens: int = 169
    max_frames: int = 0  # only SmolVLM2 has a video path
    fps: float = 1

    @classmethod
    def from_files(cls, files: SettingsFiles) -> Self:
        image, video = files.image, files.video
        if not image.get("do_resize", True):
            raise ValueError("do_resize is off, which no release of this family uses")
        tile = image.get("max_image_size", {}).get("longest_edge", cls.tile)
        longest_edge = image.get("size", {}).get("longest_edge", cls.longest_edge)
        patches = tile // files.config.get("vision_config", {}).get("patch_size", 14)
        tile_tokens = (patches // files.config.get("scale_factor", 2)) ** 2
        sampling = video.get("video_sampling") or {"max_frames": video.get("num_frames"), "fps": video.get("fps")}
        return cls(
            context=files.text.get("max_position_embeddings", 8192),
            tile=tile,
            longest_edge=longest_edge if image.get("do_image_splitting", True) else tile,
            tile_tokens=files.processor.get("image_seq_len", tile_tokens),
            max_frames=(sampling["max_frames"] or 64) if files.config["model_type"] == "smolvlm" else 0,
            fps=sampling["fps"] or cls.fps,
        )

    @property
    def has_video(self) -> bool:
        return self.max_frames > 0

    def lay_out_image(self, size: Size, budget: int | None) -> Layout:
        edges = [*range(self.tile, self.longest_edge, self.tile), self.longest_edge]
        return fit_to_budget(
            [self.forced_setting] if self.forced_setting else edges, lambda edge: self._image(size, edge), budget
        )

    def lay_out_still(self, size: Size, budget: int) -> Layout:
        return self._image(size, self.forced_setting or self.tile)

    def lay_out_video(self, size: Size, timeline: Timeline, budget: int | None) -> Layout:
        view = self._image(size, self.tile)

        def build(most: int) -> Layout:
            first, last = 0, timeline.count - 1
            if timeline.duration - 2 > most * self.fps:  # a long clip loses its first and last second
                first, last = int(timeline.fps), min(int(timeline.count - timeline.fps), last)
            if first >= last:
                first, last = 0, timeline.count - 1
            count = max(1, min(round(timeline.duration * self.fps), most))
            frames = sorted({int(at) for at in linspace(first, last, count)})
            return replace(view, setting=most, frames=tuple(frames), timeline=timeline)

        return fit_to_budget(range(1, self.max_frames + 1), build, budget)

    def build_vllm_options(self, layouts: Sequence[Layout], resized: bool) -> Json:
        return {"size": {"longest_edge": layouts[0].setting}}

    def build_processor_options(self, layouts: Sequence[Layout]) -> Json:
        return {} if layouts[0].is_video else super().build_processor_options(layouts)  # a video comes alone

    def estimate_framing_tokens(self, layout: Layout) -> int:
        return layout.group_count * (2 * len(layout.crops) + layout.tiling[0] + (9 if layout.frames else 0))

    def _image(self, size: Size, longest_edge: int) -> Layout:
        rows, columns = self._tiling(size, longest_edge)
        side, view, whole = math.isqrt(self.tile_tokens), (self.tile, self.tile), (0, 0, *size)
        tiles = Grid.even(whole, rows, columns)
        crops = [
            Crop((tiles.xs[column], tiles.ys[row], tiles.xs[column + 1], tiles.ys[row + 1]), view)
            for row in range(rows)
            for column in range(columns)
        ]
        if len(crops) > 1:
            crops.append(Crop(whole, view, overview=True))
        grids = tuple(Grid.even(crop.box, side, side, crop.overview) for crop in crops)
        resized = columns * self.tile, rows * self.tile
        return Layout(size, resized, tuple(crops), grids, longest_edge, (rows, columns))

    def _tiling(self, size: Size, longest_edge: int) -> tuple[int, int]:
        wide = size[0] >= size[1]

        def short_side(long: int, of: tuple[int, int]) -> int:
            # The processor's order of operations, since the result is truncated.
            return int(long / (of[0] / of[1])) if wide else int(long * (of[1] / of[0]))

        long, short = longest_edge, short_side(longest_edge, (max(size), min(size)))
        short = max(short + short % 2, 1)
        if long > _LONGEST_EDGE_CAP:
            long, short = _LONGEST_EDGE_CAP, max(short_side(_LONGEST_EDGE_CAP, (long, short)), 1)
        along = math.ceil(long / self.tile)
        across = max(1, math.ceil(short_side(along * self.tile, (long, short)) / self.tile))
        return (across, along) if wide else (along, across)
