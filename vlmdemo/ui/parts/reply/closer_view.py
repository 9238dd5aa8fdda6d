"""A closer look as the page shows it: the enlarged region, beside the answers from before and after.

In a closer look, the model first answers about the whole picture, then about a few regions of it, and one of those
answers is kept. The other regions, their places on the picture and the cost are folded away.
"""

from html import escape

from vlmdemo.chat.exchange import Exchange
from vlmdemo.engine.answer import Answer, Closer
from vlmdemo.families.plan import plan_without_tokens
from vlmdemo.ui.parts.viewers.viewers import LayoutSettings, render_viewer
from vlmdemo.ui.server.urls import VIEW_SIDE, make_thumbnail_url
from vlmdemo.views.closer_look import build_regions_layer, choose_shown_look, describe_looks
from vlmdemo.views.framing import trim_for_display
from vlmdemo.views.scene import pick_colour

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

    shown_number = choose_shown_look(closer)
    region = trim_for_display(closer.regions[shown_number - 1])
    first_look = _render_look("First look", closer.answers[0], is_kept=closer.kept == 0)
    name = "Your box" if closer.chosen else "Closer look"
    closer_look = _render_look(name, closer.answers[shown_number], is_kept=closer.kept > 0)
    return (
        f'<div class="looks"><figure><img src="{make_thumbnail_url(region, VIEW_SIDE)}" alt="The enlarged region">'
        f"<figcaption>Enlarged from <bdi>{escape(closer.input_name)}</bdi></figcaption></figure>"
        f"<ol>{first_look}{closer_look}</ol></div>{_render_details(closer, layout_settings)}"
    )


def _render_details(closer: Closer, layout_settings: LayoutSettings | None) -> str:
    """Return the fold that has the whole picture with its boxes, the answer for each box, and the cost."""
    items = []
    for index, answer in enumerate(closer.answers[1:]):
        swatch = f'<i style="background:{pick_colour(index)}"></i>'
        items.append(_render_look(f"{swatch}Box {index + 1}", answer, is_kept=closer.kept == index + 1))
    hint = describe_looks(closer)
    if layout_settings:
        hint += "<span data-last> To look elsewhere, move a box or draw one.</span>"
    viewer = _render_regions(closer, layout_settings)
    return (
        '<details><summary>Where it looked</summary><div class="places">'
        f'{viewer}<div><ol>{"".join(items)}</ol><p class="hint">{hint}</p></div></div></details>'
    )


def _render_regions(closer: Closer, layout_settings: LayoutSettings | None) -> str:
    """Return a viewer of the whole picture, with a numbered box for each region."""
    layer = build_regions_layer(closer)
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
