"""A LoRA adapter on a loaded model. It stays unmerged, so that no precision rounds it away."""

from typing import Any

from safetensors.torch import load_file

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.engine.checkpoints.checkpoint import ADAPTER_FILES
from vlmdemo.engine.local.device_errors import is_device_failure, is_out_of_memory
from vlmdemo.engine.local.linear.nf4 import import_bitsandbytes
from vlmdemo.families.files import read_json


def attach_adapter(model: Any, checkpoint: Checkpoint) -> None:
    try:
        _attach(model, checkpoint)
    except Exception as error:
        if is_out_of_memory(error) or is_device_failure(error):
            raise
        cause = "its sizes differ" if "size mismatch" in str(error) else first_line(error)
        raise UserError(
            f"The adapter {checkpoint.adapter} does not fit {checkpoint.repo} ({cause}). "
            "In the settings, give the id of the model that it was trained on."
        ) from error


def _attach(model: Any, checkpoint: Checkpoint) -> None:
    import_bitsandbytes()  # before peft does
    import peft

    folder = checkpoint.adapter_folder
    assert folder is not None
    settings, weights = (folder / name for name in ADAPTER_FILES)
    if (kind := read_json(settings).get("peft_type")) != "LORA":
        raise ValueError(f"it is of the type {kind}, not LORA")
    config = peft.LoraConfig.from_pretrained(str(folder))
    tensors = {name.removeprefix("base_model.model."): tensor for name, tensor in load_file(weights).items()}
    modules = dict(model.named_modules())
    if not _targets(tensors) <= modules.keys():
        if config.rank_pattern or config.alpha_pattern:
            raise ValueError("it sets ranks by the names of layers that this model calls otherwise")
        tensors = checkpoint.family.network.convert_adapter_tensors(model, tensors)
    _refuse("this model has no layer", _targets(tensors) - modules.keys())
    # By its tensors, since the settings' patterns may match more or fewer layers here than they did in training.
    config.target_modules, config.exclude_modules, config.layers_to_transform = _targets(tensors), None, None
    peft.inject_adapter_in_model(config, model)
    report = peft.set_peft_model_state_dict(model, tensors)
    _refuse("this model has no place for", set(report.unexpected_keys))
    _refuse("it lacks", {name for name in report.missing_keys if ".lora_" in name})


def _targets(tensors: dict[str, Any]) -> set[str]:
    return {name.partition(".lora_")[0] for name in tensors if ".lora_" in name}


def _refuse(cause: str, names: set[str]) -> None:
    if names:
        raise ValueError(f"{cause} {min(names)}" + (f" and {len(names) - 1} more" if len(names) > 1 else ""))
