"""A font for a text. Pillow's own has little beyond ASCII, so the system's are tried for the rest."""

import unicodedata
from contextlib import suppress
from functools import cache

from PIL import ImageFont

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

# Found by name on Linux, macOS and Windows; those with Chinese, Japanese and Korean last.
_SYSTEM = ("DejaVuSans.ttf", "arial.ttf", "Arial Unicode.ttf", "NotoSansCJK-Regular.ttc", "msyh.ttc", "malgun.ttf")


def legible(text: str, size: int) -> tuple[str, Font]:
    """The text on one line, and a font that has all its characters. If none has, they are spelled in ASCII."""
    text = " ".join(text.split())
    for name in (_SYSTEM[0], None, *_SYSTEM[1:]):  # the first has most, so that the lines of a picture match
        if (font := _font(name, size)) and all(_has(name, letter) for letter in text):
            return text, font
    plain = unicodedata.normalize("NFKD", text.replace("×", "x"))
    letters = (letter if letter.isascii() else "?" for letter in plain if not unicodedata.combining(letter))
    return "".join(letters), ImageFont.load_default(size)


@cache
def _font(name: str | None, size: int) -> Font | None:
    with suppress(OSError):
        return ImageFont.truetype(name, size) if name else ImageFont.load_default(size)
    return None


@cache
def _has(name: str | None, letter: str) -> bool:
    """A missing character is drawn like one that no font has."""
    font = _font(name, 16)
    return letter.isascii() or (font is not None and bytes(font.getmask(letter)) != bytes(font.getmask("\U0010ffff")))
