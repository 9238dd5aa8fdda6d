"""A catalog model at its full size with random weights, which is as fast as the real one and needs no download."""

import shutil
from pathlib import Path

import torch
from transformers.utils import logging as transformers_logging

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import format_bytes
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.local.devices import find_device
from vlmdemo.engine.local.pool import Pool
from vlmdemo.families.catalog import find_release


def write_checkpoint(model_id: str, folder: Path, settings: Settings) -> None:
    """Write the catalog model to the folder, with random bfloat16 weights in the released layout."""
    release = find_release(model_id)
    if release is None:
        raise UserError(f"{model_id} is not in the catalog, so it cannot be built with random weights.")
    Pool(find_device(settings), settings.memory_gb).check_fits(resolve(model_id), four_bit=False)
    disk_bytes = torch.bfloat16.itemsize * release.parameters
    if shutil.disk_usage(folder).free < disk_bytes:
        raise UserError(f"{model_id} needs {format_bytes(disk_bytes)} of disk. Set TMPDIR to a larger one.")
    synthetic = release.family.synthetic(release.geometry, release.tower, release.decoder)
    synthetic.write(folder)
    with torch.device("meta"):  # This skips the usual initialization of the weights, which is slow.
        model = release.family.network.from_config(folder, dtype=torch.bfloat16)
    model.to_empty(device="cpu").requires_grad_(False).tie_weights()
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.uniform_(-0.03, 0.03)
        else:  # A bias, or the scales of a norm.
            weight.fill_(0 if name.endswith("bias") else 1)
    transformers_logging.disable_progress_bar()
    model.save_pretrained(folder, max_shard_size="1GB")
    synthetic.write(folder)  # Saving rewrote the configuration files, so their released form is restored.
