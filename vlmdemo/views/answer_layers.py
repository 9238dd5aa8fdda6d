"""What an answer draws on each of its inputs."""

from typing import Any

from vlmdemo.chat.exchange import Exchange
from vlmdemo.engine.answer import Attention
from vlmdemo.views.mark_layers import build_mark_layers
from vlmdemo.views.scene import Layer
from vlmdemo.views.tile_layers import build_tile_layers
from vlmdemo.views.token_layers import build_attention_layers, build_pruning_layer

MARKS_VERSION = 1


def build_answer_layers(
    exchange: Exchange, attention: Attention | None = None, word: str = ""
) -> dict[int, list[Layer]]:
    """By the input's number, for those that have marks or attention. The tiles are there too, switched off."""
    heat = build_attention_layers(exchange.visuals, attention, word) if attention else []
    marks, layers = exchange.grounding_result.marks, {}
    for at, visual in enumerate(exchange.visuals):
        if heat or any(mark.input == at for mark in marks):
            dropped = build_pruning_layer(visual.layout, exchange.find_pruning_mask(visual))
            layers[at] = [
                *heat[at : at + 1],
                dropped,
                *build_tile_layers(visual.layout, on=False),
                *build_mark_layers(marks, at),
            ]
    return layers


def build_marks_file(exchange: Exchange) -> dict[str, Any]:
    """Return the marks with all the conversation's inputs, also where a closer look saw only one."""
    started = exchange.answer.first_look.started
    visuals = started.visuals if started else ()
    return {
        "version": MARKS_VERSION,
        "model": started.model if started else None,
        "text": exchange.answer.text,
        "inputs": [
            {"name": whole.name, "width": whole.size[0], "height": whole.size[1]}
            for whole in (visual.media.whole for visual in visuals)
        ],
        "marks": [mark.to_record() for mark in exchange.marks],
    }
