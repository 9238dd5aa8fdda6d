"""The controls that make up a request's options. An empty field leaves its option to the model and the task."""

from contextlib import suppress
from dataclasses import asdict
from typing import Any

import gradio as gr

from vlmdemo.core.errors import UserError
from vlmdemo.core.options import OPTIONS_BY_NAME, Options, parse_budget
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.defaults import get_makers_options
from vlmdemo.engine.job import check_options

State = dict[str, Any]  # each control's value as it was typed, by its option's name

NUMBER_CONTROLS = {
    "max_new_tokens": ("Answer length", "In tokens"),
    "temperature": ("Temperature", "0 is greedy"),
    "seed": ("Seed", "Repeats an answer"),
    "top_p": ("Top-p", "1 keeps every token"),
    "top_k": ("Top-k", "0 keeps every token"),
    "presence_penalty": ("Presence penalty", "Discourages repeats"),
}


SWITCHES = {
    "trim": ("Trim margins", "Leave out the blank margins of pictures"),
    "closer": ("Always look closer", "Ask again about the part that the model attends to"),
}


def add_fields_box() -> gr.Textbox:
    info = "To get each answer as JSON, name its fields or paste a JSON Schema."
    return gr.Textbox("", label="Fields", info=info, placeholder="Such as: vendor, date, total", max_lines=12)


def add_option_controls(with_fields: bool = True) -> dict[str, Any]:
    fields: dict[str, Any] = {"system": gr.Textbox("", label="System prompt", lines=2, placeholder="None")}
    fields |= {"fields": add_fields_box()} if with_fields else {}
    with gr.Row(elem_classes="answer-fields"):
        for name, (label, info) in NUMBER_CONTROLS.items():
            fields[name] = gr.Textbox("", label=label, info=info, placeholder="Auto", max_lines=1, min_width=150)
    with gr.Row():
        fields |= {name: gr.Checkbox(False, label=label, info=info) for name, (label, info) in SWITCHES.items()}
    return fields


def read_options(state: State, settings: Settings) -> Options:
    options = Options(
        budget=parse_budget(state.get("budget", "auto")),
        system=state["system"] or "",
        fields=(state.get("fields") or "").strip(),
        pruning=state.get("pruning") or 0.0,
        trim=bool(state.get("trim")),
        closer=bool(state.get("closer")),
        **{name: OPTIONS_BY_NAME[name].parse(state[name] or "") for name in NUMBER_CONTROLS},
    )
    check_options(options, settings)
    return options


def make_control_values(options: Options, settings: Settings) -> State:
    given = asdict(options)
    if options.max_new_tokens:
        given["max_new_tokens"] = min(options.max_new_tokens, settings.max_answer_tokens)
    others = {"budget": str(options.budget), "pruning": min(options.pruning, 0.95), "system": options.system}
    others["fields"] = options.fields
    return (
        {name: _as_typed(given[name]) for name in NUMBER_CONTROLS} | {name: given[name] for name in SWITCHES} | others
    )


def get_makers_values(model: str) -> State:
    return {name: _as_typed(value) for name, value in get_makers_options(resolve(model)).items()}


def switch_makers_values(state: State, before: str, model: str) -> State:
    """The changes after a change of model: the settings of one maker give way to those of the next."""
    with suppress(UserError):
        if (old := get_makers_values(before)).items() <= {name: state[name] for name in NUMBER_CONTROLS}.items():
            return dict.fromkeys(old, "") | get_makers_values(model)
    return {}


def _as_typed(value: object) -> str:
    return "" if value is None else str(value).removesuffix(".0")


def add_pruning_slider() -> gr.Slider:
    option = OPTIONS_BY_NAME["pruning"]
    return gr.Slider(0, 0.95, 0, step=0.05, label=option.label, info=option.hint, elem_id="pruning")
