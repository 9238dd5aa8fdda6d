import torch
from torch import Tensor

from vlmdemo.families.network import Network
from vlmdemo.families.pixels import TowerInput


class Idefics3Network(Network):
    language_model_path = "model.text_model"
    lean_layer_classes = ("LlamaDecoderLayer",)

    def run_tower(self, runs: list[TowerInput]) -> list[Tensor]:
        # Not by `get_image_features`, which takes a crop of zeros for padding and drops it.
        model, pixels = self.model.model, self.on_device(torch.stack([run["pixels"] for run in runs]))
        return list(model.connector(model.vision_model(pixel_values=pixels).last_hidden_state))


NETWORK = Idefics3Network
