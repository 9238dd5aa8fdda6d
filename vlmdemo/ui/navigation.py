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
from vlmdemo.errors import UserError
from vlmdemo.history.item import Item
from vlmdemo.ui.chat.tab import ChatTab
from vlmdemo.ui.compare.tab import COUNTS
from vlmdemo.ui.parts.controls import state_of
from vlmdemo.ui.parts.history_list import history_list
from vlmdemo.ui.parts.item_tab import Call, ItemTab, Services
from vlmdemo.ui.parts.visitor import Visitor
from vlmdemo.ui.parts.widgets import Values, hidden, on, warn
from vlmdemo.ui.server.uploads import Uploads
from vlmdemo.ui.tiles.tab import TilesTab

_SHORTEST_TOKEN, _LONGEST_NAME = 32, 200


class Navigation:
    """The browser's half is static/place.js."""

    def __init__(
        self,
        page: gr.Blocks,
        services: Services,
        uploads: Uploads,
        dialog: gr.HTML,
        bar: gr.Tabs,
        tabs: Sequence[ItemTab],
        tiles: TilesTab,
    ) -> None:
        self._services, self._history, self._uploads = services, services.history, uploads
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
        listen(self._upload.upload, self.open_saved, self._upload)
        listen(dialog.choose, self.open)
        listen(dialog.remove, self.delete)
        listen(dialog.rename, self.rename, outputs={dialog})
        listen(dialog.search, self.search, outputs={dialog}, trigger_mode="always_last")

    def arrive(self, values: Values, data: Any) -> Values:
        wanted = json.loads(values[self._wanted])
        token = wanted["token"] if len(wanted["token"]) >= _SHORTEST_TOKEN else secrets.token_hex(_SHORTEST_TOKEN)
        visitor, ids, selected = self._services.visitors.current(token), wanted["ids"], wanted["tab"]
        if wanted["open"]:
            if item := self._find(wanted["open"], visitor):
                ids[item.kind], selected = item.id, item.kind
            else:
                warn("That address is not in your history: it was deleted, has expired or is someone else's.")
        shown = {self._bar: gr.Tabs(selected=selected)} if selected else {}
        for kind, tab in self._tabs.items():
            current, item = tab.find(values), self._find(ids.get(kind), visitor)
            if current and current.item is item:
                continue
            call = Call(visitor, token, item if item and item.kind == kind else tab.new_item(visitor))
            draft, typed_in = wanted["drafts"].get(kind) or {}, (current or call).item
            if (draft.get("visitor"), draft.get("id")) == (visitor.id, typed_in.id if current else ids.get(kind)):
                typed_in.state["draft"] = str(draft["text"])  # typed since the server last heard of it
                with suppress(UserError):
                    self._history.save_controls(typed_in)
            shown |= self._show(call, untouched=not (item or values[tab.address]))
            if kind == "chat" and not current:
                shown |= self._tiles.show(call)
        return shown | {self._dialog: {"used": bool(self._history.summaries(visitor.owner))}}

    def open(self, values: Values, data: Any) -> Values:
        visitor, token = self._visitor(values)
        return self._switch_to(Call(visitor, token, self._item(data.id, visitor)))

    def open_saved(self, values: Values, data: Any) -> Values:
        """As a new item, so that it replaces nothing."""
        (visitor, token), path, services = self._visitor(values), Path(values[self._upload]), self._services
        conversation = saved.read(path, path.parent / secrets.token_hex(8), services.settings, services.picker.find)
        first, count = conversation.columns[0], len(conversation.columns)
        if count > max(COUNTS):
            raise UserError(f"{path.name} has {count} columns; the page shows at most {max(COUNTS)}.")
        state, tab = (
            state_of(conversation.shared, services.settings),
            self._tabs["chat" if count == 1 else "comparison"],
        )
        if count == 1 and not services.picker.allows(first.model):
            conversation.columns[0] = replace(first, model=services.picker.default)
        item = self._history.add(Item(tab.kind, visitor.owner, conversation, state))
        tab.save(item)
        return self._switch_to(Call(visitor, token, item))

    def search(self, values: Values, data: Any) -> Values:
        return self._listed(self._visitor(values)[0], data.query)

    def rename(self, values: Values, data: Any) -> Values:
        visitor, _ = self._visitor(values)
        item = self._item(data.id, visitor)
        item.name = " ".join(str(data.name).split())[:_LONGEST_NAME]
        self._history.save(item, used=False)
        return self._listed(visitor, data.query)

    def delete(self, values: Values, data: Any) -> Values:
        (visitor, token), shown = self._visitor(values), Values()
        showing = [call for tab in self._tabs.values() if (call := tab.find(values)) and call.item.id == data.id]
        paths = self._history.delete(str(data.id), visitor.owner)
        self._uploads.remove(paths, self._history.paths() | self._services.visitors.paths(but_for_owner=visitor.owner))
        for call in showing:
            shown |= self._show(Call(visitor, token, self._tabs[call.item.kind].new_item(visitor, like=call.item)))
        return shown | self._listed(visitor, data.query)

    def _switch_to(self, call: Call) -> Values:
        return self._show(call, push=True) | {self._bar: gr.Tabs(selected=call.item.kind)}

    def _show(self, call: Call, **how: bool) -> Values:
        for column in call.item.conversation.columns:  # so that the selectors list them, as if they had been typed
            with suppress(UserError):
                if self._services.picker.find(column.model):
                    self._services.picker.choose(call.visitor, column.model)
        return self._tabs[call.item.kind].show(call, **how)

    def _listed(self, visitor: Visitor, query: object = "") -> Values:
        return {self._dialog: history_list(self._history, visitor.owner, self._services.settings, str(query))}

    def _visitor(self, values: Values) -> tuple[Visitor, str]:
        if not (address := values[self._tabs["chat"].address]):
            raise UserError("The page is still loading. Try again.")
        token = json.loads(address)["token"]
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
