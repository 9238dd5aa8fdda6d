"""Holds an answer's first token to a few given words, so that its probabilities weigh those against each other."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class FirstWordsMask:
    """A sampler's mask for an answer of one token. It has the methods of a `SchemaMask`."""

    def __init__(self, words: Sequence[str], tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        allowed_tokens = set()
        for word in words:
            for spelling in (word, word.capitalize(), f" {word}", f" {word.capitalize()}"):
                tokens = tokenizer.encode(spelling, add_special_tokens=False)
                # A token that is only a space would begin any of the words, so the next one stands for this word.
                visible_tokens = [token for token in tokens if tokenizer.decode([token]).strip()]
                allowed_tokens.update(visible_tokens[:1])
        self._allowed_tokens = sorted(allowed_tokens)

    def __call__(self, logits: Tensor) -> Tensor:
        """Return the logits, [vocabulary], with every other token ruled out."""
        allowed_tokens = torch.tensor(self._allowed_tokens, device=logits.device)
        return torch.full_like(logits, -torch.inf).index_copy_(0, allowed_tokens, logits[allowed_tokens])

    def accept(self, token: int) -> None:
        """Take the chosen token. Nothing depends on it, since no other follows."""

    def find_refused_text(self, favourite: int) -> str:
        """Return the text of the token that the model would have chosen freely, if that is not an allowed one."""
        return "" if favourite in self._allowed_tokens else self._tokenizer.decode([favourite])
