"""A comparison as the page shows it."""

from collections.abc import Sequence
from functools import lru_cache
from html import escape
from itertools import combinations
from typing import Any

from vlmdemo.answer import Progress
from vlmdemo.checkpoints import short_name
from vlmdemo.compare.agreement import matched_marks, word_diff
from vlmdemo.compare.column import Column
from vlmdemo.families.layout import Visual
from vlmdemo.ui.blind import blind_reply
from vlmdemo.ui.columns import LETTERS, letter
from vlmdemo.ui.comparison import Comparison
from vlmdemo.ui.reply import progress_bar, reply
from vlmdemo.ui.thread import Entry
from vlmdemo.ui.transcript import question
from vlmdemo.ui.viewers import remarks, viewer
from vlmdemo.ui.widgets import choice
from vlmdemo.units import plural
from vlmdemo.views.mark_layers import by_label, mark_shapes, with_labels
from vlmdemo.views.scene import Layer, colour, layer
from vlmdemo.views.summary import show_precision
from vlmdemo.views.tile_layers import tile_layers
from vlmdemo.views.token_layers import pruning_layer

_MOST_DRAWN = 3
_STOPPED = '<p class="hint">Stopped. To vote, Retry or Undo this message.</p>'


def side_by_side(comparison: Comparison, busy: bool) -> dict[str, Any]:
    threads, turns = [thread.exchanges for thread in comparison.shown], []
    for number, asked in enumerate(comparison.questions):
        entries = [thread[number] for thread in threads]
        done = all(entry.answer.finish for entry in entries)
        if comparison.order:
            # After a Stop, only the column that ran first would have text, and which one that is can be guessed.
            stopped = any(entry.answer.finish == "stopped" for entry in entries)
            ready = not busy or number < len(threads[0]) - 1
            cells = [{"head": letter(at)} for at in range(len(entries))]
            if ready and not stopped:
                cells = [cell | blind_reply(entry, entries) for cell, entry in zip(cells, entries, strict=True)]
            together = (
                _STOPPED * stopped if ready else f'<p class="waiting">{progress_bar(_hidden_progress(entries))}</p>'
            )
        else:
            cells = [_cell(at, thread, number, comparison.columns[at], busy) for at, thread in enumerate(threads)]
            together = _together(tuple(entries), tuple(comparison.pair)) if done else ""
        turns.append(question(asked) | {"cells": cells, "together": together})
    return {"busy": busy, "turns": turns, "vote": "" if busy else _vote(comparison), "secret": bool(comparison.order)}


def _hidden_progress(entries: Sequence[Entry]) -> Progress:
    done = sum(bool(entry.answer.finish) for entry in entries)
    return Progress(f"{done} of {len(entries)} have answered. They are shown together.", done / len(entries) or None)


def _cell(at: int, thread: Sequence[Entry], number: int, column: Column, busy: bool) -> dict[str, str]:
    entry, title = thread[number], column.title
    if started := entry.answer.started:  # the column may have been changed since
        title = (
            f"{short_name(started.model)}, {show_precision(started.precision)}, budget {started.budget or 'released'}"
        )
    cell = {"head": f"{letter(at)}<b>{escape(title)}</b>"}
    if not (entry.request or entry.answer.finish):
        return cell | {"guide": "Waiting for its turn" if busy else "It will be asked with the next message, or Retry."}
    own = [visual for visual in entry.visuals if visual.media in entry.question.media][:_MOST_DRAWN]
    tiles = "".join(_tiles(visual, entry.kept(visual), title) for visual in own)
    return (
        cell
        | reply(thread[: number + 1], at, latest=not busy and entry is thread[-1])
        | {
            "tiles": tiles
            and f"<details{' open' * (not entry.grounded.marks)}><summary>What it saw</summary>{tiles}</details>"
        }
    )


