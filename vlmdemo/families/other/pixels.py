from collections.abc import Iterator
from typing import Any

from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from vlmdemo.families.layout import Layout
from vlmdemo.families.pixels import Pixels, TowerInput


class PlainPixels(Pixels):
    """Each picture or still as it is handed over, in bytes. The model's own processor does the rest."""

    def preprocess_image(self, image: Image.Image, layout: Layout) -> Iterator[TowerInput]:
        yield {"pixels": pil_to_tensor(image.resize(layout.resized, Image.Resampling.BICUBIC))}

    def unpatched(self, pixels: Tensor, layout: Layout) -> Tensor:
        return pixels[None] / 255

    def normalization(self, layout: Layout) -> tuple[Any, Any]:
        return [0.0], [1.0]


PIXELS = PlainPixels
