"""Files to upright RGB pictures and timed clips. Nothing else in the package opens an upload."""

from vlmdemo.media.files import open_media
from vlmdemo.media.items import Clip, Media, Picture, Size, Timeline
from vlmdemo.media.pages import Pages, TooManyPages, parse_pages, show_pages

__all__ = [
    "Clip",
    "Media",
    "Pages",
    "Picture",
    "Size",
    "Timeline",
    "TooManyPages",
    "open_media",
    "parse_pages",
    "show_pages",
]
