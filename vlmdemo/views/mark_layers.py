"""An answer's marks as layers, one for each label."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from vlmdemo.marks import Mark, Point
from vlmdemo.views.scene import Layer, Shape, colour, layer

_MOST_LAYERS = 8  # a page of text read with boxes has a label for every word
_LONGEST_STAY_S = 0.5  # on either side of a mark's time

Numbered = list[tuple[int, Mark]]


def mark_colours(marks: Sequence[Mark]) -> list[str]:
    """By label, in order of appearance, so that no colour changes while an answer streams."""
    order = {label: at for at, label in enumerate(dict.fromkeys(mark.label for mark in marks))}
    return [colour(order[mark.label]) for mark in marks]


def mark_layers(marks: Sequence[Mark], input: int) -> list[Layer]:
    colours, by_label = mark_colours(marks), dict[str, Numbered]()
    for number, mark in enumerate(marks):
        if mark.input == input:
            by_label.setdefault(mark.label, []).append((number, mark))
    layers = []
    for label, alike in by_label.items():
        (number, first), count = alike[0], len(alike)
        shapes = (shape | {"colour": colours[number]} for shape in mark_shapes(alike))
        layers.append(layer(label or first.kind, first.kind, colours[number], shapes, count=count, marks=True))
    if len(layers) <= _MOST_LAYERS:
        return layers
    every, count = [shape for each in layers for shape in each["shapes"]], sum(each["count"] for each in layers)
    return [layer("Marks", layers[0]["swatch"], colour(0), every, count=count, marks=True)]


def mark_shapes(alike: Numbered) -> Iterator[Shape]:
    """For marks with one label. Several points or tracks are numbered, so that they can be counted and followed."""
    times = sorted({time for _, mark in alike for time in mark.times})
    step = min((later - time for time, later in pairwise(times)), default=2 * _LONGEST_STAY_S)
    stay = min(step / 2, _LONGEST_STAY_S)
    for ordinal, (number, mark) in enumerate(alike, 1):
        counted = len(alike) > 1 and mark.kind in ("point", "track")
        label = mark.label if not counted else f"{mark.label} {ordinal}" if len(alike) <= 6 else str(ordinal)
        shape: Shape = {"kind": mark.kind, "points": mark.points, "label": label.strip(), "mark": number}
        if mark.kind != "track":
            yield shape | ({"span": [mark.times[0] - stay, mark.times[0] + stay]} if mark.times else {})
            continue
        for run in _in_view(mark, step):
            run_times, points = zip(*run, strict=True)
            yield shape | {"points": points, "times": run_times, "span": [run_times[0] - stay, run_times[-1] + stay]}
    boxes = sorted((mark.times[0], mark.points) for _, mark in alike if mark.kind == "box" and mark.times)
    if len(boxes) == len(times) == len(alike) > 1:  # boxes have no ids, but one at a time can only be one object
        middles = [((left + right) / 2, (top + bottom) / 2) for _, ((left, top), (right, bottom)) in boxes]
        yield {"kind": "track", "points": middles, "times": times, "label": "", "span": [0, 0]}


def _in_view(track: Mark, step: float) -> list[list[tuple[float, Point]]]:
    """A track has no points while its object is hidden, and no line may bridge that gap."""
    runs: list[list[tuple[float, Point]]] = []
    for time, point in zip(track.times, track.points, strict=True):
        if not runs or time - runs[-1][-1][0] > 1.9 * step:
            runs.append([])
        runs[-1].append((time, point))
    return runs
