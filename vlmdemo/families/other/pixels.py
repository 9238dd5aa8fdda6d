"""The preprocessing for a model of no family, which only resizes. The model's own processor does the rest."""

from collections.abc import Iterator
from typing import Any

from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from vlmdemo.families.layout import Layout, Visual
from vlmdemo.families.pixels import Pixels, TowerInput


class PlainPixels(Pixels):
    """Its "pixels" are each picture or still as the processor will get it: [channels, height, width], as bytes."""

    def preprocess_image(self, image: Image.Image, layout: Layout) -> Iterator[TowerInput]:
        resized = image.resize(layout.sent_size, Image.Resampling.BICUBIC)
        yield {"pixels": pil_to_tensor(resized)}

    def render_pictures(self, visual: Visual, group: int) -> list[Image.Image]:
        (sent_picture,) = self.render_sent_pictures(visual, group)
        if visual.layout.basis == "measured":
            return self.geometry.render_crops(sent_picture, visual.layout)
        return [sent_picture]

    def render_sent_pictures(self, visual: Visual, group: int) -> list[Image.Image]:
        """Return the picture or the still of one group as the processor will get it."""
        return super().render_pictures(visual, group)

    def unpatchify(self, pixels: Tensor, layout: Layout) -> Tensor:
        return pixels[None] / 255

    def get_normalization(self, layout: Layout) -> tuple[Any, Any]:
        return [0.0], [1.0]


PIXELS = PlainPixels
