"""Define pictures and clips, as small picklable descriptions that decode their file on demand.

A *clip* is a video or an animation. A picture or clip may be a *region* of another, which is then called its *whole*.
A *document* is any PDF, or a TIFF of several pages.
All sizes and boxes are of the upright picture, after any rotation that its file asks for.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, repeat
from pathlib import Path

from PIL import Image

from vlmdemo.core.errors import FileError

Size = tuple[int, int]  # width, height
PixelBox = tuple[int, int, int, int]  # left, top, right, bottom

_MIN_RESAMPLED_FPS = 30.0  # A clip with a variable frame rate is laid on a grid that is at least this fine.
_EPSILON = 1e-6  # It keeps a rounding error from moving a time that is exactly a frame's to that frame's neighbour.


@dataclass(frozen=True)
class Region:
    """A part of a picture or clip. Without a box it has the whole area, and without a span the whole duration."""

    box: PixelBox | None = None  # It is in the whole's pixels.
    span: tuple[float, float] | None = None  # The start and end, in seconds.

    def __str__(self) -> str:
        parts = []
        if self.box:
            left, top, right, bottom = self.box
            parts.append(f"region {left},{top},{right},{bottom}")
        if self.span:
            start_s, end_s = self.span
            parts.append(f"{start_s:g} to {end_s:g} s")
        return ", ".join(parts)


@dataclass(frozen=True)
class Media:
    """What pictures and clips have in common."""

    path: Path
    digest: str  # The SHA-256 of the file's content.
    size: Size  # The size of the picture that `load` returns, unless it is allowed to scale down.
    notes: tuple[str, ...]  # Sentences that tell the user what was done to the input.
    page: int | None = field(default=None, kw_only=True)  # It counts from 1. A one-page PDF's page has no number.
    page_count: int = field(default=0, kw_only=True, compare=False)  # It is 0 unless this is a page of a document.
    region: Region | None = field(default=None, kw_only=True)
    cut_from: "Media | None" = field(default=None, kw_only=True, compare=False, repr=False)  # A region's whole.

    @property
    def name(self) -> str:
        """The file's name, followed by the page and the region if there are any."""
        parts = [self.path.name]
        if self.page:
            parts.append(f"page {self.page}")
        if self.region:
            parts.append(str(self.region))
        return ", ".join(parts)

    @property
    def identity(self) -> tuple[str, int | None, Region | None]:
        """The key that tells this from any other picture or clip, whatever its file is called."""
        return self.digest, self.page, self.region

    @property
    def whole(self) -> "Media":
        """The picture or clip that this is a region of, or this one itself if it is not a region."""
        return self.cut_from or self

    @property
    def box(self) -> PixelBox:
        """The rectangle that this covers, in the whole's pixels."""
        if self.region and self.region.box:
            return self.region.box
        return (0, 0, *self.size)

    @property
    def area(self) -> int:
        """The number of the whole's pixels that this covers."""
        left, top, right, bottom = self.box
        return (right - left) * (bottom - top)

    @property
    def zoom(self) -> float:
        """How many of its pixels span one of the whole's. It exceeds 1 for a PDF's region, which is rendered anew."""
        left, top, right, bottom = self.box
        return max(self.size) / max(right - left, bottom - top)

    def map_to_whole(self, x: float, y: float) -> tuple[float, float]:
        """Convert a point from its own pixels to the whole's."""
        left, top, right, bottom = self.box
        width, height = self.size
        scale_x = (right - left) / width
        scale_y = (bottom - top) / height
        return left + x * scale_x, top + y * scale_y

    def load(self, min_long_side: int | None = None) -> Image.Image:
        """Return the picture, or a clip's first frame, in RGB.

        With `min_long_side`, it may come scaled down to save time, but its longer side is not scaled below that.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Picture(Media):
    """A still image, or one page of a document."""

    # It takes `min_long_side` and, for a region, the region's box and size.
    decode: Callable[..., Image.Image] = field(compare=False, repr=False)
    scalable: bool = field(default=False, kw_only=True)  # It can be rendered at any resolution, as a PDF's page can.

    def load(self, min_long_side: int | None = None) -> Image.Image:
        if self.region:
            return self.decode(min_long_side, self.box, self.size)
        return self.decode(min_long_side)


@dataclass(frozen=True)
class MissingFile(Media):
    """Stands for a file that a stored conversation names but no longer has, so that its text can still be read."""

    def load(self, min_long_side: int | None = None) -> Image.Image:
        raise FileError(f"{self.path.name} is missing from the history's folder.")


@dataclass(frozen=True)
class Timeline:
    """A clip as evenly spaced frames, which is what every model's frame sampler assumes.

    An *index* counts these even frames, and a *frame number* counts the frames that the file stores. They differ only
    for a variable frame rate, where each index stands for the stored frame that is on screen at its time.
    """

    fps: float
    count: int
    uneven_times: tuple[float, ...] = field(default=(), repr=False)  # The stored frames' times, if the rate varies.

    @classmethod
    def from_times(cls, times: Sequence[float], duration: float, stated_fps: float | None = None) -> "Timeline":
        """Build a timeline from the presentation time of each stored frame, in seconds from the first."""
        mean_fps = len(times) / duration
        for fps in (stated_fps, mean_fps):
            if fps and _is_evenly_spaced(times, fps):
                return cls(fps, len(times))
        fps = max(_MIN_RESAMPLED_FPS, mean_fps)
        return cls(fps, round(duration * fps), tuple(times))

    @property
    def duration(self) -> float:
        return self.count / self.fps

    def find_frame_number(self, index: int) -> int:
        """Return the number of the stored frame that is on screen at this index."""
        if not self.uneven_times:
            return index
        return bisect_right(self.uneven_times, index / self.fps + _EPSILON) - 1


def _is_evenly_spaced(times: Sequence[float], fps: float) -> bool:
    """Return whether every frame lies within half a frame of where this rate would put it."""
    return all(abs(time * fps - index) < 0.5 for index, time in enumerate(times))


@dataclass(frozen=True)
class Clip(Media):
    """A video or an animation."""

    timeline: Timeline  # A region keeps the timeline of its whole, so that times mean the same in both.
    # It takes ascending frame numbers, and yields those frames.
    decode: Callable[[Sequence[int]], Iterator[Image.Image]] = field(compare=False, repr=False)

    @property
    def indices(self) -> range:
        """The timeline indices of every frame that is on screen during its span. There is always at least one."""
        fps = self.timeline.fps
        count = self.timeline.count
        if not (self.region and self.region.span):
            return range(count)
        start_s, end_s = self.region.span
        start = min(math.floor(start_s * fps + _EPSILON), count - 1)
        stop = max(math.ceil(end_s * fps - _EPSILON), start + 1)
        return range(start, min(stop, count))

    def load(self, min_long_side: int | None = None) -> Image.Image:
        (frame,) = self.load_frames([self.indices.start])
        return frame

    def load_frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        """Yield the frames at these ascending timeline indices. A frame that several of them share is decoded once."""
        frame_numbers = []
        repeat_counts = []
        for frame_number, same_indices in groupby(indices, key=self.timeline.find_frame_number):
            frame_numbers.append(frame_number)
            repeat_counts.append(len(list(same_indices)))
        for repeat_count, frame in zip(repeat_counts, self.decode(frame_numbers), strict=True):
            cropped = frame.crop(self.box) if self.region else frame
            yield from repeat(cropped, repeat_count)
