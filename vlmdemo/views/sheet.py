"""Paint a sheet: one input with its layers, as a single picture that can be saved.

From the top, a sheet has a title, further lines of text, a legend, and rows of panels. A panel is the painted
picture, its global view, or one frame of a clip.
"""

from collections.abc import Iterator, Sequence
from textwrap import wrap

from PIL import Image, ImageDraw

from vlmdemo.families.geometry import pick_evenly
from vlmdemo.families.layout import Crop, Layout, Visual
from vlmdemo.media import Clip
from vlmdemo.views.detail import format_cost, list_detail_warnings
from vlmdemo.views.fonts import choose_font
from vlmdemo.views.painting import paint_scene, paint_scene_at_size
from vlmdemo.views.scene import Layer, Scene, build_scene
from vlmdemo.views.summary import describe_layout
from vlmdemo.views.tile_layers import build_padding_layer, build_tile_layers
from vlmdemo.views.token_layers import build_pruning_layer

_MAX_FRAMES = 32
_MAX_LINE_CHARS = 115
_MAX_LEGEND_NAME_CHARS = 40
_MAX_SWATCH_COLOURS = 3
_SWATCH_STRIPES = 9

# These are in pixels.
_SHEET_WIDTH = 1320
_MARGIN = 16
_PANEL_GAP = 8
_LINE_HEIGHT = 30
_FRAME_WIDTH = 316  # Four frames fill a row.
_GLOBAL_VIEW_SIDE = 288
_STRIPE_WIDTH = 2
_TITLE_FONT_SIZE = 24
_TEXT_FONT_SIZE = 18
_LEGEND_FONT_SIZE = 17
_CAPTION_FONT_SIZE = 16
_CAPTION_HEIGHT = 22


def paint_tiles_sheet(visual: Visual, title: str, pruning_mask: bytes | None = None) -> Image.Image:
    """Return a sheet that shows how a model cuts an input. `pruning_mask` is as for `build_pruning_layer`."""
    heading = f"{title}: {format_cost(visual, 'visual token')}"
    facts = " ".join(f"{name}: {value}." for name, value in describe_layout(visual).items())
    notes = [str(note) for note in (*visual.notes, *list_detail_warnings(visual))]
    layers = [build_pruning_layer(visual.layout, pruning_mask), *build_tile_layers(visual.layout)]
    return paint_sheet(visual, layers, [heading, facts, *notes])


def paint_sheet(
    visual: Visual, layers: Sequence[Layer], lines: Sequence[str], times: Sequence[float] = ()
) -> Image.Image:
    """Return a sheet with these layers under these lines of text, of which the first is the title.

    A clip is shown at `times`, or else at its sampled frames. If those are very many, an even selection is shown.
    """
    scene = build_scene(visual, layers)
    if visual.layout.frames:
        panels = list(_paint_frame_panels(visual, scene, times))
    else:
        panels = list(_paint_picture_panels(visual, scene, layers))

    wrapped_lines = [part for line in lines for part in wrap(line, _MAX_LINE_CHARS)]
    legend_top = _MARGIN + _LINE_HEIGHT * len(wrapped_lines)
    corners, panels_bottom = _arrange_in_rows(panels, top=legend_top + _LINE_HEIGHT + _MARGIN)

    sheet = Image.new("RGB", (_SHEET_WIDTH, panels_bottom + _MARGIN), "white")
    _draw_text_lines(sheet, wrapped_lines)
    _draw_legend(sheet, scene, legend_top)
    for panel, corner in zip(panels, corners, strict=True):
        sheet.paste(panel, corner)
    return sheet


def _paint_picture_panels(visual: Visual, scene: Scene, layers: Sequence[Layer]) -> Iterator[Image.Image]:
    """Yield the painted picture, and then its global view, if it has one and the layers are those of its tiles."""
    yield paint_scene(scene, visual.media.whole.load())

    overview_layers = [layer.copy() for layer in layers if layer.get("overview")]
    for layer in overview_layers:
        layer["on"] = True
    for number, crop in enumerate(visual.layout.crops, 1):
        if crop.overview and overview_layers:
            panel = _paint_global_view(visual, crop, overview_layers)
            yield _add_caption(panel, f"{number}: global view")


def _paint_global_view(visual: Visual, crop: Crop, grid_layers: Sequence[Layer]) -> Image.Image:
    """Return the global view in the shape in which the model gets it, with its padding and its token grid."""
    left, top, right, bottom = crop.box
    # The global view of a region shows only that region, so this scene stays in the region's own pixels.
    scene: Scene = {
        "name": visual.media.name,
        "size": visual.media.size,
        "origin": (left, top),
        "canvas": (right - left, bottom - top),
        "groupTokens": visual.layout.group_tokens,
        "layers": [build_padding_layer(visual.layout, [crop]), *grid_layers],
    }
    width, height = (max(1, round(side * _GLOBAL_VIEW_SIDE / max(crop.pixels))) for side in crop.pixels)
    return paint_scene_at_size(scene, visual.media.load(), (width, height))


