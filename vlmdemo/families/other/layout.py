"""What is sent to a model whose preprocessing is unknown: the whole picture, shrunk if it is huge or over budget."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from vlmdemo.families.files import Json, SettingsFiles
from vlmdemo.families.geometry import Geometry
from vlmdemo.families.layout import Layout
from vlmdemo.media import Size

# Each token of a budget buys a square of this many pixels, as in Qwen3-VL, so one budget gives both the same area.
TOKEN_SIDE = 32
# With no budget, a server is sent no more than this, unless its model is known to use more. Few models do, but a
# server may charge for each pixel or refuse the request's size.
DEFAULT_SENT_PIXELS = 2048 * 2048


@dataclass(frozen=True, kw_only=True)
class UnknownGeometry(Geometry):
    """Its layouts have one crop, which is the picture as it is sent, and no tokens."""

    context: int = 2**20  # Unless the checkpoint states one, it is set too high to be a limit in practice.

    is_exact = False
    accepts_presized = True

    @classmethod
    def from_files(cls, files: SettingsFiles) -> Self:
        text_config = files.text or files.config
        return cls(context=int(text_config.get("max_position_embeddings") or cls.context))

    def lay_out_image(self, size: Size, budget: int | None) -> Layout:
        sent = size
        if budget:
            sent = shrink_to_area(size, budget * TOKEN_SIDE**2)
        elif self.server_api:
            sent = shrink_to_area(size, DEFAULT_SENT_PIXELS)
        return Layout.from_unknown_cutting(size, sent)

    def build_vllm_options(self, layouts: Sequence[Layout], presized: bool) -> Json:
        return {}


def shrink_to_area(size: Size, max_pixels: float) -> Size:
    """Return the size itself, or a smaller one of the same shape if it has too many pixels."""
    width, height = size
    scale = min(math.sqrt(max_pixels / (width * height)), 1.0)
    return max(int(width * scale), 1), max(int(height * scale), 1)


def find_longest_side(fitting: int, too_long: int, fits: Callable[[int], bool]) -> int:
    """Return the longest side that fits, by bisection between one that does and one that does not."""
    while too_long - fitting > 1:
        middle = (fitting + too_long) // 2
        if fits(middle):
            fitting = middle
        else:
            too_long = middle
    return fitting
