"""Formatting quantities for people to read."""

import math
from collections.abc import Sequence


def format_bytes(count: float) -> str:
    """Return a size in decimal units, such as "513 MB" or "8.9 GB"."""
    if count < 1e6:
        return f"{count / 1e3:.0f} kB"
    if count < 0.9995e9:  # Anything more would round to "1000 MB".
        return f"{count / 1e6:.0f} MB"
    if count < 1e11:
        return f"{count / 1e9:.1f} GB"
    return f"{count / 1e9:.0f} GB"


def format_size(size: Sequence[int]) -> str:
    """Return a width and a height, such as "640 × 480"."""
    return f"{size[0]} × {size[1]}"


def format_duration(seconds: float) -> str:
    """Return a rough duration, such as "45 s", "12 min" or "2.5 h". It is never less than a second."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def plural(count: int, noun: str) -> str:
    """Return the count with its noun, such as "1 page" or "1,200 pages"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_money(dollars: float) -> str:
    """Return an amount to the cent, or below ten cents, to two significant digits."""
    decimals = 2
    if 0 < dollars < 0.1:
        decimals = 1 - math.floor(math.log10(dollars))
    return f"${dollars:,.{decimals}f}"


def format_clock(seconds: float) -> str:
    """Return a time in a clip to a tenth of a second, such as "1:02.5" or "1:00:20.0"."""
    minutes, tenths = divmod(round(seconds * 10), 600)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}:{minutes:02}:{tenths / 10:04.1f}"
    return f"{minutes}:{tenths / 10:04.1f}"
