"""The precision that a model loads in, and the memory that it takes: estimated before a load, and measured after it.

A checkpoint may be stored quantized already. Its `quantization.precision` then names a format of bitsandbytes, which
is kept, or is None for FP8, which is converted to the device's dtype. A checkpoint that is not
quantized can be quantized to 4 bits as it loads.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.notes import Note
from vlmdemo.engine.answer import REMOTE
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.engine.checkpoints.timeouts import forbid_hub_calls
from vlmdemo.engine.local.devices import Device
from vlmdemo.engine.local.linear.bfloat16 import Bfloat16Linear
from vlmdemo.engine.local.linear.half import HalfLinear
from vlmdemo.engine.local.linear.quantizer import INT8_PROJECTIONS
from vlmdemo.engine.local.torch_lock import torch_lock
from vlmdemo.families.catalog import Release

# The bytes that one weight takes.
_NF4_BYTES = 0.5 + 4 / 64  # Each 64 weights share a float32 scale.
_INT4_BYTES = 0.5 + 4 / 32  # Each 32 weights share a bfloat16 scale and zero point.
_INT8_BYTES = 1

_MAX_BASE_MARGIN_BYTES = 10**9  # Every model gets this much working room, or half its size if that is less.


class _ParameterCounts(NamedTuple):
    """What a model's size is estimated from."""

    total: int
    quantizable: int  # Those in the language model's linear layers, which 4-bit shrinks.
    int8: int  # Those of the quantizable ones that the int4 method keeps in 8 bits.
    head: int  # Those of the output layer.
    is_head_tied: bool  # Whether the output layer shares its weights with the input embeddings.
    kv_values_per_token: int


def choose_four_bit_method(checkpoint: Checkpoint, device: Device, four_bit: bool) -> str | None:
    """Return the method by which the weights are quantized as they load, "nf4" or "int4", or None if they are not."""
    if checkpoint.quantization or not checkpoint.uses_4bit(four_bit):
        return None
    if checkpoint.adapter:
        return "nf4"  # peft cannot wrap our int4 layers.
    return device.four_bit_method


def choose_precision(checkpoint: Checkpoint, device: Device, four_bit: bool) -> str:
    """Return the name of the precision that the model runs in, such as "bfloat16" or "4bit-nf4"."""
    if checkpoint.server:
        return REMOTE
    stored_precision = _get_bitsandbytes_precision(checkpoint)
    if stored_precision:
        return stored_precision
    method = choose_four_bit_method(checkpoint, device, four_bit)
    if method:
        return f"4bit-{method}"
    return str(device.dtype(checkpoint.family)).removeprefix("torch.")


def make_precision_notes(checkpoint: Checkpoint, precision: str) -> list[Note]:
    """Return a note if the checkpoint is stored in FP8, which saves no memory here."""
    if checkpoint.quantization is None or _get_bitsandbytes_precision(checkpoint):
        return []
    advice = "To save memory, use the plain release in 4-bit."
    return [Note("settings", f"The weights are stored in FP8 and run in {precision}. {advice}")]


def estimate_weights_bytes(checkpoint: Checkpoint, device: Device, four_bit: bool) -> int:
    """Return the memory that the weights will take once they are loaded."""
    if checkpoint.server:
        return 0
    counts = _count_parameters(checkpoint)
    dtype_bytes = device.dtype(checkpoint.family).itemsize
    total_bytes = counts.total * dtype_bytes
    stored_precision = _get_bitsandbytes_precision(checkpoint)
    method = choose_four_bit_method(checkpoint, device, four_bit)

    bytes_per_weight: float
    if stored_precision:
        bytes_per_weight = _INT8_BYTES if stored_precision.startswith("8") else _NF4_BYTES
    elif method == "nf4":
        bytes_per_weight = _NF4_BYTES
    elif method == "int4":
        bytes_per_weight = _INT4_BYTES
        # This method keeps some layers in int8, and also makes the head int8. For a tied head, that is an extra copy.
        total_bytes += round(counts.int8 * (_INT8_BYTES - _INT4_BYTES))
        total_bytes += counts.head * _INT8_BYTES
        if not counts.is_head_tied:
            total_bytes -= counts.head * dtype_bytes
    else:
        return total_bytes
    saved_bytes = counts.quantizable * (dtype_bytes - bytes_per_weight)
    return round(total_bytes - saved_bytes)


