"""Viewers whose pictures come from this server."""

from collections.abc import Iterable
from html import escape
from typing import Any

from vlmdemo.checkpoints import Checkpoint, short_name
from vlmdemo.families.layout import Visual
from vlmdemo.media import Clip
from vlmdemo.ui.server.addresses import FULL, SMALL, SQUARE, VIEW, received_source, source, video_source
from vlmdemo.views.detail import warnings
from vlmdemo.views.markup import viewer_tag
from vlmdemo.views.scene import Layer, scene
from vlmdemo.views.tile_layers import received_layer, tile_layers
from vlmdemo.views.token_layers import pruning_layer

_MOST_CROPS = 64  # listed; the viewer reaches the rest


def viewer(visual: Visual, layers: Iterable[Layer], link: str = "", brief: bool = False, **more: Any) -> str:
    media = visual.media
    view = source(media, VIEW)
    sources = {"input": view, "view": view, "full": source(media, FULL)}
    if isinstance(media, Clip):
        sources |= {"small": source(media, SMALL), "video": video_source(media)}
    return viewer_tag(scene(visual, layers) | sources | more, link, brief)


def tiles_viewer(checkpoint: Checkpoint, visual: Visual, kept: bytes | None = None, link: str = "") -> str:
    layout = visual.layout
    received = received_layer(layout, received_source(checkpoint, visual))
    layers = [received, pruning_layer(layout, kept), *tile_layers(layout)]
    return viewer(visual, layers, link, title=short_name(checkpoint.id))


def with_overview(visual: Visual, facts: str) -> str:
    """Some HTML, beside the global view if there is one, squashed to a square as the model gets it."""
    figures = (
        f'<figure><img src="{source(visual.media, SQUARE).format(0)}" alt="">'
        f"<figcaption>{number}: global view</figcaption></figure>"
        for number, crop in enumerate(visual.layout.crops, 1)
        if crop.overview and not visual.layout.frames
    )
    return f'<div class="beside"><div>{facts}</div>{"".join(figures)}</div>'


def crop_gallery(checkpoint: Checkpoint, visual: Visual) -> str:
    """Folded, so that the crops are neither built nor fetched until someone looks."""
    layout, address = visual.layout, received_source(checkpoint, visual)
    names = [f"{at}: global view" if crop.overview else str(at) for at, crop in enumerate(layout.crops, 1)]
    captions = [f"{time:.2f} s" for time in layout.times for _ in names] or names
    figures = "".join(
        f'<a href="{address.format(at)}" target="_blank" title="Open at full size">'
        f'<img loading="lazy" src="{address.format(at)}" alt="" style="aspect-ratio:{width}/{height}">{caption}</a>'
        for at, caption in enumerate(captions[:_MOST_CROPS])
        for width, height in [layout.crops[at % len(names)].pixels]
    )
    count = f"the first {_MOST_CROPS} of {len(captions):,}" if len(captions) > _MOST_CROPS else len(captions)
    summary = f"{'Frames' if layout.frames else 'Crops'} as the model gets them ({count})"
    return f'<details><summary>{summary}</summary><div class="gallery">{figures}</div></details>'


def remarks(visual: Visual) -> str:
    """The warnings, then the notes."""
    items = [f'<li class="warn">{warning}</li>' for warning in warnings(visual)]
    items += [f"<li>{escape(note.text)}</li>" for note in visual.notes]
    return f'<ul class="notes">{"".join(items)}</ul>'
