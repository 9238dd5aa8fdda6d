"""Cache keys, which decide when two pieces of work are the same and who may share them.

A token's key is a hash of that token and of the key before it. So two prompts have the same key at some token only
if they are the same up to there, and the KV cache up to there is the same too.

What one visitor sent must not show in another's statistics, such as the count of reused tokens. So keys include the
visitor. The exception is the examples that are bundled with the app, which are public.
"""

from collections.abc import Sequence
from dataclasses import replace
from hashlib import blake2b

from torch import Tensor

from vlmdemo.core.bundled import hash_example_files
from vlmdemo.families.layout import Visual
from vlmdemo.families.prompt import Prompt
from vlmdemo.families.request import Request
from vlmdemo.media import Media

_KEY_BYTES = 16


def make_visual_key(visual: Visual, visitor: str) -> bytes:
    """Return the key of a visual's features. It covers the content and the layout, but not the layout's notes."""
    owner = None if _is_public(visual.media) else visitor
    layout = replace(visual.layout, notes=())
    return _hash(*visual.media.identity, layout, owner)


def make_token_keys(prompt: Prompt, positions: Tensor, request: Request) -> list[bytes]:
    """Return a key for each token of the prompt. It covers all that the token can see: ids, positions and pixels.

    `positions` is [axes, tokens].
    """
    visual_keys = [make_visual_key(visual, request.visitor) for visual in prompt.visuals]
    visual_starts = [prompt.slots[first_slot] for first_slot in prompt.first_slots]  # Indices in `prompt.ids`.
    visual_key_by_index = dict(zip(visual_starts, visual_keys, strict=True))
    first_private_index = _count_public_tokens(prompt, request)

    key = b""
    if prompt.bidirectional_prefix:
        # The tokens of this prefix see the later ones too, so all of it goes into the very first key.
        key = _hash(prompt.ids[: prompt.bidirectional_prefix], visual_keys)

    keys = []
    token_positions = positions.T.tolist()
    for index, (token, position) in enumerate(zip(prompt.ids, token_positions, strict=True)):
        if index == first_private_index:
            key = _hash(key, request.visitor)
        if index in visual_key_by_index:
            key = _hash(key, visual_key_by_index[index])
        key = make_next_key(key, token, position)
        keys.append(key)
    return keys


def make_next_key(previous_key: bytes, token: int, position: Sequence[int]) -> bytes:
    """Return the key of the token that follows `previous_key`. Its position has a number for each axis."""
    return _hash(previous_key, token, *position)


def _count_public_tokens(prompt: Prompt, request: Request) -> int:
    """Return how many tokens at the prompt's start hold nothing but the chat template and bundled examples."""
    if prompt.system.strip():
        return 0
    leading_media = request.turns[0].leading_media  # Any that follow text are private, like that text.
    if not leading_media or not all(_is_public(media) for media in leading_media):
        return 0

    if prompt.bidirectional_prefix:
        # The prefix can be shared only whole, and it holds every visual of the prompt.
        is_all_public = len(leading_media) == len(prompt.visuals)
        return prompt.bidirectional_prefix if is_all_public else 0
    public_slots = sum(visual.tokens for visual in prompt.visuals[: len(leading_media)])
    last_public_index = prompt.slots[public_slots - 1]
    return last_public_index + 1


def _is_public(media: Media) -> bool:
    return media.digest in hash_example_files()


def _hash(*parts: object) -> bytes:
    return blake2b(repr(parts).encode(), digest_size=_KEY_BYTES).digest()
