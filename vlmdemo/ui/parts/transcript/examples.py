"""The examples on the empty page."""

from functools import cache
from html import escape
from typing import NamedTuple

from vlmdemo.chat.history.draft import Attachment, Draft
from vlmdemo.core.bundled import FOLDER
from vlmdemo.families.request import TASKS
from vlmdemo.media import open_media
from vlmdemo.views.images import encode_data_url, shrink_image

SMALL_BUDGET = 64  # too little for the small print, in any family


class Example(NamedTuple):
    kind: str
    prompt: str
    files: tuple[str, ...]
    needs: str = ""  # a task, or `closer`. The page shows the first six that the model can do.

    @property
    def draft(self) -> Draft:
        return Draft(text=self.prompt, attachments=[Attachment.from_path(FOLDER / name) for name in self.files])

    @property
    def task(self) -> str:
        return self.needs if self.needs in TASKS else ""


EXAMPLES = (
    Example("Look closer", "What is the ticket number?", ("ticket.png",), "closer"),
    Example("Point at", "the spoon", ("coffee.png",), "point"),
    Example("Draw boxes around", "coins", ("coins.png",), "detect"),
    Example("Photo", "Describe this animal in one sentence.", ("chelsea.png",)),
    Example("Video", "What happens in this video?", ("ball.mp4",)),
    Example("Chart", "Which fruit sold the most?", ("chart.png",)),
    Example("Document", "What is the total due?", ("invoice.png",)),
    Example("Counting", "How many coins are there?", ("coins.png",)),
    Example("Two photos", "What does each photo show?", ("rocket.jpg", "coffee.png")),
)


@cache
def render_example_cards() -> str:
    cards = []
    for at, example in enumerate(EXAMPLES):
        images = (shrink_image(open_media(path)[0].load(720), 360) for path in example.draft.paths)
        pictures = "".join(f'<img src="{encode_data_url(image)}" alt="">' for image in images)
        cards.append(
            f'<button type="button" data-do="example" data-at="{at}" data-needs="{example.needs}">'
            f'<span class="pictures">{pictures}</span>'
            f"<small>{example.kind}</small><span>{escape(example.prompt)}</span></button>"
        )
    return "".join(cards)
