"""PDF pages as pictures."""

import math
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import pypdfium2
from PIL import Image

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.media.decoders.pdf_contents import Structure, missing_text, own_values, scan_scale
from vlmdemo.media.items import PixelBox, Size
from vlmdemo.media.pages import Pages, page_numbers
from vlmdemo.media.reading import Found

_DPI = 200
_MOST_PIXELS = 40e6  # a poster at full resolution would take gigabytes


def open_pdf(path: Path, wanted: Pages, settings: Settings) -> Iterator[Found]:
    most = min(_MOST_PIXELS, settings.max_megapixels * 1e6)
    with closing(_open(path)) as document, path.open("rb") as file:
        structure = Structure(file)
        for number in page_numbers(path, len(document), wanted, settings.max_pages):
            with closing(document[index := (number or 1) - 1]) as page:
                (width, height), scanned, lacking = page.get_size(), scan_scale(page), missing_text(page)
            inch = 72 / structure.unit(index)  # in the page's units
            scale = min(max(_DPI / inch, scanned), math.sqrt(most / (width * height)), 30_000 / max(width, height))
            size = math.ceil(round(width * scale, 3)), math.ceil(round(height * scale, 3))
            note = f"Rendered at {round(scale * inch) or float(f'{scale * inch:.1g}')} dpi."
            if scanned > 1.05 * scale:
                note += f" Its scan has {scanned * inch:.0f} dpi: choose a region to get that detail."
            notes = (*structure.notes, *lacking, note)
            render = partial(_render, path, index, scale, size)
            yield Found(size, notes, render, number, scalable=True, page_count=len(document))


class _Document(pypdfium2.PdfDocument):
    def get_formtype(self) -> int:
        """Merging or splitting a form drops its list of fields, and leaves them on the pages."""
        return pypdfium2.raw.FORMTYPE_ACRO_FORM


def _open(path: Path) -> pypdfium2.PdfDocument:
    try:
        document = _Document(path)
    except pypdfium2.PdfiumError as error:
        if "password" in str(error).lower():
            raise UserError(f"{path.name} is locked with a password. Save a copy without one.") from None
        raise
    return document


def _render(
    path: Path,
    index: int,
    scale: float,
    whole: Size,
    _side: int | None,
    box: PixelBox | None = None,
    size: Size = (0, 0),
) -> Image.Image:
    """The page, or else its `box` at that `size`."""
    with closing(_open(path)) as document:
        with closing(document[index]) as page:
            own_values(page)
        document.init_forms()  # or filled-in fields render empty
        page, crop = document[index], [0.0] * 4
        if box:
            left, top, right, bottom = (at / whole[axis % 2] * page.get_size()[axis % 2] for axis, at in enumerate(box))
            crop = [left, page.get_height() - bottom, page.get_width() - right, top]  # what to leave off each side
            scale = max(size) / max(right - left, bottom - top)
        with closing(page.render(scale=scale, crop=crop)) as bitmap:
            image = bitmap.to_pil().convert("RGB")
    size = size if box else whole
    return image if image.size == size else image.resize(size)  # a rounding apart
