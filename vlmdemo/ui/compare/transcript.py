"""A comparison's transcript: under each question, a card for each column, and then how the answers differ.

The keys of the dictionaries that are returned here are read by parts/transcript/transcript.js. A turn's
"together" is what goes under all of its cells. A cell's "head" is its heading, and its "guide" a line of explanation.
"""

from collections.abc import Iterable, Sequence
from html import escape
from textwrap import wrap

from vlmdemo.chat.conversion import find_document, find_message
from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.history.item import Item
from vlmdemo.engine.answer import Started
from vlmdemo.engine.checkpoints import short_name
from vlmdemo.evals.arena.blind import can_vote, is_vote_current
from vlmdemo.ui.compare.blind import is_secret, render_blind_answers
from vlmdemo.ui.compare.differences import render_marks_overlay, render_word_diff
from vlmdemo.ui.parts.controls.column_editor import LETTERS
from vlmdemo.ui.parts.transcript.conversion import is_unasked_page
from vlmdemo.ui.parts.transcript.transcript import Parts, Transcript, make_redraw_key
from vlmdemo.ui.parts.viewers.suggestions import render_suggestions
from vlmdemo.ui.parts.viewers.viewers import LayoutSettings, render_remarks, render_viewer
from vlmdemo.views.answer_html import render_letter
from vlmdemo.views.summary import format_precision
from vlmdemo.views.tile_layers import build_tile_layers
from vlmdemo.views.token_layers import build_pruning_layer

_MAX_TILE_VIEWERS_PER_CELL = 3
_PROMPT_EXCERPT_CHARS = 40
_PROMPT_LABELS = {"prompt_template": "prompt", "system": "system prompt"}


class ComparisonTranscript(Transcript):
    """A transcript that adds column headings, tile views, differences and the bar for voting."""

    def build_update(self, turns: Iterable[int] | None = None, busy: bool = False, since: str | None = None) -> Parts:
        vote_bar = "" if busy else _render_vote_bar(self.item)
        return super().build_update(turns, busy, since) | {"vote": vote_bar, "secret": is_secret(self.item)}

    def render_turn(self, turn: int, busy: bool) -> Parts:
        exchanges = [thread[turn] for thread in self.conversation.threads]
        if is_secret(self.item):
            return self._render_blind_turn(turn, busy)
        parts = super().render_turn(turn, busy)
        if not all(exchange.answer.finish for exchange in exchanges):
            return parts

        def render_differences() -> str:
            return render_word_diff(exchanges, self.item.state.round.diff) + render_marks_overlay(exchanges)

        redraw_key = [make_redraw_key(exchange) for exchange in exchanges]
        return parts | {"together": self.render_cached(turn, redraw_key, render_differences)}

    def _render_blind_turn(self, turn: int, busy: bool) -> Parts:
        """Return a turn of a blind round. A conversion's pages show together, once all the columns have them all."""
        threads = self.conversation.threads
        turns = find_message(threads[0], turn)
        is_running = busy and turns.stop == len(self.conversation)
        last_exchanges = [thread[turns[-1]] for thread in threads]
        is_withheld = is_running or any(exchange.answer.finish in ("stopped", None) for exchange in last_exchanges)
        if is_withheld and turn > turns.start:
            return self.render_message(turn) | {"cells": [], "unasked": True}
        exchanges = last_exchanges if is_withheld else [thread[turn] for thread in threads]
        return self.render_message(turn) | render_blind_answers(exchanges, is_running)

    def render_cell(self, turn: int, column: int, busy: bool) -> Parts:
        """Return the parts of one answer with its heading and its tiles, or a note if it has not been asked yet."""
        exchange = self.conversation.get_exchange(turn, column)
        started = exchange.answer.started
        if started:  # After a closer look, the first look is the answer on the whole inputs.
            started = exchange.answer.first_look.started or started
        heading = {"head": self._render_heading(turn, column, started)}

        if is_unasked_page(exchange):
            return heading | {"guide": "Not converted" if exchange.answer.finish else "Waiting for its turn"}
        has_been_asked = exchange.request is not None or exchange.answer.finish is not None
        if not has_been_asked:
            guide = "Waiting for its turn" if busy else "It will be asked with the next message, or Retry."
            return heading | {"guide": guide}
        # The tiles do not change while an answer streams, except that they fold away at its first mark.
        redraw_key = (exchange, id(started), bool(exchange.grounding_result.marks))
        tiles = self.render_cached(("tiles", turn, column), redraw_key, lambda: self._render_tiles(exchange, column))
        parts = heading | super().render_cell(turn, column, busy) | {"tiles": tiles}
        if started:  # The heading has these two facts already.
            for fact in (short_name(started.model), format_precision(started.precision)):
                parts["facts"] = parts["facts"].removeprefix(f"<li>{escape(fact)}</li>")
        return parts

    def _render_heading(self, turn: int, column: int, started: Started | None) -> str:
        """Return an answer's letter, model and settings: those that answered, even if the column has changed since."""
        chosen_model = self.conversation.columns[column].model
        model = started.model if started else chosen_model
        settings = _list_answering_settings(started) if started else []
        settings += _list_own_prompts([thread[turn] for thread in self.conversation.threads], column)
        was_just_revealed = bool(self.item.state.round.result)
        is_on_card = turn == 0 and model == chosen_model and not was_just_revealed
        css_class = ' class="on-card"' if is_on_card else ""
        return (
            f"{render_letter(column)}<b{css_class}>{escape(short_name(model))}</b>"
            f'<span class="hint">{escape(", ".join(settings))}</span>'
        )

    def _render_tiles(self, exchange: Exchange, column: int) -> str:
        """Return the "What it saw" section, which shows how a column's model tiled the files of one question."""
        started = exchange.answer.first_look.started
        if started is None or exchange.has_missing_files or exchange.question.is_search:
            return ""
        # The model received the inputs of the whole conversation. Those of this question come last.
        first_index = len(started.visuals) - len(exchange.question.media)
        visuals = [
            visual
            for visual in started.visuals[first_index:]
            if visual.tokens or visual.layout.has_known_crops or visual.layout.is_sent_smaller
        ]
        layout_settings = LayoutSettings.from_started(started) if self.is_model_allowed(started.model) else None
        title = ", ".join([short_name(started.model), *_list_answering_settings(started)])
        viewers = ""
        for visual in visuals[:_MAX_TILE_VIEWERS_PER_CELL]:
            pruning_layer = build_pruning_layer(visual.layout, exchange.find_pruning_mask(visual))
            layers = [pruning_layer, *build_tile_layers(visual.layout)]
            suggestions = ""
            if layout_settings:
                can_suggest_trim = not started.options.trim
                suggestions = render_suggestions(layout_settings, visual, can_suggest_trim, column)
            viewers += render_viewer(visual, layers, link="comparison", layout_settings=layout_settings, title=title)
            viewers += render_remarks(visual, suggestions)
        if not viewers:
            return ""
        # An answer with marks, a closer look or a page shows a picture of its own, so this section starts folded.
        has_own_picture = bool(exchange.grounding_result.marks or exchange.answer.closer or find_document(exchange))
        open_attribute = "" if has_own_picture else " open"
        return f"<details{open_attribute}><summary>What it saw</summary>{viewers}</details>"


