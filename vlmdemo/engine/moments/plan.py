"""Plans a search: which frames it checks, how long that takes, and what it can catch. Nothing is decoded or loaded."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median
from typing import Protocol

from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Budget, Options
from vlmdemo.core.units import format_duration, format_money, plural
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.engine.defaults import is_thinking_model
from vlmdemo.families.geometry import pick_evenly
from vlmdemo.families.layout import Layout
from vlmdemo.families.other.hosted import TOKENS_PER_PRICE
from vlmdemo.families.request import TASKS, Turn
from vlmdemo.media import Clip, MissingFile

EDGE_GAP_S = 0.6  # An edge is narrowed down to this, and then placed in the middle.
SERVER_CONCURRENCY = 4  # How many frames a server is asked about at a time.

# On Auto, frames are 2 s apart. A short clip gets them closer, and a very long one further apart.
_AUTO_GAP_S = 2.0
_MIN_AUTO_GAP_S = 0.5
_MIN_AUTO_GAPS = 12
_MAX_AUTO_FRAMES = 151  # Five minutes' worth, for a CPU, Apple's GPU or a server.
_MAX_AUTO_FRAMES_ON_CUDA = 601
_TILE_TOKENS = 256  # About 512 × 512 pixels, for a model that has no tiles.
_MAX_ZERO_GPU_S = 20  # With the call's start and a margin, that is half of an anonymous visitor's daily quota.

# These guesses hold until a search has been timed.
_FRAME_S = {"cpu": 1.5, "mps": 0.5, "cuda": 0.2, "server": 1.5}
_SMALL_MODEL_MILLION_PARAMETERS = 500  # Without CUDA, a larger model is slower in proportion.
_REPEAT_SHARE = 0.2  # What a check costs when its frame is encoded already.
_REASONING_FACTOR = 20
_QUESTION_TOKENS = 40
_REPLY_TOKENS = 3
_REASONING_TOKENS = 300

# The times of the latest checks, by the model, a frame's visual tokens, and whether the frame was encoded already.
_check_times_s: defaultdict[tuple[str, int, bool], deque[float]] = defaultdict(lambda: deque(maxlen=32))


class Hardware(Protocol):
    """What a plan needs to know of the engine's `Device`."""

    @property
    def kind(self) -> str: ...

    @property
    def zero_gpu(self) -> bool: ...


@dataclass(frozen=True, kw_only=True)
class SearchPlan:
    """What a search will do. Its time and cost include narrowing down the two edges of one moment."""

    indices: tuple[int, ...]  # The timeline indices of the frames that the scan checks.
    span: tuple[float, float]  # The part of the whole clip that is searched, in seconds.
    budget: Budget  # That of one frame.
    layout: Layout  # That of one frame.
    estimated_s: float
    shortest_event_s: float  # Anything that shows for this long is in at least one of the frames.
    cost: float | None = None  # In dollars, if the model has a price.
    answers_in_words: bool = False  # Whether the model is asked for a reply, since it gives no probability of yes.
    is_cut_to_fit: bool = False  # Whether it has fewer frames than were wanted, so as to fit a ZeroGPU call.

    @property
    def frame_count(self) -> int:
        return len(self.indices)

    def describe(self) -> str:
        """Return the plan as one sentence."""
        frames = plural(self.frame_count, "frame")
        if self.is_cut_to_fit:
            frames += ", as many as fit one call of the GPU,"
        price = "" if self.cost is None else f" for about {format_money(self.cost)}"
        return (
            f"Checks {frames} in about {format_duration(self.estimated_s)}{price}, "
            f"and can catch an event of {self.shortest_event_s:g} s or longer."
        )


def find_clip(turns: Sequence[Turn]) -> tuple[int, Clip]:
    """Return the one clip of the latest message that has files, and its index among the conversation's inputs."""
    label = TASKS["when"]
    latest_media = next((turn.media for turn in reversed(turns) if turn.media), ())
    if not latest_media:
        raise UserError(f"{label} needs a video. Attach one first.")
    first_index = sum(len(turn.media) for turn in turns) - len(latest_media)
    clips = [(index, media) for index, media in enumerate(latest_media, first_index) if isinstance(media, Clip)]
    if len(clips) > 1:
        raise UserError(f"{label} searches one video at a time, and this message has several. Attach only one.")
    if clips:
        return clips[0]
    for media in latest_media:
        if isinstance(media, MissingFile):
            raise UserError(f"{media.path.name} is missing from the history's folder. Attach it again.")
    name = latest_media[0].name
    raise UserError(f"{label} needs a video, and {name} is a picture. Attach a video, or ask a question.")


