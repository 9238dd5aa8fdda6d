"""A closer look as the page shows it: the regions where the model looked, and each answer with its cost.

In a closer look, the model first answers about the whole picture, then about a few regions of it, and one of those
answers is kept.
"""

from html import escape

from vlmdemo.chat.exchange import Exchange
from vlmdemo.core.units import plural
from vlmdemo.engine.answer import Answer, Closer
from vlmdemo.families.plan import plan_without_tokens
from vlmdemo.ui.parts.viewers.viewers import LayoutSettings, render_viewer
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

    viewer = _render_regions(closer, layout_settings)
    summary = (
        f"It looked closer at <bdi>{escape(closer.input_name)}</bdi>. "
        f"{plural(closer.visual_tokens, 'visual token')} in all."
    )
    if not closer.chosen:  # the model found the regions, and the visitor did not draw one
        summary += " The one kept is the surest, counting those that agree with it."
    if layout_settings:
        summary += "<span data-last> To look elsewhere, move a box or draw one.</span>"
    return f'{viewer}<div><ol>{_render_looks(closer)}</ol><p class="hint">{summary}</p></div>'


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


def _render_looks(closer: Closer) -> str:
    """Return a list item for the first answer, and one for that on each region."""
    first_answer, *region_answers = closer.answers
    items = [_render_look("First look", first_answer, is_kept=closer.kept == 0)]
    for number, answer in enumerate(region_answers, 1):
        swatch = f'<i style="background:{pick_colour(number - 1)}"></i>'
        name = "Your box" if closer.chosen else f"Closer look {number}"
        items.append(_render_look(swatch + name, answer, is_kept=closer.kept == number))
    return "".join(items)


def _render_look(heading: str, answer: Answer, is_kept: bool = False) -> str:
    """Return a list item with the beginning of an answer and its cost. `heading` is HTML."""
    cost = plural(answer.started.visual_tokens if answer.started else 0, "visual token")
    text = " ".join(answer.text.split()) or "(no answer)"
    if len(text) > _MAX_ANSWER_LENGTH:
        text = text[:_MAX_ANSWER_LENGTH] + "…"
    kept_class = " class=kept" if is_kept else ""
    kept_label = " · <b>kept</b>" if is_kept else ""
    return f'<li{kept_class}><small>{heading} · {cost}{kept_label}</small><p dir="auto">{escape(text)}</p></li>'
