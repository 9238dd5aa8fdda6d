"""Warn about files that are over the size limit.

If one of the chosen files is too large, Gradio drops them all. So too_large.js takes such files out of the selection
before Gradio sees it, and reports each one here.
"""

from pathlib import Path

import gradio as gr

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.media.files import check_file_size
from vlmdemo.ui.widgets import add_listener, create_widget, warn


def add_size_warning(settings: Settings) -> None:
    """Add the invisible component that filters the chosen files, and the listener that shows the warning."""

    def explain_refusal(event: gr.EventData) -> None:
        try:
            check_file_size(str(event.name), int(event.size), settings)
        except UserError as error:
            warn(error)

    max_bytes = settings.max_file_mb * 1e6
    size_filter = create_widget(Path(__file__).with_name("too_large.html"), max_bytes, "too-large")
    add_listener(size_filter.refuse, explain_refusal, trigger_mode="multiple")
