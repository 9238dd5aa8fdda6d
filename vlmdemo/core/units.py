"""Quantities as people read them."""

import math
from collections.abc import Sequence


def show_bytes(count: float) -> str:
    if count < 1e6:
        return f"{count / 1e3:.0f} kB"
    if count < 0.9995e9:
        return f"{count / 1e6:.0f} MB"
    return f"{count / 1e9:.1f} GB" if count < 1e11 else f"{count / 1e9:.0f} GB"


def show_size(size: Sequence[int]) -> str:
    return f"{size[0]} × {size[1]}"


def show_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def show_money(dollars: float) -> str:
    """To the cent, or with two figures where that is finer."""
    return f"${dollars:,.{2 if dollars >= 0.1 or dollars <= 0 else 1 - math.floor(math.log10(dollars))}f}"