def plan_search(
    clip: Clip, checkpoint: Checkpoint, options: Options, device: Hardware, is_repeat: bool = False
) -> SearchPlan:
    """Return the plan for searching a clip. `is_repeat` says that this model has encoded its frames before."""
    budget = _choose_frame_budget(clip, checkpoint) if options.budget == "auto" else options.budget
    layout = checkpoint.geometry.lay_out_image(clip.size, checkpoint.resolve_budget(budget, device.kind))
    reasons = is_thinking_model(checkpoint) or checkpoint.family.grounding.is_reasoning_requested(options.system)
    check_s = _estimate_check_s(checkpoint, layout, device, reasons, is_repeat)

    is_on_cuda = device.kind == "cuda" and not checkpoint.server
    wanted_count = min(options.frames or _choose_frame_count(clip, is_on_cuda), len(clip.indices))
    frame_count = wanted_count
    if device.zero_gpu and not checkpoint.server:
        max_checks = int(_MAX_ZERO_GPU_S / check_s)
        frame_count = min(frame_count, max(max_checks, 1))
        while frame_count > 2 and _count_checks(clip, frame_count) > max_checks:
            frame_count -= 1

    indices = _pick_frames(clip, frame_count)
    check_count = _count_checks(clip, frame_count)
    plan = SearchPlan(
        indices=indices,
        span=_measure_span(clip),
        budget=budget,
        layout=layout,
        estimated_s=check_count * check_s,
        shortest_event_s=math.ceil(round(_measure_widest_gap_s(clip, indices) * 10, 6)) / 10,
        answers_in_words=reasons or checkpoint.server is not None,
        is_cut_to_fit=frame_count < wanted_count,
    )
    server = checkpoint.server
    if not server or server.price_in is None or server.price_out is None:
        return plan
    prompt_tokens = (layout.visual_tokens or _TILE_TOKENS) + _QUESTION_TOKENS
    reply_tokens = _REASONING_TOKENS if reasons else _REPLY_TOKENS
    check_cost = (prompt_tokens * server.price_in + reply_tokens * server.price_out) / TOKENS_PER_PRICE
    return replace(plan, cost=check_count * check_cost)


def record_check_time(checkpoint: Checkpoint, layout: Layout, is_repeat: bool, seconds: float) -> None:
    """Remember how long a check took, for the estimates of later plans."""
    _check_times_s[checkpoint.id, layout.visual_tokens, is_repeat].append(seconds)


def _choose_frame_budget(clip: Clip, checkpoint: Checkpoint) -> int:
    """Return the budget of one tile, or of the model's smallest layout if that has more."""
    geometry = checkpoint.geometry
    if len(geometry.lay_out_image(clip.size, _TILE_TOKENS).crops) <= 1:
        return _TILE_TOKENS
    return geometry.lay_out_image(clip.size, 1).visual_tokens


def _choose_frame_count(clip: Clip, is_on_cuda: bool) -> int:
    duration_s = (len(clip.indices) - 1) / clip.timeline.fps
    gap_s = min(max(duration_s / _MIN_AUTO_GAPS, _MIN_AUTO_GAP_S), _AUTO_GAP_S)
    gap_count = math.ceil(round(duration_s / gap_s, 6))
    return min(gap_count + 1, _MAX_AUTO_FRAMES_ON_CUDA if is_on_cuda else _MAX_AUTO_FRAMES)


def _pick_frames(clip: Clip, count: int) -> tuple[int, ...]:
    if count == 1:
        return (clip.indices[len(clip.indices) // 2],)
    return tuple(pick_evenly(clip.indices, count))


def _measure_span(clip: Clip) -> tuple[float, float]:
    if clip.region and clip.region.span:
        return clip.region.span
    return 0.0, round(clip.timeline.duration, 3)


def _measure_widest_gap_s(clip: Clip, indices: Sequence[int]) -> float:
    """Return the longest time between two of these frames, or between one and an end of the clip."""
    bounded = [clip.indices.start - 1, *indices, clip.indices.stop]
    return max(later - earlier for earlier, later in pairwise(bounded)) / clip.timeline.fps


def _count_checks(clip: Clip, frame_count: int) -> int:
    """Return the checks of a scan of this many frames that finds one moment."""
    gap_s = _measure_widest_gap_s(clip, _pick_frames(clip, frame_count))
    checks_per_edge = max(math.ceil(math.log2(gap_s / EDGE_GAP_S)), 0)
    return min(frame_count + 2 * checks_per_edge, len(clip.indices))


def _estimate_check_s(
    checkpoint: Checkpoint, layout: Layout, device: Hardware, reasons: bool, is_repeat: bool
) -> float:
    """Return the time that one check adds to a search: as measured in this process, or else a guess."""
    concurrency = SERVER_CONCURRENCY if checkpoint.server else 1
    if times_s := list(_check_times_s.get((checkpoint.id, layout.visual_tokens, is_repeat), ())):
        return max(median(times_s), 1e-3) / concurrency
    if is_repeat:
        first_time_s = _estimate_check_s(checkpoint, layout, device, reasons, is_repeat=False)
        return first_time_s if reasons else first_time_s * _REPEAT_SHARE

    seconds = _FRAME_S["server" if checkpoint.server else device.kind]
    if not checkpoint.server and device.kind == "cuda":
        seconds *= max(layout.visual_tokens / (2 * _TILE_TOKENS), 1)
    elif not checkpoint.server:
        seconds *= max(len(layout.crops), layout.visual_tokens / _TILE_TOKENS)
        if checkpoint.release:
            seconds *= max(checkpoint.release.million_parameters / _SMALL_MODEL_MILLION_PARAMETERS, 1)
    if reasons:
        seconds *= _REASONING_FACTOR
    return seconds / concurrency
