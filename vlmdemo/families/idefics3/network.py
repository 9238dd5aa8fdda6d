"""The network of Idefics3 and SmolVLM."""

from typing import Any

import torch
from torch import Tensor

from vlmdemo.families.network import Network
from vlmdemo.families.pixels import Pixels, TowerInput
from vlmdemo.families.prompt import Prompter


class Idefics3Network(Network):
    language_model_path = "model.text_model"
    lean_layer_classes = ("LlamaDecoderLayer",)

    def __init__(self, model: Any, prompter: Prompter, pixels: Pixels) -> None:
        super().__init__(model, prompter, pixels)
        # The patch embeddings are a transposed view. The residual stream would keep that order in memory, and every
        # norm of the tower would have to copy it.
        model.model.vision_model.embeddings.register_forward_hook(lambda _, __, output: output.contiguous())

    def run_tower(self, inputs: list[TowerInput]) -> list[Tensor]:
        # We avoid the model's `get_image_features`, which mistakes a crop of zeros for padding and drops it.
        model = self.model.model
        crops = torch.stack([tower_input["pixels"] for tower_input in inputs])  # [crops, channels, side, side]
        output = model.vision_model(pixel_values=self.move_to_model(crops))
        features = model.connector(output.last_hidden_state)  # [crops, tokens, width]
        return list(features)


NETWORK = Idefics3Network
