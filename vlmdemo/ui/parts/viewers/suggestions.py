"""What would save a picture's detail or its tokens, as buttons, each with its cost."""

import math

from vlmdemo.core.units import plural, show_size
from vlmdemo.families.layout import Visual
from vlmdemo.families.plan import find_min_budget
from vlmdemo.media import Picture
from vlmdemo.media.trim import trim_margins
from vlmdemo.ui.parts.viewers.viewers import LayoutSettings
from vlmdemo.views.detail import SMALL_TEXT_SCALE, compute_scale, show_scale

_MOST_KEPT_BY_TRIM = 0.75  # of the area, for trimming to be worth a mention


def render_suggestions(layout_settings: LayoutSettings, visual: Visual, can_trim: bool, column: int = 0) -> str:
    """The buttons pick `trim` and `budget` for the column, or have the card's viewer choose a region."""
    media, found = visual.media, []
    if not (isinstance(media, Picture) and visual.tokens):
        return ""
    if can_trim and (share := (content := trim_margins(media)).area / media.area) <= _MOST_KEPT_BY_TRIM:
        after = layout_settings.plan(content)
        if compute_scale(visual) <= SMALL_TEXT_SCALE or after.tokens < visual.tokens:
            label = f"Trim the margins ({min(1 - share, 0.99):.0%} is blank)"
            found.append(_button(f'data-pick="trim {column}" value="on"', label, _cost(after)))
    if compute_scale(visual) > SMALL_TEXT_SCALE:
        return "".join(found)
    left, top, right, bottom = media.box
    sharp = tuple(math.ceil(side * compute_scale(visual)) for side in (right - left, bottom - top))
    cost = f"{plural(visual.tokens, 'token')}, sharp up to {show_size(sharp)} px"
    found.append(_button("data-choose", "Choose a region", cost))
    geometry = layout_settings.checkpoint.geometry
    larger = layout_settings._replace(
        budget=(budget := find_min_budget(geometry, media, SMALL_TEXT_SCALE * 1.001))
    ).plan(media)
    if visual.tokens < larger.tokens < geometry.context and compute_scale(larger) > compute_scale(visual) * 1.05:
        found.append(_button(f'data-pick="budget {column}" value="{budget}"', f"Budget {budget:,}", _cost(larger)))
    return "".join(found)


def _cost(visual: Visual) -> str:
    return f"{plural(visual.tokens, 'token')}, {show_scale(visual)}"


def _button(attributes: str, label: str, cost: str) -> str:
    return f'<button type="button" class="plain" {attributes}>{label}<small>{cost}</small></button>'
