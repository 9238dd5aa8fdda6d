"""A value for each visual token, laid over the picture."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, product
from statistics import fmean

from vlmdemo.families.layout import Grid, Layout

_FLOOR = 0.01  # of the mean, so that a token that neither prompt attends to cannot come out on top


def divide_by_neutral(weights: Sequence[float], neutral: Sequence[float]) -> list[float]:
    """Attention divided by a neutral prompt's, which cancels what draws the model whatever it is asked."""
    floor = _FLOOR * fmean(neutral) or 1.0
    return [weight / (usual + floor) for weight, usual in zip(weights, neutral, strict=True)]


def spread_over_crops(layout: Layout, weights: Sequence[float]) -> list[list[float]]:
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
