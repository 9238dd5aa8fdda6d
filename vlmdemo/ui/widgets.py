"""What the page's own components share."""

import json
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr

UI = Path(__file__).parent

Updates = dict[Any, Any]  # by component
InputValues = dict[Any, Any]  # by component


def create_widget(template: Path, /, value: Any = None, elem_id: str | None = None, **constants: Any) -> gr.HTML:
    """Make a component with a fixed frame, `kind`.html, which `kind`.js fills in from its value and `constants`."""
    frame, script = (template.with_suffix(f".{part}").read_text(encoding="utf-8") for part in ("html", "js"))
    # Not as Gradio's own props, which a component can lose when it is updated before its tab has been opened.
    script = f"const constants = {json.dumps(constants)};\n{script}"
    return gr.HTML(
        value, html_template=frame, js_on_load=script, elem_id=elem_id or template.stem, apply_default_css=False
    )


def styles() -> str:
    return "\n".join(
        path.read_text(encoding="utf-8") for path in sorted(UI.glob("**/*.css"), key=lambda path: path.name)
    )


def create_hidden_field(name: str | None = None) -> gr.Textbox:
    """A value that the server and the page's scripts pass to each other."""
    return gr.Textbox(visible="hidden", elem_id=name)


def create_static_html(html: str, name: str | None = None) -> gr.HTML:
    """A component with no script."""
    return gr.HTML(html, js_on_load=None, elem_id=name, apply_default_css=False)


def add_listener(event: Any, *arguments: Any, **options: Any) -> Any:
    """Listen as page plumbing: no part of the API, and with no spinner of Gradio's."""
    # Even a hidden spinner has the browser draw sixty frames a second, unless it is shown on nothing.
    return event(*arguments, api_visibility="private", show_progress="hidden", show_progress_on=[], **options)


def combine_triggers(*events: Any) -> Any:
    """As one event, so that the reply to an earlier one cannot overtake that to a later one."""
    return partial(gr.on, events)


def warn(message: object) -> None:
    gr.Warning(escape(str(message)), duration=12)


def render_problem(message: object) -> str:
    return f'<p class="problem" role="alert">{escape(str(message))}</p>'
