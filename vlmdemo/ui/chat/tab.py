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
from vlmdemo.engine.checkpoints.resolve import without_address
from vlmdemo.families.request import Turn
from vlmdemo.media import MissingFile
from vlmdemo.ui.chat.showcase import showcase
from vlmdemo.ui.chat.tiles_panel import tiles_panel
from vlmdemo.ui.parts.controls import controls
from vlmdemo.ui.parts.message_box.drafts import read_draft
from vlmdemo.ui.parts.tabs.conversation_tab import ConversationTab
from vlmdemo.ui.parts.tabs.item_tab import Call, Services
from vlmdemo.ui.visitor import Visitor
from vlmdemo.ui.widgets import Values, any_of, fixed, panel, widget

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
            self.selector = widget("selector", self.picker.view(Visitor(), self.picker.default, four_bit))
            self.fields["four_bit"] = gr.Checkbox(four_bit, label="4-bit", container=False, elem_id="four-bit")
        with gr.Row(elem_id="workspace"):
            talking = gr.Column(scale=3, min_width=340, elem_id="talking")
            with gr.Column(scale=2, min_width=320, elem_id="seeing"):
                with gr.Row(elem_id="seeing-head"):
                    fixed("<h2>What the model sees</h2>")
                    self.ready = fixed("", "ready")
                fixed(showcase(), "showcase")
                self.fields["budget"] = widget("budget", "auto")
                info = "The share of a video's tokens to drop: those that change least from frame to frame"
                self.fields["pruning"] = gr.Slider(0, 0.95, 0, step=0.05, label="Pruning", info=info, elem_id="pruning")
                self.tiles = panel("", "tiles")
        with talking:
            self.add_conversation(("transcript", "tasks", "message"), _WELCOME, "Ask, or drop or paste a file")
            with gr.Accordion("Answer settings", open=False, elem_id="answer-settings"):
                self.fields |= controls.option_fields()
                with gr.Row(elem_id="answer-presets"):
                    fixed(_AUTO)
                    makers, auto = (
                        gr.Button("Use the maker’s settings", size="sm"),
                        gr.Button("Back to Auto", size="sm"),
                    )

        changes, fields = self.wire(self.selector, self.tiles), self.fields
        latest: dict[str, Any] = {"trigger_mode": "always_last", "quiet": True}
        self.listen(makers.click, lambda call: self.set_controls(call, controls.makers_state(call.view.model)))
        self.listen(auto.click, lambda call: self.set_controls(call, dict.fromkeys(controls.FIELDS, "")))
        self.listen(self.selector.refresh, self.refresh, [self.selector], **latest)
        cutting = [self.message.attachments.input, *(fields[name].input for name in ("budget", "pruning", "trim"))]
        changes += [
            self.listen(any_of(*cutting), self.draw, [self.tiles], **latest),
            self.listen(self.tiles.pick, self.cure),
            self.listen(self.selector.choose, self.choose, trigger_mode="always_last"),
            self.listen(fields["four_bit"].input, self.refresh, [self.selector], **latest),
        ]
        for event in (fields["system"].blur, self.task.input, *(change.then for change in changes)):
            self.prepare_after(event)

    def prepare_after(self, event: Any) -> None:
        self.listen(event, self.prepare, [self.ready, self.selector], quiet=True)

    def first_columns(self) -> list[Column]:
        return [Column(self.picker.default, self.settings.four_bit)]

    def shown_columns(self, call: Call) -> list[Column]:
        column = call.item.conversation.columns[0]
        return [replace(column, model=call.view.model, four_bit=bool(call.controls["four_bit"]))]

    def apply_controls(self, item: Item, values: dict[str, Any]) -> None:
        super().apply_controls(item, values)
        _set_column(item, four_bit=bool(values["four_bit"]))

    def use_own_settings(self, call: Call) -> None:
        model = call.address.model or call.view.model
        self.picker.check(model)
        _set_column(call.item, model=model, four_bit=bool(call.controls["four_bit"]))
        super().use_own_settings(call)

    def show(self, call: Call, push: bool = False, untouched: bool = False, replaces: str = "") -> Values:
        return super().show(call, push, untouched, replaces) | self.refresh(call)

    def beside(self, call: Call, busy: bool) -> Values:
        return self.draw(call)

    def meanwhile(self, call: Call, ended: bool) -> Values:
        """The selector if other models are loaded than it shows, and the tiles once the pruned tokens are known."""
        shown = self.refresh(call) if call.view.loaded_models != self.picker.loaded() else {}
        last = call.item.conversation.threads[0][-1:]
        return shown | (self.draw(call) if ended and any(v.pruning for each in last for v in each.visuals) else {})

    def draw(self, call: Call) -> Values:
        thread = call.item.conversation.threads[0]
        return {self.tiles: tiles_panel(call.visitor, call.view, thread, self.settings, self.engine.device.kind)}

    def cure(self, call: Call) -> Values:
        """Do what a button under a picture in the tile view says."""
        name, value = str(call.data.name).partition(" ")[0], str(call.data.value)
        if name == "whole":
            page, _, key = value.partition(" ")
            return self.message.request(call.item.id, "whole", key=key, page=int(page) or None)
        changes = {"trim": bool(value)} if name == "trim" else {"budget": value}
        return self.set_controls(call, changes) | self.draw(call)

    def refresh(self, call: Call, **more: Any) -> Values:
        view = call.view
        view.loaded_models = self.picker.loaded()
        shown = self.picker.view(call.visitor, view.model, view.controls["four_bit"])
        return {self.selector: shown | {"model": view.model} | more}

    def choose(self, call: Call) -> Values:
        before, problem, added = call.view.model, "", []
        try:
            if re.match("https?://", model := without_address(str(call.data.model))):
                added = self.picker.add_server(model)
            if len(added) < 2:  # of several, the visitor chooses
                call.view.model = self.picker.choose(call.visitor, added[0] if added else model)
                self._store_model(call)
        except UserError as error:
            problem = str(error)
        following = self.set_controls(call, controls.state_for_next_model(call.controls, before, call.view.model))
        reply = {"request": call.data.request, "problem": problem, "added": added}
        address = self.addressed(call, revision=call.address.revision)
        return self.refresh(call, reply=reply) | self.draw(call) | following | address

    def _store_model(self, call: Call) -> None:
        """Make the tab's model the one with which the chat opens next time. A message does that too."""
        with suppress(UserError), self.history.noting(call.item, whole=True):
            thread = call.item.conversation.threads[0]
            # An answer whose request has not been made yet would go to the new model.
            if not call.item.busy.locked() or (call.item.is_running and thread[-1].request):
                _set_column(call.item, model=call.view.model)

    def prepare(self, call: Call) -> Iterator[Values]:
        """Follows every change, and works ahead on the message being written."""
        time.sleep(0 if self.engine.device.has_spare_core else _TILES_FIRST_S)
        status = ""
        try:
            with suppress(UserError), closing(self._work_ahead(call)) as steps:  # the tile view says what is wrong
                for status in steps:
                    yield {self.ready: escape(status)} | self.meanwhile(call, ended=False)
        except Exception:
            log.exception("Working ahead for %s failed", call.view.model)
        if status != _READY:
            yield {self.ready: ""} | self.meanwhile(call, ended=False)

    def _work_ahead(self, call: Call) -> Generator[str, None, None]:
        item, conversation, task = call.item, call.item.conversation, call.controls["task"]
        draft = call.view.draft.model_copy(update={"text": ""})
        self.engine.drop_prepared(call.visitor.id)
        question = read_draft(draft, task, call.visitor, self.settings) if draft.attachments or task else Turn("user")
        turns = conversation.request(0, len(conversation), question).turns
        options = controls.options_of(call.controls, self.settings)
        request = self.shown_columns(call)[0].request(turns, options, call.visitor.id)
        # After Stop, only a new file starts the work again.
        if item.is_running or not (question.media if item.stop_asked else request.media):
            return
        if any(isinstance(media, MissingFile) for media in request.media):
            return
        self.picker.check(request.model)
        steps = self.engine.prepare(request)
        with closing(steps):
            try:
                while True:
                    yield next(steps).message
            except StopIteration as end:
                if end.value:
                    yield _READY


def _set_column(item: Item, **changes: Any) -> None:
    item.conversation.columns[0] = replace(item.conversation.columns[0], **changes)
