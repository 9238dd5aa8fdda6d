"""Shows how the columns' answers to one question differ, in the page and in an export alike."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from string import ascii_uppercase

from vlmdemo.chat.exchange import Exchange
from vlmdemo.core.units import plural
from vlmdemo.evals.arena.word_diff import diff_words
from vlmdemo.evals.scoring.places import match_marks
from vlmdemo.families.documents.markdown import write_markdown
from vlmdemo.families.documents.structure import Document
from vlmdemo.families.layout import Visual
from vlmdemo.families.marks import Mark
from vlmdemo.families.plan import plan_without_tokens
from vlmdemo.views.answer_html import render_letter
from vlmdemo.views.mark_layers import add_labels_switch, build_mark_shapes, group_by_label
from vlmdemo.views.scene import Layer, make_layer, pick_colour

_MAX_OVERLAY_VIEWERS = 12
# Each column's marks are drawn with thinner lines than the previous column's, so that marks in one place all show.
_FIRST_LINE_WEIGHT = 2.2
_LINE_WEIGHT_STEP = 0.45

_MarksByColumn = Mapping[int, Sequence[Mark]]


def get_plain_prose(exchange: Exchange, document: Document | None) -> str:
    """Return an answer's text without its marks and without Markdown's bold, which is no difference in wording."""
    text = write_markdown(document) if document else exchange.grounding_result.prose
    return text.replace("**", "")


def render_diff(from_text: str, to_text: str, from_name: str, to_name: str) -> str:
    """Return the word diff of two texts, under a line that names them. The names are HTML."""
    diff_html, shared_fraction = diff_words(from_text, to_text)
    return (
        f"<p>From {from_name} to {to_name} <del>removed</del> <ins>added</ins> "
        f'<span class="hint">· {shared_fraction:.0%} of the words are shared</span></p>'
        f'<p class="diff" dir="auto">{diff_html}</p>'
    )


def render_marks_together(
    exchanges: Sequence[Exchange],
    render_viewer: Callable[[Visual, Sequence[Layer]], str],
) -> str:
    """Return all columns' marks on the same pictures, and how far they agree. It is empty unless two have marks."""
    if exchanges[0].question.is_conversion:  # Each reading view shows its own boxes.
        return ""
    # `exchange.marks` counts the inputs as the first look does. After a closer look, `grounding_result` may not.
    marks_by_column = {column: exchange.marks for column, exchange in enumerate(exchanges) if exchange.marks}
    if len(marks_by_column) < 2:
        return ""
    started = exchanges[min(marks_by_column)].answer.first_look.started  # All columns got the same inputs.
    visuals = [plan_without_tokens(visual.media.whole) for visual in started.visuals] if started else []
    marked_inputs = sorted({mark.input for marks in marks_by_column.values() for mark in marks})
    viewers = ""
    for input_index in marked_inputs[:_MAX_OVERLAY_VIEWERS]:
        layers = _build_column_layers(marks_by_column, input_index)
        viewers += render_viewer(visuals[input_index], add_labels_switch(layers))
    agreements = _render_agreements(marks_by_column, visuals)
    return (
        f'<details open><summary>All marks together</summary><div class="overlay"><div>{viewers}</div><div>'
        f'<ul>{agreements}</ul><p class="hint">Two boxes match if they overlap by half, a point and a box if it '
        "lies inside, and two points within 5% of the diagonal. Labels are not compared.</p></div></div></details>"
    )


def _build_column_layers(marks_by_column: _MarksByColumn, input_index: int) -> list[Layer]:
    """Return a layer for each column, with that column's marks on one input in a colour of its own."""
    layers = []
    for position, (column, marks) in enumerate(marks_by_column.items()):
        letter = ascii_uppercase[column]
        shapes = []
        for group in group_by_label(marks).values():
            for shape in build_mark_shapes(group, input_index):
                # A shape with no "mark" only accompanies the marks, as the trail of a moving box does.
                shape["label"] = f"{letter} {shape['label']}" if "mark" in shape else ""
                shapes.append(shape)
        layer = make_layer(
            name=letter,
            swatch=marks[0].kind,
            colour=pick_colour(column),
            shapes=shapes,
            count=sum(1 for mark in marks if mark.input == input_index),
            marks=True,
            weight=_FIRST_LINE_WEIGHT - _LINE_WEIGHT_STEP * position,
        )
        layers.append(layer)
    return layers


def _render_agreements(marks_by_column: _MarksByColumn, visuals: Sequence[Visual]) -> str:
    """Return a list item for each pair of columns, which says how many of their marks match."""
    input_sizes = [visual.media.size for visual in visuals]
    items = []
    for first, second in combinations(marks_by_column, 2):
        matched_count, first_count, second_count = match_marks(
            marks_by_column[first], marks_by_column[second], input_sizes
        )
        agreement = 2 * matched_count / (first_count + second_count)
        items.append(
            f"<li>{render_letter(first)}{render_letter(second)} agree <b>{agreement:.0%}</b>: "
            f"{plural(matched_count, 'mark')} in common, "
            f"{first_count - matched_count} only in {ascii_uppercase[first]}, "
            f"{second_count - matched_count} only in {ascii_uppercase[second]}</li>"
        )
    return "".join(items)
