"""A value for each visual token, mapped back through the layout: attention, and what pruning dropped."""

import string
from collections.abc import Iterator, Sequence

from vlmdemo.engine.answer import Attention
from vlmdemo.families.heat import divide_by_neutral, spread_over_crops
from vlmdemo.families.layout import Layout, Visual
from vlmdemo.views.scene import Layer, Shape, edges, make_layer

_DIGITS = string.digits + string.ascii_lowercase
# From dark to light, as in the inferno colour map, so that it reads without colour vision too.
_HEAT = ((4, 4, 30, 165), (87, 16, 110, 135), (188, 55, 84, 135), (249, 142, 9, 150), (252, 255, 164, 175))
_TOP_SHARE = 0.01  # of the cells saturate, or a single sink token would leave all else dark


def build_pruning_layer(layout: Layout, kept: bytes | None) -> Layer:
    groups = _groups(kept, layout) if kept else []
    values = ["".join("0" if stayed else "1" for stayed in group) for group in groups]
    shapes = [{"kind": "cells", **edges(layout.grids[0]), "values": values}] if kept else []
    return make_layer("Dropped tokens", "area", "#6b7280", shapes, ramp=["#00000000", "#6b7280e6"], dropped=True)


def build_attention_layers(visuals: Sequence[Visual], attention: Attention, word: str = "") -> list[Layer]:
    """One for each input, all on the same scale. Where it comes with a neutral prompt's, it is divided by that."""
    each_input = (
        map(divide_by_neutral, attention.weights, attention.neutral) if attention.neutral else attention.weights
    )
    maps = [
        [spread_over_crops(visual.layout, group) for group in _groups(weights, visual.layout)]
        for visual, weights in zip(visuals, each_input, strict=True)
    ]
    ranked = sorted(value for groups in maps for grids in groups for values in grids for value in values)
    top = ranked[int((len(ranked) - 1) * (1 - _TOP_SHARE) + 0.5)] or ranked[-1] or 1.0
    return [
        make_layer("Attention", "ramp", "#f98e09", _cells(visual.layout, groups, top), ramp=_ramp(), word=word)
        for visual, groups in zip(visuals, maps, strict=True)
    ]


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
