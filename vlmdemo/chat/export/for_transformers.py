"""A script that runs the model with transformers."""

from collections.abc import Iterator, Sequence
from typing import Any

from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.export.pieces import Inputs, Raw, assembled, call, coordinates, differences, literal
from vlmdemo.core.errors import UserError
from vlmdemo.engine.answer import Started
from vlmdemo.engine.checkpoints import Checkpoint, resolve
from vlmdemo.engine.job import apply_prompt_options
from vlmdemo.engine.remote.body import messages_for
from vlmdemo.families.layout import Layout
from vlmdemo.families.tokens import unescape


def script(exchange: Exchange, files: Sequence[str]) -> str:
    request, started = apply_prompt_options(exchange.shown_request), exchange.answer.started
    checkpoint = resolve(request.model)
    assert started
    geometry, layouts = checkpoint.geometry, [visual.layout for visual in started.visuals]
    if checkpoint.server and not geometry.has_layout:
        raise UserError(f"{checkpoint.id} is known only by its server, so only the openai script can run it.")
    inputs = Inputs(started.visuals, files, [not geometry.has_layout] * len(layouts))
    placeholders = inputs.placeholders()

    def typed(part: str | Layout) -> dict[str, Any]:
        if isinstance(part, str):
            return {"type": "text", "text": unescape(part)}
        code, is_video = next(placeholders)
        return {"type": (kind := "video" if is_video else "image"), kind: Raw(code)}

    messages = [
        {"role": each.role, "content": list(map(typed, each.parts))}
        for each in messages_for(checkpoint, request, started.visuals)
    ]
    options = geometry.build_processor_options(layouts) if layouts else {}
    if videos := [each for each in layouts if each.is_video]:
        options |= {"do_sample_frames": False, "video_metadata": [each.video_metadata for each in videos]}
    template = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    template |= {"processor_kwargs": options} if options else {}
    loading, imports = _loading(checkpoint, started)
    steps = [
        loading,
        inputs.lines,
        f"messages = {literal(messages)}",
        f"inputs = {call('processor.apply_chat_template', Raw('messages'), **template)}.to(model.device, model.dtype)",
        _generating(started),
    ]
    head = inputs.pip_install(*_packages(checkpoint, started))
    reasons = [*differences(exchange), *_own_differences(checkpoint, started)]
    return assembled(head, reasons, [*imports, *inputs.imports], inputs.helpers, steps, coordinates(exchange))


def _quantizes(checkpoint: Checkpoint, started: Started) -> bool:
    return started.precision.startswith("4bit") and not checkpoint.quantization


def _packages(checkpoint: Checkpoint, started: Started) -> list[str]:
    names = ["torch", "torchvision", "transformers", "accelerate"]
    if "bit" in started.precision:
        names.append("bitsandbytes")
    if checkpoint.adapter:
        names.append("peft")
    return names


def _loading(checkpoint: Checkpoint, started: Started) -> tuple[str, list[str]]:
    revision = (started.revision or "").partition("+")[0] or checkpoint.repo.revision
    source: dict[str, Any] = {"revision": revision} if revision and not checkpoint.is_local else {}
    source |= {"trust_remote_code": True} if checkpoint.family.needs_own_code else {}
    plain = started.precision if "float" in started.precision else "float32" if started.device == "CPU" else "bfloat16"
    options = source | {"dtype": Raw(f"torch.{plain}"), "device_map": "auto"}
    kind = "AutoModelForCausalLM" if checkpoint.family.needs_own_code else "AutoModelForImageTextToText"
    lines, names = [f"name = {literal(checkpoint.repo.id)}"], [kind, "AutoProcessor"]
    if _quantizes(checkpoint, started):
        nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": options["dtype"]}
        nf4 |= {"llm_int8_skip_modules": kept} if (kept := checkpoint.family.kept_out_of_4bit) else {}
        lines.append(f"four_bit = {call('BitsAndBytesConfig', **nf4)}")
        options["quantization_config"], names = Raw("four_bit"), [*names, "BitsAndBytesConfig"]
    lines.append(f"processor = {call('AutoProcessor.from_pretrained', Raw('name'), **source)}")
    lines.append(f"model = {call(f'{kind}.from_pretrained', Raw('name'), **options)}")
    lines += [call("model.load_adapter", checkpoint.adapter.id)] if checkpoint.adapter else []
    return "\n".join(lines), ["import torch", f"from transformers import {', '.join(names)}"]


def _generating(started: Started) -> str:
    sampling = started.options.sampling
    options: dict[str, Any] = {
        "max_new_tokens": started.options.max_new_tokens,
        "do_sample": bool(sampling.temperature),
    }
    if sampling.temperature:
        options |= {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k}
    return (
        (f"torch.manual_seed({started.seed})\n" if sampling.temperature else "")
        + f"output = {call('model.generate', Raw('**inputs'), **options, repetition_penalty=1.0)}\n"
        + 'tokens = output[0, inputs["input_ids"].shape[1] :]\n'
        + "answer = processor.decode(tokens, skip_special_tokens=True).strip()\nprint(answer)"
    )


def _own_differences(checkpoint: Checkpoint, started: Started) -> Iterator[str]:
    layouts = [visual.layout for visual in started.visuals]
    if checkpoint.family.needs_own_code:
        yield f"transformers has no {checkpoint.family.name}, so this runs its maker's code, untested"
    if started.is_remote:
        yield "the answer came from a server"
    if started.options.fields:
        yield "the answer was held to its fields by llguidance, and here they are only asked for"
    if started.options.sampling.presence_penalty:
        yield "transformers has no presence penalty"
    if len({(each.is_video, each.setting) for each in layouts}) > len({each.is_video for each in layouts}):
        yield "each input had a size setting of its own, and a processor takes one for all"
