"""Tiny checkpoints with random weights, but with a release's file layout, dtype and processor settings.

A release is a published model in the catalog. Its *synthetic* checkpoint is every file but the weights.
Its *geometry* is its preprocessing settings, and it *thinks* if its chat template opens a reasoning block.
The doctor and the tests run tiny checkpoints through the same code as real models. No user is offered one.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from vlmdemo.families.catalog import Release
from vlmdemo.families.shape import DecoderShape, TowerShape

TOWER = TowerShape(width=32, mlp=64, layers=3, heads=2)
DECODER = DecoderShape(width=64, mlp=128, layers=2, heads=4, kv_heads=2, head_dim=16, vocab=320)

_WEIGHT_DEVIATION = 0.2  # At the usual 0.02, a tiny model's answer would not depend on the picture.


def write_tiny(release: Release, folder: Path, **decoder_changes: Any) -> Path:
    """Write a tiny checkpoint of this release to the folder. `decoder_changes` replace fields of `DECODER`."""
    synthetic = release.family.synthetic(release.geometry, TOWER, replace(DECODER, **decoder_changes), release.thinks)
    synthetic.write(folder)
    torch.manual_seed(0)
    model = release.family.network.from_config(folder, dtype=torch.float32)
    randomize(model, first_special=synthetic.get_token_id(synthetic.special_tokens[0]))
    save_as_released(model, release, folder)
    synthetic.write(folder)  # Saving rewrote the configuration files, so their released form is restored.
    return folder


def save_as_released(model: Any, release: Release, folder: Path) -> None:
    """Save the weights in the release's dtype. transformers itself gives the tensors their released names."""
    dtype = torch.bfloat16 if release.bytes_per_parameter == torch.bfloat16.itemsize else torch.float32
    model.to(dtype).save_pretrained(folder)


@torch.no_grad()
def randomize(model: Any, first_special: int) -> None:
    """Fill the model with random weights. `first_special` is the lowest id of a special token."""
    for name, weight in model.named_parameters():
        # A norm's scales are random too, around 1. If all were exactly 1, a mix-up among the norms would not show.
        is_norm_scale = "norm" in name and weight.ndim == 1 and "bias" not in name
        weight.normal_(1 if is_norm_scale else 0, _WEIGHT_DEVIATION)
        if weight.ndim > 1 and ("embed_tokens" in name or "lm_head" in name):
            # Special tokens become unlikely, so that answers neither end at once nor hold an image placeholder,
            # on which `generate` would fail.
            weight[first_special:] *= 0.05
