"""Molmo2's prompts for tasks, and the parser for its marks.

It answers with `<points>` and `<tracks>` tags inside its prose:

    <points coords="1 1 250 500 2 075 040">mugs</points>
    <tracks coords="0.0 1 100 500;0.5 1 150 500">ducks</tracks>

`coords` holds groups that are separated by semicolons. A group is a *key*, followed by an object's id, x and y for
each point. The key is a time in seconds if the model got a video, and otherwise an image's number, counted from 1.
Of a clip that it got as stills it may still give times, which it writes with a decimal point.
"""

import re
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from vlmdemo.families.grounding import (
    COORDINATE_SCALE,
    TIME_TOLERANCE_S,
    Grounding,
    describe_problems,
    has_clip,
    is_within_clip,
    parse_number,
    to_pixels,
)
from vlmdemo.families.layout import Visual
from vlmdemo.families.marks import GroundedAnswer, Mark, Point
from vlmdemo.media import Media

# An answer may be cut off anywhere, so each part of a tag may also end where the text does (`\Z`).
_TAG = re.compile(
    r"<(?P<name>points|tracks)\b"
    r'(?P<attributes>(?:[^"<>]|"[^"<]*+(?:"|\Z))*+)'
    r"(?:"
    r"(?<=/)>"  # Either the tag closes itself,
    r"|>(?P<label>(?:(?!</?(?:points|tracks)\b|</\w*\Z|<\Z).)*+)"  # or a label follows, up to the next such tag,
    r"(?:</\w*+(?:>|\Z)|<\Z)?"  # with as much of the closing tag as there is,
    r"|\Z"  # or the text ends.
    r")",
    re.DOTALL,
)
_COORDS = re.compile(r'\bcoords="(?P<value>[^"]*)(?P<closing_quote>"?)')
_ALT = re.compile(r'\balt="([^"]*)"')
_GROUP_SEPARATOR = re.compile(r"[;:,\t]")  # Ai2's own parser takes all of these.
# A point as the first Molmo wrote it. That has another scale, so it counts as left out.
_MOLMO1_POINT = re.compile(r'\bx\d*="[\d.]+" y\d*="')
_WORDS_PER_POINT = 3

_PARSER_SCRIPT = r"""
for group in re.split(r"[\t:;,]", ";".join(re.findall(r'coords="([^"]*)"', answer))):
    key, *values = group.split() or [""]  # An image's number or a time, and then each point's id, x and y.
    points = list(zip(values[1::3], values[2::3]))
    if len(areas) == 1:
        print([in_pixels(x, y) for x, y in points])
    elif key.isdecimal() and 1 <= int(key) <= len(areas):
        print(f"Image {key}:", [in_pixels(x, y, int(key) - 1) for x, y in points])
"""


class _Frame(NamedTuple):
    """What a key refers to: a picture, or one moment of a clip."""

    input_index: int
    time_s: float | None


class _Sighting(NamedTuple):
    """One object's place in one frame."""

    object_id: str
    frame: _Frame
    point: Point


class Molmo2Grounding(Grounding):
    task_prompts: ClassVar = {"point": "Point to the {object}.", "track": "Track the {object}."}
    limitation = "it gives points and tracks only"

    def write_parser_script(self) -> str:
        return _PARSER_SCRIPT

    def choose_task_prompt(self, task: str, media: Sequence[Media]) -> str:
        if task == "point" and len(media) > 1 and not has_clip(media):
            return "Point to the {object} in all images."
        return super().choose_task_prompt(task, media)

    def parse(self, text: str, visuals: Sequence[Visual]) -> GroundedAnswer:
        if not visuals:
            return GroundedAnswer([text])
        answer = GroundedAnswer()
        prose_start = 0
        left_out_count = len(_MOLMO1_POINT.findall(text))
        for tag in _TAG.finditer(text):
            sightings, invalid_count = _parse_sightings(_read_coords(tag["attributes"]), visuals)
            left_out_count += invalid_count
            if not sightings:
                continue  # The tag stays in the prose as it was written.
            label = _read_label(tag)
            answer.parts.append(text[prose_start : tag.start()])
            answer.add_mention(label, _build_marks(sightings, label, is_tracking=tag["name"] == "tracks"))
            prose_start = tag.end()
        answer.parts.append(text[prose_start:])
        answer.note = describe_problems(answer, visuals, left_out_count, is_input_guessed=False)
        return answer


