"""What is drawn over one input, as JSON: layers of shapes in the original's pixels.

The browser's viewer (`static/`) and Pillow (`painting`) both draw it, and decide nothing themselves.

| kind                | has                                                                          |
| grid                | `xs`, `ys`, `first` (its first token's number in the group, from 0), `name`  |
| box, point, polygon | `points`, `label`; a box may have an `inset`, in line widths                 |
| area, hatch         | `points`: two corners                                                        |
| track               | `points` and `times`; its trail is always drawn, its head only in its `span` |
| cells               | `xs`, `ys`, and `values`: for each group of frames, a base-36 digit a cell   |
| picture             | `points`, `source`, and its number as `offset` + `stride` × the frame        |
| labels              | nothing: its layer is the switch for the labels of marks                     |

A shape with a `span` shows only between those two times. One with a `mark` is that mark of the answer.
What lies outside the `box` of a scene's `region` is dimmed. A layer with `layout` fades as the viewer zooms in.
"""

from collections.abc import Iterable
from typing import Any

from vlmdemo.families.layout import Box, Grid, Visual
from vlmdemo.media import Media

Shape = dict[str, Any]
Layer = dict[str, Any]
Scene = dict[str, Any]

# The lighter of Okabe and Ito's colours: told apart with any colour vision, and legible under black text.
PALETTE = ("#e69f00", "#56b4e9", "#f0e442", "#00b282", "#d683b1", "#f0743c")


def pick_colour(number: int) -> str:
    return PALETTE[number % len(PALETTE)]


def make_layer(name: str, swatch: str, paint: str, shapes: Iterable[Shape], on: bool = True, **more: Any) -> Layer:
    """`swatch` is the kind of shape that the legend shows. A shape with no colour of its own takes `paint`."""
    return {"name": name, "swatch": swatch, "colour": paint, "on": on, "shapes": list(shapes), **more}


def build_scene(visual: Visual, layers: Iterable[Layer]) -> Scene:
    """The first layer is drawn first. Empty ones are left out. A region is shown in its place in the whole."""
    layout, media = visual.layout, visual.media
    layers = [each for each in layers if each["shapes"]]
    drawn: Scene = {"name": media.name, "size": media.whole.size, "canvas": layout.canvas}
    if media.region:
        drawn["canvas"] = tuple(map(max, media.whole.size, _in_whole(media, *layout.canvas)))
        drawn["region"] = {"box": media.region.box, "span": media.region.span}
        layers = [each if each.get("marks") else _placed(each, media) for each in layers]
    drawn |= {"groupTokens": layout.group_tokens, "layers": layers}
    if not layout.frames:
        return drawn
    return drawn | {
        "frames": layout.frames,
        "fps": layout.timeline.fps,
        "duration": layout.timeline.duration,
        "perGroup": layout.frames_per_group,
    }


def _placed(layer: Layer, media: Media) -> Layer:
    """From a region's own pixels, in which its layout is. Marks are in the whole's already."""

    def placed(shape: Shape) -> Shape:
        if "xs" not in shape:
            return shape | {"points": [_in_whole(media, *point) for point in shape.get("points", ())]}
        xs, ys = [_in_whole(media, x, 0)[0] for x in shape["xs"]], [_in_whole(media, 0, y)[1] for y in shape["ys"]]
        return shape | {"xs": xs, "ys": ys}

    return layer | {"shapes": list(map(placed, layer["shapes"]))}


def _in_whole(media: Media, x: float, y: float) -> list[float]:
    return [round(value, 2) for value in media.map_to_whole(x, y)]


def convert_box_to_points(box: Box) -> list[list[float]]:
    return [[round(value, 2) for value in corner] for corner in (box[:2], box[2:])]


def edges(grid: Grid) -> Shape:
    return {"xs": [round(x, 2) for x in grid.xs], "ys": [round(y, 2) for y in grid.ys]}
