"""How one model cuts up one input, as plain data.

A model resizes a picture and may cut it into *crops*, each of which its vision tower (the image encoder) sees on its
own. Some models add a *global view* (`overview` in names): the whole picture, squashed into one more crop. The
tower's output becomes *visual tokens*, each of which stands for one cell of a *grid* over the picture.

A clip is sampled into frames. A *group* is the frames that share one set of tokens: two for Qwen3-VL, and otherwise
one. A model that cannot take the clip as a video gets the frames as *stills*, which are ordinary images.

Every rectangle is in the input's pixels. If the input is a *region*, which is a rectangle cut from a picture, those
are the region's own and not the whole picture's.
The fields of `Grid`, `Crop` and `Layout` are stored in saved conversations.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, Self

from PIL import Image

from vlmdemo.core.notes import Note
from vlmdemo.media import Clip, Media, Size, Timeline

Box = tuple[float, float, float, float]  # left, top, right, bottom
# Where a layout comes from:
# - exact: a family's own arithmetic;
# - measured: probing the model's processor;
# - estimated: a rule that the model's maker has published, which gives the tokens but no crops;
# - unknown: nothing. The only crop is then the picture as it is sent.
Basis = Literal["exact", "measured", "estimated", "unknown"]

MAX_SAFE_GAP_S = 1.5  # With more time than this between two frames, a model may miss a whole event.


@dataclass(frozen=True)
class Grid:
    """A block of visual tokens, which the model reads row by row. It is given by the edges of its cells."""

    xs: tuple[float, ...]  # From left to right; one more than there are columns.
    ys: tuple[float, ...]  # From top to bottom; one more than there are rows.
    overview: bool = False  # Whether it belongs to the global view.

    @classmethod
    def divide_evenly(cls, box: Box, rows: int, columns: int, overview: bool = False) -> Self:
        """Return the grid that divides `box` into equal cells."""
        left, top, right, bottom = box
        xs = tuple(left + (right - left) * step / columns for step in range(columns + 1))
        ys = tuple(top + (bottom - top) * step / rows for step in range(rows + 1))
        return cls(xs, ys, overview)

    @property
    def rows(self) -> int:
        return len(self.ys) - 1

    @property
    def columns(self) -> int:
        return len(self.xs) - 1

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True)
class Crop:
    """One picture that the vision tower is shown."""

    box: Box  # The part of the input that it shows. Where it reaches beyond the canvas, the processor has padded it.
    pixels: Size  # The size to which that part is resized.
    overview: bool = False  # Whether it is the global view.
    kept: Box | None = None  # The part that becomes tokens, if the tower sees margins that are then discarded.


@dataclass(frozen=True)
class Layout:
    """The crops and tokens of one input. For a clip, the crops and grids are those of each group of frames."""

    canvas: Size  # The input's size, or more where it is padded on the right or below.
    resized: Size  # The size to which the canvas is scaled before it is cut into crops.
    crops: tuple[Crop, ...]  # In the order in which the tower gets them.
    grids: tuple[Grid, ...]  # In the order of their tokens. There are none if the tokens' places are not known.
    setting: int  # The value of the size setting (see `geometry.py`) that gives this layout, or 0 if none is known.
    tiling: tuple[int, int] = (1, 1)  # The rows and columns of crops, without the global view.
    frames: tuple[int, ...] = ()  # The sampled frames, as indices into `timeline`. A picture has none.
    timeline: Timeline = Timeline(fps=1, count=1)  # The whole clip's. A picture keeps this default.
    frames_per_group: int = 1
    stills: bool = False  # Whether the frames go in as images, each labelled with its time.
    notes: tuple[Note, ...] = ()
    basis: Basis = "exact"
    token_count: int = 0  # The visual tokens of one group, for a layout with no grids. It is 0 if they are unknown.
    sent: Size | None = None  # The size at which a processor that is not ours gets the canvas. See `sent_size`.

    @classmethod
    def from_single_crop(cls, canvas: Size, resized: Size, token_side: int, setting: int) -> Self:
        """Return the layout of a picture that is seen whole, with a token for each square of `token_side` pixels."""
        whole = (0, 0, *canvas)
        width, height = resized
        grid = Grid.divide_evenly(whole, rows=height // token_side, columns=width // token_side)
        return cls(canvas=canvas, resized=resized, crops=(Crop(whole, resized),), grids=(grid,), setting=setting)

    @classmethod
    def from_unknown_cutting(cls, size: Size, sent: Size) -> Self:
        """Return the layout that says only at which size a picture is sent."""
        crop = Crop((0, 0, *size), sent)
        return cls(canvas=size, resized=sent, crops=(crop,), grids=(), setting=0, basis="unknown", sent=sent)

    @property
    def sent_size(self) -> Size:
        """The size to which we resize the canvas, if we do so before a server or a processor gets it."""
        return self.sent or self.resized

    @property
    def is_sent_smaller(self) -> bool:
        """Whether we shrink the canvas before a processor that is not ours gets it."""
        return self.sent not in (None, self.canvas)

    @property
    def has_known_crops(self) -> bool:
        """Whether `crops` are what the vision tower gets, and not only the picture as it is sent."""
        return self.basis in ("exact", "measured")

    @property
    def seen(self) -> Box:
        """The part of the canvas that reaches the model."""
        width, height = self.canvas
        if not self.crops:
            return 0, 0, width, height
        lefts, tops, rights, bottoms = zip(*(crop.box for crop in self.crops), strict=True)
        return max(min(lefts), 0), max(min(tops), 0), min(max(rights), width), min(max(bottoms), height)

    def pad(self, image: Image.Image) -> Image.Image:
        """Return the image, extended with white to the size of the canvas."""
        if image.size == self.canvas:
            return image
        canvas = Image.new("RGB", self.canvas, "white")
        canvas.paste(image)
        return canvas

    @property
    def group_count(self) -> int:
        """The number of groups of frames. A picture counts as one group."""
        return max(1, math.ceil(len(self.frames) / self.frames_per_group))

    @property
    def group_tokens(self) -> int:
        """The number of visual tokens in one group."""
        return sum(grid.tokens for grid in self.grids) or self.token_count

    @property
    def visual_tokens(self) -> int:
        return self.group_count * self.group_tokens

    @property
    def is_video(self) -> bool:
        """Whether it goes to the model's own video input. That is false for a clip that is sent as stills."""
        return bool(self.frames) and not self.stills

    @property
    def times(self) -> list[float]:
        """Each frame's time in seconds."""
        return [index / self.timeline.fps for index in self.frames]

    @property
    def group_times(self) -> list[float]:
        """The time that the prompt states for each group, which is the middle of its first and last frame."""
        times = self.times
        middles = []
        for start in range(0, len(times), self.frames_per_group):
            group = times[start : start + self.frames_per_group]
            middles.append((group[0] + group[-1]) / 2)
        return middles

    @property
    def video_metadata(self) -> dict[str, Any]:
        """The clip's timing, under the names that transformers and vLLM use."""
        return {
            "total_num_frames": max(self.timeline.count, len(self.frames)),
            "fps": self.timeline.fps,
            "duration": self.timeline.duration,
            "frames_indices": list(self.frames),
        }


