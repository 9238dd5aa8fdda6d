"""How much memory a model's weights take: foreseen before loading, and measured after."""

from functools import lru_cache
from typing import Any

import torch

from vlmdemo.checkpoints import Checkpoint
from vlmdemo.errors import UserError, first_line

_FOUR_BIT_BYTES = 0.5 + 4 / 64  # and a float32 scale for each block of 64


def foreseen_bytes(checkpoint: Checkpoint, dtype: torch.dtype, four_bit: bool) -> int:
    parameters, quantizable = _counts(checkpoint)
    stored = checkpoint.stored_precision
    each: float = dtype.itemsize
    if stored or four_bit:
        each = 1 if stored and stored.startswith("8") else _FOUR_BIT_BYTES
    return round((parameters - quantizable) * dtype.itemsize + quantizable * each)


def with_working_room(weights_bytes: int) -> int:
    """Weights, and a margin for the activations and the cache of an ordinary conversation."""
    return weights_bytes + min(weights_bytes // 2, 10**9) + weights_bytes // 20


def measured_bytes(model: Any) -> int:
    """Tied tensors count once, and a quantizer's scales count too."""
    tensors = [*model.parameters(), *model.buffers()]
    scales = [tensor.quant_state.absmax for tensor in tensors if getattr(tensor, "quant_state", None)]
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors + scales)


@lru_cache(maxsize=64)
def _counts(checkpoint: Checkpoint) -> tuple[int, int]:
    """All parameters, and those that 4-bit shrinks."""
    if checkpoint.release:
        return checkpoint.release.parameters, checkpoint.release.decoder.linear_parameters
    assert checkpoint.folder is not None
    network = checkpoint.family.network
    try:
        with torch.device("meta"):
            model = network.from_config(checkpoint.folder)
    except Exception as error:
        raise UserError(
            f"The config.json of {checkpoint.id} does not describe a {checkpoint.family.name} model "
            f"({first_line(error)}). Download the checkpoint again."
        ) from error
    modules = model.get_submodule(network.language_model_path).modules()
    linear = sum(module.weight.numel() for module in modules if isinstance(module, torch.nn.Linear))
    return sum(parameter.numel() for parameter in model.parameters()), linear
