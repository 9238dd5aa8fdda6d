"""Estimated layouts for hosted models, from the rules for image tokens that their makers publish.

The rules are those for a request that sets no level of detail, as ours do not.

These are the sources. OpenAI's size limits for GPT-4.1 nano, GPT-5 mini and nano and o4-mini are from an earlier
edition.

- https://developers.openai.com/api/docs/guides/images-vision
- https://platform.claude.com/docs/en/build-with-claude/vision
- https://ai.google.dev/gemini-api/docs/image-understanding
- https://ai.google.dev/gemini-api/docs/media-resolution
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

from vlmdemo.core.notes import Note
from vlmdemo.core.units import format_money, plural
from vlmdemo.families.layout import Layout
from vlmdemo.families.other.layout import (
    DEFAULT_SENT_PIXELS,
    TOKEN_SIDE,
    UnknownGeometry,
    find_longest_side,
    shrink_to_area,
)
from vlmdemo.media import Size

TOKENS_PER_PRICE = 1e6  # Prices are for a million tokens.


class TokenRule(ABC):
    """How a maker's server shrinks a picture, and what it charges for it."""

    maker: ClassVar[str]

    @property
    def limits_size(self) -> bool:
        """Whether the rule says from which size on more pixels are of no use."""
        return True

    def shrink(self, size: Size) -> Size:
        """Return the size to which the server would shrink a picture."""
        return size

    @abstractmethod
    def count_tokens(self, size: Size) -> int:
        """Return the tokens of a picture that the server does not have to shrink."""


@dataclass(frozen=True)
class _OpenAITiles(TokenRule):
    base_tokens: int
    tile_tokens: int

    maker = "OpenAI"

    def shrink(self, size: Size) -> Size:
        size = _shrink_long_side(size, 2048)
        short_side = min(size)
        if short_side <= 768:
            return size
        return size[0] * 768 // short_side, size[1] * 768 // short_side

    def count_tokens(self, size: Size) -> int:
        return self.base_tokens + self.tile_tokens * _count_squares(size, 512)


@dataclass(frozen=True)
class _OpenAIPatches(TokenRule):
    multiplier: float
    max_side: int
    max_patches: int | None  # None if the server shrinks nothing to save patches.

    maker = "OpenAI"

    @property
    def limits_size(self) -> bool:
        return self.max_patches is not None

    def shrink(self, size: Size) -> Size:
        size = _shrink_long_side(size, self.max_side)
        if self.max_patches is None:  # The server refuses more than this.
            return _find_largest_size(size, lambda smaller: _count_squares(smaller, 32) <= 30_000)
        if _count_squares(size, 32) <= self.max_patches:
            return size
        # Shrink to the patches' area, and then further until one side is a whole number of patches.
        area_scale = 32 * math.sqrt(self.max_patches / math.prod(size))
        scale = min(math.floor(round(side * area_scale / 32, 6)) * 32 / side for side in size)
        width, height = (math.floor(round(side * scale, 6)) for side in size)
        return width, height

    def count_tokens(self, size: Size) -> int:
        return math.ceil(round(_count_squares(size, 32) * self.multiplier, 6))


@dataclass(frozen=True)
class _ClaudePatches(TokenRule):
    max_side: int
    max_tokens: int

    maker = "Anthropic"

    def shrink(self, size: Size) -> Size:
        def fits(smaller: Size) -> bool:
            return max(smaller) <= self.max_side and self.count_tokens(smaller) <= self.max_tokens

        return _find_largest_size(size, fits)

    def count_tokens(self, size: Size) -> int:
        return _count_squares(size, 28)


@dataclass(frozen=True)
class _GeminiTiles(TokenRule):
    maker = "Google"
    limits_size = False

    def count_tokens(self, size: Size) -> int:
        if max(size) <= 384:
            return 258
        tile_side = max(math.floor(min(size) / 1.5), 256)  # Google gave this minimum for Gemini 1.5.
        return 258 * _count_squares(size, tile_side)


@dataclass(frozen=True)
class _GeminiFixed(TokenRule):
    maker = "Google"
    limits_size = False

    def count_tokens(self, size: Size) -> int:
        return 1120


