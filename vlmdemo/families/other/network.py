"""The network of a model of no family."""

from pathlib import Path
from typing import Any

import torch

from vlmdemo.families.network import Network


class WholeNetwork(Network):
    """A model that transformers' `generate` runs as a whole. The engine never calls its tower or `forward`."""

    @classmethod
    def get_language_model(cls, model: Any) -> Any:
        return model.get_decoder()

    @classmethod
    def find_modules_kept_out_of_4bit(cls, folder: Path) -> tuple[str, ...]:
        """Return the paths of all linear layers outside the language model."""
        with torch.device("meta"):
            empty_model = cls.from_config(folder)
        language_modules = set(cls.get_language_model(empty_model).modules())
        return tuple(
            path
            for path, module in empty_model.named_modules()
            if isinstance(module, torch.nn.Linear) and module not in language_modules
        )


NETWORK = WholeNetwork
