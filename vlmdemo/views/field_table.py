"""An answer's fields as a table."""

from collections.abc import Sequence
from html import escape

from vlmdemo.chat.extraction import ExtractedField

_UNSURE = 0.5


def field_table(fields: Sequence[ExtractedField]) -> str:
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
