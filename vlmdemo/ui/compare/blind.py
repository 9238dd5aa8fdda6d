"""An answer with nothing left that would give its model away.

That takes names, figures, tiles, reasoning, markup, bold and headings; the kind of its marks, which all become
points; and its pace, since no column is shown until all have answered.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from vlmdemo.chat.exchange import Exchange
from vlmdemo.evals.arena.masking import mask_names
from vlmdemo.families.marks import Mark
from vlmdemo.families.plan import plan_without_tokens
from vlmdemo.ui.parts.viewers.viewers import render_viewer
from vlmdemo.views.mark_layers import build_mark_layers
from vlmdemo.views.markdown import render_markdown

_LEFT_OVER = re.compile(
    r"</?(?:point|track|polygon|collection|think|hint|\|)[^>]*(?:>|\Z)|\{(?=[^{}]*_2d)[^{}]*+(?:\}|\Z)"
)


def blind_reply(exchange: Exchange, rivals: Sequence[Exchange]) -> dict[str, str]:
    """`rivals` are the answers of all columns."""
    if exchange.answer.finish == "error" or not exchange.answer.text:
        return {"error": "This column gave no answer. Reveal the columns to see why."}
    grounded = exchange.grounding_result
    text = mask_names(_LEFT_OVER.sub("", grounded.prose), rivals)
    points = [point for mark in exchange.marks for point in _as_points(mark, mask_names(mark.label, rivals))]
    viewers = (
        f"<figure>{render_viewer(plan_without_tokens(media), build_mark_layers(points, at), brief=True)}</figure>"
        for at, media in enumerate(exchange.request.media if exchange.request else ())
        if any(point.input == at for point in points)
    )
    notes = "" if exchange.answer.finish == "stop" else "<p>This answer was cut off.</p>"
    if exchange.error:  # whose words could name the model
        notes += "<p>The retry failed, so this is the earlier answer.</p>"
    return {"answer": render_markdown(text, styled=False), "viewers": "".join(viewers), "notes": notes}


def _as_points(mark: Mark, label: str) -> list[Mark]:
    if mark.kind == "track":
        sightings = zip(mark.points, mark.times, strict=True)
        return [Mark("point", (point,), label, mark.input, (time,)) for point, time in sightings]
    left, top, right, bottom = mark.bounds
    return [replace(mark, kind="point", label=label, points=((round((left + right) / 2), round((top + bottom) / 2)),))]
