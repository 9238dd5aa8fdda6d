"""Build the layers that show a layout: the crops with their overlap and padding, what is lost, and the tokens.

Crops are numbered from 1, in the order in which the model gets them. A *tile* is any crop but the global view.
The *tile layers* are named for the tile view that shows them, and include the global view's grid too.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import Literal

from vlmdemo.families.layout import Box, Crop, Layout
from vlmdemo.views.scene import (
    NEUTRAL_COLOUR,
    AnnotationShape,
    AreaShape,
    GridShape,
    Layer,
    PictureShape,
    convert_box_to_points,
    convert_grid_to_lines,
    make_layer,
    pick_colour,
)

_WHITE = "#ffffff"
_SHADE_COLOUR = "#0f172a"
_MIN_STRIP_PX = 0.5  # In the model's pixels. A thinner strip only comes from rounding the edges of crops.


def build_tile_layers(layout: Layout, on: bool = True) -> list[Layer]:
    """Return the layers of a layout, from the bottom up. The global view's grid always starts switched off."""
    overlaps = _build_overlap_shapes(layout)
    margins = _build_margin_shapes(layout)
    crop_grids = _build_grid_shapes(layout, overview=False)
    overview_grids = _build_grid_shapes(layout, overview=True)
    crop_boxes = _build_crop_shapes(layout, crops_overlap=bool(overlaps))
    cropped_away = _build_area_shapes("shade", _subtract((0, 0, *layout.canvas), layout.seen), layout)
    return [
        make_layer("Cropped away", "area", _SHADE_COLOUR, cropped_away, on, hint="This never reaches the model"),
        build_padding_layer(layout, [crop for _, crop in _list_tiles(layout)], on),
        make_layer("Overlap", "area", _WHITE, overlaps, on, layout=True),
        make_layer("Discarded margins", "hatch", pick_colour(1), margins, on, layout=True),
        make_layer("Tokens", "grid", _WHITE, crop_grids, on, layout=True),
        make_layer("Global view", "grid", pick_colour(2), overview_grids, on=False, overview=True, layout=True),
        make_layer("Crops", "box", pick_colour(0), crop_boxes, on, layout=True),
    ]


def build_padding_layer(layout: Layout, crops: Sequence[Crop], on: bool = True) -> Layer:
    """Return a layer that hatches where these crops reach beyond the picture."""
    strips = []
    if crops:
        lefts, tops, rights, bottoms = zip(*(crop.box for crop in crops), strict=True)
        strips = _subtract((min(lefts), min(tops), max(rights), max(bottoms)), (0, 0, *layout.canvas))
    shapes = _build_area_shapes("hatch", strips, layout)
    hint = "The model’s processor fills this in"
    return make_layer("Padding", "hatch", NEUTRAL_COLOUR, shapes, on, layout=True, padding=True, hint=hint)


def build_received_layer(layout: Layout, source: str, on: bool = False) -> Layer:
    """Return a layer that shows the crops as the model gets them, each put back in its place.

    `source` is the URL that serves the crops by index, frame after frame. Where the crops are not known, the layer
    shows the picture as it is sent.
    """
    shapes: list[PictureShape] = [
        {
            "kind": "picture",
            "points": convert_box_to_points(crop.box),
            "source": source,
            "offset": index,
            "stride": len(layout.crops),
        }
        for index, crop in _list_tiles(layout)
    ]
    if not layout.has_known_crops:
        return make_layer("As sent", "picture", NEUTRAL_COLOUR, shapes, on, hint="The very pixels that are sent")
    return make_layer("As received", "picture", NEUTRAL_COLOUR, shapes, on, hint="The very pixels that the model gets")


def _list_tiles(layout: Layout) -> list[tuple[int, Crop]]:
    """Return every crop but the global view, each after its index among all the crops."""
    return [(index, crop) for index, crop in enumerate(layout.crops) if not crop.overview]


