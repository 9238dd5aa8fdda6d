"""One answer as the page shows it.

It is a set of separate parts, so that Gradio streams, and the browser redraws, only those that changed.
"""

import json
import re
import shlex
from html import escape
from typing import Any

from vlmdemo.chat.conversation import Conversation, ReplacedTurns
from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.export.command import make_command
from vlmdemo.chat.export.script import SCRIPT_KINDS, make_script
from vlmdemo.chat.extraction import extract_fields
from vlmdemo.chat.record import explain_cut_answer, get_provenance
from vlmdemo.chat.saved import SUFFIX
from vlmdemo.core.errors import FileError, UserError
from vlmdemo.core.options import show_budget
from vlmdemo.engine.answer import Answer, Progress, Started
from vlmdemo.engine.checkpoints import short_name
from vlmdemo.families.family import Family
from vlmdemo.ui.parts.reply.answer_view import AnswerView, get_view
from vlmdemo.ui.parts.reply.closer_view import render_closer_look
from vlmdemo.ui.parts.viewers.viewers import LayoutSettings, render_viewer, show_note
from vlmdemo.views.answer_html import render_field_table, render_prose, render_token_spans
from vlmdemo.views.answer_layers import build_answer_layers, build_marks_file
from vlmdemo.views.detail import list_detail_warnings
from vlmdemo.views.scene import ViewerOptions
from vlmdemo.views.summary import list_answer_facts

VIEWS = {
    "raw": ("Raw", "The text as the model wrote it"),
    "confidence": ("Confidence", "Shade each token by its probability"),
    "attention": ("Attention", "See where the model looked for a word"),
    "prompt": ("Prompt", "The exact prompt that was sent"),
    "repeat": ("Repeat", "The settings that made this answer, and the command that repeats it"),
    "transformers": ("Code", "A script that gives this answer, with transformers alone"),
    "openai": ("Server code", "A script that asks a server for this answer, with the openai client"),
}
_GUIDES = {
    "confidence": 'Probability: <span class="shades">sure<i></i>unsure</span> Point at a token for its runners-up.',
    "attention": "Choose a word to see the model's attention as it began that word.",
    "prompt": "Exactly what was sent. Runs of visual tokens are written once, with their count, inside ⟨ ⟩.",
}
_LEFT_TO_THE_TILE_VIEW = "file", "layout", "detail"
_MOST_VIEWERS, _PIECE = 12, 200


def render_reply(conversation: Conversation, turn: int, column: int, on_offer: bool = True) -> dict[str, Any]:
    """`on_offer` says whether its model may be run here. `reasoning` and `error` are set as text in the browser."""
    exchange = conversation.get_exchange(turn, column)
    answer, view, latest = exchange.answer, get_view(exchange), on_offer and turn == len(conversation) - 1
    if exchange.has_missing_files:  # nothing can be asked again, or drawn on the picture
        on_offer = latest = False
    reasoning, text, error = answer.reasoning, answer.text, exchange.error
    if exchange.error_type is FileError:
        error += " To go on, undo the message that holds it."
    if exchange.answer.finish == "error" and _is_edit_that_undo_reverts(conversation, turn):
        error += " Undo brings back what this edit replaced."
    if view.name in SCRIPT_KINDS and not on_offer:
        view = AnswerView()
    body = _recipe(conversation, turn, column) if view.name == "repeat" and answer.started else _body(exchange, view)
    facts = list_answer_facts(answer) if answer.started or not error else []
    cut_short = facts[-1:] if answer.finish not in (None, "stop") else []  # which shows while the rest is folded
    draws = on_offer and (answer.closer or view.attention or exchange.grounding_result.marks)
    closer_cutting = LayoutSettings.from_started(_last_look(answer)) if draws and latest else None
    return {
        "progress": ""
        if answer.finish or text or reasoning
        else render_progress_bar(answer.progress or Progress("Starting")),
        "reasoning": reasoning,
        "answer": _in_pieces(body),
        "guide": _guide(view),
        "viewers": _in_pieces(
            _viewers(exchange, view, LayoutSettings.from_started(answer.first_look.started) if draws else None)
        ),
        "closer": "" if exchange.has_missing_files else render_closer_look(exchange, closer_cutting),
        "error": error,
        "notes": "".join(f"<p>{escape(note)}</p>" for note in _notes(exchange, latest) if note),
        "next": _next_step(exchange) if latest else "",
        "facts": "".join(f"<li{' class=ending' if fact in cut_short else ''}>{escape(fact)}</li>" for fact in facts),
        "views": _buttons(exchange, view, on_offer) if answer.tokens else "",
        "actions": _actions(exchange, on_offer, alone=len(conversation.columns) == 1),
        "raw": text,
        "marks": json.dumps(build_marks_file(exchange)) if exchange.grounding_result.marks and answer.finish else "",
    }


