"""Write a script that asks a server through the `openai` client.

If the answer came from a server, the script asks that one. Otherwise it says how to serve the model with vLLM.
The script's request is the engine's own, with code in place of each encoded picture.
"""

import base64
import io
import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from PIL import Image

from vlmdemo.chat.exchange import Exchange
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
from vlmdemo.core.settings import Server
from vlmdemo.engine.answer import Started
from vlmdemo.engine.checkpoints import Checkpoint, resolve
from vlmdemo.engine.defaults import PLAIN_ANSWER_TOKENS
from vlmdemo.engine.job import Job, apply_prompt_options
from vlmdemo.engine.remote.backend import build_job_body
from vlmdemo.engine.remote.refusals import drop_refused
from vlmdemo.families.layout import Visual
from vlmdemo.families.request import Request
from vlmdemo.families.serving import build_serve_command
from vlmdemo.families.tokens import unescape

Json = dict[str, Any]

_PICTURE_URL_HELPER = """def picture_url(image, kind):
    image.info = {}  # Only the pixels are sent.
    buffer = io.BytesIO()
    image.save(buffer, kind, quality=95, subsampling=0, compress_level=1)
    return f"data:image/{kind};base64," + base64.b64encode(buffer.getvalue()).decode()"""
_FRAMES_URL_HELPER = """def frames_url(media_type, *names):
    encoded = [base64.b64encode((frames / name).read_bytes()).decode() for name in names]
    return f"data:{media_type};base64," + ",".join(encoded)"""
_DROP_OPENAI_HEADERS = """# The client would send these to any server.
for name in ("OPENAI_CUSTOM_HEADERS", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
    os.environ.pop(name, None)"""

_CONTEXT_STEP_TOKENS = 8192  # vLLM's context length is rounded up to a multiple of this.


def write_script(exchange: Exchange, locations: Locations) -> Script:
    """Return a script that sends the exchange's request to a server."""
    started = exchange.answer.started
    assert started
    request = apply_prompt_options(exchange.shown_request)
    max_tokens = choose_max_tokens(exchange)
    request = replace(request, options=replace(request.options, max_new_tokens=max_tokens))
    checkpoint = _resolve_as_served(request.model)
    # The kind of device matters only for an "auto" budget, and this request's budget is already resolved.
    visuals = tuple(checkpoint.plan(request.media, request.options, device_kind=""))
    arguments = _build_arguments(checkpoint, request, visuals, exchange)
    messages = arguments["messages"]
    urls = _list_data_urls(messages)

    imports = ["import os", "from openai import OpenAI"]
    packages = ["openai"]
    helpers = []
    frames = None
    paths = find_plain_paths(visuals, locations)
    if paths is None:
        frames = Frames(name_frames_folder(urls), partial(_decode_frames, urls))
        url_codes = _write_frames_urls(urls)
        imports += ["import base64", FRAMES_IMPORT]
        helpers.append(_FRAMES_URL_HELPER)
    else:
        url_codes = [_write_picture_url(*picture) for picture in zip(paths, visuals, urls, strict=True)]
    if paths:
        imports += ["import base64", "import io", PICTURE_IMPORT]
        packages.append("pillow")
        helpers += [PICTURE_HELPER, _PICTURE_URL_HELPER]

    setup_comment = format_comment(" ".join(["pip install", *packages]))
    # A served model's folder is its owner's secret, as its address is.
    is_on_vllm = checkpoint.geometry.server_api == "vllm" and not checkpoint.is_local
    if not checkpoint.server or is_on_vllm:
        setup_comment += "\n" + _write_serve_comment(checkpoint, started, max_tokens)
    create_call = format_call("client.chat.completions.create", **arguments | {"messages": Code("messages")})
    source = assemble_script(
        differences=list_differences(exchange) + _list_server_differences(checkpoint, started, visuals),
        setup_comment=setup_comment,
        imports=imports,
        helpers=helpers,
        steps=[
            _DROP_OPENAI_HEADERS,
            _write_client(checkpoint.server),
            write_frames_variable(frames, locations) if frames else "",
            _write_messages(messages, url_codes),
            f"reply = {create_call}",
            'answer = reply.choices[0].message.content or ""\nprint(answer)',
        ],
        mark_parser=write_mark_parser(exchange),
    )
    return Script(source, frames)


def _resolve_as_served(model: str) -> Checkpoint:
    """Return a model's checkpoint. One that ran on this machine is described as if a server ran it."""
    checkpoint = resolve(model)
    if checkpoint.server:
        return checkpoint
    geometry = checkpoint.geometry
    # vLLM's own arguments, such as the size setting, are sent only for a model whose layout is known.
    served_geometry = replace(geometry, server_api="vllm" if geometry.is_exact else "openai")
    return replace(checkpoint, geometry=served_geometry)


@lru_cache(maxsize=2)  # The page writes a script again at each redraw, and this decodes all its inputs.
def _build_body(checkpoint: Checkpoint, request: Request, visuals: tuple[Visual, ...]) -> Json:
    return build_job_body(Job("answer", checkpoint, request, visuals))


