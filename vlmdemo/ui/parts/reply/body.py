"""The body of a reply in each of its views: prose, a page, raw text, tokens, prompt, a script, or how to repeat it."""

import shlex
from functools import partial
from html import escape

from vlmdemo.chat.conversation import Conversation
from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.export.command import make_command
from vlmdemo.chat.export.script import SCRIPT_KINDS, make_script, write_archive
from vlmdemo.chat.extraction import extract_fields
from vlmdemo.chat.record import get_provenance
from vlmdemo.chat.saved import SUFFIX
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import format_budget
from vlmdemo.families.documents.structure import Document
from vlmdemo.ui.parts.reply.answer_view import AnswerView
from vlmdemo.ui.parts.reply.clips import find_timed_clip, map_edges_to_hits
from vlmdemo.ui.parts.reply.document import render_document
from vlmdemo.ui.server.urls import make_download_url
from vlmdemo.views.answer_html import render_field_table, render_prose, render_token_spans
from vlmdemo.views.times import link_times


def render_body(conversation: Conversation, turn: int, column: int, view: AnswerView, document: Document | None) -> str:
    """Return an answer's HTML in a view. One that has not started yet has no prompt, script or settings to show."""
    exchange = conversation.get_exchange(turn, column)
    answer = exchange.answer
    if view.name in ("confidence", "attention"):
        spans = render_token_spans(answer.tokens, view.token_index)
        return f'<p class="tokens {view.name}" tabindex="0" aria-label="Tokens: use the arrow keys">{spans}</p>'
    if view.name == "raw":
        raw_text = "".join(token.text for token in answer.tokens).strip()
        return f'<pre class="verbatim" tabindex="0">{escape(raw_text)}</pre>'
    if view.name == "prompt" and answer.started:
        return f'<pre class="verbatim" tabindex="0">{escape(answer.started.prompt)}</pre>'
    if view.name in SCRIPT_KINDS and answer.started:
        return _render_script(view.name, exchange)
    if view.name == "repeat" and answer.started:
        return _render_repeat_command(conversation, turn, column) + _render_provenance(exchange)

    fields = extract_fields(answer)
    if document is not None and not fields:
        return render_document(exchange, document)
    html = render_field_table(fields) if fields else render_prose(exchange.grounding_result)
    clip = find_timed_clip(exchange)
    return link_times(html, clip, map_edges_to_hits(exchange, clip)) if clip else html


def _render_script(kind: str, exchange: Exchange) -> str:
    """Return a script, below a link that downloads it with its frames if it needs any."""
    try:
        script = make_script(kind, exchange)
    except UserError as error:
        return f'<p class="problem">{escape(str(error))}</p>'
    listing = f'<pre class="verbatim script" tabindex="0">{escape(script.source)}</pre>'
    if not script.frames:
        return listing
    url = make_download_url(f"{kind}-script.zip", "application/zip", partial(write_archive, script), script.source)
    link = f'<a href="{url}" download>Download it with the frames</a>'
    return f'<p class="hint">This script reads the frames that were decoded here. {link}</p>{listing}'


def _render_repeat_command(conversation: Conversation, turn: int, column: int) -> str:
    """Return the command that repeats an answer. Where flags cannot describe the conversation, it uses a saved file."""
    thread = conversation.threads[column][: turn + 1]
    command = make_command(thread)
    hint = "Run this in the folder that holds the files."
    if command is None:
        kind = "chat" if len(conversation.columns) == 1 else "comparison"
        arguments = ["vlmdemo", "ask", "--repeat", kind + SUFFIX, "--turn", str(turn + 1)]
        if kind == "comparison":
            arguments += ["--column", str(column + 1)]
        started = thread[-1].answer.started
        if started and started.settings_file:
            arguments.append(f"--settings={started.settings_file}")
        command = shlex.join(arguments)
        hint = f"Export a file that reopens here, with the title “{kind}”. Then run this."
    return f'<p class="hint">{hint}</p><pre class="verbatim">{escape(command)}</pre>'


def _render_provenance(exchange: Exchange) -> str:
    """Return the list of what made an answer: its model, options and library versions. What is unset is left out."""
    provenance = get_provenance(exchange)
    provenance["versions"] = ", ".join(f"{library} {version}" for library, version in provenance["versions"].items())
    provenance["budget"] = format_budget(provenance["budget"])
    provenance["trim"] = "yes" if provenance["trim"] else None
    rows = []
    for name, value in provenance.items():
        if value not in (None, ""):
            label = name.replace("_", " ")
            rows.append(f"<dt>{label}</dt><dd>{escape(str(value))}</dd>")
    return f'<dl class="made">{"".join(rows)}</dl>'
