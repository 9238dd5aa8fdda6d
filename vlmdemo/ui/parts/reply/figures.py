"""The figures under a reply: a viewer for each input on which the answer has marks or attention to show."""

import re
from collections.abc import Sequence
from html import escape

from vlmdemo.chat.exchange import Exchange
from vlmdemo.engine.checkpoints import short_name
from vlmdemo.families.layout import Layout
from vlmdemo.ui.parts.reply.answer_view import AnswerView
from vlmdemo.ui.parts.viewers.viewers import LayoutSettings, render_viewer
from vlmdemo.views.answer_layers import build_answer_layers
from vlmdemo.views.scene import ViewerOptions

_MAX_FIGURES = 12
_MAX_TOKENS_PER_WORD = 8
_FIRST_WORD_OR_SYMBOL = re.compile(r"\s*([\w'’]{1,20}|\S)")


def render_figures(exchange: Exchange, view: AnswerView, layout_settings: LayoutSettings | None) -> str:
    """Return the figures in the order of the inputs. Of too many, those with the most attention are shown."""
    attention = view.attention
    visuals = exchange.visuals
    layers_by_input = build_answer_layers(exchange, attention, _find_chosen_word(exchange, view))
    attention_shares = [sum(weights) for weights in attention.weights] if attention else [0.0] * len(visuals)
    most_attended_first = sorted(layers_by_input, key=lambda index: attention_shares[index], reverse=True)

    figures = []
    for index in sorted(most_attended_first[:_MAX_FIGURES]):
        visual = visuals[index]
        options: ViewerOptions = {"title": short_name(exchange.request.model if exchange.request else "")}
        if attention and visual.layout.times:  # a clip
            options["moment"] = _find_most_attended_time(visual.layout, attention.weights[index])
        viewer = render_viewer(visual, layers_by_input[index], brief=True, layout_settings=layout_settings, **options)
        caption = ""
        if len(visuals) > 1:
            caption = escape(visual.media.name)
            if attention:
                caption += f": {attention_shares[index]:.1%}"
        figures.append(f"<figure>{viewer}<figcaption>{caption}</figcaption></figure>")

    html = "".join(figures)
    if len(figures) < len(layers_by_input):
        html += f'<p class="hint">Showing {len(figures)} of {len(layers_by_input)} inputs.</p>'
    return html


def _find_most_attended_time(layout: Layout, weights: Sequence[float]) -> float:
    """Return the time, in seconds, of the clip's frame group that got the most attention."""
    group_size = layout.group_tokens
    totals = [sum(weights[group * group_size : (group + 1) * group_size]) for group in range(layout.group_count)]
    best_group = totals.index(max(totals))
    return layout.times[best_group * layout.frames_per_group]


def _find_chosen_word(exchange: Exchange, view: AnswerView) -> str:
    """Return the word that begins at the token whose attention is shown, or "" if there is none."""
    if view.token_index is None:
        return ""
    tokens = exchange.answer.tokens[view.token_index : view.token_index + _MAX_TOKENS_PER_WORD]
    match = _FIRST_WORD_OR_SYMBOL.match("".join(token.text for token in tokens))
    return match[1] if match else ""
