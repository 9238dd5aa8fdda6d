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
from vlmdemo.families import FAMILIES
from vlmdemo.families.catalog import ONE_OF_EACH_FAMILY
from vlmdemo.media import Media, open_media
from vlmdemo.ui.chat.tab import ChatTab
from vlmdemo.ui.parts.tabs.item_tab import Call, Services
from vlmdemo.ui.tiles.cards import lineup
from vlmdemo.ui.widgets import Values, any_of, choice, on, panel, problem, widget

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
            self._input = panel("", "lineup-input")
            self._budget = widget("budget", "released", "lineup-budget")
        self._cards = panel("", "lineup")
        self._question = gr.Textbox(_QUESTION, label="The question in these prompts", elem_id="lineup-question")
        self.outputs = {self._input, self._cards, self._budget, self._question}

        def listen(event: Any, change: Callable[[Call, _Choices, Values], object], *more: Any) -> None:
            def handle(values: Values, data: gr.EventData) -> Values:
                if (call := chat.find(values)) is None:
                    return {self._cards: gr.skip()}
                call.data = data
                change(call, _choices(call), values)
                return self._draw(call)

            on(event, handle, {chat.address, *more}, {self._input, self._cards}, trigger_mode="always_last")

        listen(tab.select, lambda call, choices, _: self._enter(call, choices))
        listen(self._upload.upload, self._open, self._upload)
        for event in (self._input.pick, self._cards.pick):
            listen(event, self._pick)
        listen(any_of(self._budget.input, self._question.input), self._type, self._budget, self._question)

    def show(self, call: Call) -> Values:
        """As the visitor left it."""
        if call.visitor.tiles is None:
            return {}
        budget, question = _choices(call).typed
        return {self._budget: budget, self._question: question} | self._draw(call)

    def _enter(self, call: Call, choices: _Choices) -> None:
        """Whatever is new in the chat comes first."""
        if not choices.inputs:
            choices.add([item for name in _EXAMPLES for item in open_media(FOLDER / name, self._settings)])
        sent = [media for media in reversed(call.item.conversation.media) if media.path.exists()]
        choices.add(list(dict.fromkeys([*call.visitor.opened(), *sent])))

    def _open(self, call: Call, choices: _Choices, values: Values) -> None:
        errors = []
        for path in reversed(values[self._upload] or []):
            try:
                choices.add(media := call.visitor.open(Path(path), self._settings))
                choices.chosen = media[0]
            except UserError as error:
                errors.append(str(error))
        choices.error = " ".join(errors)

    def _pick(self, call: Call, choices: _Choices, values: Values) -> None:
        choices.error = ""
        if call.data.name == "input":
            choices.chosen = choices.inputs[min(int(call.data.value), len(choices.inputs) - 1)]
        else:
            choices.models[call.data.name] = call.data.value

    def _type(self, call: Call, choices: _Choices, values: Values) -> None:
        choices.typed = values[self._budget], values[self._question]

    def _draw(self, call: Call) -> Values:
        choices = _choices(call)
        choices.inputs = [item for item in choices.inputs if item.path.exists()]  # its chat may have been deleted
        if not choices.inputs:
            self._enter(call, choices)
        chosen = choices.chosen if choices.chosen in choices.inputs else choices.inputs[0]
        assert chosen
        names = {str(at): item.name for at, item in enumerate(choices.inputs)}
        errors = [choices.error] if choices.error else []
        try:
            choices.budget = parse_budget(choices.typed[0])
        except UserError as error:
            errors.append(str(error))
        try:
            columns = [self._column(family.name, choices, call) for family in FAMILIES]
            content = lineup(columns, chosen, choices.budget, self._device_kind, choices.typed[1])
        except UserError as error:
            content = problem(error)
        return {
            self._input: choice("input", "Input", names, str(choices.inputs.index(chosen))),
            self._cards: f"<div>{''.join(map(problem, errors))}</div>{content}",
        }

    def _column(self, family: str, choices: _Choices, call: Call) -> tuple[Checkpoint, str]:
        """The family's checkpoint, and the select that chooses it."""
        known = self._picker.of_family(family, call.visitor)
        wanted = choices.models.get(family), call.view.model, *ONE_OF_EACH_FAMILY
        model = next(each for each in wanted if each in known)
        return resolve(model), choice(family, f"{family} model", {each: short_name(each) for each in known}, model)


def _choices(call: Call) -> _Choices:
    call.visitor.tiles = call.visitor.tiles or _Choices()
    return call.visitor.tiles
