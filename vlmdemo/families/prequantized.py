"""Find out from its tensors which layers of a bitsandbytes checkpoint are quantized.

The checkpoint's config has a *skip list* of the modules that were not quantized, but that list cannot be trusted. It
may name modules as another version of transformers did, or as the maker's own code did.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from vlmdemo.families.files import Json, list_weight_files, read_json

# The end of a tensor's name that only a quantized layer has: a 4-bit layer's state, or an 8-bit layer's scales (SCB).
_QUANTIZED_SUFFIX = re.compile(r"\.(weight\.quant_state\.bitsandbytes__\w+|SCB)$")
_BITSANDBYTES_FLAGS = ("load_in_4bit", "load_in_8bit", "_load_in_4bit", "_load_in_8bit")


def is_bitsandbytes(folder: Path) -> bool:
    quantization_config = read_json(folder / "config.json").get("quantization_config") or {}
    return any(quantization_config.get(flag) for flag in _BITSANDBYTES_FLAGS)


def read_tensor_shapes(folder: Path) -> dict[str, list[int]]:
    """Return the shape of each stored tensor by its name, without reading any weights."""
    shapes = {}
    for path in list_weight_files(folder):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                shapes[name] = file.get_slice(name).get_shape()
    return shapes


def correct_skip_list(quantization_config: Json, model: Any, tensor_names: Iterable[str]) -> Json:
    """Return the config with a skip list that names just the linear layers that are not stored quantized.

    `model` need have no weights. `tensor_names` are the stored tensors, under the names that `model` has for them.
    """
    quantized_paths = {_QUANTIZED_SUFFIX.sub("", name) for name in tensor_names if _QUANTIZED_SUFFIX.search(name)}
    linear_paths = [path for path, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    # The paths are joined into one pattern, since transformers compiles each entry of the list for each layer.
    skip_pattern = "|".join(re.escape(path) for path in linear_paths if path not in quantized_paths)
    skip_list = [skip_pattern] if skip_pattern else []
    return quantization_config | {"llm_int8_skip_modules": skip_list}
