"""The Chat tab: a conversation of one column, with the model selector and the tile view."""

import logging
import re
import time
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from html import escape
from typing import Any

import gradio as gr

from vlmdemo.chat.column import Column
from vlmdemo.chat.history.item import Item
from vlmdemo.core.errors import UserError
from vlmdemo.engine.checkpoints.resolver import parse_model_id
from vlmdemo.families.request import Turn
from vlmdemo.media import MissingFile
from vlmdemo.ui.chat.showcase import showcase
from vlmdemo.ui.chat.tiles_panel import render_tiles_panel
from vlmdemo.ui.parts.controls import controls
from vlmdemo.ui.parts.controls.budget import create_budget_control
from vlmdemo.ui.parts.message_box.drafts import build_question
from vlmdemo.ui.parts.panel.panel import create_panel
from vlmdemo.ui.parts.selector.selector import create_selector, describe_selector
from vlmdemo.ui.parts.tabs.conversation_display import ConversationIds
from vlmdemo.ui.parts.tabs.conversation_tab import ConversationTab
from vlmdemo.ui.parts.tabs.event import TabEvent
from vlmdemo.ui.services import Services
from vlmdemo.ui.visitor import Visitor
from vlmdemo.ui.widgets import Updates, combine_triggers, create_static_html

_WELCOME = "Drop an image, a PDF or a video anywhere on this page, try an example, or"
_AUTO = (
    '<p class="hint">On Auto, answers are greedy, except that a Thinking model takes its maker’s settings. '
    "The length follows the model and the task.</p>"
)
_READY = "Ready for your question"
_TILES_FIRST_S = 0.4  # for the browser to fetch and draw the tile view

log = logging.getLogger(__name__)


