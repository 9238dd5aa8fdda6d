"""Measures how an image processor cuts up a picture, knowing nothing about the processor.

Resizing, cropping, padding and normalizing are linear. So the processor is given four *probes* of the picture's size:

- Black, and one plain colour. Their difference gives the normalization, and where they come out alike is padding.
- Two patterns in which a pixel's colour tells its x, and its y. A ramp in red gives the rough place. A wave in green
  and blue gives the exact one, for which 256 levels would be too few.

That tells for each pixel of the output which point of the picture it came from. A *crop* is a rectangle of output
pixels whose points are evenly spaced. If the output is anything else, the probe does not fit. See `blocks.py` for how
a tensor is read as pixels.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from vlmdemo.families.layout import Box
from vlmdemo.families.other.blocks import Array, Blocks, Indices, list_readings
from vlmdemo.media import Size

Process = Callable[[Image.Image], Mapping[str, Array]]  # It returns a processor's floating-point outputs, by name.

_PLAIN_COLOUR = (255, 170, 85)  # Its channels differ, so that they can be told apart.
_WAVES_PER_PICTURE = 12  # Even a small global view still resolves this many.
_MIN_WAVELENGTH_PX = 32
_WAVE_PRECISION = 1 / 200  # Of a wavelength. Rounding to whole levels leaves a point uncertain by less than this.
_GAIN_TOLERANCE = 0.03  # A pixel that differs more from the plain colour has padding blended into it.
_EDGE_PX = 1  # Resampling bends the patterns this close to the picture's edge.
_MAX_STRAY_SHARE = 0.02  # Of a crop's pixels, which may lie more than a pixel from where they belong.
_SAME_SCALE_TOLERANCE = 0.003
_SLIVER_SHARE = 0.1  # A crop whose picture is no wider than this share of it is too thin to tell its own scale.


class DoesNotFit(Exception):
    """The processor does something other than resizing, cropping and padding."""


class TracedCrop(NamedTuple):
    """A crop: what it shows, and where its pixels are in the processor's output."""

    box: Box  # In the picture's pixels. It reaches beyond the picture where the crop has padding.
    pixels: Size
    resized: Size  # The size of the whole picture at this crop's scale.
    tensor_name: str
    blocks: Blocks
    block_grid: Indices  # The index of each of its blocks, as [rows, columns].
    black: Array  # The output for level 0, as [channels].
    gain: Array  # What each further level adds to that.

    def extract(self, tensors: Mapping[str, Array]) -> Image.Image:
        """Return this crop as a picture, given the processor's outputs for any picture of the probed size."""
        blocks = self.blocks.split(tensors[self.tensor_name])[self.block_grid]  # [rows, columns, channels, y, x]
        width, height = self.pixels
        values = blocks.transpose(0, 3, 1, 4, 2).reshape(height, width, 3)
        levels = (values - self.black) / self.gain
        return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))


class _Response(NamedTuple):
    """What is kept of one output for one probe."""

    mean: float
    samples: dict[Blocks, Array]  # Some of its pixels, under each way in which it might be read.


class _Axis(NamedTuple):
    """The width or the height of the probed picture."""

    length: int
    wavelength: float


class _Samples(NamedTuple):
    """Some pixels of one crop, along one axis: where each is in the crop, and where it came from in the picture."""

    centres: Array
    positions: Array
    pixel_count: int  # The crop's length.


class _Span(NamedTuple):
    """A crop's start and end along one axis of the picture, and that axis's length at the crop's scale."""

    start: float
    end: float
    resized_length: int


def trace_crops(process: Process, size: Size) -> list[TracedCrop]:
    """Return the crops that a processor makes of a picture of this size, in its own order, or raise DoesNotFit."""
    wavelength = max(max(size) / _WAVES_PER_PICTURE, _MIN_WAVELENGTH_PX)
    x_axis, y_axis = (_Axis(length, wavelength) for length in size)
    thin_probes = [
        np.zeros((1, 1, 3), np.uint8),
        np.full((1, 1, 3), _PLAIN_COLOUR, np.uint8),
        _draw_pattern(x_axis)[None],
        _draw_pattern(y_axis)[:, None],
    ]
    responses = []
    for pixels in thin_probes:
        outputs = process(Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST))
        # An output can take hundreds of megabytes, so it is thinned out before the next is made.
        responses.append({(name, tensor.shape): _thin_out(tensor) for name, tensor in outputs.items()})
    if any(response.keys() != responses[0].keys() for response in responses):
        raise DoesNotFit("The shape of the output depends on what the picture shows.")

    crops: list[TracedCrop] = []
    for name, shape in responses[0]:
        own_responses = [response[name, shape] for response in responses]
        is_constant = len({response.mean for response in own_responses}) == 1  # As a mask or a size is.
        if not is_constant:
            crops += _trace_output(name, own_responses, x_axis, y_axis)
    if not crops:
        raise DoesNotFit("The output has no pixels.")
    return crops


