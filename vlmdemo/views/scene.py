"""Define the scene, which is the JSON that says what to draw over one picture or clip.

A scene is a stack of layers, and a layer is a list of shapes that the user switches on and off together. Coordinates
are in the pixels of the whole, upright original, and times are in seconds. The browser's viewer (`static/`) and Pillow
(`painting`) both draw a scene and decide nothing themselves. The scripts read these keys by name.

A *frame group* is a run of a clip's sampled frames that share their visual tokens. A picture is one frame group.
A *global view*, or `overview` in keys, is the whole picture squashed into one more crop, which some models add.
A *line width* is the unit of thickness. It grows with the size at which the scene is drawn.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NotRequired, TypedDict, Unpack

from vlmdemo.families.layout import Box, Grid, Visual
from vlmdemo.media import Media, Size

# These are the lighter of Okabe and Ito's colours. They can be told apart with any colour vision, and black text is
# legible on them.
PALETTE = ("#e69f00", "#56b4e9", "#f0e442", "#00b282", "#d683b1", "#f0743c")
NEUTRAL_COLOUR = "#8793a5"  # The legend shows this for a layer that has no colour to show.

Point = Sequence[float]  # x, y
TimeSpan = Sequence[float]  # start, end


class _ShapeOptions(TypedDict, total=False):
    """These are the keys that any shape may have."""

    colour: str  # Without it, the shape takes its layer's colour.
    span: TimeSpan  # The shape shows only from the start until just before the end.


class _LabelledShape(_ShapeOptions):
    points: Sequence[Point]
    label: str  # An empty label is not drawn.
    mark: NotRequired[int]  # The index of the answer's mark that this shape draws.


class AnnotationShape(_LabelledShape):
    """A labelled box, point or polygon. The points of a box are its top left and bottom right corners."""

    kind: Literal["box", "point", "polygon"]
    inset: NotRequired[float]  # Only a crop's box has it: how many line widths inside its corners it is drawn.


class TrackShape(_LabelledShape):
    """The path of a moving object. The trail so far is always drawn, but the dot at its head only within `span`."""

    kind: Literal["track"]
    times: Sequence[float]  # One for each point, ascending.


class AreaShape(_ShapeOptions):
    """A rectangle that is tinted (`area`), mostly covered (`shade`) or filled with diagonal lines (`hatch`)."""

    kind: Literal["area", "shade", "hatch"]
    points: Sequence[Point]  # The top left and bottom right corners.


class GridLines(TypedDict):
    """The positions of the vertical and horizontal lines of a grid, including its outer edges."""

    xs: Sequence[float]
    ys: Sequence[float]


class GridShape(GridLines, _ShapeOptions):
    """The lines between visual tokens."""

    kind: Literal["grid"]
    first: int  # The index of the grid's first token within its frame group.
    name: str  # What the viewer calls the grid when the pointer is over it. It may be empty.


class CellsShape(GridLines, _ShapeOptions):
    """A grid whose cells are filled with colours, such as a heat map."""

    kind: Literal["cells"]
    # There is a string for each frame group, with a base-36 digit for each cell, row by row. The digit is an index
    # into the layer's `ramp`.
    values: Sequence[str]


class PictureShape(_ShapeOptions):
    """A picture that is fetched and drawn in a rectangle. Only the browser draws it."""

    kind: Literal["picture"]
    points: Sequence[Point]  # The top left and bottom right corners.
    source: str  # A URL, whose `{}` is replaced by `offset + stride * n` for the scene's `frames[n]`.
    offset: int
    stride: int


class LabelsShape(_ShapeOptions):
    """The only shape of the "Labels" layer. It draws nothing, but `build_scene` would drop a layer with no shapes."""

    kind: Literal["labels"]
    points: NotRequired[Sequence[Point]]  # Always empty.


MarkShape = AnnotationShape | TrackShape
Shape = MarkShape | AreaShape | GridShape | CellsShape | PictureShape | LabelsShape
# The icon beside a layer's name in the legend.
Swatch = Literal["box", "point", "polygon", "track", "area", "hatch", "grid", "picture", "labels", "ramp"]


class LayerOptions(TypedDict, total=False):
    """These are the keys that only some layers have."""

    marks: bool  # The layer shows marks. They have thicker lines, and `build_scene` leaves their coordinates alone.
    count: int  # The number of marks, for the legend.
    weight: float  # The thickness of its lines, in line widths.
    layout: bool  # The layer shows crops or token grids, which fade over print and as the viewer zooms in.
    padding: bool  # The layer shows a processor's padding. If it is on, the drawing grows to hold it.
    overview: bool  # The layer shows the token grid of the global view.
    ramp: Sequence[str]  # The colours of a `CellsShape`, by digit.
    dropped: bool  # The layer's cells are 1 for the tokens that pruning dropped, and 0 for the rest.
    word: str  # The word of the answer whose attention the layer shows.
    hint: str  # The tooltip of its entry in the legend.


class Layer(LayerOptions):
    """Shapes that are switched on and off together, under one entry in the legend."""

    name: str
    swatch: Swatch
    colour: str
    on: bool  # Whether it shows before the user has touched its switch.
    shapes: Sequence[Shape]


class SceneRegion(TypedDict):
    """The part of the original that the model gets. What lies outside the box is dimmed."""

    box: Box | None
    span: TimeSpan | None


class SceneSources(TypedDict, total=False):
    """The URLs and ids that tie a scene to the server. The `{}` in a URL is replaced by a timeline index, or by 0."""

    input: str  # It identifies the picture or clip, so that linked viewers of the same one move together.
    view: str  # The URL of the picture at the size of a screen.
    full: str  # The URL of the picture at full size, for zooming in.
    key: str  # The name under which the browser sends a chosen region. Without it, no region can be chosen.
    small: str  # The URL of a clip's thumbnails.
    video: str  # The URL of a clip's file.
    plan: str  # The URL that answers with the layout and cost of a chosen region.


class ViewerOptions(TypedDict, total=False):
    """How the browser's viewer presents a scene."""

    title: str  # It is added to the caption of a downloaded picture.
    movable: bool  # The user can drag a box to choose another region.
    moment: float  # The time at which a clip opens.
    document: bool  # It is a document's page, so the layout's lines let the print show through.
    content: Box  # The part of a page that has its print, on which the viewer opens.


