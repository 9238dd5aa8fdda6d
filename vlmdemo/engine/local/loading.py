"""Loads a downloaded checkpoint onto the device, in the wanted precision, and gives it its caches and its decoder."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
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
from vlmdemo.engine.local.decode.decoder import Decoder
from vlmdemo.engine.local.decode.recordings import record_cuda_graph
from vlmdemo.engine.local.device_errors import is_device_failure, is_out_of_memory
from vlmdemo.engine.local.devices import Device
from vlmdemo.engine.local.linear import bfloat16, half, nf4, onednn
from vlmdemo.engine.local.linear.quantizer import Int4Config
from vlmdemo.engine.local.reuse.caches import ModelCaches
from vlmdemo.engine.local.sizes import (
    add_working_room,
    choose_four_bit_method,
    choose_precision,
    estimate_weights_bytes,
    measure_weights_bytes,
)
from vlmdemo.engine.local.torch_lock import torch_lock
from vlmdemo.families.files import list_weight_files
from vlmdemo.families.network import Network

# On a GPU, transformers would otherwise fetch compiled kernels from the hub, and fail without them.
_NO_HUB_KERNELS = {"attn_implementation": "sdpa", "use_kernels": False}


@dataclass(eq=False)
class LoadedModel:
    """A model's weights on the device, with everything that lives as long as they do."""

    checkpoint: Checkpoint
    precision: str
    network: Network
    weights_bytes: int
    caches: ModelCaches
    decoder: Decoder | None  # It is None for a model that transformers' `generate` runs.
    device: Device  # Of several cards, it has only those that hold the model.
    job_count: int = 0  # The number of jobs that are using the model.
    solo_samples_s: dict[int, deque[float]] = field(default_factory=dict)  # See `DecodeStep.get_solo_samples_s`.

    @property
    def is_idle(self) -> bool:
        return self.job_count == 0


def load(checkpoint: Checkpoint, device: Device, four_bit: bool, report: ReportProgress) -> LoadedModel:
    """Return the model with the weights of the checkpoint's revision, or raise CheckpointChanged."""
    check_unchanged(checkpoint)
    try:
        with forbid_hub_calls(), _take_turns_on_apple_gpu(device, report) as report_progress:
            network = _load_network(checkpoint, device, four_bit, report_progress)
            model = _prepare_to_run(network, checkpoint, device, four_bit, report_progress)
    except UserError:
        check_unchanged(checkpoint)  # Files that are half saved must not be reported as damaged.
        raise
    check_unchanged(checkpoint)
    return model


@contextmanager
def _take_turns_on_apple_gpu(device: Device, report: ReportProgress) -> Iterator[ReportProgress]:
    """Keep a load onto Apple's GPU on this thread and apart from all steps. Yield the function to report with.

    Before torch 2.16, two threads that use Metal at once crash or hang the process. Steps run between two reports.
    """
    if device.kind != "mps":
        yield report
        return

    def report_and_let_steps_run(progress: Progress) -> None:
        report(progress)
        torch_lock.let_others_in()

    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # Otherwise transformers would convert weights on several threads.
    with torch_lock:
        yield report_and_let_steps_run


def _load_network(checkpoint: Checkpoint, device: Device, four_bit: bool, report: ReportProgress) -> Network:
    """Read the weights onto the device, and return them together with the checkpoint's tokenizer and processor."""
    family = checkpoint.family
    folder = checkpoint.folder
    assert folder is not None
    missing_files = [path.name for path in list_weight_files(folder) if not path.exists()]
    if missing_files:
        raise UserError(
            f"{checkpoint.id} lacks its weights ({', '.join(missing_files)}). Download the checkpoint again."
        )

    dtype = device.dtype(family)
    options = _choose_load_options(checkpoint, folder, device, four_bit)
    message = _describe_load(checkpoint)
    with _explain_load_errors(checkpoint):
        prompter = family.prompter(folder)
        report(Progress(message))  # Each report is a chance to stop.
        with _guard_from_pretrained(message, report):
            model = family.network.from_pretrained(folder, dtype=dtype, **_NO_HUB_KERNELS, **options)

    nf4.force_compute_dtype(model, dtype)
    if checkpoint.adapter:
        with torch_lock:
            attach_adapter(model, checkpoint)
    is_in_host_memory = "device_map" not in options  # See ZeroGPU's case in `_choose_load_options`.
    if is_in_host_memory:
        model.to(device.kind)
    if checkpoint.is_local:  # Files in the hub's cache are never written again, so those can stay mapped.
        _copy_mapped_tensors(model)

    model.eval().requires_grad_(False)
    pixels = family.pixels(prompter.processor, checkpoint.geometry)
    return family.network(model, prompter, pixels)