def _draw_pattern(axis: _Axis) -> Array:
    """Return a line of pixels, [length, channels], in which each one's colour tells its position."""
    positions = np.arange(axis.length) + 0.5
    angles = 2 * np.pi * positions / axis.wavelength
    shares = np.stack([positions / axis.length, (1 + np.sin(angles)) / 2, (1 + np.cos(angles)) / 2], axis=-1)
    return (255 * shares).round().astype(np.uint8)


def _read_pattern(levels: Array, axis: _Axis) -> Array:
    """Return the position that each pixel of a pattern tells. `levels` has the channels last."""
    ramp, sine, cosine = np.moveaxis(levels, -1, 0)
    rough_position = ramp / 255 * axis.length
    within_wave = np.arctan2(sine - 127.5, cosine - 127.5) / (2 * np.pi) * axis.wavelength
    whole_waves = np.round((rough_position - within_wave) / axis.wavelength)
    return whole_waves * axis.wavelength + within_wave


def _thin_out(tensor: Array) -> _Response:
    samples = {blocks: blocks.sample(tensor) for blocks in list_readings(tensor.shape)}
    return _Response(float(tensor.mean()), samples)


def _trace_output(name: str, responses: Sequence[_Response], x_axis: _Axis, y_axis: _Axis) -> list[TracedCrop]:
    """Return the crops in one output, under the first reading in which it has any."""
    problem = DoesNotFit(f"The numbers of {name} are in no known order.")
    for blocks in responses[0].samples:
        try:
            return _trace_blocks(name, blocks, [response.samples[blocks] for response in responses], x_axis, y_axis)
        except DoesNotFit as error:
            problem = error
    raise problem


def _trace_blocks(name: str, blocks: Blocks, samples: list[Array], x_axis: _Axis, y_axis: _Axis) -> list[TracedCrop]:
    """Return the crops in one output. `samples` has [blocks, rows, columns, channels] for each probe."""
    black, plain, x_pattern, y_pattern = samples
    gains = (plain - black) / _PLAIN_COLOUR
    responds = (gains != 0).all(axis=-1)
    if not responds.any():
        raise DoesNotFit("No pixel follows the picture in all its channels.")
    gain = np.median(gains[responds], axis=0)
    black_level = np.median(black[responds], axis=0)
    is_picture = (abs(gains / gain - 1) < _GAIN_TOLERANCE).all(axis=-1)
    xs = np.where(is_picture, _read_pattern((x_pattern - black) / gain, x_axis), np.nan)
    ys = np.where(is_picture, _read_pattern((y_pattern - black) / gain, y_axis), np.nan)

    groups = blocks.group_by_crop(np.flatnonzero(is_picture.any(axis=(1, 2))))
    if not groups:
        raise DoesNotFit("The pixels do not follow the picture evenly.")
    grids = [_arrange_patches(indices, xs, ys, blocks) if blocks.are_patches else indices[None] for indices in groups]
    x_samples = [_collect_samples(xs[grid], blocks.sampled_columns, blocks.width) for grid in grids]
    y_samples = [_collect_samples(ys[grid.T].swapaxes(2, 3), blocks.sampled_rows, blocks.height) for grid in grids]

    crops = []
    for grid, across, down in zip(grids, _fit_spans(x_samples, x_axis), _fit_spans(y_samples, y_axis), strict=True):
        box = (across.start, down.start, across.end, down.end)
        pixels = (grid.shape[1] * blocks.width, grid.shape[0] * blocks.height)
        resized = (across.resized_length, down.resized_length)
        crops.append(TracedCrop(box, pixels, resized, name, blocks, grid, black_level, gain))
    return crops


def _arrange_patches(indices: Indices, xs: Array, ys: Array, blocks: Blocks) -> Indices:
    """Return the indices of one crop's patches as [rows, columns], whatever their order in the output."""
    columns = _rank_patches(xs[indices], blocks.sampled_columns)
    rows = _rank_patches(ys[indices].swapaxes(1, 2), blocks.sampled_rows)
    shape = (rows.max() + 1, columns.max() + 1)
    if shape[0] * shape[1] != len(indices):
        raise DoesNotFit("The patches do not make a grid.")
    grid = np.full(shape, -1)
    grid[rows, columns] = indices
    if (grid < 0).any():
        raise DoesNotFit("Some patches show the same place.")
    return grid


