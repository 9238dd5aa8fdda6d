"""The ways in which a processor's output tensor can be read as pixels.

Every known output is a stack of equal *blocks*. A block is a whole crop, or else one patch of a crop. Processors differ
in the order of the numbers within a block, and some repeat the picture as the frames of a video.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Indices = NDArray[np.int64]

_CHANNELS = 3
_MAX_PATCH_SIDE = 64  # A larger block is a crop.
_MAX_SMALL_CROPS = 16  # More blocks of a patch's size are not taken for crops.
_SAMPLES_PER_PATCH_SIDE = 3
_SAMPLES_PER_CROP_SIDE = 256
_FLAT_PATCH_ORDERS = ("ctyx", "tcyx", "tyxc")
_FRAME_COUNTS = (1, 2)


class Blocks(NamedTuple):
    """One way to read a tensor of some shape."""

    order: str  # A letter for each axis of a block: t for time, c for channel, y and x.
    frame_count: int
    height: int
    width: int
    blocks_per_crop: int  # Counting the patches that only fill the tensor up.

    @property
    def are_patches(self) -> bool:
        return self.blocks_per_crop > 1

    @property
    def sampled_rows(self) -> Indices:
        return self._choose_samples(self.height)

    @property
    def sampled_columns(self) -> Indices:
        return self._choose_samples(self.width)

    def split(self, tensor: Array) -> Array:
        """Return the tensor as [blocks, channels, height, width]."""
        lengths = {"t": self.frame_count, "c": _CHANNELS, "y": self.height, "x": self.width}
        blocks = tensor.reshape(-1, *(lengths[axis] for axis in self.order))
        with_frames = blocks.transpose(0, *(1 + self.order.index(axis) for axis in "tcyx"))
        return with_frames[:, 0]

    def sample(self, tensor: Array) -> Array:
        """Return the sampled rows and columns of every block, as [blocks, rows, columns, channels]."""
        samples = self.split(tensor)[:, :, self.sampled_rows[:, None], self.sampled_columns]
        return np.moveaxis(samples, 1, -1)

    def group_by_crop(self, indices: Indices) -> list[Indices]:
        """Return these indices of blocks, divided among the crops that they belong to."""
        crop_numbers = indices // self.blocks_per_crop
        return [indices[crop_numbers == number] for number in np.unique(crop_numbers)]

    def _choose_samples(self, length: int) -> Indices:
        count = _SAMPLES_PER_PATCH_SIDE if self.are_patches else _SAMPLES_PER_CROP_SIDE
        return np.linspace(0, length - 1, min(count, length)).round().astype(np.int64)


def list_readings(shape: tuple[int, ...]) -> list[Blocks]:
    """Return every way in which a tensor of this shape might hold pixels."""
    readings = []
    if len(shape) >= 3 and shape[-3] == _CHANNELS:
        readings += _read_as_pictures(shape, "tcyx", *shape[-2:])
    if len(shape) >= 3 and shape[-1] == _CHANNELS:
        readings += _read_as_pictures(shape, "tyxc", *shape[-3:-1])
    for frame_count in _FRAME_COUNTS:  # Or the tensor is [..., patches, the numbers of one patch].
        side = math.isqrt(shape[-1] // (_CHANNELS * frame_count))
        if side > 1 and _CHANNELS * frame_count * side**2 == shape[-1]:
            readings += [Blocks(order, frame_count, side, side, shape[-2]) for order in _FLAT_PATCH_ORDERS]
    return readings


def _read_as_pictures(shape: tuple[int, ...], order: str, height: int, width: int) -> list[Blocks]:
    """Return the readings in which the last three axes are a picture: a patch of a single crop, or a whole crop."""
    picture_count = math.prod(shape[:-3])
    could_be_patches = max(height, width) <= _MAX_PATCH_SIDE
    readings = []
    if could_be_patches:
        readings.append(Blocks(order, 1, height, width, blocks_per_crop=picture_count))
    if not could_be_patches or picture_count <= _MAX_SMALL_CROPS:
        readings.append(Blocks(order, 1, height, width, blocks_per_crop=1))
    return readings
