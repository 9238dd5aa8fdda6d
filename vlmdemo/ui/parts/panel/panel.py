"""The panel."""

from html import escape
from pathlib import Path

import gradio as gr

from vlmdemo.ui.widgets import create_widget


def create_panel(html: str, elem_id: str) -> gr.HTML:
    """Add HTML that is changed in place, so that its viewers keep their zoom. Its controls trigger `pick`."""
    return create_widget(Path(__file__).with_name("panel.html"), html, elem_id)


def render_select(name: str, label: str, options: dict[str, str], chosen: str) -> str:
    """A select for a panel. `options` are captions by value."""
    items = "".join(
        f'<option value="{escape(value)}"{" selected" if value == chosen else ""}>{escape(caption)}</option>'
        for value, caption in options.items()
    )
    return f'<select data-pick="{escape(name)}" aria-label="{escape(label)}">{items}</select>'
