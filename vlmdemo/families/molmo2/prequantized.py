"""Read the tensors of a Molmo2 checkpoint that is quantized with bitsandbytes or stored in FP8.

The released files have *fused* layers: one matrix holds the rows of the query, key and value projections, and another
those of the MLP's up and gate projections. transformers' model has a layer for each of these parts. It splits plain
tensors while it loads them, but cannot split quantized ones, so that is done here first. bitsandbytes layers are split
as they are, and no weight changes its value. FP8 weights are dequantized, so that transformers can split them.

bitsandbytes stores a 4-bit layer as these tensors:

- `weight`: the 4-bit codes, two in a byte, row after row.
- `weight.quant_map`: the value of each of the 16 codes.
- `weight.absmax`: a scale for each block of weights. With double quantization, these scales are 8-bit codes
  themselves, with a `weight.nested_quant_map` and a `weight.nested_absmax` of their own.
- `weight.quant_state.bitsandbytes__nf4`, or `__fp4`: the *state*, which is JSON with the shape and the block size.

It stores an 8-bit layer as `weight`, and a scale for each row in `SCB`.
"""

import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig

from vlmdemo.families.files import Json, list_weight_files

_STATE_INFIX = ".weight.quant_state.bitsandbytes__"  # It stands between a module's path and "nf4" or "fp4".
_CODE_COUNT = 16
_CODES_PER_BYTE = 2


def describe_fused_layers(config: Any) -> dict[str, dict[str, int]]:
    """Return, for each fused layer's name, the names of its parts in order, with the number of rows of each."""
    text = config.text_config
    query_rows = text.num_attention_heads * text.head_dim
    key_rows = text.num_key_value_heads * text.head_dim
    return {
        "att_proj": {"q_proj": query_rows, "k_proj": key_rows, "v_proj": key_rows},
        "ff_proj": {"up_proj": text.intermediate_size, "gate_proj": text.intermediate_size},
    }


def load_unfused_bitsandbytes(folder: Path) -> dict[str, Tensor]:
    """Return a bitsandbytes checkpoint's tensors, with each quantized fused layer split into its parts."""
    tensors = _load_tensors(folder)
    fused_layers = describe_fused_layers(AutoConfig.from_pretrained(folder, trust_remote_code=False))

    for name in list(tensors):
        if _STATE_INFIX in name:
            path, quant_type = name.split(_STATE_INFIX)
            rows_by_part = _find_parts(path, fused_layers)
            if rows_by_part:
                _split_4bit(tensors, path, quant_type, rows_by_part)
        elif name.endswith(".SCB"):
            path = name.removesuffix(".SCB")
            rows_by_part = _find_parts(path, fused_layers)
            if rows_by_part:
                _split_8bit(tensors, path, rows_by_part)
    return tensors


