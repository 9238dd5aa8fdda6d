"""Draw a scene with Pillow, as `static/paint.js` draws it in a browser.

A scene's coordinates are in the original's pixels, and a *position* is in the pixels of the picture being painted.
Thicknesses and distances are multiples of a *line width*, which grows with that picture.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from itertools import groupby, pairwise, product
from typing import assert_never

from PIL import Image, ImageDraw

from vlmdemo.families.layout import Box
from vlmdemo.media import Size
from vlmdemo.views.badges import Label, PrintFinder, Side, draw_badges
from vlmdemo.views.scene import (
    AnnotationShape,
    AreaShape,
    CellsShape,
    GridLines,
    GridShape,
    Layer,
    MarkShape,
    Point,
    Scene,
    Shape,
    TrackShape,
)

_MAX_HEIGHT_TO_WIDTH = 1.5
_MIN_BOLD_CELL_PX = 7  # A grid with smaller cells is drawn faintly, or its lines would hide the picture.
_MARK_WEIGHT = 1.4  # The thickness of a mark's outline, in line widths.
_FADING_OVER_PRINT = 0.75  # The share of their opacity that a layout's lines lose where they cross print.
_SLIVER_DIVISOR = 30  # Both sides of a painted picture are at least its maximum width divided by this.
_DIMMING_COLOUR = "#0f172a80"
_EDGE_COLOUR = "#000000a0"

Position = tuple[float, float]


def paint_scene(scene: Scene, image: Image.Image, width: int = 960, time: float = 0.0) -> Image.Image:
    """Return the picture with the layers that are switched on, scaled to at most this width.

    `image` is the whole picture, or a clip's frame at `time`, at any scale.
    """
    max_size = (width, round(width * _MAX_HEIGHT_TO_WIDTH))
    return paint_scene_at_size(scene, image, _scale_to_fit(scene["canvas"], max_size), time)


def paint_scene_at_size(scene: Scene, image: Image.Image, size: Size, time: float = 0.0) -> Image.Image:
    """Paint as `paint_scene` does, but stretch the scene's canvas to exactly this size."""
    painter = _Painter(scene, image, size, time)
    region = scene.get("region")
    if region and region["box"]:
        painter.dim_outside(region["box"])
    shown_layers = [layer for layer in scene["layers"] if layer["on"]]
    for is_layout, layers in groupby(shown_layers, key=lambda layer: layer.get("layout", False)):
        with painter.fade_over_print() if is_layout else nullcontext():
            for layer in layers:
                for shape in layer["shapes"]:
                    painter.draw_shape(shape, layer)
    labels_are_off = any(layer["swatch"] == "labels" and not layer["on"] for layer in scene["layers"])
    painter.draw_labels(only_crop_numbers=labels_are_off)
    return painter.picture


