"""Files over the limit are set aside in the browser, since for one of them Gradio would drop all that were chosen."""

from pathlib import Path

import gradio as gr

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.media.files import check_file_size
from vlmdemo.ui.widgets import add_listener, create_widget, warn


def add_size_warning(settings: Settings) -> None:
    def explain(event: gr.EventData) -> None:
        try:
            check_file_size(str(event.name), int(event.size), settings)
        except UserError as error:
            warn(error)

    add_listener(
        create_widget(Path(__file__).with_name("too_large.html"), settings.max_file_mb * 1e6, "too-large").refuse,
        explain,
        trigger_mode="multiple",
    )
