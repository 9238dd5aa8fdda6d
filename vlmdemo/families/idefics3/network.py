from collections.abc import Iterator

from vlmdemo.families.network import Network, Steps
from vlmdemo.families.pixels import Run


class Idefics3Network(Network):
    language_model_path = "model.text_model"
    usual_layers = ("LlamaDecoderLayer",)

    def features(self, runs: Iterator[Run]) -> Steps:
        for run in runs:
            pixels = self.on_device(run["pixels"][None, None])
            yield self.model.model.get_image_features(pixels, return_dict=True).pooler_output[0]


NETWORK = Idefics3Network
