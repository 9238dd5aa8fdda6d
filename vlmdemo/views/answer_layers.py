"""Collect what an answer draws on each of its inputs, as layers for a viewer or as JSON for download."""

from typing import Any

from vlmdemo.chat.exchange import Exchange
from vlmdemo.engine.answer import Attention
from vlmdemo.views.mark_layers import build_mark_layers
from vlmdemo.views.scene import Layer
from vlmdemo.views.tile_layers import build_tile_layers
from vlmdemo.views.token_layers import build_attention_layers, build_pruning_layer

_MARKS_FILE_VERSION = 1


def build_answer_layers(
    exchange: Exchange, attention: Attention | None = None, word: str = ""
) -> dict[int, list[Layer]]:
    """Return the layers of each input that has marks or attention, by the input's index.

    The layers of its tiles are included, switched off. `word` is the word of the answer that `attention` is for.
    """
    attention_layers = build_attention_layers(exchange.visuals, attention, word) if attention else []
    # After a closer look, `visuals` may hold only one region. These marks index it, and `exchange.marks` would not.
    marks = exchange.grounding_result.marks
    layers_by_input = {}
    for index, visual in enumerate(exchange.visuals):
        has_marks = any(mark.input == index for mark in marks)
        if not (attention_layers or has_marks):
            continue
        layers = [attention_layers[index]] if attention_layers else []
        layers.append(build_pruning_layer(visual.layout, exchange.find_pruning_mask(visual)))
        layers += build_tile_layers(visual.layout, on=False)
        layers += build_mark_layers(marks, index)
        layers_by_input[index] = layers
    return layers_by_input


def build_marks_file(exchange: Exchange) -> dict[str, Any]:
    """Return the content of the JSON file of an answer's marks.

    Its marks refer by index to the conversation's inputs. So it lists them all, even if the answer came from a closer
    look, in which the model saw only a region of one.
    """
    start_event = exchange.answer.first_look.started
    visuals = start_event.visuals if start_event else ()
    inputs = []
    for visual in visuals:
        original = visual.media.whole
        width, height = original.size
        inputs.append({"name": original.name, "width": width, "height": height})
    return {
        "version": _MARKS_FILE_VERSION,
        "model": start_event.model if start_event else None,
        "text": exchange.answer.text,
        "inputs": inputs,
        "marks": [mark.to_record() for mark in exchange.marks],
    }
