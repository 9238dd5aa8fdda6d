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
from vlmdemo.chat.history.history import History
from vlmdemo.chat.history.item import Item, Kind, State
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.engine import Engine
from vlmdemo.ui.parts.controls.column_editor import edit
from vlmdemo.ui.parts.controls.controls import options_of
from vlmdemo.ui.parts.selector.model_picker import ModelPicker
from vlmdemo.ui.parts.tabs.address import Address
from vlmdemo.ui.server.pages import Page, TabView, current_page
from vlmdemo.ui.server.uploads import Uploads
from vlmdemo.ui.visitor import Visitor, Visitors
from vlmdemo.ui.widgets import Values, on, warn


@dataclasses.dataclass
class Services:
    settings: Settings
    engine: Engine
    picker: ModelPicker
    history: History
    visitors: Visitors
    uploads: Uploads


@dataclasses.dataclass
class Call:
    """One event of the page."""

    visitor: Visitor
    address: Address  # as the browser sent it
    item: Item
    view: TabView
    page: Page = dataclasses.field(default_factory=current_page)
    data: Any = None  # what the component's script sent
    own_controls: dict[str, Any] = dataclasses.field(default_factory=dict)  # those that came with this event
    values: Values = dataclasses.field(default_factory=dict)  # all of the event's inputs

    @property
    def controls(self) -> dict[str, Any]:
        """Return the settings that the tab showed when the event left it."""
        return self.view.controls | self.own_controls

    @property
    def is_behind(self) -> bool:
        """Return whether someone else has changed the item since the page was last shown it."""
        return self.item.has_changes_unseen_by(self.page.id, self.address.revision)

    @property
    def is_in_view(self) -> bool:
        """Return whether the tab still shows this item."""
        return self.page.tabs.get(self.item.kind) is self.view


class OutOfDate(UserError):
    """The page asked for a change to something other than what it shows."""

    def __init__(self, kind: Kind) -> None:
        super().__init__(
            f"This {kind} has changed since this page showed it, so nothing was done. It is up to date now."
        )