def _is_edit_that_undo_reverts(conversation: Conversation, turn: int) -> bool:
    restored = conversation.next_to_restore
    return isinstance(restored, ReplacedTurns) and restored.turn == turn


def _last_look(answer: Answer) -> Started | None:
    return answer.closer.answers[-1].started if answer.closer else None


def _in_pieces(html: str) -> list[str]:
    """Gradio sends a text whole unless it has only grown at its end, which HTML with closing tags never has."""
    return [html[at : at + _PIECE] for at in range(0, len(html), _PIECE)]


def _notes(exchange: Exchange, latest: bool) -> list[str]:
    answer = exchange.answer
    notes = [*(answer.started.notes if answer.started else ())]
    if not exchange.has_missing_files:
        notes += [note for visual in exchange.visuals if visual.pruning for note in list_detail_warnings(visual)]
    return [
        *(show_note(note) for note in notes if note.kind not in _LEFT_TO_THE_TILE_VIEW),
        exchange.grounding_result.note
        if answer.finish
        else "",  # while an answer streams, its last mark is always unfinished
        explain_cut_answer(answer, "Answer length in the settings below", latest and exchange.can_continue),
    ]


def render_progress_bar(progress: Progress) -> str:
    value = "" if progress.fraction is None else f' value="{progress.fraction:.3f}"'
    return f"<progress{value}></progress><span>{escape(progress.message)}</span>"


def _next_step(exchange: Exchange) -> str:
    """A button for an answer that did not reach its end."""
    if exchange.can_continue:
        action, label, hint = "continue", "Continue", "Go on from where this answer was cut"
    elif exchange.answer.finish == "repeat":
        by_maker = exchange.family and exchange.family.sampling.temperature
        label = "Retry with the maker’s sampling" if by_maker else "Retry with sampling"
        if exchange.answer.started and _sampled_as_advised(exchange.answer.started, exchange.family):
            label = "Retry with another seed"
        action, hint = "resample", "The model fell into a loop, which sampling usually avoids"
    else:
        return ""
    return f'<button type="button" class="plain" data-do="{action}" title="{hint}">{label}</button>'


def _sampled_as_advised(started: Started, family: Family | None) -> bool:
    advised = (family.sampling, family.thinking_sampling) if family else ()
    return started.seed is not None and started.options.sampling in advised


def _body(exchange: Exchange, view: AnswerView) -> str:
    answer = exchange.answer
    if view.name in ("confidence", "attention"):
        spans = render_token_spans(answer.tokens, view.token)
        return f'<p class="tokens {view.name}" tabindex="0" aria-label="Tokens: use the arrow keys">{spans}</p>'
    if view.name == "prompt" and answer.started:
        return f'<pre class="verbatim" tabindex="0">{escape(answer.started.prompt)}</pre>'
    if view.name in SCRIPT_KINDS and answer.started:
        try:
            return f'<pre class="verbatim script" tabindex="0">{escape(make_script(view.name, exchange))}</pre>'
        except UserError as error:
            return f'<p class="problem">{escape(str(error))}</p>'
    if view.name == "raw":
        written = "".join(token.text for token in answer.tokens).strip()
        return f'<pre class="verbatim" tabindex="0">{escape(written)}</pre>'
    return render_field_table(fields) if (fields := extract_fields(answer)) else render_prose(exchange.grounding_result)


def _recipe(conversation: Conversation, turn: int, column: int) -> str:
    thread = conversation.threads[column][: turn + 1]
    made = get_provenance(thread[-1])
    made["versions"] = ", ".join(map(" ".join, made["versions"].items()))
    made |= {"budget": show_budget(made["budget"]), "trim": "yes" if made["trim"] else None}
    shown = {name: value for name, value in made.items() if value not in (None, "")}
    rows = "".join(f"<dt>{name.replace('_', ' ')}</dt><dd>{escape(str(value))}</dd>" for name, value in shown.items())
    line, hint = make_command(thread), "Run this in the folder that holds the files."
    if line is None:
        kind, flags = ("chat", []) if len(conversation.columns) == 1 else ("comparison", ["--column", str(column + 1)])
        if settings_file := thread[-1].answer.started and thread[-1].answer.started.settings_file:
            flags.append(f"--settings={settings_file}")
        line = shlex.join(["vlmdemo", "ask", "--repeat", kind + SUFFIX, "--turn", str(turn + 1), *flags])
        hint = f"Save the {kind}, then run this."
    return f'<p class="hint">{hint}</p><pre class="verbatim">{escape(line)}</pre><dl class="made">{rows}</dl>'


