"""What to put behind a transparent picture: white, unless things would vanish on it."""

from PIL import Image, ImageChops, ImageFilter, ImageStat

BACKINGS = {"white": 255, "grey": 128, "black": 0}
_SIDE, _REACH = 640, 9  # a stroke is thinner than `_REACH` at this size
_LIGHT, _DARK = 215, 70


def backing_for(image: Image.Image, alpha: Image.Image) -> str:
    small = Image.merge("LA", (image.convert("L"), alpha))
    small.thumbnail((_SIDE, _SIDE), Image.Resampling.BOX)
    shade, weight = small.split()
    rim = (
        weight.point(lambda value: 255 * (value < 128))
        .filter(ImageFilter.BoxBlur(_REACH // 2))
        .point(lambda value: 255 * (value > 0))
    )
    light, dark = shade.point(lambda value: 255 * (value > _LIGHT)), shade.point(lambda value: 255 * (value < _DARK))

    def amount(mask: Image.Image | None = None) -> float:
        return ImageStat.Stat(weight, mask).sum[0]

    light_rim, dark_rim = (amount(ImageChops.darker(rim, each)) for each in (light, dark))
    # A white card with print on it has a white rim too, but most of its white lies inside.
    strokes = light_rim > 0.3 * amount(light) and light_rim > 0.1 * amount(rim)
    if not (strokes or amount(light) > 0.9999 * amount()):
        return "white"
    return "grey" if dark_rim > 0.1 * light_rim else "black"
