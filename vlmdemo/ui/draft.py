"""A message that has not been sent."""

from typing import Any, NamedTuple

from vlmdemo.conversation import Turn
from vlmdemo.media import show_pages


class Draft(NamedTuple):
    text: str
    files: list[str]
    pages: str = ""  # of each document

    @classmethod
    def of(cls, box: dict[str, Any] | None, pages: str | None = "") -> "Draft":
        files = (box or {}).get("files") or []
        return cls((box or {}).get("text") or "", files, (pages or "") if files else "")

    @property
    def box(self) -> dict[str, Any]:
        return {"text": self.text, "files": self.files}

    def with_undone(self, question: Turn) -> "Draft":
        """An undone question goes back in the box, ahead of anything typed since."""
        files = dict.fromkeys([*(str(item.path) for item in question.media), *self.files])
        pages = show_pages(page for item in question.media if (page := getattr(item, "page", None)))
        return Draft("\n".join(filter(None, [question.text, self.text])), list(files), pages or self.pages)