@lru_cache(maxsize=64)
def _tiles(visual: Visual, kept: bytes | None, title: str) -> str:
    layers = [pruning_layer(visual.layout, kept), *tile_layers(visual.layout)]
    return viewer(visual, layers, "comparison", title=title) + remarks(visual)


def _together(entries: tuple[Entry, ...], pair: tuple[int, ...]) -> str:
    first = entries[0]
    if first.compared[0] != (key := (entries[1:], pair, [len(entry.answer.tokens) for entry in entries])):
        first.compared = key, _diff(entries, pair) + _overlay(entries)
    return first.compared[1]


def _diff(entries: Sequence[Entry], pair: Sequence[int]) -> str:
    if sum(bool(entry.answer.text) for entry in entries) < 2:
        return ""
    html, alike = word_diff(*(entries[at].grounded.prose.replace("**", "") for at in pair))
    letters = {str(at): LETTERS[at] for at in range(len(entries))}
    one, other = (choice(f"diff {side}", name, letters, str(pair[side])) for side, name in enumerate(("From", "To")))
    return (
        f"<details><summary>Word diff</summary><p>From {one} to {other} <del>removed</del> <ins>added</ins> "
        f'<span class="hint">· {alike:.0%} of the words are shared</span></p><p class="diff">{html}</p></details>'
    )


def _overlay(entries: Sequence[Entry]) -> str:
    marks = {at: entry.grounded.marks for at, entry in enumerate(entries) if entry.grounded.marks}
    if len(marks) < 2:
        return ""
    visuals, viewers = entries[next(iter(marks))].visuals, []
    for input in sorted({mark.input for found in marks.values() for mark in found})[:12]:
        layers: list[Layer] = []
        for at, found in marks.items():
            shapes = [shape for alike in by_label(found).values() for shape in mark_shapes(alike, input)]
            shapes = [shape | {"label": f"{LETTERS[at]} {shape['label']}" * ("mark" in shape)} for shape in shapes]
            # Each is drawn thinner than the last, so that marks in the same place all show.
            count = sum(mark.input == input for mark in found)
            layers.append(
                layer(
                    LETTERS[at],
                    found[0].kind,
                    colour(at),
                    shapes,
                    count=count,
                    marks=True,
                    weight=2.2 - 0.45 * len(layers),
                )
            )
        viewers.append(viewer(visuals[input], with_labels(layers), brief=True))
    lines = []
    for one, other in combinations(marks, 2):
        same, left, right = matched_marks(marks[one], marks[other], [visual.media.size for visual in visuals])
        lines.append(
            f"<li>{letter(one)}{letter(other)} agree <b>{2 * same / (left + right):.0%}</b>: {plural(same, 'mark')} "
            f"in common, {left - same} only in {LETTERS[one]}, {right - same} only in {LETTERS[other]}</li>"
        )
    return (
        f'<details open><summary>All marks together</summary><div class="overlay"><div>{"".join(viewers)}</div><div>'
        f'<ul>{"".join(lines)}</ul><p class="hint">Two boxes match if they overlap by half, a point and a box if it '
        "lies inside, and two points within 5% of the diagonal. Labels are not compared.</p></div></div></details>"
    )


def _vote(comparison: Comparison) -> str:
    def button(value: object, label: str, kind: str = "plain") -> str:
        return f'<button type="button" class="{kind}" data-pick="vote" value="{value}">{label}</button>'

    if not comparison.order:
        names = (f"{letter(at)}{escape(column.title)}" for at, column in enumerate(comparison.columns))
        said = f"<b>{comparison.result}</b>{''.join(f'<span>{name}</span>' for name in names)}"
        return comparison.result and f'{said}<button class="plain" data-do="clear">Next round</button>'
    better = "".join(button(at, f"{LETTERS[at]} is better") for at in range(len(comparison.order)))
    choices = better + button("tie", "Tie") + button("all_bad", "All are bad")
    return choices * comparison.can_vote + button("reveal", "Reveal without voting", "quiet")
