"""The transcript: a conversation as the page shows it. The browser's half is transcript.js.

Each turn shows a question, and a cell for each column's answer. An update of the widget holds only the turns that may
have changed since some revision of the item. A page that does not have that revision asks for all the turns.
"""

from collections.abc import Callable, Iterable
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import gradio as gr

from vlmdemo.chat.conversation import Conversation, RemovedColumn
from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.history.item import Item, ItemKind
from vlmdemo.core.units import plural
from vlmdemo.families.request import TASKS, Turn
from vlmdemo.media import Clip, Media, MissingFile
from vlmdemo.ui.parts.reply.answer_view import get_view
from vlmdemo.ui.parts.reply.reply import render_reply
from vlmdemo.ui.parts.transcript.conversion import is_unasked_page, render_conversion_end
from vlmdemo.ui.parts.transcript.examples import render_example_cards
from vlmdemo.ui.server.urls import make_thumbnail_url, make_video_url
from vlmdemo.ui.widgets import create_widget

# JSON for transcript.js. The whole transcript, a turn and a cell are each sent as their parts, by name.
Parts = dict[str, Any]

# A streamed turn is sent this many times more after its last change, since a busy browser skips some updates.
_REPEATS_AFTER_CHANGE = 20


def create_transcript_widget(kind: ItemKind, elem_id: str, welcome: str) -> gr.HTML:
    """Add a transcript to the page. While it is empty, it shows the `welcome` text and the examples.

    It triggers `act` for a button such as Retry, `renew` for New, `show` for another view of an answer, `region` for
    a region that was chosen in a viewer, `pick` as a panel does, and `redraw` when it needs all the turns.
    """
    template = Path(__file__).with_name("transcript.html")
    return create_widget(template, {}, elem_id, examples=render_example_cards(), welcome=welcome, kind=kind)


class _CacheEntry(NamedTuple):
    redraw_key: object  # what the content was rendered from
    content: Any


class _StreamedTurn(NamedTuple):
    parts: Parts
    changed_at: int  # the number of the update in which the parts last changed


class Transcript:
    """Renders an item's turns. It lives for one event, and in that time renders again only what has changed."""

    def __init__(self, item: Item, is_model_allowed: Callable[[str], bool] = lambda model: True) -> None:
        self.item = item
        self.conversation = item.conversation
        self.is_model_allowed = is_model_allowed
        self._cache: dict[object, _CacheEntry] = {}
        self._streamed_turns: dict[str, _StreamedTurn] = {}
        self._streamed_count = 0  # of updates

    def build_update(self, turns: Iterable[int] | None = None, busy: bool = False, since: str | None = None) -> Parts:
        """Return the widget's value, with all the turns or only with these.

        An update with only some turns builds on the revision `since`, which is the current one by default.
        `busy` says whether an answer is under way.
        """
        revision = self.item.state.revision
        turn_count = len(self.conversation)
        if turns is None:
            drawn_turns = list(range(turn_count))
            base_revision = None
        else:
            drawn_turns = sorted(turn for turn in turns if 0 <= turn < turn_count)
            base_revision = since or revision
        update: Parts = {
            "id": self.item.id,
            "revision": revision,
            "since": base_revision,
            "count": turn_count,
            "busy": busy,
            "undo": "" if busy else _describe_undo(self.conversation),
            "turns": {str(turn): self.render_turn(turn, busy) for turn in drawn_turns},
        }
        if busy and turns is not None:
            update |= self._drop_settled_turns(update["turns"])
        return update

    def _drop_settled_turns(self, turns: dict[str, Parts]) -> Parts:
        """Return the turns that have changed lately, so that a redraw does not grow with the pages of a conversion.

        "step" numbers this update. A page that has drawn none since the one numbered "needs" asks for all the turns.
        """
        self._streamed_count += 1
        step = self._streamed_count
        needed_step = step - _REPEATS_AFTER_CHANGE
        for turn, parts in turns.items():
            if turn not in self._streamed_turns or self._streamed_turns[turn].parts != parts:
                self._streamed_turns[turn] = _StreamedTurn(parts, step)
        recent = {turn: parts for turn, parts in turns.items() if self._streamed_turns[turn].changed_at > needed_step}
        return {"turns": recent, "step": step, "needs": needed_step}

    def render_turn(self, turn: int, busy: bool) -> Parts:
        """Return the parts of a turn's question, and under "cells" those of each column's answer."""
        columns = range(len(self.conversation.columns))
        cells = [self.render_cell(turn, column, busy) | self._render_end(turn, column, busy) for column in columns]
        is_unasked = all(is_unasked_page(thread[turn]) for thread in self.conversation.threads)
        return self.render_message(turn) | {"cells": cells, "unasked": is_unasked}

    def render_message(self, turn: int) -> Parts:
        """Return the parts of what the user sent. A conversion's message shows once, above its first page.

        "page" is the turn's number among the pages of its conversion, from 1, or 0 for any other turn.
        """
        question = self.conversation.get_exchange(turn).question
        if question.page_index:
            return {"page": question.page_index + 1}
        parts = self.render_cached(("question", turn), question, lambda: render_question(question))
        conversion = self.conversation.get_conversion(turn)
        if conversion is None:
            return parts
        return parts | {"page": 1, "task": f"{parts['task']}, {plural(len(conversion.pages), 'page')}"}

    def _render_end(self, turn: int, column: int, busy: bool) -> Parts:
        """Return the parts that follow a conversion's last page, or none for any other turn."""
        thread = self.conversation.threads[column]
        has_next_page = turn + 1 < len(thread) and thread[turn + 1].question.page_index > 0
        conversion = None if has_next_page else self.conversation.get_conversion(turn, column)
        if conversion is None:
            return {}
        redraw_key = (busy, [(page, page.answer.finish) for page in conversion.pages])
        return self.render_cached(("end", turn, column), redraw_key, lambda: render_conversion_end(conversion, busy))

    def render_cell(self, turn: int, column: int, busy: bool) -> Parts:
        """Return the parts of one answer. `busy` is there for subclasses."""
        exchange = self.conversation.get_exchange(turn, column)
        if is_unasked_page(exchange):
            return {}
        is_model_allowed = exchange.request is None or self.is_model_allowed(exchange.request.model)
        return self.render_cached(
            (turn, column),
            make_redraw_key(exchange),
            lambda: render_reply(self.conversation, turn, column, is_model_allowed),
        )

    def render_cached(self, slot: object, redraw_key: object, render: Callable[[], Any]) -> Any:
        """Return the content of a slot in the transcript. Call `render` only if `redraw_key` has changed."""
        entry = self._cache.get(slot)
        if entry is None or entry.redraw_key != redraw_key:
            entry = _CacheEntry(redraw_key, render())
            self._cache[slot] = entry
        return entry.content


