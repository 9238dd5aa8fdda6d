from typing import Any

import torch
from torch import Tensor, nn

from vlmdemo.families.network import Network
from vlmdemo.families.pixels import Pixels, TowerInput
from vlmdemo.families.prompt import Prompt, Prompter
from vlmdemo.families.qwen3_vl.layout import Qwen3VLGeometry


class _PatchProjection(nn.Conv3d):
    """Its kernel covers a whole patch, so it is a product. Some cuDNN versions are very slow at it as a convolution."""

    def forward(self, patches: Tensor) -> Tensor:
        return nn.functional.linear(patches.flatten(1), self.weight.flatten(1), self.bias)[..., None, None, None]


class Qwen3VLNetwork(Network):
    """A token's features are its embedding followed by its DeepStack rows, which the first layers add in."""

    geometry: Qwen3VLGeometry
    position_axes = 3
    lean_layer_classes = ("Qwen3VLTextDecoderLayer",)

    def __init__(self, model: Any, prompter: Prompter, pixels: Pixels) -> None:
        super().__init__(model, prompter, pixels)
        if type(projection := model.model.visual.patch_embed.proj) is nn.Conv3d:  # an adapter may have wrapped it
            projection.__class__ = _PatchProjection

    def run_tower(self, runs: list[TowerInput]) -> list[Tensor]:
        patches, grids = (self.on_device(torch.cat([run[name] for run in runs])) for name in ("pixels", "grid"))
        output = self.model.model.get_image_features(patches, grids, return_dict=True)
        by_run = zip(output.pooler_output, *output.deepstack_features, strict=True)
        return [torch.cat([part.to(parts[0].device) for part in parts], dim=-1) for parts in by_run]

    def compute_positions(self, prompt: Prompt) -> Tensor:
        # A frame pair is placed exactly like an image.
        patch, layouts = self.geometry.patch, [visual.layout for visual in prompt.visuals]
        grids = [
            (1, each.resized[1] // patch, each.resized[0] // patch) for each in layouts for _ in range(each.group_count)
        ]
        ids = torch.tensor([prompt.ids])
        kinds = torch.zeros_like(ids)
        kinds[0, prompt.slots] = 1
        return self.model.model.get_rope_index(ids, kinds, image_grid_thw=torch.tensor(grids))[0][:, 0]

    def insert(self, embeddings: Tensor, ids: Tensor, slots: Tensor, features: Tensor, cache: Any) -> dict[str, Any]:
        embeddings[slots], *deepstack = features.split(embeddings.shape[-1], dim=-1)
        return {"visual_pos_masks": slots[None], "deepstack_visual_embeds": deepstack}

    def to_position_ids(self, positions: Tensor) -> Tensor:
        return positions[:, None]


NETWORK = Qwen3VLNetwork
