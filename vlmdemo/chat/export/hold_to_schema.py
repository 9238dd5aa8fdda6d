"""The logits processor with which a transformers script holds an answer to its fields.

Everything below the imports is copied into the script, so this must import nothing from vlmdemo. It is the short form
of `engine/local/mask.py`, and a test checks that the two give the same logits.
"""

import re
from typing import Any

import llguidance.hf
import torch


class HoldToSchema:
    """Rules out the tokens that would break a grammar. Reasoning before the JSON is left free."""

    def __init__(self, grammar: str, tokenizer: Any, stop_ids: list[int], reasoning: str = "none") -> None:
        """`reasoning` is "open" if the prompt has begun it, and "allowed" if the first token may."""
        vocabulary = llguidance.hf.from_tokenizer(tokenizer, eos_token=stop_ids)
        self.matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
        self.tokenizer = tokenizer
        self.stop_ids = stop_ids
        tokens = [token for token in range(vocabulary.vocab_size) if not vocabulary.is_special_token(token)]
        self.spellings = {token: vocabulary.decode_bytes([token]) for token in tokens}
        self.ids = {spelling: token for token, spelling in self.spellings.items() if spelling}
        self.string_ends = self.find_stand_ins(rb'"[\s,\]}]', [])
        self.number_ends = self.find_stand_ins(rb"\A\s*(?:[,\]}]|\Z)", [b"}", b"]", b","])
        self.opener = tokenizer.encode("<think>", add_special_tokens=False)[0] if reasoning == "allowed" else None
        self.thoughts: list[int] | None = [] if reasoning == "open" else None
        self.json = b""
        self.has_begun = False

    def find_stand_ins(self, pattern: bytes, others: list[bytes]) -> dict[int, list[int]]:
        """Return a map from each token that ends a value to the tokens that may end it instead."""
        stand_ins = {}
        for spelling, token in self.ids.items():
            if re.search(pattern, spelling):
                prefixes = [spelling[:length] for length in range(len(spelling) - 1, 0, -1)]
                stand_ins[token] = [self.ids[other] for other in prefixes + others if other in self.ids]
        return stand_ins

    def accept(self, token: int) -> None:
        if self.thoughts is not None:
            self.thoughts.append(token)
            if "</think>" in self.tokenizer.decode(self.thoughts[-9:]):
                self.thoughts = None
        elif token == self.opener:
            self.thoughts = []
        else:
            self.matcher.consume_token(token)
            self.json += self.spellings.get(token, b"")
        self.opener = None

    def is_space_misleading(self, allowed: bytearray) -> bool:
        """Tell whether a string may come next but no number, with which a lone space would begin."""
        space, quote = self.ids.get(b" "), self.ids.get(b' "')
        if space is None or quote is None or not allowed[space] or not allowed[quote]:
            return False
        starts = [self.ids[bytes([byte])] for byte in b"-0123456789" if bytes([byte]) in self.ids]
        return all(self.matcher.validate_tokens([space, start]) < 2 for start in starts)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self.has_begun:
            self.accept(int(input_ids[0, -1]))
        self.has_begun = True
        logits = scores[0].to("cpu", copy=True)
        if self.thoughts is not None:
            logits[self.stop_ids] = -torch.inf
            return logits[None].to(scores.device)

        allowed = bytearray(self.matcher.compute_logit_bias()).ljust(len(logits), b"\0")
        if self.matcher.is_error():
            raise ValueError(self.matcher.get_error())
        if self.opener is not None:
            allowed[self.opener] = 1
        in_string = re.sub(rb"\\.", b"", self.json).count(b'"') % 2 == 1
        in_number = self.json[-1:].isdigit() and not in_string
        stand_ins = self.number_ends if in_number else self.string_ends
        if not in_string and self.is_space_misleading(allowed):
            allowed[self.ids[b" "]] = 0
            stand_ins = {self.ids[b" "]: [self.ids[b' "']]}
        # A forbidden token that would end a value gives its probability to a stand-in, or the value would run on.
        for token, candidates in stand_ins.items():
            stand_in = next((other for other in candidates if allowed[other]), None)
            if stand_in is not None and not allowed[token] and max(token, *candidates) < len(logits):
                logits[stand_in] = torch.logaddexp(logits[stand_in], logits[token])
        logits[torch.frombuffer(allowed, dtype=torch.uint8)[: len(logits)] == 0] = -torch.inf
        return logits[None].to(scores.device)
