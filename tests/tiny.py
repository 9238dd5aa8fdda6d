"""Tiny random-weight checkpoints in the released layouts, at the released processor settings."""

import json
import shutil
from dataclasses import replace

from vlmdemo.catalog import find_release
from vlmdemo.families.shape import Decoder, Tower

TOWER, DECODER = Tower(32, 64, 3, 2), Decoder(64, 128, 2, 4, 2, head_dim=16, vocab=320)
OLMO = {
    "norm_after": True,
    "qk_norm_type": "olmo",
    "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192},
    "rope_scaling_layers": [1],
}
VARIANTS = {
    "qwen3_vl": ("Qwen/Qwen3-VL-2B-Instruct", {"tied": True}),
    "qwen3_vl_moe": ("Qwen/Qwen3-VL-30B-A3B-Instruct", {"experts": 4}),
    "molmo2": ("allenai/Molmo2-4B", {}),
    "molmo2_olmo": ("allenai/Molmo2-O-7B", {"extra": OLMO}),
    "idefics3": ("HuggingFaceM4/Idefics3-8B-Llama3", {}),
    "smolvlm2": ("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", {}),
    "isaac": ("PerceptronAI/Isaac-0.2-1B", {}),
}
ALL = tuple(VARIANTS)
NATIVE = tuple(name for name in ALL if name != "isaac")
FAMILIES = ("qwen3_vl", "molmo2", "idefics3", "isaac")


def build(name, folder):
    import torch

    model_id, changes = VARIANTS[name]
    release = find_release(model_id)
    stand_in = release.family.stand_in(release.geometry, TOWER, replace(DECODER, **changes))
    stand_in.write(folder)
    torch.manual_seed(0)
    model = release.family.network.from_config(folder, dtype=torch.float32)
    with torch.no_grad():
        for key, weight in model.named_parameters():
            # At the usual 0.02 a tiny model is blind, and norms left at 1 would hide a mix-up among them.
            weight.normal_(1 if "norm" in key and weight.ndim == 1 and "bias" not in key else 0, 0.2)
            if weight.ndim > 1 and ("embed_tokens" in key or "lm_head" in key):
                # Keep answers from ending at once, and from holding placeholders, which `generate` would trip on.
                weight[stand_in.id(stand_in.special_tokens[0]) :] *= 0.05
    model.save_pretrained(folder)  # writes the released tensor names
    stand_in.write(folder)  # and this restores the released form of the settings
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_quantized(model, source, folder):
    """Quantized weights beside the source's own settings, as such checkpoints are published."""
    model.save_pretrained(folder)
    quantization = json.loads((folder / "config.json").read_text())["quantization_config"]
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    edit_json(folder / "config.json", quantization_config=quantization)
    return folder
