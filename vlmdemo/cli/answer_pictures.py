"""The pictures that `ask --out` writes for an answer: its tiles, crops, marks and attention.

The *tiles* picture shows how a whole input is cut up. The *crops* are the pieces, each in a file of its own.
The *marks* are the places that the answer points to.
"""

import re
from bisect import bisect_right
from contextlib import closing
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlmdemo.chat.exchange import Exchange
from vlmdemo.cli.output import Output
from vlmdemo.cli.saving import save_picture, save_tiles
from vlmdemo.engine.answer import Answer, Attention, Progress
from vlmdemo.engine.checkpoints import resolve, short_name
from vlmdemo.engine.checkpoints.preprocessing import load_pixels
from vlmdemo.families.layout import Visual
from vlmdemo.views.answer_layers import build_answer_layers
from vlmdemo.views.sheet import paint_sheet

if TYPE_CHECKING:
    from vlmdemo.engine.engine import Engine

_MAX_CAPTION_CHARS = 200


def save_answer_pictures(
    exchange: Exchange, engine: "Engine", attention_words: list[str], folder: Path, output: Output
) -> dict[str, Any]:
    """Save the answer's pictures, and return their paths as the fields that `ask --json` adds for them."""
    request = exchange.shown_request  # A closer look makes several requests. This one gave the answer.
    visuals = exchange.visuals
    paths: dict[str, Any] = {
        "pictures": [
            save_tiles(visual, request.model, folder, exchange.find_pruning_mask(visual)) for visual in visuals
        ],
        "crops": [_save_crops(visual, request.model, folder) for visual in visuals],
        "marked": _save_overlays(exchange, folder, "marks"),
        "attention": {},
    }
    for word in attention_words:
        token_index = _find_token(word, exchange.answer)
        if token_index is None:
            output.note(f"The answer does not hold {word!r}, so there is no attention to draw for it.")
            continue
        # Given the tokens before the word, the engine finds where the model looked as it chose the word's first token.
        with closing(engine.compute_attention(request, exchange.answer.token_ids[:token_index])) as events:
            for event in events:
                if isinstance(event, Progress):
                    output.progress(event)
                else:
                    paths["attention"][word] = _save_overlays(exchange, folder, f"attention for {word}", event)
    return paths


def save_page_pictures(
    pages: list[Exchange], engine: "Engine", attention_words: list[str], folder: Path, output: Output
) -> dict[str, Any]:
    """Save the pictures of each page of a conversion, and return all their paths as `save_answer_pictures` does."""
    paths: dict[str, Any] = {"pictures": [], "crops": [], "marked": [], "attention": {}}
    for page in pages:
        page_paths = save_answer_pictures(page, engine, attention_words, folder, output)
        for word, overlays in page_paths.pop("attention").items():
            paths["attention"].setdefault(word, []).extend(overlays)
        for key, files in page_paths.items():
            paths[key] += files
    return paths


def _save_crops(visual: Visual, model: str, folder: Path) -> list[str]:
    """Save the crops as the vision tower gets them. A clip is encoded in groups of frames: save the first."""
    preprocessor = load_pixels(resolve(model))
    crops = preprocessor.render_pictures(visual, group=0)
    return [
        save_picture(crop, folder, visual.media.name, short_name(model), f"crop {number}")
        for number, crop in enumerate(crops, 1)
    ]


def _save_overlays(exchange: Exchange, folder: Path, subject: str, attention: Attention | None = None) -> list[str]:
    """Save the inputs with the answer's marks drawn over them. If `attention` is given, draw that instead."""
    model_name = short_name(exchange.shown_request.model)
    captions = [f"{model_name}: {subject}", f"Asked: {exchange.question.text[:_MAX_CAPTION_CHARS]}"]
    marks = () if attention else exchange.grounding_result.marks
    paths = []
    for index, layers in build_answer_layers(exchange, attention).items():
        visual = exchange.visuals[index]
        # A clip is shown at the moments that have marks, if there are any.
        marked_times = [time for mark in marks if mark.input == index for time in mark.times]
        picture = paint_sheet(visual, layers, captions, marked_times)
        paths.append(save_picture(picture, folder, visual.media.name, model_name, subject))
    return paths


def _find_token(word: str, answer: Answer) -> int | None:
    """Return the index of the token in which the word first begins, not counting any reasoning before the answer."""
    word = word.strip()
    if not word:
        return None
    token_texts = [token.text for token in answer.tokens]
    whole_text = "".join(token_texts)
    at_word_start = re.compile(rf"(?<![a-z0-9]){re.escape(word)}", re.IGNORECASE)
    match = at_word_start.search(whole_text, pos=answer.reply.text_start)
    if match is None:
        return None
    token_ends = list(accumulate(len(text) for text in token_texts))
    return bisect_right(token_ends, match.start())
