"""A tab that shows one item of the history. The browser holds its address, and sends that with every event."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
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
from vlmdemo.ui.server.pages import TabView, get_current_page
from vlmdemo.ui.services import Services
from vlmdemo.ui.visitor import Visitor
from vlmdemo.ui.widgets import Updates, add_listener, warn


class ItemTab:
    kind: ClassVar[ItemKind]

    def __init__(self, services: Services, address: gr.Textbox) -> None:
        self.address, self.visitors, self.uploads = address, services.visitors, services.uploads
        self.settings, self.engine = services.settings, services.engine
        self.picker, self.history = services.picker, services.history
        self.control_components: dict[str, Any] = {}  # the controls, by their names in the item's state
        self.inputs: set[Any] = {address}
        self.outputs: set[Any] = {address}

    # What a tab may add to.

    def get_default_columns(self) -> list[Column]:
        return self.picker.default_pair

    def get_shown_columns(self, event: TabEvent) -> list[Column]:
        """Return the columns as the page knows them."""
        return event.item.conversation.columns

    def draw_item(self, event: TabEvent) -> Updates:
        """Draw all of the tab but its controls."""
        raise NotImplementedError

    def lock_item(self, item: Item) -> AbstractContextManager[None]:
        """Return the context in which the item's columns and content may be changed."""
        return self.history.change_content(item)

    def sync_view(self, event: TabEvent) -> None:
        """Take in what an event says of the tab besides its controls."""

    def apply_controls(self, item: Item, controls: dict[str, Any]) -> None:
        """Put the controls' values into the conversation, so that Save has them."""
        with suppress(UserError):  # a control that is half typed must not stand in the way of Save
            item.conversation.shared = read_options(controls, self.settings)

    # Showing an item.

    def create_item(self, visitor: Visitor, like: TabEvent | None = None) -> Item:
        """Start an empty item, with the columns and controls that the tab of `like` shows."""
        item = Item(
            self.kind, visitor.owner, Conversation(self.get_shown_columns(like) if like else self.get_default_columns())
        )
        if like:
            item.state.controls = like.controls
            item.state.round.blind = like.item.state.round.blind
        return self.history.add(item)

    def move_to_new_item(self, event: TabEvent) -> None:
        """Turn the tab, and the rest of this event, to an empty item with the same settings."""
        new = self.open_item(event.visitor, event.address.token, self.create_item(event.visitor, like=event))
        event.item, event.view, event.sent_controls = new.item, new.view, {}

    def replace_lost_item(self, visitor: Visitor, address: TabAddress) -> Item:
        """Start an empty item with the settings of one that was deleted, expired or lost in a restart."""
        # Each of several events that find the item gone comes to the same successor.
        id = hashlib.sha256(json.dumps([visitor.owner, address.id]).encode()).hexdigest()[:24]
        if successor := self.history.get(id, visitor.owner):
            return successor
        state = State(
            controls={name: value for name, value in address.controls.items() if name in self.control_components}
        )
        state.round.blind = address.blind
        conversation = Conversation(address.columns or self.get_default_columns())
        return self.history.add(Item(self.kind, visitor.owner, conversation, state, id=id))

    def open_item(self, visitor: Visitor, token: str, item: Item) -> TabEvent:
        """Make this the item that the tab shows on the current page."""
        event = TabEvent(visitor, TabAddress(token=token), item, self._make_view(item))
        event.page.tabs[self.kind] = event.view
        if not item.content_lock.locked():
            self.apply_controls(item, event.controls)
        return event

    def show_item(
        self, event: TabEvent, push_history: bool = False, keep_controls: bool = False, replaced_id: str = ""
    ) -> Updates:
        """Draw all of the tab for an item that was just opened.

        `push` makes it a step for Back. An `untouched` page keeps what was set in it as it loaded.
        The browser carries over its draft of the item that this one `replaces`.
        """
        event.view.is_drawn, event.view.replaces = True, replaced_id
        controls = (
            {} if keep_controls else {field: event.controls[name] for name, field in self.control_components.items()}
        )
        drafts = [draft.model_dump() for draft in event.item.state.drafts.values()]
        return controls | self.draw_item(event) | self.draw_address(event, push=push_history, drafts=drafts)

    def catch_up(self, event: TabEvent) -> Updates:
        """Draw the item as it is now, and leave the tab's own settings and draft alone."""
        event.view.is_drawn = True
        return self.draw_item(event) | self.draw_address(event)

    def draw_address(self, event: TabEvent, **more: Any) -> Updates:
        """Return the update of the tab's address, which `TabAddress` reads when it comes back."""
        item = event.item
        address = {
            "kind": self.kind,
            "id": item.id,
            "revision": item.state.revision,
            "replaces": event.view.replaces,
            "listed": bool(item.updated),
            "token": event.address.token,
            "visitor": event.visitor.id,
            "page": event.page.id,
            "login": event.page.username,
            "is_on_disk": self.history.store is not None,
            "is_blank": not (len(item.conversation) or item.files),
            "columns": [dataclasses.asdict(column) for column in self.get_shown_columns(event)],
            "controls": event.view.controls,
            "blind": item.state.round.blind,
        }
        return {self.address: json.dumps(address | more)}

    # Changing it.

    @contextmanager
    def lock_for_change(self, event: TabEvent) -> Iterator[None]:
        """Let the block change the item, unless the page has missed a change by someone else."""
        with self.lock_item(event.item):
            if event.is_out_of_date:
                raise OutOfDate(self.kind)
            yield

    def set_controls(self, event: TabEvent, changes: dict[str, Any]) -> Updates:
        """Change some controls on the page, and store them."""
        event.view.controls = event.view.controls | changes
        event.sent_controls |= changes
        item = event.item
        # While another server has the item, the tab still holds the values, and sends them with each request.
        with suppress(UserError), self.history.change_state(item):
            item.state.controls = item.state.controls | changes
            if not item.is_running:  # the columns of one round all get the same
                self.apply_controls(item, self._make_view(item).controls)
        return {self.control_components[name]: value for name, value in changes.items()}

    # Events.

    def store_controls_on_input(self) -> None:
        """Store each control when it is used, so that a tab never stores a value that it merely shows."""

        def remember(name: str, event: TabEvent) -> Updates:
            self.set_controls(event, {name: event.controls[name]})
            return self.draw_address(event, revision=event.address.revision)

        # Never on `change`, which also fires for an update from the server.
        for name, field in self.control_components.items():
            if isinstance(field, gr.Textbox):  # for the browser, which keeps what is typed while the server is away
                field.elem_classes = ["typed-control", f"control-{self.kind}-{name}"]
            inputs = {self.address, field}
            self.listen(
                field.input, partial(remember, name), (), ignore_if_lost=True, inputs=inputs, trigger_mode="always_last"
            )

    def store_columns_on_input(self, editor: gr.HTML) -> None:
        """Store a column's value that is still being typed, with neither a redraw nor a complaint."""

        def remember(event: TabEvent) -> Updates:
            with suppress(UserError), self.lock_for_change(event):
                apply_edit(event.item.conversation, str(event.data.name), str(event.data.value), range(0))
                event.item.record_change(event.page.id)
                return self.draw_address(event)
            return {}

        self.listen(editor.typed, remember, (), ignore_if_lost=True, inputs={self.address})

    def listen(
        self,
        trigger: Any,
        handler: Callable[[TabEvent], Any],
        outputs: Iterable[Any] | None = None,
        ignore_if_lost: bool = False,
        starts_new_item: bool = False,
        **options: Any,
    ) -> Any:
        """Have `handler` answer an event with updates, which it returns or yields. What it refuses becomes a warning.

        If the item is gone, `ignore_if_lost` drops the event, and `starts_new_item` only shows its successor.
        """
        shown = self.outputs if outputs is None else {self.address, *outputs}
        # Only an event that can redraw all of the tab can go on in another item.
        can_recover = outputs is None and not ignore_if_lost

        def stream(values: Updates, data: gr.EventData) -> Iterator[Updates]:
            with closing(
                self.handle_event(handler, values, data, can_recover, starts_new_item, ignore_if_lost)
            ) as updates:
                for update in updates:
                    yield {part: value for part, value in update.items() if part in shown} or {self.address: gr.skip()}

        def once(values: Updates, data: gr.EventData) -> Updates:
            return {part: value for update in stream(values, data) for part, value in update.items()}

        options = {"trigger_mode": "multiple", "inputs": self.inputs} | options
        respond = stream if isgeneratorfunction(handler) else once
        return add_listener(trigger, respond, outputs=shown, js="(...values) => Place.stamp(values)", **options)

    def handle_event(
        self,
        handler: Callable[[TabEvent], Any],
        values: Updates,
        data: Any,
        can_recover: bool = True,
        starts_new_item: bool = False,
        ignore_if_lost: bool = False,
    ) -> Generator[Updates, None, None]:
        """Yield the updates that answer an event, and at least one. They are empty once the page has moved on."""
        event, recovery = None, Updates()
        try:
            event = self.parse_event(values)
            if event is None and can_recover:
                event, recovery = self._recover(values, starts_new_item)
            elif event is None and not ignore_if_lost:
                raise UserError(f"This {self.kind} was deleted, has expired or is another login's.")
            if event is None:
                yield recovery
                return
            event.data, event.input_values = data, values
            self.sync_view(event)
            with closing(_as_stream(handler, event)) as updates:
                for update in updates:
                    yield recovery | update if event.is_item_shown else {}
                    recovery = {}
        except UserError as error:
            warn(error)
            if isinstance(error, OutOfDate) and event and event.is_item_shown:
                recovery = recovery | self.catch_up(event)
            yield recovery

    def parse_event(self, values: Updates) -> TabEvent | None:
        """Return the event's item with the tab that shows it, or None if the item is gone."""
        address = TabAddress.parse(values[self.address])
        visitor = self.visitors.get_current(address.token)
        item = self.history.get(address.id, visitor.owner) if address.id else None
        if item is None or item.kind != self.kind:
            return None
        view = get_current_page().tabs.get(self.kind)
        if view is None or view.item_id != item.id:
            # Either this process has not met the page, or the event is a late one for what it showed before.
            view = self._make_view(item, address)
            get_current_page().tabs.setdefault(self.kind, view)
        own_controls = self._read_controls(values)
        view.controls = view.controls | own_controls
        return TabEvent(visitor, address, item, view, sent_controls=own_controls)

    def _recover(self, values: Updates, starts_new_item: bool) -> tuple[TabEvent | None, Updates]:
        """Show a successor to an item that is gone. Return it for the event too, if the page lost nothing with it."""
        address = TabAddress.parse(values[self.address])
        visitor = self.visitors.get_current(address.token)
        if not address.id:
            raise UserError("The page is still loading. Try again.")
        if address.visitor != visitor.id:
            raise UserError(f"This {self.kind} is another login's. Reload the page.")
        event = self.open_item(visitor, address.token, self.replace_lost_item(visitor, address))
        self.set_controls(event, self._read_controls(values))
        event.address = address.model_copy(update={"id": event.item.id, "revision": event.item.state.revision})
        shown = self.show_item(event, replaced_id=address.id)
        if starts_new_item:
            return None, shown
        if address.is_blank:
            return event, shown
        warn(f"That {self.kind} was deleted or has expired, so this is a new one with the same settings.")
        return None, shown

    def _read_controls(self, values: Updates) -> dict[str, Any]:
        """Return the values of the controls that came with an event, by name."""
        return {name: values[field] for name, field in self.control_components.items() if field in values}

    def _make_view(self, item: Item, address: TabAddress | None = None) -> TabView:
        """Describe a tab that shows an item with its stored settings, or with those that its address names."""
        column = item.conversation.columns[0]
        stored = {"four_bit": column.four_bit} | item.state.controls | (address.controls if address else {})
        controls = {name: stored.get(name, field.value) for name, field in self.control_components.items()}
        return TabView(item.id, controls, (address and address.model) or column.model)


def _as_stream(handler: Callable[[TabEvent], Any], event: TabEvent) -> Generator[Updates, None, None]:
    if isgeneratorfunction(handler):
        yield from handler(event)
    else:
        yield handler(event) or {}
