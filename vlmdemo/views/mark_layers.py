"""Build the layers that show marks: the boxes, points, polygons and tracks with which a model points at things."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

from vlmdemo.families.marks import Mark
from vlmdemo.views.scene import (
    NEUTRAL_COLOUR,
    AnnotationShape,
    LabelsShape,
    Layer,
    MarkShape,
    Point,
    TimeSpan,
    TrackShape,
    make_layer,
    pick_colour,
)

_MAX_LAYERS = 8  # More are merged into one. Otherwise OCR with boxes would give a layer for each word.
_MAX_VISIBLE_LABELS = 40  # More labels than this would hide the picture.
_MAX_NAMED_MARKS = 6  # If more points or tracks than this share a label, each shows only its number.
_GROUND_TRUTH_COLOUR = "#00e05a"
_MAX_LINGER_S = 0.5  # A mark on a clip shows for at most this long before and after its time.
# If a track's points are more than this many usual intervals apart, its object was hidden in between.
_MAX_INTERVALS_BETWEEN_POINTS = 1.9


class IndexedMark(NamedTuple):
    mark_index: int  # Its position among all the marks of the answer.
    mark: Mark


class _Timing(NamedTuple):
    """When the marks with one label show on a clip."""

    interval_s: float  # The usual time from one marked frame to the next.
    linger_s: float  # How long a mark shows before and after its time, unless another is due sooner.
    spans: dict[float, TimeSpan]  # For each marked time, ascending, the span in which its marks show.


def assign_mark_colours(marks: Sequence[Mark]) -> list[str]:
    """Return the colour of each mark. Marks with the same label share a colour, but each track has its own.

    Colours are given out in order of appearance, so that none changes while an answer streams in.
    """
    colour_by_key: dict[int | str, str] = {}
    colours = []
    for index, mark in enumerate(marks):
        key = index if mark.kind == "track" else mark.label
        if key not in colour_by_key:
            colour_by_key[key] = pick_colour(len(colour_by_key))
        colours.append(colour_by_key[key])
    return colours


def build_mark_layers(marks: Sequence[Mark], input_index: int) -> list[Layer]:
    """Return a layer for each label among the marks on one input, and then the switch for their labels."""
    colours = assign_mark_colours(marks)
    layers = []
    for label, group in group_by_label(marks).items():
        indices_on_input = [index for index, mark in group if mark.input == input_index]
        if not indices_on_input:
            continue
        first_index = indices_on_input[0]
        shapes = build_mark_shapes(group, input_index)
        for shape in shapes:
            shape["colour"] = colours[shape.get("mark", first_index)]  # A moving box's trail has no mark of its own.
        kind = marks[first_index].kind
        layer = make_layer(label or kind, kind, colours[first_index], shapes, count=len(indices_on_input), marks=True)
        layers.append(layer)
    if len(layers) > _MAX_LAYERS:
        layers = [_merge_layers(layers)]
    return add_labels_switch(layers)


def _merge_layers(layers: Sequence[Layer]) -> Layer:
    shapes = [shape for layer in layers for shape in layer["shapes"]]
    count = sum(layer["count"] for layer in layers)
    return make_layer("Marks", layers[0]["swatch"], pick_colour(0), shapes, count=count, marks=True)


def build_ground_truth_layers(marks: Sequence[Mark]) -> list[Layer]:
    """Return a layer of the expected boxes and points, to lie under a model's marks, or no layer if there are none."""
    if not marks:
        return []
    shapes: list[AnnotationShape] = []
    for mark in marks:
        assert mark.kind != "track"
        shapes.append({"kind": mark.kind, "points": mark.points, "label": "", "colour": _GROUND_TRUTH_COLOUR})
    return [make_layer("Expected", marks[0].kind, _GROUND_TRUTH_COLOUR, shapes, count=len(marks), marks=True)]


def add_labels_switch(layers: list[Layer]) -> list[Layer]:
    """Return the layers and, if any shape has a label, one more that switches the labels on and off.

    The switch starts off where the labels would hide the picture. Those on a clip do not count, since they show only
    for a moment.
    """
    labelled_shapes = [shape for layer in layers for shape in layer["shapes"] if shape.get("label")]
    if not labelled_shapes:
        return list(layers)
    always_visible = [shape for shape in labelled_shapes if "span" not in shape]
    placeholder: LabelsShape = {"kind": "labels"}
    on = len(always_visible) <= _MAX_VISIBLE_LABELS
    return [*layers, make_layer("Labels", "labels", NEUTRAL_COLOUR, [placeholder], on)]


def group_by_label(marks: Sequence[Mark]) -> dict[str, list[IndexedMark]]:
    groups: dict[str, list[IndexedMark]] = {}
    for index, mark in enumerate(marks):
        groups.setdefault(mark.label, []).append(IndexedMark(index, mark))
    return groups


