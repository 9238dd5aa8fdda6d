"""Keep Gradio from taking the cores and the memory that the model needs. All of this reaches into its internals."""

import asyncio
import time
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

import gradio as gr
from jinja2 import FunctionLoader

_KEPT_S = 60
_MOST_UNSENT, _HELD_S = 30, 300  # the API sends ten messages a second


def patch_gradio(page: gr.Blocks) -> None:
    # By default the queue is polled a thousand times a second.
    page._queue.sleep_when_free, page._queue.progress_update_sleep_when_free = 0.03, 0.1
    _slow_the_stopwatch()
    _hold_unread_streams(page)


def _hold_unread_streams(page: gr.Blocks) -> None:
    """Gradio would run a stream to its end into a queue that its client has never opened."""
    process, unsent = page.process_api, page._queue.pending_messages_per_session

    async def held(*arguments: Any, **options: Any) -> Any:
        until = time.monotonic() + _HELD_S
        event = page._queue.event_ids_to_events.get(options.get("event_id") or "")
        while options.get("iterator") and event and event.alive and (queue := unsent.get(event.session_hash)):
            if queue.qsize() <= _MOST_UNSENT:
                break
            if time.monotonic() > until:
                raise gr.Error(f"This call was ended, since nobody read it for {_HELD_S} s.", print_exception=False)
            await asyncio.sleep(0.2)
        return await process(*arguments, **options)

    page.process_api = held  # type: ignore[method-assign]


def forget_idle_sessions(page: gr.Blocks) -> None:
    """Gradio keeps a copy of the page's whole configuration for each client that it has ever met. Ours is elsewhere."""
    holder = getattr(page, "state_holder", None)
    if holder is None:  # not launched yet
        return
    with holder.lock:
        for client, used in list(holder.time_last_used.items()):
            if (datetime.now() - used).total_seconds() > _KEPT_S:
                holder.session_data.pop(client, None)
                del holder.time_last_used[client]


@cache
def _slow_the_stopwatch() -> None:
    """The script matches Gradio 6.34's own, and must run before that, which is too early for `head=`."""
    environment = getattr(getattr(gr.routes, "templates", None), "env", None)
    if environment is None:
        return
    loader, script = environment.loader, Path(__file__).with_name("stopwatch.js").read_text(encoding="utf-8")

    def source(name: str) -> str:
        html = loader.get_source(environment, name)[0]
        return html.replace("</head>", "{% raw %}<script>" + script + "</script>{% endraw %}</head>", 1)

    environment.loader = FunctionLoader(source)
