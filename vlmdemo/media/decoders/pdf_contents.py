"""Find what a PDF holds that simply drawing its pages at a fixed resolution would lose.

That is a scan's finer detail, the values of some form fields, text whose font is missing, and the content of an XFA
form or a portfolio. A `page` here is a pypdfium2 `PdfPage`, which has no type information.
"""

import ctypes
import math
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import IO, Any, NamedTuple

from pypdfium2 import raw as pdfium

# These are shares of the page's area. A page is a scan if its pictures cover enough of it, and far less is enough if
# there is no printed text beside them. Very little text is a scanner's footer or a page number, and counts as none.
_MIN_SCAN_SHARE_BESIDE_TEXT = 0.5
_MIN_SCAN_SHARE_ALONE = 0.03
_MAX_FOOTER_SHARE = 0.005

# Text in these render modes is not painted, as in a scan's searchable layer.
INVISIBLE_RENDER_MODES = (pdfium.FPDF_TEXTRENDERMODE_INVISIBLE, pdfium.FPDF_TEXTRENDERMODE_CLIP)
_MAX_FONT_NAME_CHARS = 60
_PROBE_FONT_SIZE = 10

_MIN_USER_UNIT = 0.01
_MAX_USER_UNIT = 75_000

# A form field is drawn by its *appearance stream*, a small program of PDF operators.
_DRAWS_TEXT = re.compile(
    r"""
    (?<!\(\))(?<!\(\)[ ])\b(?:Tj|TJ|Do)\b  # It shows a string that is not empty, or draws an object that may show one.
    | \)\s*['"]                            # It moves to the next line and shows a string.
    """,
    re.VERBOSE,
)
_TEXT_FIELD_OR_BLANK = re.compile(r"/Tx\s+BMC|^\s*$")  # "/Tx BMC" begins the part where a text field's value goes.
_EMPTY_STRING_BYTES = 2  # PDFium measures a string in UTF-16, with its terminating zero.

_XFA_NOTE = "This is an XFA form, whose content is not shown. Open it in Adobe Reader and print it to PDF."
_PORTFOLIO_NOTE = "This is a portfolio, and only its cover was read. Save the documents inside it one by one."


class PdfStructure:
    """Reads with pypdf what PDFium does not report.

    PDFium draws some files that pypdf gives up on, so any error here only means that nothing is known.
    """

    def __init__(self, file: IO[bytes]) -> None:
        from pypdf import PdfReader

        self.notes: list[str] = []  # They say what no page of this document shows.
        self._reader: PdfReader | None = None
        with suppress(Exception):
            self._reader = PdfReader(file)
            catalog = self._reader.root_object
            if "/Collection" in catalog:
                self.notes.append(_PORTFOLIO_NOTE)
            if _is_dynamic_xfa_form(catalog):
                self.notes.append(_XFA_NOTE)

    def read_user_unit(self, page_index: int) -> float:
        """Return the size of a page's unit in points. It is 1 except in large drawings."""
        if self._reader is not None:
            with suppress(Exception):
                user_unit = float(self._reader.pages[page_index].user_unit)
                return min(max(user_unit, _MIN_USER_UNIT), _MAX_USER_UNIT)
        return 1


def _is_dynamic_xfa_form(catalog: Any) -> bool:
    """Return whether the document's content is only in its XFA data, so that its pages are a stand-in."""
    if "/AcroForm" not in catalog or "/XFA" not in catalog["/AcroForm"]:
        return False
    form = catalog["/AcroForm"]
    if "/NeedsRendering" in catalog and catalog["/NeedsRendering"].value:
        return True
    has_ordinary_fields = "/Fields" in form and bool(form["/Fields"])
    return not has_ordinary_fields


def repair_text_fields(page: Any) -> None:
    """Make each text field of a page show the value that it holds. The file itself is not changed."""
    for index in range(pdfium.FPDFPage_GetAnnotCount(page)):
        annotation = pdfium.FPDFPage_GetAnnot(page, index)
        is_field = pdfium.FPDFAnnot_GetSubtype(annotation) == pdfium.FPDF_ANNOT_WIDGET
        # Checkboxes and radio buttons have an appearance state, under the key AS.
        if is_field and not pdfium.FPDFAnnot_HasKey(annotation, b"AS"):
            _repair_text_field(annotation, unique_name=f"vlmdemo {index}")
        pdfium.FPDFPage_CloseAnnot(annotation)


