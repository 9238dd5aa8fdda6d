"""A sequence is one prompt on one model: its media are encoded, its tokens prefilled, and its answer decoded.

A *slot* is a place in the prompt that holds a visual token. The vision tower's *features* for that token take the
place of its embedding. *Pruning* is Efficient Video Sampling: it drops the video tokens that changed least since the
frames before.

The methods that compute are generators that yield after each step, so closing one stops the work. On a generator, the
decorator `torch.inference_mode()` applies during each step, on whichever thread takes it, and not in between.
"""

import itertools
import math
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vlmdemo.engine.answer import Finished, Progress, Token
from vlmdemo.engine.local.decode.lean import Row
from vlmdemo.engine.local.encoding import VisionTower
from vlmdemo.engine.local.generation import generate_tokens
from vlmdemo.engine.local.loading import LoadedModel
from vlmdemo.engine.local.reuse.features import FeatureCache
from vlmdemo.engine.local.reuse.keys import make_next_key, make_token_keys, make_visual_key
from vlmdemo.engine.local.reuse.kv import KVCache
from vlmdemo.engine.local.sampling import Choice, Sampler, choose_tokens
from vlmdemo.engine.local.steps import DecodeStep
from vlmdemo.families.layout import Visual
from vlmdemo.families.prompt import Prompt
from vlmdemo.families.request import Request

PrefillYield = Progress | Future  # What a sequence yields until it has its first token.
AttentionWeights = tuple[tuple[float, ...], ...]  # For each visual, the weight of each of its tokens.


