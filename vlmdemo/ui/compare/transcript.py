"""A comparison's transcript: a card for each column, and under each round what the columns have in common."""

from collections.abc import Iterable, Sequence
from html import escape
from itertools import combinations

from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.history.item import Item
from vlmdemo.core.options import show_budget
from vlmdemo.core.units import plural
from vlmdemo.engine.answer import Progress
from vlmdemo.engine.checkpoints import short_name
from vlmdemo.evals.arena.blind import can_vote
from vlmdemo.evals.arena.word_diff import diff_words
from vlmdemo.evals.scoring.places import match_marks
from vlmdemo.families.plan import plan_without_tokens
from vlmdemo.ui.compare.blind import blind_reply
from vlmdemo.ui.parts.controls.column_editor import LETTERS, render_letter
from vlmdemo.ui.parts.panel.panel import render_select
from vlmdemo.ui.parts.reply.reply import render_progress_bar
from vlmdemo.ui.parts.transcript.transcript import Parts, Transcript, make_redraw_key, render_question
from vlmdemo.ui.parts.viewers.suggestions import render_suggestions
from vlmdemo.ui.parts.viewers.viewers import LayoutSettings, render_remarks, render_viewer
from vlmdemo.views.mark_layers import add_labels_switch, build_mark_shapes, group_by_label
from vlmdemo.views.scene import Layer, make_layer, pick_colour
from vlmdemo.views.summary import show_precision
from vlmdemo.views.tile_layers import build_tile_layers
from vlmdemo.views.token_layers import build_pruning_layer

_MOST_DRAWN = 3
_STOPPED = '<p class="hint">Stopped. To vote, Retry or Undo this message.</p>'


def is_secret(item: Item) -> bool:
    """Whether it is a blind round that has not been revealed."""
    return bool(item.state.round.secret and len(item.conversation))


class ComparisonTranscript(Transcript):
    def build_update(self, turns: Iterable[int] | None = None, busy: bool = False, since: str | None = None) -> Parts:
        vote = "" if busy else _vote(self.item)
        return super().build_update(turns, busy, since) | {"vote": vote, "secret": is_secret(self.item)}

    def render_turn(self, turn: int, busy: bool) -> Parts:
        exchanges = [thread[turn] for thread in self.conversation.threads]
        if is_secret(self.item):
            return render_question(exchanges[0].question) | _blind_round(
                exchanges, busy and turn == len(self.conversation) - 1
            )
        parts, pair = super().render_turn(turn, busy), self.item.state.round.diff
        if not all(exchange.answer.finish for exchange in exchanges):
            return parts
        state = list(map(make_redraw_key, exchanges))
        return parts | {
            "together": self.render_cached(turn, state, lambda: _diff(exchanges, pair) + _overlay(exchanges))
        }

    def render_cell(self, turn: int, column: int, busy: bool) -> Parts:
        exchange, title = self.conversation.get_exchange(turn, column), self.conversation.columns[column].title
        if started := exchange.answer.started:  # the column may have been changed since
            started = exchange.answer.first_look.started or started
            precision = show_precision(started.precision)
            budget = f"budget {started.budget}" if started.budget else show_budget(None)
            title = f"{short_name(started.model)}, {precision}, {budget}"
        head = {"head": f"{render_letter(column)}<b>{escape(title)}</b>"}
        if not (exchange.request or exchange.answer.finish):
            return head | {
                "guide": "Waiting for its turn" if busy else "It will be asked with the next message, or Retry."
            }
        state = exchange, id(started), bool(exchange.grounding_result.marks)
        tiles = self.render_cached(("tiles", turn, column), state, lambda: self._tiles(turn, column, title))
        return head | super().render_cell(turn, column, busy) | {"tiles": tiles}

    def _tiles(self, turn: int, column: int, title: str) -> str:
        exchange = self.conversation.get_exchange(turn, column)
        if (started := exchange.answer.first_look.started) is None or exchange.has_missing_files:
            return ""
        own = started.visuals[len(started.visuals) - len(exchange.question.media) :]
        cutting, tiles = LayoutSettings.from_started(started) if self.is_model_allowed(started.model) else None, ""
        for each in [visual for visual in own if visual.tokens][:_MOST_DRAWN]:
            layers = [
                build_pruning_layer(each.layout, exchange.find_pruning_mask(each)),
                *build_tile_layers(each.layout),
            ]
            offered = render_suggestions(cutting, each, not started.options.trim, column) if cutting else ""
            tiles += render_viewer(each, layers, "comparison", layout_settings=cutting, title=title) + render_remarks(
                each, offered
            )
        folded = "" if exchange.grounding_result.marks or exchange.answer.closer else " open"
        return tiles and f"<details{folded}><summary>What it saw</summary>{tiles}</details>"


