"""The camera's dialog, and the rule for where it offers Live mode.

The browser's half is camera.js, and Live mode's frames go to `ui/server/live.py`.
"""

from pathlib import Path

import gradio as gr

from vlmdemo.chat.history.item import ItemKind
from vlmdemo.engine.checkpoints.registry import find_entry, uses_api_key
from vlmdemo.engine.local.devices import Device
from vlmdemo.ui.widgets import create_widget


def create_camera(kind: ItemKind, elem_id: str) -> gr.HTML:
    """Add the camera's dialog to the page. Its script puts the button that opens it into this tab's message box."""
    return create_widget(Path(__file__).with_name("camera.html"), None, elem_id, kind=kind)


def explain_no_live_mode(model: str, device: Device) -> str:
    """Return why Live mode is not offered for a model, or an empty string if it is."""
    if device.zero_gpu:
        return "Live mode is not offered on ZeroGPU, where each frame would use up some of your daily quota."
    entry = find_entry(model)
    has_price = entry and entry.server and (entry.server.price_in or entry.server.price_out)
    if has_price or uses_api_key(model):
        return "Live mode is not offered for a model with a price or an API key, since each frame could cost money."
    return ""
