"""A closer look as the page shows it: where the model looked, and each answer with its cost."""

from html import escape

from vlmdemo.chat.exchange import Exchange
from vlmdemo.core.units import plural
from vlmdemo.engine.answer import Answer
from vlmdemo.families.plan import plan_without_tokens
from vlmdemo.ui.parts.viewers.viewers import LayoutSettings, render_viewer
from vlmdemo.views.scene import AnnotationShape, convert_box_to_points, make_layer, pick_colour

_LONGEST = 240


def render_closer_look(exchange: Exchange, cutting: LayoutSettings | None) -> str:
    """With `cutting`, the model can be asked again, and so a box can be moved."""
    if (closer := exchange.answer.closer) is None:
        start = None if exchange.answer.finish else exchange.closer_start
        return f"<ol>{_row('First look', start.first)}</ol>" if start else ""
    rows = [_row("First look", closer.answers[0], kept=not closer.kept)]
    boxes: list[AnnotationShape] = []
    for at, (answer, region) in enumerate(zip(closer.answers[1:], closer.regions, strict=True)):
        name = f'<i style="background:{pick_colour(at)}"></i>{"Your box" if closer.chosen else f"Closer look {at + 1}"}'
        rows.append(_row(name, answer, kept=closer.kept == at + 1))
        # Below 0, so that no mention in the answer takes it for its own mark.
        boxes.append(
            {
                "kind": "box",
                "points": convert_box_to_points(region.box),
                "colour": pick_colour(at),
                "label": str(at + 1),
                "mark": -1 - at,
            }
        )
    looked = make_layer("Where it looked", "box", pick_colour(0), boxes, marks=True)
    drawn = render_viewer(
        plan_without_tokens(closer.regions[0].whole),
        [looked],
        brief=True,
        layout_settings=cutting,
        movable=bool(cutting),
    )
    why = "" if closer.chosen else " The one kept is the surest, counting those that agree with it."
    way = "<span data-last> To look elsewhere, move a box or draw one.</span>" if cutting else ""
    where = f"It looked closer at <bdi>{escape(closer.input_name)}</bdi>."
    total = f"{where} {plural(closer.visual_tokens, 'visual token')} in all.{why}{way}"
    return f'{drawn}<div><ol>{"".join(rows)}</ol><p class="hint">{total}</p></div>'


def _row(name: str, answer: Answer, kept: bool = False) -> str:
    cost = plural(answer.started.visual_tokens if answer.started else 0, "visual token")
    text = " ".join(answer.text.split()) or "(no answer)"
    text = text if len(text) <= _LONGEST else text[:_LONGEST] + "…"
    return (
        f"<li{' class=kept' if kept else ''}><small>{name} · {cost}{' · <b>kept</b>' if kept else ''}</small>"
        f'<p dir="auto">{escape(text)}</p></li>'
    )
