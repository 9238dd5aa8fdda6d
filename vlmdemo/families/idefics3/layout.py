"""The preprocessing of Idefics3 and SmolVLM as arithmetic.

A picture is scaled to a given longest edge, stretched to a whole number of square tiles, and cut into those. A
global view follows the tiles. The size setting is that longest edge or, for a video, the maximum number of frames.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

from vlmdemo.families.files import Json, SettingsFiles
from vlmdemo.families.geometry import Geometry, fit_to_budget, linspace, pick_evenly
from vlmdemo.families.layout import Crop, Grid, Layout
from vlmdemo.media import Size, Timeline

_MAX_LONGEST_EDGE = 4096  # The processor's own limit, whatever its settings say.
_MARKER_TOKENS_PER_CROP = 2  # A separator, and a marker such as <row_1_col_2>.
_LABEL_TOKENS_PER_FRAME = 9  # Roughly those of "Frame from 00:05:".
_SKIPPED_S = 1  # What the processor leaves out at each end of a long clip.

# These stand in for settings that a checkpoint lacks.
_DEFAULT_CONTEXT = 8192  # The shortest of any release.
_DEFAULT_PATCH_SIDE = 14
_DEFAULT_SCALE_FACTOR = 2  # The side of a token, in patches.
_DEFAULT_MAX_FRAMES = 64


@dataclass(frozen=True, kw_only=True)
class Idefics3Geometry(Geometry):
    """The defaults are those of Idefics3-8B. The catalog gives those of each SmolVLM."""

    context: int = 131_072
    tile: int = 364  # The side of a tile, in pixels.
    longest_edge: int = 1456
    tile_tokens: int = 169
    max_frames: int = 0  # Only SmolVLM2 has a video input. For the others this is 0.
    fps: float = 1  # The rate at which frames are sampled.

    @classmethod
    def from_files(cls, files: SettingsFiles) -> Self:
        """Read a checkpoint's tile and video settings. Raise a ValueError if it has resizing switched off."""
        image = files.image
        if not image.get("do_resize", True):
            raise ValueError("do_resize is off, which no release of this family uses")
        tile = image.get("max_image_size", {}).get("longest_edge", cls.tile)
        longest_edge = image.get("size", {}).get("longest_edge", cls.longest_edge)
        if not image.get("do_image_splitting", True):
            longest_edge = tile

        patch_side = files.config.get("vision_config", {}).get("patch_size", _DEFAULT_PATCH_SIDE)
        tokens_per_side = tile // patch_side // files.config.get("scale_factor", _DEFAULT_SCALE_FACTOR)

        sampling = files.video.get("video_sampling")
        if not sampling:
            sampling = {"max_frames": files.video.get("num_frames"), "fps": files.video.get("fps")}
        max_frames = 0
        if files.config["model_type"] == "smolvlm":  # That is SmolVLM2. The first SmolVLM's type is "idefics3".
            max_frames = sampling["max_frames"] or _DEFAULT_MAX_FRAMES

        return cls(
            context=files.text.get("max_position_embeddings", _DEFAULT_CONTEXT),
            tile=tile,
            longest_edge=longest_edge,
            tile_tokens=files.processor.get("image_seq_len", tokens_per_side**2),
            max_frames=max_frames,
            fps=sampling["fps"] or cls.fps,
        )

    @property
    def has_video(self) -> bool:
        return self.max_frames > 0

    def lay_out_image(self, size: Size, budget: int | None) -> Layout:
        if self.forced_setting:
            return self._lay_out_tiles(size, self.forced_setting)
        longest_edges = [*range(self.tile, self.longest_edge, self.tile), self.longest_edge]
        return fit_to_budget(longest_edges, lambda longest_edge: self._lay_out_tiles(size, longest_edge), budget)

    def lay_out_still(self, size: Size, budget: int) -> Layout:
        """Return a single tile, unless a server forces more."""
        return self._lay_out_tiles(size, self.forced_setting or self.tile)

    def lay_out_video(self, size: Size, timeline: Timeline, budget: int | None) -> Layout:
        single_tile = self._lay_out_tiles(size, self.tile)

        def lay_out(max_frames: int) -> Layout:
            frames = self._sample_frames(timeline, max_frames)
            return replace(single_tile, setting=max_frames, frames=frames, timeline=timeline)

        return fit_to_budget(range(1, self.max_frames + 1), lay_out, budget)

    @property
    def video_frame_counts(self) -> range:
        return range(1, self.max_frames + 1)

    def lay_out_frames(self, size: Size, timeline: Timeline, frame_count: int, budget: int | None) -> Layout:
        frames = tuple(pick_evenly(range(timeline.count), frame_count))
        return replace(self.lay_out_video(size, timeline, budget=1), setting=frame_count, frames=frames)

    def build_vllm_options(self, layouts: Sequence[Layout], presized: bool) -> Json:
        return {"size": {"longest_edge": layouts[0].setting}}

    def build_processor_options(self, layouts: Sequence[Layout]) -> Json:
        if layouts[0].is_video:  # A video is always the only input.
            return {}
        return super().build_processor_options(layouts)

    def estimate_framing_tokens(self, layout: Layout) -> int:
        marker_tokens = _MARKER_TOKENS_PER_CROP * len(layout.crops)
        line_breaks = layout.tiling[0]  # One ends each row of tiles.
        label_tokens = _LABEL_TOKENS_PER_FRAME if layout.frames else 0
        return layout.group_count * (marker_tokens + line_breaks + label_tokens)

    def _sample_frames(self, timeline: Timeline, max_frames: int) -> tuple[int, ...]:
        """Return the indices of the frames that SmolVLM2's processor would take."""
        first = 0
        last = timeline.count - 1
        # `max_frames / self.fps` would give seconds, but we must match the processor, which multiplies.
        if timeline.duration - 2 * _SKIPPED_S > max_frames * self.fps:
            skipped_frames = _SKIPPED_S * timeline.fps
            inner_first = int(skipped_frames)
            inner_last = min(int(timeline.count - skipped_frames), last)
            if inner_first < inner_last:
                first, last = inner_first, inner_last
        frame_count = max(1, min(round(timeline.duration * self.fps), max_frames))
        frames = {int(position) for position in linspace(first, last, frame_count)}
        return tuple(sorted(frames))

    def _lay_out_tiles(self, size: Size, longest_edge: int) -> Layout:
        """Return the layout of a picture at this longest edge: its tiles row by row, and then any global view."""
        rows, columns = self._choose_tiling(size, longest_edge)
        whole = (0, 0, *size)
        tile_size = (self.tile, self.tile)
        borders = Grid.divide_evenly(whole, rows, columns)
        crops = [
            Crop((left, top, right, bottom), tile_size)
            for top, bottom in pairwise(borders.ys)
            for left, right in pairwise(borders.xs)
        ]
        if len(crops) > 1:  # A single tile is the global view already.
            crops.append(Crop(whole, tile_size, overview=True))
        tokens_per_side = math.isqrt(self.tile_tokens)
        grids = [Grid.divide_evenly(crop.box, tokens_per_side, tokens_per_side, crop.overview) for crop in crops]
        return Layout(
            canvas=size,
            resized=(columns * self.tile, rows * self.tile),
            crops=tuple(crops),
            grids=tuple(grids),
            setting=longest_edge,
            tiling=(rows, columns),
        )

    def _choose_tiling(self, size: Size, longest_edge: int) -> tuple[int, int]:
        """Return the rows and columns of tiles, by following the processor's resizing steps."""
        is_wide = size[0] >= size[1]

        def scale_short_side(long_side: int, short_side: int, new_long_side: int) -> int:
            # This keeps the processor's order of operations, since the result is truncated.
            if is_wide:
                return int(new_long_side / (long_side / short_side))
            return int(new_long_side * (short_side / long_side))

        # Scale to the longest edge, and round the short side up to an even number.
        long_side = longest_edge
        short_side = scale_short_side(max(size), min(size), long_side)
        short_side = max(short_side + short_side % 2, 1)
        if long_side > _MAX_LONGEST_EDGE:
            short_side = max(scale_short_side(long_side, short_side, _MAX_LONGEST_EDGE), 1)
            long_side = _MAX_LONGEST_EDGE

        # Scale up to whole tiles along the long side, and then stretch the short side to whole tiles.
        long_tiles = math.ceil(long_side / self.tile)
        short_side = scale_short_side(long_side, short_side, long_tiles * self.tile)
        short_tiles = max(1, math.ceil(short_side / self.tile))
        return (short_tiles, long_tiles) if is_wide else (long_tiles, short_tiles)