class Scene(SceneSources, ViewerOptions):
    """Everything that is drawn over one picture or clip."""

    name: str
    size: Size  # The size of the whole original.
    canvas: tuple[float, float]  # The size of the drawing, which exceeds `size` where the model pads the picture.
    origin: NotRequired[Point]  # The drawing's top left corner, if padding on the left or above moves it from 0, 0.
    region: NotRequired[SceneRegion]
    groupTokens: int  # The number of visual tokens in one frame group.
    layers: Sequence[Layer]  # The first is drawn first, so it lies at the bottom.
    # Only a clip has these.
    frames: NotRequired[Sequence[int]]  # The timeline indices of the frames that the model gets.
    fps: NotRequired[float]
    duration: NotRequired[float]
    perGroup: NotRequired[int]  # The number of frames in a frame group.


def pick_colour(index: int) -> str:
    """Return a colour of the palette, which starts again after its last one."""
    return PALETTE[index % len(PALETTE)]


def convert_box_to_points(box: Box) -> list[Point]:
    """Return the top left and bottom right corners of a box, as the points of a shape."""
    left, top, right, bottom = box
    return [_round_coordinates([left, top]), _round_coordinates([right, bottom])]


def convert_grid_to_lines(grid: Grid) -> GridLines:
    return {"xs": _round_coordinates(grid.xs), "ys": _round_coordinates(grid.ys)}


def make_layer(
    name: str, swatch: Swatch, colour: str, shapes: Iterable[Shape], on: bool = True, **options: Unpack[LayerOptions]
) -> Layer:
    return {"name": name, "swatch": swatch, "colour": colour, "on": on, "shapes": list(shapes), **options}


def build_scene(visual: Visual, layers: Iterable[Layer]) -> Scene:
    """Return the scene of an input, without the layers that are empty. A region is shown in its place in the whole."""
    media = visual.media
    layout = visual.layout
    filled_layers = [layer for layer in layers if layer["shapes"]]

    canvas: tuple[float, float] = layout.canvas
    if media.region:
        filled_layers = [_map_layer_to_whole(layer, media) for layer in filled_layers]
        whole_width, whole_height = media.whole.size
        padded_right, padded_bottom = _map_point_to_whole(layout.canvas, media)
        canvas = (max(whole_width, padded_right), max(whole_height, padded_bottom))

    left, top, right, bottom = _find_drawn_box(canvas, filled_layers)
    scene: Scene = {
        "name": media.name,
        "size": media.whole.size,
        "canvas": (round(right - left, 2), round(bottom - top, 2)),
        "groupTokens": layout.group_tokens,
        "layers": filled_layers,
    }
    if left or top:
        scene["origin"] = (left, top)
    if media.region:
        scene["region"] = {"box": media.region.box, "span": media.region.span}
    if layout.frames:
        scene["frames"] = layout.frames
        scene["fps"] = layout.timeline.fps
        scene["duration"] = layout.timeline.duration
        scene["perGroup"] = layout.frames_per_group
    return scene


def _find_drawn_box(canvas: tuple[float, float], layers: Sequence[Layer]) -> Box:
    """Return the smallest box that holds the canvas and any padding that is shown."""
    corners: list[Point] = [(0, 0), canvas]
    for layer in layers:
        if layer.get("padding") and layer["on"]:
            corners += [point for shape in layer["shapes"] if shape["kind"] == "hatch" for point in shape["points"]]
    xs, ys = zip(*corners, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def _map_layer_to_whole(layer: Layer, media: Media) -> Layer:
    """Return the layer in the whole original's pixels. A region's layout is in the region's own pixels."""
    if layer.get("marks"):
        return layer
    mapped = layer.copy()
    mapped["shapes"] = [_map_shape_to_whole(shape, media) for shape in layer["shapes"]]
    return mapped


def _map_shape_to_whole(shape: Shape, media: Media) -> Shape:
    mapped = shape.copy()
    if mapped["kind"] == "grid" or mapped["kind"] == "cells":
        mapped["xs"] = [_map_point_to_whole((x, 0), media)[0] for x in mapped["xs"]]
        mapped["ys"] = [_map_point_to_whole((0, y), media)[1] for y in mapped["ys"]]
    else:
        mapped["points"] = [_map_point_to_whole(point, media) for point in mapped.get("points", ())]
    return mapped


def _map_point_to_whole(point: Point, media: Media) -> Point:
    x, y = point
    return _round_coordinates(media.map_to_whole(x, y))


def _round_coordinates(coordinates: Iterable[float]) -> list[float]:
    return [round(coordinate, 2) for coordinate in coordinates]
