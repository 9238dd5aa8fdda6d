"""Viewers for the page, and the crops and remarks that go under them.

A viewer is the element that shows a picture or clip with layers over it, such as a model's tiles or an answer's marks.
`vlmdemo.views` builds the scene that it draws. This module adds the URLs at which this server offers its pictures.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from html import escape
from typing import Any, NamedTuple, Unpack

from vlmdemo.core.errors import UserError
from vlmdemo.core.notes import RELEASED_BUDGET_PHRASE, Note
from vlmdemo.core.units import plural
from vlmdemo.engine.answer import Started
from vlmdemo.engine.checkpoints import Checkpoint, resolve, short_name
from vlmdemo.families.grounding import has_clip
from vlmdemo.families.layout import Layout, Visual
from vlmdemo.families.plan import plan
from vlmdemo.media import Clip, Media, Picture, cut_region, parse_region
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
from vlmdemo.views.detail import compute_unseen_share, format_cost, format_scale, list_detail_warnings, list_losses
from vlmdemo.views.framing import find_print_box
from vlmdemo.views.scene import Layer, SceneSources, ViewerOptions, build_scene
from vlmdemo.views.tile_layers import build_received_layer, build_tile_layers
from vlmdemo.views.token_layers import build_pruning_layer
from vlmdemo.views.viewer_html import render_viewer_tag

_MAX_GALLERY_CROPS = 64  # the rest can still be seen in the viewer
_BASIS_HINTS = {
    "measured": "Measured by passing test pictures through the model’s own processor",
    "estimated": "Estimated by a rule that the model’s maker has published",
    "unknown": "How this model cuts a picture is not known",
}


class LayoutSettings(NamedTuple):
    """All that decides how a picture or clip is cut into crops and visual tokens."""

    checkpoint: Checkpoint
    budget: int | None  # None for the model's default
    pruning: float = 0.0
    frames: int | None = None
    # The inputs that a chosen region would be sent with. Beside any of them, a model may take a clip only as stills.
    other_inputs: tuple[Media, ...] = ()

    @classmethod
    def from_started(cls, started: Started | None) -> "LayoutSettings | None":
        """Return the settings that an answer ran with, or None if it has not started or its model cannot be found.

        This resolves the model, which may look into a folder. So call it only for a model that the visitor may run.
        """
        if started is None:
            return None
        try:
            checkpoint = resolve(started.model)
        except UserError:
            return None
        sent_inputs = tuple(visual.media for visual in started.visuals)
        return cls(checkpoint, started.budget, started.options.pruning, started.options.frames, sent_inputs)

    def plan(self, media: Media) -> Visual:
        """Return a picture or clip with the layout that these settings give it."""
        return self.plan_together([media])[0]

    def plan_together(self, media: Sequence[Media]) -> list[Visual]:
        """Return inputs with the layouts that they have in one request."""
        return plan(self.checkpoint.geometry, media, self.budget, self.pruning, frames=self.frames)


def make_media_key(media: Media) -> str:
    """Return the name by which the browser refers to a picture or clip when it sends a region of it."""
    return f"{media.digest[:16]}:{media.page or 0}"


def render_viewer(
    visual: Visual,
    layers: Iterable[Layer],
    link: str = "",
    brief: bool = False,
    layout_settings: LayoutSettings | None = None,
    **options: Unpack[ViewerOptions],
) -> str:
    """Return a viewer that draws these layers over an input.

    Viewers of one input with the same `link` zoom together. A `brief` one lacks the line about the hovered token.
    With `layout_settings`, the viewer can show how a region that the visitor chooses would be cut, and what it costs.
    """
    media = visual.media.whole  # a region is shown on the input that it was cut from
    view_url = make_picture_url_template(media, VIEW_SIDE)
    sources: SceneSources = {
        "input": view_url,  # only identifies the input, for linked viewers
        "view": view_url,
        "full": make_picture_url_template(media, FULL_SIDE),
        "key": make_media_key(media),
    }
    if isinstance(media, Clip):
        sources["small"] = make_picture_url_template(media, SMALL_SIDE)
        sources["video"] = make_video_url(media)
    if layout_settings:
        checkpoint, *other_settings = layout_settings
        preview_region = partial(_preview_region, layout_settings, media)
        sources["plan"] = make_json_url(preview_region, checkpoint.id, *other_settings, media)
    return render_viewer_tag(build_scene(visual, layers) | sources | options, link, brief)


def render_tiles_viewer(
    layout_settings: LayoutSettings,
    visual: Visual,
    pruning_mask: bytes | None = None,
    link: str = "",
    as_received: bool = False,
    fits_print: bool = False,
) -> str:
    """Return a viewer that shows how a model cuts an input into crops and tokens.

    `pruning_mask` says which tokens survived pruning, if that is known. With `as_received`, the viewer starts out
    showing the crops as the model gets them, and not the original. With `fits_print`, a document opens on its print.
    """
    checkpoint = layout_settings.checkpoint
    layout = visual.layout
    layers = [
        build_received_layer(layout, make_crop_url_template(checkpoint, visual), as_received),
        build_pruning_layer(layout, pruning_mask),
        *build_tile_layers(layout),
    ]
    options: ViewerOptions = {"title": short_name(checkpoint.id)}
    if is_document(visual.media):
        options["document"] = True
        if fits_print and not visual.media.region:
            options["content"] = find_print_box(visual.media)
    return render_viewer(visual, layers, link, layout_settings=layout_settings, **options)


def is_document(media: Media) -> bool:
    """Return whether an input is a page of a document, or a part of one."""
    return isinstance(media, Picture) and (media.scalable or media.page_count > 0)


def _preview_region(layout_settings: LayoutSettings, media: Media, query: Query) -> dict[str, Any]:
    """Return the scene and the cost of the region that a viewer asks about."""
    region = parse_region(query.get("region"), query.get("span"))
    # Pictures alone do not change how each other is sent, so a long document need not be laid out again.
    other_inputs = layout_settings.other_inputs if has_clip([media, *layout_settings.other_inputs]) else ()
    *others, visual = layout_settings.plan_together([*other_inputs, cut_region(media, region)])
    costs = []
    if visual.layout.frames:
        costs.append(plural(len(visual.layout.frames), "still" if visual.layout.stills else "frame"))
    costs.append(describe_cost(visual, "visual token"))
    tokens_before = sum(other.tokens for other in layout_settings.plan_together(other_inputs))
    added_tokens = sum(other.tokens for other in others) - tokens_before
    if added_tokens > 0:
        costs.append(f"and {added_tokens:,} more for the other inputs")
    crop_url = make_crop_url_template(layout_settings.checkpoint, visual)
    layers = [build_received_layer(visual.layout, crop_url), *build_tile_layers(visual.layout)]
    return {"scene": build_scene(visual, layers), "cost": ", ".join(costs)}


def describe_cost(visual: Visual, noun: str = "token") -> str:
    """Return what an input costs and what it loses, as far as those are known."""
    facts = [format_cost(visual, noun)]
    if visual.layout.has_known_crops:
        facts.append(format_scale(visual))
    unseen_share = compute_unseen_share(visual.layout)
    if unseen_share:
        facts.append(f"{unseen_share:.0%} cropped away")
    return ", ".join(facts)


def render_basis_label(layout: Layout) -> str:
    """Return the label of a layout that is measured, estimated or unknown. An exact one needs none."""
    if layout.basis == "exact":
        return ""
    return f'<span class="basis" title="{_BASIS_HINTS[layout.basis]}">{layout.basis}</span>'


def render_with_global_view(checkpoint: Checkpoint, visual: Visual, html: str) -> str:
    """Return some HTML with a picture's global view beside it, if the model gets one.

    The global view is the crop that holds the whole picture. It is shown in the shape in which the model gets it.
    """
    figures = []
    for number, crop in enumerate(visual.layout.crops, 1):
        if crop.overview and not visual.layout.frames:
            if visual.layout.basis == "exact":  # The families squash it to a square, which takes no processor.
                url = make_thumbnail_url(visual.media, SQUARE_SIDE)
            else:
                url = make_crop_url_template(checkpoint, visual).format(number - 1)
            image = f'<img loading="lazy" src="{url}" alt="">'
            figures.append(f"<figure>{image}<figcaption>{number}: global view</figcaption></figure>")
    return f'<div class="beside"><div>{html}</div>{"".join(figures)}</div>'


def render_crop_gallery(checkpoint: Checkpoint, visual: Visual) -> str:
    """Return an input's crops as the model gets them. Put them in a fold, and none is made until someone looks."""
    layout = visual.layout
    if not layout.crops:
        return ""
    url_template = make_crop_url_template(checkpoint, visual)
    captions = _list_crop_captions(layout)
    links = []
    for index, caption in enumerate(captions[:_MAX_GALLERY_CROPS]):
        url = url_template.format(index)
        width, height = layout.crops[index % len(layout.crops)].pixels  # each frame of a clip has the same crops
        image = f'<img loading="lazy" src="{url}" alt="" style="aspect-ratio:{width}/{height}">'
        links.append(f'<a href="{url}" target="_blank" title="Open at full size">{image}{caption}</a>')

    count = str(len(captions))
    if len(captions) > _MAX_GALLERY_CROPS:
        count = f"the first {_MAX_GALLERY_CROPS} of {len(captions):,}"
    subject = "Frames" if layout.frames else "Crops"
    heading = f"{subject} as the model gets them ({count})"
    if not layout.has_known_crops:
        heading = f"Frames as they are sent ({count})" if layout.frames else "The picture as it is sent"
    return f'<h4>{heading}</h4><div class="gallery">{"".join(links)}</div>'


