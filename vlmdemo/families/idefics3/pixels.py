from collections.abc import Iterator

from PIL import Image
from torch import Tensor

from vlmdemo.families.layout import Layout
from vlmdemo.families.pixels import Pixels, Run


class Idefics3Pixels(Pixels):
    def of_image(self, image: Image.Image, layout: Layout) -> Iterator[Run]:
        # The crops stay bytes until their turn comes.
        processor, later = self.processor.image_processor, {"do_rescale": False, "do_normalize": False, "do_pad": False}
        inputs = processor(images=[[image]], size={"longest_edge": layout.setting}, return_tensors="pt", **later)
        names = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
        for crop in inputs["pixel_values"][0]:
            yield {"pixels": processor.rescale_and_normalize(crop, *(getattr(processor, name) for name in names))}

    def of_frames(self, frames: list[Image.Image], layout: Layout) -> Run:
        inputs = self.processor.video_processor(videos=[frames], do_sample_frames=False, return_tensors="pt")
        return {"pixels": inputs["pixel_values"][0, 0]}

    def unpatched(self, pixels: Tensor, layout: Layout) -> Tensor:
        return pixels[None]


PIXELS = Idefics3Pixels
