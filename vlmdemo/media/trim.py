"""Find a picture's blank margins, and cut them off. When in doubt, the picture is cut less.

The work is done on a small copy, in three steps:

1. *Ink* is wherever the colour changes sharply. A scanner leaves a shadow along the border, so in that *shadow band*
   only a change in the direction parallel to the border counts.
2. *Dust* is taken out of the ink. It is any *blot*, or patch of ink, that is grey, light, small and round.
3. Large areas whose colour is not that of the margins are added, since a sky or a blurred background has no edges.

A *level* is one of the 255 steps of a colour channel. *Grain* is the contrast between neighbouring pixels of blank
paper. A mask is a boolean array with a row for each row of pixels.
"""

from functools import lru_cache, reduce
from itertools import product

import numpy as np
from PIL import Image, ImageFilter

from vlmdemo.media.items import Media, Picture, PixelBox, Region
from vlmdemo.media.regions import cut_region, round_box_outward

# The small copy has this longer side. Small print on an A4 page is still some pixels high, and a JPEG can be decoded
# at a fraction of its size.
_WORKING_SIDE = 1000
_MIN_SIDE = 16  # A thinner picture is left as it is.
_BLUR_RADIUS = 0.6
_MIN_TRIMMED_SHARE = 0.05  # Margins that take less of the area are kept.

# These are in levels.
_MIN_EDGE_CONTRAST = 9  # This is between neighbouring pixels, on paper with no grain.
_MAX_GRAIN = 6  # More grain than this raises the threshold for an edge no further.
_MIN_AREA_CONTRAST = 48  # An area this far from the margins' colour is content, however softly it sets in.
_MIN_CHROMA = 60  # Ink that is this much more colourful than the page is not dust.

_GRAIN_PERCENTILE = 40  # The paper's grain is this percentile of the contrast between neighbouring pixels.
_GRAIN_FACTOR = 4  # An edge needs this many times the grain, on top of `_MIN_EDGE_CONTRAST`.
_CORNER_FACTOR = 1.5  # In a corner, it needs this many times as much.
_MIN_STROKE_FILL = 0.8  # A faint line or word has ink along this share of its length.

# A blot's weight is its pixels times their contrast with the paper. At `_WORKING_SIDE`, real specks of dust weigh up
# to 850, and a lone 7-point digit weighs 1,500.
_MAX_DUST_WEIGHT = 1100
_MAX_DUST_AREA = 27  # This is in pixels at `_WORKING_SIDE`, with the blur. A larger blot is not dust, however pale.

# These are in shares of the longer side.
_SHADOW_BAND_SHARE = 0.05  # How far a scanner's shadow reaches in from the border.
_LETTER_RADIUS_SHARE = 0.005  # Half the side of a small letter.
_STROKE_RADIUS_SHARE = 0.012  # Half the length of the shortest faint line or word.
_PADDING_SHARE = 0.012  # What is left of the margins around the content.

_VERTICAL = 0  # These are the axes of an array of pixels.
_HORIZONTAL = 1


@lru_cache(maxsize=256)
def trim_margins(media: Media) -> Media:
    """Return the region inside the blank margins, or `media` itself if it is a clip, is blank or has hardly any."""
    if not isinstance(media, Picture):
        return media
    small = _load_small_copy(media)
    small_box = _find_content_box(small)
    if small_box is None:
        return media

    width, height = media.size
    left = small_box[0] * width / small.width
    top = small_box[1] * height / small.height
    right = small_box[2] * width / small.width
    bottom = small_box[3] * height / small.height
    if (right - left) * (bottom - top) > (1 - _MIN_TRIMMED_SHARE) * width * height:
        return media

    box_in_whole = (*media.map_to_whole(left, top), *media.map_to_whole(right, bottom))
    # Rounding first keeps a floating-point error from adding a pixel.
    box = round_box_outward(round(coordinate, 6) for coordinate in box_in_whole)
    return cut_region(media, Region(box))


def _load_small_copy(picture: Picture) -> Image.Image:
    image = picture.load(_WORKING_SIDE)
    scale = min(1, _WORKING_SIDE / max(image.size))
    width = max(1, round(image.width * scale))
    height = max(1, round(image.height * scale))
    return image.resize((width, height))


