"""The panel: a widget that shows HTML from the server, and reports the use of the controls in that HTML.

A select, input or button with a `data-pick` attribute triggers the panel's `pick` event. The event's data has that
attribute as its `name`, and the control's value as its `value`. A text input also triggers `typed`, with the same
data, when the typing pauses. A form with a `data-submit` attribute triggers `pick` with the text of its input, and is
then reset. A listener for `pick` must report its replies (see `widgets.report_replies`). The browser's half is
panel.js.
"""

from html import escape
from pathlib import Path

import gradio as gr

from vlmdemo.ui.widgets import create_widget


def create_panel(html: str, elem_id: str) -> gr.HTML:
    """Add a panel to the page. The browser patches its HTML in place, so that the viewers in it keep their zoom."""
    return create_widget(Path(__file__).with_name("panel.html"), html, elem_id)


def render_select(name: str, label: str, options: dict[str, str], chosen: str, opens_first: bool = False) -> str:
    """Return a select that triggers `pick` under this name. `options` maps each value to its caption.

    With `opens_first`, an arrow key opens the menu. That is for a menu in which the next choice does not undo the last.
    """
    items = []
    for value, caption in options.items():
        selected = " selected" if value == chosen else ""
        items.append(f'<option value="{escape(value)}"{selected}>{escape(caption)}</option>')
    flag = " data-opens-first" if opens_first else ""
    return f'<select data-pick="{escape(name)}" aria-label="{escape(label)}"{flag}>{"".join(items)}</select>'
