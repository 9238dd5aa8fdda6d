"""The controls that make up a request's options. An empty field leaves its option to the model and the task."""

from contextlib import suppress
from dataclasses import asdict
from typing import Any

import gradio as gr

from vlmdemo.checkpoints import resolve
from vlmdemo.conversation import Options, parse_budget, parse_option
from vlmdemo.engine.checks import check_options
from vlmdemo.engine.defaults import makers_options
from vlmdemo.errors import UserError
from vlmdemo.settings import Settings
from vlmdemo.ui.widgets import Values, fixed, on

_FIELDS = {
    "max_new_tokens": ("Answer length", "In tokens"),
    "temperature": ("Temperature", "0 is greedy"),
    "seed": ("Seed", "Repeats an answer"),
    "top_p": ("Top-p", "1 keeps every token"),
    "top_k": ("Top-k", "0 keeps every token"),
    "presence_penalty": ("Presence penalty", "Discourages repeats"),
}
_AUTO = (
    '<p class="hint">On Auto, answers are greedy, except that a Thinking model takes its maker’s settings. '
    "The length follows the model and the task.</p>"
)


def option_field(name: str) -> gr.Textbox:
    label, info = _FIELDS[name]
    return gr.Textbox(label=label, info=info, placeholder="Auto", max_lines=1, min_width=150)


def shown(value: object) -> str:
    return "" if value is None else str(value).removesuffix(".0")


def shared_options(system: str | None, length: str | None, settings: Settings) -> Options:
    """Those that all columns of a comparison or a batch have in common."""
    options = Options(system=system or "", max_new_tokens=parse_option("max_new_tokens", length or ""))
    check_options(options, settings)
    return options


def pruning_slider() -> gr.Slider:
    info = "The share of a video's tokens to drop, those that change least first"
    return gr.Slider(0, 0.95, 0, step=0.05, label="Video pruning", info=info, container=False, elem_id="pruning")


class AnswerControls:
    def __init__(self, budget: gr.HTML, pruning: gr.Slider, settings: Settings) -> None:
        self.budget, self.pruning, self._settings = budget, pruning, settings
        with gr.Accordion("Answer settings", open=False, elem_id="answer-settings"):
            self.system = gr.Textbox(label="System prompt", lines=2, placeholder="None")
            with gr.Row(elem_id="answer-fields"):
                self._fields = {name: option_field(name) for name in _FIELDS}
            with gr.Row(elem_id="answer-presets"):
                fixed(_AUTO)
                self.makers = gr.Button("Use the maker’s settings", size="sm")
                auto = gr.Button("Back to Auto", size="sm")
        on(auto.click, lambda: [""] * len(_FIELDS), None, list(self._fields.values()))

    @property
    def components(self) -> set[Any]:
        return {self.budget, self.pruning, self.system, *self._fields.values()}

    def showing(self, options: Options) -> Values:
        """The values that stand for these options."""
        given = asdict(options)
        if options.max_new_tokens:
            given["max_new_tokens"] = min(options.max_new_tokens, self._settings.max_answer_tokens)
        fields = {field: shown(given[name]) for name, field in self._fields.items()}
        others = {self.budget: str(options.budget), self.pruning: min(options.pruning, 0.95)}
        return fields | others | {self.system: options.system}

    def makers_settings(self, model: str) -> Values:
        return {self._fields[name]: shown(value) for name, value in makers_options(resolve(model)).items()}

    def following(self, values: Values, before: str, model: str) -> Values:
        """After a change of model, the settings of one maker give way to those of the next."""
        with suppress(UserError):
            old = self.makers_settings(before)
            if all(values[field] == value for field, value in old.items()):
                return dict.fromkeys(old, "") | self.makers_settings(model)
        return {}

    def options(self, values: Values) -> Options:
        options = Options(
            budget=parse_budget(values[self.budget]),
            system=values[self.system] or "",
            pruning=values[self.pruning] or 0.0,
            **{name: parse_option(name, values[field] or "") for name, field in self._fields.items()},
        )
        check_options(options, self._settings)
        return options
