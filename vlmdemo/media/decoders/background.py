"""What to put behind a transparent picture: white, unless lettering would vanish on it."""

from collections.abc import Callable
from functools import reduce

from PIL import Image, ImageChops, ImageFilter, ImageStat

BACKINGS = {"white": 255, "black": 0, "grey": 128, "dark grey": 64}
_LOST_ON = {"black": range(80), "grey": range(80, 176), "dark grey": range(30, 100)}  # the shades that each hides
_SIDE, _REACH = 800, 3  # pixels: of the copy that is judged, and of an edge
_LONG = 70  # pixels: of a line or a shape that is no letter's
_WHITE, _PALE, _DARK = 225, 200, 100
_FEW = 30  # pixels


def backing_for(image: Image.Image, alpha: Image.Image) -> str:
    small = image.copy()
    small.putalpha(alpha)
    small.thumbnail((_SIDE, _SIDE), Image.Resampling.BOX)
    *colours, opacity = small.split()
    shade, least = small.convert("L"), min(100, 0.4 * ImageStat.Stat(opacity).extrema[0][1])
    solid = _where(opacity, lambda value: value > least)
    light_grey = _where(reduce(_both, colours), lambda value: value >= _PALE)
    white = _both(solid, ImageChops.lighter(_where(shade, lambda value: value > _WHITE), light_grey))
    inked = _both(solid, _where(shade, lambda value: value < _PALE))
    if not _count(inked):
        return "black" if _count(white) > _count(solid) / 2 else "white"
    edge = _both(solid, _near(ImageChops.invert(solid)))
    # Not the pale fringe of dark print, and not rules, grids or the sides of a card.
    outlines = _curved(ImageChops.subtract(_both(white, edge), _near(inked)))
    shapes = _near(_wider_than(solid, (_LONG // 2, _LONG // 2)), (12, 12))
    letters, inked_letters = (ImageChops.subtract(each, shapes) for each in (outlines, _curved(_both(inked, edge))))
    dark = _count(_curved(_both(edge, _where(shade, lambda value: value < _DARK))))
    # A white shape is worth another backing only where no lettering reads well on this one.
    has_shape = _count(inked_letters) < _FEW and _count(outlines) >= max(0.04 * _count(white), 0.2 * dark, _FEW)
    if not has_shape and _count(letters) < max(0.2 * dark, min(0.04 * _count(white), 10 * _FEW), _FEW):
        return "white"
    shades, bearable = shade.histogram(_curved(edge)), max(0.1 * _count(outlines), _FEW)
    return min(_LOST_ON, key=lambda name: max(sum(shades[at] for at in _LOST_ON[name]), bearable))


def _where(image: Image.Image, test: Callable[[int], bool]) -> Image.Image:
    return image.point([255 * test(value) for value in range(256)])


def _both(one: Image.Image, other: Image.Image) -> Image.Image:
    return ImageChops.darker(one, other)


def _near(mask: Image.Image, reach: tuple[int, int] = (_REACH, _REACH)) -> Image.Image:
    return _where(mask.filter(ImageFilter.BoxBlur(reach)), bool)


def _wider_than(mask: Image.Image, reach: tuple[int, int]) -> Image.Image:
    """The parts in which a box of that reach fits."""
    return _near(_where(mask.filter(ImageFilter.BoxBlur(reach)), lambda value: value > 240), reach)


def _curved(mask: Image.Image) -> Image.Image:
    """Without its long level and upright lines."""
    lines = (_wider_than(mask, reach) for reach in ((_LONG // 2, 0), (0, _LONG // 2)))
    return ImageChops.subtract(mask, _near(ImageChops.lighter(*lines)))


def _count(mask: Image.Image) -> float:
    return ImageStat.Stat(mask).sum[0] / 255
