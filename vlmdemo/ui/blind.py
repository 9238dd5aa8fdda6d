"""An answer with nothing left that would give its model away.

That takes names, figures, tiles, reasoning, markup, bold and headings; the kind of its marks, which all become
points; and its pace, since no column is shown until all have answered.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from vlmdemo.checkpoints import short_name
from vlmdemo.families.geometry import spread
from vlmdemo.families.layout import Layout, Visual
from vlmdemo.marks import Mark
from vlmdemo.media import Clip, Media
from vlmdemo.ui.thread import Entry
from vlmdemo.ui.viewers import viewer
from vlmdemo.views.mark_layers import mark_layers
from vlmdemo.views.markup import unstyled

_LEFT_OVER = re.compile(r"</?(?:point|track|polygon|collection|think|hint|\|)[^>]*(?:>|\Z)|\{[^{}]*_2d[^{}]*(?:\}|\Z)")
_FRAMES = 8


def blind_reply(entry: Entry, rivals: Sequence[Entry]) -> dict[str, str]:
    """`rivals` are the answers of all columns."""
    if entry.error or not entry.answer.text:
        return {"error": "This column gave no answer. Reveal the columns to see why."}
    grounded = entry.grounded
    text = _unnamed(_LEFT_OVER.sub("", grounded.prose), rivals)
    points = [point for mark in grounded.marks for point in _as_points(mark, _unnamed(mark.label, rivals))]
    viewers = (
        f"<figure>{viewer(_uncut(visual.media), mark_layers(points, at), brief=True)}</figure>"
        for at, visual in enumerate(entry.visuals)
        if any(point.input == at for point in points)
    )
    notes = "" if entry.answer.finish == "stop" else "<p>This answer was cut off.</p>"
    return {"answer": unstyled(text), "viewers": "".join(viewers), "notes": notes}


def _unnamed(text: str, rivals: Sequence[Entry]) -> str:
    """Models introduce themselves."""
    names = [re.escape(short_name(each.request.model)) for each in rivals if each.request]
    names += [rf"{name}(?:[\d-][\w.-]*\w|\d)?" for each in rivals if each.family for name in each.family.aliases]
    return re.sub(rf"(?<![A-Za-z])(?:{'|'.join(names)})(?![A-Za-z])", "[name]", text)


def _as_points(mark: Mark, label: str) -> list[Mark]:
    if mark.kind == "track":
        sightings = zip(mark.points, mark.times, strict=True)
        return [Mark("point", (point,), label, mark.input, (time,)) for point, time in sightings]
    left, top, right, bottom = mark.bounds
    return [replace(mark, kind="point", label=label, points=((round((left + right) / 2), round((top + bottom) / 2)),))]


def _uncut(media: Media) -> Visual:
    layout = Layout(media.size, media.size, (), (), 0)
    if isinstance(media, Clip):
        frames = sorted({round(at) for at in spread(0, media.timeline.count - 1, _FRAMES)})
        layout = replace(layout, frames=tuple(frames), timeline=media.timeline)
    return Visual(media, layout, 0)
