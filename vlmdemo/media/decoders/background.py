"""Choose what to put behind a transparent picture: white, unless something that matters would vanish on it.

What matters is white lettering, or a white shape in a picture that has no lettering in *ink*, which is any colour
that shows on white. Only the *rim* of the opaque parts can vanish, since the rest does not touch the background.

The work is done on *masks*: greyscale images that are 255 where something holds and 0 elsewhere. A *shade* is a grey
level from 0 to 255.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from PIL import Image, ImageChops, ImageFilter, ImageStat


class Background(NamedTuple):
    name: str
    rgb: tuple[int, int, int]
    hidden_shades: range  # The shades that cannot be told from it.


WHITE = Background("white", (255, 255, 255), hidden_shades=range(226, 256))
_BLACK = Background("black", (0, 0, 0), hidden_shades=range(80))
_GREY = Background("grey", (128, 128, 128), hidden_shades=range(80, 176))
_DARK_GREY = Background("dark grey", (64, 64, 64), hidden_shades=range(30, 100))
_ALTERNATIVES_TO_WHITE = (_BLACK, _GREY, _DARK_GREY)  # They are in order of preference.

_NEARLY_FULL_COVERAGE = 240  # This is out of 255.
_PALE_SHADE = 200  # Ink is darker than this.
_DARK_SHADE = 100
# A pixel counts as opaque above this alpha or, in a faint picture, above this share of its highest alpha.
_OPAQUE_ALPHA = 100
_OPAQUE_SHARE = 0.4

# These are in pixels of the small copy that is judged.
_WORKING_SIDE = 800
_RIM_WIDTH = 3
_MAX_LETTER_SIZE = 70  # A longer straight line, or a wider solid shape, is not part of a letter.
_SHAPE_MARGIN = 12  # What lies this near a large shape counts as a part of it, and not as lettering.
_NEGLIGIBLE_PIXELS = 30
_AMPLE_PIXELS = 300  # This much white lettering counts, however much other white there is.

_MIN_SHARE_OF_WHITE = 0.04  # White lettering or a white rim is ignored below this share of all the white,
_MIN_SHARE_OF_DARK_RIM = 0.2  # or below this share of the dark rim, which shows well on white.
_TOLERATED_LOSS = 0.1  # Another background may hide as many pixels as this share of the white rim.


def choose_background(image: Image.Image, alpha: Image.Image) -> Background:
    """Return the background for an RGB picture with this alpha channel."""
    small = image.copy()
    small.putalpha(alpha)
    small.thumbnail((_WORKING_SIDE, _WORKING_SIDE), Image.Resampling.BOX)
    red, green, blue, small_alpha = small.split()
    shades = small.convert("L")

    _, highest_alpha = ImageStat.Stat(small_alpha).extrema[0]
    alpha_threshold = min(_OPAQUE_ALPHA, _OPAQUE_SHARE * highest_alpha)
    opaque = _make_mask(small_alpha, lambda level: level > alpha_threshold)

    darkest_channel = reduce(ImageChops.darker, (red, green, blue))
    pale_grey = _make_mask(darkest_channel, lambda level: level >= _PALE_SHADE)
    very_light = _make_mask(shades, lambda shade: shade in WHITE.hidden_shades)
    white = _intersect(opaque, _unite(very_light, pale_grey))
    ink = _intersect(opaque, _make_mask(shades, lambda shade: shade < _PALE_SHADE))
    if _count_pixels(ink) == 0:
        is_mostly_white = _count_pixels(white) > _count_pixels(opaque) / 2
        return _BLACK if is_mostly_white else WHITE

    rim = _intersect(opaque, _dilate(ImageChops.invert(opaque)))
    # The pale fringe of dark print does not count, and neither do rules, grids or the sides of a card.
    white_rim = _remove_straight_lines(ImageChops.subtract(_intersect(white, rim), _dilate(ink)))
    ink_rim = _remove_straight_lines(_intersect(ink, rim))
    dark = _make_mask(shades, lambda shade: shade < _DARK_SHADE)
    dark_rim = _remove_straight_lines(_intersect(dark, rim))
    large_shapes = _find_large_shapes(opaque)

    counts = _PixelCounts(
        white=_count_pixels(white),
        white_rim=_count_pixels(white_rim),
        dark_rim=_count_pixels(dark_rim),
        white_lettering=_count_pixels(ImageChops.subtract(white_rim, large_shapes)),
        ink_lettering=_count_pixels(ImageChops.subtract(ink_rim, large_shapes)),
    )
    if not _has_white_lettering(counts) and not _has_white_shape_and_no_ink_lettering(counts):
        return WHITE
    rim_histogram = shades.histogram(_remove_straight_lines(rim))
    return _choose_least_hiding(rim_histogram, tolerated=max(_TOLERATED_LOSS * counts.white_rim, _NEGLIGIBLE_PIXELS))


class _PixelCounts(NamedTuple):
    """How many pixels there are of each kind. Lettering is the rim of whatever is not a large shape."""

    white: float
    white_rim: float
    dark_rim: float
    white_lettering: float
    ink_lettering: float


def _has_white_lettering(counts: _PixelCounts) -> bool:
    lettering = counts.white_lettering
    if lettering < _NEGLIGIBLE_PIXELS or lettering < _MIN_SHARE_OF_DARK_RIM * counts.dark_rim:
        return False
    return lettering >= _AMPLE_PIXELS or lettering >= _MIN_SHARE_OF_WHITE * counts.white


def _has_white_shape_and_no_ink_lettering(counts: _PixelCounts) -> bool:
    """Return whether a white shape would vanish. Lettering that reads well on white outweighs that."""
    if counts.ink_lettering >= _NEGLIGIBLE_PIXELS:
        return False
    needed = max(_MIN_SHARE_OF_WHITE * counts.white, _MIN_SHARE_OF_DARK_RIM * counts.dark_rim, _NEGLIGIBLE_PIXELS)
    return counts.white_rim >= needed


def _choose_least_hiding(rim_histogram: list[int], tolerated: float) -> Background:
    """Return the first alternative that hides at most `tolerated` pixels of the rim, or else the one hiding fewest."""

    def count_hidden(background: Background) -> int:
        return sum(rim_histogram[shade] for shade in background.hidden_shades)

    for background in _ALTERNATIVES_TO_WHITE:
        if count_hidden(background) <= tolerated:
            return background
    return min(_ALTERNATIVES_TO_WHITE, key=count_hidden)


def _find_large_shapes(opaque: Image.Image) -> Image.Image:
    radius = _MAX_LETTER_SIZE // 2
    shapes = _keep_where_box_fits(opaque, x_radius=radius, y_radius=radius)
    return _dilate(shapes, x_radius=_SHAPE_MARGIN, y_radius=_SHAPE_MARGIN)


def _remove_straight_lines(mask: Image.Image) -> Image.Image:
    """Return the mask without its long horizontal and vertical lines."""
    radius = _MAX_LETTER_SIZE // 2
    horizontal_lines = _keep_where_box_fits(mask, x_radius=radius, y_radius=0)
    vertical_lines = _keep_where_box_fits(mask, x_radius=0, y_radius=radius)
    return ImageChops.subtract(mask, _dilate(_unite(horizontal_lines, vertical_lines)))


def _keep_where_box_fits(mask: Image.Image, x_radius: int, y_radius: int) -> Image.Image:
    """Return the parts of the mask that all but fill a box of these radii. This is a morphological opening."""
    coverage = mask.filter(ImageFilter.BoxBlur((x_radius, y_radius)))
    box_centres = _make_mask(coverage, lambda level: level > _NEARLY_FULL_COVERAGE)
    return _dilate(box_centres, x_radius, y_radius)


def _dilate(mask: Image.Image, x_radius: int = _RIM_WIDTH, y_radius: int = _RIM_WIDTH) -> Image.Image:
    coverage = mask.filter(ImageFilter.BoxBlur((x_radius, y_radius)))
    return _make_mask(coverage, lambda level: level > 0)


def _make_mask(channel: Image.Image, condition: Callable[[int], bool]) -> Image.Image:
    return channel.point([255 if condition(level) else 0 for level in range(256)])


def _intersect(first: Image.Image, second: Image.Image) -> Image.Image:
    return ImageChops.darker(first, second)


def _unite(first: Image.Image, second: Image.Image) -> Image.Image:
    return ImageChops.lighter(first, second)


def _count_pixels(mask: Image.Image) -> float:
    return ImageStat.Stat(mask).sum[0] / 255
