"""Puts together a reply, which is one answer as the page shows it. The browser's half is reply.js.

A reply is a set of named parts, so that Gradio streams, and the browser redraws, only those that changed.
"""

import json
from html import escape
from typing import Any

from vlmdemo.chat.conversation import Conversation, ReplacedTurns
from vlmdemo.chat.conversion import find_document
from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.export.script import SCRIPT_KINDS
from vlmdemo.chat.record import explain_cut_answer, explain_lone_tag
from vlmdemo.core.errors import FileError
from vlmdemo.core.owner_advice import word_for_visitor
from vlmdemo.engine.answer import Answer, Progress
from vlmdemo.families.documents.markdown import write_markdown
from vlmdemo.ui.parts.reply.answer_view import PROSE_VIEW, AnswerView, get_view
from vlmdemo.ui.parts.reply.body import render_body
from vlmdemo.ui.parts.reply.buttons import render_action_buttons, render_next_step_button, render_view_buttons
from vlmdemo.ui.parts.reply.clips import find_timed_clip, render_gaps, render_player
from vlmdemo.ui.parts.reply.closer_view import render_closer_look
from vlmdemo.ui.parts.reply.document import render_check
from vlmdemo.ui.parts.reply.figures import render_figures
from vlmdemo.ui.parts.reply.format_control import render_format_control
from vlmdemo.ui.parts.reply.search_view import describe_search_progress, render_search
from vlmdemo.ui.parts.viewers.viewers import LayoutSettings
from vlmdemo.views.answer_layers import build_marks_file
from vlmdemo.views.detail import list_detail_warnings
from vlmdemo.views.summary import list_answer_facts
from vlmdemo.views.times import SEEK_ATTRIBUTE

_VIEW_GUIDES = {
    "confidence": 'Probability: <span class="shades">sure<i></i>unsure</span> Point at a token for its runners-up.',
    "prompt": "Exactly what was sent. Runs of visual tokens are written once, with their count, inside ⟨ ⟩.",
}
# The tile view shows the first three, and "gaps" has its own place directly under the answer.
_NOTE_KINDS_SHOWN_ELSEWHERE = ("file", "layout", "detail", "gaps")
_PIECE_LENGTH = 200  # characters


def render_reply(conversation: Conversation, turn: int, column: int, is_model_allowed: bool = True) -> dict[str, Any]:
    """Return the parts of one answer. `is_model_allowed` says whether this visitor may run its model.

    "reasoning" and "error" are not escaped, since the browser sets them as text. "raw" and "marks" are not shown, but
    are what the Copy and Marks buttons give.
    """
    exchange = conversation.get_exchange(turn, column)
    answer = exchange.answer
    text = answer.text
    reasoning = answer.reasoning
    # Without its files, nothing can be asked again, or drawn on the picture.
    can_run = is_model_allowed and not exchange.has_missing_files
    can_ask_again = can_run and turn == len(conversation) - 1  # to continue, resample or look closer
    can_ask_again &= exchange.question.page_index == 0  # a conversion of several pages has Resume instead
    view = get_view(exchange)
    if view.name in SCRIPT_KINDS and not can_run:
        view = PROSE_VIEW

    error = _explain_error(conversation, turn, exchange)
    is_waiting = not (answer.finish or text or reasoning)
    has_marks = bool(exchange.grounding_result.marks)
    document = find_document(exchange) if text else None
    has_figures = document is None or view.attention is not None  # a reading view shows the boxes itself
    # The settings are looked up only where a viewer may need them, since that resolves the model.
    layout_settings = None
    if can_run and has_figures and (answer.closer or view.attention or has_marks):
        layout_settings = LayoutSettings.from_started(answer.first_look.started)
    body = render_body(conversation, turn, column, view, document)
    figures = render_figures(exchange, view, layout_settings) if has_figures else ""
    progress = describe_search_progress(answer.scan) if answer.scan else answer.progress
    return {
        "progress": render_progress_bar(progress or Progress("Starting")) if is_waiting else "",
        "reasoning": reasoning,
        "answer": _split_into_pieces(body),
        "gaps": render_gaps(exchange, can_ask_again),
        "search": _split_into_pieces(render_search(exchange)),
        "player": _render_player_part(exchange, body, figures),
        "check": render_check(exchange, document) if document else "",
        "guide": _render_guide(view),
        "viewers": _split_into_pieces(figures),
        "closer": _render_closer_part(exchange, can_ask_again),
        "error": error,
        "notes": "".join(f"<p>{escape(note)}</p>" for note in _list_notes(exchange, can_ask_again)),
        "format": render_format_control(exchange),
        "next": render_next_step_button(exchange) if can_ask_again else "",
        "facts": _render_facts(answer) if answer.started or not error else "",
        "views": render_view_buttons(exchange, view, can_run) if answer.tokens else "",
        "actions": render_action_buttons(exchange, can_run, is_only_column=len(conversation.columns) == 1),
        "raw": (exchange.markdown or write_markdown(document)) if document else text,
        "marks": json.dumps(build_marks_file(exchange)) if has_marks and answer.finish else "",
    }


