"""Decide by content what a file is."""

import re
from collections.abc import Iterator
from pathlib import Path

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.media.decoders.picture_formats import identify
from vlmdemo.media.decoders.pictures import open_pictures
from vlmdemo.media.pages import Pages
from vlmdemo.media.reading import Found

_ANIMATED = {"GIF", "PNG", "WEBP", "AVIF"}
_MISTAKES = {
    rb"\W*(<\?xml.*?)?<(!doctype html|html|head|body)": "a web page, not an image or a video. Save the picture itself",
    rb"[^\w<]*+<.*?svg[\s>]": "an SVG drawing, which has no pixels. Export it as PNG",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "an archive or an office document. Unpack it, or export it as PDF",
    rb"\xff\x0a|\0\0\0\x0cJXL ": "JPEG XL, which cannot be read here. Export it as PNG or JPEG",
    rb"version https://git-lfs": "a Git LFS pointer, not the file itself. Run git lfs pull",
}


def find(path: Path, pages: Pages, settings: Settings) -> Iterator[Found]:
    with path.open("rb") as file:
        head = file.read(1024)
    for pattern, what in _MISTAKES.items():
        if re.match(pattern, head, re.IGNORECASE | re.DOTALL):
            raise UserError(f"{path.name} is {what}.")
    if image := identify(path):
        with image:
            if image.format in _ANIMATED and getattr(image, "is_animated", False):
                from vlmdemo.media.decoders.animation import open_animation  # it loads FFmpeg

                yield open_animation(image, path, settings)
            else:
                yield from open_pictures(image, path, pages, settings)
    elif head.startswith((b"II*\0", b"MM\0*")):
        raise UserError(f"{path.name} is a TIFF that is damaged or of a rare kind. Export it as PNG.")
    # These two load large native libraries, which a photo does not need.
    elif b"%PDF-" in head:
        from vlmdemo.media.decoders.pdf import open_pdf

        yield from open_pdf(path, pages, settings)
    else:
        from vlmdemo.media.decoders.video import open_video

        yield open_video(path, settings)