def estimate_kv_bytes(checkpoint: Checkpoint, device: Device, tokens: int) -> int:
    """Return the size of a KV cache that holds this many tokens."""
    dtype_bytes = device.dtype(checkpoint.family).itemsize
    return tokens * _count_parameters(checkpoint).kv_values_per_token * dtype_bytes


def add_working_room(weights_bytes: int) -> int:
    """Return the weights' size plus a margin for the activations and the KV cache of an ordinary conversation."""
    base_margin_bytes = min(weights_bytes // 2, _MAX_BASE_MARGIN_BYTES)
    five_percent_bytes = weights_bytes // 20
    return weights_bytes + base_margin_bytes + five_percent_bytes


def measure_weights_bytes(model: Any) -> int:
    """Return the memory that a loaded model's weights take. Tied tensors count once, and a quantizer's scales count."""
    tensors = [*model.parameters(), *model.buffers()]
    scales = [tensor.quant_state.absmax for tensor in tensors if getattr(tensor, "quant_state", None)]
    tensor_bytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors + scales)
    # These layers hold their weights in a packed form, which is neither a parameter nor a buffer.
    packed_bytes = sum(module.nbytes for module in model.modules() if isinstance(module, HalfLinear | Bfloat16Linear))
    return tensor_bytes + packed_bytes


def _get_bitsandbytes_precision(checkpoint: Checkpoint) -> str | None:
    """Return the precision that the checkpoint is stored in, if bitsandbytes has quantized it."""
    return checkpoint.quantization.precision if checkpoint.quantization else None


@lru_cache(maxsize=64)
def _count_parameters(checkpoint: Checkpoint) -> _ParameterCounts:
    if checkpoint.release:
        return _count_from_catalog(checkpoint.release)
    return _count_from_config(checkpoint)


def _count_from_catalog(release: Release) -> _ParameterCounts:
    """Count from the shapes in the catalog, which needs no file."""
    decoder = release.decoder
    # The int8 layers are attention's projections: two for the query heads (q, o) and two for the KV heads (k, v).
    attention_per_layer = 2 * (decoder.heads + decoder.kv_heads) * decoder.head_dim * decoder.width
    return _ParameterCounts(
        total=release.parameters,
        quantizable=decoder.linear_parameters,
        int8=decoder.layers * attention_per_layer,
        head=decoder.vocab * decoder.width,
        is_head_tied=decoder.tied,
        kv_values_per_token=decoder.layers * 2 * decoder.kv_heads * decoder.head_dim,
    )


def _count_from_config(checkpoint: Checkpoint) -> _ParameterCounts:
    """Build the model from its config.json on torch's meta device, where it takes no memory, and count."""
    assert checkpoint.folder is not None
    network = checkpoint.family.network
    try:
        with torch_lock, forbid_hub_calls(), torch.device("meta"):
            model = network.from_config(checkpoint.folder)
    except Exception as error:
        raise UserError(
            f"The config.json of {checkpoint.id} does not describe a {checkpoint.family.name} model "
            f"({first_line(error)}). Download the checkpoint again."
        ) from error

    modules = list(network.get_language_model(model).named_modules())
    linear_sizes = {path: module.weight.numel() for path, module in modules if isinstance(module, torch.nn.Linear)}
    kv_output_widths = [len(module.weight) for path, module in modules if path.endswith(("k_proj", "v_proj"))]
    head_weight = model.get_output_embeddings().weight
    return _ParameterCounts(
        total=sum(parameter.numel() for parameter in model.parameters()),
        quantizable=sum(linear_sizes.values()),
        int8=sum(size for path, size in linear_sizes.items() if path.endswith(INT8_PROJECTIONS)),
        head=head_weight.numel(),
        is_head_tied=head_weight is model.get_input_embeddings().weight,
        kv_values_per_token=sum(kv_output_widths),
    )
