"""A request as a server takes it: the upright, decoded media, in the turns that the family's own prompt has."""

import base64
import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from PIL import Image

from vlmdemo.core.fields import schema_of
from vlmdemo.core.notes import Note
from vlmdemo.core.options import SAMPLING_OPTIONS, Options
from vlmdemo.core.settings import Server
from vlmdemo.engine.answer import Progress
from vlmdemo.engine.background import ReportProgress
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.engine.checkpoints.preprocessing import load_prompter
from vlmdemo.families.layout import Layout, Visual
from vlmdemo.families.prompt import Message, build_messages
from vlmdemo.families.request import Request
from vlmdemo.media import Clip

Json = dict[str, Any]

_LOSSLESS_PIXELS = 5e6
_LOSSLESS_PIXELS_ELSEWHERE = 4e5  # about 1 MB for a photograph: hosted gateways refuse from 2 MB on


def build_request_body(
    checkpoint: Checkpoint, request: Request, visuals: Sequence[Visual], max_tokens: int, report: ReportProgress
) -> Json:
    """The arguments for the client's `create`."""
    layouts = [visual.layout for visual in visuals]
    lossless = _LOSSLESS_PIXELS if checkpoint.geometry.server_api == "vllm" else _LOSSLESS_PIXELS_ELSEWHERE
    media = (part for visual in visuals for part in _parts(visual, is_presized(checkpoint, layouts), lossless, report))
    messages = [
        {
            "role": message.role,
            "content": [
                next(media) if isinstance(each, Layout) else {"type": "text", "text": each} for each in message.parts
            ],
        }
        for message in messages_for(checkpoint, request, visuals)
    ]
    assert checkpoint.server
    body = {"model": checkpoint.server.served_as, "messages": messages, "max_tokens": max_tokens}
    return body | {"stream_options": {"include_usage": True}} | option_arguments(checkpoint, request.options, layouts)


def messages_for(checkpoint: Checkpoint, request: Request, visuals: Sequence[Visual]) -> list[Message]:
    turns, system = checkpoint.family.grounding.phrase_tasks(request.turns, request.options.system)
    return (load_prompter(checkpoint).build_messages if checkpoint.family.writes_prompt else build_messages)(
        turns, visuals, system
    )


def is_presized(checkpoint: Checkpoint, layouts: Sequence[Layout]) -> bool:
    """Where the server cannot be told each image's setting, images that it will not scale again are scaled here."""
    told = checkpoint.geometry.server_api == "vllm" and len({each.setting for each in layouts if not each.is_video}) < 2
    return checkpoint.geometry.accepts_presized and not told


def option_arguments(checkpoint: Checkpoint, options: Options, layouts: Sequence[Layout]) -> Json:
    sampling, geometry = options.sampling, checkpoint.geometry
    body: Json = {"temperature": sampling.temperature}
    body |= {"top_p": sampling.top_p, "seed": options.seed} if sampling.temperature else {}
    body |= {"presence_penalty": sampling.presence_penalty} if sampling.presence_penalty else {}
    if options.fields:
        schema = {"name": "fields", "schema": schema_of(options.fields)}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    if geometry.server_api != "vllm":
        return body
    # vLLM would otherwise sample as the checkpoint's generation_config says, and drop the tags of marks.
    # For no top-k, SGLang takes only -1.
    extra: Json = {"top_k": sampling.top_k or -1, "repetition_penalty": 1.0, "skip_special_tokens": False}
    if layouts and (processing := geometry.build_vllm_options(layouts, is_presized(checkpoint, layouts))):
        extra["mm_processor_kwargs"] = processing
    for layout in (each for each in layouts if each.is_video):
        # Without num_frames, vLLM keeps only the first 32.
        extra["media_io_kwargs"] = {"video": layout.video_metadata | {"num_frames": len(layout.frames)}}
    return body | {"extra_body": extra}


def _parts(visual: Visual, resized: bool, lossless: float, report: ReportProgress) -> Iterator[Json]:
    """One for each of the visual's placeholders."""
    media, layout, frames = visual.media, visual.layout, []
    for count, image in enumerate(media.frames(layout.frames) if isinstance(media, Clip) else [media.load()]):
        report(Progress(f"Preparing {media.name}", count / len(layout.frames) if layout.frames else None))
        image = layout.pad(image)
        if resized or layout.is_video:
            image = image.resize(layout.resized, Image.Resampling.BICUBIC)
        kind = "jpeg" if layout.frames or image.width * image.height > lossless else "png"
        kind = "png" if max(image.size) > 65_500 else kind  # the most that a JPEG can be
        buffer = io.BytesIO()
        image.save(buffer, kind, quality=95, subsampling=0, compress_level=1)
        data = base64.b64encode(buffer.getvalue()).decode()
        if layout.is_video:
            frames.append(data)
        else:
            yield {"type": "image_url", "image_url": {"url": f"data:image/{kind};base64,{data}"}}
    if frames:
        yield {"type": "video_url", "video_url": {"url": "data:video/jpeg;base64," + ",".join(frames)}}


def drop_unsendable_options(options: Options, server: Server) -> tuple[Options, tuple[Note, ...]]:
    """Return the options without those that the server has no argument for, and a note on each that is dropped."""
    if server.api == "vllm":
        return options, ()
    notes = []
    for option in SAMPLING_OPTIONS:
        if option.server_api == "vllm" and option.has_effect(options.get(option), options.temperature):
            options = replace(options, **{option.name: option.neutral})
            notes.append(Note("settings", f"{option.label} was not sent, since OpenAI's protocol has none."))
    return options, tuple(notes)
