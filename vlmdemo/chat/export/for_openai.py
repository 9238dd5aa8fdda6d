"""Write a script that asks a server through the `openai` client.

If the answer came from a server, the script asks that one. Otherwise it says how to serve the model with vLLM.
"""

import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.export.pieces import InputCode, Placeholder, get_base_revision, list_differences, write_mark_parser
from vlmdemo.chat.export.source_code import Code, assemble_script, format_call, format_value
from vlmdemo.core.settings import Server
from vlmdemo.engine.answer import Started
from vlmdemo.engine.checkpoints import Checkpoint, resolve
from vlmdemo.engine.job import apply_prompt_options
from vlmdemo.engine.remote.body import build_option_arguments, build_request_messages, should_presize
from vlmdemo.families.layout import Layout
from vlmdemo.families.tokens import unescape

_ENCODE_HELPER = """def encoded(image, kind):
    buffer = io.BytesIO()
    image.save(buffer, kind, quality=95, subsampling=0)
    return base64.b64encode(buffer.getvalue()).decode()"""
_IMAGE_PART_HELPER = """def image_part(image):
    return {"type": "image_url", "image_url": {"url": "data:image/png;base64," + encoded(image, "png")}}"""
_VIDEO_PART_HELPER = """def video_part(frames):
    data = ",".join(encoded(frame, "jpeg") for frame in frames)
    return {"type": "video_url", "video_url": {"url": "data:video/jpeg;base64," + data}}"""
_DROP_OPENAI_HEADERS = """# The client would send these to any server.
for name in ("OPENAI_CUSTOM_HEADERS", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
    os.environ.pop(name, None)"""

_CONTEXT_STEP_TOKENS = 8192  # vLLM's context length is rounded up to a multiple of this.


def write_script(exchange: Exchange, files: Sequence[str]) -> str:
    """Return a script that sends the exchange's request to a server. `files` are the paths of its inputs."""
    started = exchange.answer.started
    assert started
    request = apply_prompt_options(exchange.shown_request)
    checkpoint = _resolve_as_served(request.model)
    server = checkpoint.server
    # The kind of device matters only for an "auto" budget, and this request's budget is already resolved.
    visuals = checkpoint.plan(request.media, request.options, device_kind="")
    layouts = [visual.layout for visual in visuals]
    should_resize_pictures = should_presize(checkpoint, layouts)
    should_resize = [should_resize_pictures or layout.is_video for layout in layouts]
    inputs = InputCode(visuals, files, should_resize)

    placeholders = inputs.iter_placeholders()
    messages = [
        {"role": message.role, "content": [_convert_part(part, placeholders) for part in message.parts]}
        for message in build_request_messages(checkpoint, request, visuals)
    ]
    max_tokens = request.options.max_new_tokens or 0  # The engine has filled in its default, so it is not None.
    create_call = format_call(
        "client.chat.completions.create",
        model=server.served_as if server else checkpoint.repo.id,
        messages=Code("messages"),
        max_tokens=max_tokens,
        **build_option_arguments(checkpoint, request.options, layouts),
    )

    setup_comment = inputs.write_install_comment(["openai"])
    differences = list_differences(started)
    if not server:
        setup_comment += "\n" + _write_serve_comment(checkpoint, started, max_tokens)
        differences.append("vLLM has kernels of its own, and runs in full precision")
    if checkpoint.adapter:
        differences.append("the answer came from an adapter, which this leaves out")
    imports = ["import os", "from openai import OpenAI", *inputs.imports]
    if layouts:
        imports += ["import base64", "import io"]
    return assemble_script(
        differences=differences,
        setup_comment=setup_comment,
        imports=imports,
        helpers=[*inputs.helpers, *_list_encoding_helpers(layouts)],
        steps=[
            _DROP_OPENAI_HEADERS,
            _write_client(server),
            inputs.assignments,
            f"messages = {format_value(messages)}",
            f"reply = {create_call}",
            "answer = reply.choices[0].message.content\nprint(answer)",
        ],
        mark_parser=write_mark_parser(exchange),
    )


def _resolve_as_served(model: str) -> Checkpoint:
    """Return a model's checkpoint. One that ran on this machine is described as if a server ran it."""
    checkpoint = resolve(model)
    if checkpoint.server:
        return checkpoint
    geometry = checkpoint.geometry
    # vLLM's own arguments, such as the size setting, are sent only for a model whose layout is known.
    served_geometry = replace(geometry, server_api="vllm" if geometry.has_layout else "openai")
    return replace(checkpoint, geometry=served_geometry)


def _convert_part(part: str | Layout, placeholders: Iterator[Placeholder]) -> Any:
    """Return one part of a message as the script writes it. A layout stands for the next placeholder."""
    if isinstance(part, str):
        return {"type": "text", "text": unescape(part)}
    placeholder = next(placeholders)
    helper = "video_part" if placeholder.is_video else "image_part"
    return Code(f"{helper}({placeholder.expression})")


def _list_encoding_helpers(layouts: Sequence[Layout]) -> list[str]:
    helpers = []
    if layouts:
        helpers.append(_ENCODE_HELPER)
    if any(not layout.is_video for layout in layouts):
        helpers.append(_IMAGE_PART_HELPER)
    if any(layout.is_video for layout in layouts):
        helpers.append(_VIDEO_PART_HELPER)
    return helpers


def _write_serve_comment(checkpoint: Checkpoint, started: Started, max_tokens: int) -> str:
    """Return a comment with the command that serves the model with vLLM."""
    context_steps = math.ceil((started.prompt_tokens + max_tokens) / _CONTEXT_STEP_TOKENS)
    context_tokens = min(context_steps * _CONTEXT_STEP_TOKENS, checkpoint.geometry.context)
    words = ["vllm", "serve", checkpoint.repo.id, "--max-model-len", str(context_tokens), "--trust-request-mm-kwargs"]
    if not checkpoint.is_local:  # A model in the user's own folder has no revision on the hub.
        words += ["--revision", get_base_revision(started) or "main"]
    if checkpoint.family.needs_remote_code:
        words.append("--trust-remote-code")
    one_line = " ".join(shlex.join(words).split())  # A line break in a folder's name must not end the comment.
    return f"# {one_line}"


def _write_client(server: Server | None) -> str:
    """Return the line that makes the client. It never holds a server's own address, which is its owner's secret."""
    if not (server and server.key_env):
        client = format_call("OpenAI", base_url="http://127.0.0.1:8000/v1", api_key="none")
        return f"client = {client}  # the server's address"
    # This server needs a key. A placeholder address would send that key to the wrong server, so the user must set one.
    url_variable = f"{server.key_env}_URL"
    url = Code(f"os.environ[{format_value(url_variable)}]")
    key = Code(f"os.environ[{format_value(server.key_env)}]")
    hint = f"# Set {url_variable} to the address of the server that this key is for."
    return f"{hint}\nclient = {format_call('OpenAI', base_url=url, api_key=key)}"