def _list_answering_settings(started: Started) -> list[str]:
    budget = f"budget {started.budget}" if started.budget else "full detail"
    return [format_precision(started.precision), budget]


def _list_own_prompts(exchanges: Sequence[Exchange], column: int) -> list[str]:
    """Return an excerpt of each prompt of a column's that is not the same in all columns."""
    own_request = exchanges[column].request
    if own_request is None:
        return []
    excerpts = []
    for name, label in _PROMPT_LABELS.items():
        own_text = getattr(own_request.options, name)
        other_texts = {getattr(exchange.request.options, name) for exchange in exchanges if exchange.request}
        other_texts.discard(own_text)
        if own_text and other_texts:
            excerpts.append(f"{label} “{_quote_difference(own_text, other_texts)}”")
    return excerpts


def _quote_difference(text: str, other_texts: Iterable[str]) -> str:
    """Return a few words of a text, from where it departs from the other text that it follows the longest."""
    words = text.split()
    shared_count = max(_count_shared_words(words, other.split()) for other in other_texts)
    start = max(0, shared_count - 1)  # One shared word shows where the excerpt belongs.
    first_line, *other_lines = wrap(" ".join(words[start:]), _PROMPT_EXCERPT_CHARS) or [""]
    return ("…" if start else "") + first_line + ("…" if other_lines else "")


def _count_shared_words(first: Sequence[str], second: Sequence[str]) -> int:
    """Return how many words two texts have in common at their start."""
    count = 0
    for first_word, second_word in zip(first, second, strict=False):
        if first_word != second_word:
            break
        count += 1
    return count


def _render_vote_bar(item: Item) -> str:
    """Return the buttons for voting during a blind round, or the result after one. Otherwise it is empty."""
    columns = item.conversation.columns
    if is_secret(item):
        buttons = []
        if can_vote(item.conversation):
            for index in range(len(columns)):
                buttons.append(_render_vote_button(str(index), f"{LETTERS[index]} is better"))
            buttons.append(_render_vote_button("tie", "Tie"))
            buttons.append(_render_vote_button("all_bad", "All are bad"))
        buttons.append(_render_vote_button("reveal", "Reveal without voting", css_class="quiet"))
        return "".join(buttons)
    result = item.state.round.result
    if not result or len(item.conversation) == 0:
        return ""
    vote = item.state.round.vote
    if vote and not is_vote_current(vote, item.conversation):
        result = "The answers or columns have changed since your vote."
    return f'<b>{escape(result)}</b><button class="plain" data-do="new">Next round</button>'


def _render_vote_button(value: str, label: str, css_class: str = "plain") -> str:
    return f'<button type="button" class="{css_class}" data-pick="vote" value="{value}">{label}</button>'