def _build_crop_shapes(layout: Layout, crops_overlap: bool) -> list[AnnotationShape]:
    """Return a numbered box for each crop, or none if the picture is a single crop."""
    if len(layout.crops) <= 1:
        return []
    _, columns = layout.tiling
    shapes: list[AnnotationShape] = []
    for position, (index, crop) in enumerate(_list_tiles(layout)):
        inset = 0.5
        row, column = divmod(position, columns)
        if crops_overlap and (row + column) % 2 == 1:
            inset += 1  # Overlapping crops share edges, so every other one steps inwards to stay visible.
        shapes.append(
            {
                "kind": "box",
                "points": convert_box_to_points(crop.box),
                "label": str(index + 1),
                "inset": inset,
                "colour": pick_colour(index),
            }
        )
    return shapes


def _build_grid_shapes(layout: Layout, overview: bool) -> list[GridShape]:
    """Return the token grids of the global view, or else those of the other crops."""
    # Some families give each crop a grid, and others lay one grid over all the crops. One crop and the global view
    # make two grids, which need no numbers.
    has_grid_per_crop = len(layout.grids) == len(layout.crops) and len(layout.crops) > 2
    shapes: list[GridShape] = []
    first_token = 0
    for number, grid in enumerate(layout.grids, 1):
        if grid.overview:
            name = "global view"
        elif has_grid_per_crop:
            name = f"crop {number}"
        else:
            name = ""
        if grid.overview == overview:
            shapes.append({"kind": "grid", **convert_grid_to_lines(grid), "first": first_token, "name": name})
        first_token += grid.tokens
    return shapes


def _build_overlap_shapes(layout: Layout) -> list[AreaShape]:
    overlaps = _find_overlaps([crop.box for _, crop in _list_tiles(layout)])
    return _build_area_shapes("area", overlaps, layout)


def _build_area_shapes(
    kind: Literal["area", "shade", "hatch"], boxes: Sequence[Box], layout: Layout
) -> list[AreaShape]:
    """Return a shape for each box that is thick enough to matter to the model."""
    min_width = _MIN_STRIP_PX * layout.canvas[0] / layout.resized[0]
    min_height = _MIN_STRIP_PX * layout.canvas[1] / layout.resized[1]
    return [
        {"kind": kind, "points": convert_box_to_points((left, top, right, bottom))}
        for left, top, right, bottom in boxes
        if right - left >= min_width and bottom - top >= min_height
    ]


def _find_overlaps(boxes: Sequence[Box]) -> list[Box]:
    """Return the intersections of boxes in the same row or column. Diagonal neighbours would shade a corner again."""
    overlaps = []
    for first, second in combinations(boxes, 2):
        in_same_column = first[0] == second[0]
        in_same_row = first[1] == second[1]
        intersection = _intersect(first, second)
        if (in_same_column or in_same_row) and _has_area(intersection):
            overlaps.append(intersection)
    return overlaps


def _build_margin_shapes(layout: Layout) -> list[AreaShape]:
    """Return the strips around each crop that the vision tower sees but that do not become tokens."""
    shapes: list[AreaShape] = []
    for index, crop in _list_tiles(layout):
        for margin in _subtract(crop.box, crop.kept or crop.box):
            shapes.append({"kind": "hatch", "points": convert_box_to_points(margin), "colour": pick_colour(index)})
    return shapes


def _intersect(first: Box, second: Box) -> Box:
    return max(first[0], second[0]), max(first[1], second[1]), min(first[2], second[2]), min(first[3], second[3])


def _subtract(box: Box, hole: Box) -> list[Box]:
    """Return the strips of a box that lie outside another, which overlaps it."""
    left, top, right, bottom = box
    hole_left, hole_top, hole_right, hole_bottom = _intersect(box, hole)
    strips = [
        (left, top, right, hole_top),  # above
        (left, hole_bottom, right, bottom),  # below
        (left, hole_top, hole_left, hole_bottom),  # on the left
        (hole_right, hole_top, right, hole_bottom),  # on the right
    ]
    return [strip for strip in strips if _has_area(strip)]


def _has_area(box: Box) -> bool:
    left, top, right, bottom = box
    return left < right and top < bottom
