"""The conversation as the page shows it.

Each exchange is a set of separate parts, so that Gradio streams, and the browser redraws, only those that changed.
"""

from functools import lru_cache
from html import escape
from typing import Any
from urllib.parse import quote

from vlmdemo.answer import Progress
from vlmdemo.media import Clip, Media
from vlmdemo.ui.session import Exchange, Session
from vlmdemo.ui.widgets import markdown, thumbnail
from vlmdemo.views.summary import answer_facts

_PLAYABLE = (".mp4", ".m4v", ".mov", ".webm")
_rendered = lru_cache(maxsize=128)(markdown)


def transcript(session: Session, busy: bool) -> dict[str, Any]:
    return {"busy": busy, "exchanges": [_parts(exchange) for exchange in session.exchanges]}


def _parts(exchange: Exchange) -> dict[str, str]:
    answer = exchange.answer
    stills = [note for note in answer.started.notes if "timed still" in note] if answer.started else []
    waiting = not answer.finish and not answer.text and not answer.reasoning
    return {
        "media": "".join(map(_attachment, exchange.question.media)),
        "question": exchange.question.text,  # set as text in the browser, as are `reasoning`, `raw` and `error`
        "progress": _progress(answer.progress or Progress("Starting")) if waiting else "",
        "reasoning": answer.reasoning,
        "answer": _rendered(answer.text),
        "raw": answer.text,
        "error": exchange.error,
        "notes": "".join(f"<p>{escape(note)}</p>" for note in stills),
        "facts": "".join(
            f"<li>{escape(fact)}</li>" for fact in answer_facts(answer) if answer.started or not exchange.error
        ),
    }


def _progress(progress: Progress) -> str:
    value = "" if progress.fraction is None else f' value="{progress.fraction:.3f}"'
    return f"<progress{value}></progress><span>{escape(progress.message)}</span>"


def _attachment(media: Media) -> str:
    name = escape(media.name)
    if isinstance(media, Clip) and media.path.suffix.lower() in _PLAYABLE:
        source = f"gradio_api/file={quote(str(media.path))}"
        return (
            f'<video controls muted preload="none" poster="{thumbnail(media)}" src="{source}" title="{name}"></video>'
        )
    return f'<img src="{thumbnail(media)}" alt="{name}" title="{name}">'
