"""Load Isaac's weights under the tensor names of any release, after checking every tensor's name and shape."""

import re
from pathlib import Path
from typing import Any

import torch

from vlmdemo.families.files import read_json
from vlmdemo.families.isaac.model import Isaac, build_config
from vlmdemo.families.network import check_tensors
from vlmdemo.families.prequantized import correct_skip_list, is_bitsandbytes, read_tensor_shapes

_HEAD_WEIGHT = "lm_head.weight"
_DECODER_PREFIX = "model.text_model."
# From a pattern for the start of a stored name, to the start of our name for that tensor.
_RENAMES = {
    # Isaac 0.1 keeps the decoder directly under "model.".
    r"^model\.embed_tokens\.": _DECODER_PREFIX + "embed_tokens.",
    r"^model\.layers\.": _DECODER_PREFIX + "layers.",
    r"^model\.norm\.": _DECODER_PREFIX + "norm.",
    r"^model\.lm_head\.": "lm_head.",
    r"^model\.text_model\.lm_head\.": "lm_head.",
    # These are the names in Perceptron's branch of transformers, with which 0.1 may have been saved again.
    r"^model\.vision_embedding\.vision_tower\.": "model.vision_embedding.0.",
    r"^model\.vision_embedding\.multimodal_projector\.linear_1\.": "model.vision_embedding.1.",
    r"^model\.vision_embedding\.multimodal_projector\.linear_2\.": "model.vision_embedding.3.",
}
# The tensors that bitsandbytes and FP8 store beside a quantized weight.
_QUANTIZER_STATE = re.compile(
    r"\.weight\.(nested_)?(absmax|quant_map|quant_state\.\w+)$|\.(SCB|weight_format|weight_scale_inv)$"
)


def load_isaac(folder: Path, **options: Any) -> Isaac:
    """Return the model with a checkpoint's weights. `options` go to transformers' `from_pretrained`."""
    config_json = read_json(folder / "config.json")
    stored_shapes = read_tensor_shapes(folder)
    our_names = [rename_tensor(name) for name in stored_shapes]
    is_head_tied = _HEAD_WEIGHT not in our_names  # The config's own flag is not to be trusted.
    with torch.device("meta"):
        empty_model = Isaac(build_config(config_json, is_head_tied))
    if is_bitsandbytes(folder):
        quantization_config = config_json["quantization_config"]
        config_json["quantization_config"] = correct_skip_list(quantization_config, empty_model, our_names)
    _check_stored_tensors(stored_shapes, empty_model, is_quantized=bool(config_json.get("quantization_config")))
    config = build_config(config_json, is_head_tied)
    return Isaac.from_pretrained(folder, config=config, key_mapping=_RENAMES, **options)


def rename_tensor(name: str) -> str:
    """Return our model's name for a stored tensor."""
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _is_parameter(stored_name: str) -> bool:
    return "rotary_emb" not in stored_name and not _QUANTIZER_STATE.search(stored_name)


def _check_stored_tensors(stored_shapes: dict[str, list[int]], model: Isaac, is_quantized: bool) -> None:
    """Raise an error unless the stored tensors are just the model's. It names them as the checkpoint would."""
    expected_shapes = {name: list(parameter.shape) for name, parameter in model.named_parameters()}
    stored_names = {rename_tensor(name): name for name in stored_shapes if _is_parameter(name)}  # By our name.

    has_our_prefix = any(name.startswith(_DECODER_PREFIX) for name in stored_shapes)
    stored_prefix = _DECODER_PREFIX if has_our_prefix else "model."
    missing = [name.replace(_DECODER_PREFIX, stored_prefix) for name in expected_shapes if name not in stored_names]

    unknown = []
    misshapen = []
    for name, stored_name in stored_names.items():
        stored_shape = stored_shapes[stored_name]
        if name not in expected_shapes:
            unknown.append(stored_name)
        elif stored_shape != expected_shapes[name] and not is_quantized:  # A packed weight has another shape.
            misshapen.append(f"{stored_name} ({stored_shape}, not {expected_shapes[name]})")
    check_tensors(missing=missing, unknown=unknown, misshapen=misshapen)
