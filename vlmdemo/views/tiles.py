"""A picture with a model's crops and visual tokens drawn on it."""

from PIL import Image, ImageDraw

from vlmdemo.families.layout import Box, Crop, Grid, Visual
from vlmdemo.views.drawing import PALETTE, badge, fit

_FINEST_CELL = 7  # pixels; denser token lines would hide the picture
_TALLEST = 1.5  # times the width


def draw_tiles(image: Image.Image, visual: Visual, width: int = 960) -> Image.Image:
    """The crops numbered in feeding order, over the grid of visual tokens. The global view is drawn apart.

    `image` is the picture or a frame, at any scale.
    """
    layout = visual.layout
    view = _backdrop(image, visual, fit(layout.canvas, (width, round(width * _TALLEST))))
    draw = ImageDraw.Draw(view, "RGBA")
    across, down = view.width / layout.canvas[0], view.height / layout.canvas[1]
    for grid in layout.grids:
        if not grid.overview:
            _draw_grid(draw, grid, across, down)
    crops = [(number, crop) for number, crop in enumerate(layout.crops, 1) if not crop.overview]
    boxes = [_scaled(crop, across, down) for _, crop in crops]
    for at, box in enumerate(boxes):
        for other in boxes[:at]:
            _shade_overlap(draw, box, other)
    line = max(2, width // 240)
    for (number, _), box in zip(crops, boxes, strict=True):
        colour = PALETTE[(number - 1) % len(PALETTE)]
        # Overlapping crops share edges, so every other one steps inwards to stay visible.
        row, column = divmod(number - crops[0][0], layout.tiling[1])
        inset = line * ((row + column) % 2) if _overlapping(boxes) and min(view.size) > 8 * line else 0
        left, top, right, bottom = box[0] + inset, box[1] + inset, box[2] - inset - 1, box[3] - inset - 1
        draw.rectangle((left, top, max(left, right), max(top, bottom)), outline=colour, width=line)
    if len(layout.crops) > 1:
        for (number, _), box in zip(crops, boxes, strict=True):
            badge(draw, box[:2], str(number), PALETTE[(number - 1) % len(PALETTE)], width // 36)
    return view


def draw_overview(image: Image.Image, visual: Visual, side: int = 288) -> Image.Image | None:
    """The global view, squashed to a square as the model gets it."""
    layout = visual.layout
    number = next((number for number, crop in enumerate(layout.crops, 1) if crop.overview), None)
    if number is None:
        return None
    view = _backdrop(image, visual, (side, side))
    draw = ImageDraw.Draw(view, "RGBA")
    grid = next(grid for grid in layout.grids if grid.overview)
    _draw_grid(draw, grid, side / layout.canvas[0], side / layout.canvas[1])
    badge(draw, (0, 0), str(number), (255, 255, 255), side // 8)
    return view


def _backdrop(image: Image.Image, visual: Visual, size: tuple[int, int]) -> Image.Image:
    original, canvas = visual.media.size, visual.layout.canvas
    shown = max(1, size[0] * original[0] // canvas[0]), max(1, size[1] * original[1] // canvas[1])
    view = Image.new("RGB", size, "white")
    view.paste(image.resize(shown, Image.Resampling.BICUBIC, reducing_gap=1.5))
    return view


def _draw_grid(draw: ImageDraw.ImageDraw, grid: Grid, across: float, down: float) -> None:
    xs, ys = [round(x * across) for x in grid.xs], [round(y * down) for y in grid.ys]
    strong = min((xs[-1] - xs[0]) / grid.columns, (ys[-1] - ys[0]) / grid.rows) >= _FINEST_CELL
    # A light line beside a dark one shows on any background.
    for shift, colour in ((1, (0, 0, 0, 70 if strong else 25)), (0, (255, 255, 255, 130 if strong else 45))):
        for x in xs[1:-1]:
            draw.line((x + shift, ys[0], x + shift, ys[-1]), colour)
        for y in ys[1:-1]:
            draw.line((xs[0], y + shift, xs[-1], y + shift), colour)


def _scaled(crop: Crop, across: float, down: float) -> Box:
    left, top, right, bottom = crop.box
    return round(left * across), round(top * down), round(right * across), round(bottom * down)


def _shared(one: Box, other: Box) -> Box | None:
    left, top, right, bottom = *map(max, one[:2], other[:2]), *map(min, one[2:], other[2:])
    return (left, top, right, bottom) if left < right and top < bottom else None


def _overlapping(boxes: list[Box]) -> bool:
    return len(boxes) > 1 and _shared(boxes[0], boxes[1]) is not None


def _shade_overlap(draw: ImageDraw.ImageDraw, one: Box, other: Box) -> None:
    beside = one[0] == other[0] or one[1] == other[1]  # diagonal neighbours would shade a corner once more
    if beside and (shared := _shared(one, other)):
        draw.rectangle(shared, fill=(0, 114, 178, 70))
