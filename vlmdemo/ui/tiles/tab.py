"""The Tiles tab shows one input as several models tile it, side by side. It needs no weights.

Unlike the other tabs, it shows no item of the history. What is chosen in it belongs to the visitor.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from vlmdemo.core.bundled import EXAMPLES_FOLDER
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Budget, parse_budget
from vlmdemo.families.other.measured import MeasuredGeometry
from vlmdemo.media import Media, TooManyPages, open_media
from vlmdemo.ui.chat.showcase import SHOWCASE_PICTURE
from vlmdemo.ui.chat.tab import ChatTab
from vlmdemo.ui.parts.controls.budget import create_budget_control
from vlmdemo.ui.parts.panel.panel import create_panel, render_select
from vlmdemo.ui.parts.tabs.event import TabEvent
from vlmdemo.ui.parts.viewers.viewers import make_media_key
from vlmdemo.ui.services import Services
from vlmdemo.ui.tiles.cards import LineupModel, render_lineup
from vlmdemo.ui.tiles.slots import Slots
from vlmdemo.ui.visitor import Visitor
from vlmdemo.ui.widgets import (
    InputValues,
    Updates,
    add_listener,
    combine_triggers,
    create_hidden_field,
    render_problem,
    report_replies,
)

_EXAMPLE_NAMES = ("invoice.png", "chelsea.png", "chart.png", "bunny.mp4")
_DEFAULT_QUESTION = "Describe this."


@dataclass
class TilesChoices:
    """What one visitor has chosen in the tab."""

    inputs: list[Media] = field(default_factory=list)  # The inputs in the menu, the latest first.
    selected_input: Media | None = None
    seen_key: str = ""  # The key of the picture that the visitor came from, when the tab was last opened.
    slots: Slots = field(default_factory=Slots)
    budget_text: str = "released"  # The budget as it was typed, which may not be valid.
    budget: Budget = "released"  # The last budget that was valid.
    question: str = _DEFAULT_QUESTION
    upload_error: str = ""
    change_count: int = 0
    drawn: set[tuple[str, Media | None]] = field(default_factory=set)  # Each model with the inputs shown in it so far.

    def add_inputs(self, inputs: list[Media]) -> None:
        """Put the inputs that are new at the top of the menu, and select the first of them."""
        new_inputs = [media for media in inputs if media not in self.inputs]
        if new_inputs:
            self.inputs = new_inputs + self.inputs
            self.selected_input = new_inputs[0]


class TilesTab:
    """The components of the Tiles tab, and their handlers.

    Its events carry the Chat tab's address, which identifies the visitor and the chat whose files are offered here.
    """

    def __init__(self, services: Services, chat: ChatTab, tab: gr.Tab) -> None:
        """Add the tab's controls, its lineup and its question box to the page, with their listeners."""
        self._chat = chat
        self._picker = services.picker
        self._settings = services.settings
        self._device_kind = services.engine.device.kind

        with gr.Row(elem_id="lineup-controls"):
            self._upload_button = gr.UploadButton(
                "Open a file", file_count="multiple", size="md", elem_id="lineup-upload"
            )
            self._input_menu = create_panel("", "lineup-input")
            self._budget_control = create_budget_control("released", "lineup-budget")
        self._lineup = create_panel("", "lineup")
        self._question_box = gr.Textbox(
            _DEFAULT_QUESTION, label="The question in these prompts", elem_id="lineup-question"
        )
        self._seen_field = create_hidden_field()
        self.outputs = {self._input_menu, self._lineup, self._budget_control, self._question_box}

        send_seen_key = "(address) => [address, window.vlmdemo.seenPicture]"
        self._listen(tab.select, self._open_on_seen_picture, extra_inputs=[self._seen_field], js=send_seen_key)
        self._listen(self._upload_button.upload, self._open_uploads, extra_inputs=[self._upload_button])
        for panel in (self._input_menu, self._lineup):
            listener = self._listen(panel.pick, self._apply_pick, trigger_mode="multiple")
            report_replies(listener, panel)
        text_typed = combine_triggers(self._budget_control.input, self._question_box.input)
        self._listen(text_typed, self._remember_typed_text, extra_inputs=[self._budget_control, self._question_box])

    def restore_choices(self, event: TabEvent) -> Updates:
        """Draw the tab as the visitor left it, for a page that has just loaded."""
        if event.visitor.tiles_choices is None:
            return {}
        choices = _get_choices(event.visitor)
        return {self._budget_control: choices.budget_text, self._question_box: choices.question} | self._draw(event)

    def _listen(
        self,
        trigger: Any,
        change_choices: Callable[[TabEvent, TilesChoices], None],
        extra_inputs: Iterable[Any] = (),
        trigger_mode: str = "always_last",
        js: str | None = None,
    ) -> Any:
        """Add and return a listener, which lets a function change the visitor's choices and then redraws the tab."""

        def handle(values: InputValues, data: gr.EventData) -> Iterator[Updates]:
            event = self._chat.parse_event(values)
            if event is None:
                yield {self._lineup: gr.skip()}  # Gradio would not take an empty dict as updates.
                return
            event.data = data
            event.input_values = values
            choices = _get_choices(event.visitor)
            earlier_budget_text = choices.budget_text
            change_choices(event, choices)
            choices.slots.follow_chat(event.tab_state.model, self._picker)
            choices.change_count += 1
            if self._budget_control not in inputs and choices.budget_text != earlier_budget_text:
                yield {self._budget_control: choices.budget_text}  # A card's button has set it.
            yield from self._draw_while_measuring(event, choices)

        inputs = {self._chat.address_field, *extra_inputs}
        outputs = {self._input_menu, self._lineup, self._budget_control} - inputs
        return add_listener(trigger, handle, inputs, outputs, trigger_mode=trigger_mode, js=js)

    def _open_on_seen_picture(self, event: TabEvent, choices: TilesChoices) -> None:
        """Select the picture that the visitor comes from. If nothing is new since last time, their own choice stays."""
        seen_key = event.input_values[self._seen_field]
        earlier_input = choices.selected_input
        self._collect_inputs(event, choices)
        if seen_key == SHOWCASE_PICTURE:
            showcase = open_media(EXAMPLES_FOLDER / SHOWCASE_PICTURE, self._settings)
            choices.add_inputs(showcase)
            choices.selected_input = showcase[0]
        elif seen_key != choices.seen_key or choices.selected_input != earlier_input:
            seen_inputs = (media for media in choices.inputs if make_media_key(media) == seen_key)
            choices.selected_input = next(seen_inputs, choices.selected_input)
        choices.seen_key = seen_key

    def _collect_inputs(self, event: TabEvent, choices: TilesChoices) -> None:
        """Fill an empty menu with the examples. Then add the files that the visitor has attached or sent since."""
        if not choices.inputs:
            examples = [
                media for name in _EXAMPLE_NAMES for media in open_media(EXAMPLES_FOLDER / name, self._settings)
            ]
            choices.add_inputs(examples)
        sent_media = [media for media in reversed(event.item.conversation.media) if media.path.exists()]
        distinct_media = dict.fromkeys([*event.visitor.list_opened_media(), *sent_media])
        choices.add_inputs(list(distinct_media))

    def _open_uploads(self, event: TabEvent, choices: TilesChoices) -> None:
        errors = []
        paths = event.input_values[self._upload_button] or []
        for path in reversed(paths):  # Each goes to the top of the menu, so the first file ends up first.
            try:
                file_media, note = self._open_first_pages(event.visitor, Path(path))
            except UserError as error:
                errors.append(str(error))
                continue
            if note:
                errors.append(note)
            choices.add_inputs(file_media)
            choices.selected_input = file_media[0]  # Select it even if it was in the menu already.
        choices.upload_error = " ".join(errors)

    def _open_first_pages(self, visitor: Visitor, path: Path) -> tuple[list[Media], str]:
        """Return a file's inputs. A document over the page limit gives its first pages, and a note that says so."""
        try:
            return visitor.open_file(path, self._settings), ""
        except TooManyPages:
            limit = self._settings.max_pages
            note = f"The menu stops at page {limit:,} of {path.name}. Choose later ones in Chat."
            return visitor.open_file(path, self._settings, pages=(range(1, limit + 1),)), note

    def _apply_pick(self, event: TabEvent, choices: TilesChoices) -> None:
        """Apply a choice in the menu of inputs, the budget that a card suggests, or a control of the slots."""
        if not event.page.admit_change(self._lineup.elem_id, event.data):
            return
        choices.upload_error = ""
        if event.data.name == "input":
            index = min(int(event.data.value), len(choices.inputs) - 1)
            choices.selected_input = choices.inputs[index]
        elif event.data.name == "budget 0":
            choices.budget_text = str(event.data.value)
        else:
            choices.slots.apply_pick(event.data.name, str(event.data.value), self._picker)

    def _remember_typed_text(self, event: TabEvent, choices: TilesChoices) -> None:
        choices.budget_text = event.input_values[self._budget_control]
        choices.question = event.input_values[self._question_box]

    def _draw_while_measuring(self, event: TabEvent, choices: TilesChoices) -> Iterator[Updates]:
        """Yield the tab without the models that must first be measured, which takes seconds, and then all of it."""
        new_pairs = {(model, choices.selected_input) for model in choices.slots.models} - choices.drawn
        awaited_models = [model for model, _ in new_pairs if self._is_measured(model)]
        if awaited_models:
            yield self._draw(event, awaited_models)
        # A later event may finish first. This one must not then put older choices back on the page.
        drawn_change_count = None
        while drawn_change_count != choices.change_count:
            drawn_change_count = choices.change_count
            updates = self._draw(event)
        choices.drawn |= new_pairs
        yield updates

    def _is_measured(self, model: str) -> bool:
        try:
            return isinstance(self._picker.resolve_to_inspect(model).geometry, MeasuredGeometry)
        except UserError:  # Its card will show the error.
            return False

    def _draw(self, event: TabEvent, awaited_models: Container[str] = ()) -> Updates:
        """Draw the menu of inputs and the lineup for the selected one, with any problem above it.

        The cards of `awaited_models` only say that they are on their way.
        """
        choices = _get_choices(event.visitor)
        # A file is removed when the chat that held it is deleted.
        choices.inputs = [media for media in choices.inputs if media.path.exists()]
        if not choices.inputs:
            self._collect_inputs(event, choices)
        selected_input = choices.selected_input
        if selected_input is None or selected_input not in choices.inputs:
            selected_input = choices.inputs[0]

        problems = render_problem(choices.upload_error) if choices.upload_error else ""
        try:
            choices.budget = parse_budget(choices.budget_text)
        except UserError as error:
            problems += render_problem(error)
        slots = choices.slots
        offered_models = self._picker.list_models_to_inspect(event.visitor)
        models = []
        for key, slot in list(slots.by_key.items()):
            menu, remove_button = slots.render_header(key, offered_models)
            resolve = None if slot.model in awaited_models else partial(self._picker.resolve_to_inspect, slot.model)
            models.append(LineupModel(resolve, menu, remove_button, can_run=self._picker.is_allowed(slot.model)))
        adder = slots.render_adder(offered_models, can_type=self._picker.is_menu_open)
        lineup = render_lineup(models, adder, selected_input, choices.budget, self._device_kind, choices.question)

        names_by_index = {str(index): media.name for index, media in enumerate(choices.inputs)}
        selected_index = choices.inputs.index(selected_input)
        return {
            self._input_menu: render_select("input", "Input", names_by_index, str(selected_index)),
            self._lineup: f"<div>{problems}</div>{lineup}",
        }


def _get_choices(visitor: Visitor) -> TilesChoices:
    """Return a visitor's choices, which are created when the tab is first used."""
    if visitor.tiles_choices is None:
        visitor.tiles_choices = TilesChoices()
    return visitor.tiles_choices
