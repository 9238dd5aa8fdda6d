"""When two pieces of work are the same, and who may share them.

What one visitor sent must not show in another's figures, so keys include the visitor. Bundled examples are common.
"""

from collections.abc import Sequence
from dataclasses import replace
from hashlib import blake2b

from torch import Tensor

from vlmdemo.core.bundled import bundled_digests
from vlmdemo.families.layout import Visual
from vlmdemo.families.prompt import Prompt
from vlmdemo.families.request import Request


def visual_key(visual: Visual, visitor: str) -> bytes:
    media = visual.media
    owner = None if media.digest in bundled_digests() else visitor
    return _digest(*media.identity, replace(visual.layout, notes=()), owner)


def token_keys(prompt: Prompt, positions: Tensor, request: Request) -> list[bytes]:
    """Each stands for its token and all that the token can see: ids, positions and pixels."""
    visuals = [visual_key(visual, request.visitor) for visual in prompt.visuals]
    pixels = {prompt.slots[first]: key for first, key in zip(prompt.first_slots, visuals, strict=True)}
    # Where early tokens see later ones, all of those are part of the very first key.
    key = _digest(prompt.ids[: prompt.bidirectional_prefix], visuals) if prompt.bidirectional_prefix else b""
    keys, common = [], _common_tokens(prompt, request)
    for at, (token, position) in enumerate(zip(prompt.ids, positions.T.tolist(), strict=True)):
        if at == common:
            key = _digest(key, request.visitor)
        if at in pixels:
            key = _digest(key, pixels[at])
        key = next_key(key, token, position)
        keys.append(key)
    return keys


def next_key(key: bytes, token: int, position: Sequence[int]) -> bytes:
    return _digest(key, token, *position)


def _common_tokens(prompt: Prompt, request: Request) -> int:
    """How much of the prompt holds nothing but the template and bundled examples."""
    opening = request.turns[0].leading_media  # Any that follow text are private, like that text.
    if prompt.system.strip() or not opening or any(item.digest not in bundled_digests() for item in opening):
        return 0
    if prompt.bidirectional_prefix:
        return prompt.bidirectional_prefix if len(opening) == len(prompt.visuals) else 0
    return prompt.slots[sum(visual.tokens for visual in prompt.visuals[: len(opening)]) - 1] + 1


def _digest(*parts: object) -> bytes:
    return blake2b(repr(parts).encode(), digest_size=16).digest()
