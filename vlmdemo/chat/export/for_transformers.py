"""Write a script that runs the model with transformers."""

import inspect
import io
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from PIL import Image

from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.export.hold_to_schema import HoldToSchema
from vlmdemo.chat.export.inputs import (
    FRAMES_IMPORT,
    PICTURE_HELPER,
    PICTURE_IMPORT,
    Frames,
    Locations,
    Script,
    find_plain_paths,
    name_frames_folder,
    write_frames_variable,
    write_plain_picture,
)
from vlmdemo.chat.export.pieces import choose_max_tokens, get_base_revision, list_differences, write_mark_parser
from vlmdemo.chat.export.source_code import Code, assemble_script, format_call, format_comment, format_value
from vlmdemo.core.errors import UserError
from vlmdemo.core.fields import build_grammar
from vlmdemo.core.options import SAMPLING_OPTIONS
from vlmdemo.engine.answer import Started
from vlmdemo.engine.checkpoints import Checkpoint, resolve
from vlmdemo.engine.checkpoints.preprocessing import load_prompter
from vlmdemo.engine.job import apply_prompt_options
from vlmdemo.families.layout import Visual
from vlmdemo.families.prompt import Message, Prompter, build_messages
from vlmdemo.families.request import Request
from vlmdemo.families.tokens import unescape
from vlmdemo.media import Clip

_SCHEMA_IMPORTS = ("import re", "from typing import Any", "import llguidance.hf")  # What `HoldToSchema` needs.
# A processor takes one size setting for all pictures, where a budget may give each its own.
_OWN_SETTINGS_HELPER = '''class OwnSettings:
    """An image processor that cuts each picture with a size setting of its own."""

    def __init__(self, original, settings):
        self.original, self.settings = original, settings

    def __getattr__(self, name):
        return getattr(self.original, name)

    def __call__(self, images, **options):
        pictures = make_flat_list_of_images(images)
        results = [self.original(image, **options | own) for image, own in zip(pictures, self.settings)]
        joined = results[0]
        axis = 1 if joined["pixel_values"].ndim == 5 else 0  # Some processors put the conversation first.
        for name, first in list(joined.items()):
            values = torch.cat([torch.as_tensor(result[name]) for result in results], axis)
            joined[name] = values.tolist() if isinstance(first, list) else values
        return joined'''
_OWN_SETTINGS_IMPORT = "from transformers.image_utils import make_flat_list_of_images"


def write_script(exchange: Exchange, locations: Locations) -> Script:
    """Return a script that runs the exchange's request with transformers."""
    started = exchange.answer.started
    assert started
    request = apply_prompt_options(exchange.shown_request)
    checkpoint = resolve(request.model)
    if checkpoint.server and not checkpoint.family.writes_prompt:
        raise UserError(f"{checkpoint.id} is known only by its server, so only the openai script can run it.")
    prompter = load_prompter(checkpoint)
    # A family's processor is told the size setting. Any other gets the inputs resized, as it does here.
    assignments, frames = _write_inputs(started.visuals, locations, resize=not checkpoint.geometry.is_exact)
    messages = _build_messages(checkpoint, prompter, request, started.visuals)

    imports = _list_imports(checkpoint, started)
    helpers = []
    if started.visuals:
        imports.append(PICTURE_IMPORT)
        helpers.append(PICTURE_HELPER)
    if frames:
        imports.append(FRAMES_IMPORT)
    if started.options.fields:
        imports += _SCHEMA_IMPORTS
        helpers.append(inspect.getsource(HoldToSchema).strip())
    own_settings = _write_own_settings(checkpoint, started.visuals)
    if own_settings:
        imports.append(_OWN_SETTINGS_IMPORT)
        helpers.append(_OWN_SETTINGS_HELPER)
    differences = list_differences(exchange) + _list_transformers_differences(checkpoint, started)
    if _spells_special_token(messages):
        differences.append("a text spells a special token, which a zero-width space breaks up here")
    source = assemble_script(
        differences=differences,
        setup_comment=format_comment(" ".join(["pip install", *_list_packages(checkpoint, started)])),
        imports=imports,
        helpers=helpers,
        steps=[
            _write_loading(checkpoint, started),
            own_settings,
            assignments,
            _write_messages(messages, prompter, started.visuals),
            _write_preprocessing(checkpoint, prompter, started),
            _write_generation(checkpoint, prompter, exchange),
        ],
        mark_parser=write_mark_parser(exchange),
    )
    return Script(source, frames)