def _rank_patches(positions: Array, sampled: Indices) -> Indices:
    """Return each patch's column or row. `positions` is [patches, lines, samples], with NaN for padding."""
    extents = positions[..., -1] - positions[..., 0]
    if np.isnan(extents).all():
        raise DoesNotFit("The picture is thinner than a patch.")
    step = np.nanmedian(extents) / sampled[-1]  # The picture's pixels for one of the patch's.
    starts = np.nanmean(positions - step * sampled, axis=(1, 2))
    order = starts.argsort()
    half_a_patch = step * sampled[-1] / 2
    begins_next = np.diff(starts[order], prepend=starts.min()) > half_a_patch
    ranks = np.empty(len(starts), np.int64)
    ranks[order] = begins_next.cumsum()
    return ranks


def _collect_samples(positions: Array, sampled: Indices, block_length: int) -> _Samples:
    """Return a crop's samples, without its padding.

    `positions` is [blocks across the axis, blocks along it, samples across it, samples along it].
    """
    block_count = positions.shape[1]
    block_starts = np.arange(block_count)[:, None, None] * block_length
    centres = np.broadcast_to(block_starts + sampled + 0.5, positions.shape)
    is_picture = ~np.isnan(positions)
    return _Samples(centres[is_picture], positions[is_picture].astype(float), block_count * block_length)


def _fit_spans(crops: Sequence[_Samples], axis: _Axis) -> list[_Span]:
    """Return where each crop lies along one axis. Those that are cut from one resized picture share their scale."""
    estimates = [_estimate_resized_length(samples, axis) for samples in crops]
    lengths: dict[tuple[int, ...], int] = {}  # The resized length, by the indices of the crops that share it.
    spans = []
    for index, samples in enumerate(crops):
        # A sliver is the end of the crop before it, or else the beginning of the next.
        neighbours = [*estimates[index::-1], *estimates[index:]]
        own_estimate = next(filter(None, neighbours), None)
        if own_estimate is None:
            raise DoesNotFit("Too little of the picture is left to measure.")
        alike = tuple(
            other_index
            for other_index, estimate in enumerate(estimates)
            if estimate and abs(estimate / own_estimate - 1) < _SAME_SCALE_TOLERANCE
        )
        if alike not in lengths:
            lengths[alike] = _choose_resized_length([crops[other] for other in alike], own_estimate, axis)
        spans.append(_place_span(samples, lengths[alike], axis))
    return spans


def _choose_resized_length(crops: Sequence[_Samples], estimate: float, axis: _Axis) -> int:
    """Return the length near the estimate that fits these crops best.

    A processor resizes to whole pixels and cuts at whole pixels, which settles what noise has left open.
    """
    nearest = max(round(estimate), 1)
    if len(crops) == 1:
        return nearest

    def measure_misfit(length: int) -> float:
        all_offsets = [_compute_offsets(samples, length, axis) for samples in crops]
        return sum(np.mean((offsets - offsets.mean().round()) ** 2) for offsets in all_offsets)

    margin = int(estimate * _SAME_SCALE_TOLERANCE / 2)
    return min(range(nearest - margin, nearest + margin + 1), key=measure_misfit)


def _estimate_resized_length(samples: _Samples, axis: _Axis) -> float | None:
    """Return the length of the whole picture at this crop's scale, or None if the crop shows only a sliver of it."""
    centres, positions, pixel_count = _drop_edges(samples, axis)
    extent = np.ptp(centres)
    is_sliver = extent < _SLIVER_SHARE * pixel_count and np.ptp(positions) < axis.length / 2
    if is_sliver or not extent:
        return None
    step, _ = np.polyfit(centres, positions, 1)
    if not step * extent >= _EDGE_PX:
        raise DoesNotFit("The picture is turned or mirrored.")
    return axis.length / step


def _place_span(samples: _Samples, resized_length: int, axis: _Axis) -> _Span:
    """Return where a crop lies in a picture of this resized length, provided that its pixels agree on that."""
    scale = resized_length / axis.length
    offsets = _compute_offsets(samples, resized_length, axis)
    offset = round(float(offsets.mean()))
    tolerance = max(1.5, scale, scale * axis.wavelength * _WAVE_PRECISION)
    if np.mean(abs(offsets - offset) > tolerance) > _MAX_STRAY_SHARE:
        raise DoesNotFit("The pixels are not evenly spaced.")
    return _Span(offset / scale, (offset + samples.pixel_count) / scale, resized_length)


def _compute_offsets(samples: _Samples, resized_length: int, axis: _Axis) -> Array:
    """Return where each sample says that its crop begins, in a picture of this resized length."""
    centres, positions, _ = _drop_edges(samples, axis)
    return positions * (resized_length / axis.length) - centres


def _drop_edges(samples: _Samples, axis: _Axis) -> _Samples:
    """Return the samples without those at the picture's very edge, unless there are no others."""
    is_inside = (samples.positions > _EDGE_PX) & (samples.positions < axis.length - _EDGE_PX)
    if not is_inside.any():
        return samples
    return samples._replace(centres=samples.centres[is_inside], positions=samples.positions[is_inside])
