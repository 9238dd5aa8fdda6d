"""A script that asks a server through the `openai` client: vLLM, unless the model is already on another."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.export.pieces import Inputs, Raw, assembled, call, coordinates, differences, literal
from vlmdemo.core.settings import Server
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.job import apply_prompt_options
from vlmdemo.engine.remote.body import is_presized, messages_for, option_arguments
from vlmdemo.families.layout import Layout
from vlmdemo.families.tokens import unescape

_ENCODED = """def encoded(image, kind):
    buffer = io.BytesIO()
    image.save(buffer, kind, quality=95, subsampling=0)
    return base64.b64encode(buffer.getvalue()).decode()"""
_PARTS = {
    False: """def image_part(image):
    return {"type": "image_url", "image_url": {"url": "data:image/png;base64," + encoded(image, "png")}}""",
    True: """def video_part(frames):
    data = ",".join(encoded(frame, "jpeg") for frame in frames)
    return {"type": "video_url", "video_url": {"url": "data:video/jpeg;base64," + data}}""",
}
_WITHOUT_OPENAI_HEADERS = """# The client would send these to any server.
for name in ("OPENAI_CUSTOM_HEADERS", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
    os.environ.pop(name, None)"""
_LENGTH_STEP = 8192


def script(exchange: Exchange, files: Sequence[str]) -> str:
    request, started = apply_prompt_options(exchange.shown_request), exchange.answer.started
    checkpoint = resolve(request.model)
    assert started
    server, geometry = checkpoint.server, checkpoint.geometry
    if not server:
        checkpoint = replace(
            checkpoint, geometry=replace(geometry, server_api="vllm" if geometry.has_layout else "openai")
        )
    visuals = checkpoint.plan(request.media, request.options, "")
    layouts = [visual.layout for visual in visuals]
    inputs = Inputs(visuals, files, [each.is_video or is_presized(checkpoint, layouts) for each in layouts])
    placeholders = inputs.placeholders()

    def typed(part: str | Layout) -> Any:
        if isinstance(part, str):
            return {"type": "text", "text": unescape(part)}
        code, is_video = next(placeholders)
        return Raw(f"{'video' if is_video else 'image'}_part({code})")

    messages = [
        {"role": each.role, "content": list(map(typed, each.parts))}
        for each in messages_for(checkpoint, request, visuals)
    ]
    name, length = server.served_as if server else checkpoint.repo.id, request.options.max_new_tokens or 0
    arguments = {"model": name, "messages": Raw("messages"), "max_tokens": length}
    arguments |= option_arguments(checkpoint, request.options, layouts)
    steps = [
        _WITHOUT_OPENAI_HEADERS,
        _client_line(server),
        inputs.lines,
        f"messages = {literal(messages)}",
        f"reply = {call('client.chat.completions.create', **arguments)}",
        "answer = reply.choices[0].message.content\nprint(answer)",
    ]
    head = inputs.pip_install("openai")
    if not server:
        room = min(-(-(started.prompt_tokens + length) // _LENGTH_STEP) * _LENGTH_STEP, geometry.context)
        words = ["vllm", "serve", name, "--max-model-len", str(room), "--trust-request-mm-kwargs"]
        words += [] if checkpoint.is_local else ["--revision", (started.revision or "main").partition("+")[0]]
        words += ["--trust-remote-code"] if checkpoint.family.needs_own_code else []
        head += "\n# " + " ".join(shlex.join(words).split())
    reasons = [*differences(exchange), *([] if server else ["vLLM has kernels of its own, and runs in full precision"])]
    reasons += ["the answer came from an adapter, which this leaves out"] if checkpoint.adapter else []
    helpers = [
        *inputs.helpers,
        *([_ENCODED] if layouts else []),
        *(_PARTS[each] for each in sorted({one.is_video for one in layouts})),
    ]
    imports = [
        "import os",
        "from openai import OpenAI",
        *inputs.imports,
        *(["import base64", "import io"] if layouts else []),
    ]
    return assembled(head, reasons, imports, helpers, steps, coordinates(exchange))


def _client_line(server: Server | None) -> str:
    """Return the line that makes the client. It never holds a server's own address, which is its owner's secret."""
    if not (server and server.key_env):
        return f"client = {call('OpenAI', base_url='http://127.0.0.1:8000/v1', api_key='none')}  # the server's address"
    # With any stand-in for the address, running the script as it is would send the key to a stranger.
    url_variable = f"{server.key_env}_URL"
    url = Raw(f"os.environ[{literal(url_variable)}]")
    key = Raw(f"os.environ[{literal(server.key_env)}]")
    hint = f"# Set {url_variable} to the address of the server that this key is for."
    return f"{hint}\nclient = {call('OpenAI', base_url=url, api_key=key)}"
