"""A value for each visual token, mapped back through the layout: attention, and what pruning dropped."""

import string
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, product

from vlmdemo.answer import Attention
from vlmdemo.families.layout import Grid, Layout, Visual
from vlmdemo.views.scene import Layer, Shape, edges, layer

_DIGITS = string.digits + string.ascii_lowercase
# From dark to light, as in the inferno colour map, so that it reads without colour vision too.
_HEAT = ((4, 4, 30, 165), (87, 16, 110, 135), (188, 55, 84, 135), (249, 142, 9, 150), (252, 255, 164, 175))
_TOP_SHARE = 0.01  # of the cells saturate, or a single sink token would leave all else dark


def pruning_layer(layout: Layout, kept: bytes | None) -> Layer:
    groups = _groups(kept or b"", layout)
    values = ["".join("0" if stayed else "1" for stayed in group) for group in groups]
    shapes = [{"kind": "cells", **edges(layout.grids[0]), "values": values}] if kept else []
    return layer("Dropped tokens", "area", "#6b7280", shapes, ramp=["#00000000", "#6b7280e6"], dropped=True)


def attention_layers(visuals: Sequence[Visual], attention: Attention, word: str = "") -> list[Layer]:
    """One for each input, all on the same scale."""
    maps = [
        [spread_out(visual.layout, group) for group in _groups(weights, visual.layout)]
        for visual, weights in zip(visuals, attention.weights, strict=True)
    ]
    ranked = sorted(value for groups in maps for grids in groups for values in grids for value in values)
    top = ranked[int((len(ranked) - 1) * (1 - _TOP_SHARE) + 0.5)] or ranked[-1] or 1.0
    return [
        layer("Attention", "ramp", "#f98e09", _cells(visual.layout, groups, top), ramp=_ramp(), word=word)
        for visual, groups in zip(visuals, maps, strict=True)
    ]


def spread_out(layout: Layout, weights: Sequence[float]) -> list[list[float]]:
    """One group's weights on its grids of crops. A token of the global view shares its weight among those it covers."""
    starts = accumulate((grid.tokens for grid in layout.grids), initial=0)
    parts = [(grid, weights[at : at + grid.tokens]) for grid, at in zip(layout.grids, starts, strict=False)]
    overviews = [part for part in parts if part[0].overview]
    return [
        [
            weight + sum(_share(*overview, across, down) for overview in overviews)
            for weight, (down, across) in zip(own, product(pairwise(grid.ys), pairwise(grid.xs)), strict=True)
        ]
        for grid, own in parts
        if not grid.overview
    ]


def _share(grid: Grid, weights: Sequence[float], across: tuple[float, float], down: tuple[float, float]) -> float:
    return sum(
        weights[row * grid.columns + column] * tall * wide
        for (row, tall), (column, wide) in product(_covered(grid.ys, *down), _covered(grid.xs, *across))
    )


def _covered(lines: Sequence[float], start: float, end: float) -> Iterator[tuple[int, float]]:
    """The cells along one axis that a stretch meets, each with the share of it that is covered."""
    for at in range(max(bisect_right(lines, start) - 1, 0), len(lines) - 1):
        if lines[at] >= end:
            return
        yield at, (min(end, lines[at + 1]) - max(start, lines[at])) / (lines[at + 1] - lines[at])


def _groups(values: Sequence[float], layout: Layout) -> list[Sequence[float]]:
    return [values[at : at + layout.group_tokens] for at in range(0, len(values), layout.group_tokens)]


def _cells(layout: Layout, groups: list[list[list[float]]], top: float) -> Iterator[Shape]:
    for at, grid in enumerate(grid for grid in layout.grids if not grid.overview):
        values = ["".join(_DIGITS[round(min(value / top, 1) * 35)] for value in grids[at]) for grids in groups]
        yield {"kind": "cells", **edges(grid), "values": values}


def _ramp() -> list[str]:
    colours = []
    for level in range(len(_DIGITS)):
        stop, part = divmod(level * (len(_HEAT) - 1) / len(_DIGITS), 1)
        channels = zip(_HEAT[int(stop)], _HEAT[int(stop) + 1], strict=True)
        colours.append("#" + bytes(round(low + (high - low) * part) for low, high in channels).hex())
    return colours
