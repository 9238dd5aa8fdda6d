"""Constrained decoding: keeps an answer to the JSON schema of its fields, by ruling out tokens that would break it.

The library llguidance says which tokens the schema allows next. A token's *spelling* is the bytes that it stands for.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from llguidance import LLMatcher, LLTokenizer, hf
from torch import Tensor

from vlmdemo.core.errors import ModelUnable, UserError, first_line
from vlmdemo.core.fields import build_grammar
from vlmdemo.engine.local.stand_ins import StandIns, find_number_stand_ins, find_string_stand_ins
from vlmdemo.engine.reasoning import CLOSE_REASONING, OPEN_REASONING

_SPECIAL_IN_STRING = re.compile(r'["\\\x00-\x1f]')  # What ends a JSON string, or must be escaped in one.
_NUMBER_STARTS = [character.encode() for character in "-0123456789"]


class _Vocabulary(NamedTuple):
    """What a mask needs to know about a tokenizer."""

    guidance_tokenizer: LLTokenizer
    spellings: list[bytes]  # By token id. A special token's is empty.
    ids_by_spelling: dict[bytes, int]
    string_stand_ins: StandIns
    number_stand_ins: StandIns


class SchemaMask:
    """Masks the logits of one answer. Call it with the logits, and then `accept` the token that was chosen.

    The model may reason before its JSON. The reasoning is not constrained, except that it cannot end the answer.
    """

    def __init__(
        self,
        fields: str,
        tokenizer: Any,
        stop_ids: Iterable[int | None],
        starts_in_reasoning: bool,
        can_open_reasoning: bool,
    ) -> None:
        """`starts_in_reasoning` says that the prompt has opened a reasoning block already.

        `can_open_reasoning` lets the answer's first token open one instead of the JSON.
        """
        self._tokenizer = tokenizer
        self._stop_ids = sorted(token for token in stop_ids if token is not None)
        self._vocabulary = _read_vocabulary(tokenizer, tuple(self._stop_ids))
        self._matcher = LLMatcher(self._vocabulary.guidance_tokenizer, build_grammar(fields), log_level=0)

        self._in_reasoning = starts_in_reasoning
        self._reasoning_tail: list[int] = []  # Its last tokens, in which to look for the closing tag.
        self._reasoning_opener: int | None = None  # The token that may open it. It is None after the first token.
        if can_open_reasoning:
            self._reasoning_opener = tokenizer.encode(OPEN_REASONING, add_special_tokens=False)[0]

        # Where the JSON so far ends.
        self._in_string = False
        self._in_escape = False
        self._in_number = False

        # The rules for the next token.
        self._allowed: Tensor | None = None  # [vocabulary], and 0 where a token is forbidden. It is None in reasoning.
        self._stand_ins = self._vocabulary.string_stand_ins
        self._update_rules()

    def __call__(self, logits: Tensor) -> Tensor:
        """Return the logits, [vocabulary], with minus infinity for each token that may not come next."""
        if self._allowed is None:
            stop_ids = torch.tensor(self._stop_ids, device=logits.device)
            return logits.index_fill(0, stop_ids, -torch.inf)
        # A model may have more or fewer logits than its tokenizer has tokens. `pad` truncates if the count is negative.
        allowed = torch.nn.functional.pad(self._allowed, (0, len(logits) - len(self._allowed)))
        logits = self._stand_ins.redirect(logits, allowed)
        is_forbidden = allowed.to(logits.device) == 0
        return logits.masked_fill(is_forbidden, -torch.inf)

    def find_refused_text(self, token: int) -> str:
        """Return the token's text if it would only lengthen the current string and yet is forbidden, or else ""."""
        if not self._in_string or self._allowed is None:
            return ""
        if token >= len(self._vocabulary.spellings) or self._allowed[token]:
            return ""
        text = self._vocabulary.spellings[token].decode(errors="replace")
        if text.isspace() or _SPECIAL_IN_STRING.search(text):
            return ""
        return text

    def accept(self, token: int) -> None:
        """Record that this token is part of the answer, and work out which may follow it."""
        if self._in_reasoning:
            self._track_reasoning(token)
        elif token == self._reasoning_opener:
            self._in_reasoning = True
        elif token not in self._stop_ids:
            self._matcher.consume_token(token)
            self._track_json(self._vocabulary.spellings[token])
        self._reasoning_opener = None
        self._update_rules()

    def _track_reasoning(self, token: int) -> None:
        """End the reasoning if this token completes its closing tag."""
        max_tag_tokens = len(CLOSE_REASONING)  # At worst, each of its characters is a token.
        self._reasoning_tail = [*self._reasoning_tail[-max_tag_tokens:], token]
        if CLOSE_REASONING in self._tokenizer.decode(self._reasoning_tail):
            self._in_reasoning = False

    def _track_json(self, spelling: bytes) -> None:
        """Keep track of whether the JSON so far ends inside a string or a number."""
        for byte in spelling:
            character = chr(byte)
            if character == '"' and not self._in_escape:
                self._in_string = not self._in_string
            self._in_escape = character == "\\" and not self._in_escape
            self._in_number = character.isdecimal() and not self._in_string

    def _update_rules(self) -> None:
        """Work out which tokens may come next, and which stand in for forbidden ones."""
        if self._in_reasoning:
            self._allowed = None
            return

        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        if self._matcher.is_error():
            cause = self._matcher.get_error().splitlines()[0]
            raise UserError(f"The answer cannot be held to the schema ({cause}). Make the schema simpler.")
        if self._reasoning_opener is not None:
            allowed[self._reasoning_opener] = 1
        self._allowed = allowed

        if self._in_number:
            self._stand_ins = self._vocabulary.number_stand_ins
        else:
            self._stand_ins = self._vocabulary.string_stand_ins
        if not self._in_string:
            self._redirect_lone_space(allowed)

    def _redirect_lone_space(self, allowed: Tensor) -> None:
        """Where the next value may be a string but not a number, forbid a lone space, and make ` "` its stand-in.

        A model that means to write a number begins with that space. With the digits forbidden, it would then pick a
        token such as `",`, and the string would begin with a comma. After ` "`, it writes the number as text.
        """
        ids = self._vocabulary.ids_by_spelling
        space = ids.get(b" ")
        opening_quote = ids.get(b' "')
        if space is None or opening_quote is None:
            return
        if not allowed[space] or not allowed[opening_quote]:
            return
        number_starts = [ids[spelling] for spelling in _NUMBER_STARTS if spelling in ids]
        if any(self._can_follow([space, start]) for start in number_starts):
            return
        allowed[space] = 0
        self._stand_ins = StandIns({space: [opening_quote]})

    def _can_follow(self, tokens: list[int]) -> bool:
        """Return whether the schema allows all of these tokens next, in order."""
        return self._matcher.validate_tokens(tokens) == len(tokens)


@lru_cache(maxsize=4)
def _read_vocabulary(tokenizer: Any, stop_ids: tuple[int, ...]) -> _Vocabulary:
    try:
        guidance_tokenizer = hf.from_tokenizer(tokenizer, eos_token=list(stop_ids))
    except ValueError as error:
        raise ModelUnable(f"This model's tokenizer cannot be held to fields ({first_line(error)}).") from error
    spellings = [
        b"" if guidance_tokenizer.is_special_token(token) else guidance_tokenizer.decode_bytes([token])
        for token in range(guidance_tokenizer.vocab_size)
    ]
    # Where a vocabulary spells a byte twice, the later token wins. It is the ordinary one, and the earlier a fallback.
    ids_by_spelling = {spelling: token for token, spelling in enumerate(spellings) if spelling}
    return _Vocabulary(
        guidance_tokenizer=guidance_tokenizer,
        spellings=spellings,
        ids_by_spelling=ids_by_spelling,
        string_stand_ins=find_string_stand_ins(ids_by_spelling),
        number_stand_ins=find_number_stand_ins(ids_by_spelling),
    )
