from pathlib import Path
from typing import Any

import torch

from vlmdemo.families.network import Network


class WholeNetwork(Network):
    """The engine does not take it apart: `generate` runs it."""

    @classmethod
    def get_language_model(cls, model: Any) -> Any:
        return model.get_decoder()

    @classmethod
    def find_modules_kept_out_of_4bit(cls, folder: Path) -> tuple[str, ...]:
        with torch.device("meta"):
            model = cls.from_config(folder)
        inside = set(cls.get_language_model(model).modules())
        linear = ((path, each) for path, each in model.named_modules() if isinstance(each, torch.nn.Linear))
        return tuple(path for path, each in linear if each not in inside)


NETWORK = WholeNetwork