def _read_coords(attributes: str) -> str:
    coords = _COORDS.search(attributes)
    if coords is None:
        return ""
    if coords["closing_quote"]:
        return coords["value"]
    return coords["value"].rstrip("0123456789.")  # The value is cut off, so its last number may lack digits.


def _read_label(tag: re.Match[str]) -> str:
    """Return the text inside a tag, or else its `alt` attribute."""
    if tag["label"]:
        return tag["label"].strip()
    alt = _ALT.search(tag["attributes"])
    return alt[1].strip() if alt else ""


def _parse_sightings(coords: str, visuals: Sequence[Visual]) -> tuple[list[_Sighting], int]:
    """Return the points of a `coords` value that can be drawn, and the number of those that cannot."""
    sightings = []
    invalid_count = 0
    groups = [group.split() for group in _GROUP_SEPARATOR.split(coords) if group.strip()]
    timed_input = _find_timed_input([key for key, *_ in groups], visuals)
    for key, *words in groups:
        frame = _find_frame(parse_number(key), visuals, timed_input)
        for start in range(0, len(words), _WORDS_PER_POINT):
            object_id, *coordinates = words[start : start + _WORDS_PER_POINT]
            point = _parse_point(coordinates)
            if frame is None or point is None:
                invalid_count += 1
            else:
                sightings.append(_Sighting(object_id, frame, to_pixels(*point, visuals[frame.input_index])))
    return sightings, invalid_count


def _parse_point(words: list[str]) -> Point | None:
    """Return a point in the model's coordinates, or None if it is incomplete or outside the picture."""
    if len(words) != 2:
        return None
    x = parse_number(words[0])
    y = parse_number(words[1])
    if x is None or y is None:
        return None
    is_inside = 0 <= x <= COORDINATE_SCALE and 0 <= y <= COORDINATE_SCALE
    return (x, y) if is_inside else None


def _find_timed_input(keys: list[str], visuals: Sequence[Visual]) -> int | None:
    """Return the index of the clip whose times a tag's keys are, or None if they are the numbers of images.

    The model does not name the clip, so this is the latest of those that hold the most of the times.
    """
    if visuals[0].layout.is_video:  # A video is always the only input.
        return 0
    clip_indices = [index for index, visual in enumerate(visuals) if visual.layout.frames]
    if not clip_indices or not any("." in key for key in keys):
        return None
    times = [time_s for time_s in map(parse_number, keys) if time_s is not None]

    def count_times_held(index: int) -> int:
        visual = visuals[index]
        start_s, end_s = (visual.media.region and visual.media.region.span) or (0, visual.layout.timeline.duration)
        return sum(start_s - TIME_TOLERANCE_S <= time_s <= end_s + TIME_TOLERANCE_S for time_s in times)

    return max(reversed(clip_indices), key=count_times_held)


def _find_frame(key: float | None, visuals: Sequence[Visual], timed_input: int | None) -> _Frame | None:
    """Return what a group's key refers to, or None if there is no such time or image."""
    if key is None:
        return None
    if timed_input is not None:
        return _Frame(timed_input, key) if is_within_clip(key, visuals[timed_input]) else None
    images = []
    for input_index, visual in enumerate(visuals):
        if visual.layout.frames:  # The model numbers each still like any other image.
            images += [_Frame(input_index, time_s) for time_s in visual.layout.times]
        else:
            images.append(_Frame(input_index, None))
    if key.is_integer() and 1 <= key <= len(images):
        return images[int(key) - 1]
    return None


def _build_marks(sightings: list[_Sighting], label: str, is_tracking: bool) -> list[Mark]:
    """Return a point for each sighting. When tracking, the sightings of one object in a clip form a track instead."""
    marks = []
    tracks: dict[tuple[int, str], dict[float, Point]] = {}  # By input and object, the point at each time.
    for object_id, (input_index, time_s), point in sightings:
        if time_s is None:
            marks.append(Mark("point", (point,), label, input_index))
        elif is_tracking:
            tracks.setdefault((input_index, object_id), {})[time_s] = point
        else:
            marks.append(Mark("point", (point,), label, input_index, (time_s,)))
    for (input_index, _), points_by_time in tracks.items():
        times = tuple(sorted(points_by_time))
        points = tuple(points_by_time[time_s] for time_s in times)
        marks.append(Mark("track", points, label, input_index, times))
    return marks
