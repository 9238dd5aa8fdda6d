"""The layouts of a model of no family, as measured from its own processor.

A budget is met in two ways. A processor that runs here may have a *limit* on its crops or tokens, whose value is the
layout's size setting. And any processor that keeps a picture's size can be sent a smaller picture.
"""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import TYPE_CHECKING, Self

from PIL import Image

from vlmdemo.families.family import import_lock
from vlmdemo.families.files import SETTINGS_FILES, Json, SettingsFiles, read_template
from vlmdemo.families.layout import Box, Crop, Grid, Layout
from vlmdemo.families.other.layout import DEFAULT_SENT_PIXELS, UnknownGeometry, find_longest_side, shrink_to_area
from vlmdemo.media import Size

if TYPE_CHECKING:
    from vlmdemo.families.other.measuring import FileTexts, Limit
    from vlmdemo.families.other.probe import TracedCrop

_MIN_SENT_SIDE = 32  # Some processors refuse a picture that is smaller than one token.
_MAX_LIMITS_TO_TRY = 40  # A limit up to this counts crops, and every value is tried. A larger one is halved.
_USUAL_TOKEN_SIDE = 28  # In pixels. It serves to estimate a picture's rows of tokens.
_SPARE_AREA = 1.5  # A server gets this many times the pixels that its model uses, so that its choice of crops holds.
_MIN_TOKEN_SIDE = 8  # No vision tower has smaller patches.
# A config with such a key describes a model whose tokens are learnt queries, which stand for no place.
_RESAMPLER_KEY = re.compile(r'"(?=\w*?(perceiver|resampler|qformer|num_quer|latent_quer|patch_to_query))\w*+":')


@dataclass(frozen=True, kw_only=True)
class MeasuredGeometry(UnknownGeometry):
    """Measures layouts by probing a model's processor. A layout that the probe does not fit is unknown."""

    # The files' texts and not their folder, so that a checkpoint cannot change under a job.
    files: "FileTexts" = field(default=(), repr=False)
    has_resampler: bool = False

    @classmethod
    def from_files(cls, files: SettingsFiles) -> Self:
        contents = (files.config, files.preprocessor, files.processor, files.video_preprocessor)
        texts = {name: json.dumps(content) for name, content in zip(SETTINGS_FILES, contents, strict=True) if content}
        template = read_template(files.folder)
        if template:
            texts["chat_template.jinja"] = template
        has_resampler = _RESAMPLER_KEY.search(json.dumps(files.config)) is not None
        return replace(super().from_files(files), files=tuple(texts.items()), has_resampler=has_resampler)

    @property
    def takes_one_setting(self) -> bool:
        return self._find_own_limit() is not None

    def lay_out_image(self, size: Size, budget: int | None) -> Layout:
        limit = self._choose_limit(size, budget)
        if self._count_tokens(size, limit) is None:  # Then a budget can only stand for an area.
            sent = super().lay_out_image(size, budget).sent_size
        else:
            sent = self._choose_sent_size(size, limit, budget)
        layout = self._measure(size, sent, limit)
        return self._drop_unused_pixels(layout) if self.server_api else layout

    def estimate_framing_tokens(self, layout: Layout) -> int:
        """Allow for a marker at each crop, and for a break after each row of tokens, as Pixtral has."""
        marker_tokens = len(layout.crops) + layout.resized[1] // _USUAL_TOKEN_SIDE
        return super().estimate_framing_tokens(layout) + layout.group_count * marker_tokens

    def _drop_unused_pixels(self, layout: Layout) -> Layout:
        """Return the layout with a huge picture sent smaller, if the model would shrink it further all the same."""
        if layout.basis != "measured":
            return layout
        width, height = layout.sent_size
        used_scale = max(layout.resized[0] / width, layout.resized[1] / height)
        sent = shrink_to_area(layout.sent_size, max(DEFAULT_SENT_PIXELS, _SPARE_AREA * used_scale**2 * width * height))
        if sent == layout.sent_size:
            return layout
        smaller = self._measure(layout.canvas, sent, limit=None)
        return smaller if smaller.token_count == layout.token_count else layout

    def _measure(self, size: Size, sent: Size, limit: "Limit | None") -> Layout:
        token_count = self._count_tokens(sent, limit) or 0
        traced_crops = _import_measuring().find_crops(self.files, sent, limit)
        layout = Layout.from_unknown_cutting(size, sent)
        layout = replace(layout, token_count=token_count, setting=limit.value if limit else 0)
        return self._fill_in_crops(layout, traced_crops) if traced_crops else layout

    def build_processor_options(self, layouts: Sequence[Layout]) -> Json:
        limit = self._get_limit(layouts[0]) if layouts else None
        return {limit.name: limit.value} if limit and limit != self._find_own_limit() else {}

    def render_crops(self, sent_picture: Image.Image, layout: Layout) -> list[Image.Image]:
        """Return the crops of a measured layout as the vision tower gets them."""
        crops = _import_measuring().render_crops(self.files, sent_picture, self._get_limit(layout))
        return crops or [sent_picture] * len(layout.crops)

    def _find_own_limit(self) -> "Limit | None":
        """Return the checkpoint's limit, or None if it has none or runs on a server, which cannot be told one."""
        return None if self.server_api else _import_measuring().find_limit(self.files)

    def _get_limit(self, layout: Layout) -> "Limit | None":
        own_limit = self._find_own_limit()
        return own_limit._replace(value=layout.setting) if own_limit and layout.setting else own_limit

    def _count_tokens(self, size: Size, limit: "Limit | None") -> int | None:
        return _import_measuring().count_tokens(self.files, size, limit)

    def _choose_limit(self, size: Size, budget: int | None) -> "Limit | None":
        """Return the limit that gives the most tokens within the budget, or the fewest if none does."""
        own_limit = self._find_own_limit()
        if own_limit is None:
            return None
        if self.forced_setting:
            return own_limit._replace(value=self.forced_setting)
        own_count = self._count_tokens(size, own_limit)
        if budget is None or own_count is None or own_count <= budget:
            return own_limit

        best_limit, best_count = own_limit, own_count
        for value in _list_lower_values(own_limit.value):
            limit = own_limit._replace(value=value)
            count = self._count_tokens(size, limit)
            if count is not None and count < best_count:
                best_limit, best_count = limit, count
            if best_count <= budget:
                break
        return best_limit

    def _choose_sent_size(self, size: Size, limit: "Limit | None", budget: int | None) -> Size:
        """Return the largest size within the budget. If none is, return the largest with the fewest tokens."""

        def count_tokens(long_side: int) -> float:
            return self._count_tokens(_scale_to(size, long_side), limit) or math.inf

        too_large = max(size)
        if budget is None or count_tokens(too_large) <= budget:
            return size
        fitting = min(math.ceil(_MIN_SENT_SIDE * max(size) / min(size)), too_large)
        allowed_tokens = max(budget, count_tokens(fitting))
        if count_tokens(too_large) <= allowed_tokens:  # Shrinking would lose detail and save nothing.
            return size
        long_side = find_longest_side(fitting, too_large, lambda side: count_tokens(side) <= allowed_tokens)
        return _scale_to(size, long_side)

    def _fill_in_crops(self, layout: Layout, traced_crops: Sequence["TracedCrop"]) -> Layout:
        """Return the layout with the crops that were traced in the picture as it is sent."""
        overview = _find_overview(traced_crops, layout.sent_size)
        crops = [
            Crop(_scale_box(traced.box, layout.sent_size, layout.canvas), traced.pixels, overview=traced is overview)
            for traced in traced_crops
        ]
        tiles = [traced for traced in traced_crops if traced is not overview]
        return replace(
            layout,
            basis="measured",
            resized=max((tile.resized for tile in tiles), key=math.prod),
            crops=tuple(crops),
            grids=() if self.has_resampler else _divide_into_tokens(crops, layout.token_count),
            tiling=_count_rows_and_columns(tiles),
        )


