"""The loop from one token to the next, for a model of any kind."""

import math
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch

from vlmdemo.engine.answer import Finished, Token
from vlmdemo.engine.local.device_errors import Overflow
from vlmdemo.engine.local.sampling import Choice, Sampler
from vlmdemo.families.network import Network

# Feeds a token to the model, yielding any steps that this takes, and returns the next choice.
Advance = Callable[[int], Generator[Any, None, Choice]]


@torch.inference_mode()
def answer_from(
    choice: Choice, advance: Advance, network: Network, sampler: Sampler, wanted: int, prompt_tokens: int
) -> Iterator[Any]:
    """At most `wanted` tokens, and no more than the context has room for. They have no times yet."""
    stream, limit = Detokenizer(network.prompter.tokenizer), min(wanted, network.geometry.context - prompt_tokens)
    for count in range(1, limit + 1):
        if math.isnan(choice.probability):
            raise Overflow.in_dtype(network.model.dtype)
        sampler.accept(choice.token)
        ends = choice.token in network.prompter.stop_ids
        yield stream.token(choice, ends, count == limit)
        if ends:
            yield Finished("stop")
            return
        if count < limit:
            choice = yield from advance(choice.token)
    yield Finished("length" if limit == wanted else "context")


class Detokenizer:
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
