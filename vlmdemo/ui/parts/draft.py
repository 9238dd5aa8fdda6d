"""A message that has not been sent."""

from pathlib import Path
from typing import Any, NamedTuple

from vlmdemo.history.item import Item
from vlmdemo.media import show_pages
from vlmdemo.request import Turn


class Draft(NamedTuple):
    text: str
    files: list[Path]
    pages: str = ""  # of each document
    task: str = ""

    @classmethod
    def of(cls, item: Item) -> "Draft":
        state = item.state
        return cls(state.get("draft", ""), item.files, (state["pages"] or "") if item.files else "", state["task"])

    def store(self, item: Item) -> None:
        item.state |= {"draft": self.text, "pages": self.pages, "task": self.task}
        item.files = self.files

    @property
    def box(self) -> dict[str, Any]:
        return {"text": self.text, "files": [str(path) for path in self.files if path.exists()]}

    def with_undone(self, question: Turn) -> "Draft":
        """An undone question goes back in the box, ahead of anything typed since."""
        files = dict.fromkeys([*(item.path for item in question.media), *self.files])
        pages = show_pages(item.page for item in question.media if item.page) or self.pages
        return Draft("\n".join(filter(None, [question.text, self.text])), list(files), pages, question.task or "")