class Sequence:
    """One prompt on one model. It reuses whatever part of the prompt the model's caches hold.

    Run `begin` first, then `answer`, `compute_attention` or `prefill`, and always call `end`.
    """

    def __init__(self, model: LoadedModel, prompt: Prompt, request: Request, shelf_limit_bytes: int) -> None:
        """`shelf_limit_bytes` bounds the earlier prompts that stay cached meanwhile (see `reuse/prefixes.py`)."""
        self.prompt = prompt  # `begin` prunes it and appends the answer prefix.
        self._model = model
        self._request = request
        self._shelf_limit_bytes = shelf_limit_bytes
        self._tower = VisionTower(model.network, model.device.tower_batch_size)
        # A transient request's features, and any encoding that it leaves unfinished, go with this sequence.
        self._features = FeatureCache() if request.is_transient else model.caches.features

        # These are set by `begin`.
        self.kept_masks: list[Tensor | None] = []  # For each visual, the tokens that are kept, or None if all are.
        self.reused_tokens = 0
        self.kv: KVCache
        self._positions: Tensor  # [axes, prompt tokens]
        self._token_keys: list[bytes]  # The cache key of each prompt token.
        self._answer_prefix_tokens = 0

    @torch.inference_mode()
    def begin(self, reserved_tokens: int, answer_prefix: tuple[int, ...] = ()) -> Iterator[PrefillYield]:
        """Prune the prompt, and take a KV cache that holds as much of it as has been computed before.

        The cache gets room for `reserved_tokens` beyond the prompt. `answer_prefix` is the answer so far, if any.
        """
        caches = self._model.caches
        is_batch_cell = self._request.is_batch_cell
        if is_batch_cell:
            source_by_key = {self._make_key(visual): visual.media.whole.identity for visual in self.prompt.visuals}
            caches.features.start_batch_cell(source_by_key)

        self._positions = self._model.network.compute_positions(self.prompt)
        yield from self._prune()
        self._append_answer_prefix(answer_prefix)

        self._token_keys = make_token_keys(self.prompt, self._positions, self._request)
        self.kv = caches.prefixes.take(self._token_keys, reserved_tokens, self._shelf_limit_bytes, is_batch_cell)
        if self.kv.length < self.prompt.bidirectional_prefix:
            self.reused_tokens = 0  # Tokens that attend to each other both ways can only be computed together.
        else:
            # The last token is always computed, since its logits are needed.
            self.reused_tokens = min(self.kv.length, len(self.prompt.ids) - 1)
        self.kv.truncate(self.reused_tokens)

    def end(self, cache_limit_bytes: int) -> None:
        """Give the KV cache back to the prefix cache. With a limit of 0, or if it is transient, it is dropped."""
        if self._request.is_transient:
            cache_limit_bytes = 0
        if hasattr(self, "kv"):  # The job may have ended before `begin` took one.
            self._model.caches.prefixes.give_back(self.kv, cache_limit_bytes, self.prompt.bidirectional_prefix)

    @torch.inference_mode()
    def prefill(self, end: int) -> Generator[PrefillYield, None, Tensor | None]:
        """Extend the KV cache to the prompt's first `end` tokens, a chunk at a step.

        Return the last token's hidden state, or None if the cache held all of them already.
        """
        network = self._model.network
        ids = torch.tensor(self.prompt.ids, device=network.model.device)
        is_slot = torch.zeros(len(ids), dtype=torch.bool)
        is_slot[self.prompt.slots] = True

        cached_tokens = self.kv.length
        cached_slots = int(is_slot[:cached_tokens].sum())
        features = yield from self._collect_features(first_slot=cached_slots)

        hidden_state = None
        start = cached_tokens
        while start < end:
            fraction_done = (start - cached_tokens) / (end - cached_tokens)
            yield Progress("Reading the prompt", fraction_done if fraction_done > 0 else None)

            stop = min(start + self._model.device.prefill_chunk_tokens, end)
            stop = max(stop, self.prompt.bidirectional_prefix)  # That prefix cannot be split.
            chunk = slice(start, stop)
            chunk_slots = int(is_slot[chunk].sum())
            chunk_features = None
            if chunk_slots > 0:
                chunk_features = features[:chunk_slots]
                features = features[chunk_slots:]

            # Since the last step, `kv` may have been moved out of the shared cache, into smaller buffers.
            self.kv.ensure_capacity(len(ids))
            positions = self._positions[:, chunk]
            hidden_state = network.forward(ids[chunk], is_slot[chunk], chunk_features, positions, self.kv)
            self.kv.token_keys += self._token_keys[chunk]
            start = stop
        return hidden_state

    @torch.inference_mode()
    def answer(self, sampler: Sampler) -> Iterator[PrefillYield | DecodeStep | Token | Finished]:
        """Prefill the prompt, and yield the answer's tokens. `add_solo_times` fills in their times later."""
        network = self._model.network
        kv = self.kv
        next_positions = itertools.count(int(self._positions.max()) + 1)

        def feed_token(token: int) -> Generator[DecodeStep, None, Choice]:
            position = next(next_positions)
            step = DecodeStep(self._model, Row(kv, token, position), sampler)
            yield step
            choice = step.get_choice()
            # The step wrote the token's keys and values. They count only now, so that a failed step can be repeated.
            kv.token_keys.append(make_next_key(kv.token_keys[-1], token, [position] * network.position_axes))
            kv.length += 1
            return choice

        first_choice = yield from self._choose_first_token(sampler)
        max_answer_tokens = self._request.options.max_new_tokens
        assert max_answer_tokens
        max_new_tokens = max_answer_tokens - self._answer_prefix_tokens
        yield from generate_tokens(first_choice, feed_token, network, sampler, max_new_tokens, len(self.prompt.ids))

    @torch.inference_mode()
    def compute_attention(self, middle_layers_only: bool) -> Generator[PrefillYield, None, AttentionWeights]:
        """Return the last token's attention to each visual token, averaged over heads and layers.

        The last token's position is the one that chooses the next token. Pruned tokens get a weight of 0.
        """
        network = self._model.network
        yield from self.prefill(len(self.prompt.ids) - 1)

        last_id = torch.tensor(self.prompt.ids[-1:], device=network.model.device)
        is_slot = torch.zeros(1, dtype=torch.bool)
        with _record_attention(network.language_model) as layer_weights:
            network.forward(last_id, is_slot, None, self._positions[:, -1:], self.kv)
        self.kv.token_keys.append(self._token_keys[-1])

        if middle_layers_only:  # Early layers attend by position, and the last ones attend to the text.
            layer_count = len(layer_weights)
            layer_weights = layer_weights[layer_count // 3 : math.ceil(layer_count * 5 / 6)]
        token_weights = torch.stack(layer_weights).mean(0)
        slot_weights = token_weights[self.prompt.slots]
        visual_weights = slot_weights.split([visual.tokens for visual in self.prompt.visuals])
        return tuple(
            _restore_pruned(weights, kept_mask)
            for weights, kept_mask in zip(visual_weights, self.kept_masks, strict=True)
        )

    def _choose_first_token(self, sampler: Sampler) -> Generator[PrefillYield, None, Choice]:
        """Prefill the whole prompt, and return the token that is chosen from its last position's logits."""
        hidden_state = yield from self.prefill(len(self.prompt.ids))
        logits = self._model.network.model.lm_head(hidden_state).view(1, -1)
        return choose_tokens(logits, [sampler])[0]

    def _prune(self) -> Generator[PrefillYield, None, None]:
        """Take the pruned visual tokens out of the prompt. The other tokens keep the positions that they had."""
        prompt = self.prompt
        is_kept = torch.ones(len(prompt.ids), dtype=torch.bool)
        first_slot = 0
        for visual in prompt.visuals:
            slot_count = visual.layout.visual_tokens
            kept_mask = None
            if visual.tokens < slot_count:
                features = yield from self._encode(visual)
                kept_mask = select_kept_tokens(features, visual)
                is_kept[prompt.slots[first_slot : first_slot + slot_count]] = kept_mask
            self.kept_masks.append(kept_mask)
            first_slot += slot_count

        new_indexes = is_kept.cumsum(0) - 1  # Where each token stands once the pruned ones are gone.
        is_slot_kept = is_kept[prompt.slots]
        kept_slots = new_indexes[prompt.slots][is_slot_kept].tolist()
        kept_ids = list(itertools.compress(prompt.ids, is_kept.tolist()))
        self.prompt = replace(prompt, ids=kept_ids, slots=kept_slots)
        self._positions = self._positions[:, is_kept]

    def _append_answer_prefix(self, answer_prefix: tuple[int, ...]) -> None:
        """Add the answer so far to the prompt, at the positions that its tokens had when they were generated."""
        self._answer_prefix_tokens = len(answer_prefix)
        new_positions = torch.arange(len(answer_prefix)) + self._positions.max() + 1
        on_every_axis = new_positions.expand(self._model.network.position_axes, -1)
        self._positions = torch.cat([self._positions, on_every_axis], dim=1)
        self.prompt = replace(self.prompt, ids=[*self.prompt.ids, *answer_prefix])

    def _collect_features(self, first_slot: int) -> Generator[PrefillYield, None, Tensor]:
        """Return the features of the prompt's slots from `first_slot` on, as [slots, width]."""
        prompt = self.prompt
        parts = []
        for visual, visual_start, kept_mask in zip(prompt.visuals, prompt.first_slots, self.kept_masks, strict=True):
            if visual_start + visual.tokens <= first_slot:
                continue  # The KV cache holds all of this visual, so it need not even be encoded.
            features = yield from self._encode(visual)
            if kept_mask is not None:
                features = features[kept_mask]
            skipped_slots = max(first_slot - visual_start, 0)
            parts.append(features[skipped_slots:])

        if not parts:
            return torch.empty(0)
        if len(parts) == 1:
            return parts[0]  # `cat` would copy it.
        return torch.cat(parts)

    def _encode(self, visual: Visual) -> Generator[PrefillYield, None, Tensor]:
        """Return the features of all of a visual's tokens, before pruning."""
        return self._features.find_or_encode(self._make_key(visual), self._tower, visual)

    def _make_key(self, visual: Visual) -> bytes:
        return make_visual_key(visual, self._request.visitor)


def select_kept_tokens(features: Tensor, visual: Visual) -> Tensor:
    """Return a mask of the `visual.tokens` tokens of a video that changed most since the group of frames before.

    `features` is [tokens, width]. As in vLLM, a token's whole row is compared, with any columns that are inputs to
    deeper layers. The first group is kept whole, and ties go to the earlier token.
    """
    groups = features.split(visual.layout.group_tokens)
    changes = [torch.full((len(groups[0]),), torch.inf, dtype=torch.float32)]
    for previous_group, group in itertools.pairwise(groups):
        similarity = torch.cosine_similarity(previous_group.float(), group.float(), dim=-1)
        changes.append(1 - similarity.cpu())
    most_changed_first = torch.cat(changes).argsort(descending=True, stable=True)
    kept_mask = torch.zeros(len(features), dtype=torch.bool)
    kept_mask[most_changed_first[: visual.tokens]] = True
    return kept_mask


def _restore_pruned(weights: Tensor, kept_mask: Tensor | None) -> tuple[float, ...]:
    """Return a visual's attention weights with a 0 in the place of each pruned token."""
    if kept_mask is not None:
        weights = weights.new_zeros(len(kept_mask)).masked_scatter_(kept_mask, weights)
    return tuple(weights.tolist())


@contextmanager
def _record_attention(language_model: Any) -> Iterator[list[Tensor]]:
    """Provide a list that gains, for each layer that runs, the last token's attention weights averaged over heads.

    Run only one token inside it. Then the weights are a single row, whose memory is linear in the prompt's length.
    """
    layer_weights: list[Tensor] = []

    def record(module: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        weights = output[1]  # [batch, heads, queries, keys]
        layer_weights.append(weights[0, :, -1].float().mean(0).cpu())

    config = language_model.config
    original_implementation = config._attn_implementation
    hooks = [layer.self_attn.register_forward_hook(record) for layer in language_model.layers]
    config._attn_implementation = "eager"  # The fast implementations do not return their weights.
    try:
        yield layer_weights
    finally:
        config._attn_implementation = original_implementation
        for hook in hooks:
            hook.remove()
