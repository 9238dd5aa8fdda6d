"""A loaded model as the engine drives it: encode the media, then run the language model on embeddings.

Positions are always passed in, so no state of one conversation is left on the model for the next.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from vlmdemo.core.errors import UserError
from vlmdemo.families.geometry import Geometry
from vlmdemo.families.pixels import Pixels, TowerInput
from vlmdemo.families.prequantized import is_bitsandbytes, stored_shapes, with_true_skip_list
from vlmdemo.families.prompt import Prompt, Prompter


class Network:
    geometry: Geometry
    language_model_path: ClassVar[str] = "model.language_model"
    position_axes: ClassVar[int] = 1  # of a position
    lean_layer_classes: ClassVar[
        tuple[str, ...]
    ]  # decoder layers, by class name, that the lean decode step can stand in for

    def __init__(self, model: Any, prompter: Prompter, pixels: Pixels) -> None:
        self.model, self.processor, self.geometry = model, prompter.processor, pixels.geometry
        self.prompter, self.pixels = prompter, pixels
        self.language_model = self.get_language_model(model)

    @classmethod
    def get_language_model(cls, model: Any) -> Any:
        return model.get_submodule(cls.language_model_path)

    @classmethod
    def find_modules_kept_out_of_4bit(cls, folder: Path) -> tuple[str, ...]:
        """Modules beyond those that the family names."""
        return ()

    @classmethod
    def from_config(cls, folder: Path, **options: Any) -> Any:
        """The architecture with random weights, on torch's default device."""
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        return AutoModelForImageTextToText.from_config(config, trust_remote_code=False, **options)

    @classmethod
    def from_pretrained(cls, folder: Path, **options: Any) -> Any:
        if is_bitsandbytes(folder):
            options["config"] = cls.bitsandbytes_config(folder, stored_shapes(folder))
        return load_whole(AutoModelForImageTextToText, folder, **options)

    @classmethod
    def bitsandbytes_config(cls, folder: Path, tensor_names: Iterable[str]) -> Any:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            model = cls.from_config(folder)
        names = cls.own_names(model, tensor_names)
        config.quantization_config = with_true_skip_list(config.quantization_config, model, names)
        return config

    @classmethod
    def own_names(cls, model: Any, released_names: Iterable[str]) -> list[str]:
        """What this model calls the tensors of the released layout."""
        renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
        return [rename_source_key(name, renamings, [])[0] for name in released_names]

    @classmethod
    def convert_adapter_tensors(cls, model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Under this model's names, for an adapter that was trained on the released layout."""
        return dict(zip(cls.own_names(model, tensors), tensors.values(), strict=True))

    def run_tower(self, runs: list[TowerInput]) -> list[Tensor]:
        """Runs of one shape, as a batch. Each one's output depends on its own pixels alone."""
        raise NotImplementedError

    def pool_tokens(self, outputs: list[Tensor], last: TowerInput) -> Tensor | None:
        """[tokens, width] from the tower's outputs since the last tokens, or None if they take further runs."""
        return outputs[0]

    def compute_positions(self, prompt: Prompt) -> Tensor:
        """[axes, tokens]. Generated tokens go on from one past the largest value, on every axis."""
        return torch.arange(len(prompt.ids))[None]

    def forward(self, ids: Tensor, slots: Tensor, features: Tensor | None, positions: Tensor, cache: Any) -> Tensor:
        """Extend the cache by `ids` [tokens], of which the mask `slots` marks those that `features` belong to.

        Returns the last token's hidden state.
        """
        embeddings = self.language_model.embed_tokens(ids)
        extra: dict[str, Any] = {}
        if features is not None:
            extra = self.insert(embeddings, ids, slots.to(embeddings.device), features.to(embeddings), cache)
        position_ids = self.to_position_ids(positions.to(embeddings.device))
        output = self.language_model(
            inputs_embeds=embeddings[None], position_ids=position_ids, cache=cache, use_cache=True, **extra
        )
        return output.last_hidden_state[0, -1]

    def insert(self, embeddings: Tensor, ids: Tensor, slots: Tensor, features: Tensor, cache: Any) -> dict[str, Any]:
        """Write the features into `embeddings`. Returns further arguments for the language model."""
        embeddings[slots] = features
        return {}

    def to_position_ids(self, positions: Tensor) -> Tensor:
        """[axes, tokens] in the shape that the language model takes."""
        return positions

    def list_rotary_embeddings(self) -> list[Any]:
        """Each decoder layer's rotary embedding."""
        return [self.language_model.rotary_emb] * len(self.language_model.layers)

    def on_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.model.device, self.model.dtype if tensor.is_floating_point() else None)


def load_whole(kind: Any, folder: Path | None, **options: Any) -> Any:
    model, report = kind.from_pretrained(folder, trust_remote_code=False, output_loading_info=True, **options)
    refuse_tensors(missing=report["missing_keys"])  # transformers has filled them with random numbers
    return model


def refuse_tensors(**problems: Any) -> None:
    """Raise if any kind of problem (missing, unknown, ...) has tensor names."""
    found = []
    for kind, names in problems.items():
        if names:
            more = f" and {len(names) - 12} more" if len(names) > 12 else ""
            found.append(f"{kind} tensors: {', '.join(sorted(names)[:12])}{more}")
    if found:
        raise UserError(
            f"The weights do not match the model's architecture. It has {'; '.join(found)}. "
            "Download the checkpoint again, or use a released one."
        )
