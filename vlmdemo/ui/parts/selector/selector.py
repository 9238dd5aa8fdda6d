"""The model selector."""

from pathlib import Path
from typing import Any

import gradio as gr

from vlmdemo.ui.model_picker import ModelPicker
from vlmdemo.ui.visitor import Visitor
from vlmdemo.ui.widgets import create_widget


def create_selector(content: dict[str, Any]) -> gr.HTML:
    return create_widget(Path(__file__).with_name("selector.html"), content)


def describe_selector(picker: ModelPicker, visitor: Visitor, model: str, four_bit: bool) -> dict[str, Any]:
    return picker.view(visitor, model, four_bit)
