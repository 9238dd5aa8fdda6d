"""The precision that a model loads in, and the memory that its weights take: foreseen before, and measured after."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.notes import Note
from vlmdemo.engine.answer import REMOTE
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.engine.checkpoints.timeouts import forbid_hub_calls
from vlmdemo.engine.local.build_lock import building
from vlmdemo.engine.local.devices import Device
from vlmdemo.engine.local.linear.half import HalfLinear
from vlmdemo.engine.local.linear.quantizer import INT8_PROJECTIONS

# For each weight: NF4 has a float32 scale for 64 of them, int4 a bfloat16 scale and zero for 32.
_FOUR_BIT_BYTES = {"nf4": 0.5 + 4 / 64, "int4": 0.5 + 4 / 32}


class _Counts(NamedTuple):
    parameters: int
    quantizable: int  # those that 4-bit shrinks
    in_8_bits: int  # of those
    head: int
    tied: bool
    cached: int  # values for each token


def four_bit_method(checkpoint: Checkpoint, device: Device, four_bit: bool) -> str | None:
    """None where it is not to be quantized."""
    if checkpoint.quantization or not checkpoint.uses_4bit(four_bit):
        return None
    return "nf4" if checkpoint.adapter else device.four_bit_method  # peft cannot wrap our int4 layers


def choose_precision(checkpoint: Checkpoint, device: Device, four_bit: bool) -> str:
    if checkpoint.server:
        return REMOTE
    if stored := checkpoint.quantization and checkpoint.quantization.precision:
        return stored
    method = four_bit_method(checkpoint, device, four_bit)
    return f"4bit-{method}" if method else str(device.dtype(checkpoint.family)).removeprefix("torch.")


def precision_notes(checkpoint: Checkpoint, precision: str) -> list[Note]:
    if checkpoint.quantization is None or checkpoint.quantization.precision:
        return []
    way = "To save memory, use the plain release in 4-bit."
    return [Note("settings", f"The weights are stored in FP8 and run in {precision}. {way}")]


def estimate_weights_bytes(checkpoint: Checkpoint, device: Device, four_bit: bool) -> int:
    if checkpoint.server:
        return 0
    counts, size = _counts(checkpoint), device.dtype(checkpoint.family).itemsize
    stored = checkpoint.quantization.precision if checkpoint.quantization else None
    total = counts.parameters * size
    method = "nf4" if stored else four_bit_method(checkpoint, device, four_bit)
    if method is None:
        return total
    if method == "int4":  # with some layers in int8, and the head, which for tied embeddings is a copy
        total += round(counts.in_8_bits * (1 - _FOUR_BIT_BYTES[method]))
        total += counts.head * (1 if counts.tied else 1 - size)
    each = 1 if stored and stored.startswith("8") else _FOUR_BIT_BYTES[method]
    return round(total - counts.quantizable * (size - each))


def estimate_kv_bytes(checkpoint: Checkpoint, device: Device, tokens: int) -> int:
    return tokens * _counts(checkpoint).cached * device.dtype(checkpoint.family).itemsize


def add_working_room(weights_bytes: int) -> int:
    """Weights, and a margin for the activations and the cache of an ordinary conversation."""
    return weights_bytes + min(weights_bytes // 2, 10**9) + weights_bytes // 20


def measured_bytes(model: Any) -> int:
    """Tied tensors count once, and a quantizer's scales count too."""
    tensors = [*model.parameters(), *model.buffers()]
    scales = [tensor.quant_state.absmax for tensor in tensors if getattr(tensor, "quant_state", None)]
    halves = sum(module.nbytes for module in model.modules() if isinstance(module, HalfLinear))
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors + scales) + halves


@lru_cache(maxsize=64)
def _counts(checkpoint: Checkpoint) -> _Counts:
    if checkpoint.release:
        decoder = checkpoint.release.decoder
        head = decoder.vocab * decoder.width
        narrow = decoder.layers * decoder.width * decoder.head_dim * 2 * (decoder.heads + decoder.kv_heads)
        cached = decoder.layers * 2 * decoder.kv_heads * decoder.head_dim
        return _Counts(checkpoint.release.parameters, decoder.linear_parameters, narrow, head, decoder.tied, cached)
    assert checkpoint.folder is not None
    network = checkpoint.family.network
    try:
        with building(), forbid_hub_calls(), torch.device("meta"):
            model = network.from_config(checkpoint.folder)
    except Exception as error:
        raise UserError(
            f"The config.json of {checkpoint.id} does not describe a {checkpoint.family.name} model "
            f"({first_line(error)}). Download the checkpoint again."
        ) from error
    modules = list(network.get_language_model(model).named_modules())
    linear = {path: module.weight.numel() for path, module in modules if isinstance(module, torch.nn.Linear)}
    narrow = sum(count for path, count in linear.items() if path.endswith(INT8_PROJECTIONS))
    head = model.get_output_embeddings().weight
    tied = head is model.get_input_embeddings().weight
    cached = sum(len(module.weight) for path, module in modules if path.endswith(("k_proj", "v_proj")))
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return _Counts(parameters, sum(linear.values()), narrow, head.numel(), tied, cached)