def _blind_round(exchanges: Sequence[Exchange], running: bool) -> Parts:
    cells = [{"head": render_letter(at)} for at in range(len(exchanges))]
    if running:
        return {
            "cells": cells,
            "together": f'<p class="waiting">{render_progress_bar(_hidden_progress(exchanges))}</p>',
        }
    # After a Stop, only the column that ran first would have text, and which one that is can be guessed.
    if any(exchange.answer.finish in ("stopped", None) for exchange in exchanges):
        return {"cells": cells, "together": _STOPPED}
    return {"cells": [cell | blind_reply(each, exchanges) for cell, each in zip(cells, exchanges, strict=True)]}


def _hidden_progress(exchanges: Sequence[Exchange]) -> Progress:
    done = sum(bool(exchange.answer.finish) for exchange in exchanges)
    return Progress(
        f"{done} of {len(exchanges)} have answered. They are shown together.", done / len(exchanges) or None
    )


def _diff(exchanges: Sequence[Exchange], wanted: Sequence[int]) -> str:
    answered = [at for at, each in enumerate(exchanges) if each.answer.text]
    if len(answered) < 2:
        return ""
    pair = (
        wanted
        if set(wanted) <= set(answered)
        else list(dict.fromkeys(at for at in (*wanted, *answered) if at in answered))[:2]
    )
    html, alike = diff_words(*(exchanges[at].grounding_result.prose.replace("**", "") for at in pair))
    letters = {str(at): LETTERS[at] for at in answered}
    one, other = (
        render_select(f"diff {side}", name, letters, str(pair[side])) for side, name in enumerate(("From", "To"))
    )
    return (
        f"<details><summary>Word diff</summary><p>From {one} to {other} <del>removed</del> <ins>added</ins> "
        f'<span class="hint">· {alike:.0%} of the words are shared</span></p>'
        f'<p class="diff" dir="auto">{html}</p></details>'
    )


def _overlay(exchanges: Sequence[Exchange]) -> str:
    marks = {at: exchange.marks for at, exchange in enumerate(exchanges) if exchange.marks}
    if len(marks) < 2:
        return ""
    request, viewers = exchanges[next(iter(marks))].request, []
    visuals = [plan_without_tokens(media.whole) for media in request.media] if request else []
    for input in sorted({mark.input for found in marks.values() for mark in found})[:12]:
        layers: list[Layer] = []
        for at, found in marks.items():
            shapes = [shape for alike in group_by_label(found).values() for shape in build_mark_shapes(alike, input)]
            shapes = [
                shape | {"label": (f"{LETTERS[at]} {shape['label']}" if "mark" in shape else "")} for shape in shapes
            ]
            # Each is drawn thinner than the last, so that marks in the same place all show.
            count = sum(mark.input == input for mark in found)
            layers.append(
                make_layer(
                    LETTERS[at],
                    found[0].kind,
                    pick_colour(at),
                    shapes,
                    count=count,
                    marks=True,
                    weight=2.2 - 0.45 * len(layers),
                )
            )
        viewers.append(render_viewer(visuals[input], add_labels_switch(layers), brief=True))
    lines = []
    for one, other in combinations(marks, 2):
        same, left, right = match_marks(marks[one], marks[other], [visual.media.size for visual in visuals])
        lines.append(
            f"<li>{render_letter(one)}{render_letter(other)} agree <b>{2 * same / (left + right):.0%}</b>: "
            f"{plural(same, 'mark')} "
            f"in common, {left - same} only in {LETTERS[one]}, {right - same} only in {LETTERS[other]}</li>"
        )
    return (
        f'<details open><summary>All marks together</summary><div class="overlay"><div>{"".join(viewers)}</div><div>'
        f'<ul>{"".join(lines)}</ul><p class="hint">Two boxes match if they overlap by half, a point and a box if it '
        "lies inside, and two points within 5% of the diagonal. Labels are not compared.</p></div></div></details>"
    )


def _vote(item: Item) -> str:
    def button(value: object, label: str, kind: str = "plain") -> str:
        return f'<button type="button" class="{kind}" data-pick="vote" value="{value}">{label}</button>'

    columns, result = item.conversation.columns, item.state.round.result
    if not is_secret(item):
        names = "".join(f"<span>{render_letter(at)}{escape(column.title)}</span>" for at, column in enumerate(columns))
        return result and f'<b>{escape(result)}</b>{names}<button class="plain" data-do="new">Next round</button>'
    choices = [button(at, f"{LETTERS[at]} is better") for at in range(len(columns))]
    choices += [button("tie", "Tie"), button("all_bad", "All are bad")]
    return "".join(choices if can_vote(item.conversation) else ()) + button("reveal", "Reveal without voting", "quiet")
