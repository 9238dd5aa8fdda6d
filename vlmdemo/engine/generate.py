"""From a prompt to tokens: encode the media, prefill, decode. Every step ends in a yield, so closing stops the work."""

import time
from collections.abc import Generator, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from vlmdemo.answer import Event, Finished, Progress, Token
from vlmdemo.engine.sampling import Sampler, TextStream
from vlmdemo.families.layout import Visual
from vlmdemo.families.network import Network
from vlmdemo.families.prompt import Prompt

# Tokens to a step of the prefill: a few seconds' work for a small model on a CPU.
_PREFILL_STEP = {"cpu": 256, "mps": 1024, "cuda": 4096}


@torch.inference_mode()  # as a decorator it holds during each step, on whichever thread, and not in between
def generate(network: Network, prompt: Prompt, sampler: Sampler, max_new_tokens: int, began: float) -> Iterator[Event]:
    features = []
    for visual in prompt.visuals:
        features.append((yield from encode(network, visual)))
    positions, cache = network.positions(prompt), DynamicCache(config=network.language_model.config)
    state = yield from prefill(network, prompt, torch.cat(features) if features else None, positions, cache)

    text, position = TextStream(network.prompter.tokenizer), int(positions.max()) + 1
    limit = min(max_new_tokens, network.geometry.context - len(prompt.ids))
    for count in range(1, limit + 1):
        token = sampler(network.model.lm_head(state))
        if token in network.prompter.stop_ids:
            yield Token(token, text.flush(), time.perf_counter() - began)
            yield Finished("stop")
            return
        yield Token(token, text.add(token) + (text.flush() if count == limit else ""), time.perf_counter() - began)
        if count < limit:
            state = decode_one(network, token, torch.full((len(positions), 1), position + count - 1), cache)
    yield Finished("length" if limit == max_new_tokens else "context")


def encode(network: Network, visual: Visual) -> Generator[Progress, None, Tensor]:
    layout, parts = visual.layout, []
    steps = network.encode(visual)
    total = layout.groups * len(layout.crops)
    for done in range(total):
        if layout.frames:
            frame = done // len(layout.crops) * layout.frames_per_group + 1
            step = f": frame {frame} of {len(layout.frames)}"
        else:
            step = f": crop {done + 1} of {total}" if total > 1 else ""
        yield Progress(f"Looking at {visual.media.name}{step}", done / total if total > 1 else None)
        if (part := next(steps)) is not None:
            parts.append(part)
    return torch.cat(parts)


def prefill(
    network: Network, prompt: Prompt, features: Tensor | None, positions: Tensor, cache: Any
) -> Generator[Progress, None, Tensor]:
    ids = torch.tensor(prompt.ids, device=network.model.device)
    slots = torch.zeros(len(ids), dtype=torch.bool)
    slots[prompt.slots] = True
    start = used = 0
    while start < len(ids):
        yield Progress("Reading the prompt", start / len(ids) or None)
        end = max(start + _PREFILL_STEP[ids.device.type], prompt.two_way_end)
        count = int(slots[start:end].sum())
        part = features[used : used + count] if features is not None and count else None
        state = network.forward(ids[start:end], slots[start:end], part, positions[:, start:end], cache)
        start, used = end, used + count
    return state


def decode_one(network: Network, token: int, position: Tensor, cache: Any) -> Tensor:
    ids = torch.tensor([token], device=network.model.device)
    return network.forward(ids, torch.zeros(1, dtype=torch.bool), None, position, cache)
