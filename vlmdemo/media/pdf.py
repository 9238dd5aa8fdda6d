"""PDF pages as pictures."""

import math
import threading
from contextlib import closing
from functools import partial
from pathlib import Path

import pypdfium2
from PIL import Image

from vlmdemo.errors import UserError
from vlmdemo.media.items import Media, Picture
from vlmdemo.media.pages import Pages, page_numbers

_DPI = 200
_LONGEST_SIDE = 8000  # a poster at full resolution would take gigabytes
_PDFIUM = threading.Lock()  # PDFium is not thread-safe


def open_pdf(path: Path, digest: str, wanted: Pages, max_pages: int) -> list[Media]:
    pictures: list[Media] = []
    with _PDFIUM, closing(_open(path)) as document:
        for page in page_numbers(path, len(document), wanted, max_pages):
            index = (page or 1) - 1
            width, height = document.get_page_size(index)
            scale = min(_DPI / 72, _LONGEST_SIDE / max(width, height))
            size = math.ceil(width * scale), math.ceil(height * scale)
            notes = (f"Rendered at {scale * 72:.0f} dpi.",)
            pictures.append(Picture(path, digest, size, notes, partial(_render, path, index, scale), page))
    return pictures


def _open(path: Path) -> pypdfium2.PdfDocument:
    try:
        document = pypdfium2.PdfDocument(path)
    except pypdfium2.PdfiumError as error:
        if "password" in str(error).lower():
            raise UserError(f"{path.name} is locked with a password. Save a copy without one.") from None
        raise
    document.init_forms()  # or filled-in fields render empty
    return document


def _render(path: Path, index: int, scale: float) -> Image.Image:
    with _PDFIUM, closing(_open(path)) as document, closing(document[index].render(scale=scale)) as bitmap:
        return bitmap.to_pil().convert("RGB")
