"""Write a script that runs the model with transformers."""

from collections.abc import Iterator, Sequence
from typing import Any

from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.export.pieces import InputCode, Placeholder, get_base_revision, list_differences, write_mark_parser
from vlmdemo.chat.export.source_code import Code, assemble_script, format_call, format_value
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import SAMPLING_OPTIONS
from vlmdemo.engine.answer import Started
from vlmdemo.engine.checkpoints import Checkpoint, resolve
from vlmdemo.engine.job import apply_prompt_options
from vlmdemo.engine.remote.body import build_request_messages
from vlmdemo.families.layout import Layout
from vlmdemo.families.tokens import unescape


def write_script(exchange: Exchange, files: Sequence[str]) -> str:
    """Return a script that runs the exchange's request with transformers. `files` are the paths of its inputs."""
    started = exchange.answer.started
    assert started
    request = apply_prompt_options(exchange.shown_request)
    checkpoint = resolve(request.model)
    has_layout = checkpoint.geometry.has_layout
    if checkpoint.server and not has_layout:
        raise UserError(f"{checkpoint.id} is known only by its server, so only the openai script can run it.")
    # With a known layout, the processor is told the size setting. Without one, the script has to resize.
    inputs = InputCode(started.visuals, files, should_resize=[not has_layout] * len(started.visuals))

    placeholders = inputs.iter_placeholders()
    messages = [
        {"role": message.role, "content": [_convert_part(part, placeholders) for part in message.parts]}
        for message in build_request_messages(checkpoint, request, started.visuals)
    ]
    return assemble_script(
        differences=list_differences(started) + _list_transformers_differences(checkpoint, started),
        setup_comment=inputs.write_install_comment(_list_packages(checkpoint, started)),
        imports=_list_imports(checkpoint, started) + inputs.imports,
        helpers=inputs.helpers,
        steps=[
            _write_loading(checkpoint, started),
            inputs.assignments,
            f"messages = {format_value(messages)}",
            _write_preprocessing(checkpoint, started),
            _write_generation(started),
        ],
        mark_parser=write_mark_parser(exchange),
    )


def _convert_part(part: str | Layout, placeholders: Iterator[Placeholder]) -> dict[str, Any]:
    """Return one part of a message as the script writes it. A layout stands for the next placeholder."""
    if isinstance(part, str):
        return {"type": "text", "text": unescape(part)}
    placeholder = next(placeholders)
    part_type = "video" if placeholder.is_video else "image"
    return {"type": part_type, part_type: Code(placeholder.expression)}


def _is_quantized_on_load(checkpoint: Checkpoint, started: Started) -> bool:
    """Tell whether the answer was in 4-bit although the checkpoint's own weights are not."""
    return started.precision.startswith("4bit") and not checkpoint.quantization


def _get_model_class(checkpoint: Checkpoint) -> str:
    return "AutoModelForCausalLM" if checkpoint.family.needs_remote_code else "AutoModelForImageTextToText"


def _list_packages(checkpoint: Checkpoint, started: Started) -> list[str]:
    packages = ["torch", "torchvision", "transformers", "accelerate"]
    is_quantized = "bit" in started.precision  # Such as "4bit-nf4".
    if is_quantized:
        packages.append("bitsandbytes")
    if checkpoint.adapter:
        packages.append("peft")
    return packages


def _list_imports(checkpoint: Checkpoint, started: Started) -> list[str]:
    classes = [_get_model_class(checkpoint), "AutoProcessor"]
    if _is_quantized_on_load(checkpoint, started):
        classes.append("BitsAndBytesConfig")
    return ["import torch", f"from transformers import {', '.join(classes)}"]


def _choose_dtype(started: Started) -> str:
    """Return the dtype that the answer had. For a quantized or a served model, return the device's usual one."""
    if "float" in started.precision:
        return started.precision
    return "float32" if started.device == "CPU" else "bfloat16"


