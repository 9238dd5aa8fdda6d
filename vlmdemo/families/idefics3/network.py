from PIL import Image
from torch import Tensor

from vlmdemo.families.layout import Layout
from vlmdemo.families.network import Network, Steps


class Idefics3Network(Network):
    language_model_path = "model.text_model"
    usual_layers = ("LlamaDecoderLayer",)

    def encode_image(self, image: Image.Image, layout: Layout) -> Steps:
        size = {"longest_edge": layout.setting}
        inputs = self.processor.image_processor(images=[[image]], size=size, return_tensors="pt")
        for crop in inputs["pixel_values"][0]:
            yield self._features(crop)

    def encode_frames(self, frames: list[Image.Image], layout: Layout) -> Tensor:
        inputs = self.processor.video_processor(videos=[frames], do_sample_frames=False, return_tensors="pt")
        return self._features(inputs["pixel_values"][0, 0])

    def _features(self, crop: Tensor) -> Tensor:
        features = self.model.model.get_image_features(self.on_device(crop[None, None]), return_dict=True).pooler_output
        return features[0]


NETWORK = Idefics3Network
