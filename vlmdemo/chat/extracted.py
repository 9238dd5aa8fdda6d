"""The fields of an answer that was given some, each with how sure the model was."""

import re
from itertools import accumulate, chain, repeat
from typing import Any, NamedTuple

from vlmdemo.answer import Answer
from vlmdemo.fields import leaves, object_in, shown

_PART = re.compile(r'"(?P<string>(?:\\.|[^"\\])*)"(?P<key>\s*:)?|[-\d][\d.eE+-]*|true|false|null|\[\s*\]|\{\s*\}')


class Field(NamedTuple):
    name: str
    value: str
    confidence: float | None  # the probability of its least likely token. A server tells none.


def data_of(answer: Answer) -> Any:
    """The object, or None. That of an answer which was cut is closed where it ends."""
    return object_in(answer.text) if answer.started and answer.started.options.fields else None


def fields_of(answer: Answer) -> list[Field]:
    if not (data := data_of(answer)):
        return []
    raw = "".join(token.text for token in answer.tokens)
    ends = list(accumulate(len(token.text) for token in answer.tokens))

    def confidence(part: re.Match[str]) -> float | None:
        start, end = part.span("string") if part["string"] else part.span()
        # A token with no text holds the first bytes of the character that follows it.
        within = (
            token.probability
            for token, at in zip(answer.tokens, ends, strict=True)
            if token.id is not None and at - len(token.text) < end and at + (not token.text) > start
        )
        return min(within, default=None)

    values = (confidence(part) for part in _PART.finditer(raw, raw.rfind(answer.text)) if not part["key"])
    pairs = zip(leaves(data), chain(values, repeat(None)), strict=False)
    return [Field(name, shown(value), sure) for (name, value), sure in pairs]
