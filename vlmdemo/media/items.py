"""Pictures and clips: small picklable descriptions that decode their file on demand."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from PIL import Image

from vlmdemo.core.errors import FileError

Size = tuple[int, int]  # width, height
PixelBox = tuple[int, int, int, int]  # left, top, right, bottom

_RESAMPLED_FPS = 30.0


@dataclass(frozen=True)
class Region:
    """A part of a picture or clip. What is None is taken whole."""

    box: PixelBox | None = None  # in the upright original's pixels
    span: tuple[float, float] | None = None  # seconds

    def __str__(self) -> str:
        box = [f"region {','.join(map(str, self.box))}"] if self.box else []
        return ", ".join([*box, *([f"{self.span[0]:g} to {self.span[1]:g} s"] if self.span else [])])


@dataclass(frozen=True)
class Media:
    path: Path
    digest: str  # of the file's content
    size: Size  # upright, of the pixels that it loads
    notes: tuple[str, ...]  # what was done to the input
    page: int | None = field(default=None, kw_only=True)  # from 1, in a file that has pages
    page_count: int = field(default=0, kw_only=True, compare=False)  # of its document; 0 if it is not from one
    region: Region | None = field(default=None, kw_only=True)
    cut_from: "Media | None" = field(default=None, kw_only=True, compare=False, repr=False)

    @property
    def name(self) -> str:
        return ", ".join(str(part) for part in (self.path.name, self.page and f"page {self.page}", self.region) if part)

    @property
    def identity(self) -> tuple[str, int | None, Region | None]:
        """What tells it from any other picture or clip, whatever its file is called."""
        return self.digest, self.page, self.region

    @property
    def whole(self) -> "Media":
        return self.cut_from or self

    @property
    def box(self) -> PixelBox:
        """Its place in the whole."""
        return (self.region and self.region.box) or (0, 0, *self.size)

    @property
    def area(self) -> int:
        """In the whole's pixels."""
        left, top, right, bottom = self.box
        return (right - left) * (bottom - top)

    @property
    def zoom(self) -> float:
        """Its pixels to one of the whole's: above 1 for a region of a PDF, which is rendered anew."""
        left, top, right, bottom = self.box
        return max(self.size) / max(right - left, bottom - top)

    def map_to_whole(self, x: float, y: float) -> tuple[float, float]:
        left, top, right, bottom = self.box
        return left + x * ((right - left) / self.size[0]), top + y * ((bottom - top) / self.size[1])

    def load(self, side: int | None = None) -> Image.Image:
        """The picture, or a clip's first frame. With `side`, it may come smaller, but not below that."""
        raise NotImplementedError


@dataclass(frozen=True)
class Picture(Media):
    # Takes the least side and, for a region, its box and size.
    decode: Callable[..., Image.Image] = field(compare=False, repr=False)
    scalable: bool = field(default=False, kw_only=True)  # it can be drawn at any resolution

    def load(self, side: int | None = None) -> Image.Image:
        return self.decode(side, self.box, self.size) if self.region else self.decode(side)


@dataclass(frozen=True)
class MissingFile(Media):
    """Stands for a file that a stored conversation names but no longer has, so that its text can still be read."""

    def load(self, side: int | None = None) -> Image.Image:
        raise FileError(f"{self.path.name} is missing from the history's folder.")


@dataclass(frozen=True)
class Timeline:
    """A clip as evenly spaced frames, which is what every family's sampler assumes.

    A clip with a variable frame rate is laid on an even grid: each index is the frame on screen at that time.
    """

    fps: float
    count: int
    uneven_times: tuple[float, ...] = field(default=(), repr=False)

    @classmethod
    def of(cls, times: Sequence[float], duration: float, stated_fps: float | None = None) -> "Timeline":
        """From each stored frame's presentation time, counted from the first."""
        mean_fps = len(times) / duration
        for fps in (stated_fps, mean_fps):
            if fps and all(abs(time * fps - index) < 0.5 for index, time in enumerate(times)):
                return cls(fps, len(times))
        fps = max(_RESAMPLED_FPS, mean_fps)
        return cls(fps, round(duration * fps), tuple(times))

    @property
    def duration(self) -> float:
        return self.count / self.fps

    def stored_frame(self, index: int) -> int:
        if not self.uneven_times:
            return index
        return bisect_right(self.uneven_times, index / self.fps + 1e-6) - 1


@dataclass(frozen=True)
class Clip(Media):
    timeline: Timeline  # the whole clip's, also for a span of it, so that times mean the same in both
    decode: Callable[[Sequence[int]], Iterator[Image.Image]] = field(compare=False, repr=False)

    @property
    def indices(self) -> range:
        """Those of its span: every frame that is on screen in that time."""
        fps, count = self.timeline.fps, self.timeline.count
        if not (self.region and self.region.span):
            return range(count)
        start, end = self.region.span
        first = min(math.floor(start * fps + 1e-6), count - 1)
        return range(first, min(max(math.ceil(end * fps - 1e-6), first + 1), count))

    def load(self, side: int | None = None) -> Image.Image:
        (frame,) = self.frames([self.indices.start])
        return frame

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        """The frames at these ascending timeline indices, one at a time."""
        runs = [(stored, len(list(run))) for stored, run in groupby(map(self.timeline.stored_frame, indices))]
        for (_, repeats), frame in zip(runs, self.decode([stored for stored, _ in runs]), strict=True):
            yield from [frame.crop(self.box) if self.region else frame] * repeats
