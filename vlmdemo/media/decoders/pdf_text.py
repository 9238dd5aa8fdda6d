"""Extract a page's words and graphics with PDFium, and judge whether those words stand for the page.

A `page` here is a pypdfium2 `PdfPage`, which has no type information.
"""

import ctypes
import math
import unicodedata
from collections.abc import Iterator
from contextlib import closing
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import pypdfium2
from pypdfium2 import raw as pdfium

from vlmdemo.media.decoders.pdf import open_document
from vlmdemo.media.decoders.pdf_contents import INVISIBLE_RENDER_MODES, repair_text_fields
from vlmdemo.media.decoding import send_heartbeat
from vlmdemo.media.items import Size
from vlmdemo.media.regions import round_box_outward
from vlmdemo.media.text_layer import Box, Graphic, PageWord, TextLayer, join_boxes, measure_area, measure_gap

_MAX_CHARACTERS = 200_000  # No model writes out a page that has more.
_MAX_SHAPES = 3000
_MAX_SEGMENTS = 12  # This much of a shape is searched for a curve.
_LINE_END_HYPHENS = "\x02\ufffe"  # PDFium puts these for a hyphen that ends a line.
_SIZE_CHANGE = 1.2  # Type that is this many times as large or small begins another word.
_WORD_GAP = 0.5  # So does a gap of this many times a character's size.
_MAX_SLANT = 0.15  # This is the sine of twice the angle, so about 4 degrees.
_SUBPIXELS = 16  # PDFium maps points to whole pixels only, so it is asked about a finer grid.
_INK_PICTURE_SIDE = 1600
_MIN_INK_CONTRAST = 12  # Of 255 levels of grey.
_TOUCHING_GAP = 0.01  # Shapes within this share of the page's width belong to one graphic.
_BACKGROUND_SHARE = 0.7  # A shape that covers this much of the page is its background.

_MIN_SCAN_SHARE = 0.5  # Pictures that cover this much of the page may be a scan.
_MAX_STAMP_WORDS = 50
_MIN_OCR_SHARE = 0.3
_MAX_UNREADABLE_SHARE = 0.25
_MIN_VOWEL_SHARE = 0.25


class _Character(NamedTuple):
    text: str
    box: Box
    font_size: float
    is_hidden: bool
    is_slanted: bool
    is_unmapped: bool  # Its font does not say which character it is, so the text is a guess.


class _PixelMap:
    """Converts a page's own coordinates to its picture's pixels, allowing for its rotation and its crop box."""

    def __init__(self, page: Any, size: Size) -> None:
        width, height = size
        converter = pypdfium2.PdfPosConv(page, (0, 0, width * _SUBPIXELS, height * _SUBPIXELS, 0))
        step = max(page.get_size())
        corners = [converter.to_bitmap(x, y) for x, y in ((0, 0), (step, 0), (0, step))]
        origin, along_x, along_y = (complex(*corner) / _SUBPIXELS for corner in corners)
        self._origin = origin
        self._unit_x = (along_x - origin) / step
        self._unit_y = (along_y - origin) / step

    def convert(self, left: float, bottom: float, right: float, top: float) -> Box:
        first = self._origin + left * self._unit_x + bottom * self._unit_y
        second = self._origin + right * self._unit_x + top * self._unit_y
        x0, x1 = sorted((first.real, second.real))
        y0, y1 = sorted((first.imag, second.imag))
        return x0, y0, x1, y1


def extract_text_layer(path: Path, page_index: int, size: Size) -> TextLayer | None:
    """Return a page's text layer, or None if it is empty, garbled, or only a stamp on a scan."""
    with closing(open_document(path)) as document:
        page = _load_flattened_page(document, page_index)
        pixel_map = _PixelMap(page, size)
        with closing(page.get_textpage()) as text_page:
            if text_page.count_chars() > _MAX_CHARACTERS:
                return None
            characters = list(_read_characters(text_page, pixel_map))
        printed = [character for character in characters if not character.text.isspace()]
        if not printed or _is_garbled(printed):
            return None
        words = _keep_inked_words(_group_words(characters), page, size)
        shapes = list(islice(_read_shapes(page, pixel_map), _MAX_SHAPES))
        is_covered = _is_text_under_picture(page, pixel_map, size)

    hidden_share = sum(character.is_hidden for character in printed) / len(printed)
    is_ocr = is_covered or hidden_share >= _MIN_OCR_SHARE
    picture_area = sum(measure_area(shape.box) for shape in shapes if shape.has_picture)
    may_be_scan = picture_area >= _MIN_SCAN_SHARE * math.prod(size)
    is_stamp = may_be_scan and not is_ocr and len(words) <= _MAX_STAMP_WORDS
    if is_stamp or not words:
        return None
    return TextLayer(tuple(words), _group_shapes(shapes, size), size, is_ocr)


