"""A layout as layers: crops in feeding order, their overlap and margins, and the grids of visual tokens."""

from collections.abc import Iterator
from itertools import accumulate, combinations

from vlmdemo.families.layout import Box, Crop, Layout
from vlmdemo.views.scene import Layer, Shape, convert_box_to_points, edges, make_layer, pick_colour


def build_tile_layers(layout: Layout, on: bool = True) -> list[Layer]:
    numbered = [(number, crop) for number, crop in enumerate(layout.crops, 1) if not crop.overview]
    overlaps = [
        {"kind": "area", "points": convert_box_to_points(box)} for box in _overlaps([crop.box for _, crop in numbered])
    ]
    margins = [
        {"kind": "hatch", "points": convert_box_to_points(box), "colour": pick_colour(number - 1)}
        for number, crop in numbered
        for box in _margins(crop)
    ]
    boxes = []
    for at, (number, crop) in enumerate(numbered if len(layout.crops) > 1 else ()):
        # Overlapping crops share edges, so every other one steps inwards to stay visible.
        inset = sum(divmod(at, layout.tiling[1])) % 2 if overlaps else 0
        box = {"kind": "box", "points": convert_box_to_points(crop.box), "label": str(number), "inset": inset + 0.5}
        boxes.append(box | {"colour": pick_colour(number - 1)})
    grids = list(_grids(layout))
    layers = [
        make_layer("Overlap", "area", "#ffffff", overlaps, on),
        make_layer("Discarded margins", "hatch", pick_colour(1), margins, on),
        make_layer("Tokens", "grid", "#ffffff", (grid for overview, grid in grids if not overview), on),
        make_layer(
            "Global view",
            "grid",
            pick_colour(2),
            (grid for overview, grid in grids if overview),
            on=False,
            overview=True,
        ),
        make_layer("Crops", "box", pick_colour(0), boxes, on),
    ]
    return [each | {"layout": True} for each in layers]


def build_received_layer(layout: Layout, source: str, on: bool = False) -> Layer:
    """The crops that the model gets, put back in their places. `source` serves them by number."""
    shapes = (
        {
            "kind": "picture",
            "points": convert_box_to_points(crop.box),
            "source": source,
            "offset": at,
            "stride": len(layout.crops),
        }
        for at, crop in enumerate(layout.crops)
        if not crop.overview
    )
    return make_layer("As received", "picture", "#8793a5", shapes, on, hint="The very pixels that the model gets")


def _grids(layout: Layout) -> Iterator[tuple[bool, Shape]]:
    own_grids = len(layout.grids) == len(layout.crops) > 2  # each crop has one, rather than all sharing one
    firsts = accumulate((grid.tokens for grid in layout.grids), initial=0)
    for number, (grid, first) in enumerate(zip(layout.grids, firsts, strict=False), 1):
        name = "global view" if grid.overview else f"crop {number}" if own_grids else ""
        yield grid.overview, {"kind": "grid", **edges(grid), "first": first, "name": name}


def _overlaps(boxes: list[Box]) -> Iterator[Box]:
    for one, other in combinations(boxes, 2):
        left, top, right, bottom = *map(max, one[:2], other[:2]), *map(min, one[2:], other[2:])
        beside = one[0] == other[0] or one[1] == other[1]  # diagonal neighbours would shade a corner once more
        if beside and left < right and top < bottom:
            yield left, top, right, bottom


def _margins(crop: Crop) -> list[Box]:
    (left, top, right, bottom), kept = crop.box, crop.kept or crop.box
    above, below = (left, top, right, kept[1]), (left, kept[3], right, bottom)
    sides = (left, kept[1], kept[0], kept[3]), (kept[2], kept[1], right, kept[3])
    return [box for box in (above, below, *sides) if box[0] < box[2] and box[1] < box[3]]
