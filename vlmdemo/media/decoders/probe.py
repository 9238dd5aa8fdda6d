"""Decide what a file is from its content, never from its name, and hand it to the right decoder."""

import re
from collections.abc import Iterator
from pathlib import Path

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.media.decoders.picture_formats import is_animated, open_if_picture
from vlmdemo.media.decoders.pictures import probe_pictures
from vlmdemo.media.decoding import MediaInfo
from vlmdemo.media.pages import Pages

_HEAD_BYTES = 1024
_ANIMATION_FORMATS = {"GIF", "PNG", "WEBP", "AVIF"}
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*")  # little-endian and big-endian
_PDF_SIGNATURE = b"%PDF-"  # It need not be at the very start.

# People often attach these by mistake. Each pattern matches the start of such a file, and its text ends the error.
_UNREADABLE_FORMATS = {
    rb"\W*(<\?xml.*?)?<(!doctype html|html|head|body)": "a web page, not an image or a video. Save the picture itself",
    rb"[^\w<]*+<.*?svg[\s>]": "an SVG drawing, which has no pixels. Export it as PNG",
    # These are ZIP, which .docx is too, and the OLE compound file of .doc.
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "an archive or an office document. Unpack it, or export it as PDF",
    # These are a bare codestream and the signature box of its container.
    rb"\xff\x0a|\0\0\0\x0cJXL ": "JPEG XL, which cannot be read here. Export it as PNG or JPEG",
    rb"version https://git-lfs": "a Git LFS pointer, not the file itself. Run git lfs pull",
}


def probe_file(path: Path, pages: Pages, settings: Settings) -> Iterator[MediaInfo]:
    """Yield a description of the picture or clip in a file, or of each wanted page of a document."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    for pattern, explanation in _UNREADABLE_FORMATS.items():
        if re.match(pattern, head, re.IGNORECASE | re.DOTALL):
            raise UserError(f"{path.name} is {explanation}.")

    image = open_if_picture(path)
    if image is not None:
        with image:
            if image.format in _ANIMATION_FORMATS and is_animated(image):
                from vlmdemo.media.decoders.animation import probe_animation

                yield probe_animation(image, path, settings)
            else:
                yield from probe_pictures(image, path, pages, settings)
    elif head.startswith(_TIFF_SIGNATURES):
        raise UserError(f"{path.name} is a TIFF that is damaged or of a rare kind. Export it as PNG.")
    elif _PDF_SIGNATURE in head:
        from vlmdemo.media.decoders.pdf import probe_pdf

        yield from probe_pdf(path, pages, settings)
    else:
        from vlmdemo.media.decoders.video import probe_video

        yield probe_video(path, settings)
