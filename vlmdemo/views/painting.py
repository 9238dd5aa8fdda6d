"""A scene drawn with Pillow, as the viewer draws it in a browser."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise, product

from PIL import Image, ImageDraw

from vlmdemo.families.layout import Box
from vlmdemo.media import Size
from vlmdemo.views.fonts import legible
from vlmdemo.views.scene import Layer, Scene, Shape

_FINEST_CELL = 7  # pixels; denser token lines would hide the picture
_TALLEST = 1.5  # times the width
_LONGEST_LABEL = 40

Spot = tuple[float, float]


def paint_scene(scene: Scene, image: Image.Image, width: int = 960, time: float = 0.0) -> Image.Image:
    """The layers that are on. `image` is the picture, or the frame at `time`, at any scale."""
    return paint_scene_at_size(scene, image, _fit(scene["canvas"], (width, round(width * _TALLEST))), time)


def paint_scene_at_size(scene: Scene, image: Image.Image, size: Size, time: float = 0.0) -> Image.Image:
    painter = _Painter(scene, image, size, time)
    if box := scene.get("region", {}).get("box"):
        painter.dim_around(box)
    for layer in (each for each in scene["layers"] if each["on"]):
        for shape in layer["shapes"]:
            if shape["kind"] == "track" or (painter.shows(shape) and shape["kind"] != "labels"):
                getattr(painter, shape["kind"])(shape, shape.get("colour", layer["colour"]), layer)
    unlabelled = any(layer["swatch"] == "labels" and not layer["on"] for layer in scene["layers"])
    for spot, shape, colour, flip in painter.badges:
        if not (unlabelled and "inset" not in shape):
            badge(painter.view, spot, shape["label"], colour, max(12, size[0] // 48), flip)
    return painter.view


def badge(view: Image.Image, corner: Spot, text: str, colour: str, height: int, flip: float = 0) -> None:
    """With `flip`, a badge that has no room on the right ends that far left of `corner`."""
    text, font = legible(text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 3] + "...", height)
    draw, (left, top) = ImageDraw.Draw(view), corner
    width, tall = font.getlength(text) + height * 0.7, height * 1.35
    if flip and left + width > view.width:
        left -= flip + width
    left, top = max(0, min(left, view.width - width)), max(0, min(top, view.height - tall))
    draw.rectangle((left, top, left + width, top + tall), fill=colour)
    draw.text((left + width / 2, top + tall / 2), text, fill="black", font=font, anchor="mm")


def _fit(size: Size, room: Size) -> Size:
    """Scale to fill the room. A sliver is thickened, so that there is something to see."""
    scale, thinnest = min(room[0] / size[0], room[1] / size[1]), max(1, min(room) // 30)
    return max(thinnest, round(size[0] * scale)), max(thinnest, round(size[1] * scale))


class _Painter:
    """Has a method for each kind of shape."""

    def __init__(self, scene: Scene, image: Image.Image, size: Size, time: float) -> None:
        self.across, self.down = size[0] / scene["canvas"][0], size[1] / scene["canvas"][1]
        width, height = self.spot(scene["size"])
        self.view = Image.new("RGB", size, "white")
        self.view.paste(image.resize((max(1, width), max(1, height)), Image.Resampling.BICUBIC, reducing_gap=1.5))
        self.draw, self.line = ImageDraw.Draw(self.view, "RGBA"), max(2, size[0] // 240)
        self.badges: list[tuple[Spot, Shape, str, float]] = []  # drawn last, over everything
        frames = scene.get("frames", [0])
        nearest = min(range(len(frames)), key=lambda at: abs(frames[at] - time * scene.get("fps", 1)))
        self.time, self.group = time, nearest // scene.get("perGroup", 1)

    def spot(self, point: Spot) -> tuple[int, int]:
        return round(point[0] * self.across), round(point[1] * self.down)

    def shows(self, shape: Shape) -> bool:
        return "span" not in shape or shape["span"][0] <= self.time < shape["span"][1]

    def dim_around(self, box: Box) -> None:
        inside = self.view.crop(place := (*self.spot(box[:2]), *self.spot(box[2:])))
        self.draw.rectangle((0, 0, *self.view.size), "#0f172a80")
        self.view.paste(inside, place)

    def grid(self, shape: Shape, colour: str, layer: Layer) -> None:
        xs, ys = self._edges(shape)
        strong = min((xs[-1] - xs[0]) / (len(xs) - 1), (ys[-1] - ys[0]) / (len(ys) - 1)) >= _FINEST_CELL
        # A light line on a dark one shows on any background.
        for width, ink in ((0.8, "#00000038" if strong else "#00000014"), (0.4, colour + ("a0" if strong else "38"))):
            width = max(int(width * self.line * (2 if shape["name"] == "global view" else 1)), 1)
            for x in xs[1:-1]:
                self.draw.line((x, ys[0], x, ys[-1]), ink, width)
            for y in ys[1:-1]:
                self.draw.line((xs[0], y, xs[-1], y), ink, width)

    def cells(self, shape: Shape, colour: str, layer: Layer) -> None:
        xs, ys = self._edges(shape)
        places = product(pairwise(ys), pairwise(xs))
        for digit, ((top, bottom), (left, right)) in zip(shape["values"][self.group], places, strict=True):
            if left < right and top < bottom:
                self.draw.rectangle((left, top, right - 1, bottom - 1), layer["ramp"][int(digit, 36)])

    def area(self, shape: Shape, colour: str, layer: Layer) -> None:
        self.draw.rectangle(list(map(self.spot, shape["points"])), colour + "38")

    def hatch(self, shape: Shape, colour: str, layer: Layer) -> None:
        (left, top), (right, bottom) = map(self.spot, shape["points"])
        step = 5 * self.line
        for total in range((left + top) // step * step + step, right + bottom, step):  # the lines x + y = total
            start, end = max(left, total - bottom), min(right, total - top)
            self.draw.line((start, total - start, end, total - end), colour, round(0.7 * self.line))

    def box(self, shape: Shape, colour: str, layer: Layer) -> None:
        (left, top), (right, bottom) = map(self.spot, shape["points"])
        inset = shape.get("inset", 0) * self.line
        left, top = left + inset, top + inset
        right, bottom = max(left, right - inset), max(top, bottom - inset)
        corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
        self._stroke([*corners, *corners[:2]], colour, layer, edged=not inset)
        self._label(shape, (left, top if inset else top - 6.5 * self.line), colour)

    def polygon(self, shape: Shape, colour: str, layer: Layer) -> None:
        spots = list(map(self.spot, shape["points"]))
        self.draw.polygon(spots, colour + "30")
        self._stroke([*spots, *spots[:2]], colour, layer)
        self._label(shape, min(spots, key=lambda spot: spot[1]), colour)

    def point(self, shape: Shape, colour: str, layer: Layer) -> None:
        (x, y), radius = self.spot(shape["points"][-1]), 1.3 * self._width(layer) + 1.55 * self.line
        self.draw.circle((x, y), radius, colour, "black", round(0.7 * self.line))
        self._label(shape, (x + 1.5 * radius, y - 1.3 * radius), colour, 3 * radius)

    def track(self, shape: Shape, colour: str, layer: Layer) -> None:
        points, times = shape["points"], shape["times"]
        passed = list(points[: (following := bisect_right(times, self.time))])
        if 0 < following < len(times):  # it ends where its object is now
            part = (self.time - times[following - 1]) / (times[following] - times[following - 1])
            passed.append([a + (b - a) * part for a, b in zip(passed[-1], points[following], strict=True)])
        self._stroke(list(map(self.spot, passed)), colour, layer)
        if self.shows(shape):
            self.point(shape | {"points": passed or shape["points"][:1]}, colour, layer)

    def _width(self, layer: Layer) -> float:
        return self.line * layer.get("weight", 1.4 if layer.get("marks") else 1)

    def _stroke(self, spots: Sequence[Spot], colour: str, layer: Layer, edged: bool = True) -> None:
        """A dark edge keeps a light colour visible on any picture."""
        if edged:
            self.draw.line(spots, "#000000a0", round(1.7 * self._width(layer)), "curve")
        self.draw.line(spots, colour, round(self._width(layer)), "curve")

    def _edges(self, shape: Shape) -> tuple[list[int], list[int]]:
        return [round(x * self.across) for x in shape["xs"]], [round(y * self.down) for y in shape["ys"]]

    def _label(self, shape: Shape, spot: Spot, colour: str, flip: float = 0) -> None:
        if shape["label"]:
            self.badges.append((spot, shape, colour, flip))
