"""The examples on the empty page."""

from functools import cache
from html import escape
from typing import NamedTuple

from vlmdemo.bundled import FOLDER
from vlmdemo.media import open_media
from vlmdemo.ui.parts.draft import Draft
from vlmdemo.views.markup import data_url, shrunk


class Example(NamedTuple):
    kind: str
    prompt: str
    files: tuple[str, ...]

    @property
    def draft(self) -> Draft:
        return Draft(self.prompt, [FOLDER / name for name in self.files])


EXAMPLES = (
    Example("Photo", "Describe this animal in one sentence.", ("chelsea.png",)),
    Example("Document", "What is the total due?", ("invoice.png",)),
    Example("Chart", "Which fruit sold the most?", ("chart.png",)),
    Example("Video", "What happens in this video?", ("ball.mp4",)),
    Example("Counting", "How many coins are there?", ("coins.png",)),
    Example("Two photos", "What does each photo show?", ("rocket.jpg", "coffee.png")),
)


@cache
def example_cards() -> str:
    cards = []
    for at, example in enumerate(EXAMPLES):
        images = (shrunk(open_media(path)[0].load(720), 360) for path in example.draft.files)
        pictures = "".join(f'<img src="{data_url(image)}" alt="">' for image in images)
        cards.append(
            f'<button type="button" data-do="example" data-at="{at}"><span class="pictures">{pictures}</span>'
            f"<small>{example.kind}</small><span>{escape(example.prompt)}</span></button>"
        )
    return "".join(cards)
