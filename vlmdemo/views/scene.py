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
"""

from collections.abc import Iterable
from typing import Any

from vlmdemo.families.layout import Box, Grid, Visual

Shape = dict[str, Any]
Layer = dict[str, Any]
Scene = dict[str, Any]

# The lighter of Okabe and Ito's colours: told apart with any colour vision, and legible under black text.
PALETTE = ("#e69f00", "#56b4e9", "#f0e442", "#00b282", "#d683b1", "#f0743c")


def colour(number: int) -> str:
    return PALETTE[number % len(PALETTE)]


def layer(name: str, swatch: str, paint: str, shapes: Iterable[Shape], on: bool = True, **more: Any) -> Layer:
    """`swatch` is the kind of shape that the legend shows. A shape with no colour of its own takes `paint`."""
    return {"name": name, "swatch": swatch, "colour": paint, "on": on, "shapes": list(shapes), **more}


def scene(visual: Visual, layers: Iterable[Layer]) -> Scene:
    """The first layer is drawn first. Empty ones are left out."""
    layout = visual.layout
    drawn = {
        "name": visual.media.name,
        "size": visual.media.size,
        "canvas": layout.canvas,
        "groupTokens": layout.group_tokens,
        "layers": [each for each in layers if each["shapes"]],
    }
    if not layout.frames:
        return drawn
    return drawn | {
        "frames": layout.frames,
        "fps": layout.timeline.fps,
        "duration": layout.timeline.duration,
        "perGroup": layout.frames_per_group,
    }


def corners(box: Box) -> list[list[float]]:
    return [[round(value, 2) for value in corner] for corner in (box[:2], box[2:])]


def edges(grid: Grid) -> Shape:
    return {"xs": [round(x, 2) for x in grid.xs], "ys": [round(y, 2) for y in grid.ys]}
