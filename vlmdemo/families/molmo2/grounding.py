"""Molmo2 answers with `<points>` and `<tracks>`. Their `coords` are groups: a key, then triples of id, x and y."""

import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import ClassVar, NamedTuple

from vlmdemo.families.grounding import SCALE, Grounding, has_clip, in_pixels, noted, number, within
from vlmdemo.families.layout import Visual
from vlmdemo.families.marks import GroundedAnswer, Mark, Point
from vlmdemo.media import Media

_TAG = re.compile(
    r"""<(?P<name>points|tracks)\b(?P<attributes>(?:[^"<>]|"[^"<]*+(?:"|\Z))*+)"""
    r"""(?:(?<=/)>|>(?P<label>(?:(?!</?(?:points|tracks)\b|</\w*\Z|<\Z).)*+)(?:</\w*+(?:>|\Z)|<\Z)?|\Z)""",
    re.DOTALL,
)
_COORDS, _ALT = re.compile(r'\bcoords="([^"]*)("?)'), re.compile(r'\balt="([^"]*)"')
_FIRST_MOLMOS = re.compile(r'\bx\d*="[\d.]+" y\d*="')  # its form of a point, on another scale


class _Sighting(NamedTuple):
    id: str
    input: int
    time: float | None
    point: Point


class Molmo2Grounding(Grounding):
    parser_script = r"""
for group in re.split(r"[\t:;,]", ";".join(re.findall(r'coords="([^"]*)"', answer))):
    values = group.split()[1:]  # after the picture's number or the time, each point is an id, x and y
    print([in_pixels(x, y) for x, y in zip(values[1::3], values[2::3])])
"""
    wordings: ClassVar = {"point": "Point to the {object}.", "track": "Track the {object}."}
    limitation = "it gives points and tracks only"

    def wording(self, task: str, media: Sequence[Media]) -> str:
        if task == "point" and len(media) > 1 and not has_clip(media):
            return "Point to the {object} in all images."
        return super().wording(task, media)

    def parse(self, text: str, visuals: Sequence[Visual]) -> GroundedAnswer:
        if not visuals:
            return GroundedAnswer([text])
        grounded, done, left_out = GroundedAnswer(), 0, 0
        for tag in _TAG.finditer(text):
            coords, alt = _COORDS.search(tag["attributes"]), _ALT.search(tag["attributes"])
            # In a value that is still open, the last number may lack digits.
            values = "" if not coords else coords[1] if coords[2] else coords[1].rstrip("0123456789.")
            label = (tag["label"] or (alt[1] if alt else "")).strip()
            sightings = list(_sightings(values, visuals))
            left_out += sightings.count(None)
            if marks := _marks(list(filter(None, sightings)), label, tracks=tag["name"] == "tracks"):
                grounded.parts.append(text[done : tag.start()])
                grounded.add_mention(label, marks)
                done = tag.end()
        grounded.parts.append(text[done:])
        left_out += len(_FIRST_MOLMOS.findall(text))
        return noted(grounded, visuals, left_out, names_input=True)


def _sightings(coords: str, visuals: Sequence[Visual]) -> Iterator[_Sighting | None]:
    """None for one that cannot be drawn."""
    for group in re.split(r"[;:,\t]", coords):
        key, *words = group.split() or [""]
        place = _place(number(key), visuals)
        for id, x, y in zip_longest(words[::3], map(number, words[1::3]), map(number, words[2::3])):
            if place and x is not None and y is not None and 0 <= x <= SCALE and 0 <= y <= SCALE:
                yield _Sighting(id, *place, in_pixels(x, y, visuals[place[0]]))
            else:
                yield None


def _place(key: float | None, visuals: Sequence[Visual]) -> tuple[int, float | None] | None:
    """A key is a time where the model got a video, and otherwise an image's number, each still counting as one."""
    if key is None:
        return None
    if visuals[0].layout.is_video:
        return (0, key) if within(key, visuals[0]) else None
    images = [(at, time) for at, visual in enumerate(visuals) for time in [*visual.layout.times] or (None,)]
    return images[int(key) - 1] if key.is_integer() and 1 <= key <= len(images) else None


def _marks(sightings: list[_Sighting], label: str, tracks: bool) -> list[Mark]:
    marks, paths = [], dict[tuple[int, str], dict[float, Point]]()
    for id, at, time, point in sightings:
        if tracks and time is not None:
            paths.setdefault((at, id), {})[time] = point
        else:
            marks.append(Mark("point", (point,), label, at, () if time is None else (time,)))
    for (at, _), path in paths.items():
        times = tuple(sorted(path))
        marks.append(Mark("track", tuple(path[time] for time in times), label, at, times))
    return marks
