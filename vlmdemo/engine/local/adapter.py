"""Attaches a LoRA adapter to a loaded model.

The adapter is not merged into the weights, since in a low precision its small changes would be lost to rounding.
"""

from typing import Any

from safetensors.torch import load_file

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.engine.checkpoints.checkpoint import ADAPTER_FILES
from vlmdemo.engine.local.device_errors import is_device_failure, is_out_of_memory
from vlmdemo.engine.local.linear.nf4 import import_bitsandbytes
from vlmdemo.families.files import read_json

# peft names a tensor "base_model.model.PATH.lora_A.weight", where PATH is the layer that it adapts.
_PEFT_PREFIX = "base_model.model."
_LORA_MARKER = ".lora_"


def attach_adapter(model: Any, checkpoint: Checkpoint) -> None:
    """Add the checkpoint's adapter to the model in place, or raise a UserError that says why it does not fit."""
    try:
        _inject_adapter(model, checkpoint)
    except Exception as error:
        if is_out_of_memory(error) or is_device_failure(error):
            raise
        cause = "its sizes differ" if "size mismatch" in str(error) else first_line(error)
        raise UserError(
            f"The adapter {checkpoint.adapter} does not fit {checkpoint.repo} ({cause}). "
            "In the settings, give the id of the model that it was trained on."
        ) from error


def _inject_adapter(model: Any, checkpoint: Checkpoint) -> None:
    """Do the work of `attach_adapter`. The messages raised here are worded to stand inside its message."""
    import_bitsandbytes()  # If peft imported it first, it might download a kernel from the hub.
    import peft

    folder = checkpoint.adapter_folder
    assert folder is not None
    config_name, weights_name = ADAPTER_FILES
    adapter_type = read_json(folder / config_name).get("peft_type")
    if adapter_type != "LORA":
        raise ValueError(f"it is of the type {adapter_type}, not LORA")
    config = peft.LoraConfig.from_pretrained(str(folder))
    tensors = {name.removeprefix(_PEFT_PREFIX): tensor for name, tensor in load_file(folder / weights_name).items()}

    model_layers = {path for path, _ in model.named_modules()}
    if not _find_adapted_layers(tensors).issubset(model_layers):
        # It may have been trained on the released checkpoint, whose layers have other names than they have here.
        if config.rank_pattern or config.alpha_pattern:
            raise ValueError("it sets ranks by the names of layers that this model calls otherwise")
        tensors = checkpoint.family.network.convert_adapter_tensors(model, tensors)
    adapted_layers = _find_adapted_layers(tensors)
    _raise_if_any("this model has no layer", adapted_layers - model_layers)

    # The tensors say which layers to adapt. The config's patterns may match other layers here than in training.
    config.target_modules = adapted_layers
    config.exclude_modules = None
    config.layers_to_transform = None
    peft.inject_adapter_in_model(config, model)
    result = peft.set_peft_model_state_dict(model, tensors)
    _raise_if_any("this model has no place for", set(result.unexpected_keys))
    _raise_if_any("it lacks", {name for name in result.missing_keys if _LORA_MARKER in name})


def _find_adapted_layers(tensors: dict[str, Any]) -> set[str]:
    """Return the paths of the layers that the adapter has tensors for."""
    return {name.partition(_LORA_MARKER)[0] for name in tensors if _LORA_MARKER in name}


def _raise_if_any(problem: str, names: set[str]) -> None:
    """Raise a ValueError that states the problem, gives the first of the names and counts the rest."""
    if not names:
        return
    message = f"{problem} {min(names)}"
    if len(names) > 1:
        message += f" and {len(names) - 1} more"
    raise ValueError(message)
