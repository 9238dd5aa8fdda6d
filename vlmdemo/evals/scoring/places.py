"""Boxes and points against each other: two models', or a model's and the true ones."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vlmdemo.families.marks import Mark
from vlmdemo.media import Size

_LEAST_OVERLAP = 0.5  # intersection over union
_NEAR = 0.05  # of the diagonal
_SAME_MOMENT_S = 0.3


class _Sighting(NamedTuple):
    input: int
    time: float | None
    box: tuple[float, float, float, float]
    is_point: bool


def as_marks(text: str) -> list[Mark] | None:
    """From a JSON list of `[x0, y0, x1, y1]` and `[x, y]`, which may be empty. None for any other text."""
    try:
        places = [list(map(float, each)) for each in json.loads(text)] if re.match(r"\[\s*[][]", text) else None
    except (ValueError, TypeError, OverflowError, RecursionError):
        return None
    if places is None or any(len(each) not in (2, 4) or not all(map(math.isfinite, each)) for each in places):
        return None
    return [
        Mark("box" if each[2:] else "point", tuple(zip(each[::2], each[1::2], strict=True)), "expected", 0)
        for each in places
    ]


def match_marks(one: Sequence[Mark], other: Sequence[Mark], sizes: Sequence[Size]) -> tuple[int, int, int]:
    """How many pairs show the same thing, and how many each side has. A track counts once for each of its points."""
    left, right = list(_sightings(one)), list(_sightings(other))
    pairs = [
        (closeness, at, other_at)
        for at, mine in enumerate(left)
        for other_at, theirs in enumerate(right)
        if (closeness := _closeness(mine, theirs, sizes[mine.input])) > 0
    ]
    taken_left, taken_right = set[int](), set[int]()
    for _, at, other_at in sorted(pairs, reverse=True):
        if at not in taken_left and other_at not in taken_right:
            taken_left.add(at)
            taken_right.add(other_at)
    return len(taken_left), len(left), len(right)


def _sightings(marks: Sequence[Mark]) -> Iterator[_Sighting]:
    for mark in marks:
        if mark.kind == "track":
            for time, (x, y) in zip(mark.times, mark.points, strict=True):
                yield _Sighting(mark.input, time, (x, y, x, y), True)
        else:
            yield _Sighting(mark.input, next(iter(mark.times), None), mark.bounds, mark.kind == "point")


def _closeness(one: _Sighting, other: _Sighting, size: Size) -> float:
    """Above 0 where they match."""
    apart = one.time is not None and other.time is not None and abs(one.time - other.time) > _SAME_MOMENT_S
    if one.input != other.input or apart:
        return 0
    width, height = (min(one.box[at + 2], other.box[at + 2]) - max(one.box[at], other.box[at]) for at in (0, 1))
    middles = [((left + right) / 2, (top + bottom) / 2) for left, top, right, bottom in (one.box, other.box)]
    distance = math.dist(*middles) / math.hypot(*size)
    if one.is_point and other.is_point:
        return 1 - distance if distance <= _NEAR else 0
    if width < 0 or height < 0:
        return 0
    if one.is_point or other.is_point:
        return 1 - distance
    union = sum((right - left) * (bottom - top) for left, top, right, bottom in (one.box, other.box)) - width * height
    overlap = width * height / union if union else 1
    return overlap if overlap >= _LEAST_OVERLAP else 0
