"""Say how much of an input's detail reaches a model: as numbers, as warnings, and as a chart against tokens."""

import math
from collections.abc import Sequence
from functools import lru_cache

from vlmdemo.core.notes import Note
from vlmdemo.core.units import plural
from vlmdemo.engine.checkpoints import Checkpoint, short_name
from vlmdemo.families.geometry import Geometry
from vlmdemo.families.layout import Layout, Visual
from vlmdemo.families.plan import plan
from vlmdemo.media import Clip, Media
from vlmdemo.views.chart import Axis, Point, Series, render_chart

SMALL_TEXT_SCALE = 1 / 1.3  # Small text begins to suffer in a picture that is shrunk to this scale or less.
_ILLEGIBLE_SCALE = 0.4  # At this scale, small text is lost.
_WASTEFUL_SCALE = 2
_DISTORTING_STRETCH = 2  # Models that squash every photo or video frame to a square stay below this.
_NOTABLE_UNSEEN_SHARE = 0.01
_MORE_FRAMES_FACTOR = 4  # Frames cost time, so a suggestion goes up in steps.

# The chart tries budgets that are evenly spaced on a logarithmic scale.
_MIN_CHART_BUDGET = 32
_CHART_BUDGET_STEPS = 40
_MEASURED_CHART_BUDGET_STEPS = 3  # Measuring one budget can take seconds.


def compute_scale(visual: Visual) -> float:
    """Return how many of the model's pixels stand for one of the original's, along the side that is shrunk more.

    A PDF's region is scaled twice: by its `zoom` when it is rendered, and then by the layout.
    """
    return min(_compute_detail_scales(visual.layout)) * visual.media.zoom


def compute_stretch(layout: Layout) -> float:
    """Return the factor by which resizing changes the aspect ratio. Above 1 it gets wider, and below 1 taller."""
    resized_width, resized_height = layout.resized
    canvas_width, canvas_height = layout.canvas
    return (resized_width / canvas_width) / (resized_height / canvas_height)


def compute_unseen_share(layout: Layout) -> float:
    """Return the share of an input that is cropped away: 0 if that is too little to mention, and at most 99%."""
    left, top, right, bottom = layout.seen
    unseen_share = 1 - (right - left) * (bottom - top) / math.prod(layout.canvas)
    return min(unseen_share, 0.99) if unseen_share >= _NOTABLE_UNSEEN_SHARE else 0


def format_cost(visual: Visual, noun: str = "token") -> str:
    """Return an input's tokens in words, such as `256 tokens`, `about 258 tokens` or `tokens unknown`."""
    if not visual.tokens:
        return f"{noun}s unknown"
    count = plural(visual.tokens, noun)
    return f"about {count}" if visual.layout.basis == "estimated" else count


def format_scale(visual: Visual) -> str:
    """Return the scale in words, such as `shrunk 2.5×`."""
    scale = compute_scale(visual)
    if scale < 0.95:
        return f"shrunk {1 / scale:,.1f}×"
    if scale < 1.05:
        return "at about its own size"
    decimals = 1 if scale < 20 else 0
    return f"enlarged {scale:,.{decimals}f}×"


def format_stretch(layout: Layout) -> str:
    """Return the stretch in words, such as `12% wider`."""
    stretch = compute_stretch(layout)
    if abs(stretch - 1) < 0.005:
        return "none"
    direction = "wider" if stretch > 1 else "taller"
    factor = max(stretch, 1 / stretch)
    if factor < 3:
        return f"{factor - 1:.0%} {direction}"
    return f"{factor:,.0f} times {direction}"


def list_detail_warnings(visual: Visual) -> list[Note]:
    """Return a warning for each way in which the model's view of an input loses detail or wastes tokens."""
    warnings = list_losses(visual)
    if _is_cut_out(visual):
        warnings += _list_distortions(visual.layout)
    # A region of a PDF is rendered at a higher resolution, which does add detail, so that part does not count.
    enlargement = compute_scale(visual) / visual.media.zoom
    if enlargement >= _WASTEFUL_SCALE:
        warnings.append(Note("detail", f"Enlarged {enlargement:,.1f} times: the extra tokens carry no new detail."))
    return warnings


def list_losses(visual: Visual) -> list[Note]:
    """Return the warnings about what could make an answer wrong, the gravest first."""
    layout = visual.layout
    warnings = []

    only_first_group_is_kept = layout.group_count > 1 and visual.tokens == layout.group_tokens
    if visual.pruning and only_first_group_is_kept:
        first_group_times = layout.times[: layout.frames_per_group]
        kept_s = first_group_times[-1] - first_group_times[0]
        warnings.append(Note("pruning", f"Pruning leaves only the first {kept_s:.1f} s: lower the rate."))

    if visual.has_gaps:
        gap_s = visual.longest_gap_s
        warnings.append(Note("gaps", f"Up to {gap_s:,.1f} s without a frame: anything briefer may be missed."))

    unseen_share = compute_unseen_share(layout)
    if unseen_share:
        warnings.append(Note("detail", f"Cropped: {unseen_share:.0%} of the picture never reaches the model."))

    scale = compute_scale(visual)
    if scale <= SMALL_TEXT_SCALE:
        verb = "will" if scale <= _ILLEGIBLE_SCALE else "may"
        warnings.append(Note("detail", f"Shrunk {1 / scale:,.1f} times: small text {verb} be lost."))

    if not _is_cut_out(visual):  # A region around a line of print is always stretched, and still reads better.
        warnings += _list_distortions(layout)
    return warnings


