from collections.abc import Iterator

from PIL import Image
from torch import Tensor

from vlmdemo.families.layout import Layout
from vlmdemo.families.pixels import Pixels, TowerInput


class Molmo2Pixels(Pixels):
    """The last run of a picture also holds `pooling`: the patches of each token, counted over all its crops."""

    def preprocess_image(self, image: Image.Image, layout: Layout) -> Iterator[TowerInput]:
        inputs = self.processor.image_processor(images=[image], max_crops=layout.setting, return_tensors="pt")
        *crops, last = inputs["pixel_values"]
        yield from ({"pixels": crop} for crop in crops)
        yield {"pixels": last, "pooling": inputs["image_token_pooling"]}

    def preprocess_frames(self, frames: list[Image.Image], layout: Layout) -> TowerInput:
        inputs = self.processor.video_processor(
            videos=[frames], do_sample_frames=False, pooling_size=list(self.geometry.video_pooling), return_tensors="pt"
        )
        return {"pixels": inputs["pixel_values_videos"][0], "pooling": inputs["video_token_pooling"]}

    def unpatched(self, pixels: Tensor, layout: Layout) -> Tensor:
        crop, side = self.geometry.crop, self.geometry.patch
        return pixels.view(crop // side, crop // side, side, side, 3).permute(4, 0, 2, 1, 3).reshape(1, 3, crop, crop)


PIXELS = Molmo2Pixels
