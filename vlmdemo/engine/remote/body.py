"""A request as a server takes it: the upright, decoded media, in the turns that the family's own prompt has."""

import base64
import io
from collections.abc import Iterator, Sequence
from typing import Any

from PIL import Image

from vlmdemo.answer import Progress
from vlmdemo.checkpoints import Checkpoint
from vlmdemo.checkpoints.preprocessing import prompter_of
from vlmdemo.engine.background import Report
from vlmdemo.families.layout import Layout, Visual
from vlmdemo.fields import schema_of
from vlmdemo.media import Clip
from vlmdemo.request import Request

Json = dict[str, Any]

_LOSSLESS_PIXELS = 5e6


def request_body(
    checkpoint: Checkpoint, request: Request, visuals: Sequence[Visual], max_tokens: int, report: Report
) -> Json:
    """The arguments for the client's `create`."""
    server, geometry, options = checkpoint.server, checkpoint.geometry, request.options
    assert server is not None
    vllm, layouts = server.api == "vllm", [visual.layout for visual in visuals]
    # Where the server cannot be told each image's setting, images that it will not scale again are scaled here.
    resized = geometry.accepts_presized and (
        not vllm or len({each.setting for each in layouts if not each.is_video}) > 1
    )
    media = (part for visual in visuals for part in _parts(visual, resized, report))
    turns, system = checkpoint.family.grounding.worded(request.turns, options.system)
    messages = []
    for message in prompter_of(checkpoint).messages(turns, visuals, system):
        parts = [next(media) if isinstance(each, Layout) else {"type": "text", "text": each} for each in message.parts]
        messages.append({"role": message.role, "content": parts})
    body = {"model": server.served_as, "messages": messages, "max_tokens": max_tokens}
    sampling = options.sampling
    body |= {"temperature": sampling.temperature, "stream_options": {"include_usage": True}}
    body |= {"top_p": sampling.top_p, "seed": options.seed} if sampling.temperature else {}
    body |= {"presence_penalty": sampling.presence_penalty} if sampling.presence_penalty else {}
    if options.fields:
        schema = {"name": "fields", "schema": schema_of(options.fields)}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    if not vllm:
        return body
    # vLLM would otherwise sample as the checkpoint's generation_config says, and drop the tags of marks.
    extra: Json = {"top_k": sampling.top_k, "repetition_penalty": 1.0, "skip_special_tokens": False}
    if layouts and (processing := geometry.vllm_options(layouts, resized)):
        extra["mm_processor_kwargs"] = processing
    for layout in (each for each in layouts if each.is_video):
        extra["media_io_kwargs"] = {"video": _clock(layout)}
    return body | {"extra_body": extra}


def _clock(layout: Layout) -> Json:
    return {
        "fps": layout.timeline.fps,
        "frames_indices": list(layout.frames),
        "total_num_frames": max(layout.timeline.count, len(layout.frames)),
        "duration": layout.timeline.duration,
        "num_frames": len(layout.frames),  # or vLLM keeps only the first 32
    }


def _parts(visual: Visual, resized: bool, report: Report) -> Iterator[Json]:
    """One for each of the visual's placeholders."""
    media, layout, frames = visual.media, visual.layout, []
    for count, image in enumerate(media.frames(layout.frames) if isinstance(media, Clip) else [media.load()]):
        report(Progress(f"Preparing {media.name}", count / len(layout.frames) if layout.frames else None))
        image = layout.padded(image)
        if resized or layout.is_video:
            image = image.resize(layout.resized, Image.Resampling.BICUBIC)
        kind = "jpeg" if layout.frames or image.width * image.height > _LOSSLESS_PIXELS else "png"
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
