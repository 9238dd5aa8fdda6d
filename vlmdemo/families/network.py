"""A loaded model as the engine drives it: encode the media, and then run the language model on embeddings.

The vision tower turns each tower input into hidden states. Those are pooled into *features*, one row for each visual
token, which are written into the embeddings of the prompt's slots. Positions are always passed in, so no state of one
conversation is left on the model for the next.
"""

from collections.abc import Collection, Iterable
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
from vlmdemo.families.prequantized import correct_skip_list, is_bitsandbytes, read_tensor_shapes
from vlmdemo.families.prompt import Prompt, Prompter

_MAX_TENSORS_NAMED = 12  # In an error message, for each kind of problem.


class Network:
    """A transformers model with its prompter and its preprocessing. Each family has a subclass.

    The class methods build and load the transformers model, and an instance runs it.
    """

    geometry: Geometry
    language_model_path: ClassVar[str] = "model.language_model"
    position_axes: ClassVar[int] = 1  # The numbers in a token's position: one, or three for time, row and column.
    # The *lean* decode step, in engine/local/decode/lean.py, is our faster copy of a Llama-style layer's arithmetic.
    # These are the names of the layer classes that it reproduces. Any other layer runs through transformers. Only a
    # family whose `local_runner` is "decoder" needs this.
    lean_layer_classes: ClassVar[tuple[str, ...]]

    def __init__(self, model: Any, prompter: Prompter, pixels: Pixels) -> None:
        self.model = model
        self.prompter = prompter
        self.pixels = pixels
        self.processor = prompter.processor
        self.geometry = pixels.geometry
        self.language_model = self.get_language_model(model)

    @classmethod
    def get_language_model(cls, model: Any) -> Any:
        return model.get_submodule(cls.language_model_path)

    @classmethod
    def find_modules_kept_out_of_4bit(cls, folder: Path) -> tuple[str, ...]:
        """Return the paths of the modules that 4-bit must leave alone, beyond those that the `Family` names."""
        return ()

    @classmethod
    def from_config(cls, folder: Path, **options: Any) -> Any:
        """Return the transformers model with random weights, on torch's default device."""
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        return AutoModelForImageTextToText.from_config(config, trust_remote_code=False, **options)

    @classmethod
    def from_pretrained(cls, folder: Path, **options: Any) -> Any:
        """Return the transformers model with the checkpoint's weights."""
        if is_bitsandbytes(folder):
            options["config"] = cls.read_bitsandbytes_config(folder, read_tensor_shapes(folder))
        return load_all_weights(AutoModelForImageTextToText, folder, **options)

    @classmethod
    def read_bitsandbytes_config(cls, folder: Path, stored_names: Iterable[str]) -> Any:
        """Return a bitsandbytes checkpoint's config, with its skip list corrected to fit the stored tensors."""
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            empty_model = cls.from_config(folder)
        names = cls.rename_tensors(empty_model, stored_names)
        config.quantization_config = correct_skip_list(config.quantization_config, empty_model, names)
        return config

    @classmethod
    def rename_tensors(cls, model: Any, stored_names: Iterable[str]) -> list[str]:
        """Return the names that this model has for tensors that are named as in the released files."""
        conversions = get_model_conversion_mapping(model)
        renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
        return [rename_source_key(name, renamings, [])[0] for name in stored_names]

    @classmethod
    def convert_adapter_tensors(cls, model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return an adapter's tensors under this model's names. It may have been trained with the released names."""
        names = cls.rename_tensors(model, tensors)
        return dict(zip(names, tensors.values(), strict=True))

    def run_tower(self, inputs: list[TowerInput]) -> list[Tensor]:
        """Run inputs of one shape through the vision tower as a batch, and return the output of each.

        Each output depends on its own pixels alone.
        """
        raise NotImplementedError

    def pool_tokens(self, outputs: list[Tensor], last_input: TowerInput) -> Tensor | None:
        """Return the features [tokens, width] of the tower outputs so far, or None if further outputs are needed.

        `outputs` are those since features were last returned, and `last_input` is what gave the last of them.
        """
        return outputs[0]

    def compute_positions(self, prompt: Prompt) -> Tensor:
        """Return the position of each token of a prompt that has not been pruned yet, as [axes, tokens].

        Generated tokens go on from one past the largest value, on every axis.
        """
        return torch.arange(len(prompt.ids))[None]

    def forward(self, ids: Tensor, slots: Tensor, features: Tensor | None, positions: Tensor, cache: Any) -> Tensor:
        """Extend the KV cache by some tokens, and return the last one's hidden state [width].

        `ids` is [tokens], and `positions` is [axes, tokens]. `slots` is a mask [tokens] of the visual tokens, and
        `features` has a row for each of those.
        """
        embeddings = self.language_model.embed_tokens(ids)  # [tokens, width]
        extra_arguments: dict[str, Any] = {}
        if features is not None:
            slots = slots.to(embeddings.device)
            features = features.to(embeddings)  # This matches both the device and the dtype.
            extra_arguments = self.insert_features(embeddings, ids, slots, features, cache)
        position_ids = self.to_position_ids(positions.to(embeddings.device))
        output = self.language_model(
            inputs_embeds=embeddings[None], position_ids=position_ids, cache=cache, use_cache=True, **extra_arguments
        )
        return output.last_hidden_state[0, -1]

    def insert_features(
        self, embeddings: Tensor, ids: Tensor, slots: Tensor, features: Tensor, cache: Any
    ) -> dict[str, Any]:
        """Write the features into `embeddings`, and return any further arguments for the language model."""
        embeddings[slots] = features
        return {}

    def to_position_ids(self, positions: Tensor) -> Tensor:
        """Rearrange positions [axes, tokens] into the shape that the language model takes."""
        return positions  # With one axis, that is already [batch = 1, tokens].

    def list_rotary_embeddings(self) -> list[Any]:
        """Return each decoder layer's rotary embedding."""
        return [self.language_model.rotary_emb] * len(self.language_model.layers)

    def move_to_model(self, tensor: Tensor) -> Tensor:
        """Return the tensor on the model's device, and in the model's dtype if it holds floating-point numbers."""
        dtype = self.model.dtype if tensor.is_floating_point() else None
        return tensor.to(self.model.device, dtype)


def load_all_weights(model_class: Any, folder: Path | None, **options: Any) -> Any:
    """Load a model, and refuse it if any weights are missing. transformers would fill those with random numbers."""
    model, report = model_class.from_pretrained(folder, trust_remote_code=False, output_loading_info=True, **options)
    check_tensors(missing=report["missing_keys"])
    return model


def check_tensors(
    missing: Collection[str] = (), unknown: Collection[str] = (), misshapen: Collection[str] = ()
) -> None:
    """Raise an error that lists these tensors, unless there are none."""
    problems = []
    for kind, names in (("missing", missing), ("unknown", unknown), ("misshapen", misshapen)):
        if not names:
            continue
        listed = ", ".join(sorted(names)[:_MAX_TENSORS_NAMED])
        if len(names) > _MAX_TENSORS_NAMED:
            listed += f" and {len(names) - _MAX_TENSORS_NAMED} more"
        problems.append(f"{kind} tensors: {listed}")
    if problems:
        raise UserError(
            f"The weights do not match the model's architecture. It has {'; '.join(problems)}. "
            "Download the checkpoint again, or use a released one."
        )
