"""Build the body of a chat completion request for a model server.

The media are sent decoded and upright, in the same messages that the family's own prompt would have. A server with
vLLM's API also takes arguments that OpenAI's lacks, which go into `extra_body`.
"""

import base64
import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from PIL import Image

from vlmdemo.core.fields import build_enforced_schema
from vlmdemo.core.notes import Note
from vlmdemo.core.options import SAMPLING_OPTIONS, Options
from vlmdemo.core.settings import Server
from vlmdemo.engine.answer import Progress
from vlmdemo.engine.background import ReportProgress
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.engine.checkpoints.preprocessing import load_prompter
from vlmdemo.engine.remote.strict import allows_strict_mode
from vlmdemo.families.layout import Layout, Visual
from vlmdemo.families.prompt import Message, build_messages
from vlmdemo.families.request import Request
from vlmdemo.media import Clip
from vlmdemo.media.originals import EncodedPicture, read_original

Json = dict[str, Any]

# A picture with more pixels than this is sent as a JPEG, and a smaller one as a PNG.
_MAX_PNG_PIXELS_FOR_VLLM = 5e6
_MAX_PNG_PIXELS_FOR_OTHERS = 4e5  # This is about 1 MB for a photograph, and hosted gateways refuse from 2 MB on.
_MAX_JPEG_SIDE = 65_500  # The format allows no more.
_MAX_ORIGINAL_BYTES_PER_PIXEL = 0.5  # This is about what our own JPEG of a photograph takes.


def build_request_body(
    checkpoint: Checkpoint, request: Request, visuals: Sequence[Visual], max_tokens: int, report: ReportProgress
) -> Json:
    """Return the arguments for the `openai` client's `chat.completions.create`."""
    layouts = [visual.layout for visual in visuals]
    # Encoding would be most of a batch's work. Other requests are encoded as their exported scripts do it.
    media_parts = _encode_media(checkpoint, visuals, report, may_send_originals=request.is_batch_cell)
    messages = []
    for message in build_request_messages(checkpoint, request, visuals):
        # In a message, a layout is the placeholder for the next picture or video.
        content = [
            next(media_parts) if isinstance(part, Layout) else {"type": "text", "text": part} for part in message.parts
        ]
        messages.append({"role": message.role, "content": content})
    return {
        "model": checkpoint.server.served_as if checkpoint.server else checkpoint.repo.id,
        "messages": messages,
        "max_tokens": max_tokens,
        "stream_options": {"include_usage": True},
        **build_option_arguments(checkpoint, request.options, layouts),
    }


def build_request_messages(checkpoint: Checkpoint, request: Request, visuals: Sequence[Visual]) -> list[Message]:
    """Return a request's messages, with its tasks put into the family's own words."""
    turns, system = checkpoint.phrase_tasks(request.turns, request.options.system)
    if checkpoint.family.writes_prompt:
        return load_prompter(checkpoint).build_messages(turns, visuals, system)
    return build_messages(turns, visuals, system)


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


def build_option_arguments(checkpoint: Checkpoint, options: Options, layouts: Sequence[Layout]) -> Json:
    """Return the arguments that carry a request's sampling, its fields and its inputs' size settings."""
    sampling = options.sampling
    # The temperature, and top_p when sampling, are sent even at neutral values, since a server has its own defaults.
    arguments: Json = {"temperature": sampling.temperature}
    if sampling.temperature:
        arguments |= {"top_p": sampling.top_p, "seed": options.seed}
    arguments |= _collect_sampling_arguments(options, "openai")
    if options.fields:
        arguments["response_format"] = _build_response_format(options.fields)
    if checkpoint.geometry.server_api == "vllm":
        arguments["extra_body"] = _build_vllm_arguments(checkpoint, options, layouts)
    return arguments


def _build_response_format(fields: str) -> Json:
    schema = build_enforced_schema(fields)
    json_schema: Json = {"name": "fields", "schema": schema}
    if allows_strict_mode(schema):
        json_schema["strict"] = True
    return {"type": "json_schema", "json_schema": json_schema}


def _collect_sampling_arguments(options: Options, server_api: str) -> Json:
    """Return the sampling options that belong to this API and have an effect on the answer."""
    return {
        option.name: options.get(option)
        for option in SAMPLING_OPTIONS
        if option.server_api == server_api and option.has_effect(options.get(option), options.temperature)
    }


