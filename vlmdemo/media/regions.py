"""Parse a region of a picture or clip as people write it, and cut it out."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from vlmdemo.core.errors import UserError
from vlmdemo.core.units import format_size
from vlmdemo.media.items import Clip, Media, Picture, PixelBox, Region, Size

# A region of a PDF is rendered anew with up to this many pixels. That is enough for 4,096 tokens of Qwen3-VL, and for
# the most detailed input that any other supported model takes.
_MAX_RENDERED_PIXELS = 2048**2
_MAX_RENDERED_SIDE = 8192
_SPAN_TOLERANCE_S = 0.01  # A span may end this far past the clip without a note.
_MAX_NUMBER = 1e9
_NUMBER_SEPARATOR = re.compile(r"\s*[,;]\s*|\s+")


def parse_region(box: object = None, span: object = None) -> Region | None:
    """Return the region with this box and span, or None if neither is given. The box grows to whole pixels.

    Each may be a text such as `10,20,300,400`, a sequence of numbers, an empty text or None.
    """
    corners = _parse_numbers(box, 4, name="region", expected="X0,Y0,X1,Y1 in pixels, such as 40,100,600,300")
    times = _parse_numbers(span, 2, name="span", expected="START,END in seconds, such as 2,4.5")
    if not corners and not times:
        return None
    return Region(
        box=_make_box(corners, as_written=box) if corners else None,
        span=_make_span(times, as_written=span) if times else None,
    )


def _parse_numbers(value: object, count: int, name: str, expected: str) -> list[float]:
    """Return exactly `count` numbers, or none if the value is empty. `name` and `expected` go in the error."""
    if value is None:
        return []
    parts: Iterable
    if isinstance(value, str):
        if not value.strip():
            return []
        without_brackets = value.strip().strip("[]()").strip()
        parts = _NUMBER_SEPARATOR.split(without_brackets)
    elif isinstance(value, Iterable):
        parts = value
    else:
        parts = [value]
    try:
        numbers = [float(part) for part in parts]
    except (TypeError, ValueError, OverflowError):
        numbers = []
    are_in_range = all(abs(number) < _MAX_NUMBER for number in numbers)  # NaN fails this too.
    if len(numbers) != count or not are_in_range:
        raise UserError(f"The {name} is {value!r}; it must be {expected}.")
    return numbers


def _make_box(corners: Sequence[float], as_written: object) -> PixelBox:
    left, top, right, bottom = corners
    if left >= right or top >= bottom:
        raise UserError(
            f"The region is {as_written!r}, which holds nothing. Give its top left corner and then its bottom right, "
            "not its width and height."
        )
    has_fraction = any(not value.is_integer() for value in corners)
    if has_fraction and max(corners) <= 1:
        raise UserError(f"The region is {as_written!r}; it must be in the picture's pixels, not in shares of it.")
    return round_box_outward(corners)


def _make_span(times: Sequence[float], as_written: object) -> tuple[float, float]:
    start_s, end_s = times
    if not 0 <= start_s < end_s:
        raise UserError(f"The span is {as_written!r}; it must begin at 0 or later, and end after it begins.")
    return start_s, end_s


def round_box_outward(box: Iterable[float]) -> PixelBox:
    """Return the smallest box of whole pixels that covers this one."""
    left, top, right, bottom = box
    return math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)


def cut_region(media: Media, region: Region | None) -> Media:
    """Return a region of a picture or clip. What reaches past its edge or its end is left out, with a note.

    The region is always taken from the whole, even if `media` is a region itself. With None, the whole is returned.
    """
    whole = media.whole
    if region is None:
        return whole
    notes = list(whole.notes)

    span = region.span
    if span:
        if not isinstance(whole, Clip):
            raise UserError(f"{whole.name} is a picture, so it has no span of time. Leave the span out.")
        span = _clamp_span(span, whole)
        if span != region.span:
            notes.append(f"The span reaches past the clip, and ends with it at {whole.timeline.duration:.2f} s.")

    box = region.box
    size = whole.size
    if box:
        box = _clamp_box(box, whole)
        if box != region.box:
            notes.append(f"The region reaches past the edge of {format_size(whole.size)} pixels, and is cut there.")
        left, top, right, bottom = box
        size = (right - left, bottom - top)
        zoom = _choose_zoom(size) if isinstance(whole, Picture) and whole.scalable else 1
        if zoom > 1:
            size = (round(size[0] * zoom), round(size[1] * zoom))
            notes.append(f"The region is rendered anew, {zoom:.1f} times as fine.")
    return replace(whole, size=size, notes=tuple(notes), region=Region(box, span), cut_from=whole)


def _clamp_span(span: tuple[float, float], whole: Clip) -> tuple[float, float]:
    start_s, end_s = span
    duration_s = whole.timeline.duration
    if start_s >= duration_s:
        raise UserError(f"The span begins at {start_s:g} s, and {whole.name} is only {duration_s:.2f} s long.")
    if end_s > duration_s + _SPAN_TOLERANCE_S:
        return start_s, round(duration_s, 3)
    return span


def _clamp_box(box: PixelBox, whole: Media) -> PixelBox:
    width, height = whole.size
    left = max(box[0], 0)
    top = max(box[1], 0)
    right = min(box[2], width)
    bottom = min(box[3], height)
    if left >= right or top >= bottom:
        raise UserError(f"The {Region(box)} lies outside {whole.name}, which is {format_size(whole.size)} upright.")
    return left, top, right, bottom


def _choose_zoom(size: Size) -> float:
    """Return the largest factor by which a region of this size may be rendered more finely."""
    return min(math.sqrt(_MAX_RENDERED_PIXELS / math.prod(size)), _MAX_RENDERED_SIDE / max(size))
