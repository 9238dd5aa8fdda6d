"""Molmo2's preprocessing, through its transformers processors.

A tower input's "pixels" are one crop or one frame, as [patches, side * side * channels]. A frame, and the last crop
of a picture, also have "pooling", which is [tokens, patches in a token]. It holds the indices of each token's
patches, counted over all the crops of the picture.
"""

from collections.abc import Iterator

from PIL import Image
from torch import Tensor

from vlmdemo.families.layout import Layout
from vlmdemo.families.pixels import Pixels, TowerInput


class Molmo2Pixels(Pixels):
    def preprocess_image(self, image: Image.Image, layout: Layout) -> Iterator[TowerInput]:
        inputs = self.processor.image_processor(images=[image], max_crops=layout.setting, return_tensors="pt")
        *earlier_crops, last_crop = inputs["pixel_values"]
        for crop in earlier_crops:
            yield {"pixels": crop}
        yield {"pixels": last_crop, "pooling": inputs["image_token_pooling"]}

    def preprocess_frames(self, frames: list[Image.Image], layout: Layout) -> TowerInput:
        inputs = self.processor.video_processor(
            videos=[frames], do_sample_frames=False, pooling_size=list(self.geometry.video_pooling), return_tensors="pt"
        )
        return {"pixels": inputs["pixel_values_videos"][0], "pooling": inputs["video_token_pooling"]}

    def unpatchify(self, pixels: Tensor, layout: Layout) -> Tensor:
        crop_side = self.geometry.crop
        patch_side = self.geometry.patch
        patches_per_side = crop_side // patch_side
        # [patch row, patch column, pixel row, pixel column, channel]
        patches = pixels.view(patches_per_side, patches_per_side, patch_side, patch_side, 3)
        # [channel, patch row, pixel row, patch column, pixel column]
        patches = patches.permute(4, 0, 2, 1, 3)
        return patches.reshape(1, 3, crop_side, crop_side)


PIXELS = Molmo2Pixels
