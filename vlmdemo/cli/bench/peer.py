"""The benchmark's work on a *peer*: an OpenAI-compatible server, such as llama.cpp or vLLM."""

import base64
import os
import secrets
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import openai
from PIL import Image

from vlmdemo.cli.bench.measures import Case, Samples
from vlmdemo.cli.bench.work import (
    FOLLOW_UP,
    GREETING,
    PHOTO,
    QUESTION,
    REPEATS,
    Timing,
    Work,
    measure_sampled_and_long,
    measure_under_load,
)
from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.settings.values import is_loopback
from vlmdemo.engine.checkpoints import short_name
from vlmdemo.engine.checkpoints.client import make_client

_KEY_VARIABLE = "PEER_API_KEY"
_TIMEOUT_S = 600
_NOISE_SPACING = 50  # In pixels, which is less than any crop's side.


def find_served_model(url: str, wanted: str) -> str:
    """Return the server's name for the wanted model.

    An exact match is best, then a name that contains the model's short name, and then the server's only model.
    """
    with _connect(url) as client:
        served = [model.id for model in client.models.list()]
    if wanted in served:
        return wanted
    similar = [name for name in served if short_name(wanted).lower() in name.lower()]
    candidates = similar or served
    if len(candidates) != 1:
        raise UserError(
            f"The peer must serve one model, or one named after {wanted}. It has: {', '.join(served[:10])}."
        )
    return candidates[0]


def measure(case: Case, model: str) -> Samples:
    """Return the samples of the case's peer, which knows the model by this name."""
    url = str(case.peer)
    samples: Samples = defaultdict(list, model=[model], prompt_tokens=[])
    if not is_loopback(urlsplit(url).hostname or ""):  # A busy process here does not slow another machine.
        case = replace(case, measures=tuple(name for name in case.measures if name != "decode_busy"))
    with _connect(url) as client, tempfile.TemporaryDirectory() as folder:
        ask = partial(_ask, client, model)
        ask(GREETING)
        for _ in range(case.runs):
            photo = _write_unseen_photo(Path(folder))
            first = ask(Work(photo=photo), prompt_token_counts=samples["prompt_tokens"])
            samples["first_token_cold"].append(first.first_s)
            samples["first_token_follow_up"].append(ask(Work((QUESTION, first.text, FOLLOW_UP), photo)).first_s)
            samples["decode"].append(first.tokens_per_s)
            samples["decode"] += [ask(Work(photo=photo)).tokens_per_s for _ in range(REPEATS - 1)]
        samples |= measure_sampled_and_long(ask, case, repeats=REPEATS)
        samples |= measure_under_load(ask, case)
    samples["decode_4bit"] = samples["decode"]  # A server's precision is whatever it was started with.
    return dict(samples)


@contextmanager
def _connect(url: str) -> Iterator[openai.OpenAI]:
    """Yield a client for the peer, and turn its errors into messages that do not hold the key."""
    key = os.environ.get(_KEY_VARIABLE, "").strip()
    if not urlsplit(url).path.strip("/"):
        url = f"{url.rstrip('/')}/v1"
    try:
        with make_client(url, key, _TIMEOUT_S) as client:
            yield client
    except openai.AuthenticationError:
        raise UserError(f"The peer wants another key. Put it in {_KEY_VARIABLE}.") from None
    except openai.OpenAIError as error:
        cause = first_line(error).replace(key, "[the key]") if key else first_line(error)
        raise UserError(f"The peer at {url} failed ({cause}). Check that it is running.") from None


def _ask(client: openai.OpenAI, model: str, work: Work, prompt_token_counts: list[int] | None = None) -> Timing:
    """Time the server's answer. Its count of the prompt's tokens is appended to `prompt_token_counts`."""
    messages = _build_messages(work)
    token_times = []
    text = ""
    reported_tokens = 0
    began = time.perf_counter()
    chunks = client.chat.completions.create(
        model=model,
        messages=messages,
        temperature=work.temperature,
        top_p=1,
        seed=work.seed,
        max_tokens=work.max_tokens,
        stream=True,
        stream_options={"include_usage": True},
    )
    for chunk in chunks:
        delta: dict[str, Any] = chunk.choices[0].delta.to_dict() if chunk.choices and chunk.choices[0].delta else {}
        if any(delta.get(part) for part in ("content", "reasoning", "reasoning_content")):
            token_times.append(time.perf_counter() - began)
            text += delta.get("content") or ""
        if chunk.usage:
            reported_tokens = chunk.usage.completion_tokens
            if prompt_token_counts is not None:
                prompt_token_counts.append(chunk.usage.prompt_tokens)
    if not token_times:
        raise UserError("The peer's answer was empty, so it cannot be timed.")
    return Timing(token_times[0], token_times[-1], reported_tokens or len(token_times), text.strip(), ids=[])


def _build_messages(work: Work) -> list[Any]:
    messages: list[Any] = [{"role": role, "content": text} for role, text in work.list_messages()]
    if work.photo:
        url = f"data:image/png;base64,{base64.b64encode(work.photo.read_bytes()).decode()}"
        messages[0]["content"] = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": work.texts[0]},
        ]
    return messages


def _write_unseen_photo(folder: Path) -> Path:
    """Write the photo with a grid of random pixels, so that the server has cached none of the crops it cuts from it.

    No request can empty a server's caches.
    """
    image = Image.open(PHOTO).convert("RGB")
    for x in range(0, image.width, _NOISE_SPACING):
        for y in range(0, image.height, _NOISE_SPACING):
            image.putpixel((x, y), tuple(secrets.token_bytes(3)))
    path = folder / "photo.png"
    image.save(path)
    return path
