"""What `ask --out` writes for an answer."""

import re
from bisect import bisect_right
from contextlib import closing
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlmdemo.chat.exchange import Exchange
from vlmdemo.cli.inspect import save_tiles
from vlmdemo.cli.output import Output, save_picture
from vlmdemo.engine.answer import Attention, Progress
from vlmdemo.engine.checkpoints import resolve, short_name
from vlmdemo.engine.checkpoints.preprocessing import load_pixels
from vlmdemo.views.answer_layers import build_answer_layers
from vlmdemo.views.sheet import paint_sheet

if TYPE_CHECKING:
    from vlmdemo.engine.engine import Engine


def save_answer(exchange: Exchange, engine: "Engine", words: list[str], folder: Path, output: Output) -> dict[str, Any]:
    """Returns the record's fields that name the files."""
    request = exchange.shown_request
    model, pixels = short_name(request.model), load_pixels(resolve(request.model))

    def save_layers(subject: str, attention: Attention | None = None) -> list[str]:
        paths = []
        for at, layers in build_answer_layers(exchange, attention).items():
            visual, marks = exchange.visuals[at], () if attention else exchange.grounding_result.marks
            times = [time for mark in marks if mark.input == at for time in mark.times]
            picture = paint_sheet(
                visual, layers, [f"{model}: {subject}", f"Asked: {exchange.question.text[:200]}"], times
            )
            paths.append(save_picture(picture, folder, visual.media.name, model, subject))
        return paths

    saved: dict[str, Any] = {
        "pictures": [
            save_tiles(visual, request.model, folder, exchange.find_pruning_mask(visual)) for visual in exchange.visuals
        ],
        "crops": [
            [
                save_picture(crop, folder, visual.media.name, model, f"crop {number}")
                for number, crop in enumerate(pixels.render_pictures(visual, 0), 1)
            ]
            for visual in exchange.visuals
        ],
        "marked": save_layers("marks"),
        "attention": {},
    }
    for word in words:
        if (at := _token_of(word, exchange)) is None:
            output.note(f"The answer does not hold {word!r}, so there is no attention to draw for it.")
            continue
        with closing(engine.compute_attention(request, exchange.answer.token_ids[:at])) as events:
            for event in events:
                if isinstance(event, Progress):
                    output.progress(event)
                else:
                    saved["attention"][word] = save_layers(f"attention for {word}", event)
    return saved


def _token_of(word: str, exchange: Exchange) -> int | None:
    """Where the word first begins in the answer, the reasoning aside."""
    texts = [token.text for token in exchange.answer.tokens]
    raw = "".join(texts)
    start = raw.rfind(exchange.answer.text)
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(word.strip())}", re.IGNORECASE)
    found = pattern.search(raw, start) if word.strip() else None
    return bisect_right(list(accumulate(map(len, texts))), found.start()) if found else None
