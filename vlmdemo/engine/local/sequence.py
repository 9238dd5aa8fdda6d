"""From a prompt to tokens: encode the media, prefill, decode. Every step ends in a yield, so closing stops the work.

As a decorator, inference mode holds during each step, on whichever thread, and not in between.
"""

import itertools
import math
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from vlmdemo.engine.answer import Finished, Progress, Token
from vlmdemo.engine.local.decode.lean import Row
from vlmdemo.engine.local.encoding import VisionTower
from vlmdemo.engine.local.generation import answer_from
from vlmdemo.engine.local.loading import LoadedModel
from vlmdemo.engine.local.reuse.keys import next_key, token_keys, visual_key
from vlmdemo.engine.local.reuse.kv import KVCache
from vlmdemo.engine.local.sampling import Choice, Sampler, choose_tokens
from vlmdemo.engine.local.steps import Decode
from vlmdemo.families.layout import Visual
from vlmdemo.families.prompt import Prompt
from vlmdemo.families.request import Request

Waiting = Progress | Future


class Sequence:
    """One prompt on one model, starting from whatever of it the model remembers."""

    def __init__(self, model: LoadedModel, prompt: Prompt, request: Request) -> None:
        self._model, self.prompt, self._request = model, prompt, request
        self._tower = VisionTower(model.network, model.device.tower_batch_size)
        self.kept: list[Tensor | None] = []  # for each visual that is pruned, a mask of its tokens
        self.reused = self._answered = 0
        self.kv: KVCache  # its own, from `begin` on

    @torch.inference_mode()
    def begin(self, cache_limit: int, room: int, answer_prefix: tuple[int, ...] = ()) -> Iterator[Waiting]:
        """Prune the prompt and find it in the cache. `answer_prefix` is the part of an answer to go on from."""
        network, caches, self._answered = self._model.network, self._model.caches, len(answer_prefix)
        if evict_after := self._request.evict_after:
            caches.features.hold_only(
                {visual_key(each, self._request.visitor): each.media.whole.identity for each in self.prompt.visuals}
            )
        positions = yield from self._prune(network.compute_positions(self.prompt))
        following = torch.arange(len(answer_prefix)) + positions.max() + 1
        self._positions = torch.cat([positions, following.expand(network.position_axes, -1)], dim=1)
        prompt = self.prompt = replace(self.prompt, ids=[*self.prompt.ids, *answer_prefix])
        self._keys = token_keys(prompt, self._positions, self._request)
        kv = self.kv = caches.prefixes.take(self._keys, room, cache_limit, evict_after)
        # The last token is always computed, for its logits.
        self.reused = min(kv.length, len(prompt.ids) - 1) if kv.length >= prompt.bidirectional_prefix else 0
        kv.truncate(self.reused)

    def end(self, cache_limit: int) -> None:
        if hasattr(self, "kv"):
            self._model.caches.prefixes.give_back(self.kv, cache_limit, self.prompt.bidirectional_prefix)

    @torch.inference_mode()
    def prefill(self, end: int) -> Generator[Waiting, None, Tensor | None]:
        """Bring the cache up to token `end`. Returns the last hidden state, if any token was computed."""
        prompt, network, kv = self.prompt, self._model.network, self.kv
        ids = torch.tensor(prompt.ids, device=network.model.device)
        slots = torch.zeros(len(ids), dtype=torch.bool)
        slots[prompt.slots] = True
        first = start = kv.length
        features, state = (yield from self._features(int(slots[:start].sum()))), None
        while start < end:
            yield Progress("Reading the prompt", (start - first) / (end - first) or None)
            step = slice(
                start, max(min(start + self._model.device.prefill_chunk_tokens, end), prompt.bidirectional_prefix)
            )
            kv.ensure_capacity(len(ids))  # it is cut to size if it loses its row in the shared cache
            count = int(slots[step].sum())
            part, features = (features[:count], features[count:]) if count else (None, features)
            state = network.forward(ids[step], slots[step], part, self._positions[:, step], kv)
            kv.token_keys += self._keys[step]
            start = step.stop
        return state

    @torch.inference_mode()
    def answer(self, sampler: Sampler) -> Iterator[Waiting | Decode | Token | Finished]:
        """Its tokens have no times yet."""
        network, kv, length = self._model.network, self.kv, len(self.prompt.ids)
        positions = itertools.count(int(self._positions.max()) + 1)

        def advance(token: int) -> Generator[Decode, None, Choice]:
            position = next(positions)
            yield (step := Decode(self._model, Row(kv, token, position), sampler))
            choice = step.result()
            kv.token_keys.append(next_key(kv.token_keys[-1], token, [position] * network.position_axes))
            kv.length += 1
            return choice

        (first,) = choose_tokens(network.model.lm_head((yield from self.prefill(length))).view(1, -1), [sampler])
        assert self._request.options.max_new_tokens
        wanted = self._request.options.max_new_tokens - self._answered
        yield from answer_from(first, advance, network, sampler, wanted, length)

    @torch.inference_mode()
    def attention(self, middle_only: bool) -> Generator[Waiting, None, tuple[tuple[float, ...], ...]]:
        """Of the last token, which is the position that chose the next."""
        prompt, network = self.prompt, self._model.network
        yield from self.prefill(len(prompt.ids) - 1)
        ids, no_slot = torch.tensor(prompt.ids[-1:], device=network.model.device), torch.zeros(1, dtype=torch.bool)
        with watching(network.language_model) as rows:
            network.forward(ids, no_slot, None, self._positions[:, -1:], self.kv)
        self.kv.token_keys.append(self._keys[-1])
        if middle_only:  # early layers attend by position, and the last ones to the text
            rows = rows[len(rows) // 3 : math.ceil(len(rows) * 5 / 6)]
        on_slots = torch.stack(rows).mean(0)[prompt.slots].split([visual.tokens for visual in prompt.visuals])
        whole = (
            weights if kept is None else weights.new_zeros(len(kept)).masked_scatter_(kept, weights)
            for weights, kept in zip(on_slots, self.kept, strict=True)
        )
        return tuple(tuple(weights.tolist()) for weights in whole)

    def _prune(self, positions: Tensor) -> Generator[Waiting, None, Tensor]:
        """Takes dropped tokens out of the prompt. Returns the positions of the rest, which stay as they were."""
        prompt, first = self.prompt, 0
        keep = torch.ones(len(prompt.ids), dtype=torch.bool)
        for visual in prompt.visuals:
            mask, count = None, visual.layout.visual_tokens
            if visual.tokens < count:
                width = self._model.network.language_model.config.hidden_size
                mask = select_kept_tokens((yield from self._encoded(visual))[:, :width], visual)
                keep[prompt.slots[first : first + count]] = mask
            self.kept.append(mask)
            first += count
        slots = (keep.cumsum(0) - 1)[prompt.slots][keep[prompt.slots]]
        self.prompt = replace(prompt, ids=list(itertools.compress(prompt.ids, keep.tolist())), slots=slots.tolist())
        return positions[:, keep]

    def _features(self, skipped: int) -> Generator[Waiting, None, Tensor]:
        """For the visual tokens after the first `skipped`. Media that lie wholly before are not even looked up."""
        parts = []
        for first, visual, kept in zip(self.prompt.first_slots, self.prompt.visuals, self.kept, strict=True):
            if first + visual.tokens > skipped:
                features = yield from self._encoded(visual)
                parts.append((features if kept is None else features[kept])[max(skipped - first, 0) :])
        return parts[0] if len(parts) == 1 else torch.cat(parts or [torch.empty(0)])

    def _encoded(self, visual: Visual) -> Generator[Waiting, None, Tensor]:
        return self._model.caches.features.get(visual_key(visual, self._request.visitor), self._tower, visual)


def select_kept_tokens(embeddings: Tensor, visual: Visual) -> Tensor:
    """From the tower's output, [tokens, width]. The first group is kept whole, and ties go to the earlier token."""
    groups = embeddings.split(visual.layout.group_tokens)
    changes = [torch.full((len(groups[0]),), torch.inf, dtype=torch.float32)]
    for before, group in pairwise(groups):
        changes.append(1 - torch.cosine_similarity(before.float(), group.float(), dim=-1).cpu())
    mask = torch.zeros(len(embeddings), dtype=torch.bool)
    mask[torch.cat(changes).argsort(descending=True, stable=True)[: visual.tokens]] = True
    return mask


@contextmanager
def watching(language_model: Any) -> Iterator[list[Tensor]]:
    """Collects each layer's mean over its heads. The fast attention function keeps no weights, so it is set aside."""
    rows: list[Tensor] = []
    config, usual = language_model.config, language_model.config._attn_implementation

    def keep(module: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        rows.append(output[1][0, :, -1].float().mean(0).cpu())

    hooks = [layer.self_attn.register_forward_hook(keep) for layer in language_model.layers]
    config._attn_implementation = "eager"
    try:
        yield rows
    finally:
        config._attn_implementation = usual
        for hook in hooks:
            hook.remove()
