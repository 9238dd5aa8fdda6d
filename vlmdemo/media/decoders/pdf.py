"""Render the pages of a PDF as pictures, with PDFium.

A page is measured in *units*, which are points (1/72 inch) unless its UserUnit makes them larger. A *scale* is a
number of pixels to one unit.
"""

import math
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pypdfium2
from PIL import Image

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.media.decoders.pdf_contents import (
    PdfStructure,
    find_scan_scale,
    list_missing_text_notes,
    repair_text_fields,
)
from vlmdemo.media.decoding import MediaInfo
from vlmdemo.media.items import PixelBox, Size
from vlmdemo.media.pages import Pages, select_pages

_POINTS_PER_INCH = 72
_DEFAULT_DPI = 200
_MAX_PIXELS = 40e6  # A poster at full resolution would take gigabytes.
_MAX_SIDE = 30_000
_NOTABLY_FINER = 1.05  # A scan that is this many times as fine as its rendering gets a note.


class _PageSource(NamedTuple):
    """Where a page is, and how it is rendered as a whole."""

    path: Path
    page_index: int
    scale: float
    size: Size


class _FormDocument(pypdfium2.PdfDocument):
    """A document that always claims to be a form, so that PDFium draws any fields that it has.

    Merging or splitting a form drops the document's list of fields, but leaves the fields on their pages.
    """

    def get_formtype(self) -> int:
        return pypdfium2.raw.FORMTYPE_ACRO_FORM


def probe_pdf(path: Path, pages: Pages, settings: Settings) -> Iterator[MediaInfo]:
    """Yield a description of each wanted page. It is rendered at 200 dpi, or at its scan's resolution if higher."""
    max_pixels = min(_MAX_PIXELS, settings.max_megapixels * 1e6)
    with closing(open_document(path)) as document, path.open("rb") as file:
        structure = PdfStructure(file)
        for page_number in select_pages(path, len(document), pages, settings.max_pages):
            page_index = page_number - 1 if page_number else 0
            with closing(document[page_index]) as page:
                width, height = page.get_size()
                scan_scale = find_scan_scale(page)
                missing_text_notes = list_missing_text_notes(page)

            units_per_inch = _POINTS_PER_INCH / structure.read_user_unit(page_index)
            wanted_scale = max(_DEFAULT_DPI / units_per_inch, scan_scale)
            max_scale_by_area = math.sqrt(max_pixels / (width * height))
            max_scale_by_side = _MAX_SIDE / max(width, height)
            scale = min(wanted_scale, max_scale_by_area, max_scale_by_side)
            # Rounding first keeps a floating-point error from adding a pixel.
            size = (math.ceil(round(width * scale, 3)), math.ceil(round(height * scale, 3)))

            yield MediaInfo(
                size=size,
                notes=(*structure.notes, *missing_text_notes, _describe_resolution(scale, scan_scale, units_per_inch)),
                read=partial(_render_page, _PageSource(path, page_index, scale, size)),
                page=page_number,
                page_count=len(document),
                scalable=True,
            )


def _describe_resolution(scale: float, scan_scale: float, units_per_inch: float) -> str:
    dpi = scale * units_per_inch
    rounded_dpi: float = round(dpi)
    if rounded_dpi == 0:  # This happens for a huge drawing.
        rounded_dpi = float(f"{dpi:.1g}")
    note = f"Rendered at {rounded_dpi} dpi."
    if scan_scale > _NOTABLY_FINER * scale:
        note += f" Its scan has {scan_scale * units_per_inch:.0f} dpi: choose a region to get that detail."
    return note


def open_document(path: Path) -> pypdfium2.PdfDocument:
    try:
        return _FormDocument(path)
    except pypdfium2.PdfiumError as error:
        if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD:
            raise UserError(f"{path.name} is locked with a password. Save a copy without one.") from None
        raise


def _render_page(
    source: _PageSource, _min_long_side: int | None, box: PixelBox | None = None, region_size: Size = (0, 0)
) -> Image.Image:
    """Return the whole page or, given a `box` in the whole page's pixels, that region at `region_size`."""
    with closing(open_document(source.path)) as document:
        with closing(document[source.page_index]) as page:
            repair_text_fields(page)
        # Without `init_forms`, filled-in fields render empty. It affects only the pages that are loaded after it,
        # which is why the repaired page is loaded a second time.
        document.init_forms()
        page = document[source.page_index]

        if box:
            page_width, page_height = page.get_size()
            width_px, height_px = source.size
            left = box[0] / width_px * page_width
            top = box[1] / height_px * page_height
            right = box[2] / width_px * page_width
            bottom = box[3] / height_px * page_height
            margins = (left, page_height - bottom, page_width - right, top)  # PDFium takes them in this order.
            scale = max(region_size) / max(right - left, bottom - top)
            size = region_size
        else:
            margins = (0, 0, 0, 0)
            scale = source.scale
            size = source.size

        with closing(page.render(scale=scale, crop=margins)) as bitmap:
            image = bitmap.to_pil().convert("RGB")
    if image.size != size:  # PDFium may round differently.
        image = image.resize(size)
    return image
