"""A region of a picture or clip: reading one as people write it, and cutting it out."""

import math
import re
from collections.abc import Iterable
from dataclasses import replace

from vlmdemo.core.errors import UserError
from vlmdemo.core.units import show_size
from vlmdemo.media.items import Clip, Media, Picture, PixelBox, Region

_RENDERED_PIXELS = 2048**2  # enough for 4,096 tokens of Qwen3-VL, and for the largest layout of every other family


def parse_region(box: object = None, span: object = None) -> Region | None:
    """Each is a text such as `10,20,300,400`, a sequence of numbers, or nothing. The box grows to whole pixels."""
    corners = _numbers(box, 4, "region", "X0,Y0,X1,Y1 in pixels, such as 40,100,600,300")
    times = _numbers(span, 2, "span", "START,END in seconds, such as 2,4.5")
    if corners and not (corners[0] < corners[2] and corners[1] < corners[3]):
        raise UserError(
            f"The region is {box!r}, which holds nothing. Give its top left corner and then its bottom right, "
            "not its width and height."
        )
    if corners and max(corners) <= 1 and any(value % 1 for value in corners):
        raise UserError(f"The region is {box!r}; it must be in the picture's pixels, not in shares of it.")
    if times and not 0 <= times[0] < times[1]:
        raise UserError(f"The span is {span!r}; it must begin at 0 or later, and end after it begins.")
    if not (corners or times):
        return None
    return Region(round_box_outward(corners) if corners else None, (times[0], times[1]) if times else None)


def round_box_outward(box: Iterable[float]) -> PixelBox:
    left, top, right, bottom = box
    return math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)


def cut_region(media: Media, region: Region | None) -> Media:
    """Of the whole, also if `media` is a region itself. What reaches over the edge is left out, with a note."""
    whole = media.whole
    if region is None:
        return whole
    box, span, size, notes = region.box, region.span, whole.size, list(whole.notes)
    if span:
        if not isinstance(whole, Clip):
            raise UserError(f"{whole.name} is a picture, so it has no span of time. Leave the span out.")
        if span[0] >= (duration := whole.timeline.duration):
            raise UserError(f"The span begins at {span[0]:g} s, and {whole.name} is only {duration:.2f} s long.")
        if span[1] > duration + 0.01:
            notes.append(f"The span reaches past the clip, and ends with it at {duration:.2f} s.")
            span = span[0], round(duration, 3)
    if box:
        box = max(box[0], 0), max(box[1], 0), min(box[2], size[0]), min(box[3], size[1])
        if box[0] >= box[2] or box[1] >= box[3]:
            raise UserError(f"The {Region(region.box)} lies outside {whole.name}, which is {show_size(size)} upright.")
        if box != region.box:
            notes.append(f"The region reaches past the edge of {show_size(size)} pixels, and is cut there.")
        size = box[2] - box[0], box[3] - box[1]
        if isinstance(whole, Picture) and whole.scalable:
            zoom = min(math.sqrt(_RENDERED_PIXELS / math.prod(size)), 8192 / max(size))
            if zoom > 1:
                size = round(size[0] * zoom), round(size[1] * zoom)
                notes.append(f"The region is rendered anew, {zoom:.1f} times as fine.")
    return replace(whole, size=size, notes=tuple(notes), region=Region(box, span), cut_from=whole)


def _numbers(given: object, count: int, name: str, form: str) -> list[float]:
    if given is None or (isinstance(given, str) and not given.strip()):
        return []
    parts: Iterable = [given]
    if isinstance(given, str):
        parts = re.split(r"\s*[,;]\s*|\s+", given.strip().strip("[]()").strip())
    elif isinstance(given, Iterable):
        parts = given
    try:
        numbers = list(map(float, parts))
    except (TypeError, ValueError, OverflowError):
        numbers = []
    if len(numbers) != count or not all(abs(number) < 1e9 for number in numbers):
        raise UserError(f"The {name} is {given!r}; it must be {form}.")
    return numbers
