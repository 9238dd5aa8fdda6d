"""The examples that an empty conversation offers. transcript.js shows the first six that the model can do."""

from functools import cache
from html import escape
from pathlib import Path
from typing import NamedTuple

from vlmdemo.chat.history.draft import Attachment, Draft
from vlmdemo.core.bundled import EXAMPLES_FOLDER
from vlmdemo.families.request import TASKS
from vlmdemo.media import open_media
from vlmdemo.views.images import encode_data_url, shrink_image

# The example of a closer look runs on this budget, which is too little for its small print in any family.
CLOSER_EXAMPLE_BUDGET = 64

_THUMBNAIL_SIDE_PX = 360


class Example(NamedTuple):
    """A message that one click sends."""

    title: str
    prompt: str
    file_names: tuple[str, ...]  # of files that come with the package
    ability: str = ""  # what the model must be able to do: a task, or "closer" for a closer look

    @property
    def draft(self) -> Draft:
        attachments = [Attachment.from_path(EXAMPLES_FOLDER / name) for name in self.file_names]
        return Draft(text=self.prompt, attachments=attachments)

    @property
    def task(self) -> str:
        return self.ability if self.ability in TASKS else ""


EXAMPLES = (
    Example("Look closer", "What is the ticket number?", ("ticket.png",), ability="closer"),
    Example("Point at", "the spoon", ("coffee.png",), ability="point"),
    Example("Draw boxes around", "coins", ("coins.png",), ability="detect"),
    Example("Photo", "Describe this animal in one sentence.", ("chelsea.png",)),
    Example("Video", "What animal comes out of the burrow?", ("bunny.mp4",)),
    Example("Chart", "Which fruit sold the most?", ("chart.png",)),
    Example("Document", "What is the total due?", ("invoice.png",)),
    Example("Counting", "How many coins are there?", ("coins.png",)),
    Example("Two photos", "What does each photo show?", ("rocket.jpg", "coffee.png")),
)


@cache
def render_example_cards() -> str:
    """Return a button for each example, with its pictures and its prompt."""
    cards = []
    for index, example in enumerate(EXAMPLES):
        thumbnails = "".join(_render_thumbnail(path) for path in example.draft.paths)
        cards.append(
            f'<button type="button" data-do="example" data-at="{index}" data-needs="{example.ability}">'
            f'<span class="pictures">{thumbnails}</span>'
            f"<small>{example.title}</small><span>{escape(example.prompt)}</span></button>"
        )
    return "".join(cards)


def _render_thumbnail(path: Path) -> str:
    media = open_media(path)[0]
    image = media.load(min_long_side=2 * _THUMBNAIL_SIDE_PX)
    thumbnail = shrink_image(image, _THUMBNAIL_SIDE_PX)
    return f'<img src="{encode_data_url(thumbnail)}" alt="">'
