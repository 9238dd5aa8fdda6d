"""Logits to a token, and tokens to text."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vlmdemo.engine.defaults import seed_of
from vlmdemo.errors import UserError
from vlmdemo.request import Options

_RUNNERS_UP = 4
_LOWEST_TEMPERATURE = 1e-30  # below this it would round to 0 in float32


class Overflow(UserError):
    pass


class Sampler:
    """It works on the logits' own device. Each token takes one random number, so an answer can be resumed exactly."""

    def __init__(self, options: Options, answer_prefix: Sequence[int] = ()) -> None:
        self._sampling, self.seed, self._prefix = options.sampling, seed_of(options), answer_prefix
        self._random = random.Random(self.seed)
        self._penalties: Tensor | None = None  # for each token of the vocabulary
        for _ in answer_prefix:
            self._random.random()

    def __call__(self, logits: Tensor) -> int:
        if penalty := self._sampling.presence_penalty:
            if self._penalties is None:
                self._penalties = torch.zeros_like(logits, dtype=torch.float32)
                self._penalties[list(self._prefix)] = penalty
            scores = logits - self._penalties
        else:
            scores = logits
        best, token = scores.max(dim=-1)
        if not best.isfinite():
            raise Overflow(f"The model overflowed in {logits.dtype}. Set VLMDEMO_DTYPE=float32 and start again.")
        if self._sampling.temperature:
            token = self._draw(scores.float() - best)
        if self._penalties is not None:
            self._penalties.index_fill_(0, token.view(1), penalty)
        return int(token)

    def _draw(self, scores: Tensor) -> Tensor:
        sampling, ids = self._sampling, None
        if sampling.top_k or sampling.top_p < 1:
            scores, ids = scores.topk(min(sampling.top_k or len(scores), len(scores)))
        chances = (scores / max(sampling.temperature, _LOWEST_TEMPERATURE)).softmax(-1)
        totals = chances.cumsum(-1)
        # Top-p keeps the tokens up to the one that brings the total to p, so the draw is within their total.
        kept = totals.masked_fill(totals - chances >= sampling.top_p, 0).max() if sampling.top_p < 1 else totals[-1]
        at = torch.searchsorted(totals, kept.view(1) * (1 - self._random.random()))
        return at if ids is None else ids[at]


def odds(logits: Tensor, token: int, spell: Callable[[int], str]) -> tuple[float, tuple[tuple[str, float], ...]]:
    """The token's probability, and the likeliest others with theirs."""
    chances = logits.softmax(-1, dtype=torch.float32)
    best, ids = chances.topk(_RUNNERS_UP + 1)
    others = [(spell(id), chance) for id, chance in zip(ids.tolist(), best.tolist(), strict=True) if id != token]
    return float(chances[token]), tuple(others[:_RUNNERS_UP])


class TextStream:
    """Holds back the bytes of a character until it is whole. Every family's tokenizer works on bytes."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer.backend_tokenizer
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        self._pending.append(token)
        return "" if self._text().endswith("\ufffd") and len(self._pending) < 16 else self.flush()

    def flush(self) -> str:
        text, self._pending = self._text(), []
        return text

    def spell(self, token: int) -> str:
        return self._tokenizer.decode([token], skip_special_tokens=False)

    def _text(self) -> str:
        return self._tokenizer.decode(self._pending, skip_special_tokens=False)
