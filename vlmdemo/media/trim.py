"""Finding a picture's blank margins. In doubt, a mark counts as content."""

from functools import lru_cache, reduce

import numpy as np
from PIL import Image, ImageFilter

from vlmdemo.media.items import Media, Picture, PixelBox, Region
from vlmdemo.media.regions import cut_region, round_box_outward

_SIDE = 1000  # small print on an A4 page is still some pixels high, and a JPEG can be decoded at a fraction
_FAINTEST = 9  # levels of 255 between neighbouring pixels, on paper with no grain
_OTHER_PAPER = 48  # levels away from the margins' colour, however softly it sets in
_DUST = 1100  # pixels times levels, at `_SIDE`: real specks come to 850, and a lone 7-point digit to 1,500
_SPECK_AREA = 27  # pixels at `_SIDE`, blur included. A larger mark is no speck, however pale.
_LEAST_GAIN = 0.05  # of the area
# In shares of the long side:
_SHADOW = 0.05  # how far a scanner's shadow reaches in from the edge
_LETTER = 0.005  # half the side of a small letter
_STROKE = 0.012  # half the length of the shortest faint line or word
_PADDING = 0.012


@lru_cache(maxsize=256)
def trim_margins(media: Media) -> Media:
    """Itself if it is a clip, is blank, or has next to no margins."""
    if not isinstance(media, Picture):
        return media
    image = media.load(_SIDE)
    image = image.resize(tuple(max(1, round(side * min(1, _SIDE / max(image.size)))) for side in image.size))  # type: ignore[arg-type]
    if (box := content_box(image)) is None:
        return media
    left, top, right, bottom = (at * media.size[axis % 2] / image.size[axis % 2] for axis, at in enumerate(box))
    if (right - left) * (bottom - top) > (1 - _LEAST_GAIN) * media.size[0] * media.size[1]:
        return media
    found = round_box_outward(
        round(at, 6) for at in (*media.map_to_whole(left, top), *media.map_to_whole(right, bottom))
    )
    return cut_region(media, Region(found))


def content_box(image: Image.Image) -> PixelBox | None:
    if min(image.size) < 16:
        return None
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(0.6)), np.int16)
    long = max(image.size)
    band = min(round(_SHADOW * long), min(image.size) // 4)
    ink = _edges(pixels, band)
    ink &= _not_dust(pixels, ink)
    if not ink.any():
        return None
    margins = np.ones_like(ink)
    left, top, right, bottom = _bounds(ink)
    margins[top:bottom, left:right] = False
    if margins.any():  # a sky or a blurred background has no edges either
        inner = np.s_[band:-band, band:-band]  # or a speck beside a shadow would pass for a part of it
        other = _distance(pixels[inner], np.median(pixels[margins], axis=0)) > _OTHER_PAPER
        ink[inner] |= other & _larger_than(other, 2 * band // 3, band)
        left, top, right, bottom = _bounds(ink)
    pad = max(round(_PADDING * long), 2)
    # What comes up to the shadows' band may go on in it unseen, as a ruled line would.
    left, top = (at - pad if at > band + pad else 0 for at in (left, top))
    right, bottom = (
        at + pad if at < side - band - pad else side for at, side in zip((right, bottom), image.size, strict=True)
    )
    return left, top, right, bottom


def _edges(pixels: np.ndarray, band: int) -> np.ndarray:
    """Where the colour changes sharply. Near the border only a change along it counts, which a shadow lacks."""
    down, across = np.zeros((2, *pixels.shape[:2]), np.int16)
    down[1:-1] = _distance(pixels[2:], pixels[:-2])
    across[:, 1:-1] = _distance(pixels[:, 2:], pixels[:, :-2])
    grain = float(np.percentile(np.maximum(down, across), 40))
    down[:band] = down[-band:] = across[:, :band] = across[:, -band:] = 0
    # In a corner both shadows meet, and only what changes both ways is content.
    ink = np.maximum(down, across) > _FAINTEST + 4 * min(grain, 6)
    for corner in (np.s_[rows, columns] for rows in _ends(band) for columns in _ends(band)):
        part = pixels[corner]
        twist = _distance(part[2:, 2:] - part[:-2, 2:], part[2:, :-2] - part[:-2, :-2])
        ink[corner][1:-1, 1:-1] = twist > 1.5 * (_FAINTEST + 4 * min(grain, 6))
    return ink


def _not_dust(pixels: np.ndarray, ink: np.ndarray) -> np.ndarray:
    """Return where the ink is no dust, which is grey, light, small and round. Specks also come in clouds."""
    long, chroma = max(ink.shape), _distance(pixels, np.roll(pixels, 1, axis=2))
    letter, stroke = max(round(_LETTER * long), 2), max(round(_STROKE * long), 4)
    darkness = _distance(pixels, np.median(pixels[::4, ::4], axis=(0, 1))) * ink
    weight = _sums(_sums(darkness, letter, 0), letter, 1)
    heavy = weight > _DUST * (long / _SIDE) ** 2
    # The squared sum over the sum of squares is a mark's area, whatever the darkness of its ink.
    squares = _sums(_sums(darkness.astype(np.int32) ** 2, letter, 0), letter, 1)
    large = weight.astype(np.float32) ** 2 > _SPECK_AREA * squares
    runs = (_sums(_sums(ink, 1, 1 - axis) > 0, stroke, axis) for axis in (0, 1))
    return heavy | large | (np.maximum(*runs) > 1.6 * stroke) | (chroma > np.median(chroma) + 60)


def _distance(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """In the channel that differs most. Channel by channel, since NumPy reduces so short an axis slowly."""
    return reduce(np.maximum, (np.abs(one[..., at] - other[..., at]) for at in range(3)))


def _ends(band: int) -> tuple[slice, slice]:
    return slice(band + 1), slice(-band - 1, None)


def _larger_than(mask: np.ndarray, size: int, reach: int) -> np.ndarray:
    """Where the marks within `reach` take up more than `size` rows or columns."""
    rows, columns = (_sums(_sums(mask, reach, 1 - axis) > 0, reach, axis) for axis in (0, 1))
    return np.maximum(rows, columns) > size


def _sums(mask: np.ndarray, reach: int, axis: int) -> np.ndarray:
    """Over a sliding window."""
    padding = [(reach + 1, reach) if each == axis else (0, 0) for each in (0, 1)]
    totals = np.pad(mask, padding).cumsum(axis, dtype=np.int32).swapaxes(0, axis)
    return (totals[2 * reach + 1 :] - totals[: -2 * reach - 1]).swapaxes(0, axis)


def _bounds(mask: np.ndarray) -> PixelBox:
    columns, rows = (np.flatnonzero(mask.any(axis)) for axis in (0, 1))
    return int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1