def _find_content_box(image: Image.Image) -> PixelBox | None:
    """Return the box around an RGB picture's content, with some padding, or None if it has no content."""
    if min(image.size) < _MIN_SIDE:
        return None
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(_BLUR_RADIUS)), np.int16)
    long_side = max(image.size)
    band = min(round(_SHADOW_BAND_SHARE * long_side), min(image.size) // 4)

    ink = _find_edges(pixels, band)
    ink = _remove_dust(ink, pixels)
    if not ink.any():
        return None
    ink |= _find_coloured_areas(pixels, _find_bounding_box(ink), band)

    left, top, right, bottom = _find_bounding_box(ink)
    padding = max(round(_PADDING_SHARE * long_side), 2)
    # Content that comes up to the shadow band may go on in it unseen, as a ruled line would, so that side is kept.
    border = band + padding
    return (
        left - padding if left > border else 0,
        top - padding if top > border else 0,
        right + padding if right < image.width - border else image.width,
        bottom + padding if bottom < image.height - border else image.height,
    )


def _find_edges(pixels: np.ndarray, band: int) -> np.ndarray:
    """Return the mask of where the colour changes sharply, apart from the changes that a scanner's shadow makes."""
    vertical_change = np.zeros(pixels.shape[:2], np.int16)
    horizontal_change = np.zeros(pixels.shape[:2], np.int16)
    vertical_change[1:-1] = _compute_colour_distance(pixels[2:], pixels[:-2])
    horizontal_change[:, 1:-1] = _compute_colour_distance(pixels[:, 2:], pixels[:, :-2])
    grain = float(np.percentile(np.maximum(vertical_change, horizontal_change), _GRAIN_PERCENTILE))
    threshold = _MIN_EDGE_CONTRAST + _GRAIN_FACTOR * min(grain, _MAX_GRAIN)

    # A shadow changes on the way in from the border, but not along it.
    vertical_change[:band] = 0
    vertical_change[-band:] = 0
    horizontal_change[:, :band] = 0
    horizontal_change[:, -band:] = 0
    edges = np.maximum(vertical_change, horizontal_change) > threshold

    # Two shadows meet in a corner, so there only what changes in both directions at once is content.
    ends = (slice(None, band + 1), slice(-band - 1, None))
    for rows, columns in product(ends, ends):
        corner = pixels[rows, columns]
        vertical_change_on_right = corner[2:, 2:] - corner[:-2, 2:]
        vertical_change_on_left = corner[2:, :-2] - corner[:-2, :-2]
        mixed_change = _compute_colour_distance(vertical_change_on_right, vertical_change_on_left)
        edges[rows, columns][1:-1, 1:-1] = mixed_change > _CORNER_FACTOR * threshold
    return edges


def _remove_dust(ink: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Return the ink that is heavy, large, long or colourful. Having neighbours is not enough: dust comes in clouds."""
    long_side = max(ink.shape)
    letter_radius = max(round(_LETTER_RADIUS_SHARE * long_side), 2)
    stroke_radius = max(round(_STROKE_RADIUS_SHARE * long_side), 4)

    paper_colour = np.median(pixels[::4, ::4], axis=(0, 1))
    ink_strength = _compute_colour_distance(pixels, paper_colour) * ink
    weight = _sum_over_square(ink_strength, letter_radius)
    is_heavy = weight > _MAX_DUST_WEIGHT * (long_side / _WORKING_SIDE) ** 2

    # For n pixels of strength s, weight² / sum_of_squares is (ns)² / ns² = n, which is the blot's area however pale it
    # is. The sum may be 0, so this multiplies instead of dividing.
    sum_of_squares = _sum_over_square(ink_strength.astype(np.int32) ** 2, letter_radius)
    is_large = weight.astype(np.float32) ** 2 > _MAX_DUST_AREA * sum_of_squares

    stroke_length = 2 * stroke_radius
    is_long = _measure_extent(ink, along=stroke_radius, across=1) > _MIN_STROKE_FILL * stroke_length

    chroma = _compute_colour_distance(pixels, np.roll(pixels, 1, axis=2))  # The channels of a grey do not differ.
    is_colourful = chroma > np.median(chroma) + _MIN_CHROMA
    return ink & (is_heavy | is_large | is_long | is_colourful)


def _find_coloured_areas(pixels: np.ndarray, ink_box: PixelBox, band: int) -> np.ndarray:
    """Return the mask of the large areas whose colour differs from that of the margins around `ink_box`."""
    left, top, right, bottom = ink_box
    margins = np.ones(pixels.shape[:2], bool)
    margins[top:bottom, left:right] = False
    areas = np.zeros_like(margins)
    if not margins.any():
        return areas
    margin_colour = np.median(pixels[margins], axis=0)
    # The shadow band is left out, or a speck beside a shadow would pass for a part of a large area.
    interior = np.s_[band:-band, band:-band]
    differs = _compute_colour_distance(pixels[interior], margin_colour) > _MIN_AREA_CONTRAST
    min_extent = 2 * band // 3  # A large area spans more than a third of the window that is measured.
    is_large = _measure_extent(differs, along=band, across=band) > min_extent
    areas[interior] = differs & is_large
    return areas


def _compute_colour_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return, for each pixel, the difference in the channel that differs most."""
    # This goes channel by channel, because NumPy is slow to reduce so short an axis.
    differences = (np.abs(first[..., channel] - second[..., channel]) for channel in range(3))
    return reduce(np.maximum, differences)


def _measure_extent(mask: np.ndarray, along: int, across: int) -> np.ndarray:
    """Return the height or the width of the mask around each pixel, whichever is greater.

    The height is the number of rows that the mask touches in a window that reaches `along` pixels up and down, and
    `across` pixels left and right. The width is the number of columns, in the same window turned on its side.
    """
    row_is_touched = _sum_over_window(mask, across, _HORIZONTAL) > 0
    column_is_touched = _sum_over_window(mask, across, _VERTICAL) > 0
    row_counts = _sum_over_window(row_is_touched, along, _VERTICAL)
    column_counts = _sum_over_window(column_is_touched, along, _HORIZONTAL)
    return np.maximum(row_counts, column_counts)


def _sum_over_square(values: np.ndarray, radius: int) -> np.ndarray:
    column_sums = _sum_over_window(values, radius, _VERTICAL)
    return _sum_over_window(column_sums, radius, _HORIZONTAL)


def _sum_over_window(values: np.ndarray, radius: int, axis: int) -> np.ndarray:
    """Return, for each pixel, the sum of the values within `radius` pixels of it along one axis."""
    window = 2 * radius + 1
    padding = [(0, 0), (0, 0)]
    padding[axis] = (radius + 1, radius)
    running_totals = np.pad(values, padding).cumsum(axis, dtype=np.int32).swapaxes(0, axis)
    return (running_totals[window:] - running_totals[:-window]).swapaxes(0, axis)


def _find_bounding_box(mask: np.ndarray) -> PixelBox:
    columns = np.flatnonzero(mask.any(axis=_VERTICAL))
    rows = np.flatnonzero(mask.any(axis=_HORIZONTAL))
    return int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1
