"""The Tiles tab: one input through all four families, side by side, with no weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gradio as gr

from vlmdemo.core.bundled import FOLDER
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Budget, parse_budget
from vlmdemo.engine.checkpoints import Checkpoint, resolve, short_name
from vlmdemo.families.catalog import FAMILIES, ONE_OF_EACH_FAMILY
from vlmdemo.media import Media, open_media
from vlmdemo.ui.chat.tab import ChatTab
from vlmdemo.ui.parts.controls.budget import create_budget_control
from vlmdemo.ui.parts.panel.panel import create_panel, render_select
from vlmdemo.ui.parts.tabs.event import TabEvent
from vlmdemo.ui.services import Services
from vlmdemo.ui.tiles.cards import lineup
from vlmdemo.ui.widgets import InputValues, Updates, add_listener, combine_triggers, render_problem

_EXAMPLES = ("invoice.png", "chelsea.png", "chart.png", "ball.mp4")
_QUESTION = "Describe this."


@dataclass
class _Choices:
    inputs: list[Media] = field(default_factory=list)  # latest first
    chosen: Media | None = None
    models: dict[str, str] = field(default_factory=dict)  # by family
    budget: Budget = "released"  # the last that could be read
    typed: tuple[str, str] = "released", _QUESTION  # the budget and the question
    error: str = ""

    def add(self, media: list[Media]) -> None:
        if new := [item for item in media if item not in self.inputs]:
            self.inputs, self.chosen = new + self.inputs, new[0]


class TilesTab:
    """Its choices are the visitor's, and not any one conversation's. It knows the visitor by the chat's address."""

    def __init__(self, services: Services, chat: ChatTab, tab: gr.Tab) -> None:
        self._picker, self._settings = services.picker, services.settings
        self._device_kind = services.engine.device.kind
        with gr.Row(elem_id="lineup-controls"):
            self._upload = gr.UploadButton("Open a file", file_count="multiple", size="md", elem_id="lineup-upload")
            self._input = create_panel("", "lineup-input")
            self._budget = create_budget_control("released", "lineup-budget")
        self._cards = create_panel("", "lineup")
        self._question = gr.Textbox(_QUESTION, label="The question in these prompts", elem_id="lineup-question")
        self.outputs = {self._input, self._cards, self._budget, self._question}

        def listen(event: Any, change: Callable[[TabEvent, _Choices, InputValues], object], *more: Any) -> None:
            def handle(values: InputValues, data: gr.EventData) -> Updates:
                if (event := chat.parse_event(values)) is None:
                    return {self._cards: gr.skip()}
                event.data = data
                change(event, _choices(event), values)
                return self._draw(event)

            add_listener(event, handle, {chat.address, *more}, {self._input, self._cards}, trigger_mode="always_last")

        listen(tab.select, lambda event, choices, _: self._enter(event, choices))
        listen(self._upload.upload, self._open, self._upload)
        for event in (self._input.pick, self._cards.pick):
            listen(event, self._pick)
        listen(combine_triggers(self._budget.input, self._question.input), self._type, self._budget, self._question)

    def restore_choices(self, event: TabEvent) -> Updates:
        """As the visitor left it."""
        if event.visitor.tiles_choices is None:
            return {}
        budget, question = _choices(event).typed
        return {self._budget: budget, self._question: question} | self._draw(event)

    def _enter(self, event: TabEvent, choices: _Choices) -> None:
        """Whatever is new in the chat comes first."""
        if not choices.inputs:
            choices.add([item for name in _EXAMPLES for item in open_media(FOLDER / name, self._settings)])
        sent = [media for media in reversed(event.item.conversation.media) if media.path.exists()]
        choices.add(list(dict.fromkeys([*event.visitor.list_opened_media(), *sent])))

    def _open(self, event: TabEvent, choices: _Choices, values: InputValues) -> None:
        errors = []
        for path in reversed(values[self._upload] or []):
            try:
                choices.add(media := event.visitor.open_file(Path(path), self._settings))
                choices.chosen = media[0]
            except UserError as error:
                errors.append(str(error))
        choices.error = " ".join(errors)

    def _pick(self, event: TabEvent, choices: _Choices, values: InputValues) -> None:
        choices.error = ""
        if event.data.name == "input":
            choices.chosen = choices.inputs[min(int(event.data.value), len(choices.inputs) - 1)]
        else:
            choices.models[event.data.name] = event.data.value

    def _type(self, event: TabEvent, choices: _Choices, values: InputValues) -> None:
        choices.typed = values[self._budget], values[self._question]

    def _draw(self, event: TabEvent) -> Updates:
        choices = _choices(event)
        choices.inputs = [item for item in choices.inputs if item.path.exists()]  # its chat may have been deleted
        if not choices.inputs:
            self._enter(event, choices)
        chosen = choices.chosen if choices.chosen in choices.inputs else choices.inputs[0]
        assert chosen
        names = {str(at): item.name for at, item in enumerate(choices.inputs)}
        errors = [choices.error] if choices.error else []
        try:
            choices.budget = parse_budget(choices.typed[0])
        except UserError as error:
            errors.append(str(error))
        try:
            columns = [self._column(family.name, choices, event) for family in FAMILIES]
            content = lineup(columns, chosen, choices.budget, self._device_kind, choices.typed[1])
        except UserError as error:
            content = render_problem(error)
        return {
            self._input: render_select("input", "Input", names, str(choices.inputs.index(chosen))),
            self._cards: f"<div>{''.join(map(render_problem, errors))}</div>{content}",
        }

    def _column(self, family: str, choices: _Choices, event: TabEvent) -> tuple[Checkpoint, str]:
        """The family's checkpoint, and the select that chooses it."""
        known = self._picker.list_family_models(family, event.visitor)
        wanted = choices.models.get(family), event.view.model, *ONE_OF_EACH_FAMILY
        model = next(each for each in wanted if each in known)
        return resolve(model), render_select(
            family, f"{family} model", {each: short_name(each) for each in known}, model
        )


def _choices(event: TabEvent) -> _Choices:
    event.visitor.tiles_choices = event.visitor.tiles_choices or _Choices()
    return event.visitor.tiles_choices
