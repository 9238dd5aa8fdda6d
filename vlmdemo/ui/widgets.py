"""Helpers for creating Gradio components, listening to their events, and telling the visitor of a problem.

A widget is a component of our own: a `gr.HTML` with a fixed HTML template, and a script that fills the template in
from the component's value. The script raises events by calling `trigger("name")`, and Gradio then offers each as an
attribute of the component, as in `selector.choose`.

A trigger is such an attribute, or a built-in one like `button.click`. Calling it adds a listener.
"""

import json
import re
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr

from vlmdemo.core.owner_advice import word_for_visitor

InputValues = dict[Any, Any]  # what a handler receives: the value of each input, keyed by its component
Updates = dict[Any, Any]  # what a handler returns: the new value of some outputs, keyed by their components

_WARNING_DURATION_S = 12
_TRIGGER_PATTERN = re.compile(r'\btrigger\("(\w+)"')
_GRADIO_ARGUMENTS = "element, trigger, props, server, upload, watch"  # what Gradio gives a component's script

# Each widget's script, by its template's name. They reach the browser in one file that it can cache.
_widget_scripts: dict[str, str] = {}


def create_widget(template: Path, /, value: Any = None, elem_id: str | None = None, **constants: Any) -> gr.HTML:
    """Add a widget to the page, made of an HTML template and the `.js` file of the same name beside it.

    The other keyword arguments reach the script as a JavaScript object named `constants`. The element's id defaults to
    the template's name.
    """
    html = template.read_text(encoding="utf-8")
    script = template.with_suffix(".js").read_text(encoding="utf-8")
    _widget_scripts[template.stem] = script
    # The constants are not Gradio's props, which a component can lose when it is updated before its tab is opened.
    call = f'WidgetScripts["{template.stem}"]({_GRADIO_ARGUMENTS}, {json.dumps(constants)});'
    # Gradio offers an event only if it finds its name, in quotes, in the code that it is given.
    call += f" // {json.dumps(sorted(set(_TRIGGER_PATTERN.findall(script))))}"
    return gr.HTML(
        value, html_template=html, js_on_load=call, elem_id=elem_id or template.stem, apply_default_css=False
    )


def join_widget_scripts() -> str:
    """Return a script that defines `WidgetScripts`, with a function for each kind of widget that has been created."""
    functions = []
    for name, script in sorted(_widget_scripts.items()):
        functions.append(f'"{name}"({_GRADIO_ARGUMENTS}, constants) {{\n{script}\n}},')
    return "const WidgetScripts = {\n" + "\n".join(functions) + "\n};"


def create_static_html(html: str, elem_id: str | None = None) -> gr.HTML:
    """Add HTML to the page that has no script and raises no events."""
    return gr.HTML(html, js_on_load=None, elem_id=elem_id, apply_default_css=False)


def create_hidden_field(elem_id: str | None = None) -> gr.Textbox:
    """Add an invisible text field, through which the server and the page's scripts pass a value to each other."""
    return gr.Textbox(visible="hidden", elem_id=elem_id)


def add_listener(trigger: Any, *arguments: Any, **options: Any) -> Any:
    """Add a listener that is no part of the public API and shows no spinner. The other arguments are Gradio's."""
    # Even a hidden spinner has the browser draw sixty frames a second, unless it is shown on no component at all.
    return trigger(*arguments, api_visibility="private", show_progress="hidden", show_progress_on=[], **options)


def report_replies(listener: Any, widget: gr.HTML) -> None:
    """Tell the browser whenever a listener has ended, so that it stops holding the control that the visitor used.

    Each event that the widget's script records in unanswered.js needs this. The listener must answer every one of
    them, so its `trigger_mode` is "multiple".
    """
    for trigger in (listener.then, listener.failure):  # In the browser, `then` does not follow a failure.
        add_listener(trigger, None, js=f"() => void Unanswered.settle('{widget.elem_id}')")


def combine_triggers(*triggers: Any) -> Any:
    """Return one trigger that fires for any of these.

    With a listener for each, the reply to an earlier event could arrive after the reply to a later one.
    """
    return partial(gr.on, triggers)


def warn(message: object) -> None:
    """Show a pop-up warning on the page whose event is being handled."""
    gr.Warning(escape(word_for_visitor(str(message))), duration=_WARNING_DURATION_S)


def render_problem(message: object) -> str:
    """Return an error message as a paragraph of HTML."""
    return f'<p class="problem" role="alert">{escape(word_for_visitor(str(message)))}</p>'
