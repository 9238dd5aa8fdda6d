"""A checkpoint's preprocessing as pure arithmetic: from an input's size and a budget to a `Layout`.

Each family's processor has one *size setting* that decides how many tokens an input takes, such as the maximum area
or the maximum number of crops. The *released* setting is the value that the model's maker published. A *budget* is
the number of visual tokens that one input may take, and it is met by lowering the size setting. A budget of None
means the released setting.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self, TypeVar

from vlmdemo.families.files import Json, SettingsFiles
from vlmdemo.families.layout import Layout
from vlmdemo.media import Size, Timeline

# Where a family can trade detail for frames, frames are dropped before their grid falls below this many tokens.
# The frames of a group share one grid.
MIN_TOKENS_PER_FRAME = 64

# Up to this many size settings are all tried. A longer range counts pixels, patches or frames. There the number of
# tokens grows with the setting, so it is searched by bisection.
_MAX_SETTINGS_TO_TRY = 32

# These rough counts are for a geometry with no estimate of its own, such as Isaac's. It has no markers, but its
# template wraps each image, and each label such as "Frame at 1.0 s:", in a message.
_FRAMING_TOKENS_PER_IMAGE = 5
_LABEL_TOKENS_PER_STILL = 13

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Geometry(ABC):
    """The preprocessing settings of one checkpoint. In each family's subclass, the defaults are the released values."""

    context: int  # The context length in tokens.
    server_api: str | None = None  # If a server runs the model: "vllm", or "openai" for any other compatible one.
    # Set when a server or a processor applies one size setting to all images. A subclass must then use it for pictures
    # and stills, whatever the budget. Of those that are `accepts_presized`, only one that `takes_one_setting` gets it.
    forced_setting: int | None = None

    # Whether its layouts are a family's own arithmetic. If not, each `Layout.basis` says what it rests on, and the
    # model's processor gets each picture at the layout's `sent_size`.
    is_exact: ClassVar[bool] = True
    can_mix_media: ClassVar[bool] = False  # Whether a video may share a conversation with other media.
    can_prune: ClassVar[bool] = False  # Whether tokens may be dropped from a video.
    video_in_vllm: ClassVar[bool] = False  # Whether vLLM offers the model's video input.
    accepts_presized: ClassVar[bool] = False  # Whether the processor keeps the size of an image that we have resized.

    @classmethod
    @abstractmethod
    def from_files(cls, files: SettingsFiles) -> Self:
        """Read a checkpoint's own settings, and take the released value for any that it lacks."""

    @property
    def has_video(self) -> bool:
        """Whether the model has a video input of its own."""
        return False

    @property
    def takes_one_setting(self) -> bool:
        """Whether a budget reaches the model as a size setting that holds for all images of a conversation."""
        return self.server_api == "vllm" and not self.accepts_presized

    @property
    def can_receive_video(self) -> bool:
        """Whether the model has a video input that can be reached, through its server if it has one."""
        if self.server_api is None:
            return self.has_video
        return self.has_video and self.server_api == "vllm" and self.video_in_vllm

    @abstractmethod
    def lay_out_image(self, size: Size, budget: int | None) -> Layout:
        """Return a picture's largest layout within the budget, or its smallest if none fits."""

    def lay_out_video(self, size: Size, timeline: Timeline, budget: int | None) -> Layout | None:
        """Return a clip's layout for the model's video input, or None if that input cannot take this clip."""
        return None

    @property
    def video_frame_counts(self) -> range:
        """The numbers of frames that the model's video input takes."""
        return range(0)

    def lay_out_frames(self, size: Size, timeline: Timeline, frame_count: int, budget: int | None) -> Layout:
        """Return the layout of a video with this many evenly spaced frames, each as large as the budget allows.

        The count must be among `video_frame_counts`. It holds even if the frames are then over the budget.
        """
        raise NotImplementedError

    def lay_out_still(self, size: Size, budget: int) -> Layout:
        """Return the layout of one frame of a clip that is sent as stills."""
        return self.lay_out_image(size, budget)

    def should_presize(self, layouts: Sequence[Layout]) -> bool:
        """Tell whether to resize a request's pictures before they are sent to a server.

        Only vLLM can be told a size setting, and it takes one for all the pictures of a request. In any other case we
        resize them ourselves, provided that the model's processor will then leave them as they are.
        """
        size_settings = {layout.setting for layout in layouts if not layout.is_video}
        can_tell_server = self.server_api == "vllm" and len(size_settings) <= 1
        return self.accepts_presized and not can_tell_server

    @abstractmethod
    def build_vllm_options(self, layouts: Sequence[Layout], presized: bool) -> Json:
        """Return the `mm_processor_kwargs` that make vLLM produce these layouts.

        `presized` says that images are sent at their layout's size. The frames of a video always are. They are also
        sampled already, so no option has to limit their number.
        """

    def build_processor_options(self, layouts: Sequence[Layout]) -> Json:
        """Return the options with which an exported script makes transformers' processor produce these layouts.

        The script passes each input at its own size, and a video as the frames that we sampled.
        """
        return self.build_vllm_options(layouts, presized=False)

    def estimate_framing_tokens(self, layout: Layout) -> int:
        """Estimate, without a tokenizer, how many tokens of markers and times surround the visual tokens."""
        label_tokens = _LABEL_TOKENS_PER_STILL if layout.stills else 0
        return layout.group_count * (_FRAMING_TOKENS_PER_IMAGE + label_tokens)


def fit_to_budget(settings: Sequence[int], lay_out: Callable[[int], Layout], budget: int | None) -> Layout:
    """Return the largest layout within the budget, or the smallest if none fits.

    `settings` are the candidate size settings in ascending order, and the last of them is the released one.
    """
    released = lay_out(settings[-1])
    if budget is None or released.visual_tokens <= budget:
        return released
    if len(settings) > _MAX_SETTINGS_TO_TRY:
        fitting_count = bisect_right(settings, budget, key=lambda setting: lay_out(setting).visual_tokens)
        return lay_out(settings[max(fitting_count - 1, 0)])
    layouts = [lay_out(setting) for setting in settings]
    fitting = [layout for layout in layouts if layout.visual_tokens <= budget]
    if fitting:
        return max(fitting, key=lambda layout: layout.visual_tokens)
    return min(layouts, key=lambda layout: layout.visual_tokens)


def linspace(first: int, last: int, count: int) -> list[float]:
    """Return what numpy.linspace does, to the last bit, since the processors' frame samplers truncate its values."""
    if count == 1:
        return [first]
    step = (last - first) / (count - 1)
    return [index * step + first for index in range(count - 1)] + [last]


def pick_evenly(items: Sequence[T], max_count: int) -> list[T]:
    """Return at most `max_count` of the items, evenly spaced from the first to the last."""
    if not items:
        return []
    positions = linspace(0, len(items) - 1, min(len(items), max_count))
    return [items[round(position)] for position in positions]


def sample_at_rate(timeline: Timeline, fps: float) -> list[int]:
    """Return the indices of frames at a steady rate from the first. The last frame is always among them."""
    step = timeline.fps / fps
    last = timeline.count - 1
    frames = {round(index * step) for index in range(int(last / step) + 1)}
    frames.add(last)
    return sorted(frames)
