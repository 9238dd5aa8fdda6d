"""Load any released layout of Isaac's weights, after checking every tensor's name and shape."""

import re
from pathlib import Path
from typing import Any

import torch

from vlmdemo.families.files import read_json
from vlmdemo.families.isaac.model import Isaac, read_config
from vlmdemo.families.network import refuse_tensors
from vlmdemo.families.prequantized import is_bitsandbytes, stored_shapes, with_true_skip_list

_HEAD = "lm_head.weight"
_TEXT = "model.text_model."
_RENAMES = {
    r"^model\.embed_tokens\.": _TEXT + "embed_tokens.",  # 0.1 keeps the decoder directly under "model."
    r"^model\.layers\.": _TEXT + "layers.",
    r"^model\.norm\.": _TEXT + "norm.",
    r"^model\.lm_head\.": "lm_head.",
    r"^model\.text_model\.lm_head\.": "lm_head.",
    # Perceptron's transformers branch, with which 0.1 may have been saved again.
    r"^model\.vision_embedding\.vision_tower\.": "model.vision_embedding.0.",
    r"^model\.vision_embedding\.multimodal_projector\.linear_1\.": "model.vision_embedding.1.",
    r"^model\.vision_embedding\.multimodal_projector\.linear_2\.": "model.vision_embedding.3.",
}
_QUANTIZER_STATE = re.compile(
    r"\.weight\.(nested_)?(absmax|quant_map|quant_state\.\w+)$|\.(SCB|weight_format|weight_scale_inv)$"
)


def load_isaac(folder: Path, **options: Any) -> Isaac:
    raw, stored = read_json(folder / "config.json"), stored_shapes(folder)
    names = {renamed(name): name for name in stored if "rotary_emb" not in name and not _QUANTIZER_STATE.search(name)}
    tied = _HEAD not in names  # the config's own flag is not to be trusted
    with torch.device("meta"):
        empty = Isaac(read_config(raw, tied))
    expected = {name: list(tensor.shape) for name, tensor in empty.named_parameters()}
    if is_bitsandbytes(folder):
        raw["quantization_config"] = with_true_skip_list(raw["quantization_config"], empty, map(renamed, stored))
    prefix = _TEXT if any(name.startswith(_TEXT) for name in stored) else "model."
    packed = "quantization_config" in raw
    refuse_tensors(
        missing=[name.replace(_TEXT, prefix) for name in expected if name not in names],
        unknown=[original for name, original in names.items() if name not in expected],
        misshapen=[
            f"{original} ({stored[original]}, not {expected[name]})"
            for name, original in names.items()
            if not packed and name in expected and stored[original] != expected[name]
        ],
    )
    return Isaac.from_pretrained(folder, config=read_config(raw, tied), key_mapping=_RENAMES, **options)


def renamed(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name
