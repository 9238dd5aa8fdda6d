"""The arithmetic of a heat map, which lays a weight for each visual token, such as its attention, over the picture."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from statistics import fmean
from typing import NamedTuple

from vlmdemo.families.layout import Box, Grid, Layout

# This share of the mean is added to each divisor. Otherwise a token with almost no attention could get the top ratio.
_FLOOR_SHARE = 0.01


class _WeightedGrid(NamedTuple):
    grid: Grid
    weights: Sequence[float]  # One for each token, row by row.


def divide_by_neutral(weights: Sequence[float], neutral: Sequence[float]) -> list[float]:
    """Divide the attention for the user's question by that for a neutral prompt, which asks for a general description.

    This cancels out the tokens that the model attends to whatever it is asked.
    """
    floor = _FLOOR_SHARE * fmean(neutral)
    if floor == 0:
        floor = 1.0
    return [weight / (neutral_weight + floor) for weight, neutral_weight in zip(weights, neutral, strict=True)]


def spread_global_view(layout: Layout, weights: Sequence[float]) -> list[list[float]]:
    """Return the weights of one group's tokens as a list for each grid but the global view's.

    Each token of the global view shares out its weight among the other tokens that it covers.
    """
    weighted_grids = _split_by_grid(layout, weights)
    global_views = [weighted for weighted in weighted_grids if weighted.grid.overview]
    heat_maps = []
    for grid, grid_weights in weighted_grids:
        if grid.overview:
            continue
        heat_map = []
        for weight, cell in zip(grid_weights, _list_cells(grid), strict=True):
            heat_map.append(weight + sum(_sum_weight_within(view, cell) for view in global_views))
        heat_maps.append(heat_map)
    return heat_maps


def _split_by_grid(layout: Layout, weights: Sequence[float]) -> list[_WeightedGrid]:
    weighted_grids = []
    start = 0
    for grid in layout.grids:
        weighted_grids.append(_WeightedGrid(grid, weights[start : start + grid.tokens]))
        start += grid.tokens
    return weighted_grids


def _list_cells(grid: Grid) -> list[Box]:
    """Return the rectangle of each token, row by row."""
    return [(left, top, right, bottom) for top, bottom in pairwise(grid.ys) for left, right in pairwise(grid.xs)]


def _sum_weight_within(view: _WeightedGrid, box: Box) -> float:
    """Return how much of a grid's weight lies in `box`. A token counts by the share of its area that is covered."""
    grid, weights = view
    left, top, right, bottom = box
    rows = _find_covered_cells(grid.ys, top, bottom)
    columns = _find_covered_cells(grid.xs, left, right)
    return sum(
        weights[row * grid.columns + column] * row_share * column_share
        for (row, row_share), (column, column_share) in product(rows, columns)
    )


def _find_covered_cells(edges: Sequence[float], start: float, end: float) -> Iterator[tuple[int, float]]:
    """Yield the index of each cell along one axis that an interval meets, with the share of it that is covered."""
    first_cell = max(bisect_right(edges, start) - 1, 0)
    for cell in range(first_cell, len(edges) - 1):
        cell_start, cell_end = edges[cell], edges[cell + 1]
        if cell_start >= end:
            return
        overlap = min(end, cell_end) - max(start, cell_start)
        yield cell, overlap / (cell_end - cell_start)
