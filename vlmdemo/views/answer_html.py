"""Render an answer as HTML: as prose, token by token, or as a table of its fields.

A *mention* is the words that stand in the prose where the model wrote the coordinates of some marks.

Every text that reaches the HTML goes through `escape` or `render_markdown`.
"""

import json
import re
from collections.abc import Sequence
from html import escape
from string import ascii_uppercase

from vlmdemo.chat.extraction import ExtractedField
from vlmdemo.engine.answer import Token
from vlmdemo.families.marks import GroundedAnswer, Mention
from vlmdemo.views.mark_layers import assign_mark_colours
from vlmdemo.views.markdown import render_markdown
from vlmdemo.views.scene import pick_colour

# While the Markdown is rendered, a mention's place is held by its index between these two private-use characters.
_PLACEHOLDER_START = "\ue000"
_PLACEHOLDER_END = "\ue001"
_REPLACEMENT_CHARACTER = "\ufffd"
# Tags are matched too, so that a placeholder inside one is passed over.
_TAG_OR_PLACEHOLDER = re.compile(rf"<[^<>]*>|{_PLACEHOLDER_START}(?P<index>\d{{1,6}}){_PLACEHOLDER_END}")

_TWO_WORD_CHARACTERS = re.compile(r"[\w'’]{2}")
_FIRST_CJK_CHARACTER = "\u2e80"
_LOW_CONFIDENCE = 0.5


def render_prose(grounded: GroundedAnswer) -> str:
    """Return the HTML of an answer's Markdown, in which each mention is a button that names its marks."""
    if not grounded.marks:
        return render_markdown(grounded.prose)

    pieces = []
    mentions: dict[int, Mention] = {}
    for index, part in enumerate(grounded.parts):
        if isinstance(part, str):
            # The model's own text must not pass for a placeholder.
            pieces.append(part.replace(_PLACEHOLDER_START, _REPLACEMENT_CHARACTER))
        else:
            pieces.append(f"{_PLACEHOLDER_START}{index}{_PLACEHOLDER_END}")
            mentions[index] = part
    mark_colours = assign_mark_colours(grounded.marks)

    def replace_placeholder(match: re.Match[str]) -> str:
        if match["index"] is None or int(match["index"]) not in mentions:
            return match[0]
        return _render_mention(mentions[int(match["index"])], mark_colours)

    return _TAG_OR_PLACEHOLDER.sub(replace_placeholder, render_markdown("".join(pieces)))


def _render_mention(mention: Mention, mark_colours: Sequence[str]) -> str:
    """Return a mention's button. `data-marks` has its marks' indices, and `--paint` gives the CSS their colour."""
    mark_indices = " ".join(str(index) for index in mention.marks)
    colour = mark_colours[mention.marks[0]]
    count = f"<small>{len(mention.marks)}</small>" if len(mention.marks) > 1 else ""
    return (
        f'<button type="button" class="mention" data-marks="{mark_indices}" '
        f'style="--paint:{colour}">{escape(mention.label)}{count}</button>'
    )


def render_token_spans(tokens: Sequence[Token], chosen_word: int | None = None) -> str:
    """Return a `<span>` for each token, with its probability, its runners-up and its word.

    A word is identified by the index of its first token, and so is the `chosen_word`, which is highlighted.

    A character may take several tokens, of which only the last has text. They share one span, which shows the least
    probable of them.
    """
    spans = []
    span_start = 0
    word_start = 0
    previous_text = ""
    for index, token in enumerate(tokens):
        if not token.text:
            continue
        if not _is_same_word(previous_text, token.text):
            word_start = span_start
        least_probable = min(tokens[span_start : index + 1], key=lambda candidate: candidate.probability)
        spans.append(_render_token_span(token.text, least_probable, word_start, is_chosen=word_start == chosen_word))
        span_start = index + 1
        previous_text = token.text
    return "".join(spans)


def _is_same_word(previous_text: str, text: str) -> bool:
    """Return whether a token continues the word before it. CJK has no spaces, so there each token is a word."""
    if text[0] >= _FIRST_CJK_CHARACTER:
        return False
    return bool(_TWO_WORD_CHARACTERS.fullmatch(previous_text[-1:] + text[0]))


def _render_token_span(text: str, least_probable: Token, word_start: int, is_chosen: bool) -> str:
    """Return a span with the probability (`--p`) and runners-up (`data-odds`) of its least probable token."""
    runners_up = [[other_text, round(probability, 4)] for other_text, probability in least_probable.runners_up]
    runners_up_json = json.dumps(runners_up, ensure_ascii=False)
    chosen_attribute = " aria-current=true" if is_chosen else ""
    return (
        f'<span data-word="{word_start}" data-odds="{escape(runners_up_json)}" '
        f'style="--p:{least_probable.probability:.4f}"{chosen_attribute}>{escape(text)}</span>'
    )


def render_field_table(fields: Sequence[ExtractedField]) -> str:
    """Return a table of the fields. It has a column of confidences only if any is known."""
    has_confidences = any(field.confidence is not None for field in fields)
    headings = '<th scope="col">Field</th><th scope="col">Value</th>'
    if has_confidences:
        headings += '<th scope="col" title="The probability of its least likely token">Confidence</th>'
    rows = []
    for name, value, confidence in fields:
        cells = f'<th scope="row">{escape(name)}</th><td dir="auto">{escape(value)}</td>'
        if has_confidences:
            cells += _render_confidence_cell(confidence)
        rows.append(f"<tr>{cells}</tr>")
    return f'<table class="field-table"><thead><tr>{headings}</tr></thead><tbody>{"".join(rows)}</tbody></table>'


def _render_confidence_cell(confidence: float | None) -> str:
    if confidence is None:
        return "<td></td>"
    class_attribute = " class=warn" if confidence < _LOW_CONFIDENCE else ""
    return f'<td{class_attribute}><meter value="{confidence:.2f}"></meter> {confidence:.0%}</td>'


def render_letter(position: int) -> str:
    """Return the letter of a comparison's column, in the colour that its marks have among the others'."""
    return f'<span class="letter" style="background:{pick_colour(position)}">{ascii_uppercase[position]}</span>'
