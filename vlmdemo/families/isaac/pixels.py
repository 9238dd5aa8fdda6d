"""Isaac's preprocessing, for which transformers has no processor.

A tower input's "pixels" are a whole picture, as [patch rows, patch columns, side * side * channels].
"""

from collections.abc import Iterator

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from vlmdemo.families.layout import Layout
from vlmdemo.families.pixels import Pixels, TowerInput

_MEAN = 0.5
_STD = 0.5


class IsaacPixels(Pixels):
    def preprocess_image(self, image: Image.Image, layout: Layout) -> Iterator[TowerInput]:
        width, height = layout.resized
        side = self.geometry.patch
        # As in training, the bytes themselves are resized, and without antialiasing.
        pixels = torch.nn.functional.interpolate(pil_to_tensor(image)[None], (height, width), mode="bilinear")[0]
        pixels = (pixels.float() / 255 - _MEAN) / _STD  # [channels, height, width]
        # [channel, patch row, pixel row, patch column, pixel column]
        pixels = pixels.reshape(3, height // side, side, width // side, side)
        # [patch row, patch column, pixel row, pixel column, channel]
        pixels = pixels.permute(1, 3, 2, 4, 0)
        yield {"pixels": pixels.flatten(2)}

    def unpatchify(self, pixels: Tensor, layout: Layout) -> Tensor:
        width, height = layout.resized
        side = self.geometry.patch
        patches = pixels.unflatten(2, (side, side, 3))  # [patch row, patch column, pixel row, pixel column, channel]
        patches = patches.permute(4, 0, 2, 1, 3)  # [channel, patch row, pixel row, patch column, pixel column]
        return patches.reshape(1, 3, height, width)

    def get_normalization(self, layout: Layout) -> tuple[float, float]:
        return _MEAN, _STD


PIXELS = IsaacPixels
