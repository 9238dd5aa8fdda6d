"""The preprocessing of Idefics3 and SmolVLM. A tower input's "pixels" are one tile, as [channels, side, side]."""

from collections.abc import Iterator

from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import normalize

from vlmdemo.families.layout import Layout
from vlmdemo.families.pixels import Pixels, TowerInput


class Idefics3Pixels(Pixels):
    def preprocess_image(self, image: Image.Image, layout: Layout) -> Iterator[TowerInput]:
        # The processor only resizes and cuts. Each crop stays bytes until it is asked for, and is normalized then.
        inputs = self.processor.image_processor(
            images=[[image]],
            size={"longest_edge": layout.setting},
            do_rescale=False,
            do_normalize=False,
            do_pad=False,
            return_tensors="pt",
        )
        mean, std = self._compute_byte_normalization()
        for crop in inputs["pixel_values"][0]:  # [crops, channels, side, side]
            # We do not call the processor's own step. With torchvision before 0.27, transformers picks a processor
            # that has no such step for tensors.
            yield {"pixels": normalize(crop.float(), mean, std)}

    def preprocess_frames(self, frames: list[Image.Image], layout: Layout) -> TowerInput:
        inputs = self.processor.video_processor(videos=[frames], do_sample_frames=False, return_tensors="pt")
        return {"pixels": inputs["pixel_values"][0, 0]}  # From [videos = 1, frames = 1, channels, side, side].

    def unpatchify(self, pixels: Tensor, layout: Layout) -> Tensor:
        return pixels[None]

    def _compute_byte_normalization(self) -> tuple[list[float], list[float]]:
        """Return the mean and the standard deviation that both rescale and normalize a crop of bytes, in one step."""
        processor = self.processor.image_processor
        full_scale = 1 / processor.rescale_factor if processor.do_rescale else 1
        mean = processor.image_mean if processor.do_normalize else [0]
        std = processor.image_std if processor.do_normalize else [1]
        return [value * full_scale for value in mean], [value * full_scale for value in std]


PIXELS = Idefics3Pixels
