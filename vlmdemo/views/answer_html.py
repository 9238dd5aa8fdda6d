"""Render an answer as HTML."""

import json
import re
from collections.abc import Sequence
from html import escape

from vlmdemo.chat.extraction import ExtractedField
from vlmdemo.engine.answer import Token
from vlmdemo.families.marks import GroundedAnswer, Mention
from vlmdemo.views.mark_layers import assign_mark_colours
from vlmdemo.views.markdown import render_markdown

_OPEN, _CLOSE = "\ue000", "\ue001"  # private characters, which hold a mention's place while Markdown is rendered


def render_prose(grounded: GroundedAnswer) -> str:
    """The answer as Markdown, with each mention a button that names its marks."""
    if not grounded.marks:
        return render_markdown(grounded.prose)
    colours = assign_mark_colours(grounded.marks)
    text = "".join(
        part.replace(_OPEN, "\ufffd") if isinstance(part, str) else f"{_OPEN}{at}{_CLOSE}"
        for at, part in enumerate(grounded.parts)
    )

    def button(found: re.Match[str]) -> str:
        part = grounded.parts[int(found[1])] if found[1] and int(found[1]) < len(grounded.parts) else None
        if not isinstance(part, Mention):
            return found[0]
        count = f"<small>{len(part.marks)}</small>" if len(part.marks) > 1 else ""
        return (
            f'<button type="button" class="mention" data-marks="{" ".join(map(str, part.marks))}" '
            f'style="--paint:{colours[part.marks[0]]}">{escape(part.label)}{count}</button>'
        )

    return re.sub(rf"<[^<>]*>|{_OPEN}(\d{{1,6}}){_CLOSE}", button, render_markdown(text))  # never inside a tag


def render_token_spans(tokens: Sequence[Token], chosen: int | None = None) -> str:
    """Each with its probability, its runners-up, and the first token of its word."""
    spans, word, first, before, doubt = [], 0, 0, "", None
    for at, token in enumerate(tokens):
        # A character of several tokens shows once, with the least sure of them.
        doubt = min(doubt or token, token, key=lambda each: each.probability)
        if not token.text:
            continue
        goes_on = re.fullmatch(r"[\w'’]{2}", before[-1:] + token.text[0]) and token.text[0] < "\u2e80"  # not CJK
        word = word if goes_on else first
        odds = json.dumps([[text, round(chance, 4)] for text, chance in doubt.runners_up], ensure_ascii=False)
        spans.append(
            f'<span data-word="{word}" data-odds="{escape(odds)}" style="--p:{doubt.probability:.4f}"'
            f"{' aria-current=true' if word == chosen else ''}>{escape(token.text)}</span>"
        )
        first, before, doubt = at + 1, token.text, None
    return "".join(spans)


_UNSURE = 0.5


def render_field_table(fields: Sequence[ExtractedField]) -> str:
    told = any(each.confidence is not None for each in fields)
    sure = '<th scope="col" title="The probability of its least likely token">Confidence</th>' if told else ""
    rows = "".join(
        f'<tr><th scope="row">{escape(name)}</th><td dir="auto">{escape(value)}</td>'
        f"{_confidence(confidence) if told else ''}</tr>"
        for name, value, confidence in fields
    )
    head = f'<tr><th scope="col">Field</th><th scope="col">Value</th>{sure}</tr>'
    return f'<table class="field-table"><thead>{head}</thead><tbody>{rows}</tbody></table>'


def _confidence(value: float | None) -> str:
    if value is None:
        return "<td></td>"
    return f'<td{" class=warn" if value < _UNSURE else ""}><meter value="{value:.2f}"></meter> {value:.0%}</td>'
