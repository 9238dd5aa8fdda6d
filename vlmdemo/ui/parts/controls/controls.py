"""The page's controls for the shared options, and the conversion between what they hold and `Options`.

A number is typed into a text box. An empty box stands for Auto, which leaves the option to the model and the task.
"""

from typing import Any

import gradio as gr

from vlmdemo.core.errors import UserError
from vlmdemo.core.options import OPTIONS_BY_NAME, SHARED_OPTIONS, Options, parse_budget, sort_options
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.defaults import get_makers_options
from vlmdemo.engine.job import check_options

ControlValues = dict[str, Any]  # Each control's value as it was typed, by its option's name.

# Pruning is a number too, but it has a slider beside the tile view.
_NUMBER_OPTIONS = sort_options(
    [option for option in SHARED_OPTIONS if option.is_number and option.name != "pruning"],
    first=("max_new_tokens", "temperature", "seed"),
)
_SWITCH_OPTIONS = [option for option in SHARED_OPTIONS if option.is_switch]
NUMBER_CONTROLS = [option.name for option in _NUMBER_OPTIONS]

_SLIDER_MAX_PRUNING = 0.95


def add_option_controls(with_fields: bool = True) -> dict[str, Any]:
    """Add the controls for the prompts, the numbers and the switches to the page. Return them by option name."""
    components: dict[str, Any] = {}
    components["system"] = gr.Textbox("", label=OPTIONS_BY_NAME["system"].label, lines=2, placeholder="None")
    if with_fields:
        components["fields"] = add_fields_box()
    with gr.Row(elem_classes="answer-fields"):
        for option in _NUMBER_OPTIONS:
            components[option.name] = gr.Textbox(
                "", label=option.label, info=option.hint, placeholder="Auto", max_lines=1, min_width=150
            )
    with gr.Row():
        for option in _SWITCH_OPTIONS:
            components[option.name] = gr.Checkbox(False, label=option.label, info=option.hint)
    return components


def add_fields_box() -> gr.Textbox:
    option = OPTIONS_BY_NAME["fields"]
    example = "Such as: vendor, date, total"
    return gr.Textbox("", label=option.label, info=option.hint, placeholder=example, max_lines=12)


def add_pruning_slider() -> gr.Slider:
    option = OPTIONS_BY_NAME["pruning"]
    return gr.Slider(0, _SLIDER_MAX_PRUNING, 0, step=0.05, label=option.label, info=option.hint, elem_id="pruning")


def read_options(values: ControlValues, settings: Settings) -> Options:
    """Return the options that the controls hold. A value that cannot be used raises UserError.

    A tab need not have every control, and stored values may be older than an option.
    """
    options = Options(
        budget=parse_budget(values.get("budget", "auto")),
        system=values.get("system") or "",
        fields=(values.get("fields") or "").strip(),
        pruning=values.get("pruning") or 0.0,
        **{option.name: option.parse(values.get(option.name) or "") for option in _NUMBER_OPTIONS},
        **_read_switches(values),
    )
    check_options(options, settings)
    return options


def _read_switches(values: ControlValues) -> dict[str, Any]:
    return {option.name: bool(values.get(option.name)) for option in _SWITCH_OPTIONS}


def make_control_values(options: Options, settings: Settings) -> ControlValues:
    """Return what the controls should show for these options, lowered to what this server and the slider allow."""
    values: ControlValues = {option.name: _format_number(options.get(option)) for option in _NUMBER_OPTIONS}
    if options.max_new_tokens:
        values["max_new_tokens"] = _format_number(min(options.max_new_tokens, settings.max_answer_tokens))
    values |= {option.name: options.get(option) for option in _SWITCH_OPTIONS}
    values["budget"] = str(options.budget)
    values["pruning"] = min(options.pruning, _SLIDER_MAX_PRUNING)
    values["system"] = options.system
    values["fields"] = options.fields
    return values


def get_makers_values(model: str) -> ControlValues:
    """Return the values that "Use the maker's settings" puts into the controls."""
    return {name: _format_number(value) for name, value in get_makers_options(resolve(model)).items()}


def find_changes_for_new_maker(values: ControlValues, old_model: str, new_model: str) -> ControlValues:
    """Return the changes to the controls after a change of model.

    If they hold the settings of the old model's maker, they take those of the new one's. Otherwise nothing changes.
    """
    try:
        old_values = get_makers_values(old_model)
        if any(values.get(name, "") != value for name, value in old_values.items()):
            return {}
        return dict.fromkeys(old_values, "") | get_makers_values(new_model)
    except UserError:  # One of the models cannot be found.
        return {}


def _format_number(value: float | None) -> str:
    return "" if value is None else str(value).removesuffix(".0")
