"""An answer with nothing left that would give its model away.

That takes names, figures, tiles, reasoning, markup and Markdown; the kind of its marks, which all become points; and
its pace, since no column is shown until all have answered.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from html import escape

from vlmdemo.catalog import RELEASES
from vlmdemo.checkpoints import short_name
from vlmdemo.families.geometry import spread
from vlmdemo.families.layout import Layout, Visual
from vlmdemo.marks import Mark
from vlmdemo.media import Clip, Media
from vlmdemo.ui.thread import Entry
from vlmdemo.ui.viewers import viewer
from vlmdemo.views.mark_layers import mark_layers
from vlmdemo.views.markup import plain_text

_MAKERS = (
    r"Alibaba( Cloud| Group)?|Tongyi|通义千问|阿里云|Ai2|Allen ?(AI|Institute( for A\w+)?)|Hugging ?Face|Perceptron"
)
_LEFT_OVER = re.compile(r"</?(?:point|track|polygon|collection|think|hint|\|)[^>]*(?:>|\Z)|\{[^{}]*_2d[^{}]*(?:\}|\Z)")
_FRAMES = 8


def blind_reply(entry: Entry, models: Sequence[str], shown: bool) -> dict[str, str]:
    if not shown:
        return {}
    if entry.error or not entry.answer.tokens:
        return {"error": "This column gave no answer. Reveal the columns to see why."}
    grounded = entry.grounded
    text = _unnamed(plain_text(_LEFT_OVER.sub("", grounded.prose)), models)
    points = [point for mark in grounded.marks for point in _as_points(mark)]
    viewers = (
        f"<figure>{viewer(_uncut(visual.media), mark_layers(points, at), brief=True)}</figure>"
        for at, visual in enumerate(entry.visuals)
        if any(point.input == at for point in points)
    )
    return {"answer": f'<p class="tokens">{escape(text)}</p>', "viewers": "".join(viewers)}


def _unnamed(text: str, models: Sequence[str]) -> str:
    """Models introduce themselves."""
    series = {re.split(r"[\d-]", short_name(release.id))[0] for release in RELEASES}
    names = [*map(re.escape, map(short_name, models)), *(rf"{name}(?:[\d-][\w.-]*\w|\d)?" for name in series), _MAKERS]
    return re.sub(rf"(?<![a-z])(?:{'|'.join(names)})(?![a-z])", "[name]", text, flags=re.IGNORECASE)


def _as_points(mark: Mark) -> list[Mark]:
    if mark.kind == "track":
        return [
            Mark("point", (point,), "", mark.input, (time,))
            for point, time in zip(mark.points, mark.times, strict=True)
        ]
    left, top, right, bottom = mark.bounds
    return [replace(mark, kind="point", label="", points=((round((left + right) / 2), round((top + bottom) / 2)),))]


def _uncut(media: Media) -> Visual:
    layout = Layout(media.size, media.size, (), (), 0)
    if isinstance(media, Clip):
        frames = sorted({round(at) for at in spread(0, media.timeline.count - 1, _FRAMES)})
        layout = replace(layout, frames=tuple(frames), timeline=media.timeline)
    return Visual(media, layout, 0)
