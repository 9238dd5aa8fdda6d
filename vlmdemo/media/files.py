"""Decide by content what a file is."""

import hashlib
from pathlib import Path

from vlmdemo.errors import UserError
from vlmdemo.media.items import Media, reading
from vlmdemo.media.pages import Pages
from vlmdemo.media.pictures import open_pictures
from vlmdemo.settings import Settings


def open_media(path: str | Path, settings: Settings = Settings(), pages: Pages = None) -> list[Media]:
    """One picture or clip, or a picture for each page."""
    path = Path(path).absolute()
    with reading(path.name):
        if path.is_dir():
            raise UserError(f"{path.name} is a folder. Name the files in it.")
        with path.open("rb") as file:
            head = file.read(1024)
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if not head:
            raise UserError(f"{path.name} is empty (0 bytes). Copy or download it again.")
        if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
            raise UserError(f"{path.name} is a web page, not an image or a video. Save the picture itself.")
        if pictures := open_pictures(path, digest, pages, settings.max_pages):
            return pictures

        # These two load large native libraries, which a photo does not need.
        if b"%PDF-" in head:
            from vlmdemo.media.pdf import open_pdf

            return open_pdf(path, digest, pages, settings.max_pages)
        from vlmdemo.media.video import open_video

        return [open_video(path, digest, settings.video_reader)]
