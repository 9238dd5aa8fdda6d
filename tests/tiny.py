"""Tiny random-weight checkpoints in the released layouts, at the released processor settings."""

import json
import re
import shutil

from vlmdemo.families.catalog import find_release

OLMO = {
    "norm_after": True,
    "qk_norm_type": "olmo",
    "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192},
    "rope_scaling_layers": [1],
}
VARIANTS = {
    "qwen3_vl": ("Qwen/Qwen3-VL-2B-Instruct", {"tied": True}),
    "qwen3_vl_moe": ("Qwen/Qwen3-VL-30B-A3B-Instruct", {"experts": 4}),
    "molmo2": ("allenai/Molmo2-4B", {}),
    "molmo2_olmo": ("allenai/Molmo2-O-7B", {"extra": OLMO}),
    "idefics3": ("HuggingFaceM4/Idefics3-8B-Llama3", {}),
    "smolvlm2": ("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", {}),
    "isaac": ("PerceptronAI/Isaac-0.2-1B", {}),
}
ALL = tuple(VARIANTS)
NATIVE = tuple(name for name in ALL if name != "isaac")
FAMILIES = ("qwen3_vl", "molmo2", "idefics3", "isaac")
DECODER_LAYERS = r"\b(language_model\.layers|text_model\.layers|transformer\.blocks)\."


def build(name, folder):
    from tests import tiny_others
    from vlmdemo.cli.doctor.tiny import write_tiny

    if name in tiny_others.NAMES:
        return tiny_others.build(name, folder)
    model_id, changes = (VARIANTS | {"thinking": ("Qwen/Qwen3-VL-2B-Thinking", {})})[name]
    return write_tiny(find_release(model_id), folder, **changes)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_quantized(model, source, folder):
    """Quantized weights beside the source's own settings, as such checkpoints are published."""
    model.save_pretrained(folder)
    quantization = json.loads((folder / "config.json").read_text())["quantization_config"]
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    edit_json(folder / "config.json", quantization_config=quantization)
    return folder


def rewritten(source, folder, tensors, **config):
    from safetensors.torch import save_file

    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    edit_json(folder / "config.json", **config)
    return folder


def in_bitsandbytes(source, folder, layers=DECODER_LAYERS, kind="nf4", storage="uint8", skipped=(), rounded=None):
    """As published: the layers that match are quantized under their released names, and the rest is as it was stored.

    `rounded` is a folder for a plain checkpoint with the same values.
    """
    import torch
    from bitsandbytes import functional
    from safetensors.torch import load_file

    stored = load_file(f"{source}/model.safetensors")
    packed, plain = dict(stored), dict(stored)
    for name, weight in stored.items():
        if weight.ndim != 2 or not re.search(layers, name):
            continue
        if kind == "int8":
            packed[name], scales, _ = functional.int8_vectorwise_quant(weight.half())
            module = name.removesuffix("weight")
            packed |= {f"{module}SCB": scales, f"{module}weight_format": torch.tensor(0, dtype=torch.uint8)}
            plain[name] = packed[name] * scales[:, None] / 127
        else:
            packed[name], state = functional.quantize_4bit(
                weight, quant_type=kind, quant_storage=getattr(torch, storage)
            )
            packed |= {f"{name}.{key}": value for key, value in state.as_dict(packed=True).items()}
            state.dtype = torch.float32
            plain[name] = functional.dequantize_4bit(packed[name], state)
    config = {"quant_method": "bitsandbytes", "llm_int8_skip_modules": list(skipped) or None}
    config |= {"load_in_4bit": kind != "int8", "load_in_8bit": kind == "int8", "bnb_4bit_compute_dtype": "bfloat16"}
    config |= {"bnb_4bit_quant_type": kind.replace("int8", "fp4"), "bnb_4bit_quant_storage": storage}
    if rounded:
        rewritten(source, rounded, plain)
    return rewritten(source, folder, packed, quantization_config=config)


def in_fp8(source, folder, rounded=None, block=16):
    """As Qwen's FP8 releases are: each block of a weight has a scale of its own."""
    import torch
    from safetensors.torch import load_file

    stored = load_file(f"{source}/model.safetensors")
    packed, plain = dict(stored), dict(stored)
    for name, weight in stored.items():
        if weight.ndim == 2 and re.search(DECODER_LAYERS, name):
            blocks = weight.float().unflatten(1, (-1, block)).unflatten(0, (-1, block))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            packed[name] = (blocks / scales).to(torch.float8_e4m3fn).view(weight.shape)
            packed[f"{name}_scale_inv"] = scales[:, 0, :, 0]
            plain[name] = (packed[name].view(blocks.shape).float() * scales).view(weight.shape)
    if rounded:
        rewritten(source, rounded, plain)
    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [block, block]}
    return rewritten(source, folder, packed, quantization_config=config)