def _write_loading(checkpoint: Checkpoint, started: Started) -> str:
    """Return the lines that load the processor and the model."""
    source_arguments: dict[str, Any] = {}
    revision = get_base_revision(started) or checkpoint.repo.revision
    if revision and not checkpoint.is_local:
        source_arguments["revision"] = revision
    if checkpoint.family.needs_remote_code:
        source_arguments["trust_remote_code"] = True
    dtype = Code(f"torch.{_choose_dtype(started)}")
    model_arguments = source_arguments | {"dtype": dtype, "device_map": "auto"}

    lines = [f"name = {format_value(checkpoint.repo.id)}"]
    if _is_quantized_on_load(checkpoint, started):
        lines.append(f"four_bit = {_write_quantization_config(checkpoint, dtype)}")
        model_arguments["quantization_config"] = Code("four_bit")
    load_processor = format_call("AutoProcessor.from_pretrained", Code("name"), **source_arguments)
    load_model = format_call(f"{_get_model_class(checkpoint)}.from_pretrained", Code("name"), **model_arguments)
    lines += [f"processor = {load_processor}", f"model = {load_model}"]
    if checkpoint.adapter:
        lines.append(format_call("model.load_adapter", checkpoint.adapter.id))
    return "\n".join(lines)


def _write_quantization_config(checkpoint: Checkpoint, dtype: Code) -> str:
    arguments: dict[str, Any] = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
    if checkpoint.family.kept_out_of_4bit:
        arguments["llm_int8_skip_modules"] = checkpoint.family.kept_out_of_4bit
    return format_call("BitsAndBytesConfig", **arguments)


def _write_preprocessing(checkpoint: Checkpoint, started: Started) -> str:
    """Return the line that turns the messages into the model's input tensors."""
    layouts = [visual.layout for visual in started.visuals]
    processor_options = checkpoint.geometry.build_processor_options(layouts) if layouts else {}
    video_metadata = [layout.video_metadata for layout in layouts if layout.is_video]
    if video_metadata:
        processor_options |= {"do_sample_frames": False, "video_metadata": video_metadata}
    arguments: dict[str, Any] = {
        "add_generation_prompt": True,
        "tokenize": True,
        "return_dict": True,
        "return_tensors": "pt",
    }
    if processor_options:
        arguments["processor_kwargs"] = processor_options
    template_call = format_call("processor.apply_chat_template", Code("messages"), **arguments)
    return f"inputs = {template_call}.to(model.device, model.dtype)"


def _write_generation(started: Started) -> str:
    """Return the lines that generate the answer and print it."""
    sampling = started.options.sampling
    is_random = bool(sampling.temperature)
    arguments: dict[str, Any] = {"max_new_tokens": started.options.max_new_tokens, "do_sample": is_random}
    for option in SAMPLING_OPTIONS:
        value = getattr(sampling, option.name)
        # Random sampling states even neutral values, or `generate` would take the checkpoint's own.
        is_stated = (value is not None) if is_random else option.has_effect(value, temperature=0)
        if option.is_in_transformers and is_stated:
            arguments[option.name] = value
    arguments["repetition_penalty"] = 1.0  # vlmdemo applies none, but the checkpoint's generation_config may set one.

    lines = []
    if is_random:
        lines.append(f"torch.manual_seed({started.seed})")
    lines += [
        f"output = {format_call('model.generate', Code('**inputs'), **arguments)}",
        'tokens = output[0, inputs["input_ids"].shape[1] :]',
        "answer = processor.decode(tokens, skip_special_tokens=True).strip()",
        "print(answer)",
    ]
    return "\n".join(lines)


def _list_transformers_differences(checkpoint: Checkpoint, started: Started) -> list[str]:
    """Return the reasons why this kind of script in particular may not give the same tokens as the answer."""
    options = started.options
    differences = []
    if checkpoint.family.needs_remote_code:
        differences.append(f"transformers has no {checkpoint.family.name}, so this runs its maker's code, untested")
    if started.is_remote:
        differences.append("the answer came from a server")
    if options.fields:
        differences.append("the answer was held to its fields by llguidance, and here they are only asked for")
    for option in SAMPLING_OPTIONS:
        if not option.is_in_transformers and option.has_effect(options.get(option), options.temperature):
            differences.append(f"transformers has no {option.label.lower()}")
    if _has_mixed_size_settings([visual.layout for visual in started.visuals]):
        differences.append("each input had a size setting of its own, and a processor takes one for all")
    return differences


def _has_mixed_size_settings(layouts: Sequence[Layout]) -> bool:
    """Tell whether the pictures differ among themselves in their size setting, or the videos do."""
    picture_settings = {layout.setting for layout in layouts if not layout.is_video}
    video_settings = {layout.setting for layout in layouts if layout.is_video}
    return len(picture_settings) > 1 or len(video_settings) > 1