def _load_flattened_page(document: Any, page_index: int) -> Any:
    """Return the page with its filled fields and annotations made part of its content. The file is not changed."""
    with closing(document[page_index]) as page:
        repair_text_fields(page)
    document.init_forms()
    with closing(document[page_index]) as page:
        pdfium.FPDFPage_Flatten(page, pdfium.FLAT_NORMALDISPLAY)
    return document[page_index]  # Flattening shows only in a page that is loaded after it.


def _read_characters(text_page: Any, pixel_map: _PixelMap) -> Iterator[_Character]:
    handle = text_page.raw
    matrix = pdfium.FS_MATRIX()
    for index in range(text_page.count_chars()):
        send_heartbeat()
        code = pdfium.FPDFText_GetUnicode(handle, index)
        text = chr(code) if 0 < code <= 0x10FFFF else "\ufffd"
        pdfium.FPDFText_GetMatrix(handle, index, matrix)
        render_mode = pdfium.FPDFTextObj_GetTextRenderMode(pdfium.FPDFText_GetTextObject(handle, index))
        yield _Character(
            text="-" if text in _LINE_END_HYPHENS else text,
            box=pixel_map.convert(*text_page.get_charbox(index, loose=True)),
            font_size=abs(pdfium.FPDFText_GetFontSize(handle, index)) * math.hypot(matrix.c, matrix.d),
            is_hidden=render_mode in INVISIBLE_RENDER_MODES,
            is_slanted=abs(math.sin(2 * math.atan2(matrix.b, matrix.a))) > _MAX_SLANT,
            is_unmapped=pdfium.FPDFText_HasUnicodeMapError(handle, index) == 1,
        )


def _is_garbled(characters: list[_Character]) -> bool:
    """Return whether the fonts give wrong characters for their glyphs, in one of the three common ways."""
    texts = [character.text for character in characters]
    unreadable_count = sum(text == "\ufffd" or unicodedata.category(text) in ("Cc", "Co", "Cn") for text in texts)
    if unreadable_count > _MAX_UNREADABLE_SHARE * len(texts):
        return True

    letters = [text for text in texts if text.isalpha()]
    # Another alphabet that is read as Latin-1 comes out as nothing but accented letters.
    if sum("\xc0" <= letter <= "\xff" for letter in letters) > 0.6 * len(letters):
        return True

    # Without a map, PDFium gives a glyph's number. That is right for some old fonts, whose text then has vowels.
    is_mostly_unmapped = sum(character.is_unmapped for character in characters) > len(characters) / 2
    vowel_count = sum(letter in "aeiouAEIOU" for letter in letters)
    return is_mostly_unmapped and vowel_count < _MIN_VOWEL_SHARE * len(texts)


def _group_words(characters: list[_Character]) -> Iterator[PageWord]:
    word: list[_Character] = []
    starts_line = True
    is_script = False
    for character in characters:
        if word and (character.text.isspace() or _begins_word(word[-1], character)):
            yield _make_word(word, starts_line, is_script)
            starts_line = False
            is_script = not character.text.isspace() and character.font_size * _SIZE_CHANGE < word[-1].font_size
            word = []
        if character.text in "\r\n":
            starts_line = True
        elif not character.text.isspace():
            word.append(character)
    if word:
        yield _make_word(word, starts_line, is_script)


def _begins_word(previous: _Character, character: _Character) -> bool:
    smaller, larger = sorted((previous.font_size, character.font_size))
    left, top, right, bottom = previous.box
    is_apart = measure_gap(previous.box, character.box) > _WORD_GAP * max(right - left, bottom - top)
    is_ideograph = any(unicodedata.east_asian_width(text) == "W" for text in (previous.text, character.text))
    return larger > _SIZE_CHANGE * smaller or is_apart or is_ideograph


