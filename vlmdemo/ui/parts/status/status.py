"""The status line, which says when the server cannot be reached or cannot store the history.

Its script, status.js, finds that out by calling the route in `ui/server/pulse.py` every few seconds. It also hands in
the page's drafts that way, and learns which tabs are out of date.
"""

from pathlib import Path
from typing import Any

import gradio as gr

from vlmdemo.chat.history.item import ItemKind
from vlmdemo.ui.widgets import create_widget


def create_status_line() -> gr.HTML:
    return create_widget(Path(__file__).with_name("status.html"))


def get_outdated_trigger(status_line: gr.HTML, kind: ItemKind) -> Any:
    """Return the trigger that fires when the tab for this kind of item is out of date."""
    return getattr(status_line, f"outdated_{kind}")
