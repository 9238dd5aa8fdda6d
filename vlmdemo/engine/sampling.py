"""Logits to a token, and tokens to text."""

import secrets
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import TopPLogitsWarper

from vlmdemo.conversation import Options
from vlmdemo.errors import UserError

_RUNNERS_UP = 4


class Overflow(UserError):
    pass


class Sampler:
    def __init__(self, options: Options) -> None:
        self._temperature, self._top_p = options.temperature, TopPLogitsWarper(options.top_p)
        self.seed = None
        if options.temperature:
            self.seed = secrets.randbelow(10**9) if options.seed is None else options.seed
            self._generator = torch.Generator().manual_seed(self.seed)  # its own, on the CPU whatever the device

    def __call__(self, logits: Tensor) -> int:
        best, token = logits.max(dim=-1)
        if not best.isfinite():
            raise Overflow(f"The model overflowed in {logits.dtype}. Set VLMDEMO_DTYPE=float32 and start again.")
        if not self._temperature:
            return int(token)
        scaled = self._top_p(None, (logits - best)[None].cpu().double() / self._temperature)
        return int(torch.multinomial(scaled.softmax(-1), 1, generator=self._generator))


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
