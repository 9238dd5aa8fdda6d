"""Chooses the next token from a model's logits.

All the work happens on the logits' own device. Whenever the host reads a tensor from a GPU it has to wait for it, so
that is done only once for a whole batch, in `choose_tokens`.
"""

import random
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from vlmdemo.core.options import Options
from vlmdemo.engine.defaults import choose_seed

if TYPE_CHECKING:
    from vlmdemo.engine.local.first_words import FirstWordsMask
    from vlmdemo.engine.local.mask import SchemaMask

_MAX_RUNNERS_UP = 4
_MIN_TEMPERATURE = 1e-30  # A lower one would round to 0 in float32.


class Choice(NamedTuple):
    """A chosen token, and what else the model considered."""

    token: int
    probability: float  # It is NaN if the model overflowed.
    runners_up: list[tuple[int, float]]  # The likeliest other tokens, each with its probability.
    refused: str = ""  # The text with which the model would have gone on in a string, if the schema forbade it.


class Sampler:
    """Picks the tokens of one answer. Call it with the logits, and then `accept` the token that it picked.

    Each token uses up exactly one random number, so an answer that is resumed from `answer_prefix` comes out the same.
    """

    def __init__(
        self, options: Options, answer_prefix: Sequence[int] = (), mask: "SchemaMask | FirstWordsMask | None" = None
    ) -> None:
        self.seed = choose_seed(options)
        self.mask = mask  # `choose_tokens` applies it to the logits.
        self._sampling = options.sampling
        self._answer_prefix = answer_prefix
        self._penalties: Tensor | None = None  # [vocabulary]. It is made at the first call, on the logits' device.
        self._random = random.Random(self.seed)
        self._random_number = self._random.random()  # The one for the next token.
        for token in answer_prefix:
            self.accept(token)

    def __call__(self, logits: Tensor) -> Tensor:
        """Return the token for logits of shape [vocabulary], as a tensor of shape [1].

        Until `accept` is called, the same logits give the same token, so a decode step that failed can be repeated.
        """
        if self._sampling.presence_penalty:
            logits = self._apply_presence_penalty(logits)
        best_logit, best_token = logits.max(dim=-1, keepdim=True)
        if not self._sampling.temperature:
            return best_token
        return self._draw(logits.float() - best_logit)

    def accept(self, token: int) -> None:
        """Record that this token is part of the answer, and move on to the next."""
        self._random_number = self._random.random()
        if self.mask is not None:
            self.mask.accept(token)
        if self._penalties is not None:
            self._penalties[token].fill_(self._sampling.presence_penalty)

    def _apply_presence_penalty(self, logits: Tensor) -> Tensor:
        """Lower the logit of every token that the answer holds already."""
        if self._penalties is None:
            self._penalties = torch.zeros_like(logits, dtype=torch.float32)
            self._penalties[list(self._answer_prefix)] = self._sampling.presence_penalty
        return logits - self._penalties

    def _draw(self, logits: Tensor) -> Tensor:
        """Draw a token with the temperature, top-k and top-p, from logits whose maximum is 0."""
        sampling = self._sampling
        sorted_tokens = None
        if sampling.top_k or sampling.top_p < 1:
            # Top-p needs the candidates in descending order, so without top-k the whole vocabulary is sorted.
            candidate_count = min(sampling.top_k or len(logits), len(logits))
            logits, sorted_tokens = logits.topk(candidate_count)

        temperature = max(sampling.temperature, _MIN_TEMPERATURE)
        probabilities = (logits / temperature).softmax(-1)
        cumulative = probabilities.cumsum(-1)
        if sampling.top_p < 1:
            # Top-p keeps the tokens up to the one that brings the total to p, so the draw is within their total.
            is_cut_off = cumulative - probabilities >= sampling.top_p
            kept_total = cumulative.masked_fill(is_cut_off, 0).max()
        else:
            kept_total = cumulative[-1]

        threshold = kept_total.view(1) * (1 - self._random_number)
        index = torch.searchsorted(cumulative, threshold)
        index.clamp_(max=len(cumulative) - 1)  # With NaNs, the search ends past the last token.
        return index if sorted_tokens is None else sorted_tokens[index]


def choose_tokens(logits: Tensor, samplers: Sequence[Sampler]) -> list[Choice]:
    """Return the choice for each row of `logits`, [rows, vocabulary], made by that row's sampler."""
    unmasked_favourites = None  # Each row's likeliest token before its schema mask is applied.
    if any(sampler.mask is not None for sampler in samplers):
        unmasked_favourites = logits.argmax(dim=1, keepdim=True)
        logits = _apply_masks(logits, samplers)

    tokens = torch.stack([sampler(row) for sampler, row in zip(samplers, logits, strict=True)])  # [rows, 1]
    if unmasked_favourites is None:
        unmasked_favourites = tokens  # A placeholder: this column is read only for rows with a mask.
    probabilities = logits.softmax(-1, dtype=torch.float32)
    top_count = min(_MAX_RUNNERS_UP + 1, logits.shape[1])  # One more, since the chosen token may be among them.
    top_probabilities, top_tokens = probabilities.topk(top_count)

    # Everything goes into one table of floats, so that a single copy brings it to the host.
    columns = [tokens, unmasked_favourites, probabilities.gather(1, tokens), top_tokens, top_probabilities]
    table = torch.cat(columns, dim=1).tolist()
    return [_read_choice(row, top_count, sampler) for row, sampler in zip(table, samplers, strict=True)]


def _apply_masks(logits: Tensor, samplers: Sequence[Sampler]) -> Tensor:
    rows = []
    for sampler, row in zip(samplers, logits, strict=True):
        rows.append(row if sampler.mask is None else sampler.mask(row))
    return torch.stack(rows)


def _read_choice(row: list[float], top_count: int, sampler: Sampler) -> Choice:
    """Unpack one row of the table that `choose_tokens` makes."""
    token, unmasked_favourite, probability, *top = row
    runners_up = []
    for other_token, other_probability in zip(top[:top_count], top[top_count:], strict=True):
        if other_token != token and other_probability != 0:
            runners_up.append((int(other_token), other_probability))
    refused = "" if sampler.mask is None else sampler.mask.find_refused_text(int(unmasked_favourite))
    return Choice(int(token), probability, runners_up[:_MAX_RUNNERS_UP], refused)
