"""From a prompt to tokens: encode the media, prefill, decode. Every step ends in a yield, so closing stops the work.

As a decorator, inference mode holds during each step, on whichever thread, and not in between.
"""

import time
from collections.abc import Generator, Iterator

import torch
from torch import Tensor

from vlmdemo.answer import Event, Finished, Progress, Token
from vlmdemo.conversation import Request
from vlmdemo.engine.loading import LoadedModel
from vlmdemo.engine.reuse.keys import next_key, token_keys, visual_key
from vlmdemo.engine.sampling import Sampler, TextStream
from vlmdemo.families.prompt import Prompt

# Tokens to a step of the prefill: a few seconds' work for a small model on a CPU.
_PREFILL_STEP = {"cpu": 256, "mps": 1024, "cuda": 4096}


class Generation:
    """One prompt on one model, starting from whatever of it the model remembers."""

    @torch.inference_mode()
    def __init__(self, model: LoadedModel, prompt: Prompt, request: Request, cache_bytes: int, room: int = 64) -> None:
        self._model, self._prompt, self._request = model, prompt, request
        self._positions = model.network.positions(prompt)
        self._keys = token_keys(prompt, self._positions, request)
        known = model.caches.prefixes.restore(self._keys, cache_bytes, room)
        # The last token is always computed, for its logits.
        self.reused = min(known, len(prompt.ids) - 1) if known >= prompt.two_way_end else 0
        model.caches.prefixes.cut(self.reused)

    @torch.inference_mode()
    def prefill(self, end: int) -> Generator[Progress, None, Tensor | None]:
        """Bring the cache up to token `end`. Returns the last hidden state, if any token was computed."""
        prompt, network, caches = self._prompt, self._model.network, self._model.caches
        ids = torch.tensor(prompt.ids, device=network.model.device)
        slots = torch.zeros(len(ids), dtype=torch.bool)
        slots[prompt.slots] = True
        start, state = self.reused, None
        features = yield from self._features(int(slots[:start].sum()))
        while start < end:
            yield Progress("Reading the prompt", (start - self.reused) / (end - self.reused) or None)
            step = slice(start, max(min(start + _PREFILL_STEP[ids.device.type], end), prompt.two_way_end))
            count = int(slots[step].sum())
            part, features = (features[:count], features[count:]) if count else (None, features)
            state = network.forward(ids[step], slots[step], part, self._positions[:, step], caches.kv)
            caches.prefixes.live += self._keys[step]
            start = step.stop
        return state

    @torch.inference_mode()
    def answer(self, sampler: Sampler, began: float) -> Iterator[Event]:
        network, live, length = self._model.network, self._model.caches.prefixes.live, len(self._prompt.ids)
        logits = network.model.lm_head((yield from self.prefill(length)))
        text, last_position = TextStream(network.prompter.tokenizer), int(self._positions.max())
        wanted = self._request.options.max_new_tokens
        limit = min(wanted, network.geometry.context - length)
        for count in range(1, limit + 1):
            token = sampler(logits)
            if token in network.prompter.stop_ids:
                yield Token(token, text.flush(), time.perf_counter() - began)
                yield Finished("stop")
                return
            yield Token(token, text.add(token) + (text.flush() if count == limit else ""), time.perf_counter() - began)
            if count < limit:
                logits = self._model.decoder(token, last_position + count)
                live.append(next_key(live[-1], token, [last_position + count] * network.axes))
        yield Finished("length" if limit == wanted else "context")

    def _features(self, skipped: int) -> Generator[Progress, None, Tensor]:
        """For the visual tokens after the first `skipped`. Media that lie wholly before are not even looked up."""
        parts, model = [], self._model
        for first, visual in zip(self._prompt.first_slots, self._prompt.visuals, strict=True):
            if first + visual.layout.visual_tokens > skipped:
                key = visual_key(visual, self._request.visitor)
                features = yield from model.caches.features.get(key, model.network, visual)
                parts.append(features[max(skipped - first, 0) :])
        return parts[0] if len(parts) == 1 else torch.cat(parts or [torch.empty(0)])