def _write_inputs(visuals: Sequence[Visual], locations: Locations, resize: bool) -> tuple[str, Frames | None]:
    """Return the lines that give each input a variable, and the frames that they open."""
    lines = []
    paths = find_plain_paths(visuals, locations)
    if paths is not None:
        for number, (visual, path) in enumerate(zip(visuals, paths, strict=True), start=1):
            size = visual.layout.sent_size if resize else visual.media.size
            lines.append(f"image_{number} = {write_plain_picture(path, visual, size)}")
        return "\n".join(lines), None

    identity = [
        (visual.media.identity, visual.layout.frames, visual.layout.canvas, resize and visual.layout.sent_size)
        for visual in visuals
    ]
    frames = Frames(name_frames_folder(identity), partial(_encode_frames, visuals, resize))
    lines.append(write_frames_variable(frames, locations))
    for number, visual in enumerate(visuals, start=1):
        lines.append(format_comment(visual.media.name))
        if visual.layout.frames:
            count = len(visual.layout.frames)
            lines.append(f'clip_{number} = [picture(frames / f"{number}-{{index}}.png") for index in range({count})]')
        else:
            lines.append(f'image_{number} = picture(frames / "{number}.png")')
    return "\n".join(lines), frames


def _encode_frames(visuals: Sequence[Visual], resize: bool) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the content of a PNG file for each picture, and for each sampled frame of a clip."""
    for number, visual in enumerate(visuals, start=1):
        media = visual.media
        layout = visual.layout
        images = media.load_frames(layout.frames) if isinstance(media, Clip) else [media.load()]
        for index, image in enumerate(images):
            image = layout.pad(image)
            if resize:
                image = image.resize(layout.sent_size, Image.Resampling.BICUBIC)
            buffer = io.BytesIO()
            image.save(buffer, "png", compress_level=1)
            name = f"{number}-{index}.png" if layout.frames else f"{number}.png"
            yield name, buffer.getvalue()


def _build_messages(
    checkpoint: Checkpoint, prompter: Prompter, request: Request, visuals: Sequence[Visual]
) -> list[Message]:
    """Return the messages that the chat template gets when the model runs here."""
    turns, system = checkpoint.phrase_tasks(request.turns, request.options.system)
    if checkpoint.family.writes_prompt:
        return prompter.build_messages(turns, visuals, system)
    return build_messages(turns, visuals, system)


def _spells_special_token(messages: Sequence[Message]) -> bool:
    """Tell whether the prompter has escaped any text of these messages."""
    return any(isinstance(part, str) and part != unescape(part) for message in messages for part in message.parts)


def _write_messages(messages: Sequence[Message], prompter: Prompter, visuals: Sequence[Visual]) -> str:
    """Return the line that sets `messages`. In a message, a layout stands for the next picture or video."""
    media_parts = _iter_media_parts(visuals)
    chat = []
    for message in messages:
        content = []
        for part in message.parts:
            if isinstance(part, str):
                text = prompter.safe_tokenizer.escape_for_other_tokenizer(unescape(part))
                content.append({"type": "text", "text": text})
            else:
                content.append(next(media_parts))
        chat.append({"role": message.role, "content": content})
    return f"messages = {format_value(chat)}"


def _iter_media_parts(visuals: Sequence[Visual]) -> Iterator[dict[str, str]]:
    """Yield a message's part for each picture and video. A clip that goes in as stills has one for each frame."""
    for number, visual in enumerate(visuals, start=1):
        if visual.layout.stills:
            for index in range(visual.layout.group_count):
                yield {"type": "image", "image": Code(f"clip_{number}[{index}]")}
        elif visual.layout.is_video:
            yield {"type": "video", "video": Code(f"clip_{number}")}
        else:
            yield {"type": "image", "image": Code(f"image_{number}")}


def _is_quantized_on_load(checkpoint: Checkpoint, started: Started) -> bool:
    """Tell whether the answer was in 4-bit although the checkpoint's own weights are not."""
    return started.precision.startswith("4bit") and not checkpoint.quantization


def _get_model_class(checkpoint: Checkpoint) -> str:
    return "AutoModelForCausalLM" if checkpoint.family.needs_remote_code else "AutoModelForImageTextToText"


def _list_packages(checkpoint: Checkpoint, started: Started) -> list[str]:
    packages = ["torch", "torchvision", "transformers", "accelerate", "pillow"]
    is_quantized = "bit" in started.precision  # Such as "4bit-nf4".
    if is_quantized:
        packages.append("bitsandbytes")
    if checkpoint.adapter:
        packages.append("peft")
    if started.options.fields:
        packages.append("llguidance")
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


