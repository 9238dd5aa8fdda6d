"""A downloaded checkpoint to a model on the device."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from transformers import FineGrainedFP8Config
from transformers.utils import logging as transformers_logging

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.engine.answer import Progress
from vlmdemo.engine.background import ReportProgress
from vlmdemo.engine.checkpoints import Checkpoint, short_name
from vlmdemo.engine.checkpoints.revision import check_unchanged
from vlmdemo.engine.checkpoints.timeouts import forbid_hub_calls
from vlmdemo.engine.local.adapter import attach_adapter
from vlmdemo.engine.local.build_lock import building
from vlmdemo.engine.local.decode.decoder import Decoder
from vlmdemo.engine.local.decode.graph import CudaRecorder
from vlmdemo.engine.local.device_errors import is_device_failure, is_out_of_memory
from vlmdemo.engine.local.devices import Device
from vlmdemo.engine.local.linear import half, nf4, onednn
from vlmdemo.engine.local.linear.quantizer import Int4Config
from vlmdemo.engine.local.reuse.caches import ModelCaches
from vlmdemo.engine.local.sizes import (
    add_working_room,
    choose_precision,
    estimate_weights_bytes,
    four_bit_method,
    measured_bytes,
)
from vlmdemo.families.files import list_weight_files
from vlmdemo.families.network import Network


@dataclass(eq=False)
class LoadedModel:
    checkpoint: Checkpoint
    precision: str
    network: Network
    weights_bytes: int
    caches: ModelCaches
    decoder: Decoder | None  # None for a model that `generate` runs
    device: Device
    users: int = 0  # jobs
    step_times: dict[int, deque[float]] = field(default_factory=dict)  # see steps.py


def load(checkpoint: Checkpoint, device: Device, four_bit: bool, report: ReportProgress) -> LoadedModel:
    """Return the model with the weights of the checkpoint's revision, or raise CheckpointChanged."""
    check_unchanged(checkpoint)
    try:
        with forbid_hub_calls():
            model = _load(checkpoint, device, four_bit, report)
    except UserError:
        check_unchanged(checkpoint)  # files that are half saved are not damaged
        raise
    check_unchanged(checkpoint)
    return model


def _load(checkpoint: Checkpoint, device: Device, four_bit: bool, report: ReportProgress) -> LoadedModel:
    family, folder = checkpoint.family, checkpoint.folder
    assert folder is not None
    if absent := [path.name for path in list_weight_files(folder) if not path.exists()]:
        raise UserError(f"{checkpoint.id} lacks its weights ({', '.join(absent)}). Download the checkpoint again.")
    dtype = device.dtype(family)
    method = four_bit_method(checkpoint, device, four_bit)
    if method:
        with building():
            family = replace(
                family, kept_out_of_4bit=family.kept_out_of_4bit + family.network.find_modules_kept_out_of_4bit(folder)
            )
    options = device.choose_placement(add_working_room(estimate_weights_bytes(checkpoint, device, four_bit)))
    if checkpoint.quantization and checkpoint.quantization.precision:
        nf4.import_bitsandbytes()
    elif checkpoint.quantization:
        # transformers' FP8 layers would fetch their kernels from the hub.
        options["quantization_config"] = FineGrainedFP8Config(dequantize=True)
    elif method == "nf4":
        nf4.import_bitsandbytes()
        options["quantization_config"] = nf4.nf4_config(family, dtype)
    elif method:
        options["quantization_config"] = Int4Config(family.kept_out_of_4bit)
    elif device.zero_gpu:
        options = {}  # there, only a quantizer may load straight onto the device
    message = f"Loading {short_name(checkpoint.id)}"
    try:
        prompter = family.prompter(folder)
        report(Progress(message))  # each report is a chance to stop
        with _reporting(message, report):
            # On a GPU, transformers would otherwise fetch compiled kernels from the hub, and fail without them.
            plain = {"attn_implementation": "sdpa", "use_kernels": False}
            model = family.network.from_pretrained(folder, dtype=dtype, **plain, **options)
    except UserError as error:
        raise UserError(f"{checkpoint.id} cannot be loaded. {error}") from error
    except Exception as error:
        if is_out_of_memory(error) or is_device_failure(error):
            raise
        raise UserError(
            f"{checkpoint.id} cannot be loaded ({first_line(error)}). "
            f"If its files in {folder} are damaged, delete them and download it again."
        ) from error
    nf4.force_compute_dtype(model, dtype)
    if checkpoint.adapter:
        with building():
            attach_adapter(model, checkpoint)
    if not options:
        model.to(device.kind)
    if checkpoint.is_local:  # files in the hub's cache are never written again
        _copy_mapped_tensors(model)
    pixels = family.pixels(prompter.processor, checkpoint.geometry)
    network = family.network(model.eval().requires_grad_(False), prompter, pixels)
    precision = choose_precision(checkpoint, device, four_bit)
    if checkpoint.runner == "generate":
        return LoadedModel(
            checkpoint, precision, network, measured_bytes(model), ModelCaches(0, device.kind), None, device
        )
    if half.is_available() and not (method or checkpoint.adapter):
        half.use_half(model, network.language_model, lambda: report(Progress(message, 1)))
    if onednn.is_faster():
        onednn.use_onednn(model)
    caches = ModelCaches(len(network.language_model.layers), device.kind)
    decoder = Decoder(network, caches.shared, device, CudaRecorder if device.graphs else None)
    if not device.zero_gpu:  # ZeroGPU would pack a fused weight and each of its views apart, so there the worker fuses
        decoder.build_lean_step()
    return LoadedModel(checkpoint, precision, network, measured_bytes(model), caches, decoder, device)


def _copy_mapped_tensors(model: Any) -> None:
    """Copy the weights that are still mapped from their file, since a save over that file would change them."""
    for tensor in (*model.parameters(), *model.buffers()):
        # torch cannot resize memory that it does not own.
        if tensor.device.type == "cpu" and not tensor.untyped_storage().resizable():
            tensor.data = tensor.data.clone()


@contextmanager
def _reporting(message: str, report: ReportProgress) -> Iterator[None]:
    """Send transformers' progress through the tensors to `report` instead of the terminal.

    By the first tensor the model is built, so from there on other models' steps can run.
    """

    def bar(items: Any) -> Iterator[Any]:
        built.close()
        for done, item in enumerate(items):
            report(Progress(message, done / len(items)))
            yield item

    def hook(factory: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return bar(args[0]) if options.get("desc") == "Loading weights" else factory(*args, **options)

    with ExitStack() as hooked, ExitStack() as built:
        built.enter_context(building())
        hooked.callback(transformers_logging.set_tqdm_hook, transformers_logging.set_tqdm_hook(hook))
        yield
