"""How one model cuts one input. Every rectangle is in the input's pixels, which for a region are its own."""

from dataclasses import dataclass
from typing import Any

from PIL import Image

from vlmdemo.core.notes import Note
from vlmdemo.media import Media, Size, Timeline

Box = tuple[float, float, float, float]  # left, top, right, bottom


@dataclass(frozen=True)
class Grid:
    """A run of visual tokens, row by row, given by the edges between them."""

    xs: tuple[float, ...]
    ys: tuple[float, ...]
    overview: bool = False  # belongs to the global view

    @classmethod
    def even(cls, box: Box, rows: int, columns: int, overview: bool = False) -> "Grid":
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

    box: Box
    pixels: Size
    overview: bool = False  # the global view of the whole image
    kept: Box | None = None  # the part that becomes tokens, where margins are seen and then discarded


@dataclass(frozen=True)
class Layout:
    """For a video, the crops and grids are those of each frame, or of each group of frames that share tokens."""

    canvas: Size  # the original's size, or more where it is padded on the right or below
    resized: Size
    crops: tuple[Crop, ...]  # in feeding order
    grids: tuple[Grid, ...]  # in token order
    setting: int  # the value of the family's own size setting that gives this layout
    tiling: tuple[int, int] = (1, 1)  # rows and columns of crops, the global view aside
    frames: tuple[int, ...] = ()  # timeline indices; none for an image
    timeline: Timeline = Timeline(1, 1)
    frames_per_group: int = 1
    stills: bool = False  # the frames go in as images, each after its time
    notes: tuple[Note, ...] = ()

    @classmethod
    def single(cls, canvas: Size, resized: Size, token_side: int, setting: int) -> "Layout":
        """The whole picture as one view with one even grid of tokens."""
        box = (0, 0, *canvas)
        grid = Grid.even(box, resized[1] // token_side, resized[0] // token_side)
        return cls(canvas, resized, (Crop(box, resized),), (grid,), setting)

    def pad(self, image: Image.Image) -> Image.Image:
        if image.size == self.canvas:
            return image
        canvas = Image.new("RGB", self.canvas, "white")
        canvas.paste(image)
        return canvas

    @property
    def group_count(self) -> int:
        return max(1, -(-len(self.frames) // self.frames_per_group))

    @property
    def group_tokens(self) -> int:
        return sum(grid.tokens for grid in self.grids)

    @property
    def visual_tokens(self) -> int:
        return self.group_count * self.group_tokens

    @property
    def is_video(self) -> bool:
        """Whether it takes the model's own video path."""
        return bool(self.frames) and not self.stills

    @property
    def times(self) -> list[float]:
        return [index / self.timeline.fps for index in self.frames]

    @property
    def video_metadata(self) -> dict[str, Any]:
        """The clip's clock, under the names that transformers and vLLM use."""
        timeline = self.timeline
        return {
            "total_num_frames": max(timeline.count, len(self.frames)),
            "fps": timeline.fps,
            "duration": timeline.duration,
            "frames_indices": list(self.frames),
        }

    @property
    def group_times(self) -> list[float]:
        """The times that the prompt states: the middle of each group."""
        times, step = self.times, self.frames_per_group
        return [(times[at] + times[at : at + step][-1]) / 2 for at in range(0, len(times), step)]


@dataclass(frozen=True)
class Visual:
    """An input with the way it is cut."""

    media: Media
    layout: Layout
    released_tokens: int
    pruning: float = 0.0

    @property
    def tokens(self) -> int:
        """What reaches the language model."""
        return max(self.layout.group_tokens, int(self.layout.visual_tokens * (1 - self.pruning)))

    @property
    def notes(self) -> tuple[Note, ...]:
        return *(Note("file", text) for text in self.media.notes), *self.layout.notes
