"""Tokenizing in which what a user or a model wrote stays text, even where it spells a special token."""

import re
from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer

# A Unicode noncharacter. Put inside a special string, it hides it from the template and from the token matcher.
_BREAK = "\ufdd0"


class SafeTokenizer:
    def __init__(self, tokenizer: Any, template: str, markers: Iterable[str]) -> None:
        added = tokenizer.added_tokens_decoder
        self._added: dict[str, int] = {token.content: id for id, token in added.items()}
        self._added_pattern = _any_of(self._added)
        control = [
            token.content
            for token in added.values()
            if token.special or (token.content in template and not token.content.isspace())
        ]
        self._control_start = re.compile(f"(?={_any_of([*control, *markers]).pattern}).")  # they may overlap
        backend = tokenizer.backend_tokenizer
        self._text_only = Tokenizer(backend.model)  # the same vocabulary, without the added tokens
        self._text_only.normalizer, self._text_only.pre_tokenizer = backend.normalizer, backend.pre_tokenizer

    def ids_of(self, tokens: Iterable[str]) -> set[int]:
        return {self._added[token] for token in tokens if token in self._added}

    def escape_special(self, text: str) -> str:
        """Mark text so that `encode` spells out any special string in it."""
        text = text.encode(errors="replace").decode()  # a lone surrogate would make the tokenizer raise
        return self._control_start.sub(lambda match: match[0] + _BREAK, text)

    def escape_for_server(self, text: str) -> str:
        """For another's tokenizer, which knows no such mark: special strings are broken by a zero-width space."""
        return self.escape_special(text).replace(_BREAK, "\u200b")

    def encode(self, text: str) -> list[int]:
        ids = []
        for at, piece in enumerate(self._added_pattern.split(text)):
            if at % 2:
                ids.append(self._added[piece])
            elif piece:
                ids += self._text_only.encode(piece.replace(_BREAK, "")).ids
        return ids


def _any_of(strings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("(" + "|".join(map(re.escape, sorted(strings, key=len, reverse=True))) + ")")


def unescape(text: str) -> str:
    return text.replace(_BREAK, "")
