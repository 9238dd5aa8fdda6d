"""Tokenize a prompt so that what a user or a model wrote stays text, even where it spells a special token.

A message's text is *escaped* before it goes into the chat template: an invisible mark is put inside each special
string. The template and the token matcher then pass over it, and the mark is removed as the text is tokenized.
"""

import re
from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer

_ESCAPE_MARK = "\ufdd0"  # A Unicode noncharacter, which has no meaning in real text.
_ZERO_WIDTH_SPACE = "\u200b"


class SafeTokenizer:
    """Wraps a transformers tokenizer, so that escaped special strings are tokenized as ordinary text."""

    def __init__(self, tokenizer: Any, template: str, reserved_strings: Iterable[str]) -> None:
        """`reserved_strings` are escaped in addition to the special tokens and the tokens that the template writes."""
        added_tokens = tokenizer.added_tokens_decoder
        self._added_ids: dict[str, int] = {token.content: token_id for token_id, token in added_tokens.items()}
        self._added_pattern = _compile_any_of(self._added_ids)

        control_tokens = [token.content for token in added_tokens.values() if _is_control_token(token, template)]
        special_pattern = _compile_any_of([*control_tokens, *reserved_strings])
        # This matches only the first character of a special string, since two of them may overlap.
        self._special_start = re.compile(f"(?={special_pattern.pattern}).")

        backend = tokenizer.backend_tokenizer
        self._text_tokenizer = Tokenizer(backend.model)  # It has the same vocabulary, but no added tokens.
        self._text_tokenizer.normalizer = backend.normalizer
        self._text_tokenizer.pre_tokenizer = backend.pre_tokenizer

    def find_ids(self, tokens: Iterable[str]) -> set[int]:
        """Return the ids of those of the tokens that are among the tokenizer's added tokens."""
        return {self._added_ids[token] for token in tokens if token in self._added_ids}

    def escape_special(self, text: str) -> str:
        """Return the text, marked so that `encode` spells out any special string in it."""
        text = text.encode(errors="replace").decode()  # A lone surrogate would make the tokenizer raise.
        return self._special_start.sub(lambda match: match[0] + _ESCAPE_MARK, text)

    def escape_for_other_tokenizer(self, text: str) -> str:
        """Escape text for a tokenizer that does not know our mark, by a zero-width space in each special string."""
        return self.escape_special(text).replace(_ESCAPE_MARK, _ZERO_WIDTH_SPACE)

    def encode(self, text: str) -> list[int]:
        """Return the token ids of a prompt. Only special strings that were not escaped become special tokens."""
        ids = []
        # Splitting on a pattern with one group gives ordinary text and added tokens by turns.
        for index, piece in enumerate(self._added_pattern.split(text)):
            is_added_token = index % 2 == 1
            if is_added_token:
                ids.append(self._added_ids[piece])
            elif piece:
                ids += self._text_tokenizer.encode(unescape(piece)).ids
        return ids


def unescape(text: str) -> str:
    """Undo `SafeTokenizer.escape_special`."""
    return text.replace(_ESCAPE_MARK, "")


def _is_control_token(token: Any, template: str) -> bool:
    """Return whether an added token structures a prompt. Some that a template writes are not flagged as special."""
    return token.special or (token.content in template and not token.content.isspace())


def _compile_any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern with one group, which matches any of the strings and prefers the longest."""
    longest_first = sorted(strings, key=len, reverse=True)
    return re.compile("(" + "|".join(re.escape(string) for string in longest_first) + ")")
