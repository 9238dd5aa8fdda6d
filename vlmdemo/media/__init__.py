"""Open files as upright RGB pictures and timed clips. No other part of the program decodes an upload.

`open_media` *probes* a file, which is to check it and find out what it holds, and returns the small descriptions that
`items` defines. Their pixels are decoded on demand, by the modules in `decoders/`, in worker processes that
`worker_pool` starts and watches.

A region is a `Media` of its own, with its own identity in every cache. Layouts know only its pixels, and marks and
scenes are mapped back to the whole.
"""

from vlmdemo.media.files import open_media
from vlmdemo.media.items import Clip, Media, MissingFile, Picture, Region, Size, Timeline
from vlmdemo.media.pages import (
    Pages,
    TooManyPages,
    check_range_applies,
    find_shared_page_range,
    format_pages,
    parse_pages,
)
from vlmdemo.media.regions import cut_region, parse_region

__all__ = [
    "Clip",
    "Media",
    "MissingFile",
    "Pages",
    "Picture",
    "Region",
    "Size",
    "Timeline",
    "TooManyPages",
    "check_range_applies",
    "cut_region",
    "find_shared_page_range",
    "format_pages",
    "open_media",
    "parse_pages",
    "parse_region",
]
