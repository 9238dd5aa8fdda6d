"""Which item each tab shows: from the page's address, from Back, from the history, or from a saved file."""

import json
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import gradio as gr

from vlmdemo.chat import saved
from vlmdemo.chat.history.item import Item, State
from vlmdemo.core.errors import UserError
from vlmdemo.ui.chat.tab import ChatTab
from vlmdemo.ui.parts.controls.controls import state_of
from vlmdemo.ui.parts.history.history_list import OWN_HISTORY, history_list
from vlmdemo.ui.parts.tabs.address import Address
from vlmdemo.ui.parts.tabs.item_tab import Call, ItemTab, Services
from vlmdemo.ui.tiles.tab import TilesTab
from vlmdemo.ui.visitor import MACHINE_OWNER, Visitor
from vlmdemo.ui.widgets import Values, hidden, on, warn

_SHORTEST_TOKEN, _LONGEST_NAME = 32, 200


class Navigation:
    """The browser's half is place.js."""

    def __init__(
        self,
        page: gr.Blocks,
        services: Services,
        dialog: gr.HTML,
        status: gr.HTML,
        bar: gr.Tabs,
        tabs: Sequence[ItemTab],
        tiles: TilesTab,
    ) -> None:
        self._services, self._history, self._uploads = services, services.history, services.uploads
        self._dialog, self._bar, self._tiles, self._tabs = dialog, bar, tiles, {tab.kind: tab for tab in tabs}
        self._wanted, addresses = hidden(), {tab.address for tab in tabs}
        with gr.Column(elem_id="opener"):  # out of sight: the page's own buttons, and a drop, use its input
            self._upload = gr.UploadButton()
        everything = {bar, dialog, *tiles.outputs, *(output for tab in tabs for output in tab.outputs)}

        def listen(
            event: Any, handler: Callable[..., Values], *more: Any, outputs: Any = everything, **options: Any
        ) -> Any:
            def handle(values: Values, data: gr.EventData) -> Values:
                try:
                    return handler(values, data)
                except UserError as error:
                    warn(error)
                    return {dialog: gr.skip()}

            return on(event, handle, {*addresses, *more}, outputs, **{"trigger_mode": "multiple"} | options)

        for address in addresses:
            on(address.change, None, address, js="address => Place.moved(address)")
        for event in (page.load, dialog.went):
            asked = on(event, None, None, self._wanted, js="() => Place.wanted()")
            chat = self._tabs["chat"]
            assert isinstance(chat, ChatTab)
            chat.prepare_after(listen(asked.then, self.arrive, self._wanted).then)
        for tab in tabs:
            tab.listen(getattr(status, f"outdated_{tab.kind}"), tab.catch_up, inputs={tab.address}, trigger_mode="once")
        listen(self._upload.upload, self.open_saved, self._upload)
        listen(dialog.choose, self.open)
        listen(dialog.remove, self.delete)
        listen(dialog.rename, self.rename, outputs={dialog})
        listen(dialog.search, self.search, outputs={dialog}, trigger_mode="always_last")

    def arrive(self, values: Values, data: Any) -> Values:
        """Show the items that the page's address and the browser's history entry name."""
        wanted = json.loads(values[self._wanted])
        token = self._check_token(wanted["token"])
        visitor, ids, selected = self._services.visitors.current(token), wanted["ids"], wanted["tab"]
        self._welcome_owner(visitor, wanted["new_secret"])
        # What each tab showed last, before a reload too.
        last_shown = {kind: Address.parse(wanted["addresses"].get(kind)) for kind in self._tabs}
        if wanted["open"]:
            item = self._find(wanted["open"], visitor)
            if item:
                ids[item.kind], selected = item.id, item.kind
            elif not any(address.id == wanted["open"] and address.is_blank for address in last_shown.values()):
                warn(self._explain_absence(visitor))
        shown = {self._bar: gr.Tabs(selected=selected)} if selected else {}
        for kind, tab in self._tabs.items():
            id = str(ids.get(kind) or "")
            shown |= self._arrive_in(tab, values, visitor, token, id, last_shown[kind], wanted["typed"].get(id, {}))
        return shown | {self._dialog: {"used": bool(self._history.summaries(visitor.owner))}}

    def open(self, values: Values, data: Any) -> Values:
        visitor, token = self._visitor(values)
        return self._switch_to(visitor, token, self._item(data.id, visitor))

    def open_saved(self, values: Values, data: Any) -> Values:
        """Open a saved file as a new item, so that it replaces nothing."""
        (visitor, token), path, services = self._visitor(values), Path(values[self._upload]), self._services
        conversation = saved.read(path, path.parent / secrets.token_hex(8), services.settings, services.picker.find)
        first, is_chat = conversation.columns[0], len(conversation.columns) == 1
        if is_chat and not services.picker.allows(first.model):
            conversation.columns[0] = replace(first, model=services.picker.default)
        state = State(controls=state_of(conversation.shared, services.settings))
        item = self._history.add(Item("chat" if is_chat else "comparison", visitor.owner, conversation, state))
        self._history.save(item)
        return self._switch_to(visitor, token, item)

    def search(self, values: Values, data: Any) -> Values:
        return self._listed(self._visitor(values)[0], data)

    def rename(self, values: Values, data: Any) -> Values:
        visitor, _ = self._visitor(values)
        item = self._item(data.id, visitor)
        with self._history.noting(item, whole=True):
            item.name = " ".join(str(data.name).split())[:_LONGEST_NAME]
        return self._listed(visitor, data)

    def delete(self, values: Values, data: Any) -> Values:
        (visitor, token), shown = self._visitor(values), Values()
        showing = [call for tab in self._tabs.values() if (call := tab.find(values)) and call.item.id == data.id]
        paths = self._history.delete(str(data.id), visitor.owner)
        self._uploads.remove(paths, self._history.paths() | self._services.visitors.paths(but_for_owner=visitor.owner))
        for call in showing:
            shown |= self._show(visitor, token, self._tabs[call.item.kind].new_item(visitor, like=call))
        return shown | self._listed(visitor, data, deleted=data.id)

    def _arrive_in(
        self, tab: ItemTab, values: Values, visitor: Visitor, token: str, id: str, last: Address, typed: dict[str, str]
    ) -> Values:
        """Show an item in its tab. `typed` are settings that were typed while the server could not be reached."""
        is_first_load, replaces = not values[tab.address], ""
        item = self._find(id, visitor)
        if item and item.id == Address.parse(values[tab.address]).id:
            return {}
        if not id:
            item = tab.new_item(visitor)
        elif item is None or item.kind != tab.kind:
            if (last.id, last.visitor) != (id, visitor.id):
                last, typed = Address(id=id), {}
            item, replaces = tab.replace_lost_item(visitor, last), id
        call = self._open(visitor, token, item)
        if typed:
            tab.set_controls(call, {name: str(text) for name, text in typed.items() if name in tab.fields})
        shown = tab.show(call, untouched=is_first_load and not id, replaces=replaces)
        return shown | (self._tiles.show(call) if tab.kind == "chat" and is_first_load else {})

    def _check_token(self, token: str) -> str:
        """Return the browser's own secret, and with it the owner's if that is among those which the browser offers."""
        own_secret, *offered = token.split(".")
        if len(own_secret) < _SHORTEST_TOKEN:
            own_secret = secrets.token_hex(_SHORTEST_TOKEN)
        right = [secret for secret in offered if self._services.visitors.is_secret(secret)]
        return ".".join([own_secret, *right[:1]])

    def _welcome_owner(self, visitor: Visitor, new_secret: str | None) -> None:
        """Add what a browser stored on its own to the owner's history, once it has shown the owner's secret."""
        visitors = self._services.visitors
        if new_secret and visitors.secret and not visitors.is_secret(new_secret):
            warn("The token in that address is not this server's. Open the whole address that vlmdemo printed.")
        if visitor.owner == MACHINE_OWNER:
            with suppress(UserError):  # it is tried again with the next visit
                self._history.hand_over(visitor.id, MACHINE_OWNER)

    def _explain_absence(self, visitor: Visitor) -> str:
        if self._history.problem:
            return f"That address cannot be opened. {self._history.problem}"
        hint = f" {OWN_HISTORY}" if self._lacks_secret(visitor) else ""
        return f"That address is not in your history: it was deleted, has expired or is someone else's.{hint}"

    def _lacks_secret(self, visitor: Visitor) -> bool:
        return bool(self._services.visitors.secret) and visitor.owner != MACHINE_OWNER

    def _switch_to(self, visitor: Visitor, token: str, item: Item) -> Values:
        return self._show(visitor, token, item, push=True) | {self._bar: gr.Tabs(selected=item.kind)}

    def _show(self, visitor: Visitor, token: str, item: Item, push: bool = False) -> Values:
        return self._tabs[item.kind].show(self._open(visitor, token, item), push)

    def _open(self, visitor: Visitor, token: str, item: Item) -> Call:
        for column in item.conversation.columns:  # so that the selectors list them, as if they had been typed
            with suppress(UserError):
                if self._services.picker.find(column.model):
                    self._services.picker.choose(visitor, column.model)
        return self._tabs[item.kind].open(visitor, token, item)

    def _listed(self, visitor: Visitor, data: Any, **more: Any) -> Values:
        settings, lacks_secret = self._services.settings, self._lacks_secret(visitor)
        return {
            self._dialog: history_list(self._history, visitor.owner, settings, str(data.query), lacks_secret) | more
        }

    def _visitor(self, values: Values) -> tuple[Visitor, str]:
        token = Address.parse(values[self._tabs["chat"].address]).token
        if not token:
            raise UserError("The page is still loading. Try again.")
        return self._services.visitors.current(token), token

    def _item(self, id: object, visitor: Visitor) -> Item:
        if item := self._history.get(str(id), visitor.owner):
            return item
        raise UserError("That is no longer in your history.")

    def _find(self, id: object, visitor: Visitor) -> Item | None:
        """One that is damaged must not keep the page from opening."""
        try:
            return self._history.get(str(id), visitor.owner) if id else None
        except UserError as error:
            warn(error)
            return None
