"""One answer as the page shows it.

It is a set of separate parts, so that Gradio streams, and the browser redraws, only those that changed.
"""

import json
import re
from collections.abc import Sequence
from html import escape
from typing import Any

from vlmdemo.answer import Progress, Started
from vlmdemo.checkpoints import short_name
from vlmdemo.compare.provenance import command, provenance
from vlmdemo.compare.saved import SUFFIX
from vlmdemo.families.family import Family
from vlmdemo.ui.thread import Entry
from vlmdemo.ui.viewers import viewer
from vlmdemo.views.answer_layers import answer_layers, marks_file
from vlmdemo.views.detail import warnings
from vlmdemo.views.markup import prose, token_spans
from vlmdemo.views.summary import answer_facts, reasoning_note

VIEWS = {
    "raw": ("Raw", "The text as the model wrote it"),
    "confidence": ("Confidence", "Shade each token by its probability"),
    "attention": ("Attention", "See where the model looked for a word"),
    "prompt": ("Prompt", "The exact prompt that was sent"),
    "repeat": ("Repeat", "The settings that made this answer, and the command that repeats it"),
}
_GUIDES = {
    "confidence": 'Probability: <span class="shades">sure<i></i>unsure</span> Point at a token for its runners-up.',
    "attention": "Choose a word to see the model's attention as it began that word.",
    "prompt": "Exactly what was sent. Runs of visual tokens are written once, with their count, inside ⟨ ⟩.",
}
_MOST_VIEWERS = 12


def reply(thread: Sequence[Entry], column: int | None = None, latest: bool = False) -> dict[str, str]:
    """Of the last exchange. `column` is its number in a comparison; `latest` says that no message follows it."""
    entry = thread[-1]
    answer, grounded = entry.answer, entry.grounded
    every = answer.started.notes if answer.started else ()
    of_inputs = tuple(f"{visual.media.name}: " for visual in entry.visuals)  # the tile view has most of these
    notes = [note for note in every if "timed still" in note or not note.startswith(of_inputs)]
    notes += [each for visual in entry.visuals if visual.pruning for each in warnings(visual) if "Pruning" in each]
    # While an answer streams, its last mark is always unfinished.
    notes.append(grounded.note if answer.finish else "")
    notes.append(reasoning_note(answer, "Answer length in the settings below", latest and entry.can_continue))
    waiting = not answer.finish and not answer.text and not answer.reasoning
    facts = answer_facts(answer) if answer.started or not entry.error else []
    return {
        "progress": progress_bar(answer.progress or Progress("Starting")) if waiting else "",
        "reasoning": answer.reasoning,  # set as text in the browser, as is `error`
        "answer": _recipe(thread, column) if entry.view == "repeat" and answer.started else _body(entry),
        "guide": _guide(entry),
        "viewers": _viewers(entry),
        "error": entry.error,
        "notes": "".join(f"<p>{escape(note)}</p>" for note in notes if note),
        "next": _next_step(entry, column) if latest and not entry.foreign else "",
        "facts": "".join(f"<li>{escape(fact)}</li>" for fact in facts),
        "views": _buttons(entry) if answer.tokens else "",
        "raw": answer.text,
        "marks": json.dumps(marks_file(entry)) if grounded.marks and answer.finish else "",
    }


def progress_bar(progress: Progress) -> str:
    value = "" if progress.fraction is None else f' value="{progress.fraction:.3f}"'
    return f"<progress{value}></progress><span>{escape(progress.message)}</span>"


def _next_step(entry: Entry, column: int | None) -> str:
    """A button for an answer that did not reach its end."""
    if entry.can_continue:
        action, label, hint = "continue", "Continue", "Go on from where this answer was cut"
    elif entry.answer.finish == "repeat":
        by_maker = entry.family and entry.family.sampling.temperature
        label = "Retry with the maker’s sampling" if by_maker else "Retry with sampling"
        if entry.answer.started and _sampled_as_advised(entry.answer.started, entry.family):
            label = "Retry with another seed"
        action, hint = "resample", "The model fell into a loop, which sampling usually avoids"
    else:
        return ""
    at = "" if column is None else f' data-at="{column}"'
    return f'<button type="button" class="plain" data-do="{action}"{at} title="{hint}">{label}</button>'


def _sampled_as_advised(started: Started, family: Family | None) -> bool:
    advised = (family.sampling, family.thinking_sampling) if family else ()
    return started.seed is not None and started.options.sampling in advised