def _scale_to_fit(size: tuple[float, float], max_size: Size) -> Size:
    """Return the largest size of the same shape that fits. A sliver is thickened, so that there is something to see."""
    width, height = size
    max_width, max_height = max_size
    scale = min(max_width / width, max_height / height)
    min_side = max(1, min(max_size) // _SLIVER_DIVISOR)
    return max(min_side, round(width * scale)), max(min_side, round(height * scale))


def _find_frame_group(scene: Scene, time: float) -> int:
    """Return the index of the frame group that holds the sampled frame nearest to this time."""
    if "frames" not in scene:
        return 0
    distances = [abs(frame - time * scene["fps"]) for frame in scene["frames"]]
    nearest_frame = distances.index(min(distances))
    return nearest_frame // scene["perGroup"]


def _is_crop_box(shape: MarkShape) -> bool:
    return "inset" in shape


class _Painter:
    """Draws the shapes of one scene, at one time, onto `picture`.

    A colour is `#rrggbb`, and two more hexadecimal digits are appended to give it an opacity.
    """

    def __init__(self, scene: Scene, image: Image.Image, size: Size, time: float) -> None:
        width, height = size
        canvas_width, canvas_height = scene["canvas"]
        self._origin = scene.get("origin", (0, 0))
        self._scale_x = width / canvas_width
        self._scale_y = height / canvas_height
        self._line_width = max(2, width // 240)
        self._font_size = max(12, width // 48)
        self._time = time
        self._frame_group = _find_frame_group(scene, time)
        self._labels: list[Label] = []

        left, top, right, bottom = self._scale_corners([(0, 0), scene["size"]])
        image_size = (max(1, right - left), max(1, bottom - top))
        self._image = image
        self._image_box = (left, top, left + image_size[0], top + image_size[1])
        self.picture = Image.new("RGB", size, "white")
        self.picture.paste(image.resize(image_size, Image.Resampling.BICUBIC, reducing_gap=1.5), (left, top))
        self._draw = ImageDraw.Draw(self.picture, "RGBA")

    @cached_property
    def _print_finder(self) -> PrintFinder:
        return PrintFinder(self._image, self._image_box)

    @contextmanager
    def fade_over_print(self) -> Iterator[None]:
        """Let the picture's print show through whatever is drawn in the block."""
        underneath = self.picture.copy()
        yield
        mask = self._print_finder.make_mask(self.picture.size, round(255 * _FADING_OVER_PRINT))
        self.picture.paste(underneath, mask=mask)

    def dim_outside(self, box: Box) -> None:
        scaled_box = self._scale_corners([box[:2], box[2:]])
        inside = self.picture.crop(scaled_box)
        self._draw.rectangle((0, 0, *self.picture.size), fill=_DIMMING_COLOUR)
        self.picture.paste(inside, scaled_box)

    def draw_shape(self, shape: Shape, layer: Layer) -> None:
        """Draw a shape if it shows at this time. Its label is left for `draw_labels`."""
        if shape["kind"] != "track" and not self._is_within_span(shape):
            return
        colour = shape.get("colour", layer["colour"])
        match shape["kind"]:
            case "grid":
                self._draw_grid(shape, colour, layer)
            case "cells":
                self._draw_cells(shape, layer)
            case "area":
                self._draw.rectangle(self._scale_corners(shape["points"]), fill=colour + "38")
            case "shade":
                self._draw_shade(shape, colour)
            case "hatch":
                self._draw_hatch(shape, colour)
            case "box":
                self._draw_box(shape, colour, layer)
            case "polygon":
                self._draw_polygon(shape, colour, layer)
            case "point":
                self._draw_dot(shape, shape["points"][-1], colour, layer)
            case "track":
                self._draw_track(shape, colour, layer)
            case "labels":
                pass
            case "picture":
                raise ValueError("Only the browser can fetch and draw a picture shape.")
            case _:
                assert_never(shape)

    def draw_labels(self, only_crop_numbers: bool) -> None:
        """Draw the labels of the shapes so far. This comes last, so that no shape covers a label."""
        labels = [label for label in self._labels if label.side == "inside" or not only_crop_numbers]
        if labels:
            draw_badges(self.picture, labels, self._print_finder, self._font_size)

    def _draw_grid(self, shape: GridShape, colour: str, layer: Layer) -> None:
        xs, ys = self._scale_grid_lines(shape)
        cell_width = (xs[-1] - xs[0]) / (len(xs) - 1)
        cell_height = (ys[-1] - ys[0]) / (len(ys) - 1)
        if min(cell_width, cell_height) >= _MIN_BOLD_CELL_PX:
            dark_colour = "#00000038"
            light_colour = colour + "a0"
        else:
            dark_colour = "#00000014"
            light_colour = colour + "38"
        line_width = 2 * self._line_width if layer.get("overview") else self._line_width
        # A light line on a dark one shows on any background.
        self._draw_inner_lines(xs, ys, dark_colour, 0.8 * line_width)
        self._draw_inner_lines(xs, ys, light_colour, 0.4 * line_width)

    def _draw_inner_lines(self, xs: Sequence[int], ys: Sequence[int], colour: str, thickness: float) -> None:
        width = max(int(thickness), 1)
        for x in xs[1:-1]:
            self._draw.line((x, ys[0], x, ys[-1]), fill=colour, width=width)
        for y in ys[1:-1]:
            self._draw.line((xs[0], y, xs[-1], y), fill=colour, width=width)

    def _draw_cells(self, shape: CellsShape, layer: Layer) -> None:
        xs, ys = self._scale_grid_lines(shape)
        digits = shape["values"][self._frame_group]
        cells = product(pairwise(ys), pairwise(xs))
        for digit, ((top, bottom), (left, right)) in zip(digits, cells, strict=True):
            if left < right and top < bottom:
                self._draw.rectangle((left, top, right - 1, bottom - 1), fill=layer["ramp"][int(digit, 36)])

    def _draw_shade(self, shape: AreaShape, colour: str) -> None:
        left, top, right, bottom = self._scale_corners(shape["points"])
        if left < right and top < bottom:  # Pillow includes the last row and column, which the next strip has too.
            self._draw.rectangle((left, top, right - 1, bottom - 1), fill=colour + "b0")

    def _draw_hatch(self, shape: AreaShape, colour: str) -> None:
        """Fill a rectangle with the diagonal lines x + y = c, for evenly spaced values of c."""
        left, top, right, bottom = self._scale_corners(shape["points"])
        spacing = 5 * self._line_width
        # Pillow draws a wide diagonal too thick, so each is made of thin ones side by side.
        thin_line_count = round(0.7 * self._line_width * math.sqrt(2))
        for diagonal in range(left + top, right + bottom):
            if (diagonal + 1 + thin_line_count // 2) % spacing < thin_line_count:
                start_x = max(left, diagonal - bottom)
                end_x = min(right, diagonal - top)
                self._draw.line((start_x, diagonal - start_x, end_x, diagonal - end_x), fill=colour)

    def _draw_box(self, shape: AnnotationShape, colour: str, layer: Layer) -> None:
        outer_left, outer_top, outer_right, outer_bottom = self._scale_corners(shape["points"])
        inset = shape.get("inset", 0) * self._line_width
        left = outer_left + inset
        top = outer_top + inset
        right = max(left, outer_right - inset)
        bottom = max(top, outer_bottom - inset)
        corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
        is_crop = _is_crop_box(shape)
        self._draw_outline(corners, colour, layer, dark_edge=not is_crop)
        self._add_label(shape, (left, top, right, bottom), colour, "inside" if is_crop else "outside")

    def _draw_polygon(self, shape: AnnotationShape, colour: str, layer: Layer) -> None:
        corners = [self._scale_point(point) for point in shape["points"]]
        self._draw.polygon(corners, fill=colour + "30")
        self._draw_outline(corners, colour, layer)
        x, y = min(corners, key=lambda corner: corner[1])
        self._add_label(shape, (x, y, x, y), colour, "outside")  # At its highest corner.

    def _draw_dot(self, shape: MarkShape, point: Point, colour: str, layer: Layer) -> None:
        x, y = self._scale_point(point)
        # Pillow draws the outline inside the radius, so this is the browser's radius plus half of the outline.
        radius = 1.3 * self._compute_thickness(layer) + 1.55 * self._line_width
        self._draw.circle((x, y), radius, fill=colour, outline="black", width=round(0.7 * self._line_width))
        reach = radius + self._line_width
        self._add_label(shape, (x - reach, y - reach, x + reach, y + reach), colour, "beside")

    def _draw_track(self, shape: TrackShape, colour: str, layer: Layer) -> None:
        trail = self._find_trail(shape)
        if trail:
            self._draw_line([self._scale_point(point) for point in trail], colour, layer)
        if self._is_within_span(shape):
            head = trail[-1] if trail else shape["points"][0]
            self._draw_dot(shape, head, colour, layer)

    def _find_trail(self, track: TrackShape) -> list[Point]:
        """Return the points that a track has passed by this time, ending where its object is now."""
        points = track["points"]
        times = track["times"]
        passed_count = bisect_right(times, self._time)
        trail = list(points[:passed_count])
        if 0 < passed_count < len(times):
            last_time = times[passed_count - 1]
            fraction = (self._time - last_time) / (times[passed_count] - last_time)
            last_x, last_y = trail[-1]
            next_x, next_y = points[passed_count]
            trail.append((last_x + (next_x - last_x) * fraction, last_y + (next_y - last_y) * fraction))
        return trail

    def _draw_outline(self, corners: Sequence[Position], colour: str, layer: Layer, dark_edge: bool = True) -> None:
        # The line goes on to the second corner again, so that Pillow draws a joint at the first one too.
        self._draw_line([*corners, *corners[:2]], colour, layer, dark_edge)

    def _draw_line(self, positions: Sequence[Position], colour: str, layer: Layer, dark_edge: bool = True) -> None:
        """Draw a line through the positions. A dark edge keeps a light colour visible on any picture."""
        thickness = self._compute_thickness(layer)
        if dark_edge:
            self._draw.line(positions, fill=_EDGE_COLOUR, width=round(1.7 * thickness), joint="curve")
        self._draw.line(positions, fill=colour, width=round(thickness), joint="curve")

    def _add_label(self, shape: MarkShape, box: Box, colour: str, side: Side) -> None:
        if shape["label"]:
            self._labels.append(Label(shape["label"], colour, box, side))

    def _is_within_span(self, shape: Shape) -> bool:
        if "span" not in shape:
            return True
        start, end = shape["span"]
        return start <= self._time < end

    def _compute_thickness(self, layer: Layer) -> float:
        default_weight = _MARK_WEIGHT if layer.get("marks") else 1
        return self._line_width * layer.get("weight", default_weight)

    def _scale_point(self, point: Point) -> tuple[int, int]:
        x, y = point
        origin_x, origin_y = self._origin
        return round((x - origin_x) * self._scale_x), round((y - origin_y) * self._scale_y)

    def _scale_corners(self, corners: Sequence[Point]) -> tuple[int, int, int, int]:
        """Return the left, top, right and bottom of a rectangle in the painted picture."""
        top_left, bottom_right = corners
        return *self._scale_point(top_left), *self._scale_point(bottom_right)

    def _scale_grid_lines(self, grid: GridLines) -> tuple[list[int], list[int]]:
        xs = [self._scale_point((x, 0))[0] for x in grid["xs"]]
        ys = [self._scale_point((0, y))[1] for y in grid["ys"]]
        return xs, ys
