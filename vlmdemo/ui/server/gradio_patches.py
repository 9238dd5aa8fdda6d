"""Keep Gradio from taking the cores and the memory that the model needs. All of this reaches into its internals."""

from datetime import datetime
from functools import cache
from pathlib import Path

import gradio as gr
from jinja2 import FunctionLoader

_KEPT_S = 60


def patch_gradio(page: gr.Blocks) -> None:
    # By default the queue is polled a thousand times a second.
    page._queue.sleep_when_free, page._queue.progress_update_sleep_when_free = 0.03, 0.1
    _slow_the_stopwatch()


def forget_idle(page: gr.Blocks) -> None:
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
