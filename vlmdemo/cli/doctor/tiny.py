"""Tiny random-weight checkpoints with a release's layout, dtype and processor settings. They are never offered."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from vlmdemo.families.catalog import Release
from vlmdemo.families.shape import DecoderShape, TowerShape

TOWER, DECODER = TowerShape(32, 64, 3, 2), DecoderShape(64, 128, 2, 4, 2, head_dim=16, vocab=320)


def write_tiny(release: Release, folder: Path, **decoder: Any) -> Path:
    """`decoder` changes the language model's shape."""
    synthetic = release.family.synthetic(release.geometry, TOWER, replace(DECODER, **decoder), release.thinks)
    synthetic.write(folder)
    torch.manual_seed(0)
    model = release.family.network.from_config(folder, dtype=torch.float32)
    randomize(model, first_special=synthetic.get_token_id(synthetic.special_tokens[0]))
    save_as_released(model, release, folder)
    synthetic.write(folder)  # again, to restore the released form of the settings
    return folder


def save_as_released(model: Any, release: Release, folder: Path) -> None:
    """transformers writes the released tensor names."""
    model.to(torch.bfloat16 if release.stored_bytes == 2 else torch.float32).save_pretrained(folder)


@torch.no_grad()
def randomize(model: Any, first_special: int) -> None:
    for key, weight in model.named_parameters():
        # At the usual 0.02 a tiny model is blind, and norms left at 1 would hide a mix-up among them.
        weight.normal_(1 if "norm" in key and weight.ndim == 1 and "bias" not in key else 0, 0.2)
        if weight.ndim > 1 and ("embed_tokens" in key or "lm_head" in key):
            # Keep answers from ending at once, and from holding placeholders, which `generate` would trip on.
            weight[first_special:] *= 0.05
