"""What the page's own components share."""

import json
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr

UI = Path(__file__).parent

Values = dict[Any, Any]  # by component


def widget(kind: str, /, value: Any = None, name: str | None = None, **constants: Any) -> gr.HTML:
    """Make a component with a fixed frame, `kind`.html, which `kind`.js fills in from its value and `constants`."""
    frame, script = (next(UI.glob(f"**/{kind}.{part}")).read_text(encoding="utf-8") for part in ("html", "js"))
    # Not as Gradio's own props, which a component can lose when it is updated before its tab has been opened.
    script = f"const constants = {json.dumps(constants)};\n{script}"
    return gr.HTML(value, html_template=frame, js_on_load=script, elem_id=name or kind, apply_default_css=False)


def styles() -> str:
    return "\n".join(
        path.read_text(encoding="utf-8") for path in sorted(UI.glob("**/*.css"), key=lambda path: path.name)
    )


def hidden(name: str | None = None) -> gr.Textbox:
    """A value that the server and the page's scripts pass to each other."""
    return gr.Textbox(visible="hidden", elem_id=name)


def panel(html: str, name: str) -> gr.HTML:
    """HTML that is changed in place, so that its viewers keep their zoom. Its selects and buttons trigger `pick`."""
    return widget("panel", html, name)


def fixed(html: str, name: str | None = None) -> gr.HTML:
    """A component with no script."""
    return gr.HTML(html, js_on_load=None, elem_id=name, apply_default_css=False)


def on(event: Any, *arguments: Any, **options: Any) -> Any:
    """Listen as page plumbing: no part of the API, and with no spinner of Gradio's."""
    # Even a hidden spinner has the browser draw sixty frames a second, unless it is shown on nothing.
    return event(*arguments, api_visibility="private", show_progress="hidden", show_progress_on=[], **options)


def any_of(*events: Any) -> Any:
    """As one event, so that the reply to an earlier one cannot overtake that to a later one."""
    return partial(gr.on, events)


def warn(message: object) -> None:
    gr.Warning(escape(str(message)), duration=12)


def problem(message: object) -> str:
    return f'<p class="problem" role="alert">{escape(str(message))}</p>'


def choice(name: str, label: str, options: dict[str, str], chosen: str) -> str:
    """A select for a panel. `options` are captions by value."""
    items = "".join(
        f'<option value="{escape(value)}"{" selected" if value == chosen else ""}>{escape(caption)}</option>'
        for value, caption in options.items()
    )
    return f'<select data-pick="{escape(name)}" aria-label="{escape(label)}">{items}</select>'
