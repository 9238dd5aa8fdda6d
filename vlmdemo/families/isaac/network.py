"""Isaac's network, which runs the architecture in `model.py`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vlmdemo.families.files import read_json
from vlmdemo.families.isaac.layout import IsaacGeometry
from vlmdemo.families.isaac.model import Isaac, build_config
from vlmdemo.families.isaac.weights import load_isaac, rename_tensor
from vlmdemo.families.layout import Grid
from vlmdemo.families.network import Network
from vlmdemo.families.pixels import TowerInput
from vlmdemo.families.prompt import Prompt


class IsaacNetwork(Network):
    geometry: IsaacGeometry
    language_model_path = "model.text_model"
    position_axes = 3
    lean_layer_classes = ("Qwen3DecoderLayer",)

    @classmethod
    def from_config(cls, folder: Path, **options: Any) -> Any:
        config = build_config(read_json(folder / "config.json"), is_head_tied=False)
        return Isaac._from_config(config, **options)

    @classmethod
    def from_pretrained(cls, folder: Path, **options: Any) -> Any:
        return load_isaac(folder, **options)

    @classmethod
    def rename_tensors(cls, model: Any, stored_names: Iterable[str]) -> list[str]:
        return [rename_tensor(name) for name in stored_names]

    def run_tower(self, inputs: list[TowerInput]) -> list[Tensor]:
        patches = torch.stack([tower_input["pixels"] for tower_input in inputs])  # [images, rows, columns, values]
        features = self.model.model.vision_embedding(self.move_to_model(patches))  # [images, tokens, width]
        return list(features)

    def compute_positions(self, prompt: Prompt) -> Tensor:
        """Return the time, the row and the column of each token, as [3, tokens].

        A counter goes up by one for each token of text, and by one for a whole image. Text has the counter on all three
        axes. An image's tokens have it as their time, and count their rows and columns from 0.
        """
        images = list(_locate_images(prompt))
        increments = torch.ones(len(prompt.ids), dtype=torch.long)
        for start, grid in images:
            increments[start + 1 : start + grid.tokens] = 0
        counter = increments.cumsum(0) - 1  # [tokens]
        positions = counter.repeat(3, 1)
        for start, grid in images:
            cells = torch.cartesian_prod(torch.arange(grid.rows), torch.arange(grid.columns))  # [image tokens, 2]
            positions[1:, start : start + grid.tokens] = cells.T
        return positions

    def to_position_ids(self, positions: Tensor) -> Tensor:
        return positions.T[None]  # [batch = 1, tokens, 3]


def _locate_images(prompt: Prompt) -> Iterator[tuple[int, Grid]]:
    """Yield, for each image and each still, the index of its first token in the prompt and its grid."""
    slot_index = 0
    for visual in prompt.visuals:
        grid = visual.layout.grids[0]
        for _ in range(visual.layout.group_count):
            yield prompt.slots[slot_index], grid
            slot_index += grid.tokens


NETWORK = IsaacNetwork
