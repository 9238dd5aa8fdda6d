"""A checkpoint's preprocessing as pure arithmetic, and the search that fits it to a budget."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self, TypeVar

from vlmdemo.families.files import Json, SettingsFiles
from vlmdemo.families.layout import Layout
from vlmdemo.media import Size, Timeline

# Where a family can trade detail for frames, frames are dropped before one falls below this many tokens.
FRAME_TOKENS_FLOOR = 64
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Geometry(ABC):
    """Field defaults are the released values. A budget of None means the released setting."""

    context: int
    server_api: str | None = None  # where a server runs the model
    forced_setting: int | None = None  # set when a server applies one size setting to all images

    has_layout: ClassVar[bool] = True  # if not, its layouts have no tokens, and only say what is sent
    can_mix_media: ClassVar[bool] = False  # whether a video may share a conversation with other media
    can_prune: ClassVar[bool] = False  # whether tokens may be dropped from a video
    video_in_vllm: ClassVar[bool] = False
    accepts_presized: ClassVar[bool] = False  # the processor does not resize an image that we have resized

    @classmethod
    @abstractmethod
    def from_files(cls, files: SettingsFiles) -> Self: ...

    @abstractmethod
    def lay_out_image(self, size: Size, budget: int | None) -> Layout: ...

    @abstractmethod
    def build_vllm_options(self, layouts: Sequence[Layout], resized: bool) -> Json:
        """The `mm_processor_kwargs` that give these layouts.

        Frames of a video are always sent at their layout's size, and images if `resized`.
        """

    def build_processor_options(self, layouts: Sequence[Layout]) -> Json:
        """What transformers' processor needs to give these layouts from the pictures and frames as they are."""
        return self.build_vllm_options(layouts, False)

    @property
    def has_video(self) -> bool:
        return False

    @property
    def can_receive_video(self) -> bool:
        """Also through its server, if it has one."""
        return self.has_video and (self.server_api is None or (self.server_api == "vllm" and self.video_in_vllm))

    def lay_out_video(self, size: Size, timeline: Timeline, budget: int | None) -> Layout | None:
        """None where the model's video path cannot take this clip."""
        return None

    def estimate_framing_tokens(self, layout: Layout) -> int:
        """About how many tokens of markers and times surround the visual ones, for when no tokenizer is at hand."""
        return layout.group_count * (5 + 13 * layout.stills)

    def lay_out_still(self, size: Size, budget: int) -> Layout:
        """One frame of a clip that goes in as images."""
        return self.lay_out_image(size, budget)


def fit_to_budget(settings: Sequence[int], build: Callable[[int], Layout], budget: int | None) -> Layout:
    """The largest layout within the budget, or else the smallest. The last setting is the released one."""
    released = build(settings[-1])
    if budget is None or released.visual_tokens <= budget:
        return released
    if len(settings) > 32:  # a range of pixels or frames, over which the cost only grows
        fitting = bisect_right(settings, budget, key=lambda setting: build(setting).visual_tokens)
        return build(settings[max(fitting - 1, 0)])
    layouts = sorted(map(build, settings), key=_cost)
    return max((each for each in layouts if each.visual_tokens <= budget), key=_cost, default=layouts[0])


def _cost(layout: Layout) -> int:
    return layout.visual_tokens


def linspace(first: int, last: int, count: int) -> list[float]:
    """numpy.linspace to the last bit, since samplers truncate its values."""
    if count == 1:
        return [first]
    step = (last - first) / (count - 1)
    return [index * step + first for index in range(count - 1)] + [last]


def pick_evenly(items: Sequence[T], most: int) -> list[T]:
    """At most so many, evenly spaced from the first to the last."""
    return [items[round(at)] for at in linspace(0, len(items) - 1, min(len(items), most))] if items else []


def sample_at_rate(timeline: Timeline, fps: float) -> list[int]:
    """Frames at a steady rate from the first, and always the last."""
    step, last = timeline.fps / fps, timeline.count - 1
    return sorted({round(index * step) for index in range(int(last / step) + 1)} | {last})
