"""A downloaded checkpoint to a model on the device."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from transformers import BitsAndBytesConfig
from transformers.utils import logging as transformers_logging

from vlmdemo.answer import Progress
from vlmdemo.checkpoints import Checkpoint, short_name
from vlmdemo.engine.background import Report
from vlmdemo.engine.devices import Device, is_out_of_memory
from vlmdemo.engine.sizes import foreseen_bytes, measured_bytes, with_working_room
from vlmdemo.errors import UserError, first_line
from vlmdemo.families.files import weight_files
from vlmdemo.families.network import Network

# On some processors it warns that it may not fetch an optional kernel, and advises trusting remote code.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


@dataclass(eq=False)
class LoadedModel:
    checkpoint: Checkpoint
    precision: str
    network: Network
    weights_bytes: int


def precision_of(checkpoint: Checkpoint, device: Device, four_bit: bool) -> str:
    if checkpoint.stored_precision:
        return checkpoint.stored_precision
    return "4bit-nf4" if four_bit else str(device.dtype(checkpoint.family)).removeprefix("torch.")


def load(checkpoint: Checkpoint, device: Device, four_bit: bool, report: Report) -> LoadedModel:
    family, folder = checkpoint.family, checkpoint.folder
    assert folder is not None
    if absent := [path.name for path in weight_files(folder) if not path.exists()]:
        raise UserError(f"{checkpoint.id} lacks its weights ({', '.join(absent)}). Download the checkpoint again.")
    dtype = device.dtype(family)
    options = device.placement(with_working_room(foreseen_bytes(checkpoint, dtype, four_bit)))
    if four_bit and not checkpoint.stored_precision:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=dtype,
            llm_int8_skip_modules=list(family.kept_out_of_4bit),
        )
    try:
        prompter = family.prompter(folder)
        with _reporting(f"Loading {short_name(checkpoint.id)}", report):
            model = family.network.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa", **options)
    except UserError as error:
        raise UserError(f"{checkpoint.id} cannot be loaded. {error}") from error
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"{checkpoint.id} cannot be loaded ({first_line(error)}). "
            f"If its files in {folder} are damaged, delete them and download it again."
        ) from error
    for module in model.modules():
        # A checkpoint quantized elsewhere states a compute dtype that may be slow or unsafe here.
        if hasattr(module, "compute_dtype"):
            module.compute_dtype = dtype
    network = family.network(model.eval().requires_grad_(False), prompter, checkpoint.geometry)
    return LoadedModel(checkpoint, precision_of(checkpoint, device, four_bit), network, measured_bytes(model))


@contextmanager
def _reporting(message: str, report: Report) -> Iterator[None]:
    """Send transformers' progress through the tensors to `report` instead of the terminal."""

    def bar(items: Any) -> Iterator[Any]:
        for done, item in enumerate(items):
            report(Progress(message, done / len(items)))
            yield item

    def hook(factory: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return bar(args[0]) if options.get("desc") == "Loading weights" else factory(*args, **options)

    previous = transformers_logging.set_tqdm_hook(hook)
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(previous)
