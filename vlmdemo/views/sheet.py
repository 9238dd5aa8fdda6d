"""One input with its layers as a single picture, to be saved."""

from collections.abc import Iterator, Sequence
from textwrap import wrap

from PIL import Image, ImageDraw

from vlmdemo.core.units import plural
from vlmdemo.families.geometry import pick_evenly
from vlmdemo.families.layout import Visual
from vlmdemo.media import Clip
from vlmdemo.views.detail import list_detail_warnings
from vlmdemo.views.fonts import legible
from vlmdemo.views.painting import badge, paint_scene, paint_scene_at_size
from vlmdemo.views.scene import Layer, Scene, build_scene
from vlmdemo.views.summary import describe_layout
from vlmdemo.views.tile_layers import build_tile_layers
from vlmdemo.views.token_layers import build_pruning_layer

_WIDTH, _GAP, _LINE = 1320, 16, 30
_MOST_FRAMES, _FRAME_WIDTH, _OVERVIEW_SIDE = 32, 316, 288


def paint_tiles_sheet(visual: Visual, title: str, kept: bytes | None = None) -> Image.Image:
    facts = " ".join(f"{name}: {value}." for name, value in describe_layout(visual).items())
    lines = [
        f"{title}: {plural(visual.tokens, 'visual token')}",
        facts,
        *map(str, (*visual.notes, *list_detail_warnings(visual))),
    ]
    return paint_sheet(visual, [build_pruning_layer(visual.layout, kept), *build_tile_layers(visual.layout)], lines)


def paint_sheet(
    visual: Visual, layers: Sequence[Layer], lines: Sequence[str], times: Sequence[float] = ()
) -> Image.Image:
    """A clip is shown at `times`, or else at its sampled frames; of very many, an even selection."""
    drawn = build_scene(visual, layers)
    lines = [part for line in lines for part in wrap(line, 115)]
    left, top, bottom, placed = _GAP, 2 * _GAP + _LINE * (len(lines) + 1), 0, []
    for view in _frames(visual, drawn, times) if visual.layout.frames else _views(visual, drawn, layers):
        if left + view.width > _WIDTH:
            left, top = _GAP, bottom + _GAP // 2
        placed.append((view, (left, top)))
        left, bottom = left + view.width + _GAP // 2, max(bottom, top + view.height)
    page = Image.new("RGB", (_WIDTH, bottom + _GAP), "white")
    draw = ImageDraw.Draw(page)
    for at, line in enumerate(lines):
        text, font = legible(line, 18 if at else 24)
        draw.text((_GAP, _GAP + at * _LINE), text, fill="black", font=font)
    _legend(page, drawn, _GAP + _LINE * len(lines))
    for view, corner in placed:
        page.paste(view, corner)
    return page


def _views(visual: Visual, drawn: Scene, layers: Sequence[Layer]) -> Iterator[Image.Image]:
    yield paint_scene(drawn, visual.media.whole.load())
    overviews = (number for number, crop in enumerate(visual.layout.crops, 1) if crop.overview)
    if grids := [layer | {"on": True} for layer in layers if layer.get("overview") and layer["shapes"]]:
        own = {"size": visual.media.size, "canvas": visual.layout.canvas, "layers": grids}
        view = paint_scene_at_size(own, visual.media.load(), (_OVERVIEW_SIDE, _OVERVIEW_SIDE))  # squashed, as it is fed
        badge(view, (0, _OVERVIEW_SIDE), f"{next(overviews)}: global view", "white", 14)
        yield view


def _frames(visual: Visual, drawn: Scene, times: Sequence[float]) -> Iterator[Image.Image]:
    clip, times = visual.media.whole, sorted(set(times)) or visual.layout.times
    assert isinstance(clip, Clip)
    shown = pick_evenly(times, _MOST_FRAMES)
    indices = [min(round(time * clip.timeline.fps), clip.timeline.count - 1) for time in shown]
    for time, frame in zip(shown, clip.frames(indices), strict=True):
        view = paint_scene(drawn, frame, _FRAME_WIDTH, time)
        layout = visual.layout
        paired = layout.frames_per_group > 1 and time in layout.times
        pair = f", pair {layout.times.index(time) // layout.frames_per_group + 1}" if paired else ""
        badge(view, (0, view.height), f"{time:.2f} s{pair}", "white", 16)
        yield view


def _swatch(layer: Layer) -> list[str]:
    colours = list(dict.fromkeys(shape.get("colour", layer["colour"]) for shape in layer["shapes"]))[:3]
    return [colours[at * len(colours) // 9] for at in range(9)]


def _legend(page: Image.Image, drawn: Scene, top: int) -> None:
    draw, left = ImageDraw.Draw(page, "RGBA"), float(_GAP)
    for layer in (layer for layer in drawn["layers"] if layer["on"] and layer["swatch"] != "labels"):
        colours = layer["ramp"] if layer["swatch"] == "ramp" else _swatch(layer)
        for at, colour in enumerate(colours):
            draw.rectangle((left + 2 * at, top + 4, left + 2 * at + 1, top + 22), colour)
        draw.rectangle((left, top + 4, left + 2 * len(colours), top + 22), outline="#555555")
        name, font = legible(layer["name"][:40], 17)
        draw.text((left + 2 * len(colours) + 8, top + 3), name, fill="black", font=font)
        left += 2 * len(colours) + font.getlength(name) + 32
