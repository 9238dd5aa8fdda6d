"""Build the layers that colour each visual token: the attention heat map, and the tokens that pruning dropped.

*Pruning* drops a share of a video's tokens after the vision tower, so that the language model has fewer to read.
"""

import string
from collections.abc import Sequence

from vlmdemo.engine.answer import Attention
from vlmdemo.families.heat import divide_by_neutral, spread_global_view
from vlmdemo.families.layout import Layout, Visual
from vlmdemo.views.scene import CellsShape, Layer, convert_grid_to_lines, make_layer

_BASE_36_DIGITS = string.digits + string.ascii_lowercase
# These RGBA colours go from dark to light, as in the inferno colour map, so that they read without colour vision too.
_HEAT_STOPS = ((4, 4, 30, 165), (87, 16, 110, 135), (188, 55, 84, 135), (249, 142, 9, 150), (252, 255, 164, 175))
# This share of the cells gets the hottest colour. Otherwise one token with extreme attention would leave the rest dark.
_SATURATED_SHARE = 0.01
_DROPPED_RAMP = ("#00000000", "#6b7280e6")  # A kept token stays clear, and a dropped one is covered in grey.

_GroupHeat = list[list[float]]  # For one frame group: the weights of the cells of each grid but the global view's.


def build_pruning_layer(layout: Layout, pruning_mask: bytes | None) -> Layer:
    """Return a layer that greys out the dropped tokens. The mask has a byte for each token, which is 1 if it stayed."""
    shapes: list[CellsShape] = []
    if pruning_mask:
        values = []
        for group in _split_into_frame_groups(pruning_mask, layout):
            values.append("".join("0" if is_kept else "1" for is_kept in group))
        grid = layout.grids[0]  # The models that can prune have one grid for each frame group.
        shapes.append({"kind": "cells", **convert_grid_to_lines(grid), "values": values})
    return make_layer("Dropped tokens", "area", "#6b7280", shapes, ramp=list(_DROPPED_RAMP), dropped=True)


def build_attention_layers(visuals: Sequence[Visual], attention: Attention, word: str = "") -> list[Layer]:
    """Return a heat map for each input, all on the same colour scale.

    If the attention comes with that for a neutral prompt, which asks for a general description, it is divided by it.
    That cancels out the tokens that the model attends to whatever it is asked. The global view has no heat map of its
    own: its weights are added to the cells that it covers.
    """
    weights_by_input: Sequence[Sequence[float]] = attention.weights
    if attention.neutral:
        weights_by_input = list(map(divide_by_neutral, attention.weights, attention.neutral))

    heat_by_input = []
    for visual, weights in zip(visuals, weights_by_input, strict=True):
        groups = _split_into_frame_groups(weights, visual.layout)
        heat_by_input.append([spread_global_view(visual.layout, group) for group in groups])

    saturation = _find_saturation_weight(heat_by_input)
    layers = []
    for visual, heat in zip(visuals, heat_by_input, strict=True):
        shapes = _build_heat_shapes(visual.layout, heat, saturation)
        layers.append(make_layer("Attention", "ramp", "#f98e09", shapes, ramp=_build_heat_ramp(), word=word))
    return layers


def _split_into_frame_groups(token_values: Sequence[float], layout: Layout) -> list[Sequence[float]]:
    group_size = layout.group_tokens
    return [token_values[start : start + group_size] for start in range(0, len(token_values), group_size)]


def _find_saturation_weight(heat_by_input: Sequence[Sequence[_GroupHeat]]) -> float:
    """Return the weight from which a cell gets the hottest colour. It is never 0, since weights are divided by it."""
    weights: list[float] = []
    for heat in heat_by_input:
        for group_heat in heat:
            for grid_weights in group_heat:
                weights += grid_weights
    weights.sort()
    percentile_index = int((len(weights) - 1) * (1 - _SATURATED_SHARE) + 0.5)
    if weights[percentile_index]:
        return weights[percentile_index]
    largest_weight = weights[-1]
    return largest_weight if largest_weight else 1.0


def _build_heat_shapes(layout: Layout, heat: Sequence[_GroupHeat], saturation: float) -> list[CellsShape]:
    grids = [grid for grid in layout.grids if not grid.overview]
    shapes: list[CellsShape] = []
    for index, grid in enumerate(grids):
        values = [_encode_as_digits(group_heat[index], saturation) for group_heat in heat]
        shapes.append({"kind": "cells", **convert_grid_to_lines(grid), "values": values})
    return shapes


def _encode_as_digits(weights: Sequence[float], saturation: float) -> str:
    """Return a base-36 digit for each weight, from `0` for none to `z` for `saturation` or more."""
    top_level = len(_BASE_36_DIGITS) - 1
    levels = (round(min(weight / saturation, 1) * top_level) for weight in weights)
    return "".join(_BASE_36_DIGITS[level] for level in levels)


def _build_heat_ramp() -> list[str]:
    """Return a `#rrggbbaa` colour for each base-36 digit, interpolated between the stops."""
    colours = []
    for level in range(len(_BASE_36_DIGITS)):
        # The position stays below the last stop, so that there is always a next one.
        position = level * (len(_HEAT_STOPS) - 1) / len(_BASE_36_DIGITS)
        stop = int(position)
        fraction = position - stop
        channel_ranges = zip(_HEAT_STOPS[stop], _HEAT_STOPS[stop + 1], strict=True)
        channels = [round(start + (end - start) * fraction) for start, end in channel_ranges]
        colours.append("#" + bytes(channels).hex())
    return colours
