"""Qwen3-VL's network.

It uses *DeepStack*: the outputs of a few inner layers of the vision tower are added to the visual tokens' hidden
states in the first few decoder layers. We keep those with the rest, so a token's row of features is its embedding
followed by one vector of the same width for each DeepStack layer.
"""

from typing import Any

import torch
from torch import Tensor, nn

from vlmdemo.families.network import Network
from vlmdemo.families.pixels import Pixels, TowerInput
from vlmdemo.families.prompt import Prompt, Prompter
from vlmdemo.families.qwen3_vl.layout import Qwen3VLGeometry


class _PatchProjection(nn.Conv3d):
    """The tower's patch embedding, computed as a matrix product.

    That is the same thing, since the kernel covers a whole patch. Some cuDNN versions are very slow at the convolution.
    """

    def forward(self, patches: Tensor) -> Tensor:
        # `patches` is [patches, channels, frames, side, side].
        embedded = nn.functional.linear(patches.flatten(1), self.weight.flatten(1), self.bias)  # [patches, width]
        return embedded[..., None, None, None]  # [patches, width, 1, 1, 1], as the convolution gives it


class Qwen3VLNetwork(Network):
    geometry: Qwen3VLGeometry
    position_axes = 3
    lean_layer_classes = ("Qwen3VLTextDecoderLayer",)

    def __init__(self, model: Any, prompter: Prompter, pixels: Pixels) -> None:
        super().__init__(model, prompter, pixels)
        projection = model.model.visual.patch_embed.proj
        if type(projection) is nn.Conv3d:  # An adapter may have wrapped it, and then it is left alone.
            projection.__class__ = _PatchProjection

    def run_tower(self, inputs: list[TowerInput]) -> list[Tensor]:
        patches = torch.cat([tower_input["pixels"] for tower_input in inputs])  # [all patches, values in a patch]
        grids = torch.cat([tower_input["grid"] for tower_input in inputs])  # [inputs, 3]
        output = self.model.model.get_image_features(
            self.move_to_model(patches), self.move_to_model(grids), return_dict=True
        )
        features = []
        for embedding, *deepstack in zip(output.pooler_output, *output.deepstack_features, strict=True):
            # Each is [tokens, width]. They may be on different devices, if the model is spread over several.
            deepstack = [layer_output.to(embedding.device) for layer_output in deepstack]
            features.append(torch.cat([embedding, *deepstack], dim=-1))  # [tokens, (1 + DeepStack layers) * width]
        return features

    def compute_positions(self, prompt: Prompt) -> Tensor:
        # A pair of frames gets its positions exactly as an image does, so each group is passed as an image.
        patch_grids = []
        for visual in prompt.visuals:
            width, height = visual.layout.resized
            patch_grid = (1, height // self.geometry.patch, width // self.geometry.patch)  # time, rows, columns
            patch_grids += [patch_grid] * visual.layout.group_count
        ids = torch.tensor([prompt.ids])  # [1, tokens]
        token_types = torch.zeros_like(ids)  # 0 is text, and 1 is an image.
        token_types[0, prompt.slots] = 1
        positions, _ = self.model.model.get_rope_index(ids, token_types, image_grid_thw=torch.tensor(patch_grids))
        return positions[:, 0]  # [3, 1, tokens] to [3, tokens]

    def insert_features(
        self, embeddings: Tensor, ids: Tensor, slots: Tensor, features: Tensor, cache: Any
    ) -> dict[str, Any]:
        width = embeddings.shape[-1]
        visual_embeddings, *deepstack = features.split(width, dim=-1)  # Each is [visual tokens, width].
        embeddings[slots] = visual_embeddings
        return {"visual_pos_masks": slots[None], "deepstack_visual_embeds": deepstack}

    def to_position_ids(self, positions: Tensor) -> Tensor:
        return positions[:, None]  # [3, batch = 1, tokens]


NETWORK = Qwen3VLNetwork
