"""The Tiles tab: one input through all four families, side by side, with no weights."""

from dataclasses import dataclass, field
from typing import Any

import gradio as gr

from vlmdemo.bundled import FOLDER
from vlmdemo.catalog import ONE_OF_EACH_FAMILY
from vlmdemo.checkpoints import resolve, short_name
from vlmdemo.conversation import Budget, parse_budget
from vlmdemo.errors import UserError
from vlmdemo.families import FAMILIES
from vlmdemo.media import Media, open_media
from vlmdemo.settings import Settings
from vlmdemo.ui.lineup import lineup
from vlmdemo.ui.menu import Menu
from vlmdemo.ui.session import Session
from vlmdemo.ui.widgets import Values, any_of, choice, on, panel, problem, widget

_EXAMPLES = ("invoice.png", "chelsea.png", "chart.png", "ball.mp4")
_QUESTION = "Describe this."


@dataclass
class _Choices:
    inputs: list[Media] = field(default_factory=list)  # latest first
    chosen: Media | None = None
    models: dict[str, str] = field(default_factory=dict)  # by family
    budget: Budget = "released"  # the last that could be read
    error: str = ""

    def add(self, media: list[Media]) -> None:
        if new := [item for item in media if item not in self.inputs]:
            self.inputs, self.chosen = new + self.inputs, new[0]


class TilesTab:
    def __init__(self, tab: gr.Tab, chat: gr.State, menu: Menu, settings: Settings, device_kind: str) -> None:
        self._menu, self._settings, self._device_kind = menu, settings, device_kind
        self._chat, self._choices = chat, gr.State(_Choices())
        with gr.Row(elem_id="lineup-controls"):
            self._upload = gr.UploadButton("Open a file", file_count="multiple", size="md", elem_id="lineup-upload")
            self._picker = panel("", "lineup-input")
            self._budget = widget("budget", "released", "lineup-budget")
        self._lineup = panel("", "lineup")
        self._question = gr.Textbox(_QUESTION, label="The question in these prompts", elem_id="lineup-question")

        given = {self._chat, self._choices, self._budget, self._question}
        shown = {"outputs": [self._picker, self._lineup], "trigger_mode": "always_last"}
        on(tab.select, self.enter, given, **shown)
        on(self._upload.upload, self.open, given | {self._upload}, **shown)
        for event in (self._picker.pick, self._lineup.pick):
            on(event, self.pick, given, **shown)
        on(any_of(self._budget.input, self._question.input), self.draw, given, **shown)

    def enter(self, values: Values) -> tuple[str, str]:
        """Whatever is new in the chat comes first."""
        choices, session = values[self._choices], values[self._chat]
        if not choices.inputs:
            choices.add([item for name in _EXAMPLES for item in open_media(FOLDER / name, self._settings)])
        choices.add(session.opened())
        return self.draw(values)

    def open(self, values: Values) -> tuple[str, str]:
        choices, errors = values[self._choices], []
        for path in reversed(values[self._upload] or []):
            try:
                media = values[self._chat].open(path, self._settings)
                choices.add(media)
                choices.chosen = media[0]
            except UserError as error:
                errors.append(str(error))
        choices.error = " ".join(errors)
        return self.draw(values)

    def pick(self, values: Values, event: gr.EventData) -> tuple[str, str]:
        choices: _Choices = values[self._choices]
        choices.error = ""
        if event.name == "input":
            choices.chosen = choices.inputs[int(event.value)]
        else:
            choices.models[event.name] = event.value
        return self.draw(values)

    def draw(self, values: Values) -> tuple[str, str]:
        choices: _Choices = values[self._choices]
        if choices.chosen is None:
            return "", ""
        names = {str(at): item.name for at, item in enumerate(choices.inputs)}
        picker = choice("input", "Input", names, str(choices.inputs.index(choices.chosen)))
        errors = [choices.error] * bool(choices.error)
        try:
            choices.budget = parse_budget(values[self._budget])
        except UserError as error:
            errors.append(str(error))
        try:
            columns = [self._column(family.name, choices, values[self._chat]) for family in FAMILIES]
            content = lineup(columns, choices.chosen, choices.budget, self._device_kind, values[self._question])
        except UserError as error:
            content = problem(error)
        return picker, f"<div>{''.join(map(problem, errors))}</div>{content}"

    def _column(self, family: str, choices: _Choices, session: Session) -> tuple[Any, str]:
        """The family's checkpoint, and the select that chooses it."""
        known = self._menu.of_family(family, session)
        wanted = choices.models.get(family), session.model, *ONE_OF_EACH_FAMILY
        model = next(each for each in wanted if each in known)
        return resolve(model), choice(family, f"{family} model", {each: short_name(each) for each in known}, model)
