"""Stop Gradio's busy loops. On a laptop they take the cores that the model is using.

Both changes reach into Gradio's internals, and do nothing if those have moved.
"""

from functools import cache

import gradio as gr
from jinja2 import FunctionLoader

from vlmdemo.ui.widgets import STATIC


def calm(page: gr.Blocks) -> None:
    # By default the queue is polled a thousand times a second.
    page._queue.sleep_when_free, page._queue.progress_update_sleep_when_free = 0.03, 0.1
    _slow_the_stopwatch()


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
