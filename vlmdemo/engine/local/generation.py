"""The loop that generates an answer token by token, and turns the tokens into text. Models of every kind share it."""

import math
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch

from vlmdemo.engine.answer import Finished, Token
from vlmdemo.engine.local.device_errors import Overflow
from vlmdemo.engine.local.sampling import Choice, Sampler
from vlmdemo.families.network import Network

# Feeds a token to the model, yields any steps that this takes, and returns the choice of the next token.
FeedToken = Callable[[int], Generator[Any, None, Choice]]

_REPLACEMENT_CHARACTER = "\ufffd"  # What the bytes of an incomplete character decode to.
_MAX_PENDING_TOKENS = 16  # Tokens are not held back for ever, in case their bytes never make a character.


@torch.inference_mode()
def generate_tokens(
    first_choice: Choice,
    feed_token: FeedToken,
    network: Network,
    sampler: Sampler,
    max_new_tokens: int,
    prompt_tokens: int,
) -> Iterator[Any]:
    """Yield an answer's `Token` events, with the steps of `feed_token` between them, and then `Finished`.

    The answer ends at a stop token, after `max_new_tokens`, or when the context is full. The tokens' times are left
    for `add_solo_times` (in steps.py) to fill in.
    """
    detokenizer = Detokenizer(network.prompter.tokenizer)
    limit = min(max_new_tokens, network.geometry.context - prompt_tokens)
    choice = first_choice
    for count in range(1, limit + 1):
        if math.isnan(choice.probability):
            raise Overflow.in_dtype(network.model.dtype)
        sampler.accept(choice.token)

        is_stop = choice.token in network.prompter.stop_ids
        is_at_limit = count == limit
        text = "" if is_stop else detokenizer.add(choice.token)
        if is_stop or is_at_limit:
            text += detokenizer.flush()
        yield _make_token_event(choice, text, detokenizer)

        if is_stop:
            yield Finished("stop")
            return
        if not is_at_limit:
            choice = yield from feed_token(choice.token)
    yield Finished("length" if limit == max_new_tokens else "context")


class Detokenizer:
    """Turns a stream of tokens into text. A character that spans several tokens is held back until it is whole."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer.backend_tokenizer
        self._pending: list[int] = []
        # SentencePiece drops a text's leading space. So tokens are decoded after a letter, which is then cut off.
        self._lead_ids = self._tokenizer.encode("a", add_special_tokens=False).ids[-1:]
        self._lead_length = len(self._tokenizer.decode(self._lead_ids, skip_special_tokens=False))

    def add(self, token: int) -> str:
        """Take the next token, and return the text that it completes, which may be empty."""
        self._pending.append(token)
        is_incomplete = self.decode(self._pending).endswith(_REPLACEMENT_CHARACTER)
        if is_incomplete and len(self._pending) < _MAX_PENDING_TOKENS:
            return ""
        return self.flush()

    def flush(self) -> str:
        """Return the text of the tokens that are held back, whole or not."""
        text = self.decode(self._pending)
        self._pending = []
        return text

    def decode(self, tokens: list[int]) -> str:
        """Return the text of any tokens. This does not affect the stream."""
        text = self._tokenizer.decode([*self._lead_ids, *tokens], skip_special_tokens=False)
        return text[self._lead_length :]


def _make_token_event(choice: Choice, text: str, detokenizer: Detokenizer) -> Token:
    runners_up = tuple((detokenizer.decode([token]), probability) for token, probability in choice.runners_up)
    return Token(
        id=choice.token,
        text=text,
        seconds=0.0,
        probability=choice.probability,
        runners_up=runners_up,
        refused=choice.refused,
    )