def _make_word(characters: list[_Character], starts_line: bool, is_script: bool) -> PageWord:
    halves = "".join(character.text for character in characters)
    # PDFium gives a character beyond the first 65,536, such as a mathematical italic, as two surrogates.
    text = halves.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    box = join_boxes(*(character.box for character in characters))
    return PageWord(text, box, starts_line, is_script, characters[0].is_slanted)


def _keep_inked_words(words: Iterator[PageWord], page: Any, size: Size) -> list[PageWord]:
    """Leave out the words that nobody can see: those that are white, painted over, or outside the page."""
    with closing(page.render(scale=_INK_PICTURE_SIDE / max(page.get_size()))) as bitmap:
        picture = bitmap.to_pil().convert("L")
    scale = max(picture.size) / max(size)
    inked_words = []
    for word in words:
        left, top, right, bottom = round_box_outward(value * scale for value in word.box)
        left, top, right, bottom = max(left, 0), max(top, 0), min(right, picture.width), min(bottom, picture.height)
        if left >= right or top >= bottom:
            continue
        darkest, lightest = picture.crop((left, top, right, bottom)).getextrema()
        if lightest - darkest >= _MIN_INK_CONTRAST:
            inked_words.append(word)
    return inked_words


def _read_shapes(page: Any, pixel_map: _PixelMap) -> Iterator[Graphic]:
    for kind in (pdfium.FPDF_PAGEOBJ_IMAGE, pdfium.FPDF_PAGEOBJ_PATH):
        is_picture = kind == pdfium.FPDF_PAGEOBJ_IMAGE
        for shape in page.get_objects([kind]):
            is_curved = not is_picture and _has_curve(shape)
            yield Graphic(_locate(shape, pixel_map), is_picture, int(is_curved))


def _locate(page_object: Any, pixel_map: _PixelMap) -> Box:
    bounds = page_object.get_bounds()
    container = page_object.container
    while container:
        bounds = container.get_matrix().on_rect(*bounds)
        container = container.container
    return pixel_map.convert(*bounds)


def _has_curve(path: Any) -> bool:
    points = []
    for index in range(min(pdfium.FPDFPath_CountSegments(path), _MAX_SEGMENTS)):
        segment = pdfium.FPDFPath_GetPathSegment(path, index)
        x, y = ctypes.c_float(), ctypes.c_float()
        pdfium.FPDFPathSegment_GetPoint(segment, x, y)
        points.append((x.value, y.value, pdfium.FPDFPathSegment_GetType(segment)))
    return any(
        kind != pdfium.FPDF_SEGMENT_MOVETO and min(abs(x1 - x0), abs(y1 - y0)) > 1
        for (x0, y0, _), (x1, y1, kind) in pairwise(points)
    )


def _is_text_under_picture(page: Any, pixel_map: _PixelMap, size: Size) -> bool:
    """Return whether a picture of the whole page is drawn after most of the text, which is how some OCR hides it."""
    text_count = 0
    covered_count = 0
    for page_object in page.get_objects([pdfium.FPDF_PAGEOBJ_TEXT, pdfium.FPDF_PAGEOBJ_IMAGE]):
        if page_object.type == pdfium.FPDF_PAGEOBJ_TEXT:
            text_count += 1
        elif measure_area(_locate(page_object, pixel_map)) >= _BACKGROUND_SHARE * math.prod(size):
            covered_count = text_count
    return covered_count > text_count / 2


def _group_shapes(shapes: list[Graphic], size: Size) -> tuple[Graphic, ...]:
    graphics: list[Graphic] = []
    for shape in shapes:
        send_heartbeat()
        if measure_area(shape.box) >= _BACKGROUND_SHARE * math.prod(size):
            continue
        touching = [shape]
        apart: list[Graphic] = []
        for graphic in graphics:
            is_touching = measure_gap(graphic.box, shape.box) <= _TOUCHING_GAP * size[0]
            (touching if is_touching else apart).append(graphic)
        joined = Graphic(
            box=join_boxes(*(graphic.box for graphic in touching)),
            has_picture=any(graphic.has_picture for graphic in touching),
            curve_count=sum(graphic.curve_count for graphic in touching),
        )
        graphics = [*apart, joined]
    return tuple(graphics)
