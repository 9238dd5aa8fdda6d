"""How much of an input reaches a model: scale, stretch, plain warnings, and detail against tokens."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

from vlmdemo.core.notes import Note
from vlmdemo.engine.checkpoints import Checkpoint, short_name
from vlmdemo.families.geometry import Geometry
from vlmdemo.families.layout import Layout, Visual
from vlmdemo.families.plan import plan
from vlmdemo.media import Clip, Media
from vlmdemo.views.chart import Axis, Series, render_chart

SMALL_TEXT_SCALE = 1 / 1.3  # the scale at which small text begins to suffer
_BUDGETS_TRIED = 40


def compute_scale(visual: Visual) -> float:
    """Model pixels to an original pixel, along the side that fares worse."""
    return min(_scales(visual.layout)) * visual.media.zoom


def compute_stretch(layout: Layout) -> float:
    """Above 1, the picture is made wider; below, taller."""
    across, down = _scales(layout)
    return across / down


def show_scale(visual: Visual) -> str:
    factor = compute_scale(visual)
    if 0.95 <= factor < 1.05:
        return "at about its own size"
    return f"enlarged {factor:,.{int(factor < 20)}f}×" if factor > 1 else f"shrunk {1 / factor:,.1f}×"


def show_stretch(layout: Layout) -> str:
    factor = compute_stretch(layout)
    if abs(factor - 1) < 0.005:
        return "none"
    times, way = (factor, "wider") if factor > 1 else (1 / factor, "taller")
    return f"{times - 1:.0%} {way}" if times < 3 else f"{times:,.0f} times {way}"


def list_detail_warnings(visual: Visual) -> list[Note]:
    layout, found = visual.layout, []
    factor, distortion, media = compute_scale(visual), compute_stretch(layout), visual.media
    if factor <= SMALL_TEXT_SCALE:
        found.append(f"Shrunk {1 / factor:,.1f} times: small text {'will' if factor <= 0.4 else 'may'} be lost.")
    elif factor / media.zoom >= 2:
        found.append(f"Enlarged {factor / media.zoom:,.1f} times: the extra tokens carry no new detail.")
    if max(distortion, 1 / distortion) >= 1.2:
        found.append(f"Stretched {show_stretch(layout)}: shapes are distorted.")
    indices = (media.indices.start, *layout.frames, media.indices.stop) if isinstance(media, Clip) else ()
    moments = [index / layout.timeline.fps for index in indices]
    if (gap := max((later - time for time, later in pairwise(moments)), default=0)) > 1.5:
        found.append(f"Up to {gap:,.1f} s without a frame: anything briefer may be missed.")
    notes = [Note("detail", text) for text in found]
    if layout.group_count > 1 and visual.tokens == layout.group_tokens:
        left = layout.times[layout.frames_per_group - 1]
        notes.append(Note("pruning", f"Pruning leaves only the first {left:.1f} s: lower the rate."))
    return notes


def render_detail_chart(seen: Sequence[tuple[Checkpoint, Visual]]) -> str:
    """As SVG: for each model, every layout that a budget can give this input, with the present one marked."""
    media, clip = seen[0][1].media, bool(seen[0][1].layout.frames)
    series = [
        Series(short_name(checkpoint.id), _curve(checkpoint.geometry, media), _point(visual.layout))
        for checkpoint, visual in seen
    ]
    kept = Axis("Megapixels kept, over all frames", log=True) if clip else Axis("Resolution kept", "%", maximum=100)
    return render_chart(series, Axis("Visual tokens", log=True), kept)


def _scales(layout: Layout) -> tuple[float, float]:
    return layout.resized[0] / layout.canvas[0], layout.resized[1] / layout.canvas[1]


def _point(layout: Layout) -> tuple[float, float]:
    """Enlarging adds no detail, so each side counts up to the original's."""
    share = math.prod(min(side, 1) for side in _scales(layout))
    if layout.frames:
        return layout.visual_tokens, share * math.prod(layout.canvas) * len(layout.frames) / 1e6
    return layout.visual_tokens, 100 * math.sqrt(share)


@lru_cache(maxsize=32)
def _curve(geometry: Geometry, media: Media) -> tuple[tuple[float, float], ...]:
    most = plan(geometry, [media], None)[0].layout.visual_tokens
    least = min(32, most)
    budgets = {round(least * (most / least) ** (step / _BUDGETS_TRIED)) for step in range(_BUDGETS_TRIED + 1)}
    return tuple(sorted({_point(plan(geometry, [media], budget)[0].layout) for budget in budgets}))
