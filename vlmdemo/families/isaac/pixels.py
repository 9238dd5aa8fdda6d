from collections.abc import Iterator

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from vlmdemo.families.layout import Layout
from vlmdemo.families.pixels import Pixels, TowerInput


class IsaacPixels(Pixels):
    def preprocess_image(self, image: Image.Image, layout: Layout) -> Iterator[TowerInput]:
        """The pixels are [rows, columns, patch], each patch channel-last."""
        (width, height), side = layout.resized, self.geometry.patch
        # As in training: on the bytes themselves, and without antialiasing.
        pixels = torch.nn.functional.interpolate(pil_to_tensor(image)[None], (height, width), mode="bilinear")[0]
        pixels = (pixels.float() / 255 - 0.5) / 0.5
        yield {"pixels": pixels.reshape(3, height // side, side, width // side, side).permute(1, 3, 2, 4, 0).flatten(2)}

    def unpatched(self, pixels: Tensor, layout: Layout) -> Tensor:
        (width, height), side = layout.resized, self.geometry.patch
        return pixels.unflatten(2, (side, side, 3)).permute(4, 0, 2, 1, 3).reshape(1, 3, height, width)

    def normalization(self, layout: Layout) -> tuple[float, float]:
        return 0.5, 0.5


PIXELS = IsaacPixels
