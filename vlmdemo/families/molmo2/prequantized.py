"""Molmo2 checkpoints saved in bitsandbytes 4-bit.

The released layout fuses q, k and v, and up and gate. transformers splits such tensors while loading, but cannot
split packed ones, so that is done here first. No weight changes its value.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig

from vlmdemo.families.files import Json, weight_files
from vlmdemo.families.molmo2 import FAMILY

_STATE = ".weight.quant_state.bitsandbytes__"


def unfused_checkpoint(folder: Path) -> dict[str, Any]:
    """The `config` and `state_dict` for `from_pretrained`."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    tensors = {name: tensor for path in weight_files(folder) for name, tensor in load_file(path).items()}
    rows = fused_rows(config)
    quantized = [name.split(_STATE) for name in tensors if _STATE in name]
    for module, kind in quantized:
        if parts := rows.get(module.rpartition(".")[2]):
            _split(tensors, module, kind, parts)
    if not any("vision" in module or "projector" in module for module, _ in quantized):
        # Published skip lists use the old module names, which match nothing in transformers' class.
        skipped = config.quantization_config.get("llm_int8_skip_modules") or ["lm_head"]
        config.quantization_config["llm_int8_skip_modules"] = [*skipped, *FAMILY.kept_out_of_4bit[:2]]
    return {"config": config, "state_dict": tensors}


def fused_rows(config: Any) -> dict[str, dict[str, int]]:
    """Each fused layer's parts, in order, with their rows."""
    text = config.text_config
    queries, keys = text.num_attention_heads * text.head_dim, text.num_key_value_heads * text.head_dim
    return {
        "att_proj": {"q_proj": queries, "k_proj": keys, "v_proj": keys},
        "ff_proj": {"up_proj": text.intermediate_size, "gate_proj": text.intermediate_size},
    }


def _split(tensors: dict[str, Tensor], module: str, kind: str, rows: dict[str, int]) -> None:
    stored = {name.removeprefix(module): tensors.pop(name) for name in list(tensors) if name.startswith(f"{module}.")}
    states = list(_states(stored[_STATE + kind]))
    width, block = states[0]["shape"][1], states[0]["blocksize"]
    packed = stored[".weight"].view(torch.uint8).split([count * width // 2 for count in rows.values()])
    scales = _scales(stored, states).split([count * width // block for count in rows.values()])
    for (part, count), weight, scale in zip(rows.items(), packed, scales, strict=True):
        name = f"{module.rpartition('.')[0]}.{part}"
        state = {key: states[0][key] for key in ("quant_type", "blocksize", "dtype")} | {"shape": [count, width]}
        tensors[f"{name}.weight"], tensors[f"{name}.weight.absmax"] = weight, scale
        tensors[f"{name}.weight.quant_map"] = stored[".weight.quant_map"][:16]
        tensors[name + _STATE + kind] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)


def _states(encoded: Tensor) -> Iterator[Json]:
    """One if the tensor was quantized whole; several, end to end, if transformers fused it while saving."""
    text = bytes(encoded.tolist()).decode()
    while text:
        state, end = json.JSONDecoder().raw_decode(text)
        yield state
        text = text[end:]


def _scales(stored: dict[str, Tensor], states: list[Json]) -> Tensor:
    """Each block's scale. Scales that are themselves quantized run across the parts' borders, so expand them."""
    scales = stored[".weight.absmax"]
    if "nested_offset" not in states[0]:
        return scales
    block, counts = states[0]["nested_blocksize"], [math.prod(each["shape"]) // each["blocksize"] for each in states]
    outer = stored[".weight.nested_absmax"].split([math.ceil(count / block) for count in counts])
    values = stored[".weight.nested_quant_map"][scales.long()].split(counts)
    return torch.cat(
        [
            value * scale.repeat_interleave(block)[: len(value)] + state["nested_offset"]
            for value, scale, state in zip(values, outer, states, strict=True)
        ]
    )