class ChatTab(ConversationTab):
    kind = "chat"

    def __init__(self, services: Services, address: gr.Textbox) -> None:
        super().__init__(services, address)
        four_bit = self.settings.four_bit
        with gr.Row(elem_id="toolbar"):
            self.selector = create_selector(
                describe_selector(self.picker, Visitor(), self.picker.default_model, four_bit)
            )
            self.control_components["four_bit"] = gr.Checkbox(
                four_bit, label="4-bit", container=False, elem_id="four-bit"
            )
        with gr.Row(elem_id="workspace"):
            talking = gr.Column(scale=3, min_width=340, elem_id="talking")
            with gr.Column(scale=2, min_width=320, elem_id="seeing"):
                with gr.Row(elem_id="seeing-head"):
                    create_static_html("<h2>What the model sees</h2>")
                    self.ready = create_static_html("", "ready")
                create_static_html(showcase(), "showcase")
                self.control_components["budget"] = create_budget_control("auto")
                self.control_components["pruning"] = controls.add_pruning_slider()
                self.tiles = create_panel("", "tiles")
        with talking:
            self.add_conversation(
                ConversationIds(transcript="transcript", tasks="tasks", message="message"),
                _WELCOME,
                "Ask, or drop or paste a file",
            )
            with gr.Accordion("Answer settings", open=False, elem_id="answer-settings"):
                self.control_components |= controls.add_option_controls()
                with gr.Row(elem_id="answer-presets"):
                    create_static_html(_AUTO)
                    makers, auto = (
                        gr.Button("Use the maker’s settings", size="sm"),
                        gr.Button("Back to Auto", size="sm"),
                    )

        changes, fields = self.listen_to_conversation(self.selector, self.tiles), self.control_components
        latest: dict[str, Any] = {"trigger_mode": "always_last", "ignore_if_lost": True}
        self.listen(makers.click, lambda event: self.set_controls(event, controls.get_makers_values(event.view.model)))
        self.listen(auto.click, lambda event: self.set_controls(event, dict.fromkeys(controls.NUMBER_CONTROLS, "")))
        self.listen(self.selector.refresh, self.refresh, [self.selector], **latest)
        cutting = [self.message_box.attachments.input, *(fields[name].input for name in ("budget", "pruning", "trim"))]
        changes += [
            self.listen(combine_triggers(*cutting), self.draw, [self.tiles], **latest),
            self.listen(self.tiles.pick, self.cure),
            self.listen(self.selector.choose, self.choose_model, trigger_mode="always_last"),
            self.listen(fields["four_bit"].input, self.refresh, [self.selector], **latest),
        ]
        for event in (fields["system"].blur, self.task_buttons.input, *(change.then for change in changes)):
            self.prefetch_after(event)

    def prefetch_after(self, event: Any) -> None:
        self.listen(event, self.prepare, [self.ready, self.selector], ignore_if_lost=True)

    def get_default_columns(self) -> list[Column]:
        return [Column(self.picker.default_model, self.settings.four_bit)]

    def get_shown_columns(self, event: TabEvent) -> list[Column]:
        column = event.item.conversation.columns[0]
        return [replace(column, model=event.view.model, four_bit=bool(event.controls["four_bit"]))]

    def apply_controls(self, item: Item, values: dict[str, Any]) -> None:
        super().apply_controls(item, values)
        _set_column(item, four_bit=bool(values["four_bit"]))

    def apply_page_settings(self, event: TabEvent) -> None:
        model = event.address.model or event.view.model
        self.picker.check_allowed(model)
        _set_column(event.item, model=model, four_bit=bool(event.controls["four_bit"]))
        super().apply_page_settings(event)

    def show_item(
        self, event: TabEvent, push_history: bool = False, keep_controls: bool = False, replaced_id: str = ""
    ) -> Updates:
        return super().show_item(event, push_history, keep_controls, replaced_id) | self.refresh(event)

    def draw_after_change(self, event: TabEvent, busy: bool) -> Updates:
        return self.draw(event)

    def draw_during_answer(self, event: TabEvent, has_ended: bool) -> Updates:
        """The selector if other models are loaded than it shows, and the tiles once the pruned tokens are known."""
        shown = self.refresh(event) if event.view.loaded_models != self.picker.list_loaded_models() else {}
        last = event.item.conversation.threads[0][-1:]
        return shown | (self.draw(event) if has_ended and any(v.pruning for each in last for v in each.visuals) else {})

    def draw(self, event: TabEvent) -> Updates:
        thread = event.item.conversation.threads[0]
        return {
            self.tiles: render_tiles_panel(event.visitor, event.view, thread, self.settings, self.engine.device.kind)
        }

    def cure(self, event: TabEvent) -> Updates:
        """Do what a button under a picture in the tile view says."""
        name, value = str(event.data.name).partition(" ")[0], str(event.data.value)
        if name == "whole":
            page, _, key = value.partition(" ")
            return self.message_box.request_draft_change(event.item.id, "whole", key=key, page=int(page) or None)
        changes = {"trim": bool(value)} if name == "trim" else {"budget": value}
        return self.set_controls(event, changes) | self.draw(event)

    def refresh(self, event: TabEvent, **more: Any) -> Updates:
        view = event.view
        view.loaded_models = self.picker.list_loaded_models()
        shown = describe_selector(self.picker, event.visitor, view.model, view.controls["four_bit"])
        return {self.selector: shown | {"model": view.model} | more}

    def choose_model(self, event: TabEvent) -> Updates:
        before, problem, added = event.view.model, "", []
        try:
            if re.match("https?://", model := parse_model_id(str(event.data.model))):
                added = self.picker.add_server(model)
            if len(added) < 2:  # of several, the visitor chooses
                event.view.model = self.picker.choose(event.visitor, added[0] if added else model)
                self._store_model(event)
        except UserError as error:
            problem = str(error)
        following = self.set_controls(event, controls.switch_makers_values(event.controls, before, event.view.model))
        reply = {"request": event.data.request, "problem": problem, "added": added}
        address = self.draw_address(event, revision=event.address.revision)
        return self.refresh(event, reply=reply) | self.draw(event) | following | address

    def _store_model(self, event: TabEvent) -> None:
        """Make the tab's model the one with which the chat opens next time. A message does that too."""
        with suppress(UserError), self.history.change_state(event.item, with_conversation=True):
            thread = event.item.conversation.threads[0]
            # An answer whose request has not been made yet would go to the new model.
            if not event.item.content_lock.locked() or (event.item.is_running and thread[-1].request):
                _set_column(event.item, model=event.view.model)

    def prepare(self, event: TabEvent) -> Iterator[Updates]:
        """Follows every change, and works ahead on the message being written."""
        time.sleep(0 if self.engine.device.has_spare_core else _TILES_FIRST_S)
        status = ""
        try:
            with suppress(UserError), closing(self._work_ahead(event)) as steps:  # the tile view says what is wrong
                for status in steps:
                    yield {self.ready: escape(status)} | self.draw_during_answer(event, has_ended=False)
        except Exception:
            log.exception("Working ahead for %s failed", event.view.model)
        if status != _READY:
            yield {self.ready: ""} | self.draw_during_answer(event, has_ended=False)

    def _work_ahead(self, event: TabEvent) -> Generator[str, None, None]:
        item, conversation, task = event.item, event.item.conversation, event.controls["task"]
        draft = event.view.draft.model_copy(update={"text": ""})
        self.engine.cancel_prefetch(event.visitor.id)
        question = (
            build_question(draft, task, event.visitor, self.settings) if draft.attachments or task else Turn.from_user()
        )
        turns = conversation.build_request(0, len(conversation), question).turns
        options = controls.read_options(event.controls, self.settings)
        request = self.get_shown_columns(event)[0].make_request(turns, options, event.visitor.id)
        # After Stop, only a new file starts the work again.
        if item.is_running or not (question.media if item.stop_requested else request.media):
            return
        if any(isinstance(media, MissingFile) for media in request.media):
            return
        self.picker.check_allowed(request.model)
        steps = self.engine.prefetch(request)
        with closing(steps):
            try:
                while True:
                    yield next(steps).message
            except StopIteration as end:
                if end.value:
                    yield _READY


def _set_column(item: Item, **changes: Any) -> None:
    item.conversation.columns[0] = replace(item.conversation.columns[0], **changes)
