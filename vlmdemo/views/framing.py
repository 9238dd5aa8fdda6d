"""Choose the part of a picture to show, so that its print is large and yet has room around it."""

from functools import lru_cache

from vlmdemo.core.errors import UserError
from vlmdemo.media import Media, Region, cut_region
from vlmdemo.media.items import PixelBox
from vlmdemo.media.trim import trim_margins

_REGION_MARGIN_SHARE = 0.06  # of the longer side of what is in the region
_MIN_PAGE_SHARE = 0.45  # of a page's width, so that a lone word is not shown huge


@lru_cache(maxsize=32)  # A reply is rendered again for each of its tokens.
def trim_for_display(region: Media) -> Media:
    """Return a region with only a narrow margin around its content. It never reaches beyond what the model saw."""
    left, top, right, bottom = box = _find_content_box(region)
    margin = round(_REGION_MARGIN_SHARE * max(right - left, bottom - top))
    shown_box = _grow_box(box, margin, limit=region.box)
    return region if shown_box == region.box else cut_region(region, Region(shown_box))


def find_print_box(page: Media) -> PixelBox:
    """Return the box around a page's print."""
    left, _, right, _ = box = _find_content_box(page)
    lacking_width = max(_MIN_PAGE_SHARE * page.size[0] - (right - left), 0)
    return _grow_box(box, round(lacking_width / 2), limit=page.box)


def _find_content_box(media: Media) -> PixelBox:
    try:
        return trim_margins(media).box
    except UserError:  # The file can no longer be read, which must not hide what is shown beside it.
        return media.box


def _grow_box(box: PixelBox, margin: int, limit: PixelBox) -> PixelBox:
    left, top, right, bottom = box
    min_left, min_top, max_right, max_bottom = limit
    return (
        max(left - margin, min_left),
        max(top - margin, min_top),
        min(right + margin, max_right),
        min(bottom + margin, max_bottom),
    )
