"""Matches boxes and points against each other: a model's against the ground truth, or against another model's.

*Places* are ground-truth boxes and points as a table gives them, in lists of numbers. A *mark* is the general
form, in which a model's are given too: a point, a box, a polygon, or a *track* (a point that moves through a clip).
"""

import json
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from vlmdemo.families.marks import Mark
from vlmdemo.media import Size

MIN_IOU = 0.5  # Two boxes match if their intersection over union is at least this.
MAX_POINT_DISTANCE = 0.05  # Two points match within this share of the picture's diagonal.
_MAX_TIME_GAP_S = 0.3
_NESTED_LIST_START = re.compile(r"\[\s*(?:\[|\])")  # "[[" or "[]"


class _Bounds(NamedTuple):
    """Where a mark is at one moment. A point is a box with no size."""

    input_index: int
    time_s: float | None
    left: float
    top: float
    right: float
    bottom: float
    is_point: bool

    @property
    def area(self) -> float:
        return (self.right - self.left) * (self.bottom - self.top)


def parse_places(text: str) -> list[Mark] | None:
    """Return the marks of a JSON list of `[x0, y0, x1, y1]` and `[x, y]`, which may be empty, or else None."""
    if not _NESTED_LIST_START.match(text):
        return None
    try:
        places = [[float(number) for number in place] for place in json.loads(text)]
    except (ValueError, TypeError, OverflowError, RecursionError):
        return None
    marks = []
    for numbers in places:
        if len(numbers) not in (2, 4) or not all(math.isfinite(number) for number in numbers):
            return None
        points = tuple(zip(numbers[0::2], numbers[1::2], strict=True))
        marks.append(Mark("box" if len(numbers) == 4 else "point", points, label="expected", input=0))
    return marks


def match_marks(first: Sequence[Mark], second: Sequence[Mark], sizes: Sequence[Size]) -> tuple[int, int, int]:
    """Return the most pairs that two sets of marks can form, and then how many marks each set has.

    No mark is in two pairs. A track counts once for each of its points. `sizes` has the size of each input.
    """
    import networkx  # It is slow to import, and most runs match no marks.

    first_bounds = _list_bounds(first)
    second_bounds = _list_bounds(second)
    graph = networkx.Graph(
        (first_index, second_index)
        for first_index, one in enumerate(first_bounds)
        for second_index, other in enumerate(second_bounds, start=len(first_bounds))
        if _is_match(one, other, sizes[one.input_index])
    )
    partners = networkx.bipartite.maximum_matching(graph, [node for node in graph if node < len(first_bounds)])
    return len(partners) // 2, len(first_bounds), len(second_bounds)  # Each pair is there both ways.


def _list_bounds(marks: Sequence[Mark]) -> list[_Bounds]:
    bounds = []
    for mark in marks:
        if mark.kind == "track":
            for time_s, (x, y) in zip(mark.times, mark.points, strict=True):
                bounds.append(_Bounds(mark.input, time_s, left=x, top=y, right=x, bottom=y, is_point=True))
        else:
            first_time_s = mark.times[0] if mark.times else None
            bounds.append(_Bounds(mark.input, first_time_s, *mark.bounds, is_point=mark.kind == "point"))
    return bounds


def _is_match(first: _Bounds, second: _Bounds, size: Size) -> bool:
    """Tell whether two marks show the same thing. A point matches any box that it lies in."""
    time_gap_s = 0 if first.time_s is None or second.time_s is None else abs(first.time_s - second.time_s)
    if first.input_index != second.input_index or time_gap_s > _MAX_TIME_GAP_S:
        return False
    if first.is_point and second.is_point:
        return math.dist((first.left, first.top), (second.left, second.top)) / math.hypot(*size) <= MAX_POINT_DISTANCE

    overlap_width = min(first.right, second.right) - max(first.left, second.left)
    overlap_height = min(first.bottom, second.bottom) - max(first.top, second.top)
    if overlap_width < 0 or overlap_height < 0:
        return False
    intersection = overlap_width * overlap_height
    union = first.area + second.area - intersection
    return first.is_point or second.is_point or intersection >= MIN_IOU * union