def _guide(view: AnswerView) -> str:
    if view.name != "attention":
        return _GUIDES.get(view.name, "")
    switch = (
        f'<button type="button" class="quiet" data-relative aria-pressed="{str(view.relative).lower()}" '
        'title="Cancels what draws the model whatever it is asked. Look closer goes by this.">'
        "Against a neutral prompt</button>"
    )
    return f"<span>{_attention_guide(view)}</span>{switch}"


def _attention_guide(view: AnswerView) -> str:
    if view.token is None:
        return _GUIDES["attention"]
    if view.error:
        return f'<span class="warn">{escape(view.error)}</span>'
    if view.attention is None:
        return render_progress_bar(view.progress or Progress("Starting"))
    share = sum(map(sum, view.attention.weights))
    drawn = f"Attention, averaged over heads and layers: {share:.1%} of it is on visual tokens, as drawn."
    if view.relative:
        drawn = "Attention in the middle layers, divided by that for a request to describe the picture."
    return f"{drawn} It shows where the model looked, and does not explain its answer."


def _viewers(exchange: Exchange, view: AnswerView, cutting: LayoutSettings | None) -> str:
    attention = view.attention
    layers, figures = build_answer_layers(exchange, attention, _word(exchange, view)), []
    shares = [sum(weights) for weights in attention.weights] if attention else [0.0] * len(exchange.visuals)
    for at in sorted(sorted(layers, key=lambda at: -shares[at])[:_MOST_VIEWERS]):
        visual = exchange.visuals[at]
        more: ViewerOptions = {"title": short_name(exchange.request.model if exchange.request else "")}
        if attention and (times := visual.layout.times):  # open on the frame that got most
            size, weights = visual.layout.group_tokens, attention.weights[at]
            best = max(
                range(visual.layout.group_count), key=lambda group: sum(weights[group * size : (group + 1) * size])
            )
            more["moment"] = times[best * visual.layout.frames_per_group]
        caption = escape(visual.media.name) + (f": {shares[at]:.1%}" if attention else "")
        caption = caption if len(exchange.visuals) > 1 else ""
        drawn = render_viewer(
            visual,
            layers[at],
            brief=True,
            layout_settings=cutting,
            **more,
        )
        figures.append(f"<figure>{drawn}<figcaption>{caption}</figcaption></figure>")
    if len(layers) > len(figures):
        figures.append(f'<p class="hint">Showing {len(figures)} of {len(layers)} inputs.</p>')
    return "".join(figures)


def _word(exchange: Exchange, view: AnswerView) -> str:
    tokens = [] if view.token is None else exchange.answer.tokens[view.token : view.token + 8]
    found = re.match(r"\s*([\w'’]{1,20}|\S)", "".join(token.text for token in tokens))
    return found[1] if found else ""


def _buttons(exchange: Exchange, view: AnswerView, on_offer: bool) -> str:
    lacking = set() if on_offer and any(visual.tokens for visual in exchange.visuals) else {"attention"}
    if exchange.answer.started and exchange.answer.started.is_remote:
        lacking = {"attention", "confidence", "prompt"}
    lacking |= set() if on_offer else set(SCRIPT_KINDS)  # a script needs the model looked up
    buttons = [
        f'<button type="button" class="quiet" data-view="{name}" title="{hint}" '
        f'aria-pressed="{str(name == view.name).lower()}">{label}</button>'
        for name, (label, hint) in VIEWS.items()
        if name not in lacking
    ]
    if exchange.grounding_result.marks and exchange.answer.finish:
        buttons.append('<button type="button" class="quiet" data-keep="marks" title="Download as JSON">Marks</button>')
    return "".join(buttons)


def _actions(exchange: Exchange, on_offer: bool, alone: bool) -> str:
    """Those with `data-last` show under the last answer only. A comparison has one Retry for all its columns."""
    actions = [('data-keep="copy"', "Copy", "Copy the answer")] if exchange.answer.tokens else []
    if alone and exchange.answer.finish:
        actions.append(
            ('data-last data-do="retry"', "Retry", "Answer again, with the model and settings as they are now")
        )
    if on_offer and exchange.can_look_closer and not exchange.answer.closer:
        hint = "Ask again about the part of the picture that the model attends to"
        actions.append(('data-last data-do="closer"', "Look closer", hint))
    return "".join(
        f'<button type="button" class="quiet" {data} title="{hint}">{label}</button>' for data, label, hint in actions
    )