def _list_crop_captions(layout: Layout) -> list[str]:
    """Return a caption for each crop: its number in a picture, or in a clip the time of its frame."""
    if layout.times:
        return [f"{time_s:.2f} s" for time_s in layout.times for _crop in layout.crops]
    return [f"{number}: global view" if crop.overview else str(number) for number, crop in enumerate(layout.crops, 1)]


def render_remarks(visual: Visual, buttons: str = "") -> str:
    """Return an input's gravest warning beside the HTML of `buttons`, over a fold with any other notes."""
    return render_warning(visual, buttons) + render_details(visual)


def render_warning(visual: Visual, buttons: str = "") -> str:
    """Return the one warning that matters most about an input, beside the HTML of the buttons that deal with it."""
    warning = _find_gravest_warning(visual)
    items = f'<li class="warn">{escape(_format_note(warning))}</li>' if warning else ""
    if buttons:
        items += f'<li class="cures">{buttons}</li>'
    return f'<ul class="notes gravest">{items}</ul>'


def render_details(visual: Visual, more_html: str = "") -> str:
    """Return a fold with the notes that `render_warning` leaves out and `more_html`, or "" if there is neither."""
    shown_warning = _find_gravest_warning(visual)
    notes = [note for note in (*list_detail_warnings(visual), *visual.notes) if note != shown_warning]
    if not (notes or more_html):
        return ""
    summary = plural(len(notes), "note")
    if more_html:
        summary = f"Details and {summary}" if notes else "Details"
    items = "".join(f"<li>{escape(_format_note(note))}</li>" for note in notes)
    return f'<details class="details"><summary>{summary}</summary><ul class="notes">{items}</ul>{more_html}</details>'


def _find_gravest_warning(visual: Visual) -> Note | None:
    """Return the gravest loss of detail or, failing that, a setting that could not be met."""
    unmet_settings = [note for note in visual.notes if note.kind == "settings"]
    return next(iter([*list_losses(visual), *unmet_settings]), None)


def _format_note(note: Note) -> str:
    """Return a note's text in the page's terms. Commands and saved files keep the name that `--budget` uses."""
    return note.text.replace(RELEASED_BUDGET_PHRASE, "full detail")