def build_mark_shapes(group: Sequence[IndexedMark], input_index: int) -> list[MarkShape]:
    """Return the shapes for those marks of a group that lie on one input. A group's marks share their label."""
    timing = _compute_timing(group)
    shapes: list[MarkShape] = []
    for number, (index, mark) in enumerate(group, 1):
        if mark.input != input_index:
            continue
        label = _choose_label(mark, number, len(group))
        if mark.kind == "track":
            shapes += _build_track_shapes(mark, index, label, timing)
            continue
        shape: AnnotationShape = {"kind": mark.kind, "points": mark.points, "label": label, "mark": index}
        if mark.times:
            shape["span"] = timing.spans[mark.times[0]]
        shapes.append(shape)

    marks = [mark for _, mark in group]
    if _is_one_moving_box(marks, input_index):
        shapes += _build_box_trails(marks, timing)
    return shapes


def _choose_label(mark: Mark, number: int, group_size: int) -> str:
    """Return a mark's text. Several points or tracks are numbered, so that they can be counted and followed."""
    if group_size == 1 or mark.kind not in ("point", "track"):
        return mark.label.strip()
    if group_size <= _MAX_NAMED_MARKS:
        return f"{mark.label} {number}".strip()
    return str(number)


def _compute_timing(group: Sequence[IndexedMark]) -> _Timing:
    times = sorted({time for _, mark in group for time in mark.times})
    gaps = [later - earlier for earlier, later in pairwise(times)]
    if len(gaps) > 1:
        # The last gap is often short, because a clip's last frame is always sent to the model. Of two middle gaps
        # the shorter is taken, since a long one may be a time in which the object was hidden.
        interval_s = median_low(gaps[:-1])
    elif gaps:
        interval_s = gaps[0]
    else:
        interval_s = 2 * _MAX_LINGER_S
    linger_s = min(interval_s / 2, _MAX_LINGER_S)

    # Two neighbouring times share the gap between them, so that their marks never show together.
    margins = [linger_s, *(min(gap / 2, linger_s) for gap in gaps), linger_s]
    spans: dict[float, TimeSpan] = {}
    for index, time in enumerate(times):
        spans[time] = [time - margins[index], time + margins[index + 1]]
    return _Timing(interval_s, linger_s, spans)


def _build_track_shapes(track: Mark, mark_index: int, label: str, timing: _Timing) -> list[TrackShape]:
    """Return a shape for each stretch in which a track's object is in view."""
    shapes: list[TrackShape] = []
    for stretch in _split_at_gaps(track.times, track.points, timing):
        times, points = zip(*stretch, strict=True)
        span = [times[0] - timing.linger_s, times[-1] + timing.linger_s]
        shapes.append(
            {"kind": "track", "points": points, "label": label, "mark": mark_index, "times": times, "span": span}
        )
    return shapes


def _split_at_gaps(times: Sequence[float], points: Sequence[Point], timing: _Timing) -> list[list[tuple[float, Point]]]:
    """Return the runs of times and points. An object has none while it is hidden, and no line may bridge that gap."""
    stretches: list[list[tuple[float, Point]]] = []
    max_gap_s = _MAX_INTERVALS_BETWEEN_POINTS * timing.interval_s
    previous_time = None
    for time, point in zip(times, points, strict=True):
        if previous_time is None or time - previous_time > max_gap_s:
            stretches.append([])
        stretches[-1].append((time, point))
        previous_time = time
    return stretches


def _is_one_moving_box(marks: Sequence[Mark], input_index: int) -> bool:
    """Return whether these are several boxes on one clip, each at another time.

    Boxes have no ids, but if there is only one at a time, they can only be of one object.
    """
    if len(marks) < 2:
        return False
    if not all(mark.kind == "box" and mark.times and mark.input == input_index for mark in marks):
        return False
    distinct_times = {time for mark in marks for time in mark.times}
    return len(distinct_times) == len(marks)


def _build_box_trails(boxes: Sequence[Mark], timing: _Timing) -> list[TrackShape]:
    """Return the lines through the centres of a moving box. Their spans are empty, so that none gets a dot."""
    centres = []
    for box in sorted(boxes, key=lambda box: box.times[0]):
        (left, top), (right, bottom) = box.points
        centres.append(((left + right) / 2, (top + bottom) / 2))
    trails: list[TrackShape] = []
    for stretch in _split_at_gaps(list(timing.spans), centres, timing):
        times, points = map(list, zip(*stretch, strict=True))
        trails.append({"kind": "track", "points": points, "times": times, "label": "", "span": [0, 0]})
    return trails
