"""Molmo2's preprocessing as arithmetic.

It takes a global view, and then square crops that overlap. Each crop discards its *margins*, which are the patches
along the edges that it shares with a neighbour. The patches that remain are pooled into one grid of tokens over the
whole picture. A frame of a video is a single crop. The size setting is the maximum number of crops, or of frames.
"""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from vlmdemo.families.files import Json, SettingsFiles
from vlmdemo.families.geometry import Geometry, fit_to_budget, linspace, pick_evenly, sample_at_rate
from vlmdemo.families.layout import Box, Crop, Grid, Layout
from vlmdemo.media import Size, Timeline

_FRAMING_TOKENS_PER_FRAME = 7  # Its start, its end and its timestamp.
_MARKER_TOKENS_PER_IMAGE = 4  # The start and the end of the global view, and those of the crops.


@dataclass(frozen=True, kw_only=True)
class Molmo2Geometry(Geometry):
    context: int = 36_864
    crop: int = 378  # The side of a crop, in pixels.
    patch: int = 14  # The side of a patch, in pixels.
    margins: tuple[int, int] = (4, 4)  # The patches that a crop discards towards the neighbour before and after it.
    max_crops: int = 8
    pooling: tuple[int, int] = (2, 2)  # The rows and columns of patches in one token.
    video_pooling: tuple[int, int] = (3, 3)
    fps: float | None = 2  # The rate at which frames are sampled. With None, they are spread evenly over the clip.
    max_frames: int = 384

    video_in_vllm = True
    accepts_presized = True

    @classmethod
    def from_files(cls, files: SettingsFiles) -> Self:
        image = files.image
        video = files.video
        if video is files.preprocessor:  # It has no video settings, and the image's pooling must not stand in.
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

    @property
    def _crop_size(self) -> Size:
        return self.crop, self.crop

    def lay_out_image(self, size: Size, budget: int | None) -> Layout:
        settings = range(1, self.max_crops + 1)
        return fit_to_budget(settings, lambda max_crops: self._lay_out_crops(size, max_crops), budget)

    def lay_out_still(self, size: Size, budget: int) -> Layout:
        """Return the global view and a single crop."""
        return self._lay_out_crops(size, 1)

    def lay_out_video(self, size: Size, timeline: Timeline, budget: int | None) -> Layout:
        crop = Crop((0, 0, *size), self._crop_size)
        grid = self._build_grid(size, self._crop_size, self.video_pooling)

        def lay_out(max_frames: int) -> Layout:
            return Layout(
                canvas=size,
                resized=self._crop_size,
                crops=(crop,),
                grids=(grid,),
                setting=max_frames,
                frames=tuple(self._sample_frames(timeline, max_frames)),
                timeline=timeline,
            )

        return fit_to_budget(range(1, self.max_frames + 1), lay_out, budget)

    @property
    def video_frame_counts(self) -> range:
        return range(1, self.max_frames + 1)

    def lay_out_frames(self, size: Size, timeline: Timeline, frame_count: int, budget: int | None) -> Layout:
        frames = tuple(pick_evenly(range(timeline.count), frame_count))
        return replace(self.lay_out_video(size, timeline, budget=1), setting=frame_count, frames=frames)

    def should_presize(self, layouts: Sequence[Layout]) -> bool:
        """Tell whether the released setting would cut any of these pictures into other crops than its layout has.

        A picture that is just as large as its crops gets those crops at any setting that allows them.
        """
        pictures = [layout for layout in layouts if not layout.is_video]
        return any(layout.tiling != self.lay_out_image(layout.canvas, None).tiling for layout in pictures)

    def build_vllm_options(self, layouts: Sequence[Layout], presized: bool) -> Json:
        # vLLM 0.32 counts crops by the released `max_crops`, and fails if a request's own gives another number.
        return {}

    def build_processor_options(self, layouts: Sequence[Layout]) -> Json:
        if layouts[0].is_video:  # A video is always the only input.
            return {}
        return {"max_crops": layouts[0].setting}

    def estimate_framing_tokens(self, layout: Layout) -> int:
        if layout.is_video:
            return layout.group_count * _FRAMING_TOKENS_PER_FRAME
        row_markers = sum(grid.rows for grid in layout.grids if not grid.overview)  # One ends each row of tokens.
        return layout.group_count * (_MARKER_TOKENS_PER_IMAGE + row_markers)

    def _sample_frames(self, timeline: Timeline, max_frames: int) -> list[int]:
        """Return frame indices at the model's rate, or evenly spaced ones if that would give too many."""
        if self.fps and timeline.duration <= (max_frames - 1) / self.fps:
            return sample_at_rate(timeline, self.fps)
        frame_count = min(max_frames, timeline.count)
        return [int(position) for position in linspace(0, timeline.count - 1, frame_count)]

    def _lay_out_crops(self, size: Size, max_crops: int) -> Layout:
        """Return the layout of a picture: the global view, and then at most `max_crops` overlapping crops."""
        width, height = size
        overlap = sum(self.margins) * self.patch  # The pixels that two neighbouring crops share.
        patches_per_side = self.crop // self.patch
        stride = patches_per_side * self.patch - overlap
        rows, columns = _choose_tiling(width - overlap, height - overlap, stride, max_crops)
        resized = columns * stride + overlap, rows * stride + overlap

        crops = [Crop((0, 0, width, height), self._crop_size, overview=True)]
        for row in range(rows):
            for column in range(columns):
                crops.append(self._build_crop(column * stride, row * stride, resized, size))
        global_grid = self._build_grid(size, self._crop_size, self.pooling, overview=True)
        crops_grid = self._build_grid(size, resized, self.pooling)
        return Layout(
            canvas=size,
            resized=resized,
            crops=tuple(crops),
            grids=(global_grid, crops_grid),
            setting=max_crops,
            tiling=(rows, columns),
        )

    def _build_crop(self, left: int, top: int, resized: Size, size: Size) -> Crop:
        """Return the crop whose top left is at this pixel of the resized picture."""
        x_scale = size[0] / resized[0]
        y_scale = size[1] / resized[1]

        def to_input_pixels(left: int, top: int, right: int, bottom: int) -> Box:
            return left * x_scale, top * y_scale, right * x_scale, bottom * y_scale

        box = to_input_pixels(left, top, left + self.crop, top + self.crop)
        kept_left, kept_right = self._discard_margins(left, resized[0])
        kept_top, kept_bottom = self._discard_margins(top, resized[1])
        kept = to_input_pixels(kept_left, kept_top, kept_right, kept_bottom)
        return Crop(box, self._crop_size, kept=kept)

    def _discard_margins(self, start: int, picture_length: int) -> tuple[int, int]:
        """Return where a crop's kept part starts and ends along one axis. It has no margin at the picture's edge."""
        margin_before, margin_after = self.margins
        end = start + self.crop
        if start > 0:
            start += margin_before * self.patch
        if end < picture_length:
            end -= margin_after * self.patch
        return start, end

    def _build_grid(self, size: Size, resized: Size, pooling: tuple[int, int], overview: bool = False) -> Grid:
        """Return the grid of tokens that pooling makes of the resized picture's patches."""
        pool_rows, pool_columns = pooling
        xs = _compute_token_edges(size[0], resized[0] // self.patch, pool_columns)
        ys = _compute_token_edges(size[1], resized[1] // self.patch, pool_rows)
        return Grid(xs, ys, overview)


def _compute_token_edges(length: int, patch_count: int, patches_per_token: int) -> tuple[float, ...]:
    """Return the edges of the tokens along one axis of `length` pixels."""
    # The patches are padded to whole tokens, so a token at an end may stand for fewer of them. The padding is split
    # between both ends, and an odd patch of it goes to the right or the bottom.
    token_count = math.ceil(patch_count / patches_per_token)
    padding_before = (token_count * patches_per_token - patch_count) // 2
    edges = []
    for token in range(token_count + 1):
        patch = min(max(token * patches_per_token - padding_before, 0), patch_count)
        edges.append(patch * length / patch_count)
    return tuple(edges)


def _choose_tiling(width: int, height: int, stride: int, max_crops: int) -> tuple[int, int]:
    """Return the rows and columns of crops that enlarge the picture least or, if all shrink it, shrink it least.

    `width` and `height` are the picture's, less the overlap of two crops.
    """

    def compute_scale(tiling: tuple[int, int]) -> float:
        # As in the processor, a side that is no longer than the overlap gives infinity or a negative number.
        rows, columns = tiling
        y_scale = rows * stride / height if height else math.inf
        x_scale = columns * stride / width if width else math.inf
        # The processor compares scales in single precision, which decides near ties.
        return _round_to_float32(min(y_scale, x_scale))

    tilings = [(rows, columns) for rows in range(1, max_crops + 1) for columns in range(1, max_crops // rows + 1)]
    tilings.sort(key=lambda tiling: (math.prod(tiling), tiling[0]))  # Ties go to fewer crops, and then to fewer rows.
    enlarging = [tiling for tiling in tilings if compute_scale(tiling) >= 1]
    if enlarging:
        return min(enlarging, key=compute_scale)
    return max(tilings, key=compute_scale)


def _round_to_float32(value: float) -> float:
    return struct.unpack("f", struct.pack("f", value))[0]