def _write_own_settings(checkpoint: Checkpoint, visuals: Sequence[Visual]) -> str:
    """Return the lines that give each picture and still its own size setting, or nothing if they share one."""
    layouts = [visual.layout for visual in visuals if not visual.layout.is_video]
    if not checkpoint.geometry.is_exact or len({layout.setting for layout in layouts}) <= 1:
        return ""
    settings = []
    for layout in layouts:
        options = checkpoint.geometry.build_processor_options([layout])
        settings += [options.get("images_kwargs", options)] * layout.group_count
    return (
        f"settings = {format_value(settings)}\n"
        "processor.image_processor = OwnSettings(processor.image_processor, settings)"
    )


def _write_preprocessing(checkpoint: Checkpoint, prompter: Prompter, started: Started) -> str:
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
    if not prompter.own_template:
        arguments["chat_template"] = prompter.template
    if processor_options:
        arguments["processor_kwargs"] = processor_options
    template_call = format_call("processor.apply_chat_template", Code("messages"), **arguments)
    return f"inputs = {template_call}.to(model.device, model.dtype)"


def _write_generation(checkpoint: Checkpoint, prompter: Prompter, exchange: Exchange) -> str:
    """Return the lines that generate the answer and print it."""
    started = exchange.answer.started
    assert started
    sampling = started.options.sampling
    is_random = bool(sampling.temperature)
    arguments: dict[str, Any] = {"max_new_tokens": choose_max_tokens(exchange), "do_sample": is_random}
    for option in SAMPLING_OPTIONS:
        value = getattr(sampling, option.name)
        # Random sampling states even neutral values, or `generate` would take the checkpoint's own.
        is_stated = (value is not None) if is_random else option.has_effect(value, temperature=0)
        if option.is_in_transformers and is_stated:
            arguments[option.name] = value
    arguments["repetition_penalty"] = 1.0  # vlmdemo applies none, but the checkpoint's generation_config may set one.
    arguments["eos_token_id"] = Code("stop_ids")

    # These go by their text, since a served model's prompter may have a stand-in for its tokenizer.
    stop_ids = sorted(token for token in prompter.stop_ids if token is not None)
    stop_tokens = prompter.tokenizer.convert_ids_to_tokens(stop_ids)
    lines = [
        'tokenizer = getattr(processor, "tokenizer", processor)',
        f"stop_ids = {format_call('tokenizer.convert_tokens_to_ids', stop_tokens)}",
    ]
    if started.options.fields:
        lines.append(f"grammar = {format_value(build_grammar(started.options.fields))}")
        arguments["logits_processor"] = [_write_schema_processor(checkpoint, started)]
    if is_random:
        lines.append(f"torch.manual_seed({started.seed})")
    lines += [
        f"output = {format_call('model.generate', Code('**inputs'), **arguments)}",
        'tokens = output[0, inputs["input_ids"].shape[1] :]',
        "answer = tokenizer.decode([token for token in tokens.tolist() if token not in stop_ids]).strip()",
        "print(answer)",
    ]
    return "\n".join(lines)


def _write_schema_processor(checkpoint: Checkpoint, started: Started) -> Code:
    arguments = {}
    if started.reasoning_open:
        arguments["reasoning"] = "open"
    elif checkpoint.family.grounding.is_reasoning_requested(started.options.system):
        arguments["reasoning"] = "allowed"
    return Code(format_call("HoldToSchema", Code("grammar"), Code("tokenizer"), Code("stop_ids"), **arguments))


def _list_transformers_differences(checkpoint: Checkpoint, started: Started) -> list[str]:
    """Return the reasons why this kind of script in particular may not give the same tokens as the answer."""
    options = started.options
    differences = []
    if checkpoint.family.needs_remote_code:
        differences.append(f"transformers has no {checkpoint.family.name}, so this runs its maker's code, untested")
    if started.is_remote:
        differences.append("the answer came from a server")
    for option in SAMPLING_OPTIONS:
        if not option.is_in_transformers and option.has_effect(options.get(option), options.temperature):
            differences.append(f"transformers has no {option.label.lower()}")
    if any(visual.pruning for visual in started.visuals):
        differences.append("the clip was pruned, and here it keeps every token")
    if len({visual.layout.setting for visual in started.visuals if visual.layout.is_video}) > 1:
        differences.append("each video had a size setting of its own, and a processor takes one for all")
    return differences