def _build_vllm_arguments(checkpoint: Checkpoint, options: Options, layouts: Sequence[Layout]) -> Json:
    arguments: Json = {
        # Without these two, vLLM would sample as the checkpoint's generation_config says.
        "top_k": options.top_k or -1,  # For no top-k, SGLang takes only -1.
        "repetition_penalty": 1.0,
        "skip_special_tokens": False,  # Otherwise vLLM would drop the tags around a model's boxes and points.
    }
    arguments |= _collect_sampling_arguments(options, "vllm")
    if layouts:
        processor_options = checkpoint.geometry.build_vllm_options(layouts, checkpoint.geometry.should_presize(layouts))
        if processor_options:
            arguments["mm_processor_kwargs"] = processor_options
    for layout in layouts:
        if layout.is_video:
            # Without num_frames, vLLM keeps only the first 32.
            arguments["media_io_kwargs"] = {"video": layout.video_metadata | {"num_frames": len(layout.frames)}}
    return arguments


def _encode_media(
    checkpoint: Checkpoint, visuals: Sequence[Visual], report: ReportProgress, may_send_originals: bool
) -> Iterator[Json]:
    """Yield a content part for each picture and video. A clip that is not sent as a video gets one for each frame."""
    is_vllm = checkpoint.geometry.server_api == "vllm"
    max_png_pixels = _MAX_PNG_PIXELS_FOR_VLLM if is_vllm else _MAX_PNG_PIXELS_FOR_OTHERS
    presize = checkpoint.geometry.should_presize([visual.layout for visual in visuals])
    for visual in visuals:
        original = _find_sendable_original(visual, presize, max_png_pixels) if may_send_originals else None
        if original:
            yield _build_image_part(original.format, base64.b64encode(original.content).decode())
            continue
        video_frames = []
        for image in _prepare_images(visual, presize, report):
            image_format = _choose_format(image, bool(visual.layout.frames), max_png_pixels)
            encoded = _encode_base64(image, image_format)
            if visual.layout.is_video:
                video_frames.append(encoded)
            else:
                yield _build_image_part(image_format, encoded)
        if video_frames:
            yield {"type": "video_url", "video_url": {"url": "data:video/jpeg;base64," + ",".join(video_frames)}}


def _build_image_part(image_format: str, encoded: str) -> Json:
    return {"type": "image_url", "image_url": {"url": f"data:image/{image_format};base64,{encoded}"}}


def _find_sendable_original(visual: Visual, presize: bool, max_png_pixels: float) -> EncodedPicture | None:
    """Return the file's own encoding, if the picture is sent at its own size and ours would not be much smaller."""
    size = visual.media.size
    if visual.layout.canvas != size or (presize and visual.layout.sent_size != size):
        return None
    original = read_original(visual.media)
    if original is None or visual.media.area <= max_png_pixels:
        return original
    max_bytes = visual.media.area * _MAX_ORIGINAL_BYTES_PER_PIXEL
    return original if len(original.content) <= max_bytes else None


def _prepare_images(visual: Visual, presize: bool, report: ReportProgress) -> Iterator[Image.Image]:
    """Yield a picture, or each chosen frame of a clip, padded and resized as it is to be sent."""
    media = visual.media
    layout = visual.layout
    images = media.load_frames(layout.frames) if isinstance(media, Clip) else [media.load()]
    for index, image in enumerate(images):
        fraction = index / len(layout.frames) if layout.frames else None
        report(Progress(f"Preparing {media.name}", fraction))
        image = layout.pad(image)
        if presize or layout.is_video:
            image = image.resize(layout.sent_size, Image.Resampling.BICUBIC)
        yield image


def _choose_format(image: Image.Image, is_frame: bool, max_png_pixels: float) -> str:
    if max(image.size) > _MAX_JPEG_SIDE:
        return "png"
    if is_frame or image.width * image.height > max_png_pixels:
        return "jpeg"
    return "png"


def _encode_base64(image: Image.Image, image_format: str) -> str:
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=95, subsampling=0, compress_level=1)
    return base64.b64encode(buffer.getvalue()).decode()
