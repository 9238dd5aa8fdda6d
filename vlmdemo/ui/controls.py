"""The controls that make up a request's options."""

from typing import Any

import gradio as gr

from vlmdemo.conversation import Options, parse_budget
from vlmdemo.engine.checks import check_options
from vlmdemo.errors import UserError
from vlmdemo.settings import Settings
from vlmdemo.ui.widgets import Values


def length_slider(settings: Settings, value: int = Options.max_new_tokens) -> gr.Slider:
    most = settings.max_answer_tokens
    return gr.Slider(min(1, most - 1), most, min(value, most), step=1, label="Answer length", info="In tokens")


def pruning_slider() -> gr.Slider:
    info = "The share of a video's tokens to drop, those that change least first"
    return gr.Slider(0, 0.95, 0, step=0.05, label="Video pruning", info=info, container=False, elem_id="pruning")


class AnswerControls:
    def __init__(self, budget: gr.HTML, pruning: gr.Slider, settings: Settings) -> None:
        self.budget, self.pruning, self._settings = budget, pruning, settings
        with gr.Accordion("Answer settings", open=False, elem_id="answer-settings"):
            self.system = gr.Textbox(label="System prompt", lines=2, placeholder="None")
            with gr.Row():
                self.temperature = gr.Slider(0, 2, 0, step=0.05, label="Temperature", info="0 is greedy")
                self.top_p = gr.Slider(0.05, 1, 1, step=0.05, label="Top-p", info="Applies above temperature 0")
            with gr.Row():
                self.length = length_slider(settings)
                self.seed = gr.Textbox(label="Seed", info="Repeats a sampled answer", placeholder="Random", max_lines=1)

    @property
    def components(self) -> set[Any]:
        return {self.budget, self.pruning, self.system, self.temperature, self.top_p, self.length, self.seed}

    def showing(self, options: Options) -> Values:
        """The values that stand for these options."""
        return {
            self.budget: str(options.budget),
            self.pruning: min(options.pruning, 0.95),
            self.system: options.system,
            self.temperature: min(options.temperature, 2),
            self.top_p: max(options.top_p, 0.05),
            self.length: min(options.max_new_tokens, self._settings.max_answer_tokens),
            self.seed: "" if options.seed is None else str(options.seed),
        }

    def options(self, values: Values) -> Options:
        seed = (values[self.seed] or "").strip()
        if seed and not (seed.isdecimal() and len(seed) < 20):
            raise UserError(f"The seed is {seed!r}; it must be a whole number, or empty for a random one.")
        options = Options(
            budget=parse_budget(values[self.budget]),
            system=values[self.system] or "",
            temperature=values[self.temperature],
            top_p=values[self.top_p],
            seed=int(seed) if seed else None,
            max_new_tokens=int(values[self.length]),
            pruning=values[self.pruning] or 0.0,
        )
        check_options(options, self._settings)
        return options