def _import_measuring() -> ModuleType:
    """Import the module that measures, which takes seconds and is not needed to resolve a model."""
    with import_lock:
        from vlmdemo.families.other import measuring
    return measuring


def _list_lower_values(limit: int) -> list[int]:
    """Return the values to try below a limit, from the highest."""
    if limit <= _MAX_LIMITS_TO_TRY:
        return list(range(limit - 1, 0, -1))
    return [limit >> halvings for halvings in range(1, limit.bit_length())]


def _scale_to(size: Size, long_side: int) -> Size:
    width, height = size
    scale = long_side / max(size)
    return max(round(width * scale), 1), max(round(height * scale), 1)


def _scale_box(box: Box, old_size: Size, new_size: Size) -> Box:
    left, top, right, bottom = box
    x_scale = new_size[0] / old_size[0]
    y_scale = new_size[1] / old_size[1]
    return round(left * x_scale, 2), round(top * y_scale, 2), round(right * x_scale, 2), round(bottom * y_scale, 2)


def _find_overview(crops: Sequence["TracedCrop"], size: Size) -> "TracedCrop | None":
    """Return the global view: of several crops, the smallest one that shows the whole picture."""
    width, height = size

    def shows_whole_picture(crop: "TracedCrop") -> bool:
        left, top, right, bottom = (round(edge) for edge in crop.box)
        return left <= 0 and top <= 0 and right >= width and bottom >= height

    def rank(crop: "TracedCrop") -> tuple[int, int]:
        left, top, right, bottom = crop.box
        return round((right - left) * (bottom - top)), math.prod(crop.pixels)  # The least padding comes first.

    candidates = [crop for crop in crops if shows_whole_picture(crop)]
    return min(candidates, key=rank) if candidates and len(crops) > 1 else None


def _count_rows_and_columns(tiles: Sequence["TracedCrop"]) -> tuple[int, int]:
    """Return how the tiles are arranged. Any that make no grid count as one row."""
    rows = len({tile.box[1] for tile in tiles})
    columns = len({tile.box[0] for tile in tiles})
    return (rows, columns) if rows * columns == len(tiles) else (1, len(tiles))


def _divide_into_tokens(crops: Sequence[Crop], token_count: int) -> tuple[Grid, ...]:
    """Return a grid for each crop if the tokens are squares of one size that fill them exactly, or else none."""
    total_pixels = sum(math.prod(crop.pixels) for crop in crops)
    side = math.isqrt(total_pixels // token_count) if token_count else 0
    if side < _MIN_TOKEN_SIDE or side**2 * token_count != total_pixels:
        return ()
    if any(length % side for crop in crops for length in crop.pixels):
        return ()
    return tuple(
        Grid.divide_evenly(crop.box, crop.pixels[1] // side, crop.pixels[0] // side, crop.overview) for crop in crops
    )
