"""Choose what is shown of a closer look, in the page and in an export: one enlarged region, and the boxes of all."""

import math

from vlmdemo.core.units import plural
from vlmdemo.engine.answer import Closer
from vlmdemo.views.scene import AnnotationShape, Layer, convert_box_to_points, make_layer, pick_colour


def choose_shown_look(closer: Closer) -> int:
    """Return the index in `closer.answers` of the region to enlarge.

    It is the smallest of those that gave the kept answer, since its print is the easiest to check. If none did, it is
    the smallest of all. A region that the visitor chose comes before those.
    """
    if closer.chosen:
        return closer.kept
    areas = {number: math.prod(region.size) for number, region in enumerate(closer.regions, 1)}
    kept_text = closer.answers[closer.kept].text
    agreeing_numbers = [number for number in areas if closer.answers[number].text == kept_text]
    return min(agreeing_numbers or areas, key=lambda number: areas[number])


def build_regions_layer(closer: Closer) -> Layer:
    """Return a layer with a numbered box for each region."""
    boxes: list[AnnotationShape] = [
        {
            "kind": "box",
            "points": convert_box_to_points(region.box),
            "colour": pick_colour(index),
            "label": str(index + 1),
            "mark": -1 - index,  # the answer's own marks count from 0, and must not be highlighted with these boxes
        }
        for index, region in enumerate(closer.regions)
    ]
    return make_layer("Where it looked", "box", pick_colour(0), boxes, marks=True)


def describe_looks(closer: Closer) -> str:
    """Return what the looks cost, and why one of them was kept."""
    text = f"All the looks took {plural(closer.visual_tokens, 'visual token')}."
    if not closer.chosen:  # the model found the regions, and the visitor did not draw one
        text += " The one kept is the surest, counting those that agree with it."
    return text
