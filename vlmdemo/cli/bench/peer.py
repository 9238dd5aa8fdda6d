"""The same work on an OpenAI-compatible server, such as llama.cpp or vLLM."""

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

from vlmdemo.cli.bench.measures import FOLLOW_UP, PHOTO, QUESTION, Case, Samples
from vlmdemo.cli.bench.work import Timing, Work, speeds, speeds_in_company
from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.settings.values import is_loopback
from vlmdemo.engine.checkpoints import short_name
from vlmdemo.engine.checkpoints.client import make_client

KEY = "PEER_API_KEY"
_TIMEOUT_S = 600


def served_model(url: str, wanted: str) -> str:
    with _connected(url) as client:
        served = [model.id for model in client.models.list()]
    alike = [name for name in served if short_name(wanted).lower() in name.lower()]
    if len(found := [wanted] if wanted in served else alike or served) != 1:
        raise UserError(
            f"The peer must serve one model, or one named after {wanted}. It has: {', '.join(served[:10])}."
        )
    return found[0]


def measure(case: Case, model: str) -> Samples:
    url = str(case.peer)
    samples: Samples = defaultdict(list, model=[model], prompt_tokens=[])
    if not is_loopback(urlsplit(url).hostname or ""):  # a busy process here is nothing to another machine
        case = replace(case, measures=tuple(name for name in case.measures if name != "decode_busy"))
    with _connected(url) as client, tempfile.TemporaryDirectory() as folder:
        ask = partial(_ask, client, model, [])
        ask(Work(("Hello.",), None))
        for _ in range(case.runs):
            photo = _unseen_photo(Path(folder))
            first = _ask(client, model, samples["prompt_tokens"], Work(photo=photo))
            samples["first_token_cold"].append(first.first_s)
            samples["first_token_follow_up"].append(ask(Work((QUESTION, first.text, FOLLOW_UP), photo)).first_s)
            samples["decode"] += [first.tokens_per_s, *(ask(Work(photo=photo)).tokens_per_s for _ in range(2))]
        samples |= speeds(ask, case, repeats=3) | speeds_in_company(ask, case)
    return dict(samples, decode_4bit=samples["decode"])  # its precision is whatever it was started with


@contextmanager
def _connected(url: str) -> Iterator[openai.OpenAI]:
    key = os.environ.get(KEY, "").strip()
    url = url if urlsplit(url).path.strip("/") else f"{url.rstrip('/')}/v1"
    try:
        with make_client(url, key, _TIMEOUT_S) as client:
            yield client
    except openai.AuthenticationError:
        raise UserError(f"The peer wants another key. Put it in {KEY}.") from None
    except openai.OpenAIError as error:
        cause = first_line(error).replace(key, "[the key]") if key else first_line(error)
        raise UserError(f"The peer at {url} failed ({cause}). Check that it is running.") from None


def _ask(client: openai.OpenAI, model: str, prompt_tokens: list[int], work: Work) -> Timing:
    messages: Any = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(work.texts)]
    if work.photo:
        url = f"data:image/png;base64,{base64.b64encode(work.photo.read_bytes()).decode()}"
        messages[0]["content"] = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": work.texts[0]},
        ]
    how: Any = {"temperature": work.temperature, "top_p": 1, "seed": work.seed, "max_tokens": work.tokens}
    began, times, text, tokens = time.perf_counter(), [], "", 0
    for chunk in client.chat.completions.create(
        model=model, messages=messages, stream=True, stream_options={"include_usage": True}, **how
    ):
        delta = chunk.choices[0].delta.to_dict() if chunk.choices and chunk.choices[0].delta else {}
        if any(delta.get(part) for part in ("content", "reasoning", "reasoning_content")):
            times.append(time.perf_counter() - began)
            text += delta.get("content") or ""
        if chunk.usage:
            tokens = chunk.usage.completion_tokens
            prompt_tokens.append(chunk.usage.prompt_tokens)
    if not times:
        raise UserError("The peer's answer was empty, so it cannot be timed.")
    return Timing(times[0], times[-1], tokens or len(times), text.strip(), [])


def _unseen_photo(folder: Path) -> Path:
    """No request empties a server's caches, so a few pixels differ in every crop."""
    image = Image.open(PHOTO).convert("RGB")
    for x in range(0, image.width, 50):
        for y in range(0, image.height, 50):
            image.putpixel((x, y), tuple(secrets.token_bytes(3)))
    image.save(path := folder / "photo.png")
    return path
