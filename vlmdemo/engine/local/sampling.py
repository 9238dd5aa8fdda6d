"""Logits to a token, and tokens to text."""

import random
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from vlmdemo.core.options import Options
from vlmdemo.engine.defaults import choose_seed

if TYPE_CHECKING:
    from vlmdemo.engine.local.mask import SchemaMask

_RUNNERS_UP = 4
_LOWEST_TEMPERATURE = 1e-30  # below this it would round to 0 in float32


class Choice(NamedTuple):
    token: int
    probability: float  # NaN if the model overflowed
    runners_up: list[tuple[int, float]]
    refused: str = ""  # see `Token`


class Sampler:
    """It works on the logits' own device. Each token takes one random number, so an answer can be resumed exactly."""

    def __init__(self, options: Options, answer_prefix: Sequence[int] = (), mask: "SchemaMask | None" = None) -> None:
        self._sampling, self.seed, self._prefix = options.sampling, choose_seed(options), answer_prefix
        self._random = random.Random(self.seed)
        self._penalties: Tensor | None = None  # for each token of the vocabulary
        for _ in range(len(answer_prefix) + 1):
            self._number = self._random.random()
        self.mask = mask
        if mask:
            for token in answer_prefix:
                mask.accept(token)

    def __call__(self, logits: Tensor) -> Tensor:
        """The token, [1]. The host waits for nothing, and until `accept` the same logits give the same token."""
        if penalty := self._sampling.presence_penalty:
            if self._penalties is None:
                self._penalties = torch.zeros_like(logits, dtype=torch.float32)
                self._penalties[list(self._prefix)] = penalty
            logits = logits - self._penalties
        best, token = logits.max(dim=-1, keepdim=True)
        return self._draw(logits.float() - best) if self._sampling.temperature else token

    def accept(self, token: int) -> None:
        self._number = self._random.random()
        if self.mask:
            self.mask.accept(token)
        if self._penalties is not None:
            self._penalties[token].fill_(self._sampling.presence_penalty)

    def _draw(self, scores: Tensor) -> Tensor:
        sampling, ids = self._sampling, None
        if sampling.top_k or sampling.top_p < 1:
            scores, ids = scores.topk(min(sampling.top_k or len(scores), len(scores)))
        chances = (scores / max(sampling.temperature, _LOWEST_TEMPERATURE)).softmax(-1)
        totals = chances.cumsum(-1)
        # Top-p keeps the tokens up to the one that brings the total to p, so the draw is within their total.
        kept = totals.masked_fill(totals - chances >= sampling.top_p, 0).max() if sampling.top_p < 1 else totals[-1]
        at = torch.searchsorted(totals, kept.view(1) * (1 - self._number)).clamp_(max=len(totals) - 1)  # for NaNs
        return at if ids is None else ids[at]


def choose_tokens(logits: Tensor, samplers: Sequence[Sampler]) -> list[Choice]:
    """For each row of [rows, vocabulary]. All of it comes back in one copy, so the host waits for the device once."""
    favourites = None  # the likeliest tokens before any mask
    if any(each.mask for each in samplers):
        favourites = logits.argmax(dim=1, keepdim=True)
        logits = torch.stack([each.mask(row) if each.mask else row for each, row in zip(samplers, logits, strict=True)])
    tokens = torch.stack([sampler(row) for sampler, row in zip(samplers, logits, strict=True)])
    chances, count = logits.softmax(-1, dtype=torch.float32), min(_RUNNERS_UP + 1, logits.shape[1])
    best, ids = chances.topk(count)
    columns = [tokens, tokens if favourites is None else favourites, chances.gather(1, tokens), ids, best]
    choices = []
    for sampler, (token, favourite, probability, *rest) in zip(samplers, torch.cat(columns, 1).tolist(), strict=True):
        others = [(int(id), chance) for id, chance in zip(rest[:count], rest[count:], strict=True) if id != token]
        refused = sampler.mask.refused_text(int(favourite)) if sampler.mask else ""
        choices.append(Choice(int(token), probability, [each for each in others if each[1]][:_RUNNERS_UP], refused))
    return choices
