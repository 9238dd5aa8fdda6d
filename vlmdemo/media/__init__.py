"""Files to upright RGB pictures and timed clips. Nothing else in the package opens an upload."""

from vlmdemo.media.files import open_media
from vlmdemo.media.items import Clip, Media, Picture, Size, Timeline

__all__ = ["Clip", "Media", "Picture", "Size", "Timeline", "open_media"]