def _build_arguments(checkpoint: Checkpoint, request: Request, visuals: tuple[Visual, ...], exchange: Exchange) -> Json:
    """Return the arguments that the engine would send, as they are for an answer that is not streamed."""
    arguments = dict(_build_body(checkpoint, request, visuals))
    arguments.pop("stream_options", None)
    if not checkpoint.server:
        return arguments
    assert exchange.request
    has_long_default = (
        not exchange.request.options.max_new_tokens and arguments.get("max_tokens", 0) > PLAIN_ANSWER_TOKENS
    )
    if has_long_default and exchange.answer.finish == "stop":
        # The server may have refused this limit, and been asked again without one. The answer did not reach it.
        del arguments["max_tokens"]
    return drop_refused(checkpoint.server, arguments)  # It may have refused more since the body was cached.


def _list_data_urls(messages: Sequence[Json]) -> list[str]:
    """Return the URL of each picture and video. A video's holds all its frames, with commas between them."""
    parts = [part for message in messages for part in message["content"]]
    return [part[part["type"]]["url"] for part in parts if part["type"] != "text"]


def _split_data_url(url: str) -> tuple[str, list[str]]:
    """Return a data URL's media type, such as image/png, and the base64 of each picture in it."""
    header, *pictures = url.split(",")
    return header.removeprefix("data:").removesuffix(";base64"), pictures


def _write_picture_url(path: str, visual: Visual, url: str) -> Code:
    """Return an expression that encodes a plain picture in the size and the format that this URL has it in."""
    media_type, (encoded,) = _split_data_url(url)
    size = Image.open(io.BytesIO(base64.b64decode(encoded))).size
    image_format = media_type.partition("/")[2]
    return Code(f"picture_url({write_plain_picture(path, visual, size)}, {format_value(image_format)})")


def _name_frame(number: int, media_type: str, index: object) -> str:
    kind, _, image_format = media_type.partition("/")
    return f"{number}-{index}.{image_format}" if kind == "video" else f"{number}.{image_format}"


def _write_frames_urls(urls: Sequence[str]) -> list[Code]:
    """Return an expression for each URL, which builds it again from the files of `_decode_frames`."""
    codes = []
    for number, url in enumerate(urls, start=1):
        media_type, pictures = _split_data_url(url)
        names = format_value(_name_frame(number, media_type, "{index}"))
        if media_type.startswith("video/"):
            names = f"*(f{names} for index in range({len(pictures)}))"
        codes.append(Code(f"frames_url({format_value(media_type)}, {names})"))
    return codes


def _decode_frames(urls: Sequence[str]) -> Iterator[tuple[str, bytes]]:
    """Yield a file's name and content for each picture in the URLs. These are the very bytes that a server is sent."""
    for number, url in enumerate(urls, start=1):
        media_type, pictures = _split_data_url(url)
        for index, encoded in enumerate(pictures):
            yield _name_frame(number, media_type, index), base64.b64decode(encoded)


def _write_messages(messages: Sequence[Json], url_codes: Sequence[Code]) -> str:
    """Return the line that sets `messages`, with these expressions in place of the data URLs."""
    remaining_codes = iter(url_codes)
    written = []
    for message in messages:
        content = []
        for part in message["content"]:
            part_type = part["type"]
            if part_type == "text":
                content.append(part | {"text": unescape(part["text"])})
            else:
                content.append(part | {part_type: part[part_type] | {"url": next(remaining_codes)}})
        written.append(message | {"content": content})
    return f"messages = {format_value(written)}"


def _list_server_differences(checkpoint: Checkpoint, started: Started, visuals: Sequence[Visual]) -> list[str]:
    """Return the reasons why this kind of script in particular may not give the same tokens as the answer."""
    differences = []
    if not checkpoint.server:
        differences.append("vLLM has kernels of its own, and runs in full precision")
    if [visual.tokens for visual in visuals] != [visual.layout.visual_tokens for visual in started.visuals]:
        differences.append("a server cannot be made to cut these inputs in the same way")
    if checkpoint.adapter:
        differences.append("the answer came from an adapter, which this leaves out")
    return differences


def _write_serve_comment(checkpoint: Checkpoint, started: Started, max_tokens: int) -> str:
    """Return a comment with the command that serves the model with vLLM."""
    context_steps = math.ceil((started.prompt_tokens + max_tokens) / _CONTEXT_STEP_TOKENS)
    context_tokens = min(context_steps * _CONTEXT_STEP_TOKENS, checkpoint.geometry.context)
    # A model in the user's own folder has no revision on the hub.
    revision = None if checkpoint.is_local else get_base_revision(started) or "main"
    words = build_serve_command(
        checkpoint.repo.id,
        checkpoint.family,
        context_tokens,
        revision=revision,
        thinks=started.reasoning_open,
        pruning=max((visual.pruning for visual in started.visuals), default=0.0),
    )
    one_line = " ".join(shlex.join(words).split())  # A line break in a folder's name must not end the comment.
    return f"# {one_line}"


def _write_client(server: Server | None) -> str:
    """Return the line that makes the client. It never holds a server's own address, which is its owner's secret."""
    if not (server and server.key_env):
        client = format_call("OpenAI", base_url="http://127.0.0.1:8000/v1", api_key="none")
        return f"# This is vLLM's usual address. Put your own server's in its place.\nclient = {client}"
    # This server needs a key. A placeholder address would send that key to the wrong server, so the user must set one.
    url_variable = f"{server.key_env}_URL"
    url = Code(f"os.environ[{format_value(url_variable)}]")
    key = Code(f"os.environ[{format_value(server.key_env)}]")
    hint = f"# Set {url_variable} to the address of the server that this key is for."
    return f"{hint}\nclient = {format_call('OpenAI', base_url=url, api_key=key)}"
