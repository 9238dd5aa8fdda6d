"""Which layers of a bitsandbytes checkpoint are quantized, going by its tensors.

Its own skip list cannot be trusted: it may name modules as another version of transformers or the maker's code did.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from vlmdemo.families.files import Json, list_weight_files, read_json

_MARK = re.compile(r"\.(weight\.quant_state\.bitsandbytes__\w+|SCB)$")  # of a 4-bit layer, and of an 8-bit one


def is_bitsandbytes(folder: Path) -> bool:
    stated = read_json(folder / "config.json").get("quantization_config") or {}
    return any(stated.get(f"{prefix}load_in_{bits}bit") for prefix in ("", "_") for bits in (4, 8))


def stored_shapes(folder: Path) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    for path in list_weight_files(folder):
        with safe_open(path, "pt") as file:
            shapes |= {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118 (not a dict)
    return shapes


def with_true_skip_list(stated: Json, model: Any, tensor_names: Iterable[str]) -> Json:
    """The quantization config. `model` need have no weights, and `tensor_names` are in its own naming."""
    quantized = {_MARK.sub("", name) for name in tensor_names if _MARK.search(name)}
    linear = (path for path, module in model.named_modules() if isinstance(module, torch.nn.Linear))
    # As one pattern, since transformers compiles each of them for each layer.
    skipped = "|".join(re.escape(path) for path in linear if path not in quantized)
    return stated | {"llm_int8_skip_modules": [skipped] if skipped else []}