_CLAUDE_SIZES = "(haiku|sonnet|opus)"
# By the model's name, in which dots have become hyphens. A model that is not listed gets no estimate.
_RULES: dict[str, TokenRule] = {
    "gpt-4o|gpt-4-1": _OpenAITiles(85, 170),
    "gpt-4o-mini": _OpenAITiles(2833, 5667),
    "gpt-5|gpt-5-chat|gpt-5-1": _OpenAITiles(70, 140),
    "o1|o1-pro|o3": _OpenAITiles(75, 150),
    "gpt-4-1-mini": _OpenAIPatches(1.62, 2048, 6144),
    "gpt-4-1-nano": _OpenAIPatches(2.46, 2048, 1536),
    "o4-mini": _OpenAIPatches(1.72, 2048, 1536),
    "gpt-5-mini": _OpenAIPatches(1.2, 2048, 1536),
    "gpt-5-nano": _OpenAIPatches(1.5, 2048, 1536),
    "gpt-5-2": _OpenAIPatches(1.2, 2048, 6144),
    "gpt-5-4(-mini|-nano)?": _OpenAIPatches(1.2, 2048, 2500),
    "gpt-5-5": _OpenAIPatches(1.2, 6000, 10_000),
    "gpt-5-6-(sol|terra|luna)|gpt-6-astra": _OpenAIPatches(1.2, 65_535, None),
    f"claude-(3(-[57])?|4(-[156])?)-{_CLAUDE_SIZES}|claude-{_CLAUDE_SIZES}-4(-[0156])?": _ClaudePatches(1568, 1568),
    r"claude-(haiku|sonnet|opus|fable|mythos)-(4-[78]|5(-\d)?)": _ClaudePatches(2576, 4784),
    "gemini-2-[05]-(pro|flash|flash-lite)": _GeminiTiles(),
    r"gemini-3(-\d)?-(pro|flash|flash-lite)": _GeminiFixed(),
}
_GATEWAY_PREFIX = r"(.*/)?(([a-z]+-)?(anthropic|openai)-)?"  # openai/gpt-5, or Bedrock's us.anthropic.claude-…
# A snapshot's date or number, -latest or -preview, and then a variant such as :free or -v1:0.
_VERSION_SUFFIX = r"(-latest|-preview)?([-@](\d{8}|\d{3}|(\d{4}-)?\d\d-\d\d|\d\d-\d{4}))?(-v\d)?(:\w+)?"


def find_token_rule(name: str) -> TokenRule | None:
    """Return the rule for a hosted model's name, as its maker or a gateway spells it."""
    name = name.lower().replace(".", "-")
    for pattern, rule in _RULES.items():
        if re.fullmatch(f"{_GATEWAY_PREFIX}({pattern}){_VERSION_SUFFIX}", name):
            return rule
    return None


@dataclass(frozen=True, kw_only=True)
class EstimatedGeometry(UnknownGeometry):
    """A picture is sent no larger than the model can use, and smaller if that meets a budget."""

    rule: TokenRule
    price_in: float | None = None  # In dollars for a million tokens.

    def lay_out_image(self, size: Size, budget: int | None) -> Layout:
        sent = self._choose_sent_size(size, budget)
        token_count = self.rule.count_tokens(sent)
        layout = Layout.from_unknown_cutting(size, sent)
        return replace(layout, basis="estimated", token_count=token_count, notes=(self._note_estimate(token_count),))

    def _choose_sent_size(self, size: Size, budget: int | None) -> Size:
        """Return the largest useful size within the budget. If none is, return the largest with the fewest tokens."""
        rule = self.rule
        if not rule.limits_size:
            size = shrink_to_area(size, max(DEFAULT_SENT_PIXELS, (budget or 0) * TOKEN_SIDE**2))
        size = rule.shrink(size)
        if budget is None:
            return size
        allowed_tokens = max(budget, rule.count_tokens((1, 1)))
        return _find_largest_size(size, lambda smaller: rule.count_tokens(smaller) <= allowed_tokens)

    def _note_estimate(self, token_count: int) -> Note:
        text = f"An estimate, by {self.rule.maker}’s published rule: about {plural(token_count, 'token')} a picture"
        if self.price_in is not None:
            text += f", or {format_money(token_count * self.price_in / TOKENS_PER_PRICE)}"
        return Note("layout", f"{text}.")


def _count_squares(size: Size, side: int) -> int:
    """Return how many squares it takes to cover a picture."""
    return math.ceil(size[0] / side) * math.ceil(size[1] / side)


def _shrink_long_side(size: Size, max_side: int) -> Size:
    long_side = max(size)
    if long_side <= max_side:
        return size
    width, height = (max(int(side * max_side / long_side + 0.5), 1) for side in size)  # Halves go up.
    return width, height


def _find_largest_size(size: Size, fits: Callable[[Size], bool]) -> Size:
    """Return the largest size of the same shape that fits, up to `size`. A single pixel is taken to fit."""
    if fits(size):
        return size
    long_side = find_longest_side(1, max(size), lambda side: fits(_shrink_long_side(size, side)))
    return _shrink_long_side(size, long_side)