def make_redraw_key(exchange: Exchange) -> object:
    """Return a value that changes whenever an answer must be rendered again."""
    answer = exchange.answer
    # `started` is never changed, only replaced, so its id is enough to tell.
    started_id = id(answer.started)
    return exchange, len(answer.tokens), answer.finish, answer.progress, started_id, answer.scan, get_view(exchange)


def render_question(question: Turn) -> dict[str, str]:
    """Return a question's parts. "question" and "task" are not escaped, since the browser sets them as text."""
    return {
        "media": "".join(_render_attachment(media) for media in question.media),
        "question": question.text,
        "task": TASKS.get(question.task or "", ""),
    }


def _render_attachment(media: Media) -> str:
    name = escape(media.name)
    if isinstance(media, MissingFile):
        return f"<figure><p class='missing'>The file is missing</p><figcaption>{name}</figcaption></figure>"
    thumbnail_url = make_thumbnail_url(media)
    if isinstance(media, Clip):
        video_url = make_video_url(media)
        if media.region and media.region.span:
            start_s, end_s = media.region.span
            video_url += f"#t={start_s},{end_s}"  # has the browser play only this span
        preview = (
            f'<video controls muted preload="none" poster="{thumbnail_url}" src="{video_url}" title="{name}"></video>'
        )
    else:
        preview = f'<img loading="lazy" src="{thumbnail_url}" alt="{name}" title="{name}">'
    return f"<figure>{preview}<figcaption title='{name}'>{name}</figcaption></figure>"


def _describe_undo(conversation: Conversation) -> str:
    """Return a note on what Undo would bring back, or "" if it would only take back the last message."""
    restorable = conversation.next_to_restore
    if restorable is None:
        return ""
    if isinstance(restorable, RemovedColumn):
        return "Undo brings back the removed column."
    replaced_exchanges = restorable.tails[0]  # those of the first column, since all have the same questions
    if len(replaced_exchanges) != 1:
        return f"Undo brings back the {len(replaced_exchanges):,} messages that this edit replaced."
    if replaced_exchanges[0].question == conversation.questions[-1]:
        return "Undo brings back the earlier answer."
    return "Undo brings back the message that this edit replaced."