def _repair_text_field(field: Any, unique_name: str) -> None:
    """Repair one field. Its name is under the key T, and its value under V, unless it inherits its parent's."""
    appearance = _read_appearance_stream(field)
    has_own_value = pdfium.FPDFAnnot_GetValueType(field, b"V") == pdfium.FPDF_OBJECT_STRING
    if has_own_value:
        # Fields of one name share a value, and copies of a form that were merged have the same names.
        name_buffer = ctypes.create_string_buffer(f"{unique_name}\0".encode("utf-16-le"))
        pdfium.FPDFAnnot_SetStringValue(field, b"T", ctypes.cast(name_buffer, pdfium.FPDF_WIDESTRING))
        may_hold_text = pdfium.FPDFAnnot_GetStringValue(field, b"V", None, 0) > _EMPTY_STRING_BYTES
    else:
        may_inherit_value = pdfium.FPDFAnnot_HasKey(field, b"Parent")
        may_be_text_field = _TEXT_FIELD_OR_BLANK.search(appearance) is not None
        may_hold_text = may_inherit_value and may_be_text_field
    if may_hold_text and not _DRAWS_TEXT.search(appearance):
        # Without an appearance stream, PDFium generates one from the value.
        pdfium.FPDFAnnot_SetAP(field, pdfium.FPDF_ANNOT_APPEARANCEMODE_NORMAL, None)


def _read_appearance_stream(field: Any) -> str:
    mode = pdfium.FPDF_ANNOT_APPEARANCEMODE_NORMAL
    length = pdfium.FPDFAnnot_GetAP(field, mode, None, 0)
    buffer = ctypes.create_string_buffer(length)
    pdfium.FPDFAnnot_GetAP(field, mode, ctypes.cast(buffer, ctypes.POINTER(pdfium.FPDF_WCHAR)), length)
    return buffer.raw.decode("utf-16-le", "replace").rstrip("\0")


class _PlacedPicture(NamedTuple):
    scale: float  # Its pixels to one unit of the page.
    area: float  # What it covers, in square units.


def find_scan_scale(page: Any) -> float:
    """Return the resolution of a scanned page, in pixels to one of its units, or 0 if it is not a scan.

    A scanner may store a page as strips, or as layers of different resolutions. So this is the highest resolution
    that enough of the page has.
    """
    pictures = _list_pictures(page)
    if not pictures:
        return 0
    page_area = math.prod(page.get_size())
    has_printed_text = _measure_text_area(page) > _MAX_FOOTER_SHARE * page_area
    min_share = _MIN_SCAN_SHARE_BESIDE_TEXT if has_printed_text else _MIN_SCAN_SHARE_ALONE
    covered_area = 0.0
    for picture in sorted(pictures, key=lambda picture: picture.scale, reverse=True):
        covered_area += picture.area
        if covered_area >= min_share * page_area:
            return picture.scale
    return 0


def _list_pictures(page: Any) -> list[_PlacedPicture]:
    pictures = []
    for image in page.get_objects([pdfium.FPDF_PAGEOBJ_IMAGE]):
        # An image's matrix maps a square of one unit into whatever contains it, which may have a matrix of its own.
        matrix = image.get_matrix()
        container = image.container
        while container:
            matrix = matrix.multiply(container.get_matrix())
            container = container.container
        area = abs(matrix.a * matrix.d - matrix.b * matrix.c)
        if area:
            pixel_count = math.prod(image.get_px_size())
            pictures.append(_PlacedPicture(scale=math.sqrt(pixel_count / area), area=area))
    return pictures


def _measure_text_area(page: Any) -> float:
    area = 0.0
    for text_object in _find_visible_text(page):
        left, bottom, right, top = text_object.get_bounds()
        area += (right - left) * (top - bottom)
    return area


def _find_visible_text(page: Any) -> Iterator[Any]:
    for text_object in page.get_objects([pdfium.FPDF_PAGEOBJ_TEXT]):
        if pdfium.FPDFTextObj_GetTextRenderMode(text_object) not in INVISIBLE_RENDER_MODES:
            yield text_object


def list_missing_text_notes(page: Any) -> list[str]:
    """Return one note if a font is not embedded and this machine has no substitute for its letters, or else none."""
    text_without_font = [
        text_object
        for text_object in _find_visible_text(page)
        if not pdfium.FPDFFont_GetIsEmbedded(pdfium.FPDFTextObj_GetFont(text_object))
    ]
    if not text_without_font:
        return []
    with closing(page.get_textpage()) as text_page:
        for text_object in text_without_font:
            text_object.textpage = text_page  # Its text can be extracted only with this.
            if _has_missing_glyphs(text_object):
                font_name = text_object.get_font().get_base_name()[:_MAX_FONT_NAME_CHARS]
                return [
                    f"Some text is missing: its font, {font_name}, is neither in the file "
                    "nor on this machine. Export the PDF again with its fonts embedded. If this machine has no font "
                    "for that script, installing one such as Noto Sans CJK may be enough."
                ]
    return []


def _has_missing_glyphs(text_object: Any) -> bool:
    """Return whether the substitute font lacks any of the text's letters beyond ASCII."""
    text = text_object.extract()
    _, bottom, _, top = text_object.get_bounds()
    if bottom == top and not text.strip().isascii():
        return True  # With no substitute at all, the text has no height, and its letters cannot be identified.
    font = pdfium.FPDFTextObj_GetFont(text_object)
    letters = {character for character in text if character.isalpha() and not character.isascii()}
    return not all(pdfium.FPDFFont_GetGlyphPath(font, ord(letter), _PROBE_FONT_SIZE) for letter in letters)
