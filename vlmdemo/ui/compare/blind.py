"""Render the answers of a blind round with nothing that would reveal which model wrote them.

That hides a model's name, its token counts and tiles, its reasoning, its markup, and its use of bold and headings.
Every mark becomes a point, since families differ in the kinds of mark that they write. Speed is hidden too: no answer
is shown until all columns have finished.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from vlmdemo.chat.conversion import find_document
from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.history.item import Item
from vlmdemo.engine.answer import Progress
from vlmdemo.evals.masking import mask_names
from vlmdemo.families.documents.markdown import write_markdown
from vlmdemo.families.documents.parsing import parse_document
from vlmdemo.families.marks import Mark
from vlmdemo.families.plan import plan_without_tokens
from vlmdemo.ui.parts.reply.document import render_unchecked_document
from vlmdemo.ui.parts.reply.reply import render_progress_bar
from vlmdemo.ui.parts.transcript.transcript import Parts
from vlmdemo.ui.parts.viewers.viewers import render_viewer
from vlmdemo.views.answer_html import render_letter
from vlmdemo.views.mark_layers import build_mark_layers
from vlmdemo.views.markdown import render_markdown

# This matches a model's markup that was not parsed into marks, even if the answer ends in the middle of it.
_LEFTOVER_MARKUP = re.compile(
    # A tag, or a special token such as <|...|>.
    r"</?(?:point|track|polygon|collection|think|hint|box|ref|loc\d|seg\d|\|)[^>]*(?:>|\Z)"
    r"|\{(?=[^{}]*(?:_2d|box\"|point\"))[^{}]*+(?:\}|\Z)"  # A JSON object with a key such as "bbox_2d".
)
_STOPPED_HINT = '<p class="hint">Stopped. To vote, Retry or Undo this message.</p>'


def is_secret(item: Item) -> bool:
    """Return whether a comparison is a blind round that has begun and has not been revealed."""
    return item.state.round.secret and len(item.conversation) > 0


def render_blind_answers(exchanges: Sequence[Exchange], is_running: bool) -> Parts:
    """Return the transcript's parts for all columns' answers to one question, with only letters as their headings."""
    cells = [{"head": render_letter(column)} for column in range(len(exchanges))]
    if is_running:
        progress_bar = render_progress_bar(_summarize_progress(exchanges))
        return {"cells": cells, "together": f'<p class="waiting">{progress_bar}</p>'}
    # After a Stop, only the column that ran first would have text, and the user could guess which one that is.
    if any(exchange.answer.finish in ("stopped", None) for exchange in exchanges):
        return {"cells": cells, "together": _STOPPED_HINT}
    for cell, exchange in zip(cells, exchanges, strict=True):
        cell.update(_render_blind_answer(exchange, exchanges))
    return {"cells": cells}


def _summarize_progress(exchanges: Sequence[Exchange]) -> Progress:
    """Return a progress report that says how many columns have finished, but not which."""
    finished_count = sum(1 for exchange in exchanges if exchange.answer.finish)
    message = f"{finished_count} of {len(exchanges)} have answered. They are shown together."
    fraction = finished_count / len(exchanges) if finished_count else None
    return Progress(message, fraction)


def _render_blind_answer(exchange: Exchange, all_exchanges: Sequence[Exchange]) -> dict[str, str]:
    """Return the parts of one column's cell. The names of the models of `all_exchanges` are masked in it."""
    if exchange.answer.finish == "error" or not exchange.answer.text:
        return {"error": "This column gave no answer. Reveal the columns to see why."}
    notes = ""
    if exchange.answer.finish != "stop":  # "stop" means that the model ended it, and "stopped" that the user did.
        notes += "<p>This answer was cut off.</p>"
    if exchange.error:  # The error's own text is not shown, since it could name the model.
        notes += "<p>The retry failed, so this is the earlier answer.</p>"
    document = find_document(exchange)
    if document:  # Passing it through Markdown drops the boxes, which only some models give.
        masked_document = parse_document(mask_names(write_markdown(document), all_exchanges))
        return {"answer": render_unchecked_document(exchange, masked_document), "notes": notes}

    prose = _LEFTOVER_MARKUP.sub("", exchange.grounding_result.prose)
    text = mask_names(prose, all_exchanges)
    points = []
    for mark in exchange.marks:
        points += _convert_to_points(mark, label=mask_names(mark.label, all_exchanges))
    return {
        "answer": render_markdown(text, styled=False),
        "viewers": _render_point_viewers(exchange, points),
        "notes": notes,
    }


def _render_point_viewers(exchange: Exchange, points: Sequence[Mark]) -> str:
    """Return a viewer, without tiles, for each input that has a point on it."""
    inputs = exchange.request.media if exchange.request else []
    figures = []
    for input_index, media in enumerate(inputs):
        if any(point.input == input_index for point in points):
            viewer = render_viewer(plan_without_tokens(media), build_mark_layers(points, input_index), brief=True)
            figures.append(f"<figure>{viewer}</figure>")
    return "".join(figures)


def _convert_to_points(mark: Mark, label: str) -> list[Mark]:
    """Return a point for each position of a track, or one point at the centre of any other mark."""
    if mark.kind == "track":
        return [
            Mark(kind="point", points=(point,), label=label, input=mark.input, times=(time_s,))
            for point, time_s in zip(mark.points, mark.times, strict=True)
        ]
    left, top, right, bottom = mark.bounds
    centre = (round((left + right) / 2), round((top + bottom) / 2))
    return [replace(mark, kind="point", label=label, points=(centre,))]
