"""Choose a font that can draw a text. Pillow's built-in font has little beyond ASCII, so system fonts are tried too."""

import unicodedata
from functools import cache

from PIL import ImageFont

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

_BUILT_IN_FONT = None
# Pillow finds these by name on Linux, macOS and Windows, and they are tried in this order. DejaVu Sans covers most
# texts, so it goes before the built-in font, and the lines of one picture usually match. The fonts for Chinese,
# Japanese and Korean come last.
_FONT_NAMES = (
    "DejaVuSans.ttf",
    _BUILT_IN_FONT,
    "arial.ttf",
    "Arial Unicode.ttf",
    "NotoSansCJK-Regular.ttc",
    "msyh.ttc",
    "malgun.ttf",
)
_NONCHARACTER = "\U0010ffff"  # No font has a glyph for it.
_PROBE_SIZE = 16


def choose_font(text: str, size: int) -> tuple[str, Font]:
    """Return the text on one line, and a font that has all its characters. If none has, the text is put in ASCII."""
    text = " ".join(text.split())
    for font_name in _FONT_NAMES:
        font = _load_font(font_name, size)
        if font and all(_has_glyph(font_name, character) for character in text):
            return text, font
    return _convert_to_ascii(text), ImageFont.load_default(size)


def _convert_to_ascii(text: str) -> str:
    """Drop the accents, and put a question mark for any other character outside ASCII."""
    decomposed = unicodedata.normalize("NFKD", text.replace("×", "x"))
    unaccented = [character for character in decomposed if not unicodedata.combining(character)]
    return "".join(character if character.isascii() else "?" for character in unaccented)


@cache
def _load_font(font_name: str | None, size: int) -> Font | None:
    """Return the font, or None if this machine lacks it."""
    try:
        if font_name is _BUILT_IN_FONT:
            return ImageFont.load_default(size)
        return ImageFont.truetype(font_name, size)
    except OSError:
        return None


@cache
def _has_glyph(font_name: str | None, character: str) -> bool:
    """Return whether a font has a character. It draws all those that it lacks as the same placeholder."""
    if character.isascii():
        return True
    font = _load_font(font_name, _PROBE_SIZE)
    if font is None:
        return False
    return bytes(font.getmask(character)) != bytes(font.getmask(_NONCHARACTER))
