"""Viewers whose pictures come from this server."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from html import escape
from typing import Any, NamedTuple, Unpack

from vlmdemo.core.errors import UserError
from vlmdemo.core.notes import Note
from vlmdemo.core.units import plural
from vlmdemo.engine.answer import Started
from vlmdemo.engine.checkpoints import Checkpoint, resolve, short_name
from vlmdemo.families.layout import Visual
from vlmdemo.families.plan import plan
from vlmdemo.media import Clip, Media, cut_region, parse_region
from vlmdemo.ui.server.urls import (
    FULL_SIDE,
    SMALL_SIDE,
    SQUARE_SIDE,
    VIEW_SIDE,
    Query,
    make_crop_url_template,
    make_json_url,
    make_picture_url_template,
    make_thumbnail_url,
    make_video_url,
)
from vlmdemo.views.detail import list_detail_warnings, show_scale
from vlmdemo.views.scene import Layer, SceneSources, ViewerOptions, build_scene
from vlmdemo.views.tile_layers import build_received_layer, build_tile_layers
from vlmdemo.views.token_layers import build_pruning_layer
from vlmdemo.views.viewer_html import render_viewer_tag

_MOST_CROPS = 64  # listed; the viewer reaches the rest


class LayoutSettings(NamedTuple):
    """How a region that is chosen in a viewer would be cut."""

    checkpoint: Checkpoint
    budget: int | None
    pruning: float = 0.0

    @classmethod
    def from_started(cls, started: Started | None) -> "LayoutSettings | None":
        """Only for a model that may be run here, since it is looked up."""
        with suppress(UserError):
            if started:
                return cls(resolve(started.model), started.budget, started.options.pruning)
        return None

    def plan(self, media: Media) -> Visual:
        return plan(self.checkpoint.geometry, [media], self.budget, self.pruning)[0]


def make_media_key(media: Media) -> str:
    """How the browser names a picture or clip."""
    return f"{media.digest[:16]}:{media.page or 0}"


def render_viewer(
    visual: Visual,
    layers: Iterable[Layer],
    link: str = "",
    brief: bool = False,
    layout_settings: LayoutSettings | None = None,
    **more: Unpack[ViewerOptions],
) -> str:
    media = visual.media.whole
    view = make_picture_url_template(media, VIEW_SIDE)
    sources: SceneSources = {
        "input": view,
        "view": view,
        "full": make_picture_url_template(media, FULL_SIDE),
        "key": make_media_key(media),
    }
    if isinstance(media, Clip):
        sources |= {"small": make_picture_url_template(media, SMALL_SIDE), "video": make_video_url(media)}
    if layout_settings:
        sources["plan"] = make_json_url(
            partial(_planned, layout_settings, media), layout_settings.checkpoint.id, layout_settings[1:], media
        )
    return render_viewer_tag(build_scene(visual, layers) | sources | more, link, brief)


def render_tiles_viewer(
    layout_settings: LayoutSettings,
    visual: Visual,
    kept: bytes | None = None,
    link: str = "",
    as_received: bool = False,
) -> str:
    layout, checkpoint = visual.layout, layout_settings.checkpoint
    received = build_received_layer(layout, make_crop_url_template(checkpoint, visual), as_received)
    layers = [received, build_pruning_layer(layout, kept), *build_tile_layers(layout)]
    return render_viewer(visual, layers, link, layout_settings=layout_settings, title=short_name(checkpoint.id))


def _planned(layout_settings: LayoutSettings, media: Media, query: Query) -> dict[str, Any]:
    visual = layout_settings.plan(cut_region(media, parse_region(query.get("region"), query.get("span"))))
    frames = [plural(len(visual.layout.frames), "frame")] if visual.layout.frames else []
    cost = ", ".join([*frames, *([plural(visual.tokens, "visual token")] if visual.tokens else []), show_scale(visual)])
    return {"scene": build_scene(visual, build_tile_layers(visual.layout)), "cost": cost}


def render_with_global_view(visual: Visual, facts: str) -> str:
    """Some HTML, beside the global view if there is one, squashed to a square as the model gets it."""
    figures = (
        f'<figure><img src="{make_thumbnail_url(visual.media, SQUARE_SIDE)}" alt="">'
        f"<figcaption>{number}: global view</figcaption></figure>"
        for number, crop in enumerate(visual.layout.crops, 1)
        if crop.overview and not visual.layout.frames
    )
    return f'<div class="beside"><div>{facts}</div>{"".join(figures)}</div>'


def render_crop_gallery(checkpoint: Checkpoint, visual: Visual) -> str:
    """Folded, so that the crops are neither built nor fetched until someone looks."""
    layout, address = visual.layout, make_crop_url_template(checkpoint, visual)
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


def show_note(note: Note) -> str:
    """Commands and saved files call the setting by its flag's name, which a visitor never sees."""
    return note.text.replace("the released setting", "the model’s default")


def render_remarks(visual: Visual, cures: str = "") -> str:
    """The warnings, what can be done about them, then the notes."""
    items = [f'<li class="warn">{warning}</li>' for warning in list_detail_warnings(visual)]
    items += [f'<li class="cures">{cures}</li>'] if cures else []
    items += [f"<li>{escape(show_note(note))}</li>" for note in visual.notes]
    return f'<ul class="notes">{"".join(items)}</ul>'
