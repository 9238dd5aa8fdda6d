"""The examples that an empty conversation offers, and the model that each one runs on.

An example with an ability shows one strength of the app, and needs a model that has it. The others are plain questions.
A comparison offers only those, and a chat uses them to fill its last row of cards.
"""

from functools import cache
from html import escape
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageOps

from vlmdemo.chat.history.draft import Attachment, Draft
from vlmdemo.core.bundled import EXAMPLES_FOLDER
from vlmdemo.engine.checkpoints import resolve, short_name
from vlmdemo.families.catalog import DOCUMENT_MODEL
from vlmdemo.families.request import TASKS
from vlmdemo.media import Clip, open_media
from vlmdemo.ui.model_picker import ModelPicker, list_strengths
from vlmdemo.ui.server.static_files import publish
from vlmdemo.views.images import encode_jpeg

# The example of a closer look runs on this budget, which is too little for its small print in any family.
CLOSER_EXAMPLE_BUDGET = 64

_THUMBNAIL_SIZE = (480, 320)
_CARDS_IN_ROW = 3


class Example(NamedTuple):
    """A message that one click sends."""

    title: str
    prompt: str
    file_name: str  # of a file that comes with the package
    ability: str = ""  # what the model must be able to do: a task, or "closer" for a closer look
    caption: str = ""  # what its card says, where the prompt alone would not explain it

    @property
    def draft(self) -> Draft:
        return Draft(text=self.prompt, attachments=[Attachment.from_path(EXAMPLES_FOLDER / self.file_name)])

    @property
    def task(self) -> str:
        return self.ability if self.ability in TASKS else ""


EXAMPLES = (
    Example("Look closer", "What is the ticket number?", "ticket.png", "closer"),
    Example("Page to Markdown", "", "report.png", "markdown", caption="Its text and table, each with its box"),
    Example("Find the moment", "a cat", "slides.mp4", "when", caption="When does the cat appear?"),
    Example("Point", "the spoon", "coffee.png", "point", caption="Where is the spoon?"),
    Example("Draw boxes", "coins", "coins.png", "detect", caption="A box around each coin"),
    Example("Chart", "Which fruit sold the most?", "chart.png"),
    Example("Photo", "Describe this animal in one sentence.", "chelsea.png"),
    Example("Document", "What is the total due?", "invoice.png"),
)


def choose_example_model(example: Example, chosen_model: str, picker: ModelPicker) -> str | None:
    """Return the model on which a chat runs an example, or None if it should not offer the example.

    That is the chosen model, except that a page needs a model for documents, and that such a model can do nothing else.
    """
    strengths = list_strengths(chosen_model)
    if example.ability == "markdown":
        if "documents" in strengths:
            return chosen_model
        return DOCUMENT_MODEL if picker.is_allowed(DOCUMENT_MODEL) else None

    model = chosen_model if "photos" in strengths else picker.default_model
    if "photos" not in list_strengths(model):
        return None
    checkpoint = resolve(model)
    if example.ability == "closer" and checkpoint.why_no_attention:
        return None
    if example.task and checkpoint.why_not(example.task):
        return None
    return model


def list_chat_examples(chosen_model: str, picker: ModelPicker) -> dict[str, str]:
    """Return the examples that a chat offers, by their index. Each has a note if it runs on another model."""
    notes: dict[str, str] = {}
    for index, example in enumerate(EXAMPLES):
        has_full_rows = len(notes) > 0 and len(notes) % _CARDS_IN_ROW == 0
        if has_full_rows and not example.ability:
            break
        model = choose_example_model(example, chosen_model, picker)
        if model:
            notes[str(index)] = "" if model == chosen_model else f"Switches to {short_name(model)}"
    return notes


def render_example_cards() -> str:
    """Return a button for each example. Those with an ability are hidden until transcript.js knows the model."""
    cards = []
    for index, example in enumerate(EXAMPLES):
        hidden = " hidden" if example.ability else ""
        cards.append(
            f'<button type="button" data-do="example" data-at="{index}"{hidden}>'
            f'<img src="{_publish_thumbnail(example.file_name)}" alt="" loading="lazy">'
            f"<b>{example.title}</b><span>{escape(example.caption or example.prompt)}</span><small></small></button>"
        )
    return "".join(cards)


@cache
def _publish_thumbnail(file_name: str) -> str:
    """Return the address of a file's thumbnail. It shows a picture whole, so that no text is cut."""
    (media,) = open_media(EXAMPLES_FOLDER / file_name)
    image = _tile_frames(media) if isinstance(media, Clip) else media.load()
    corner_colour = image.getpixel((0, image.height - 1))
    is_drawn_on_white = corner_colour == (255, 255, 255)
    if is_drawn_on_white:
        thumbnail = ImageOps.pad(image, _THUMBNAIL_SIZE, Image.Resampling.LANCZOS, color="white")
    else:  # The ticket has the thumbnail's shape, and a photo can lose its edges.
        thumbnail = ImageOps.fit(image, _THUMBNAIL_SIZE, Image.Resampling.LANCZOS)
    return publish(f"{Path(file_name).stem}.jpg", encode_jpeg(thumbnail))


def _tile_frames(clip: Clip) -> Image.Image:
    """Return a frame from the middle of each quarter of a clip, in two rows."""
    width, height = _THUMBNAIL_SIZE
    cell_size = (width // 2, height // 2)
    indices = [len(clip.indices) * eighths // 8 for eighths in (1, 3, 5, 7)]
    sheet = Image.new("RGB", _THUMBNAIL_SIZE)
    for position, frame in enumerate(clip.load_frames(indices)):
        row, column = divmod(position, 2)
        sheet.paste(ImageOps.fit(frame, cell_size), (column * cell_size[0], row * cell_size[1]))
    return sheet
