"""Show how the columns' answers to one question differ: a word diff of two texts, and an overlay of all their marks."""

from collections.abc import Sequence
from functools import partial

from vlmdemo.chat.conversion import find_document
from vlmdemo.chat.exchange import Exchange
from vlmdemo.evals.arena.differences import get_plain_prose, render_diff, render_marks_together
from vlmdemo.ui.parts.controls.column_editor import LETTERS
from vlmdemo.ui.parts.panel.panel import render_select
from vlmdemo.ui.parts.viewers.viewers import render_viewer


def render_word_diff(exchanges: Sequence[Exchange], preferred_columns: Sequence[int]) -> str:
    """Return the word diff of two answers, with menus to choose them. It is empty unless two columns have text."""
    answered_columns = [column for column, exchange in enumerate(exchanges) if exchange.answer.text]
    if len(answered_columns) < 2:
        return ""
    from_column, to_column = _choose_diff_columns(preferred_columns, answered_columns)
    from_text = get_plain_prose(exchanges[from_column], find_document(exchanges[from_column]))
    to_text = get_plain_prose(exchanges[to_column], find_document(exchanges[to_column]))
    letters_by_column = {str(column): LETTERS[column] for column in answered_columns}
    from_menu = render_select("diff 0", "From", letters_by_column, str(from_column))
    to_menu = render_select("diff 1", "To", letters_by_column, str(to_column))
    return f"<details><summary>Word diff</summary>{render_diff(from_text, to_text, from_menu, to_menu)}</details>"


def _choose_diff_columns(preferred_columns: Sequence[int], answered_columns: Sequence[int]) -> Sequence[int]:
    """Return the two preferred columns. If one has no answer, another column that has one is used instead."""
    usable_columns = [column for column in preferred_columns if column in answered_columns]
    other_columns = [column for column in answered_columns if column not in usable_columns]
    return [*usable_columns, *other_columns][:2]


def render_marks_overlay(exchanges: Sequence[Exchange]) -> str:
    """Return all columns' marks in the page's viewers. It is empty unless two have marks."""
    return render_marks_together(exchanges, partial(render_viewer, brief=True))
