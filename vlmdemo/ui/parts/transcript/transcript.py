"""A conversation as the page shows it. An update holds only the turns that may have changed: see transcript.js."""

from collections.abc import Callable, Iterable
from html import escape
from typing import Any

from vlmdemo.chat.conversation import Conversation, RemovedColumn
from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.history.item import Item
from vlmdemo.families.request import TASKS, Turn
from vlmdemo.media import Clip, Media, MissingFile
from vlmdemo.ui.parts.reply.answer_view import get_view
from vlmdemo.ui.parts.reply.reply import render_reply
from vlmdemo.ui.server.urls import make_thumbnail_url, make_video_url

Parts = dict[str, Any]


class Transcript:
    """Lives for one event, and in that time draws an answer again only if it has changed."""

    def __init__(self, item: Item, on_offer: Callable[[str], bool] = lambda model: True) -> None:
        self.item, self.conversation, self.is_model_allowed = item, item.conversation, on_offer
        self._drawn: dict[object, tuple[object, Any]] = {}

    def build_update(self, turns: Iterable[int] | None = None, busy: bool = False, since: str | None = None) -> Parts:
        """With no `turns`, all of it. Otherwise it builds on the revision `since`, by default the present one."""
        item, count = self.item, len(self.conversation)
        numbers = range(count) if turns is None else sorted(turn for turn in turns if 0 <= turn < count)
        return {
            "id": item.id,
            "revision": item.state.revision,
            "since": None if turns is None else since or item.state.revision,
            "count": count,
            "busy": busy,
            "undo": "" if busy else _describe_undo(self.conversation),
            "turns": {str(turn): self.render_turn(turn, busy) for turn in numbers},
        }

    def render_turn(self, turn: int, busy: bool) -> Parts:
        asked = self.conversation.get_exchange(turn).question
        cells = [self.render_cell(turn, column, busy) for column in range(len(self.conversation.columns))]
        return self.render_cached(("question", turn), asked, lambda: render_question(asked)) | {"cells": cells}

    def render_cell(self, turn: int, column: int, busy: bool) -> Parts:
        exchange = self.conversation.get_exchange(turn, column)
        on_offer = exchange.request is None or self.is_model_allowed(exchange.request.model)
        return self.render_cached(
            (turn, column), make_redraw_key(exchange), lambda: render_reply(self.conversation, turn, column, on_offer)
        )

    def render_cached(self, place: object, state: object, draw: Callable[[], Any]) -> Any:
        if place not in self._drawn or self._drawn[place][0] != state:
            self._drawn[place] = state, draw()
        return self._drawn[place][1]


def make_redraw_key(exchange: Exchange) -> object:
    answer = exchange.answer
    return exchange, len(answer.tokens), answer.finish, answer.progress, id(answer.started), get_view(exchange)


def render_question(turn: Turn) -> dict[str, str]:
    """`render_question` and `task` are set as text in the browser."""
    return {
        "media": "".join(map(_attachment, turn.media)),
        "question": turn.text,
        "task": TASKS.get(turn.task or "", ""),
    }


def _describe_undo(conversation: Conversation) -> str:
    """Say what Undo would bring back, if it would do more than take back the last message."""
    restored = conversation.next_to_restore
    if restored is None:
        return ""
    if isinstance(restored, RemovedColumn):
        return "Undo brings back the removed column."
    tail = restored.tails[0]
    if len(tail) == 1 and tail[0].question == conversation.questions[-1]:
        return "Undo brings back the earlier answer."
    replaced = "the message" if len(tail) == 1 else f"the {len(tail):,} messages"
    return f"Undo brings back {replaced} that this edit replaced."


def _attachment(media: Media) -> str:
    name = escape(media.name)
    if isinstance(media, MissingFile):
        return f"<figure><p class='missing'>The file is missing</p><figcaption>{name}</figcaption></figure>"
    small = make_thumbnail_url(media)
    if isinstance(media, Clip):
        clip = make_video_url(media)
        clip += "#t={},{}".format(*media.region.span) if media.region and media.region.span else ""
        shown = f'<video controls muted preload="none" poster="{small}" src="{clip}" title="{name}"></video>'
    else:
        shown = f'<img loading="lazy" src="{small}" alt="{name}" title="{name}">'
    return f"<figure>{shown}<figcaption title='{name}'>{name}</figcaption></figure>"
