"""What makes the pages of a conversion read as one document, though each is a turn of its own."""

from html import escape

from vlmdemo.chat.conversion import Conversion
from vlmdemo.chat.exchange import Exchange
from vlmdemo.engine.answer import Progress
from vlmdemo.ui.parts.reply.reply import render_progress_bar


def is_unasked_page(exchange: Exchange) -> bool:
    """Return whether this is a later page of a conversion that the model has not been given."""
    return exchange.question.page_index > 0 and exchange.request is None and not exchange.error


def render_conversion_end(conversion: Conversion, busy: bool) -> dict[str, str]:
    """Return the parts that follow a conversion's last page: its progress or its buttons, and its Markdown.

    "markdown" and "file_name" are not shown, but are what the Download and Copy all buttons give.
    """
    pages = conversion.pages
    has_several_pages = len(pages) > 1
    if busy and conversion.progress:
        ended_count = sum(1 for page in pages if page.answer.finish)
        progress = Progress(conversion.progress, ended_count / len(pages))
        return {"end": render_progress_bar(progress) if has_several_pages else ""}

    html = ""
    if has_several_pages:  # A single page has Continue, Retry and Copy, as any answer does.
        html += f"<span>{conversion.converted_count:,} of {len(pages):,} pages converted</span>"
        if conversion.can_resume:
            html += (
                f'<button type="button" class="plain" data-do="resume" data-at="{conversion.turns.start}" '
                'title="Convert the pages that are not finished">Resume</button>'
            )
    if not any(page.answer.tokens for page in pages):
        return {"end": html}
    html += (
        f'<button type="button" class="plain" data-whole="download" title="{escape(conversion.file_name)}">'
        "Download .md</button>"
    )
    if has_several_pages:
        html += '<button type="button" class="quiet" data-whole="copy" title="Copy as Markdown">Copy all</button>'
    return {"end": html, "markdown": conversion.markdown, "file_name": conversion.file_name}