@dataclass(frozen=True)
class Visual:
    """A picture or a clip, together with its layout for one model."""

    media: Media
    layout: Layout
    released_tokens: int  # The visual tokens that it would take with no budget, at the maker's own setting.
    pruning: float = 0.0  # The share of a video's tokens that is dropped after the vision tower.

    @property
    def tokens(self) -> int:
        """The number of tokens that reach the language model. Pruning keeps at least one group's worth."""
        after_pruning = int(self.layout.visual_tokens * (1 - self.pruning))
        return max(self.layout.group_tokens, after_pruning)

    @property
    def seen(self) -> Box:
        """The part of the whole original that reaches the model, in its own pixels."""
        left, top, right, bottom = self.layout.seen
        width, height = self.media.size
        return *self.media.map_to_whole(left, top), *self.media.map_to_whole(min(right, width), min(bottom, height))

    @property
    def longest_gap_s(self) -> float:
        """The most seconds of a clip that pass without a frame, from its start to its end. A picture has 0."""
        if not isinstance(self.media, Clip) or len(self.layout.frames) >= len(self.media.indices):
            return 0
        indices = [self.media.indices.start, *self.layout.frames, self.media.indices.stop]
        return max(later - earlier for earlier, later in pairwise(indices)) / self.layout.timeline.fps

    @property
    def has_gaps(self) -> bool:
        """Whether it is a clip whose frames are too far apart for a question to be safe."""
        return self.longest_gap_s > MAX_SAFE_GAP_S

    @property
    def notes(self) -> tuple[Note, ...]:
        """The notes about the file, and then those about its layout."""
        file_notes = tuple(Note("file", text) for text in self.media.notes)
        return (*file_notes, *self.layout.notes)