def render_progress_bar(progress: Progress) -> str:
    value = "" if progress.fraction is None else f' value="{progress.fraction:.3f}"'
    return f"<progress{value}></progress><span>{escape(progress.message)}</span>"


def _split_into_pieces(html: str) -> list[str]:
    """Cut HTML into short pieces, of which Gradio sends only those that changed.

    Gradio sends a changed string whole, unless text was only appended to it. A streaming answer's HTML grows in front
    of its closing tags, so as one string it would be sent whole for each token.
    """
    return [html[start : start + _PIECE_LENGTH] for start in range(0, len(html), _PIECE_LENGTH)]


def _render_player_part(exchange: Exchange, body: str, figures: str) -> str:
    """Return the player for the times in an answer's body, or "" if it has none. A search has its own."""
    clip = find_timed_clip(exchange)
    if clip is None or exchange.answer.scan or SEEK_ATTRIBUTE not in body:
        return ""
    return render_player(clip, figures)


def _explain_error(conversation: Conversation, turn: int, exchange: Exchange) -> str:
    """Return an answer's error, with a hint where Undo would help."""
    error = word_for_visitor(exchange.error)
    if exchange.error_type is FileError:
        error += " To go on, undo the message that holds it."
    if exchange.answer.finish == "error":
        restorable = conversation.next_to_restore
        if isinstance(restorable, ReplacedTurns) and restorable.turn == turn:
            error += " Undo brings back what this edit replaced."
    return error


def _list_notes(exchange: Exchange, can_ask_again: bool) -> list[str]:
    """Return the notes to show under an answer, as plain text."""
    answer = exchange.answer
    notes = list(answer.started.notes) if answer.started else []
    if not exchange.has_missing_files:
        for visual in exchange.visuals:
            if visual.pruning:  # these are of the kind "detail", which is dropped below, or "pruning"
                notes += list_detail_warnings(visual)
    texts = [note.text for note in notes if note.kind not in _NOTE_KINDS_SHOWN_ELSEWHERE]
    # Before the end, the note would complain of the mark that is still being written. A reading view shows its own.
    if answer.finish and exchange.document is None:
        texts.append(exchange.grounding_result.note)
    if answer.finish == "stop":  # any other ending is explained below
        texts.append(exchange.page_problem)
    texts.append(explain_lone_tag(answer))
    offers_continue = can_ask_again and exchange.can_continue
    length_setting = "Answer length in the settings"
    texts.append(explain_cut_answer(answer, length_setting, offers_continue))
    return [text for text in texts if text]


def _render_facts(answer: Answer) -> str:
    """Return the list items that give an answer's model, tokens and speed, and last how it ended."""
    facts = list_answer_facts(answer)
    items = [f"<li>{escape(fact)}</li>" for fact in facts]
    if answer.finish not in (None, "stop"):  # "stop" means that the model ended it by itself
        # The ending of an answer that was cut short stays in sight while the other facts are folded away.
        items[-1] = f"<li class=ending>{escape(facts[-1])}</li>"
    return "".join(items)


def _render_closer_part(exchange: Exchange, can_ask_again: bool) -> str:
    """Return an answer's closer look, if it has one. Its boxes can be moved only if the model can be asked again."""
    if exchange.has_missing_files:
        return ""
    closer = exchange.answer.closer
    layout_settings = None
    if closer and can_ask_again:
        layout_settings = LayoutSettings.from_started(closer.answers[-1].started)
    return render_closer_look(exchange, layout_settings)


def _render_guide(view: AnswerView) -> str:
    """Return the line under an answer that explains its current view."""
    if view.name != "attention":
        return _VIEW_GUIDES.get(view.name, "")
    is_pressed = "true" if view.is_relative else "false"
    switch = (
        f'<button type="button" class="quiet" data-relative aria-pressed="{is_pressed}" '
        'title="Cancels what draws the model whatever it is asked. Look closer goes by this.">'
        "Against a neutral prompt</button>"
    )
    return f"<span>{_render_attention_status(view)}</span>{switch}"


def _render_attention_status(view: AnswerView) -> str:
    """Return what the attention view says: how to use it, its error, its progress, or what its map means."""
    if view.token_index is None:
        return "Choose a word to see the model's attention as it began that word."
    if view.error:
        return f'<span class="warn">{escape(view.error)}</span>'
    if view.attention is None:
        return render_progress_bar(view.progress or Progress("Starting"))
    if view.is_relative:
        meaning = "Attention in the middle layers, divided by that for a request to describe the picture."
    else:
        visual_share = sum(sum(weights) for weights in view.attention.weights)
        meaning = f"Attention, averaged over heads and layers: {visual_share:.1%} of it is on visual tokens, as drawn."
    return f"{meaning} It shows where the model looked, and does not explain its answer."
