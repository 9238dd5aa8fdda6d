from collections.abc import Iterator

from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import normalize

from vlmdemo.families.layout import Layout
from vlmdemo.families.pixels import Pixels, TowerInput


class Idefics3Pixels(Pixels):
    def preprocess_image(self, image: Image.Image, layout: Layout) -> Iterator[TowerInput]:
        # The crops stay bytes until their turn comes.
        processor, later = self.processor.image_processor, {"do_rescale": False, "do_normalize": False, "do_pad": False}
        inputs = processor(images=[[image]], size={"longest_edge": layout.setting}, return_tensors="pt", **later)
        # Not by the processor's own step: before torchvision 0.27, transformers picks one that has none for tensors.
        top = 1 / processor.rescale_factor if processor.do_rescale else 1
        mean, deviation = (processor.image_mean, processor.image_std) if processor.do_normalize else ((0,), (1,))
        for crop in inputs["pixel_values"][0]:
            yield {
                "pixels": normalize(crop.float(), *([each * top for each in values] for values in (mean, deviation)))
            }

    def preprocess_frames(self, frames: list[Image.Image], layout: Layout) -> TowerInput:
        inputs = self.processor.video_processor(videos=[frames], do_sample_frames=False, return_tensors="pt")
        return {"pixels": inputs["pixel_values"][0, 0]}

    def unpatched(self, pixels: Tensor, layout: Layout) -> Tensor:
        return pixels[None]


PIXELS = Idefics3Pixels
