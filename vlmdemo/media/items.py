"""Pictures and clips: small picklable descriptions that decode their file on demand."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from PIL import Image

Size = tuple[int, int]  # width, height

_RESAMPLED_FPS = 30.0


@dataclass(frozen=True)
class Media:
    path: Path
    digest: str  # of the file's content
    size: Size  # upright, as a viewer shows it
    notes: tuple[str, ...]  # what was done to the input
    page: int | None = field(default=None, kw_only=True)  # from 1, in a file that has pages

    @property
    def name(self) -> str:
        return self.path.name if self.page is None else f"{self.path.name}, page {self.page}"

    @property
    def identity(self) -> tuple[str, int | None]:
        """What tells it from any other picture or clip, whatever its file is called."""
        return self.digest, self.page

    def load(self, side: int | None = None) -> Image.Image:
        """The picture, or a clip's first frame. With `side`, it may come smaller, but not below that."""
        raise NotImplementedError


@dataclass(frozen=True)
class Picture(Media):
    decode: Callable[[int | None], Image.Image] = field(compare=False, repr=False)

    def load(self, side: int | None = None) -> Image.Image:
        return self.decode(side)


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
    timeline: Timeline
    decode: Callable[[Sequence[int]], Iterator[Image.Image]] = field(compare=False, repr=False)

    def load(self, side: int | None = None) -> Image.Image:
        (frame,) = self.frames([0])
        return frame

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        """The frames at these ascending timeline indices, one at a time."""
        runs = [(stored, len(list(run))) for stored, run in groupby(map(self.timeline.stored_frame, indices))]
        for (_, repeats), frame in zip(runs, self.decode([stored for stored, _ in runs]), strict=True):
            yield from [frame] * repeats
