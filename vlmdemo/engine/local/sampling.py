"""Logits to a token, and tokens to text."""

import random
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from vlmdemo.core.options import Options
from vlmdemo.engine.answer import Token
from vlmdemo.engine.defaults import seed_of

if TYPE_CHECKING:
    from vlmdemo.engine.local.mask import Mask

_RUNNERS_UP = 4
_LOWEST_TEMPERATURE = 1e-30  # below this it would round to 0 in float32


class Choice(NamedTuple):
    token: int
    probability: float  # NaN if the model overflowed
    runners_up: list[tuple[int, float]]
    refused: str = ""  # see `Token`


class Sampler:
    """It works on the logits' own device. Each token takes one random number, so an answer can be resumed exactly."""

    def __init__(self, options: Options, answer_prefix: Sequence[int] = (), mask: "Mask | None" = None) -> None:
        self._sampling, self.seed, self._prefix = options.sampling, seed_of(options), answer_prefix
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


def choose(logits: Tensor, samplers: Sequence[Sampler]) -> list[Choice]:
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


class TextStream:
    """Holds back the bytes of a character until it is whole."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer.backend_tokenizer
        self._pending: list[int] = []
        # SentencePiece drops the space that a text begins with, so tokens are decoded after a letter.
        self._letter = self._tokenizer.encode("a", add_special_tokens=False).ids[-1:]
        self._skipped = len(self._tokenizer.decode(self._letter, skip_special_tokens=False))

    def add(self, token: int) -> str:
        self._pending.append(token)
        return "" if self._text().endswith("\ufffd") and len(self._pending) < 16 else self.flush()

    def token(self, choice: Choice, ends: bool, is_last: bool) -> Token:
        """With no time yet. `ends`: it is a stop token, which has no text."""
        text = ("" if ends else self.add(choice.token)) + (self.flush() if ends or is_last else "")
        runners_up = tuple((self.spell(id), chance) for id, chance in choice.runners_up)
        return Token(choice.token, text, 0.0, choice.probability, runners_up, choice.refused)

    def flush(self) -> str:
        text, self._pending = self._text(), []
        return text

    def spell(self, token: int) -> str:
        return self._decoded([token])

    def _text(self) -> str:
        return self._decoded(self._pending)

    def _decoded(self, tokens: list[int]) -> str:
        return self._tokenizer.decode([*self._letter, *tokens], skip_special_tokens=False)[self._skipped :]