def _body(entry: Entry) -> str:
    answer = entry.answer
    if entry.view in ("confidence", "attention"):
        spans = token_spans(answer.tokens, entry.look.token if entry.look else None)
        return f'<p class="tokens {entry.view}" tabindex="0" aria-label="Tokens: use the arrow keys">{spans}</p>'
    if entry.view == "prompt" and answer.started:
        return f'<pre class="verbatim">{escape(answer.started.prompt)}</pre>'
    if entry.view == "raw":
        return f'<pre class="verbatim">{escape("".join(token.text for token in answer.tokens).strip())}</pre>'
    return prose(entry.grounded)


def _recipe(thread: Sequence[Entry], column: int | None) -> str:
    made = provenance(thread[-1])
    made["versions"] = ", ".join(map(" ".join, made["versions"].items()))
    shown = {name: value for name, value in made.items() if value not in (None, "")}
    rows = "".join(f"<dt>{name.replace('_', ' ')}</dt><dd>{escape(str(value))}</dd>" for name, value in shown.items())
    line, hint = command(thread), "Run this in the folder that holds the files."
    if line is None:
        kind, which = ("chat", "") if column is None else ("comparison", f" --column {column + 1}")
        line, hint = (
            f"vlmdemo ask --repeat {kind}{SUFFIX} --turn {len(thread)}{which}",
            f"Save the {kind}, then run this.",
        )
    return f'<p class="hint">{hint}</p><pre class="verbatim">{escape(line)}</pre><dl class="made">{rows}</dl>'


def _guide(entry: Entry) -> str:
    look = entry.look
    if look is None:
        return _GUIDES.get(entry.view, "")
    if look.error:
        return f'<span class="warn">{escape(look.error)}</span>'
    if look.attention is None:
        return progress_bar(look.progress)
    share = sum(map(sum, look.attention.weights))
    return (
        f"Attention, averaged over heads and layers: {share:.1%} of it is on visual tokens, as drawn. "
        "It shows where the model looked, and does not explain its answer."
    )


def _viewers(entry: Entry) -> str:
    attention = entry.look.attention if entry.look else None
    key = len(entry.grounded.marks), entry.grounded.marks[-1:], id(attention)
    if entry.drawn[0] == key:
        return entry.drawn[1]
    layers, figures = answer_layers(entry, attention, _word(entry)), []
    shares = [sum(weights) for weights in attention.weights] if attention else [0.0] * len(entry.visuals)
    for at in sorted(sorted(layers, key=lambda at: -shares[at])[:_MOST_VIEWERS]):
        visual, more = entry.visuals[at], dict[str, Any]()
        if attention and (times := visual.layout.times):  # open on the frame that got most
            size, weights = visual.layout.group_tokens, attention.weights[at]
            best = max(range(visual.layout.groups), key=lambda group: sum(weights[group * size : (group + 1) * size]))
            more["moment"] = times[best * visual.layout.frames_per_group]
        caption = escape(visual.media.name) + (f": {shares[at]:.1%}" if attention else "")
        drawn = viewer(
            visual, layers[at], brief=True, title=short_name(entry.request.model if entry.request else ""), **more
        )
        figures.append(f"<figure>{drawn}<figcaption>{caption * (len(entry.visuals) > 1)}</figcaption></figure>")
    if len(layers) > len(figures):
        figures.append(f'<p class="hint">Showing {len(figures)} of {len(layers)} inputs.</p>')
    entry.drawn = key, "".join(figures), attention
    return entry.drawn[1]


def _word(entry: Entry) -> str:
    tokens = entry.answer.tokens[entry.look.token :][:8] if entry.look else []
    found = re.match(r"\s*([\w'’]{1,20}|\S)", "".join(token.text for token in tokens))
    return found[1] if found else ""


def _buttons(entry: Entry) -> str:
    lacking = ["attention"] * (entry.foreign or not entry.visuals)
    lacking += ["attention", "confidence", "prompt"] * bool(entry.answer.started and entry.answer.started.remote)
    buttons = [
        f'<button type="button" class="quiet" data-view="{view}" title="{hint}" '
        f'aria-pressed="{str(view == entry.view).lower()}">{label}</button>'
        for view, (label, hint) in VIEWS.items()
        if view not in lacking
    ]
    if entry.grounded.marks and entry.answer.finish:
        buttons.append('<button type="button" class="quiet" data-keep="marks" title="Download as JSON">Marks</button>')
    return "".join(buttons) + '<button type="button" class="quiet" data-keep="copy">Copy</button>'
