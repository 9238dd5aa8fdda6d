"""Isaac scales the whole picture until its patches number within a range. Its setting is the most patches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from vlmdemo.families.files import Json, SettingsFiles
from vlmdemo.families.geometry import Geometry, fit_to_budget
from vlmdemo.families.layout import Layout
from vlmdemo.media import Size

_FEWEST_TOKENS = 4


@dataclass(frozen=True, kw_only=True)
class IsaacGeometry(Geometry):
    context: int = 16_384
    patch: int = 16
    shuffle: int = 2
    min_patches: int | None = 256
    max_patches: int = 6144

    accepts_presized = True

    @classmethod
    def from_files(cls, files: SettingsFiles) -> Self:
        def setting(name: str, *in_config: str, released: Any) -> Any:
            # Which file holds a setting differs between releases.
            places = [(files.preprocessor, name), (files.processor.get("image_processor") or {}, name)]
            places += [(files.config, key) for key in in_config]
            return next((place[key] for place, key in places if place.get(key) is not None), released)

        return cls(
            context=files.config.get("max_sequence_length", cls.context),
            patch=setting("patch_size", "video_patch_size", "vision_patch_size", released=cls.patch),
            shuffle=setting("pixel_shuffle_scale", "pixel_shuffle_scale", released=cls.shuffle),
            min_patches=setting("min_num_patches", "vision_min_num_patches", released=cls.min_patches),
            max_patches=setting("max_num_patches", "vision_max_num_patches", released=cls.max_patches),
        )

    def lay_out_image(self, size: Size, budget: int | None) -> Layout:
        def build(most: int) -> Layout:
            return Layout.single(size, self._resized(size, most), self.patch * self.shuffle, most)

        fewest = min(_FEWEST_TOKENS * self.shuffle**2, self.max_patches)
        return fit_to_budget(range(fewest, self.max_patches + 1), build, budget)

    def build_vllm_options(self, layouts: Sequence[Layout], resized: bool) -> Json:
        bounds = [math.prod(each.resized) // self.patch**2 if resized else each.setting for each in layouts]
        return {"vision_min_num_patches": min(self.min_patches or 0, *bounds), "vision_max_num_patches": max(bounds)}

    def _resized(self, size: Size, most: int) -> Size:
        side, fewest = self.patch * self.shuffle, min(self.min_patches or 0, most)

        def scaled(scale: float) -> Size:
            width, height = (max(1, math.ceil(scale * length / side)) * side for length in size)
            return width, height

        def patches(scale: float) -> int:
            return math.prod(scaled(scale)) // self.patch**2

        if patches(1) < fewest:
            return scaled(_bracket(1, 100, lambda scale: patches(scale) >= fewest)[1])
        if patches(1) > most:
            return scaled(_bracket(1e-6, 1, lambda scale: patches(scale) > most)[0])
        return scaled(1)


def _bracket(low: float, high: float, reached: Callable[[float], bool]) -> tuple[float, float]:
    while high - low >= 1e-5:
        middle = (low + high) / 2
        low, high = (low, middle) if reached(middle) else (middle, high)
    return low, high
