"""The base class of the tabs that show an item of the history: a chat, a comparison or a batch.

Each event carries the tab's address (see `address.py`), from which `ItemTab` finds the item and makes a `TabEvent` for
the handler. To turn a tab to another item, call `open_item` and then `show_item`. To redraw the same one, call
`catch_up`. Both of those draw with the subclass's `draw_item`.

An item is changed inside one of two contexts, which both save it and raise `Busy` if they cannot get their lock.
`History.change_content` is for its conversation and files, and holds `item.content_lock` for the whole of an answer.
`History.change_state` is for its controls, drafts and name, and can be entered even during an answer. With
`with_conversation`, it also stores the conversation, which holds the columns, and the item's title. A batch is the
exception: its files and columns are changed in `change_state`, because a run holds the content lock until it ends.

An item is lost when a page still shows it but the server no longer has it: it was deleted, has expired, or did not
survive a restart. The tab then goes on with a successor, which is an empty item with the same settings.
"""

import hashlib
import json
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from inspect import isgeneratorfunction
from typing import Any, ClassVar

import gradio as gr

from vlmdemo.chat.column import Column
from vlmdemo.chat.conversation import Conversation
from vlmdemo.chat.history.item import Item, ItemKind, State
from vlmdemo.core.errors import UserError
from vlmdemo.ui.parts.controls.column_editor import apply_edit
from vlmdemo.ui.parts.controls.controls import read_options
from vlmdemo.ui.parts.tabs.address import TabAddress
from vlmdemo.ui.parts.tabs.event import OutOfDate, TabEvent
from vlmdemo.ui.server.gradio_patches import take_turns_within_page
from vlmdemo.ui.server.pages import TabState, get_current_page
from vlmdemo.ui.services import Services
from vlmdemo.ui.visitor import Visitor
from vlmdemo.ui.widgets import InputValues, Updates, add_listener, report_replies, warn

# A handler returns updates or None, or is a generator function that yields updates.
Handler = Callable[[TabEvent], Any]

_ITEM_ID_LENGTH = 24


