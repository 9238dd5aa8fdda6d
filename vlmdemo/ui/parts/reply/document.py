"""A transcribed page in a reply: its reading view, and the check of it against the PDF's own text."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple
from weakref import WeakKeyDictionary

from vlmdemo.chat.conversion import find_page
from vlmdemo.chat.exchange import Exchange
from vlmdemo.core.errors import UserError
from vlmdemo.core.units import plural
from vlmdemo.evals.documents.comparison import DocumentCheck, check_document
from vlmdemo.evals.documents.references import read_text_layer_reference
from vlmdemo.families.documents.structure import Document
from vlmdemo.media import Picture
from vlmdemo.ui.server.urls import FULL_SIDE, make_thumbnail_url
from vlmdemo.views.reading import render_reading_view

_MAX_SHOWN_FINDINGS = 2  # the rest are folded away
_MAX_SHOWN_NUMBERS = 12


class _PageCheck(NamedTuple):
    """What a page's check found. One that could not be made has only its HTML, which says why."""

    html: str
    result: DocumentCheck | None = None


# The check of each finished answer, with the text that was checked, since Continue makes an answer longer.
_checks: WeakKeyDictionary[Exchange, tuple[str, _PageCheck]] = WeakKeyDictionary()


def render_document(exchange: Exchange, document: Document) -> str:
    """Return an answer's reading view, with what was lost or invented marked once the answer has been checked."""
    return _render_view(exchange, document, _get_check(exchange, document).result)


def render_unchecked_document(exchange: Exchange, document: Document) -> str:
    """Return a reading view of any document beside the page that an answer is about."""
    return _render_view(exchange, document, result=None)


def _render_view(exchange: Exchange, document: Document, result: DocumentCheck | None) -> str:
    is_streaming = not exchange.answer.finish
    page = find_page(exchange)
    if page is None:
        return render_reading_view(document, "", (0, 0), title="", is_streaming=is_streaming)
    return render_reading_view(
        document,
        make_thumbnail_url(page.whole, FULL_SIDE),
        page.whole.size,
        result.lost_boxes if result else (),
        result.invented_spans if result else (),
        title=page.name,
        is_streaming=is_streaming,
    )


def render_check(exchange: Exchange, document: Document) -> str:
    """Return the lines that say how a page compares with its PDF's text, or "" until its answer has ended."""
    return _get_check(exchange, document).html


def _get_check(exchange: Exchange, document: Document) -> _PageCheck:
    """Return an answer's check, which is made only once. A stopped answer has none, since the rest is not lost."""
    page = find_page(exchange)
    if page is None or not exchange.has_succeeded:
        return _PageCheck("")
    text = exchange.answer.text
    if exchange not in _checks or _checks[exchange][0] != text:
        _checks[exchange] = (text, _check_page(document, page))
    return _checks[exchange][1]


def _check_page(document: Document, page: Picture) -> _PageCheck:
    try:
        reference = read_text_layer_reference(page)
        if reference is None:
            return _PageCheck("<p>Not checked, since this page has no text layer.</p>")
        result = check_document(document, reference, page)
    except (UserError, OSError) as error:
        return _PageCheck(f"<p>Not checked. {escape(str(error))}</p>")
    return _PageCheck(_render_summary(result, reference.kind) + _render_findings(result.findings), result)


def _render_summary(result: DocumentCheck, reference_kind: str) -> str:
    """Return the score, the numbers that were lost and invented, and a key to the highlights."""
    reference_name = "the PDF’s own text"
    if reference_kind == "OCR layer":
        reference_name = "the PDF’s hidden OCR layer, a weaker reference with errors of its own"
    sentences = [f"<b>Score {result.score:.2f}</b> against {reference_name}."]
    if result.lost_numbers or result.invented_numbers:
        sentences.append(_render_numbers(result.lost_numbers, "lost"))
        sentences.append(_render_numbers(result.invented_numbers, "invented"))
    else:
        sentences.append("No number lost or invented.")
    if result.lost_boxes:
        sentences.append('<span class="key reading-lost">Lost text</span>')
    if result.invented_spans:
        sentences.append('<span class="key reading-invented">Invented text</span>')
    return f"<p>{' '.join(sentences)}</p>"


def _render_numbers(numbers: Sequence[str], fate: str) -> str:
    if not numbers:
        return f"No number {fate}."
    # Semicolons divide them, since a number may hold a comma.
    listed = "; ".join(f"<bdi>{escape(number)}</bdi>" for number in numbers[:_MAX_SHOWN_NUMBERS])
    if len(numbers) > _MAX_SHOWN_NUMBERS:
        listed += f" and {len(numbers) - _MAX_SHOWN_NUMBERS:,} more"
    return f"<b>{plural(len(numbers), 'number')} {fate}</b> ({listed})."


def _render_findings(findings: Sequence[str]) -> str:
    paragraphs = [f"<p>{escape(finding)}</p>" for finding in findings]
    html = "".join(paragraphs[:_MAX_SHOWN_FINDINGS])
    folded = paragraphs[_MAX_SHOWN_FINDINGS:]
    if folded:
        html += f"<details><summary>{plural(len(folded), 'more finding')}</summary>{''.join(folded)}</details>"
    return html