def _is_cut_out(visual: Visual) -> bool:
    region = visual.media.region
    return bool(region and region.box)


def _list_distortions(layout: Layout) -> list[Note]:
    stretch = compute_stretch(layout)
    if max(stretch, 1 / stretch) < _DISTORTING_STRETCH:
        return []
    return [Note("detail", f"Stretched {format_stretch(layout)}: shapes are distorted.")]


def suggest_more_frames(visual: Visual) -> int | None:
    """Return a number of frames to ask for next, or None if a clip has enough or asking for more would be in vain."""
    was_refused_frames = any(note.kind == "settings" for note in visual.layout.notes)
    if not isinstance(visual.media, Clip) or not visual.has_gaps or was_refused_frames:
        return None
    clip_count = len(visual.media.indices)
    one_a_second = math.ceil(clip_count / visual.layout.timeline.fps) + 1
    count = min(_MORE_FRAMES_FACTOR * len(visual.layout.frames), one_a_second, clip_count)
    return count if count > len(visual.layout.frames) else None


def can_chart(layout: Layout) -> bool:
    """Return whether both the tokens of a layout and the detail that it keeps are known."""
    return layout.has_known_crops and layout.visual_tokens > 0


def render_detail_chart(visuals_by_model: Sequence[tuple[Checkpoint, Visual]]) -> str:
    """Return an SVG chart of the detail that each model keeps of one input, against the tokens that it costs.

    A model's line goes through the layouts that a budget can give this input, and its marker is the present one.
    A model that `can_chart` refuses is left out. If that leaves none, the result is empty.
    """
    all_series = [
        _build_series(checkpoint, visual) for checkpoint, visual in visuals_by_model if can_chart(visual.layout)
    ]
    if not all_series:
        return ""
    _, first_visual = visuals_by_model[0]
    if first_visual.layout.frames:
        detail_axis = Axis("Megapixels kept, over all frames", log=True)
    else:
        detail_axis = Axis("Resolution kept", "%", maximum=100)
    return render_chart(all_series, Axis("Visual tokens", log=True), detail_axis)


def _build_series(checkpoint: Checkpoint, visual: Visual) -> Series:
    present_point = _compute_chart_point(visual.layout)
    line = _compute_detail_curve(checkpoint.geometry, visual.media)
    is_sampled = not checkpoint.geometry.is_exact
    if is_sampled:  # The few budgets that were tried may miss the present one.
        line = tuple(sorted({*line, present_point}))
    return Series(short_name(checkpoint.id), line, marked=present_point, is_sampled=is_sampled)


def _compute_detail_scales(layout: Layout) -> list[float]:
    """Return the factors by which the width and the height of the input, with any padding, are resized.

    If we shrink a picture and its processor enlarges it again, the smaller size counts, since the detail is gone.
    """
    kept_size = map(min, layout.resized, layout.sent_size) if layout.is_sent_smaller else layout.resized
    return [kept / canvas for kept, canvas in zip(kept_size, layout.canvas, strict=True)]


def _compute_chart_point(layout: Layout) -> Point:
    """Return a layout's visual tokens and the detail that it keeps: megapixels of a clip, or percent of resolution."""
    scale_x, scale_y = _compute_detail_scales(layout)
    kept_share = min(scale_x, 1) * min(scale_y, 1)  # Enlarging adds no detail.
    kept_share *= 1 - compute_unseen_share(layout)
    if layout.frames:
        megapixels = kept_share * math.prod(layout.canvas) * len(layout.frames) / 1e6
        return layout.visual_tokens, megapixels
    return layout.visual_tokens, 100 * math.sqrt(kept_share)


@lru_cache(maxsize=32)
def _compute_detail_curve(geometry: Geometry, media: Media) -> tuple[Point, ...]:
    """Return the chart points of the layouts from a tiny budget up to no budget at all, in order."""
    (unlimited,) = plan(geometry, [media], budget=None)
    max_budget = unlimited.layout.visual_tokens
    if not max_budget:  # The processor refuses the input at its full size.
        return ()
    min_budget = min(_MIN_CHART_BUDGET, max_budget)
    step_count = _CHART_BUDGET_STEPS
    if not geometry.is_exact:
        # The few steps are spent between the layouts that there are. A model with only one needs no more.
        (smallest,) = plan(geometry, [media], min_budget)
        min_budget = smallest.layout.visual_tokens or min_budget
        step_count = _MEASURED_CHART_BUDGET_STEPS
    budgets = {round(min_budget * (max_budget / min_budget) ** (step / step_count)) for step in range(step_count + 1)}
    points = set()
    for budget in budgets:
        (visual,) = plan(geometry, [media], budget)
        if can_chart(visual.layout):
            points.add(_compute_chart_point(visual.layout))
    return tuple(sorted(points))
