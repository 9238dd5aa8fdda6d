"""A message that has not been sent. The browser owns it, and the server keeps a copy."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from vlmdemo.families.request import Turn
from vlmdemo.media import Media, show_pages

DraftId = Annotated[str, Field(max_length=64)]


class PageRegion(BaseModel):
    """The part of a picture, a page or a clip that is to be sent."""

    page: int | None = None
    box: tuple[int, int, int, int] | None = None
    span: tuple[float, float] | None = None

    @classmethod
    def of(cls, media: Media) -> "PageRegion":
        region = media.region
        return cls(page=media.page, box=region.box if region else None, span=region.span if region else None)


class Attachment(BaseModel):
    key: str  # what the browser calls it: the path that it had when it was attached
    name: str
    pages: str = ""  # as typed
    regions: list[PageRegion] = []  # if there are any, nothing else of the file is sent
    path: Path | None = Field(default=None, exclude=True)  # where it is now; None if the server no longer has it

    @classmethod
    def from_path(cls, path: Path, media: Iterable[Media] = ()) -> "Attachment":
        """Describe a file of which `media` are to be sent, or all of it if there are none."""
        media = list(media)
        pages = show_pages(part.page for part in media if part.page)
        regions = [PageRegion.of(part) for part in media if part.region]
        return cls(key=str(path), name=path.name, pages=pages, regions=regions, path=path)


class Draft(BaseModel):
    id: DraftId = ""  # only one page ever writes under an id
    version: int = 0  # rises with each change, so that a copy that arrives late is told from a newer one
    text: str = ""
    attachments: list[Attachment] = []
    was_sent: bool = False  # then it is empty, and only says that this version must not come back

    @classmethod
    def from_question(cls, question: Turn) -> "Draft":
        """Turn a question back into the message that would ask it."""
        paths = dict.fromkeys(media.path for media in question.media)
        attachments = [
            Attachment.from_path(path, (each for each in question.media if each.path == path)) for path in paths
        ]
        return cls(text=question.text, attachments=attachments)

    @property
    def is_empty(self) -> bool:
        return not (self.text.strip() or self.attachments)

    @property
    def paths(self) -> list[Path]:
        return [attachment.path for attachment in self.attachments if attachment.path]
