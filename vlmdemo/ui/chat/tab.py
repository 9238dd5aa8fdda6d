"""The Chat tab: a conversation of one column, with the model selector above it and the tile view beside it.

While a message is being written, the tab *prefetches*: it has the engine load the model and process the conversation
and the attached files, so that only the message's text is left to process when it is sent.
"""

import logging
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
from vlmdemo.families.request import Request, Turn
from vlmdemo.media import MissingFile
from vlmdemo.ui.chat.showcase import render_showcase
from vlmdemo.ui.chat.tiles_panel import render_tiles_panel
from vlmdemo.ui.parts.controls import controls
from vlmdemo.ui.parts.controls.budget import create_budget_control
from vlmdemo.ui.parts.message_box.drafts import build_question
from vlmdemo.ui.parts.panel.panel import create_panel
from vlmdemo.ui.parts.selector.selector import build_selector_value, create_selector
from vlmdemo.ui.parts.tabs.conversation_display import ConversationIds
from vlmdemo.ui.parts.tabs.conversation_tab import ConversationTab
from vlmdemo.ui.parts.tabs.event import TabEvent
from vlmdemo.ui.parts.transcript.examples import Example, choose_example_model
from vlmdemo.ui.services import Services
from vlmdemo.ui.visitor import Visitor
from vlmdemo.ui.widgets import Updates, combine_triggers, create_static_html

_WELCOME = "Drop an image, a PDF or a video anywhere on this page, try an example, or"
_PLACEHOLDER = "Ask, or drop or paste a file"
_AUTO_HINT = (
    '<p class="hint">On Auto, answers are greedy, except that a Thinking model takes its maker’s settings. '
    "The length follows the model and the task.</p>"
)
_FOUR_BIT_HINT = "Takes less memory, and may answer less well"
_READY_STATUS = "Ready for your question"
# Where the model uses every core, prefetching waits this long, so that the browser can draw the tile view first.
_PREFETCH_DELAY_S = 0.4

log = logging.getLogger(__name__)


