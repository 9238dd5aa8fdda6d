"""A draft is a message that has not been sent. The browser owns it, and the server keeps a copy.

The browser's scripts and the stored history both use the field names of these classes.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from vlmdemo.families.request import Turn
from vlmdemo.media import Media, format_pages

DraftId = Annotated[str, Field(max_length=64)]


class PageRegion(BaseModel):
    """The part of a picture, a page or a clip that is to be sent."""

    page: int | None = None
    box: tuple[int, int, int, int] | None = None  # Left, top, right and bottom, in pixels.
    span: tuple[float, float] | None = None  # Start and end in a clip, in seconds.

    @classmethod
    def from_media(cls, media: Media) -> "PageRegion":
        if media.region is None:
            return cls(page=media.page)
        return cls(page=media.page, box=media.region.box, span=media.region.span)


class Attachment(BaseModel):
    """A file in a draft, with the pages or regions of it that are to be sent."""

    key: str  # The browser's name for it, which is the path that it had when it was attached.
    name: str
    pages: str = ""  # A page range, as the user typed it.
    regions: list[PageRegion] = []  # If there are any, the rest of the file is not sent.
    path: Path | None = Field(default=None, exclude=True)  # Where it is now, or None if the server no longer has it.

    @classmethod
    def from_path(cls, path: Path, parts: Iterable[Media] = ()) -> "Attachment":
        """Describe a file of which only these `parts` (pages or regions) are to be sent. With none, all of it is."""
        parts = list(parts)
        pages = format_pages(part.page for part in parts if part.page)
        regions = [PageRegion.from_media(part) for part in parts if part.region]
        return cls(key=str(path), name=path.name, pages=pages, regions=regions, path=path)


class Draft(BaseModel):
    """The text and the attachments in one browser tab's message box."""

    id: DraftId = ""  # Only one browser tab ever writes under a given id.
    # The browser's time of the last change, in milliseconds. It always rises, so a stale copy can be recognized.
    version: int = 0
    text: str = ""
    attachments: list[Attachment] = []
    was_sent: bool = False  # A sent draft is empty. It is kept only so that a late copy cannot bring it back.

    @classmethod
    def from_question(cls, question: Turn) -> "Draft":
        """Turn a question back into the draft that would ask it."""
        parts_by_path: dict[Path, list[Media]] = {}
        for media in question.media:
            parts_by_path.setdefault(media.path, []).append(media)
        attachments = [Attachment.from_path(path, parts) for path, parts in parts_by_path.items()]
        return cls(text=question.text, attachments=attachments)

    @property
    def is_empty(self) -> bool:
        return not (self.text.strip() or self.attachments)

    @property
    def paths(self) -> list[Path]:
        """Return the paths of the attachments that the server still has."""
        return [attachment.path for attachment in self.attachments if attachment.path]