class ItemTab:
    """A tab that shows one item at a time. One instance serves all visitors, so it holds no visitor's state."""

    kind: ClassVar[ItemKind]

    def __init__(self, services: Services, address_field: gr.Textbox) -> None:
        self.settings = services.settings
        self.engine = services.engine
        self.picker = services.picker
        self.history = services.history
        self.visitors = services.visitors
        self.uploads = services.uploads
        self.address_field = address_field
        self.control_components: dict[str, Any] = {}  # by the names under which the item's state stores their values
        self.inputs: set[Any] = {address_field}  # the components whose values an event sends by default
        self.outputs: set[Any] = {address_field}  # the components that an event may update by default

    # Hooks for subclasses.

    def draw_item(self, event: TabEvent) -> Updates:
        """Draw all of the tab but its controls and its address."""
        raise NotImplementedError

    def get_default_columns(self) -> list[Column]:
        """Return the columns that a new item starts with."""
        return self.picker.default_pair

    def get_shown_columns(self, event: TabEvent) -> list[Column]:
        """Return the columns as this page knows them, which may differ from those of the item."""
        return event.item.conversation.columns

    def lock_item(self, item: Item) -> AbstractContextManager[None]:
        """Return the context in which the item's columns and content may be changed, and which stores them."""
        return self.history.change_content(item)

    def sync_tab_state(self, event: TabEvent) -> None:
        """Copy into `event.tab_state` what the event brings besides the controls, before the handler runs."""

    def apply_controls(self, item: Item, controls: dict[str, Any]) -> None:
        """Put the controls' values into the conversation, so that a saved file has them."""
        with suppress(UserError):  # a control that is half typed must not stand in the way of Export
            item.conversation.shared = read_options(controls, self.settings)

    # Creating and opening items.

    def create_item(self, visitor: Visitor, settings_from: TabEvent | None = None) -> Item:
        """Add an empty item to the history, with the default settings or with those that an event's tab shows."""
        columns = self.get_shown_columns(settings_from) if settings_from else self.get_default_columns()
        item = Item(self.kind, visitor.owner, Conversation(columns))
        if settings_from:
            item.state.controls = settings_from.controls
            item.state.round.blind = settings_from.item.state.round.blind  # the Compare tab's Blind switch
        return self.history.add(item)

    def replace_lost_item(self, visitor: Visitor, address: TabAddress) -> Item:
        """Return the successor of the lost item that an address names, and create it if need be."""
        # The id derives from the lost one, so that several events that find the item gone get the same successor.
        lost_identity = json.dumps([visitor.owner, address.id])
        successor_id = hashlib.sha256(lost_identity.encode()).hexdigest()[:_ITEM_ID_LENGTH]
        successor = self.history.get(successor_id, visitor.owner)
        if successor:
            return successor
        controls = {name: value for name, value in address.controls.items() if name in self.control_components}
        state = State(controls=controls)
        state.round.blind = address.blind
        conversation = Conversation(address.columns or self.get_default_columns())
        return self.history.add(Item(self.kind, visitor.owner, conversation, state, id=successor_id))

    def open_item(self, visitor: Visitor, token: str, item: Item) -> TabEvent:
        """Record that the current page's tab now shows this item, and return an event to pass to `show_item`."""
        event = TabEvent(
            visitor=visitor, address=TabAddress(token=token), item=item, tab_state=self._make_tab_state(item)
        )
        event.page.tabs[self.kind] = event.tab_state
        if not item.content_lock.locked():  # an answer under way must keep its options
            self.apply_controls(item, event.controls)
        return event

    def move_to_new_item(self, event: TabEvent) -> None:
        """Open an empty item with the same settings, and make the event refer to it from here on."""
        item = self.create_item(event.visitor, settings_from=event)
        opened = self.open_item(event.visitor, event.address.token, item)
        event.item = opened.item
        event.tab_state = opened.tab_state
        event.sent_controls = {}

    def _make_tab_state(self, item: Item, address: TabAddress | None = None) -> TabState:
        """Return the state of a tab that shows an item. Settings in the address win over the stored ones."""
        column = item.conversation.columns[0]
        model = column.model
        values = {"four_bit": column.four_bit} | item.state.controls  # only the Chat tab has a control for 4-bit
        if address:
            model = address.model or model
            values |= address.controls
        controls = {name: values.get(name, component.value) for name, component in self.control_components.items()}
        return TabState(item.id, controls, model)

    # Drawing.

    def show_item(
        self, event: TabEvent, add_back_step: bool = False, keep_controls: bool = False, replaced_id: str = ""
    ) -> Updates:
        """Draw all of the tab for an item that was just opened.

        `add_back_step` adds an entry to the browser's history, so that Back returns to the previous item.
        `keep_controls` leaves the controls alone, so that what the visitor set while the page was loading stays.
        `replaced_id` names the lost item that this one succeeds, whose draft the browser then carries over.
        """
        event.tab_state.is_drawn = True
        event.tab_state.replaces = replaced_id
        updates: Updates = {}
        if not keep_controls:
            controls = event.controls
            updates = {component: controls[name] for name, component in self.control_components.items()}
        drafts = [draft.model_dump() for draft in event.item.state.drafts.values()]
        updates |= self.draw_item(event)
        updates |= self.draw_address(event, push=add_back_step, drafts=drafts)
        return updates

    def catch_up(self, event: TabEvent) -> Updates:
        """Draw the item as it is now, and leave the tab's own controls and draft alone."""
        event.tab_state.is_drawn = True
        return self.draw_item(event) | self.draw_address(event)

    def draw_address(self, event: TabEvent, **extra_fields: Any) -> Updates:
        """Draw the tab's address. `TabAddress` reads some of its fields, and place.js and drafts.js read others.

        `extra_fields` are added to it, and replace any of the same name.
        """
        item = event.item
        address = {
            "kind": self.kind,
            "id": item.id,
            "revision": item.state.revision,
            "replaces": event.tab_state.replaces,
            "listed": item.is_listed,
            "token": event.address.token,
            "visitor": event.visitor.id,
            "page": event.page.id,
            "login": event.page.username,
            "is_on_disk": self.history.store is not None,  # true of the history, even if this item is not stored yet
            "is_blank": len(item.conversation) == 0 and not item.files,
            "columns": [asdict(column) for column in self.get_shown_columns(event)],
            "controls": event.tab_state.controls,
            "blind": item.state.round.blind,
        }
        return {self.address_field: json.dumps(address | extra_fields)}

    # Changing the item.

    @contextmanager
    def lock_for_change(self, event: TabEvent) -> Iterator[None]:
        """Let the block change the item, or raise `OutOfDate` if the page has missed a change by someone else."""
        with self.lock_item(event.item):
            if event.is_out_of_date:
                raise OutOfDate(self.kind)
            yield

    def set_controls(self, event: TabEvent, changes: dict[str, Any]) -> Updates:
        """Store new values for some controls, and draw them."""
        event.tab_state.controls = event.tab_state.controls | changes
        event.sent_controls |= changes
        item = event.item
        # Storing fails while another server process has locked the item. The tab then still holds the values, and
        # sends them with each request.
        with suppress(UserError), self.history.change_state(item):
            item.state.controls = item.state.controls | changes
            # An answer that is starting or running must keep the options that were sent with its question.
            if not item.content_lock.locked():
                stored_controls = self._make_tab_state(item).controls  # with the default of each that was never stored
                self.apply_controls(item, stored_controls)
        return {self.control_components[name]: value for name, value in changes.items()}

    def store_controls_on_input(self) -> None:
        """Store each control when the visitor uses it, so that a tab never stores a value that it merely shows."""

        def store_control(name: str, event: TabEvent) -> Updates:
            self.set_controls(event, {name: event.controls[name]})
            # The item is not redrawn, so the address keeps the revision that the page shows.
            return self.draw_address(event, revision=event.address.revision)

        for name, component in self.control_components.items():
            if isinstance(component, gr.Textbox):
                # By these classes, browser_storage.js keeps what is typed while the server is out of reach.
                component.elem_classes = ["typed-control", f"control-{self.kind}-{name}"]
            self.listen(
                component.input,  # not `change`, which also fires for an update from the server
                partial(store_control, name),
                outputs=(),
                ignore_if_lost=True,
                inputs={self.address_field, component},
                trigger_mode="always_last",
            )

    def store_columns_on_input(self, editor: gr.HTML) -> None:
        """Store a column's setting while it is still being typed, with neither a redraw nor a warning."""

        def store_setting(event: TabEvent) -> Updates:
            if not event.page.admit_change(editor.elem_id, event.data):
                return {}
            no_column_counts = range(0)  # only adding, removing and sweeping use this, and no text box asks for those
            try:
                with self.lock_for_change(event):
                    apply_edit(event.item.conversation, str(event.data.name), str(event.data.value), no_column_counts)
                    event.item.record_change(event.page.id)
                    return self.draw_address(event)
            except UserError:
                return {}

        self.listen(editor.typed, store_setting, outputs=(), ignore_if_lost=True, inputs={self.address_field})

    # Dispatching events.

    def listen(
        self,
        trigger: Any,
        handler: Handler,
        outputs: Iterable[Any] | None = None,
        ignore_if_lost: bool = False,
        starts_new_item: bool = False,
        **options: Any,
    ) -> Any:
        """Have `handler` answer a trigger's events, and return Gradio's listener. `options` are Gradio's.

        Of the handler's updates, only those for `outputs` and the address are sent. The default is `self.outputs`.

        If the event's item is lost, the first of these that applies happens:

        - With `ignore_if_lost`, the event is dropped.
        - With `outputs`, even empty ones, the visitor only gets a warning, since the event cannot redraw the whole tab.
        - With `starts_new_item`, which is for a New button, the tab shows the successor and the handler is skipped.
        - Otherwise the tab shows the successor. The handler runs on it only if the lost item was blank.
        """
        components = self.outputs if outputs is None else {self.address_field, *outputs}
        can_recover = outputs is None and not ignore_if_lost

        # Gradio reads the annotations of these two functions to learn that they take the event's data.
        def stream_updates(values: InputValues, data: gr.EventData) -> Iterator[Updates]:
            stream = self.handle_event(handler, values, data, can_recover, starts_new_item, ignore_if_lost)
            with closing(stream):
                for updates in stream:
                    allowed = {component: value for component, value in updates.items() if component in components}
                    # Gradio takes a dict as updates by component only if it is not empty.
                    yield allowed or {self.address_field: gr.skip()}

        def return_updates(values: InputValues, data: gr.EventData) -> Updates:
            merged: Updates = {}
            for updates in stream_updates(values, data):
                merged |= updates
            return merged

        respond = stream_updates if isgeneratorfunction(handler) else return_updates
        options = {
            "trigger_mode": "multiple",
            "inputs": self.inputs,
            "js": "(...values) => Place.stamp(values)",
        } | options
        return add_listener(trigger, respond, outputs=components, **options)

    def listen_in_turn(self, trigger: Any, handler: Handler, **options: Any) -> Any:
        """Add a listener as `listen` does. A page's events take turns in these, so an older redraw is never last."""
        return self.listen(trigger, handler, **take_turns_within_page(self.kind), **options)

    def listen_to_choices(self, widget: gr.HTML, trigger: Any, handler: Handler, **options: Any) -> Any:
        """Have `handler` answer the use of the controls that a widget has drawn, and return Gradio's listener."""

        def handle_unless_overtaken(event: TabEvent) -> Updates:
            return handler(event) if event.page.admit_change(widget.elem_id, event.data) else {}

        listener = self.listen_in_turn(trigger, handle_unless_overtaken, **options)
        report_replies(listener, widget)
        return listener

    def handle_event(
        self,
        handler: Handler,
        values: InputValues,
        data: Any,
        can_recover: bool = True,
        starts_new_item: bool = False,
        ignore_if_lost: bool = False,
    ) -> Generator[Updates, None, None]:
        """Run a handler for one event and yield its updates. A `UserError` becomes a warning.

        The updates are empty once the tab has turned to another item. `can_recover` says whether a lost item is
        replaced by its successor. `listen` explains the other flags.
        """
        event = None
        recovery_updates: Updates = {}  # these show a successor, and are sent with the handler's first updates
        try:
            event = self.parse_event(values)
            if event is None and can_recover:
                event, recovery_updates = self._recover_from_lost_item(values, starts_new_item)
            elif event is None and not ignore_if_lost:
                raise UserError(f"This {self.kind} was deleted, has expired or is another login's.")
            if event is None:
                yield recovery_updates
                return

            event.data = data
            event.input_values = values
            self.sync_tab_state(event)
            with closing(_run_as_generator(handler, event)) as stream:
                for updates in stream:
                    yield (recovery_updates | updates) if event.is_item_shown else {}
                    recovery_updates = {}
        except UserError as error:
            warn(error)
            if isinstance(error, OutOfDate) and event and event.is_item_shown:
                recovery_updates = recovery_updates | self.catch_up(event)
            yield recovery_updates

    def parse_event(self, values: InputValues) -> TabEvent | None:
        """Return the event that these input values describe, or None if its item is lost."""
        address = TabAddress.parse(values[self.address_field])
        visitor = self.visitors.get_current(address.token)
        item = self.history.get(address.id, visitor.owner) if address.id else None
        if item is None or item.kind != self.kind:
            return None

        page = get_current_page()
        tab_state = page.tabs.get(self.kind)
        if tab_state is None:  # this process has not met the page yet
            tab_state = self._make_tab_state(item, address)
            page.tabs.setdefault(self.kind, tab_state)
        elif tab_state.item_id != item.id:
            # The event is a late one, for an item that the tab showed before. Its state is not kept in `page.tabs`, so
            # `is_item_shown` is false and its updates are dropped.
            tab_state = self._make_tab_state(item, address)
        sent_controls = self._read_controls(values)
        tab_state.controls = tab_state.controls | sent_controls
        return TabEvent(visitor=visitor, address=address, item=item, tab_state=tab_state, sent_controls=sent_controls)

    def _recover_from_lost_item(self, values: InputValues, starts_new_item: bool) -> tuple[TabEvent | None, Updates]:
        """Open the successor of a lost item. Return the event for the handler, and the updates that show the item.

        The event is None if the handler must not run: it would start another item, or act on content that is gone.
        """
        address = TabAddress.parse(values[self.address_field])
        visitor = self.visitors.get_current(address.token)
        if not address.id:
            raise UserError("The page is still loading. Try again.")
        if address.visitor != visitor.id:
            raise UserError(f"This {self.kind} is another login's. Reload the page.")

        successor = self.replace_lost_item(visitor, address)
        event = self.open_item(visitor, address.token, successor)
        self.set_controls(event, self._read_controls(values))
        event.address = address.model_copy(update={"id": successor.id, "revision": successor.state.revision})
        updates = self.show_item(event, replaced_id=address.id)
        if starts_new_item:
            return None, updates
        if address.is_blank:  # the visitor has lost nothing
            return event, updates
        warn(f"That {self.kind} was deleted or has expired, so this is a new one with the same settings.")
        return None, updates

    def _read_controls(self, values: InputValues) -> dict[str, Any]:
        """Return the values of the controls that came with an event, by name."""
        return {name: values[component] for name, component in self.control_components.items() if component in values}


def _run_as_generator(handler: Handler, event: TabEvent) -> Generator[Updates, None, None]:
    """Yield a handler's updates, whether it yields or returns them."""
    if isgeneratorfunction(handler):
        yield from handler(event)
    else:
        yield handler(event) or {}