class ChatTab(ConversationTab):
    """The components of the Chat tab, and the handlers of the events that only this tab has."""

    kind = "chat"

    def __init__(self, services: Services, address_field: gr.Textbox) -> None:
        super().__init__(services, address_field)
        with gr.Row(elem_id="workspace"):
            conversation_column = gr.Column(scale=3, min_width=340, elem_id="talking")
            with gr.Column(scale=2, min_width=320, elem_id="seeing"):
                self._add_tile_view()
        with conversation_column:
            self._add_toolbar()
            ids = ConversationIds(transcript="transcript", tasks="tasks", message="message")
            self.add_conversation_components(ids, _WELCOME, _PLACEHOLDER)
        self._add_listeners()

    # Building the tab.

    def _add_toolbar(self) -> None:
        four_bit = self.settings.four_bit
        with gr.Row(elem_id="toolbar"):
            initial_value = build_selector_value(self.picker, Visitor(), self.picker.default_model, four_bit)
            self.selector = create_selector(initial_value)
            self._add_answer_settings()

    def _add_tile_view(self) -> None:
        with gr.Row(elem_id="seeing-head"):
            create_static_html("<h2>What the model sees</h2>")
            self._prefetch_status = create_static_html("", "ready")
        create_static_html(render_showcase(), "showcase")
        self.control_components["budget"] = create_budget_control("auto")
        self.control_components["pruning"] = controls.add_pruning_slider()
        self._tiles_panel = create_panel("", "tiles")

    def _add_answer_settings(self) -> None:
        with gr.Accordion("Answer settings", open=False, elem_id="answer-settings"):
            self.control_components |= controls.add_option_controls()
            self.control_components["four_bit"] = gr.Checkbox(
                self.settings.four_bit, label="4-bit", info=_FOUR_BIT_HINT, elem_id="four-bit"
            )
            with gr.Row(elem_id="answer-presets"):
                create_static_html(_AUTO_HINT)
                self._makers_settings_button = gr.Button("Use the maker’s settings", size="sm")
                self._auto_button = gr.Button("Back to Auto", size="sm")

    def _add_listeners(self) -> None:
        """Connect each of the tab's events to a handler, and have those that change the next request prefetch."""
        components = self.control_components
        # A mere redraw needs only the latest of several quick events, and is pointless if the item is lost.
        redraw_options: dict[str, Any] = {"trigger_mode": "always_last", "ignore_if_lost": True}

        conversation_listeners = self.listen_to_conversation(self.selector, self._tiles_panel)
        self.listen(self._makers_settings_button.click, self._use_makers_settings)
        self.listen(self._auto_button.click, self._reset_to_auto)
        self.listen(self.selector.refresh, self._draw_selector, [self.selector], **redraw_options)
        layout_changed = combine_triggers(
            self.message_box.attachments.input,
            components["budget"].input,
            components["pruning"].input,
            components["trim"].input,
            components["frames"].input,
            components["fields"].blur,  # Fields and the task decide what Auto comes to.
            self.task_buttons.input,
        )
        settings_listeners = [
            self.listen(layout_changed, self._draw_tiles, [self._tiles_panel], **redraw_options),
            self.listen_to_choices(self._tiles_panel, self._tiles_panel.pick, self._apply_suggestion),
            self.listen(self.selector.choose, self.choose_model, trigger_mode="always_last"),
            self.listen(components["four_bit"].input, self._draw_selector, [self.selector], **redraw_options),
        ]

        # Prefetch again after everything that changes the next request.
        self.prefetch_after(components["system"].blur)
        for listener in (*conversation_listeners, *settings_listeners):
            self.prefetch_after(listener.then)

    def prefetch_after(self, trigger: Any) -> None:
        """Start a prefetch whenever this Gradio event fires."""
        self.listen(trigger, self._prefetch, [self._prefetch_status, self.selector], ignore_if_lost=True)

    # Hooks of the base classes.

    def get_default_columns(self) -> list[Column]:
        return [Column(self.picker.default_model, self.settings.four_bit)]

    def get_shown_columns(self, event: TabEvent) -> list[Column]:
        """Return the column with the model and the precision that this page shows, which may not be the stored ones."""
        column = event.item.conversation.columns[0]
        return [replace(column, model=event.tab_state.model, four_bit=bool(event.controls["four_bit"]))]

    def apply_controls(self, item: Item, values: dict[str, Any]) -> None:
        super().apply_controls(item, values)
        _update_column(item, four_bit=bool(values["four_bit"]))

    def apply_page_settings(self, event: TabEvent) -> None:
        # The address has the model that the selector showed as the event left. It is empty until that has been drawn.
        model = event.address.model or event.tab_state.model
        self.picker.check_allowed(model)
        _update_column(event.item, model=model, four_bit=bool(event.controls["four_bit"]))
        super().apply_page_settings(event)

    def prepare_for_example(self, event: TabEvent, example: Example) -> Updates:
        """Switch to the model that the example's card names, if it names one."""
        previous_model = event.item.conversation.columns[0].model
        model = choose_example_model(example, previous_model, self.picker)
        if model is None or model == previous_model:
            return {}
        event.item.state.example_model = (model, previous_model)
        event.tab_state.model = model
        _update_column(event.item, model=model)
        return self._draw_selector(event)

    def start_new_conversation(self, event: TabEvent) -> Updates:
        """Start a chat on the visitor's own model again, if an example switched it and they have chosen none since."""
        if event.item.state.example_model:
            model_of_example, previous_model = event.item.state.example_model
            if event.tab_state.model == model_of_example and self.picker.is_allowed(previous_model):
                event.tab_state.model = previous_model
        return super().start_new_conversation(event)

    def show_item(
        self, event: TabEvent, add_back_step: bool = False, keep_controls: bool = False, replaced_id: str = ""
    ) -> Updates:
        return super().show_item(event, add_back_step, keep_controls, replaced_id) | self._draw_selector(event)

    def draw_after_change(self, event: TabEvent, busy: bool) -> Updates:
        return self._draw_tiles(event)

    def draw_during_answer(self, event: TabEvent, has_ended: bool) -> Updates:
        """Redraw the selector when other models are loaded, and the tiles once it is known which tokens were pruned."""
        updates = self._draw_selector_if_outdated(event)
        thread = event.item.conversation.threads[0]
        if has_ended and thread and any(visual.pruning for visual in thread[-1].visuals):
            updates |= self._draw_tiles(event)
        return updates

    # The answer settings.

    def _use_makers_settings(self, event: TabEvent) -> Updates:
        """Fill in the sampling settings that the model's publisher recommends."""
        return self.set_controls(event, controls.get_makers_values(event.tab_state.model))

    def _reset_to_auto(self, event: TabEvent) -> Updates:
        """Empty the numeric settings, since an empty one means Auto."""
        return self.set_controls(event, dict.fromkeys(controls.NUMBER_CONTROLS, "")) | self._draw_tiles(event)

    # The tile view.

    def _draw_tiles(self, event: TabEvent) -> Updates:
        html = render_tiles_panel(event.visitor, event.tab_state, event.item.conversation, self.settings, self.engine)
        return {self._tiles_panel: html}

    def _apply_suggestion(self, event: TabEvent) -> Updates:
        """Handle a button under a picture in the tile view. It sends a file whole, or sets one of the controls."""
        # The name is "whole", "trim 0", "frames 0" or "budget 0", where 0 is the chat's only column.
        action, _, _column_number = str(event.data.name).partition(" ")
        value = str(event.data.value)
        if action == "whole":
            page_number, _, attachment_key = value.partition(" ")
            page = int(page_number) or None  # A file without pages has the number 0.
            return self.message_box.request_draft_change(event.item.id, "whole", key=attachment_key, page=page)
        changes = {"trim": bool(value)} if action == "trim" else {"frames" if action == "frames" else "budget": value}
        return self.set_controls(event, changes) | self._draw_tiles(event)

    # The model selector.

    def _draw_selector(self, event: TabEvent, **extra_fields: Any) -> Updates:
        tab_state = event.tab_state
        # The time is taken before the model is read. By it, the browser drops a redraw that a choice has overtaken.
        began_at = time.time()
        model = tab_state.model
        tab_state.loaded_models = self.picker.list_loaded_models()
        value = build_selector_value(self.picker, event.visitor, model, tab_state.controls["four_bit"])
        # The browser sends "model" back with each event. The initial value lacks it, so that a stored model wins.
        return {self.selector: value | {"model": model, "began_at": began_at} | extra_fields}

    def _draw_selector_if_outdated(self, event: TabEvent) -> Updates:
        if event.tab_state.loaded_models == self.picker.list_loaded_models():
            return {}
        return self._draw_selector(event)

    def choose_model(self, event: TabEvent) -> Updates:
        """Switch to the model that was picked or typed in the selector. Typing a URL adds that server's models."""
        previous_model = event.tab_state.model
        problem = ""
        added_models = []
        try:
            model = parse_model_id(str(event.data.model))
            if model.startswith(("http://", "https://")):
                added_models = self.picker.add_server(model)
            if len(added_models) == 1:
                model = added_models[0]
            must_choose_again = len(added_models) > 1  # The dialog then lists the server's models.
            if not must_choose_again:
                event.tab_state.model = self.picker.add_typed_model(event.visitor, model)
                self._store_model(event)
        except UserError as error:
            problem = str(error)
        control_changes = controls.find_changes_for_new_maker(event.controls, previous_model, event.tab_state.model)
        control_updates = self.set_controls(event, control_changes)
        # By the number in "request", the script recognizes the reply to its latest choice.
        reply = {"request": event.data.request, "problem": problem, "added": added_models}
        # The transcript is not redrawn here, so the page keeps the revision that it had.
        address_update = self.draw_address(event, revision=event.address.revision)
        return self._draw_selector(event, reply=reply) | self._draw_tiles(event) | control_updates | address_update

    def _store_model(self, event: TabEvent) -> None:
        """Make the tab's model the one with which this chat opens next time. Sending a message does that too."""
        item = event.item
        with suppress(UserError), self.history.change_state(item, with_conversation=True):
            if not _is_answer_about_to_start(item):  # Its request would go to the new model.
                _update_column(item, model=event.tab_state.model)

    # Prefetching.

    def _prefetch(self, event: TabEvent) -> Iterator[Updates]:
        """Prefetch for the message that is being written, and show the progress above the tile view."""
        if not self.engine.device.has_spare_core:
            time.sleep(_PREFETCH_DELAY_S)
        status = ""
        try:
            with closing(self._run_prefetch(event)) as statuses:
                for status in statuses:
                    yield {self._prefetch_status: escape(status)} | self._draw_selector_if_outdated(event)
        except UserError:
            pass  # The tile view already says what is wrong.
        except Exception:
            log.exception("Working ahead for %s failed", event.tab_state.model)
        if status != _READY_STATUS:
            yield {self._prefetch_status: ""} | self._draw_selector_if_outdated(event)

    def _run_prefetch(self, event: TabEvent) -> Generator[str, None, None]:
        """Replace the visitor's prefetch by one for the present draft, and yield its status messages."""
        self.engine.cancel_prefetch(event.visitor.id)
        request = self._build_prefetch_request(event)
        if request is None:
            return
        self.picker.check_allowed(request.model)
        with closing(self.engine.prefetch(request)) as steps:
            try:
                while True:
                    yield next(steps).message
            except StopIteration as end:  # A `for` loop would discard the generator's return value.
                is_ready = end.value
        if is_ready:
            yield _READY_STATUS

    def _build_prefetch_request(self, event: TabEvent) -> Request | None:
        """Return the request that the draft would make without its text, or None if there is nothing to prefetch."""
        item = event.item
        task = event.controls["task"]
        draft = event.tab_state.draft.model_copy(update={"text": ""})
        if task == "when":
            return None  # A search reads frames of its own, which the ordinary ones could push out of the cache.
        if draft.attachments or task:
            question = build_question(draft, task, event.visitor, self.settings)
        else:
            question = Turn.from_user()
        turns = item.conversation.build_request(column=0, turn=len(item.conversation), question=question).turns
        options = controls.read_options(event.controls, self.settings)
        (column,) = self.get_shown_columns(event)
        request = column.make_request(turns, options, event.visitor.id)

        if item.is_running or not request.media:
            return None
        if item.stop_requested and not question.media:  # After Stop, only a new file starts the work again.
            return None
        if any(isinstance(media, MissingFile) for media in request.media):
            return None
        return request


def _is_answer_about_to_start(item: Item) -> bool:
    """Return whether a chat is being changed, and no request has been built yet for its next answer."""
    if not item.content_lock.locked():
        return False
    if not item.is_running:  # The question is still being added.
        return True
    last_exchange = item.conversation.threads[0][-1]
    return last_exchange.request is None


def _update_column(item: Item, model: str | None = None, **changes: Any) -> None:
    """Change some fields of a chat's only column."""
    column = item.conversation.columns[0]
    item.conversation.columns[0] = replace(column.with_model(model or column.model), **changes)
