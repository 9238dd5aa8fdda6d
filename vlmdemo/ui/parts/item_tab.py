"""A tab that shows one item of the history. The browser holds its address, and sends that with every event."""

import dataclasses
import json
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from inspect import isgeneratorfunction
from typing import Any, ClassVar

import gradio as gr

from vlmdemo.chat.column import Column
from vlmdemo.chat.conversation import Conversation
from vlmdemo.engine.engine import Engine
from vlmdemo.errors import UserError
from vlmdemo.history.history import History
from vlmdemo.history.item import Item, Kind
from vlmdemo.settings import Settings
from vlmdemo.ui.parts.column_editor import edit
from vlmdemo.ui.parts.controls import options_of
from vlmdemo.ui.parts.model_picker import ModelPicker
from vlmdemo.ui.parts.visitor import Visitor, Visitors
from vlmdemo.ui.parts.widgets import Values, any_of, on, warn


@dataclasses.dataclass
class Services:
    settings: Settings
    engine: Engine
    picker: ModelPicker
    history: History
    visitors: Visitors


@dataclasses.dataclass
class Call:
    """One event of the page."""

    visitor: Visitor
    token: str
    item: Item
    data: Any = None  # what the component's script sent
    values: Values = dataclasses.field(default_factory=dict)  # the controls, as the browser had them


class ItemTab:
    kind: ClassVar[Kind]

    def __init__(self, services: Services, address: gr.Textbox) -> None:
        self.address, self.visitors = address, services.visitors
        self.settings, self.engine = services.settings, services.engine
        self.picker, self.history = services.picker, services.history
        self.fields: dict[str, Any] = {}  # the controls, by their names in the item's state
        self.inputs: set[Any] = {address}
        self.outputs: set[Any] = {address}

    def first_columns(self) -> list[Column]:
        return self.picker.pair

    def new_item(self, visitor: Visitor, like: Item | None = None) -> Item:
        """Empty, with the columns and controls of `like`."""
        state = {name: (like.state if like else {}).get(name, field.value) for name, field in self.fields.items()}
        conversation = Conversation(like.conversation.columns if like else self.first_columns())
        return self.history.add(Item(self.kind, visitor.owner, conversation, state))

    def show(self, call: Call, push: bool = False, untouched: bool = False) -> Values:
        """All of the tab. `push` makes it a step for Back. An `untouched` page keeps what was typed as it loaded."""
        item = call.item
        item.state = {name: field.value for name, field in self.fields.items()} | item.state
        self._take_options(item)
        controls = {} if untouched else {field: item.state[name] for name, field in self.fields.items()}
        return controls | self.addressed(call, push)

    def addressed(self, call: Call, push: bool = False) -> Values:
        item = call.item
        address = {"kind": self.kind, "id": item.id, "listed": bool(item.updated), "push": push}
        return {self.address: json.dumps(address | {"token": call.token, "visitor": call.visitor.id})}

    def set_controls(self, item: Item, changes: dict[str, Any]) -> Values:
        item.state |= changes
        self._take_options(item)
        self.history.save_controls(item)
        return {self.fields[name]: value for name, value in changes.items() if name in self.fields}

    def save(self, item: Item, used: bool = True) -> None:
        """A history that cannot be written must not stand in the way of an answer."""
        try:
            if (used or item.updated) and (removed := self.history.save(item, used)):
                warn(f"The history is full, so its oldest entries were deleted: {'; '.join(removed)}.")
        except UserError as error:
            warn(error)

    def changed(self, item: Item, used: bool = True) -> None:
        item.revision = secrets.token_hex(4)
        self.save(item, used)

    def remember_controls(self) -> None:
        """Never on `change`: that also fires halfway through an update from the server, with half of the old values."""
        events = (field.input for field in self.fields.values())
        self.listen(any_of(*events), lambda call: None, (), quiet=True, trigger_mode="always_last")

    def remember_columns(self, editor: gr.HTML) -> None:
        """A value that is still being typed, with neither a redraw nor a complaint."""

        def typed(call: Call) -> None:
            with suppress(UserError):
                if not call.item.busy.locked():
                    edit(call.item.conversation, str(call.data.name), str(call.data.value), range(0))
                    self.save(call.item, used=False)

        self.listen(editor.typed, typed, (), quiet=True, inputs={self.address})

    def listen(
        self,
        event: Any,
        handler: Callable[[Call], Any],
        outputs: Iterable[Any] | None = None,
        quiet: bool = False,
        **options: Any,
    ) -> Any:
        """The controls' values are in the item by the time that `handler` runs. What it refuses becomes a warning."""
        nothing = {self.address: gr.skip()}

        def stream(values: Values, data: gr.EventData) -> Iterator[Values]:
            try:
                if call := self._call(values, data, quiet):
                    yield from handler(call)
                    return
            except UserError as error:
                warn(error)
            yield nothing

        def once(values: Values, data: gr.EventData) -> Values:
            try:
                return ((call := self._call(values, data, quiet)) and handler(call)) or nothing
            except UserError as error:
                warn(error)
                return nothing

        shown = self.outputs if outputs is None else {self.address, *outputs}
        options = {"trigger_mode": "multiple", "inputs": self.inputs} | options
        return on(event, stream if isgeneratorfunction(handler) else once, outputs=shown, **options)

    def find(self, values: Values) -> Call | None:
        address = json.loads(values[self.address] or "{}")
        visitor = self.visitors.current(token := address.get("token", ""))
        item = self.history.get(address["id"], visitor.owner) if address else None
        return Call(visitor, token, item, values=values) if item and item.kind == self.kind else None

    def remember(self, item: Item, values: Values) -> None:
        item.state |= {name: values[field] for name, field in self.fields.items() if field in values}

    def _call(self, values: Values, data: gr.EventData, quiet: bool) -> Call | None:
        if (call := self.find(values)) is None:
            if quiet:
                return None
            gone = f"This {self.kind} was deleted, has expired or is another login's. Reload the page for a new one."
            raise UserError(gone if values[self.address] else "The page is still loading. Try again.")
        item, call.data = call.item, data
        before = dict(item.state), item.files
        self.remember(item, values)
        item.ever_attached.update(item.paths)
        if (item.state, item.files) != before:
            self._take_options(item)
            with suppress(UserError):  # the next whole save reports it
                self.history.save_controls(item)
        return call

    def _take_options(self, item: Item) -> None:
        with suppress(UserError):  # a control that is half typed must not stand in the way of Save
            if not item.busy.locked():  # the columns of one round all get the same
                item.conversation.shared = options_of(item.state, self.settings)
