"""The button beside a picture's warning, which suggests how to keep more of its detail, or spend fewer tokens on it.

It shows what the picture would then cost. A scale of 0.5 means that the model gets the picture at half its width or
height. At `SMALL_TEXT_SCALE` or less, small text begins to suffer.
"""

import math

from vlmdemo.core.units import format_size, plural
from vlmdemo.families.layout import Visual
from vlmdemo.families.plan import find_min_budget
from vlmdemo.media import Picture
from vlmdemo.media.trim import trim_margins
from vlmdemo.ui.parts.viewers.viewers import LayoutSettings, describe_cost
from vlmdemo.views.detail import SMALL_TEXT_SCALE, compute_scale, compute_unseen_share, format_cost, suggest_more_frames

_MAX_AREA_KEPT_BY_TRIM = 0.75  # trimming that would keep more of the picture is not worth a mention
_MAX_BLANK_SHARE_SHOWN = 0.99  # so that a picture with some content never reads as 100% blank
_TARGET_SCALE = SMALL_TEXT_SCALE * 1.001  # just above the scale that brings a warning
_MIN_SCALE_GAIN = 1.05  # for a larger budget to be worth a mention


def render_suggestions(layout_settings: LayoutSettings, visual: Visual, can_trim: bool, column: int = 0) -> str:
    """Return a button for the cheapest fix that applies to an input: a trim, a larger budget, or else a region.

    It triggers `pick` under the name "trim N" or "budget N" for column N, or has the viewer choose a region.
    A clip, or a picture whose layout is unknown, gets none.
    """
    media = visual.media
    if not isinstance(media, Picture) or not (visual.tokens or visual.layout.has_known_crops):
        return ""
    button = _suggest_trim(layout_settings, visual, media, column) if can_trim else ""
    if not button and _loses_small_text(visual) and visual.tokens:
        button = _suggest_larger_budget(layout_settings, visual, media, column)
    if not button and _loses_detail(visual):
        button = _suggest_region(visual, media)
    return button


def render_lineup_suggestion(layout_settings: LayoutSettings, visual: Visual) -> str:
    """Return a fix for one of several models that share a budget.

    At full detail it is a region, since a number could lower the detail of the others. So it is for a measured model,
    where the search for a budget would take seconds.
    """
    if layout_settings.budget and layout_settings.checkpoint.geometry.is_exact:
        return render_suggestions(layout_settings, visual, can_trim=False)
    if isinstance(visual.media, Picture) and visual.layout.has_known_crops and _loses_detail(visual):
        return _suggest_region(visual, visual.media)
    return ""


def render_clip_suggestion(visual: Visual) -> str:
    """Return a button for more frames if a clip has gaps, or else for full detail if that is what shrinks it.

    It triggers `pick` under the name "frames 0" or "budget 0".
    """
    frame_count = suggest_more_frames(visual)
    if frame_count:
        cost = f"{len(visual.layout.frames):,} are sent now"
        return _render_button(f'data-pick="frames 0" value="{frame_count}"', f"Use {frame_count:,} frames", cost)
    if visual.layout.frames and _loses_small_text(visual) and visual.layout.visual_tokens < visual.released_tokens:
        cost = plural(visual.released_tokens, "token")
        return _render_button('data-pick="budget 0" value="released"', "Use full detail", cost)
    return ""


def _loses_small_text(visual: Visual) -> bool:
    return compute_scale(visual) <= SMALL_TEXT_SCALE


def _loses_detail(visual: Visual) -> bool:
    return _loses_small_text(visual) or compute_unseen_share(visual.layout) > 0


def _suggest_trim(layout_settings: LayoutSettings, visual: Visual, picture: Picture, column: int) -> str:
    """Return a button that trims wide blank margins, if that would save tokens or detail."""
    content = trim_margins(picture)
    kept_share = content.area / picture.area
    if kept_share > _MAX_AREA_KEPT_BY_TRIM:
        return ""
    trimmed_visual = layout_settings.plan(content)
    saves_tokens = trimmed_visual.tokens < visual.tokens
    if not saves_tokens and not _loses_detail(visual):
        return ""
    blank_share = min(1 - kept_share, _MAX_BLANK_SHARE_SHOWN)
    label = f"Trim the margins ({blank_share:.0%} is blank)"
    return _render_button(f'data-pick="trim {column}" value="on"', label, describe_cost(trimmed_visual))


def _suggest_region(visual: Visual, picture: Picture) -> str:
    """Return a button that starts choosing a region, with the largest size that would not be scaled down or cropped."""
    left, top, right, bottom = picture.box
    seen_left, seen_top, seen_right, seen_bottom = visual.layout.seen
    canvas_width, canvas_height = visual.layout.canvas
    seen_width = (right - left) * (seen_right - seen_left) / canvas_width
    seen_height = (bottom - top) * (seen_bottom - seen_top) / canvas_height
    scale = compute_scale(visual)
    sharp_size = (math.ceil(seen_width * scale), math.ceil(seen_height * scale))
    cost = f"{format_cost(visual)}, sharp up to {format_size(sharp_size)} px"
    return _render_button("data-choose", "Choose a region", cost)


def _suggest_larger_budget(layout_settings: LayoutSettings, visual: Visual, picture: Picture, column: int) -> str:
    """Return a button for the smallest budget that keeps small text, if that fits the model and gains enough."""
    geometry = layout_settings.checkpoint.geometry
    budget = find_min_budget(geometry, picture, _TARGET_SCALE)
    larger_visual = layout_settings._replace(budget=budget).plan(picture)
    if not visual.tokens < larger_visual.tokens < geometry.context:
        return ""
    if compute_scale(larger_visual) <= compute_scale(visual) * _MIN_SCALE_GAIN:
        return ""
    is_full_detail = larger_visual.tokens == visual.released_tokens
    value, label = ("released", "Use full detail") if is_full_detail else (budget, f"Use a budget of {budget:,}")
    return _render_button(f'data-pick="budget {column}" value="{value}"', label, describe_cost(larger_visual))


def _render_button(attributes: str, label: str, cost: str) -> str:
    return f'<button type="button" class="plain" {attributes}>{label}<small>{cost}</small></button>'
