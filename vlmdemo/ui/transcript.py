"""The conversation as the page shows it."""

from html import escape
from typing import Any

from vlmdemo.conversation import TASKS, Turn
from vlmdemo.media import Clip, Media
from vlmdemo.ui.pictures import SMALL, source, video_source
from vlmdemo.ui.reply import reply
from vlmdemo.ui.session import Session


def transcript(session: Session, busy: bool) -> dict[str, Any]:
    entries = session.exchanges
    exchanges = [
        question(entry.question) | reply(entries[: at + 1], latest=not busy and entry is entries[-1])
        for at, entry in enumerate(entries)
    ]
    return {"busy": busy, "exchanges": exchanges, "save": session.tabs.get("save", "")}


def question(turn: Turn) -> dict[str, str]:
    """`question` and `task` are set as text in the browser."""
    return {
        "media": "".join(map(_attachment, turn.media)),
        "question": turn.text,
        "task": TASKS.get(turn.task or "", ""),
    }


def _attachment(media: Media) -> str:
    name, small = escape(media.name), source(media, SMALL).format(0)
    if isinstance(media, Clip):
        clip = video_source(media)
        return f'<video controls muted preload="none" poster="{small}" src="{clip}" title="{name}"></video>'
    return f'<img loading="lazy" src="{small}" alt="{name}" title="{name}">'
