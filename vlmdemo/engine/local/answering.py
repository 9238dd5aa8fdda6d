"""The loop from one token to the next, for a model of any kind."""

import math
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch

from vlmdemo.engine.answer import Finished
from vlmdemo.engine.local.device_errors import Overflow
from vlmdemo.engine.local.sampling import Choice, Sampler, TextStream
from vlmdemo.families.network import Network

# Feeds a token to the model, yielding any steps that this takes, and returns the next choice.
Advance = Callable[[int], Generator[Any, None, Choice]]


@torch.inference_mode()
def answer_from(
    choice: Choice, advance: Advance, network: Network, sampler: Sampler, wanted: int, prompt_tokens: int
) -> Iterator[Any]:
    """At most `wanted` tokens, and no more than the context has room for. They have no times yet."""
    stream, limit = TextStream(network.prompter.tokenizer), min(wanted, network.geometry.context - prompt_tokens)
    for count in range(1, limit + 1):
        if math.isnan(choice.probability):
            raise Overflow.of(network.model.dtype)
        sampler.accept(choice.token)
        ends = choice.token in network.prompter.stop_ids
        yield stream.token(choice, ends, count == limit)
        if ends:
            yield Finished("stop")
            return
        if count < limit:
            choice = yield from advance(choice.token)
    yield Finished("length" if limit == wanted else "context")
