"""Pictures and clips: small picklable descriptions that decode their file on demand."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from PIL import Image

from vlmdemo.errors import UserError, first_line

Size = tuple[int, int]  # width, height

_RESAMPLED_FPS = 30.0


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Report whatever a decoder raises as a fault of this file."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except FileNotFoundError:
        raise UserError(f"{name}: no such file. Check the path, or attach it again.") from None
    except PermissionError:
        raise UserError(f"{name}: no permission to read it. Check the file's permissions.") from None
    except Exception as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise UserError(f"{name} is damaged or cut short ({cause}). Copy or export it again.") from error


@dataclass(frozen=True)
class Media:
    path: Path
    digest: str  # of the file's content
    size: Size  # upright, as a viewer shows it
    notes: tuple[str, ...]  # what was done to the input

    @property
    def name(self) -> str:
        return self.path.name

    def load(self) -> Image.Image:
        """The picture, or a clip's first frame."""
        raise NotImplementedError


@dataclass(frozen=True)
class Picture(Media):
    decode: Callable[[], Image.Image] = field(compare=False, repr=False)
    page: int | None = None  # from 1, in a file that has pages

    @property
    def name(self) -> str:
        return self.path.name if self.page is None else f"{self.path.name}, page {self.page}"

    def load(self) -> Image.Image:
        with reading(self.name):
            return self.decode()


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

    def load(self) -> Image.Image:
        (frame,) = self.frames([0])
        return frame

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        """The frames at these ascending timeline indices, one at a time."""
        runs = [(stored, len(list(run))) for stored, run in groupby(map(self.timeline.stored_frame, indices))]
        with reading(self.name):
            for (_, repeats), frame in zip(runs, self.decode([stored for stored, _ in runs]), strict=True):
                yield from [frame] * repeats
