"""A message that has not been sent."""

from dataclasses import astuple
from pathlib import Path
from typing import Any, NamedTuple

from vlmdemo.history.item import Item
from vlmdemo.media import Media, cut, parse_pages, parse_region, show_pages
from vlmdemo.request import Turn
from vlmdemo.settings import Settings
from vlmdemo.ui.parts.visitor import Visitor


class Part(NamedTuple):
    """A region of an attachment. It goes by name and content, since Gradio may move the file."""

    name: str
    digest: str
    page: int | None
    box: Any
    span: Any

    @classmethod
    def of(cls, media: Media) -> "Part":
        return cls(
            media.path.name, media.digest, media.page, *(astuple(media.region) if media.region else (None, None))
        )


class Draft(NamedTuple):
    text: str
    files: list[Path]
    pages: str = ""  # of each document
    task: str = ""
    parts: tuple[Part, ...] = ()  # of a file that has any, nothing else is sent

    @classmethod
    def of(cls, item: Item) -> "Draft":
        state, names = item.state, {path.name for path in item.files}
        parts = tuple(Part(*each) for each in state.get("parts", ()) if each[0] in names)
        return cls(state.get("draft", ""), item.files, (state["pages"] or "") if names else "", state["task"], parts)

    def store(self, item: Item) -> None:
        item.state |= {"draft": self.text, "pages": self.pages, "task": self.task, "parts": self.parts}
        item.files = self.files

    @property
    def box(self) -> dict[str, Any]:
        return {"text": self.text, "files": [str(path) for path in self.files if path.exists()]}

    def media(self, path: Path, visitor: Visitor, settings: Settings) -> list[Media]:
        """What would be sent of one of its files."""
        return self.regions(path, visitor, settings) or visitor.open(path, settings, parse_pages(self.pages))

    def regions(self, path: Path, visitor: Visitor, settings: Settings) -> list[Media]:
        if not (parts := {(each.digest, each.page): each for each in self.parts if each.name == path.name}):
            return []
        opened = visitor.open(path, settings, parse_pages(show_pages(page for _, page in parts if page)))
        found = ((media, parts.get((media.digest, media.page))) for media in opened)
        return [cut(media, parse_region(part.box, part.span)) for media, part in found if part]

    def with_region(self, media: Media, attached: bool) -> "Draft":
        """In place of any earlier one of that picture. `attached` says whether its file is among the draft's."""
        files = self.files if attached else [*self.files, media.path]
        return self._replace(files=files, parts=(*self.without_region(media).parts, Part.of(media)))

    def without_region(self, media: Media) -> "Draft":
        return self._replace(parts=tuple(each for each in self.parts if each[:3] != Part.of(media)[:3]))

    def with_undone(self, question: Turn) -> "Draft":
        """An undone question goes back in the box, ahead of anything typed since."""
        files = dict.fromkeys([*(item.path for item in question.media), *self.files])
        cut_files = {item.path for item in question.media if item.region}
        parts = (*(Part.of(item) for item in question.media if item.path in cut_files), *self.parts)
        pages = show_pages(item.page for item in question.media if item.page and item.path not in cut_files)
        text = "\n".join(filter(None, [question.text, self.text]))
        return Draft(text, list(files), pages or self.pages, question.task or "", parts)
