"""An answer's marks as layers, one for each label."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median_low

from vlmdemo.families.marks import Mark, Point
from vlmdemo.views.scene import Layer, Shape, make_layer, pick_colour

_MOST_LAYERS = 8  # a page of text read with boxes has a label for every word
_MOST_LABELS = 40
_TRUTH = "#00e05a"
_LONGEST_STAY_S = 0.5  # on either side of a mark's time

Numbered = list[tuple[int, Mark]]


def assign_mark_colours(marks: Sequence[Mark]) -> list[str]:
    """One for each label and for each track, in order of appearance, so that none changes while an answer streams."""
    keys = [at if mark.kind == "track" else mark.label for at, mark in enumerate(marks)]
    order = {key: at for at, key in enumerate(dict.fromkeys(keys))}
    return [pick_colour(order[key]) for key in keys]


def build_mark_layers(marks: Sequence[Mark], input: int) -> list[Layer]:
    colours, layers = assign_mark_colours(marks), []
    for label, alike in group_by_label(marks).items():
        if here := [number for number, mark in alike if mark.input == input]:
            shapes = (
                shape | {"colour": colours[shape.get("mark", here[0])]} for shape in build_mark_shapes(alike, input)
            )
            kind = marks[here[0]].kind
            layers.append(make_layer(label or kind, kind, colours[here[0]], shapes, count=len(here), marks=True))
    if len(layers) > _MOST_LAYERS:
        every, count = [shape for each in layers for shape in each["shapes"]], sum(each["count"] for each in layers)
        layers = [make_layer("Marks", layers[0]["swatch"], pick_colour(0), every, count=count, marks=True)]
    return add_labels_switch(layers)


def build_ground_truth_layers(marks: Sequence[Mark]) -> list[Layer]:
    """The places that were expected, to lie under a model's own."""
    shapes = [{"kind": mark.kind, "points": mark.points, "label": "", "colour": _TRUTH} for mark in marks]
    return [make_layer("Expected", marks[0].kind, _TRUTH, shapes, count=len(marks), marks=True)] if marks else []


def add_labels_switch(layers: list[Layer]) -> list[Layer]:
    """Adds the switch for the marks' labels, which is off where they would hide the picture."""
    labelled = [shape for each in layers for shape in each["shapes"] if shape["label"]]
    on = sum("span" not in shape for shape in labelled) <= _MOST_LABELS
    return layers + ([make_layer("Labels", "labels", "#8793a5", [{"kind": "labels"}], on)] if labelled else [])


def group_by_label(marks: Sequence[Mark]) -> dict[str, Numbered]:
    found: dict[str, Numbered] = {}
    for number, mark in enumerate(marks):
        found.setdefault(mark.label, []).append((number, mark))
    return found


def build_mark_shapes(alike: Numbered, input: int) -> Iterator[Shape]:
    """For marks with one label. Several points or tracks are numbered, so that they can be counted and followed."""
    times = sorted({time for _, mark in alike for time in mark.times})
    # The last gap is often short, as a clip's last frame is always sent.
    gaps = [later - time for time, later in pairwise(times)]
    step = median_low(gaps[:-1] or gaps or [2 * _LONGEST_STAY_S])
    stay = min(step / 2, _LONGEST_STAY_S)
    halves = [stay, *(min(gap / 2, stay) for gap in gaps), stay]
    spans = {
        time: [time - before, time + after] for time, (before, after) in zip(times, pairwise(halves), strict=False)
    }
    for ordinal, (number, mark) in enumerate(alike, 1):
        if mark.input != input:
            continue
        counted = len(alike) > 1 and mark.kind in ("point", "track")
        label = mark.label if not counted else f"{mark.label} {ordinal}" if len(alike) <= 6 else str(ordinal)
        shape: Shape = {"kind": mark.kind, "points": mark.points, "label": label.strip(), "mark": number}
        if mark.kind != "track":
            yield shape | ({"span": spans[mark.times[0]]} if mark.times else {})
            continue
        for run in _in_view(mark, step):
            run_times, points = zip(*run, strict=True)
            yield shape | {"points": points, "times": run_times, "span": [run_times[0] - stay, run_times[-1] + stay]}
    boxes = sorted(
        (mark.times[0], mark.points) for _, mark in alike if mark.kind == "box" and mark.times and mark.input == input
    )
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
