from PIL import Image
from torch import Tensor

from vlmdemo.families.layout import Layout
from vlmdemo.families.network import Network, Steps


class Idefics3Network(Network):
    language_model_path = "model.text_model"
    usual_layers = ("LlamaDecoderLayer",)

    def encode_image(self, image: Image.Image, layout: Layout) -> Steps:
        # The crops stay bytes until their turn comes.
        processor, later = self.processor.image_processor, {"do_rescale": False, "do_normalize": False, "do_pad": False}
        inputs = processor(images=[[image]], size={"longest_edge": layout.setting}, return_tensors="pt", **later)
        names = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
        for crop in inputs["pixel_values"][0]:
            yield self._features(processor.rescale_and_normalize(crop, *(getattr(processor, name) for name in names)))

    def encode_frames(self, frames: list[Image.Image], layout: Layout) -> Tensor:
        inputs = self.processor.video_processor(videos=[frames], do_sample_frames=False, return_tensors="pt")
        return self._features(inputs["pixel_values"][0, 0])

    def _features(self, crop: Tensor) -> Tensor:
        features = self.model.model.get_image_features(self.on_device(crop[None, None]), return_dict=True).pooler_output
        return features[0]


NETWORK = Idefics3Network