def load_dequantized_fp8(folder: Path, block_size: list[int] | None, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return an FP8 checkpoint's tensors, with each quantized weight multiplied by its scales and given `dtype`.

    Each block of `block_size` rows and columns has a scale of its own. With no block size, a weight has one scale.
    The files call it `weight_scale_inv`, since it undoes the scaling that was applied to quantize the weight.
    """
    tensors = _load_tensors(folder)
    scale_names = [name for name in tensors if name.endswith(".weight_scale_inv")]
    for scale_name in scale_names:
        weight_name = scale_name.removesuffix("_scale_inv")
        weight = tensors[weight_name]
        rows, columns = weight.shape
        scales = tensors.pop(scale_name)  # [blocks down, blocks across]
        if block_size:
            scales = scales.repeat_interleave(block_size[0], dim=0).repeat_interleave(block_size[1], dim=1)
            scales = scales[:rows, :columns]  # The last blocks may be partial.
        tensors[weight_name] = (weight.float() * scales).to(dtype)
    return tensors


def _load_tensors(folder: Path) -> dict[str, Tensor]:
    tensors = {}
    for path in list_weight_files(folder):
        tensors.update(load_file(path))
    return tensors


def _find_parts(path: str, fused_layers: dict[str, dict[str, int]]) -> dict[str, int]:
    """Return the full paths of a layer's parts, with the number of rows of each. A layer that is not fused has none."""
    parent_path, _, layer_name = path.rpartition(".")
    rows_by_name = fused_layers.get(layer_name, {})
    return {f"{parent_path}.{part_name}": rows for part_name, rows in rows_by_name.items()}


def _split_8bit(tensors: dict[str, Tensor], path: str, rows_by_part: dict[str, int]) -> None:
    """Replace the tensors of the fused 8-bit layer at `path` by those of its parts."""
    tensors.pop(f"{path}.weight_format", None)
    for suffix in ("weight", "SCB"):  # [rows, columns] and [rows]
        pieces = tensors.pop(f"{path}.{suffix}").split(list(rows_by_part.values()))
        for part_path, piece in zip(rows_by_part, pieces, strict=True):
            tensors[f"{part_path}.{suffix}"] = piece


def _split_4bit(tensors: dict[str, Tensor], path: str, quant_type: str, rows_by_part: dict[str, int]) -> None:
    """Replace the tensors of the fused 4-bit layer at `path` by those of its parts."""
    fused_names = [name for name in tensors if name.startswith(f"{path}.")]
    fused = {name.removeprefix(path): tensors.pop(name) for name in fused_names}  # By suffix, such as ".weight".
    states = _decode_states(fused[_STATE_INFIX + quant_type])
    _, columns = states[0]["shape"]
    weight_counts = [rows * columns for rows in rows_by_part.values()]

    # The packed bytes may be stored under another dtype, which the parts must have too.
    storage_dtype = fused[".weight"].dtype
    packed_bytes = fused[".weight"].flatten().view(torch.uint8)  # [weights / 2]
    part_bytes = packed_bytes.split([count // _CODES_PER_BYTE for count in weight_counts])
    scales = _dequantize_scales(fused, states)  # [weights / block size]
    part_scales = scales.split([count // states[0]["blocksize"] for count in weight_counts])

    shared_state = {key: states[0][key] for key in ("quant_type", "blocksize", "dtype")}
    for index, (part_path, rows) in enumerate(rows_by_part.items()):
        tensors[f"{part_path}.weight"] = part_bytes[index].view(storage_dtype)[:, None]
        tensors[f"{part_path}.weight.absmax"] = part_scales[index]
        # If transformers fused the layer while saving, the map is there once for each part.
        tensors[f"{part_path}.weight.quant_map"] = fused[".weight.quant_map"][:_CODE_COUNT]
        tensors[part_path + _STATE_INFIX + quant_type] = _encode_state(shared_state | {"shape": [rows, columns]})


def _encode_state(state: Json) -> Tensor:
    return torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)


def _decode_states(encoded: Tensor) -> list[Json]:
    """Return the states in a tensor of bytes.

    There is one if the fused layer was quantized as a whole. There are several, end to end, if its parts were
    quantized and transformers fused them while saving.
    """
    text = bytes(encoded.tolist()).decode()
    states = []
    while text:
        state, end = json.JSONDecoder().raw_decode(text)
        states.append(state)
        text = text[end:]
    return states


def _dequantize_scales(fused: dict[str, Tensor], states: list[Json]) -> Tensor:
    """Return the scale of each block of weights, as [blocks].

    Scales that are quantized themselves come in blocks that run across the borders of the parts. They could not be
    split in that form, so they are dequantized.
    """
    stored_scales = fused[".weight.absmax"]
    if "nested_offset" not in states[0]:
        return stored_scales
    nested_block_size = states[0]["nested_blocksize"]
    scale_counts = [math.prod(state["shape"]) // state["blocksize"] for state in states]
    nested_scale_counts = [math.ceil(count / nested_block_size) for count in scale_counts]
    nested_scales_by_state = fused[".weight.nested_absmax"].split(nested_scale_counts)
    values_by_state = fused[".weight.nested_quant_map"][stored_scales.long()].split(scale_counts)
    scales = []
    for values, nested_scales, state in zip(values_by_state, nested_scales_by_state, states, strict=True):
        multipliers = nested_scales.repeat_interleave(nested_block_size)[: len(values)]
        scales.append(values * multipliers + state["nested_offset"])
    return torch.cat(scales)