def _paint_frame_panels(visual: Visual, scene: Scene, times: Sequence[float]) -> Iterator[Image.Image]:
    clip = visual.media.whole
    assert isinstance(clip, Clip)
    wanted_times = sorted(set(times)) if times else visual.layout.times
    shown_times = pick_evenly(wanted_times, _MAX_FRAMES)
    last_index = clip.timeline.count - 1
    indices = [min(round(time * clip.timeline.fps), last_index) for time in shown_times]
    for time, frame in zip(shown_times, clip.load_frames(indices), strict=True):
        panel = paint_scene(scene, frame, _FRAME_WIDTH, time)
        yield _add_caption(panel, _format_frame_caption(visual.layout, time))


def _add_caption(panel: Image.Image, caption: str) -> Image.Image:
    """Return the panel with a line of text under it."""
    text, font = choose_font(caption, _CAPTION_FONT_SIZE)
    width = max(panel.width, round(font.getlength(text)))
    captioned = Image.new("RGB", (width, panel.height + _CAPTION_HEIGHT), "white")
    captioned.paste(panel)
    ImageDraw.Draw(captioned).text((0, panel.height + 2), text, fill="black", font=font)
    return captioned


def _format_frame_caption(layout: Layout, time: float) -> str:
    """Return a frame's time and, if the model takes frames in pairs and this is one of them, its pair's number."""
    if layout.frames_per_group > 1 and time in layout.times:
        pair_number = layout.times.index(time) // layout.frames_per_group + 1
        return f"{time:.2f} s, pair {pair_number}"
    return f"{time:.2f} s"


def _arrange_in_rows(panels: Sequence[Image.Image], top: int) -> tuple[list[tuple[int, int]], int]:
    """Return the top left corner of each panel, and the bottom of the last row."""
    corners = []
    left = _MARGIN
    bottom = 0
    for panel in panels:
        if left + panel.width > _SHEET_WIDTH:
            left = _MARGIN
            top = bottom + _PANEL_GAP
        corners.append((left, top))
        left += panel.width + _PANEL_GAP
        bottom = max(bottom, top + panel.height)
    return corners, bottom


def _draw_text_lines(sheet: Image.Image, lines: Sequence[str]) -> None:
    draw = ImageDraw.Draw(sheet)
    for index, line in enumerate(lines):
        font_size = _TITLE_FONT_SIZE if index == 0 else _TEXT_FONT_SIZE
        text, font = choose_font(line, font_size)
        draw.text((_MARGIN, _MARGIN + index * _LINE_HEIGHT), text, fill="black", font=font)


def _draw_legend(sheet: Image.Image, scene: Scene, top: int) -> None:
    """Draw a swatch of vertical stripes and a name for each layer that is switched on, in one row."""
    draw = ImageDraw.Draw(sheet, "RGBA")
    swatch_top = top + 4
    swatch_bottom = top + 22
    left: float = _MARGIN
    for layer in scene["layers"]:
        if not layer["on"] or layer["swatch"] == "labels":
            continue
        stripe_colours = _choose_stripe_colours(layer)
        for index, colour in enumerate(stripe_colours):
            stripe_left = left + _STRIPE_WIDTH * index
            draw.rectangle((stripe_left, swatch_top, stripe_left + _STRIPE_WIDTH - 1, swatch_bottom), fill=colour)
        swatch_width = _STRIPE_WIDTH * len(stripe_colours)
        draw.rectangle((left, swatch_top, left + swatch_width, swatch_bottom), outline="#555555")
        name, font = choose_font(layer["name"][:_MAX_LEGEND_NAME_CHARS], _LEGEND_FONT_SIZE)
        draw.text((left + swatch_width + 8, top + 3), name, fill="black", font=font)
        left += swatch_width + font.getlength(name) + 32


def _choose_stripe_colours(layer: Layer) -> Sequence[str]:
    """Return a heat map's whole ramp, or else the first few colours of the layer's shapes in equal parts."""
    if layer["swatch"] == "ramp":
        return layer["ramp"]
    shape_colours = [shape.get("colour", layer["colour"]) for shape in layer["shapes"]]
    colours = list(dict.fromkeys(shape_colours))[:_MAX_SWATCH_COLOURS]
    return [colours[stripe * len(colours) // _SWATCH_STRIPES] for stripe in range(_SWATCH_STRIPES)]
