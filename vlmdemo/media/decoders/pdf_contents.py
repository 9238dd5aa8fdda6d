"""What a PDF holds that drawing its pages at a fixed resolution would lose."""

import ctypes
import math
import re
from contextlib import closing, suppress
from typing import IO, Any

from pypdfium2 import raw

_LEAST_SCAN, _LEAST_BARE_SCAN = 0.5, 0.03  # of the area, for pictures to be a scan: beside text, and with none
_MOST_STAMP = 0.005  # of the area, for text to be a scanner's footer or a page number
_SHOWS_TEXT = re.compile(r"""(?<!\(\))(?<!\(\) )\b(?:Tj|TJ|Do)\b|\)\s*['"]""")  # operators, in a field's appearance
_EMPTY_FIELD = re.compile(r"/Tx\s+BMC|^\s*$")
_INVISIBLE = (3, 7)  # ways to render text, as in a scan's searchable layer

_XFA = "This is an XFA form, whose content is not shown. Open it in Adobe Reader and print it to PDF."
_PORTFOLIO = "This is a portfolio, and only its cover was read. Save the documents inside it one by one."


class Structure:
    """What PDFium does not tell. It draws files that pypdf gives up on, so then nothing is known."""

    def __init__(self, file: IO[bytes]) -> None:
        from pypdf import PdfReader

        self.notes: list[str] = []
        with suppress(Exception):
            self._reader = PdfReader(file)
            catalog: Any = self._reader.root_object
            self.notes += [_PORTFOLIO] if "/Collection" in catalog else []
            form = catalog["/AcroForm"]
            stated = "/NeedsRendering" in catalog and catalog["/NeedsRendering"].value
            self.notes += [_XFA] if "/XFA" in form and (stated or "/Fields" not in form or not form["/Fields"]) else []

    def unit(self, index: int) -> float:
        """In points. Large drawings have more than 1."""
        with suppress(Exception):
            return min(max(float(self._reader.pages[index].user_unit), 0.01), 75_000)
        return 1


def own_values(page: Any) -> None:
    """Makes each text field show the value that it holds. The file itself is not changed."""
    for at in range(raw.FPDFPage_GetAnnotCount(page)):
        field = raw.FPDFPage_GetAnnot(page, at)
        if raw.FPDFAnnot_GetSubtype(field) == raw.FPDF_ANNOT_WIDGET and not raw.FPDFAnnot_HasKey(field, b"AS"):
            drawn, has_text = _appearance(field), raw.FPDFAnnot_GetValueType(field, b"V") == raw.FPDF_OBJECT_STRING
            if has_text:
                # Fields of one name share a value, and copies of a form that were merged have the same names.
                name = ctypes.create_string_buffer(f"vlmdemo {at}\0".encode("utf-16-le"))
                raw.FPDFAnnot_SetStringValue(field, b"T", ctypes.cast(name, raw.FPDF_WIDESTRING))
            filled = has_text and raw.FPDFAnnot_GetStringValue(field, b"V", None, 0) > 2
            may_inherit = not has_text and raw.FPDFAnnot_HasKey(field, b"Parent") and _EMPTY_FIELD.search(drawn)
            if (filled or may_inherit) and not _SHOWS_TEXT.search(drawn):
                raw.FPDFAnnot_SetAP(field, raw.FPDF_ANNOT_APPEARANCEMODE_NORMAL, None)  # so that one is made
        raw.FPDFPage_CloseAnnot(field)


def _appearance(field: Any) -> str:
    normal = raw.FPDF_ANNOT_APPEARANCEMODE_NORMAL
    content = ctypes.create_string_buffer(raw.FPDFAnnot_GetAP(field, normal, None, 0))
    raw.FPDFAnnot_GetAP(field, normal, ctypes.cast(content, ctypes.POINTER(raw.FPDF_WCHAR)), len(content))
    return content.raw.decode("utf-16-le", "replace").rstrip("\0")


def scan_scale(page: Any) -> float:
    """Pixels to a unit of the page, or 0 if it is no scan. A scanner may store a page as strips, or as layers."""
    found = []
    for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]):
        matrix, outer = image.get_matrix(), image
        while outer := outer.container:
            matrix = matrix.multiply(outer.get_matrix())
        if area := abs(matrix.a * matrix.d - matrix.b * matrix.c):
            found.append((math.sqrt(math.prod(image.get_px_size()) / area), area))
    if not found:
        return 0
    texts = page.get_objects([raw.FPDF_PAGEOBJ_TEXT])
    boxes = (each.get_bounds() for each in texts if raw.FPDFTextObj_GetTextRenderMode(each) not in _INVISIBLE)
    printed, whole = sum((right - left) * (top - low) for left, low, right, top in boxes), math.prod(page.get_size())
    covered, least = 0.0, (_LEAST_SCAN if printed > _MOST_STAMP * whole else _LEAST_BARE_SCAN) * whole
    for scale, area in sorted(found, reverse=True):
        if (covered := covered + area) >= least:
            return scale
    return 0


def missing_text(page: Any) -> list[str]:
    """A note, if a font that is not embedded has no stand-in here for its letters."""
    borrowed = [
        each
        for each in page.get_objects([raw.FPDF_PAGEOBJ_TEXT])
        if not raw.FPDFFont_GetIsEmbedded(raw.FPDFTextObj_GetFont(each))
        and raw.FPDFTextObj_GetTextRenderMode(each) not in _INVISIBLE
    ]
    if not borrowed:
        return []
    with closing(page.get_textpage()) as text:
        for each in borrowed:
            each.textpage, font = text, raw.FPDFTextObj_GetFont(each)
            letters = {letter for letter in each.extract() if letter.isalpha() and not letter.isascii()}
            _, bottom, _, top = each.get_bounds()
            # With no stand-in at all, the text has no height and its letters cannot be told.
            flat = bottom == top and not each.extract().strip().isascii()
            if flat or not all(raw.FPDFFont_GetGlyphPath(font, ord(letter), 10) for letter in letters):
                return [
                    f"Some text is missing: its font, {each.get_font().get_base_name()[:60]}, is neither in the file "
                    "nor on this machine. Export the PDF again with its fonts embedded. If this machine has no font "
                    "for that script, installing one such as Noto Sans CJK may be enough."
                ]
    return []
