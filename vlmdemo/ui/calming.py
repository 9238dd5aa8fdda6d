"""Keep Gradio from taking the cores and the memory that the model needs. All of this reaches into its internals."""

from datetime import datetime
from functools import cache

import gradio as gr
from jinja2 import FunctionLoader

from vlmdemo.ui.widgets import STATIC

_STATELESS_S = 60


def calm(page: gr.Blocks) -> None:
    # By default the queue is polled a thousand times a second.
    page._queue.sleep_when_free, page._queue.progress_update_sleep_when_free = 0.03, 0.1
    _slow_the_stopwatch()


def forget_idle(page: gr.Blocks, seconds: float) -> None:
    """Gradio keeps a copy of the page's whole configuration for each client that it has ever met."""
    holder = getattr(page, "state_holder", None)
    if holder is None:  # not launched yet
        return
    with holder.lock:
        for client, used in list(holder.time_last_used.items()):
            state = holder.session_data.get(client)
            # One with no state of ours is an API's client, or a page that was closed an hour ago.
            if (datetime.now() - used).total_seconds() > (seconds if state and state.state_data else _STATELESS_S):
                holder.session_data.pop(client, None)
                del holder.time_last_used[client]


@cache
def _slow_the_stopwatch() -> None:
    """The script must run before Gradio's own, which is too early for `head=`."""
    environment = getattr(getattr(gr.routes, "templates", None), "env", None)
    if environment is None:
        return
    loader, script = environment.loader, (STATIC / "stopwatch.js").read_text(encoding="utf-8")

    def source(name: str) -> str:
        html = loader.get_source(environment, name)[0]
        return html.replace("</head>", "{% raw %}<script>" + script + "</script>{% endraw %}</head>", 1)

    environment.loader = FunctionLoader(source)