class ItemTab:
    kind: ClassVar[Kind]

    def __init__(self, services: Services, address: gr.Textbox) -> None:
        self.address, self.visitors, self.uploads = address, services.visitors, services.uploads
        self.settings, self.engine = services.settings, services.engine
        self.picker, self.history = services.picker, services.history
        self.fields: dict[str, Any] = {}  # the controls, by their names in the item's state
        self.inputs: set[Any] = {address}
        self.outputs: set[Any] = {address}

    # What a tab may add to.

    def first_columns(self) -> list[Column]:
        return self.picker.pair

    def shown_columns(self, call: Call) -> list[Column]:
        """Return the columns as the page knows them."""
        return call.item.conversation.columns

    def draw_item(self, call: Call) -> Values:
        """Draw all of the tab but its controls."""
        raise NotImplementedError

    def claim(self, item: Item) -> AbstractContextManager[None]:
        """Return the context in which the item's columns and content may be changed."""
        return self.history.changing(item)

    def read_event(self, call: Call) -> None:
        """Take in what an event says of the tab besides its controls."""

    def apply_controls(self, item: Item, controls: dict[str, Any]) -> None:
        """Put the controls' values into the conversation, so that Save has them."""
        with suppress(UserError):  # a control that is half typed must not stand in the way of Save
            item.conversation.shared = options_of(controls, self.settings)

    # Showing an item.

    def new_item(self, visitor: Visitor, like: Call | None = None) -> Item:
        """Start an empty item, with the columns and controls that the tab of `like` shows."""
        item = Item(self.kind, visitor.owner, Conversation(self.shown_columns(like) if like else self.first_columns()))
        if like:
            item.state.controls = like.controls
            item.state.round.blind = like.item.state.round.blind
        return self.history.add(item)

    def move_to_new_item(self, call: Call) -> None:
        """Turn the tab, and the rest of this event, to an empty item with the same settings."""
        new = self.open(call.visitor, call.address.token, self.new_item(call.visitor, like=call))
        call.item, call.view, call.own_controls = new.item, new.view, {}

    def replace_lost_item(self, visitor: Visitor, address: Address) -> Item:
        """Start an empty item with the settings of one that was deleted, expired or lost in a restart."""
        # Each of several events that find the item gone comes to the same successor.
        id = hashlib.sha256(json.dumps([visitor.owner, address.id]).encode()).hexdigest()[:24]
        if successor := self.history.get(id, visitor.owner):
            return successor
        state = State(controls={name: value for name, value in address.controls.items() if name in self.fields})
        state.round.blind = address.blind
        conversation = Conversation(address.columns or self.first_columns())
        return self.history.add(Item(self.kind, visitor.owner, conversation, state, id=id))

    def open(self, visitor: Visitor, token: str, item: Item) -> Call:
        """Make this the item that the tab shows on the current page."""
        call = Call(visitor, Address(token=token), item, self._make_view(item))
        call.page.tabs[self.kind] = call.view
        if not item.busy.locked():
            self.apply_controls(item, call.controls)
        return call

    def show(self, call: Call, push: bool = False, untouched: bool = False, replaces: str = "") -> Values:
        """Draw all of the tab for an item that was just opened.

        `push` makes it a step for Back. An `untouched` page keeps what was set in it as it loaded.
        The browser carries over its draft of the item that this one `replaces`.
        """
        call.view.is_drawn, call.view.replaces = True, replaces
        controls = {} if untouched else {field: call.controls[name] for name, field in self.fields.items()}
        drafts = [draft.model_dump() for draft in call.item.state.drafts.values()]
        return controls | self.draw_item(call) | self.addressed(call, push=push, drafts=drafts)

    def catch_up(self, call: Call) -> Values:
        """Draw the item as it is now, and leave the tab's own settings and draft alone."""
        call.view.is_drawn = True
        return self.draw_item(call) | self.addressed(call)

    def addressed(self, call: Call, **more: Any) -> Values:
        """Return the update of the tab's address, which `Address` reads when it comes back."""
        item = call.item
        address = {
            "kind": self.kind,
            "id": item.id,
            "revision": item.state.revision,
            "replaces": call.view.replaces,
            "listed": bool(item.updated),
            "token": call.address.token,
            "visitor": call.visitor.id,
            "page": call.page.id,
            "login": call.page.username,
            "is_on_disk": self.history.store is not None,
            "is_blank": not (len(item.conversation) or item.files),
            "columns": [dataclasses.asdict(column) for column in self.shown_columns(call)],
            "controls": call.view.controls,
            "blind": item.state.round.blind,
        }
        return {self.address: json.dumps(address | more)}

    # Changing it.

    @contextmanager
    def changing(self, call: Call) -> Iterator[None]:
        """Let the block change the item, unless the page has missed a change by someone else."""
        with self.claim(call.item):
            if call.is_behind:
                raise OutOfDate(self.kind)
            yield

    def set_controls(self, call: Call, changes: dict[str, Any]) -> Values:
        """Change some controls on the page, and store them."""
        call.view.controls = call.view.controls | changes
        call.own_controls |= changes
        item = call.item
        # While another server has the item, the tab still holds the values, and sends them with each request.
        with suppress(UserError), self.history.noting(item):
            item.state.controls = item.state.controls | changes
            if not item.is_running:  # the columns of one round all get the same
                self.apply_controls(item, self._make_view(item).controls)
        return {self.fields[name]: value for name, value in changes.items()}

    # Events.

    def remember_controls(self) -> None:
        """Store each control when it is used, so that a tab never stores a value that it merely shows."""

        def remember(name: str, call: Call) -> Values:
            self.set_controls(call, {name: call.controls[name]})
            return self.addressed(call, revision=call.address.revision)

        # Never on `change`, which also fires for an update from the server.
        for name, field in self.fields.items():
            if isinstance(field, gr.Textbox):  # for the browser, which keeps what is typed while the server is away
                field.elem_classes = ["typed-control", f"control-{self.kind}-{name}"]
            inputs = {self.address, field}
            self.listen(field.input, partial(remember, name), (), quiet=True, inputs=inputs, trigger_mode="always_last")

    def remember_columns(self, editor: gr.HTML) -> None:
        """Store a column's value that is still being typed, with neither a redraw nor a complaint."""

        def remember(call: Call) -> Values:
            with suppress(UserError), self.changing(call):
                edit(call.item.conversation, str(call.data.name), str(call.data.value), range(0))
                call.item.record_change(call.page.id)
                return self.addressed(call)
            return {}

        self.listen(editor.typed, remember, (), quiet=True, inputs={self.address})

    def listen(
        self,
        event: Any,
        handler: Callable[[Call], Any],
        outputs: Iterable[Any] | None = None,
        quiet: bool = False,
        starts_anew: bool = False,
        **options: Any,
    ) -> Any:
        """Have `handler` answer an event with updates, which it returns or yields. What it refuses becomes a warning.

        A `quiet` event is dropped if its item is gone. One that `starts_anew` is then answered by the item's successor.
        """
        shown = self.outputs if outputs is None else {self.address, *outputs}
        # Only an event that can redraw all of the tab can go on in another item.
        can_recover = outputs is None and not quiet

        def stream(values: Values, data: gr.EventData) -> Iterator[Values]:
            with closing(self.handle(handler, values, data, can_recover, starts_anew, quiet)) as updates:
                for update in updates:
                    yield {part: value for part, value in update.items() if part in shown} or {self.address: gr.skip()}

        def once(values: Values, data: gr.EventData) -> Values:
            return {part: value for update in stream(values, data) for part, value in update.items()}

        options = {"trigger_mode": "multiple", "inputs": self.inputs} | options
        respond = stream if isgeneratorfunction(handler) else once
        return on(event, respond, outputs=shown, js="(...values) => Place.stamp(values)", **options)

    def handle(
        self,
        handler: Callable[[Call], Any],
        values: Values,
        data: Any,
        can_recover: bool = True,
        starts_anew: bool = False,
        quiet: bool = False,
    ) -> Generator[Values, None, None]:
        """Yield the updates that answer an event, and at least one. They are empty once the page has moved on."""
        call, recovery = None, Values()
        try:
            call = self.find(values)
            if call is None and can_recover:
                call, recovery = self._recover(values, starts_anew)
            elif call is None and not quiet:
                raise UserError(f"This {self.kind} was deleted, has expired or is another login's.")
            if call is None:
                yield recovery
                return
            call.data, call.values = data, values
            self.read_event(call)
            with closing(_as_stream(handler, call)) as updates:
                for update in updates:
                    yield recovery | update if call.is_in_view else {}
                    recovery = {}
        except UserError as error:
            warn(error)
            if isinstance(error, OutOfDate) and call and call.is_in_view:
                recovery = recovery | self.catch_up(call)
            yield recovery

    def find(self, values: Values) -> Call | None:
        """Return the event's item with the tab that shows it, or None if the item is gone."""
        address = Address.parse(values[self.address])
        visitor = self.visitors.current(address.token)
        item = self.history.get(address.id, visitor.owner) if address.id else None
        if item is None or item.kind != self.kind:
            return None
        view = current_page().tabs.get(self.kind)
        if view is None or view.item_id != item.id:
            # Either this process has not met the page, or the event is a late one for what it showed before.
            view = self._make_view(item, address)
            current_page().tabs.setdefault(self.kind, view)
        own_controls = self._read_controls(values)
        view.controls = view.controls | own_controls
        return Call(visitor, address, item, view, own_controls=own_controls)

    def _recover(self, values: Values, starts_anew: bool) -> tuple[Call | None, Values]:
        """Show a successor to an item that is gone. Return it for the event too, if the page lost nothing with it."""
        address = Address.parse(values[self.address])
        visitor = self.visitors.current(address.token)
        if not address.id:
            raise UserError("The page is still loading. Try again.")
        if address.visitor != visitor.id:
            raise UserError(f"This {self.kind} is another login's. Reload the page.")
        call = self.open(visitor, address.token, self.replace_lost_item(visitor, address))
        self.set_controls(call, self._read_controls(values))
        call.address = address.model_copy(update={"id": call.item.id, "revision": call.item.state.revision})
        shown = self.show(call, replaces=address.id)
        if starts_anew:
            return None, shown
        if address.is_blank:
            return call, shown
        warn(f"That {self.kind} was deleted or has expired, so this is a new one with the same settings.")
        return None, shown

    def _read_controls(self, values: Values) -> dict[str, Any]:
        """Return the values of the controls that came with an event, by name."""
        return {name: values[field] for name, field in self.fields.items() if field in values}

    def _make_view(self, item: Item, address: Address | None = None) -> TabView:
        """Describe a tab that shows an item with its stored settings, or with those that its address names."""
        column = item.conversation.columns[0]
        stored = {"four_bit": column.four_bit} | item.state.controls | (address.controls if address else {})
        controls = {name: stored.get(name, field.value) for name, field in self.fields.items()}
        return TabView(item.id, controls, (address and address.model) or column.model)


def _as_stream(handler: Callable[[Call], Any], call: Call) -> Generator[Values, None, None]:
    if isgeneratorfunction(handler):
        yield from handler(call)
    else:
        yield handler(call) or {}