def _choose_load_options(checkpoint: Checkpoint, folder: Path, device: Device, four_bit: bool) -> dict[str, Any]:
    """Return the arguments for `from_pretrained` that place and quantize the weights."""
    method = choose_four_bit_method(checkpoint, device, four_bit)
    needed_bytes = add_working_room(estimate_weights_bytes(checkpoint, device, four_bit))
    device.warn_if_others_must_give_way(needed_bytes)
    options = device.choose_placement(needed_bytes)

    if method is not None:
        options["quantization_config"] = _make_four_bit_config(checkpoint, folder, device, method)
    elif checkpoint.quantization and checkpoint.quantization.precision:  # It is stored in a format of bitsandbytes.
        nf4.import_bitsandbytes()
    elif checkpoint.quantization:
        # It is stored in FP8. That is converted, since transformers' FP8 layers would fetch their kernels from the hub.
        options["quantization_config"] = FineGrainedFP8Config(dequantize=True)
    elif device.zero_gpu:
        return {}  # ZeroGPU supports `device_map` only with bitsandbytes. Any other model is moved after its load.
    return options


def _make_four_bit_config(checkpoint: Checkpoint, folder: Path, device: Device, method: str) -> Any:
    """Return the configuration with which transformers quantizes the weights as it loads them."""
    family = checkpoint.family
    with torch_lock:
        further_modules = family.network.find_modules_kept_out_of_4bit(folder)
    family = replace(family, kept_out_of_4bit=family.kept_out_of_4bit + further_modules)
    if method == "nf4":
        nf4.import_bitsandbytes()
        return nf4.nf4_config(family, device.dtype(family))
    return Int4Config(family.kept_out_of_4bit)


def _prepare_to_run(
    network: Network, checkpoint: Checkpoint, device: Device, four_bit: bool, report: ReportProgress
) -> LoadedModel:
    """Give the model its caches, and its decoder unless `generate` runs it."""
    device = device.narrow_to({weight.device.index for weight in network.model.parameters() if weight.is_cuda})
    if checkpoint.runner == "generate":
        caches = ModelCaches(layer_count=0, device_kind=device.kind)
        decoder = None
    else:
        is_quantized_here = choose_four_bit_method(checkpoint, device, four_bit) is not None
        if half.is_available() and not is_quantized_here and not checkpoint.adapter:
            full_progress = Progress(_describe_load(checkpoint), 1)  # Each report is a chance to stop.
            half.pack_in_float16(network.model, network.language_model, lambda: report(full_progress))
        if device.uses_bfloat16_tower and not checkpoint.adapter:
            bfloat16.convert_tower(network.model, network.language_model)
        if onednn.is_faster():
            onednn.use_onednn(network.model)
        caches = ModelCaches(layer_count=len(network.language_model.layers), device_kind=device.kind)
        decoder = Decoder(network, caches.shared, device, record_cuda_graph if device.uses_cuda_graphs else None)
        # Building the lean step makes weights views of fused ones. ZeroGPU saves every tensor for its GPU worker, and
        # would save each view as a further copy. So there the worker builds it, at its first decode step.
        if not device.zero_gpu:
            decoder.build_lean_step()

    return LoadedModel(
        checkpoint=checkpoint,
        precision=choose_precision(checkpoint, device, four_bit),
        network=network,
        weights_bytes=measure_weights_bytes(network.model),
        caches=caches,
        decoder=decoder,
        device=device,
    )


def _describe_load(checkpoint: Checkpoint) -> str:
    return f"Loading {short_name(checkpoint.id)}"


def _copy_mapped_tensors(model: Any) -> None:
    """Copy the weights that are still mapped from their file, since a save over that file would change them."""
    for tensor in (*model.parameters(), *model.buffers()):
        # A mapped tensor is told by its storage: torch cannot resize memory that it does not own.
        if tensor.device.type == "cpu" and not tensor.untyped_storage().resizable():
            tensor.data = tensor.data.clone()


@contextmanager
def _explain_load_errors(checkpoint: Checkpoint) -> Iterator[None]:
    """Turn an error into a UserError that names the checkpoint, unless it is the device's fault."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{checkpoint.id} cannot be loaded. {error}") from error
    except Exception as error:
        if is_out_of_memory(error) or is_device_failure(error):
            raise
        raise UserError(
            f"{checkpoint.id} cannot be loaded ({first_line(error)}). "
            f"If its files in {checkpoint.folder} are damaged, delete them and download it again."
        ) from error


@contextmanager
def _guard_from_pretrained(message: str, report: ReportProgress) -> Iterator[None]:
    """Around `from_pretrained`, hold `torch_lock` while it builds the modules, and report its progress.

    Both go through transformers' hook for progress bars. When the bar for the weights starts, the model's modules have
    been built, so other models' steps can run again.
    """
    held_lock = ExitStack()

    def report_each_tensor(tensors: Any) -> Iterator[Any]:
        held_lock.close()  # This releases the lock early.
        for index, tensor in enumerate(tensors):
            report(Progress(message, index / len(tensors)))
            yield tensor

    def make_progress_bar(make_usual_bar: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if options.get("desc") == "Loading weights":
            return report_each_tensor(args[0])
        return make_usual_bar(*args, **options)

    with ExitStack() as cleanup, held_lock:
        held_lock.enter_context(torch_lock)
        previous_hook = transformers_logging.set_tqdm_hook(make_progress_bar)
        cleanup.callback(transformers_logging.set_tqdm_hook, previous_hook)
        yield
