"""Isaac's preprocessing as arithmetic.

It sees the whole picture as one crop, scaled until the number of its patches lies within a range. Its size setting is
the maximum number of patches.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from vlmdemo.families.files import Json, SettingsFiles
from vlmdemo.families.geometry import Geometry, fit_to_budget
from vlmdemo.families.layout import Layout
from vlmdemo.media import Size

_MIN_TOKENS = 4  # No budget takes the size setting below this.
# The search for a scale must have the same bounds and precision as Perceptron's, to end at the same size.
_MIN_SCALE = 1e-6
_MAX_SCALE = 100
_SCALE_PRECISION = 1e-5


@dataclass(frozen=True, kw_only=True)
class IsaacGeometry(Geometry):
    context: int = 16_384
    patch: int = 16  # The side of a patch, in pixels.
    shuffle: int = 2  # The side of a token, in patches. Merging patches in this way is called pixel shuffle.
    min_patches: int | None = 256
    max_patches: int = 6144

    accepts_presized = True

    @classmethod
    def from_files(cls, files: SettingsFiles) -> Self:
        # Despite its name, "video_patch_size" is one of the keys that Perceptron uses for a picture's patch size.
        return cls(
            context=files.config.get("max_sequence_length", cls.context),
            patch=_read_setting(files, "patch_size", ["video_patch_size", "vision_patch_size"], cls.patch),
            shuffle=_read_setting(files, "pixel_shuffle_scale", ["pixel_shuffle_scale"], cls.shuffle),
            min_patches=_read_setting(files, "min_num_patches", ["vision_min_num_patches"], cls.min_patches),
            max_patches=_read_setting(files, "max_num_patches", ["vision_max_num_patches"], cls.max_patches),
        )

    @property
    def token_side(self) -> int:
        """The side of the square that one token stands for, in pixels."""
        return self.patch * self.shuffle

    def lay_out_image(self, size: Size, budget: int | None) -> Layout:
        def lay_out(max_patches: int) -> Layout:
            resized = self._compute_resized(size, max_patches)
            return Layout.from_single_crop(size, resized, self.token_side, setting=max_patches)

        smallest_setting = min(_MIN_TOKENS * self.shuffle**2, self.max_patches)
        return fit_to_budget(range(smallest_setting, self.max_patches + 1), lay_out, budget)

    def build_vllm_options(self, layouts: Sequence[Layout], presized: bool) -> Json:
        if presized:
            patch_counts = [self._count_patches(layout.resized) for layout in layouts]
        else:
            patch_counts = [layout.setting for layout in layouts]
        return {
            "vision_min_num_patches": min(self.min_patches or 0, *patch_counts),
            "vision_max_num_patches": max(patch_counts),
        }

    def _count_patches(self, size: Size) -> int:
        return math.prod(size) // self.patch**2

    def _compute_resized(self, size: Size, max_patches: int) -> Size:
        """Return the size nearest to the picture's own that is in whole tokens and has an allowed number of patches."""
        side = self.token_side
        min_patches = min(self.min_patches or 0, max_patches)

        def resize(scale: float) -> Size:
            width, height = (max(1, math.ceil(scale * length / side)) * side for length in size)
            return width, height

        def has_enough_patches(scale: float) -> bool:
            return self._count_patches(resize(scale)) >= min_patches

        def has_too_many_patches(scale: float) -> bool:
            return self._count_patches(resize(scale)) > max_patches

        scale = 1.0
        if not has_enough_patches(1):
            _, scale = _bisect_scale(1, _MAX_SCALE, has_enough_patches)
        elif has_too_many_patches(1):
            scale, _ = _bisect_scale(_MIN_SCALE, 1, has_too_many_patches)
        return resize(scale)


def _read_setting(files: SettingsFiles, processor_key: str, config_keys: list[str], default: Any) -> Any:
    """Return a setting from the processor's files or else from config.json, since the releases differ in that."""
    nested_image_settings = files.processor.get("image_processor") or {}
    places = [(files.preprocessor, processor_key), (nested_image_settings, processor_key)]
    places += [(files.config, key) for key in config_keys]
    for settings, key in places:
        if settings.get(key) is not None:
            return settings[key]
    return default


def _bisect_scale(low: float, high: float, is_reached: Callable[[float], bool]) -> tuple[float, float]:
    """Return the scales just below and just above the one at which `is_reached` becomes true."""
    while high - low >= _SCALE_PRECISION:
        middle = (low + high) / 2
        if is_reached(middle):
            high = middle
        else:
            low = middle
    return low, high
