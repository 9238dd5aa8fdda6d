"""The Chat tab: a conversation of one column, with the model selector and the tile view."""

import logging
import re
import time
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from html import escape
from typing import Any
from weakref import WeakKeyDictionary

import gradio as gr

from vlmdemo.chat.column import Column
from vlmdemo.checkpoints.resolve import without_address
from vlmdemo.errors import UserError
from vlmdemo.history.item import Item
from vlmdemo.request import Turn
from vlmdemo.ui.chat.showcase import showcase
from vlmdemo.ui.chat.tiles_panel import tiles_panel
from vlmdemo.ui.parts import controls
from vlmdemo.ui.parts.conversation_tab import ConversationTab
from vlmdemo.ui.parts.draft import Draft
from vlmdemo.ui.parts.item_tab import Call, Services
from vlmdemo.ui.parts.viewers import key_of
from vlmdemo.ui.parts.visitor import Visitor
from vlmdemo.ui.parts.widgets import Values, any_of, fixed, panel, widget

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
        four_bit, self._shown_loaded = self.settings.four_bit, WeakKeyDictionary[Item, object]()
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
        self.listen(makers.click, lambda call: self.set_controls(call.item, controls.makers_state(_model(call.item))))
        self.listen(auto.click, lambda call: self.set_controls(call.item, dict.fromkeys(controls.FIELDS, "")))
        self.listen(self.selector.refresh, self.refresh, [self.selector], **latest)
        cutting = [
            self.message.attached.change,
            *(fields[name].input for name in ("pages", "budget", "pruning", "trim")),
        ]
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

    def remember(self, item: Item, values: Values) -> None:
        super().remember(item, values)
        _set_column(item, four_bit=bool(item.state["four_bit"]))

    def show(self, call: Call, push: bool = False, untouched: bool = False) -> Values:
        item = call.item
        _set_column(item, four_bit=item.state.setdefault("four_bit", item.conversation.columns[0].four_bit))
        return super().show(call, push, untouched) | ({} if untouched else self.refresh(call))

    def beside(self, call: Call, busy: bool) -> Values:
        return self.draw(call)

    def meanwhile(self, call: Call, ended: bool) -> Values:
        """The selector if other models are loaded than it shows, and the tiles once the pruned tokens are known."""
        shown = self.refresh(call) if self._shown_loaded.get(call.item) != self.picker.loaded() else {}
        last = call.item.conversation.threads[0][-1:]
        return shown | (self.draw(call) if ended and any(v.pruning for each in last for v in each.visuals) else {})

    def draw(self, call: Call) -> Values:
        return {self.tiles: tiles_panel(call.visitor, call.item, self.settings, self.engine.device.kind)}

    def cure(self, call: Call) -> Values:
        """A button under a picture in the tile view."""
        item, name, value = call.item, str(call.data.name).partition(" ")[0], str(call.data.value)
        if name != "whole":
            changes = {"trim": bool(value)} if name == "trim" else {"budget": value}
            return self.set_controls(item, changes) | self.draw(call)
        draft = Draft.of(item)
        for media in call.visitor.opened():
            draft = draft.without_region(media) if key_of(media) == value else draft
        draft.store(item)
        self.history.save_controls(item)
        return self.message.attachments(call.visitor, draft) | self.draw(call)

    def refresh(self, call: Call, **more: Any) -> Values:
        self._shown_loaded[call.item] = self.picker.loaded()
        return {self.selector: self.picker.view(call.visitor, _model(call.item), call.item.state["four_bit"]) | more}

    def choose(self, call: Call) -> Values:
        item, before, problem, added = call.item, _model(call.item), "", []
        try:
            if re.match("https?://", model := without_address(str(call.data.model))):
                added = self.picker.add_server(model)
            if len(added) < 2:  # of several, the visitor chooses
                _set_column(item, model=self.picker.choose(call.visitor, added[0] if added else model))
                self.save(item, used=False)
        except UserError as error:
            problem = str(error)
        following = self.set_controls(item, controls.state_for_next_model(item.state, before, _model(item)))
        return (
            self.refresh(call, reply={"request": call.data.request, "problem": problem, "added": added})
            | self.draw(call)
            | following
        )

    def prepare(self, call: Call) -> Iterator[Values]:
        """Follows every change, and works ahead on the message being written."""
        time.sleep(0 if self.engine.device.has_spare_core else _TILES_FIRST_S)
        status = ""
        try:
            with suppress(UserError), closing(self._work_ahead(call)) as steps:  # the tile view says what is wrong
                for status in steps:
                    yield {self.ready: escape(status)} | self.meanwhile(call, ended=False)
        except Exception:
            log.exception("Working ahead for %s failed", _model(call.item))
        if status != _READY:
            yield {self.ready: ""} | self.meanwhile(call, ended=False)

    def _work_ahead(self, call: Call) -> Generator[str, None, None]:
        item, conversation, draft = call.item, call.item.conversation, Draft.of(call.item)._replace(text="")
        self.engine.drop_prepared(call.visitor.id)
        question = self.question_of(call, draft) if draft.files or draft.task else Turn("user")
        request = conversation.request(0, len(conversation), question)
        # After Stop, only a new file starts the work again.
        if item.busy.locked() or not (question.media if item.stop_asked else request.media):
            return
        self.picker.check(request.model)
        options = controls.options_of(item.state, self.settings)
        steps = self.engine.prepare(replace(request, options=options, visitor=call.visitor.id))
        with closing(steps):
            try:
                while True:
                    yield next(steps).message
            except StopIteration as end:
                if end.value:
                    yield _READY


def _model(item: Item) -> str:
    return item.conversation.columns[0].model


def _set_column(item: Item, **changes: Any) -> None:
    item.conversation.columns[0] = replace(item.conversation.columns[0], **changes)
