"""What is sent to a model whose own cutting is unknown: the picture whole, shrunk if there is a budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from vlmdemo.families.files import Json, SettingsFiles
from vlmdemo.families.geometry import Geometry
from vlmdemo.families.layout import Crop, Layout
from vlmdemo.media import Size

TOKEN_SIDE = 32  # pixels, as in Qwen3-VL, so that one budget gives both the same area


@dataclass(frozen=True, kw_only=True)
class UnknownGeometry(Geometry):
    context: int = 2**20

    has_layout = False
    accepts_presized = True

    @classmethod
    def from_files(cls, files: SettingsFiles) -> Self:
        return cls(context=int((files.text or files.config).get("max_position_embeddings") or cls.context))

    def lay_out_image(self, size: Size, budget: int | None) -> Layout:
        scale = min(TOKEN_SIDE * math.sqrt(budget / math.prod(size)), 1) if budget else 1
        resized = max(int(size[0] * scale), 1), max(int(size[1] * scale), 1)
        return Layout(size, resized, (Crop((0, 0, *size), resized),), (), 0)

    def build_vllm_options(self, layouts: Sequence[Layout], resized: bool) -> Json:
        return {}
