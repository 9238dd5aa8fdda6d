"""What to put behind a transparent picture: white, unless lettering would vanish on it."""

from collections.abc import Callable

from PIL import Image, ImageChops, ImageFilter, ImageStat

BACKINGS = {"white": 255, "grey": 128, "black": 0}
_SIDE, _REACH, _LONG = 800, 3, 70  # pixels: of the copy that is judged; of an edge; of a line that is no letter's
_WHITE, _PALE, _DARK = 225, 200, 100


def backing_for(image: Image.Image, alpha: Image.Image) -> str:
    small = Image.merge("LA", (image.convert("L"), alpha))
    small.thumbnail((_SIDE, _SIDE), Image.Resampling.BOX)
    shade, opacity = small.split()
    solid = _where(opacity, lambda value: value > 100)
    white, inked, dark = (
        _both(solid, _where(shade, test))
        for test in (lambda value: value > _WHITE, lambda value: value < _PALE, lambda value: value < _DARK)
    )
    if not _count(inked):
        return "black" if _count(white) > _count(solid) / 2 else "white"
    edge = _near(_where(opacity, lambda value: value <= 100))
    # Not the pale fringe of dark print, and not rules, grids or the sides of a card.
    strokes = _curved(ImageChops.subtract(_both(white, edge), _near(inked)))
    dark_strokes = _curved(_both(dark, edge))
    if _count(strokes) < max(0.04 * _count(white), 0.2 * _count(dark_strokes), 30):
        return "white"
    return "grey" if _count(dark_strokes) > 0.1 * _count(strokes) else "black"


def _where(image: Image.Image, test: Callable[[int], bool]) -> Image.Image:
    return image.point([255 * test(value) for value in range(256)])


def _both(one: Image.Image, other: Image.Image) -> Image.Image:
    return ImageChops.darker(one, other)


def _near(mask: Image.Image, reach: tuple[int, int] = (_REACH, _REACH)) -> Image.Image:
    return _where(mask.filter(ImageFilter.BoxBlur(reach)), bool)


def _curved(mask: Image.Image) -> Image.Image:
    """Without its long level and upright lines."""
    lines = (
        _near(_where(mask.filter(ImageFilter.BoxBlur(reach)), lambda value: value > 240), reach)
        for reach in ((_LONG // 2, 0), (0, _LONG // 2))
    )
    return ImageChops.subtract(mask, _near(ImageChops.lighter(*lines)))


def _count(mask: Image.Image) -> float:
    return ImageStat.Stat(mask).sum[0] / 255
