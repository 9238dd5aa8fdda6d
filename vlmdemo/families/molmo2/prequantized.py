"""Molmo2 checkpoints quantized with bitsandbytes or stored in FP8.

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

from vlmdemo.families.files import Json, list_weight_files

_STATE = ".weight.quant_state.bitsandbytes__"


def unfused_tensors(folder: Path) -> dict[str, Tensor]:
    tensors = _stored(folder)
    rows = fused_rows(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    for module, kind in [name.split(_STATE) for name in tensors if _STATE in name]:
        if parts := rows.get(module.rpartition(".")[2]):
            _split_4bit(tensors, module, kind, parts)
    for module in [name.removesuffix(".SCB") for name in tensors if name.endswith(".SCB")]:
        if parts := rows.get(module.rpartition(".")[2]):
            _split_8bit(tensors, module, parts)
    return tensors


def expanded_fp8(folder: Path, block: list[int] | None, dtype: torch.dtype) -> dict[str, Tensor]:
    """Each `block` of a weight has a scale of its own, or with none, the whole of it has."""
    tensors = _stored(folder)
    for name in [name.removesuffix("_scale_inv") for name in tensors if name.endswith(".weight_scale_inv")]:
        scales, (rows, columns) = tensors.pop(f"{name}_scale_inv"), tensors[name].shape
        if block:
            scales = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :columns]
        tensors[name] = (tensors[name].float() * scales).to(dtype)
    return tensors


def fused_rows(config: Any) -> dict[str, dict[str, int]]:
    """Each fused layer's parts, in order, with their rows."""
    text = config.text_config
    queries, keys = text.num_attention_heads * text.head_dim, text.num_key_value_heads * text.head_dim
    return {
        "att_proj": {"q_proj": queries, "k_proj": keys, "v_proj": keys},
        "ff_proj": {"up_proj": text.intermediate_size, "gate_proj": text.intermediate_size},
    }


def _stored(folder: Path) -> dict[str, Tensor]:
    return {name: tensor for path in list_weight_files(folder) for name, tensor in load_file(path).items()}


def _split_8bit(tensors: dict[str, Tensor], module: str, rows: dict[str, int]) -> None:
    """Each row has a scale of its own."""
    tensors.pop(f"{module}.weight_format", None)
    for suffix in ("weight", "SCB"):
        pieces = tensors.pop(f"{module}.{suffix}").split(list(rows.values()))
        tensors |= {
            f"{module.rpartition('.')[0]}.{part}.{suffix}": each for part, each in zip(rows, pieces, strict=True)
        }


def _split_4bit(tensors: dict[str, Tensor], module: str, kind: str, rows: dict[str, int]) -> None:
    stored = {name.removeprefix(module): tensors.pop(name) for name in list(tensors) if name.startswith(f"{module}.")}
    states = list(_states(stored[_STATE + kind]))
    width, block = states[0]["shape"][1], states[0]["blocksize"]
    packed = stored[".weight"].flatten().view(torch.uint8).split([count * width // 2 for count in rows.values()])
    scales = _scales(stored, states).split([count * width // block for count in rows.values()])
    for (part, count), weight, scale in zip(rows.items(), packed, scales, strict=True):
        name = f"{module.rpartition('.')[0]}.{part}"
        state = {key: states[0][key] for key in ("quant_type", "blocksize", "dtype")} | {"shape": [count, width]}
        tensors[f"{name}.weight"], tensors[f"{name}.weight.absmax"] = (
            weight.view(stored[".weight"].dtype)[:, None],
            scale,
        )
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
