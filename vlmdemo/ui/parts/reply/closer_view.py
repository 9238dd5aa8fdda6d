"""A closer look as the page shows it: the enlarged region, beside the answers from before and after.

In a closer look, the model first answers about the whole picture, then about a few regions of it, and one of those
answers is kept. The other regions, their places on the picture and the cost are folded away.
"""

import math
from functools import lru_cache
from html import escape

from vlmdemo.chat.exchange import Exchange
from vlmdemo.core.errors import UserError
from vlmdemo.core.units import plural
from vlmdemo.engine.answer import Answer, Closer
from vlmdemo.families.plan import plan_without_tokens
from vlmdemo.media import Media
from vlmdemo.media.trim import trim_margins
from vlmdemo.ui.parts.viewers.viewers import LayoutSettings, render_viewer
from vlmdemo.ui.server.urls import VIEW_SIDE, make_thumbnail_url
from vlmdemo.views.scene import AnnotationShape, convert_box_to_points, make_layer, pick_colour

_MAX_ANSWER_LENGTH = 240  # characters


def render_closer_look(exchange: Exchange, layout_settings: LayoutSettings | None) -> str:
    """Return the HTML of an answer's closer look, or "" if it has none.

    Pass `layout_settings` only if the model can be asked again, since the visitor can then move or draw a box.
    """
    closer = exchange.answer.closer
    if closer is None:
        if exchange.closer_start and not exchange.answer.finish:  # it is under way, so only the first look is known
            return f"<ol>{_render_look('First look', exchange.closer_start.first_answer)}</ol>"
        return ""

    shown_number = _choose_shown_look(closer)
    region = _trim_for_display(closer.regions[shown_number - 1])
    first_look = _render_look("First look", closer.answers[0], is_kept=closer.kept == 0)
    name = "Your box" if closer.chosen else "Closer look"
    closer_look = _render_look(name, closer.answers[shown_number], is_kept=closer.kept > 0)
    return (
        f'<div class="looks"><figure><img src="{make_thumbnail_url(region, VIEW_SIDE)}" alt="The enlarged region">'
        f"<figcaption>Enlarged from <bdi>{escape(closer.input_name)}</bdi></figcaption></figure>"
        f"<ol>{first_look}{closer_look}</ol></div>{_render_details(closer, layout_settings)}"
    )


def _choose_shown_look(closer: Closer) -> int:
    """Return the index in `closer.answers` of the region to enlarge.

    It is the smallest of those that gave the kept answer, since its print is the easiest to check. If none did, it is
    the smallest of all. A region that the visitor chose comes before those.
    """
    if closer.chosen:
        return closer.kept
    areas = {number: math.prod(region.size) for number, region in enumerate(closer.regions, 1)}
    kept_text = closer.answers[closer.kept].text
    agreeing_numbers = [number for number in areas if closer.answers[number].text == kept_text]
    return min(agreeing_numbers or areas, key=lambda number: areas[number])


@lru_cache(maxsize=32)  # A reply is rendered again for each of its tokens.
def _trim_for_display(region: Media) -> Media:
    """Return a region without its blank margins, so that its print can be shown larger."""
    try:
        return trim_margins(region)
    except UserError:  # The file can no longer be read, which must not hide the answers.
        return region


def _render_details(closer: Closer, layout_settings: LayoutSettings | None) -> str:
    """Return the fold that has the whole picture with its boxes, the answer for each box, and the cost."""
    items = []
    for index, answer in enumerate(closer.answers[1:]):
        swatch = f'<i style="background:{pick_colour(index)}"></i>'
        items.append(_render_look(f"{swatch}Box {index + 1}", answer, is_kept=closer.kept == index + 1))
    hint = f"All the looks took {plural(closer.visual_tokens, 'visual token')}."
    if not closer.chosen:  # the model found the regions, and the visitor did not draw one
        hint += " The one kept is the surest, counting those that agree with it."
    if layout_settings:
        hint += "<span data-last> To look elsewhere, move a box or draw one.</span>"
    viewer = _render_regions(closer, layout_settings)
    return (
        '<details><summary>Where it looked</summary><div class="places">'
        f'{viewer}<div><ol>{"".join(items)}</ol><p class="hint">{hint}</p></div></div></details>'
    )


def _render_regions(closer: Closer, layout_settings: LayoutSettings | None) -> str:
    """Return a viewer of the whole picture, with a numbered box for each region."""
    boxes: list[AnnotationShape] = [
        {
            "kind": "box",
            "points": convert_box_to_points(region.box),
            "colour": pick_colour(index),
            "label": str(index + 1),
            "mark": -1 - index,  # the answer's own marks count from 0, and must not be highlighted with these boxes
        }
        for index, region in enumerate(closer.regions)
    ]
    layer = make_layer("Where it looked", "box", pick_colour(0), boxes, marks=True)
    picture = plan_without_tokens(closer.regions[0].whole)
    is_movable = layout_settings is not None
    return render_viewer(picture, [layer], brief=True, layout_settings=layout_settings, movable=is_movable)


def _render_look(heading: str, answer: Answer, is_kept: bool = False) -> str:
    """Return a list item with the beginning of an answer. `heading` is HTML."""
    text = " ".join(answer.text.split()) or "(no answer)"
    if len(text) > _MAX_ANSWER_LENGTH:
        text = text[:_MAX_ANSWER_LENGTH] + "…"
    kept_class = " class=kept" if is_kept else ""
    kept_label = " · <b>kept</b>" if is_kept else ""
    return f'<li{kept_class}><small>{heading}{kept_label}</small><p dir="auto">{escape(text)}</p></li>'
