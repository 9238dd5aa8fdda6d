"""The control that sets the budget of visual tokens."""

from pathlib import Path

import gradio as gr

from vlmdemo.ui.widgets import create_widget


def create_budget_control(value: str, elem_id: str = "budget") -> gr.HTML:
    """Add the control to the page. Its value is "auto" (Fast), "released" (Full detail) or a typed number."""
    return create_widget(Path(__file__).with_name("budget.html"), value, elem_id)
