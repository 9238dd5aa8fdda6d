from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vlmdemo.families.files import read_json
from vlmdemo.families.isaac.layout import IsaacGeometry
from vlmdemo.families.isaac.model import Isaac, read_config
from vlmdemo.families.isaac.weights import load_isaac, renamed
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
        return Isaac._from_config(read_config(read_json(folder / "config.json"), tied=False), **options)

    @classmethod
    def from_pretrained(cls, folder: Path, **options: Any) -> Any:
        return load_isaac(folder, **options)

    @classmethod
    def own_names(cls, model: Any, released_names: Iterable[str]) -> list[str]:
        return list(map(renamed, released_names))

    def run_tower(self, runs: list[TowerInput]) -> list[Tensor]:
        return list(self.model.model.vision_embedding(self.on_device(torch.stack([run["pixels"] for run in runs]))))

    def compute_positions(self, prompt: Prompt) -> Tensor:
        """A whole image takes one step of the counter, and its rows and columns count from 0."""
        steps = torch.ones(len(prompt.ids), dtype=torch.long)
        images, done = [], 0
        for layout in (visual.layout for visual in prompt.visuals for _ in range(visual.layout.group_count)):
            start, grid = prompt.slots[done], layout.grids[0]
            steps[start + 1 : start + grid.tokens] = 0
            images.append((start, grid))
            done += grid.tokens
        positions = (steps.cumsum(0) - 1).repeat(3, 1)
        for start, grid in images:
            cells = torch.cartesian_prod(torch.arange(grid.rows), torch.arange(grid.columns))
            positions[1:, start : start + grid.tokens] = cells.T
        return positions

    def to_position_ids(self, positions: Tensor) -> Tensor:
        return positions.T[None]


NETWORK = IsaacNetwork
