"""Keeps an answer to the shape of its fields, by ruling out the tokens that would break it."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from llguidance import LLMatcher, LLTokenizer, hf
from torch import Tensor

from vlmdemo.core.errors import Unable, UserError, first_line
from vlmdemo.core.fields import grammar_of
from vlmdemo.engine.answer import CLOSE_REASONING, OPEN_REASONING
from vlmdemo.engine.local.stand_ins import StandIns, find_endings

_NOT_PLAIN = re.compile(r'["\\\x00-\x1f]')  # what ends a JSON string, or must be escaped in one
_NUMBER_STARTS = [character.encode() for character in "-0123456789"]


class _Vocabulary(NamedTuple):
    guidance: LLTokenizer
    spellings: list[bytes]  # of each token; empty for a special one
    ids: dict[bytes, int]
    string_endings: StandIns
    number_endings: StandIns


class SchemaMask:
    """Reasoning is free, but cannot end the answer. `may_reason`: the model opens its reasoning itself."""

    def __init__(
        self, fields: str, tokenizer: Any, stop_ids: Iterable[int | None], reasoning: bool, may_reason: bool
    ) -> None:
        self._tokenizer, self._stops = tokenizer, sorted(each for each in stop_ids if each is not None)
        self._vocabulary = _read_vocabulary(tokenizer, tuple(self._stops))
        self._matcher = LLMatcher(self._vocabulary.guidance, grammar_of(fields), log_level=0)
        self._in_string = self._in_escape = self._in_number = False
        self._reasoning: list[int] | None = [] if reasoning else None  # its last tokens, while it lasts
        self._opener = tokenizer.encode(OPEN_REASONING, add_special_tokens=False)[0] if may_reason else None
        self._stand_ins = self._vocabulary.string_endings
        self._allowed = self._next()

    def __call__(self, logits: Tensor) -> Tensor:
        if self._allowed is None:
            return logits.index_fill(0, torch.tensor(self._stops, device=logits.device), -torch.inf)
        # A model's head may be wider or narrower than its tokenizer.
        allowed = torch.nn.functional.pad(self._allowed, (0, len(logits) - len(self._allowed)))
        return self._stand_ins.redirect(logits, allowed).masked_fill(allowed.to(logits.device) == 0, -torch.inf)

    def refused_text(self, token: int) -> str:
        """Return the token's text if it would only lengthen the current string and yet is ruled out, else nothing."""
        if not self._in_string or self._allowed is None or token >= len(self._vocabulary.spellings):
            return ""
        text = self._vocabulary.spellings[token].decode(errors="replace")
        return "" if self._allowed[token] or text.isspace() or _NOT_PLAIN.search(text) else text

    def accept(self, token: int) -> None:
        if self._reasoning is not None:
            self._reasoning = [*self._reasoning[-len(CLOSE_REASONING) :], token]
            if CLOSE_REASONING in self._tokenizer.decode(self._reasoning):
                self._reasoning = None
        elif token == self._opener:
            self._reasoning = []
        elif token not in self._stops:
            self._matcher.consume_token(token)
            self._track_value(self._vocabulary.spellings[token])
        self._opener = None
        self._allowed = self._next()

    def _track_value(self, spelling: bytes) -> None:
        """Keep track of whether the JSON so far ends inside a string or a number."""
        for character in map(chr, spelling):
            if character == '"' and not self._in_escape:
                self._in_string = not self._in_string
            self._in_escape = character == "\\" and not self._in_escape
            self._in_number = character.isdecimal() and not self._in_string

    def _next(self) -> Tensor | None:
        if self._reasoning is not None:
            return None
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        if self._matcher.is_error():
            cause = self._matcher.get_error().splitlines()[0]
            raise UserError(f"The answer cannot be held to the schema ({cause}). Make the schema simpler.")
        if self._opener is not None:
            allowed[self._opener] = 1
        self._stand_ins = self._vocabulary.number_endings if self._in_number else self._vocabulary.string_endings
        if not self._in_string:
            self._rule_out_lone_space(allowed)
        return allowed

    def _rule_out_lone_space(self, allowed: Tensor) -> None:
        """Redirect a lone space to the opening quote, where the next value may be a string but not a number.

        A model writes that space before a number. Denied its digits, it would open the string with a stray `",`.
        """
        ids = self._vocabulary.ids
        space, opening_quote = ids.get(b" "), ids.get(b' "')
        if space is None or opening_quote is None or not (allowed[space] and allowed[opening_quote]):
            return
        number_starts = (ids[start] for start in _NUMBER_STARTS if start in ids)
        if not any(self._matcher.validate_tokens([space, start]) == 2 for start in number_starts):
            allowed[space] = 0
            self._stand_ins = StandIns({space: [opening_quote]})


@lru_cache(maxsize=4)
def _read_vocabulary(tokenizer: Any, stops: tuple[int, ...]) -> _Vocabulary:
    try:
        guidance = hf.from_tokenizer(tokenizer, eos_token=list(stops))
    except ValueError as error:
        raise Unable(f"This model's tokenizer cannot be held to fields ({first_line(error)}).") from error
    spellings = [
        b"" if guidance.is_special_token(token) else guidance.decode_bytes([token])
        for token in range(guidance.vocab_size)
    ]
    # Where a vocabulary spells a byte twice, the later token is the ordinary one and the earlier a fallback.
    ids = {spelling: token for token, spelling in enumerate(spellings) if spelling}
    return _Vocabulary(guidance, spellings, ids, *find_endings(ids))
