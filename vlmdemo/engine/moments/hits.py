"""Narrows a moment to the frames that were hits.

A moment's edges lie between a hit and a miss, so the frame at an edge may not show the thing at all. Whatever shows a
moment, or asks about it, goes by its hits.
"""

import math
from typing import NamedTuple

from vlmdemo.engine.answer import Scan

_ROUNDING_S = 0.000501  # A check's time is rounded to the millisecond, and so may lie just before its frame.


class Hits(NamedTuple):
    """Times in whole milliseconds, each rounded towards the inside of its frame."""

    first_s: float  # When the first hit comes on screen.
    last_s: float  # When the last one does.
    end_s: float  # When the last one leaves it.


def find_hits(scan: Scan, moment: tuple[float, float], fps: float) -> Hits:
    """Return the times of a moment's first and last hit. A moment with no check in it keeps its edges."""
    start_s, end_s = moment
    indices = [
        math.floor((time_s + _ROUNDING_S) * fps)
        for time_s, probability in scan.checks
        if start_s <= time_s <= end_s and probability >= Scan.THRESHOLD
    ]
    if not indices:
        return Hits(start_s, end_s, end_s)

    def to_milliseconds(index: int) -> float:
        return round(1000 * index / fps, 6)

    return Hits(
        first_s=max(math.ceil(to_milliseconds(min(indices))) / 1000, start_s),
        last_s=max(math.ceil(to_milliseconds(max(indices))) / 1000, start_s),
        end_s=min(math.floor(to_milliseconds(max(indices) + 1)) / 1000, end_s),
    )
