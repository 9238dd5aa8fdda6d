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
from vlmdemo.ui.parts.controls.controls import make_control_values
from vlmdemo.ui.parts.history.history_dialog import OWN_HISTORY, describe_history
from vlmdemo.ui.parts.tabs.address import TabAddress
from vlmdemo.ui.parts.tabs.event import TabEvent
from vlmdemo.ui.parts.tabs.item_tab import ItemTab
from vlmdemo.ui.services import Services
from vlmdemo.ui.tiles.tab import TilesTab
from vlmdemo.ui.visitor import MACHINE_OWNER, Visitor
from vlmdemo.ui.widgets import Updates, add_listener, create_hidden_field, warn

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
        self._wanted, addresses = create_hidden_field(), {tab.address for tab in tabs}
        with gr.Column(elem_id="opener"):  # out of sight: the page's own buttons, and a drop, use its input
            self._upload = gr.UploadButton()
        everything = {bar, dialog, *tiles.outputs, *(output for tab in tabs for output in tab.outputs)}

        def listen(
            event: Any, handler: Callable[..., Updates], *more: Any, outputs: Any = everything, **options: Any
        ) -> Any:
            def handle(values: Updates, data: gr.EventData) -> Updates:
                try:
                    return handler(values, data)
                except UserError as error:
                    warn(error)
                    return {dialog: gr.skip()}

            return add_listener(event, handle, {*addresses, *more}, outputs, **{"trigger_mode": "multiple"} | options)

        for address in addresses:
            add_listener(address.change, None, address, js="address => Place.moved(address)")
        for event in (page.load, dialog.went):
            asked = add_listener(event, None, None, self._wanted, js="() => Place.wanted()")
            chat = self._tabs["chat"]
            assert isinstance(chat, ChatTab)
            chat.prefetch_after(listen(asked.then, self.arrive, self._wanted).then)
        for tab in tabs:
            tab.listen(getattr(status, f"outdated_{tab.kind}"), tab.catch_up, inputs={tab.address}, trigger_mode="once")
        listen(self._upload.upload, self.open_saved, self._upload)
        listen(dialog.choose, self.open)
        listen(dialog.remove, self.delete)
        listen(dialog.rename, self.rename, outputs={dialog})
        listen(dialog.search, self.search, outputs={dialog}, trigger_mode="always_last")

    def arrive(self, values: Updates, data: Any) -> Updates:
        """Show the items that the page's address and the browser's history entry name."""
        wanted = json.loads(values[self._wanted])
        token = self._check_token(wanted["token"])
        visitor, ids, selected = self._services.visitors.get_current(token), wanted["ids"], wanted["tab"]
        self._welcome_owner(visitor, wanted["new_secret"])
        # What each tab showed last, before a reload too.
        last_shown = {kind: TabAddress.parse(wanted["addresses"].get(kind)) for kind in self._tabs}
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
        return shown | {self._dialog: {"used": bool(self._history.list_summaries(visitor.owner))}}

    def open(self, values: Updates, data: Any) -> Updates:
        visitor, token = self._visitor(values)
        return self._switch_to(visitor, token, self._item(data.id, visitor))

    def open_saved(self, values: Updates, data: Any) -> Updates:
        """Open a saved file as a new item, so that it replaces nothing."""
        (visitor, token), path, services = self._visitor(values), Path(values[self._upload]), self._services
        conversation = saved.read(
            path, path.parent / secrets.token_hex(8), services.settings, services.picker.find_checkpoint
        )
        first, is_chat = conversation.columns[0], len(conversation.columns) == 1
        if is_chat and not services.picker.is_allowed(first.model):
            conversation.columns[0] = replace(first, model=services.picker.default_model)
        state = State(controls=make_control_values(conversation.shared, services.settings))
        item = self._history.add(Item("chat" if is_chat else "comparison", visitor.owner, conversation, state))
        self._history.save(item)
        return self._switch_to(visitor, token, item)

    def search(self, values: Updates, data: Any) -> Updates:
        return self._listed(self._visitor(values)[0], data)

    def rename(self, values: Updates, data: Any) -> Updates:
        visitor, _ = self._visitor(values)
        item = self._item(data.id, visitor)
        with self._history.change_state(item, with_conversation=True):
            item.name = " ".join(str(data.name).split())[:_LONGEST_NAME]
        return self._listed(visitor, data)

    def delete(self, values: Updates, data: Any) -> Updates:
        (visitor, token), shown = self._visitor(values), Updates()
        showing = [
            event for tab in self._tabs.values() if (event := tab.parse_event(values)) and event.item.id == data.id
        ]
        paths = self._history.delete(str(data.id), visitor.owner)
        self._uploads.remove(
            paths,
            self._history.list_paths_in_use() | self._services.visitors.collect_paths(but_for_owner=visitor.owner),
        )
        for event in showing:
            shown |= self._show(visitor, token, self._tabs[event.item.kind].create_item(visitor, like=event))
        return shown | self._listed(visitor, data, deleted=data.id)

    def _arrive_in(
        self,
        tab: ItemTab,
        values: Updates,
        visitor: Visitor,
        token: str,
        id: str,
        last: TabAddress,
        typed: dict[str, str],
    ) -> Updates:
        """Show an item in its tab. `typed` are settings that were typed while the server could not be reached."""
        is_first_load, replaces = not values[tab.address], ""
        item = self._find(id, visitor)
        if item and item.id == TabAddress.parse(values[tab.address]).id:
            return {}
        if not id:
            item = tab.create_item(visitor)
        elif item is None or item.kind != tab.kind:
            if (last.id, last.visitor) != (id, visitor.id):
                last, typed = TabAddress(id=id), {}
            item, replaces = tab.replace_lost_item(visitor, last), id
        event = self._open(visitor, token, item)
        if typed:
            tab.set_controls(event, {name: str(text) for name, text in typed.items() if name in tab.control_components})
        shown = tab.show_item(event, keep_controls=is_first_load and not id, replaced_id=replaces)
        return shown | (self._tiles.restore_choices(event) if tab.kind == "chat" and is_first_load else {})

    def _check_token(self, token: str) -> str:
        """Return the browser's own secret, and with it the owner's if that is among those which the browser offers."""
        own_secret, *offered = token.split(".")
        if len(own_secret) < _SHORTEST_TOKEN:
            own_secret = secrets.token_hex(_SHORTEST_TOKEN)
        right = [secret for secret in offered if self._services.visitors.is_owner_secret(secret)]
        return ".".join([own_secret, *right[:1]])

    def _welcome_owner(self, visitor: Visitor, new_secret: str | None) -> None:
        """Add what a browser stored on its own to the owner's history, once it has shown the owner's secret."""
        visitors = self._services.visitors
        if new_secret and visitors.owner_secret and not visitors.is_owner_secret(new_secret):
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
        return bool(self._services.visitors.owner_secret) and visitor.owner != MACHINE_OWNER

    def _switch_to(self, visitor: Visitor, token: str, item: Item) -> Updates:
        return self._show(visitor, token, item, push_history=True) | {self._bar: gr.Tabs(selected=item.kind)}

    def _show(self, visitor: Visitor, token: str, item: Item, push_history: bool = False) -> Updates:
        return self._tabs[item.kind].show_item(self._open(visitor, token, item), push_history)

    def _open(self, visitor: Visitor, token: str, item: Item) -> TabEvent:
        for column in item.conversation.columns:  # so that the selectors list them, as if they had been typed
            with suppress(UserError):
                if self._services.picker.find_checkpoint(column.model):
                    self._services.picker.choose(visitor, column.model)
        return self._tabs[item.kind].open_item(visitor, token, item)

    def _listed(self, visitor: Visitor, data: Any, **more: Any) -> Updates:
        settings, lacks_secret = self._services.settings, self._lacks_secret(visitor)
        return {
            self._dialog: describe_history(self._history, visitor.owner, settings, str(data.query), lacks_secret) | more
        }

    def _visitor(self, values: Updates) -> tuple[Visitor, str]:
        token = TabAddress.parse(values[self._tabs["chat"].address]).token
        if not token:
            raise UserError("The page is still loading. Try again.")
        return self._services.visitors.get_current(token), token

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
