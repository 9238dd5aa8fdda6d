"""Decides which item each tab shows: after a page load or Back, from the history dialog, or from a saved file.

The browser's half is place.js. It keeps the visitor's place, which is each tab's item and the tab in view, in the
browser's history entry. It also puts the id of the item in view into the URL, as `?open=ID`.
"""

import json
import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

import gradio as gr

from vlmdemo.chat import saved
from vlmdemo.chat.history.item import Item, ItemKind, State
from vlmdemo.core.errors import UserError
from vlmdemo.core.owner_advice import word_for_visitor
from vlmdemo.ui.chat.tab import ChatTab
from vlmdemo.ui.parts.controls.controls import make_control_values
from vlmdemo.ui.parts.history.history_dialog import SEPARATE_HISTORY_HINT, build_dialog_value
from vlmdemo.ui.parts.status.status import get_outdated_trigger
from vlmdemo.ui.parts.tabs.address import TabAddress
from vlmdemo.ui.parts.tabs.event import TabEvent
from vlmdemo.ui.parts.tabs.item_tab import ItemTab
from vlmdemo.ui.services import Services
from vlmdemo.ui.tiles.tab import TilesTab
from vlmdemo.ui.visitor import MACHINE_OWNER, Visitor
from vlmdemo.ui.widgets import InputValues, Updates, add_listener, create_hidden_field, create_widget, warn

_MIN_BROWSER_SECRET_LENGTH = 32  # characters
_NEW_BROWSER_SECRET_BYTES = 32
_MAX_NAME_LENGTH = 200
# It is the same whether or not the item exists, so that it tells a stranger nothing.
_PRIVATE_ADDRESS_NOTICE = (
    "That address is private: it opens only for the person who made it, and is not in your history. "
    "If someone sent it to you, ask them to press Export under the chat or comparison and send you the web page. "
    "For a batch, ask for its report. If it was your own, it was deleted or has expired."
)


class _Place(TypedDict):
    """Where the browser wants to be, as `Place.wanted` in place.js reports it."""

    # The browser's own secret, then the owner's secret that it has stored and the one in the URL, joined by dots.
    # `_clean_token` makes of this the token that `ui/visitor.py` describes.
    token: str
    new_secret: str | None  # the `?token=` of the URL that was just opened
    open: str | None  # the id in the URL's `?open=`
    tab: str | None  # the tab in view
    ids: dict[str, str]  # the id of each tab's item, by its kind
    addresses: dict[str, Any]  # the address that each tab had last, even before a reload, by its kind
    typed: dict[str, dict[str, str]]  # typed text that the server has not confirmed, by item id and control name


class Navigation:
    """Handles the events that turn a tab to another item, and those of the history dialog.

    Each handler takes the values of the event's inputs, which include every tab's address, and the data that the
    component's script sent.
    """

    def __init__(
        self, services: Services, history_dialog: gr.HTML, tab_bar: gr.Tabs, tabs: Sequence[ItemTab], tiles: TilesTab
    ) -> None:
        self._settings = services.settings
        self._picker = services.picker
        self._history = services.history
        self._visitors = services.visitors
        self._uploads = services.uploads
        self._dialog = history_dialog
        self._tab_bar = tab_bar
        self._tabs = {tab.kind: tab for tab in tabs}
        self._tiles = tiles
        self._place_field = create_hidden_field()
        self._notice = create_widget(Path(__file__).with_name("notice.html"), {})
        # This button is out of sight. The page's own Open buttons, and a dropped file, use its file input.
        with gr.Column(elem_id="opener"):
            self._upload_button = gr.UploadButton()

    def add_listeners(self, blocks: gr.Blocks, status_line: gr.HTML) -> None:
        dialog = self._dialog
        chat = self._tabs["chat"]
        assert isinstance(chat, ChatTab)
        for tab in self._tabs.values():
            add_listener(tab.address_field.change, None, tab.address_field, js="address => Place.moved(address)")
        went_back_or_forward = dialog.went  # the dialog's script also watches the browser's history
        for trigger in (blocks.load, went_back_or_forward):
            place_reported = add_listener(trigger, None, None, self._place_field, js="() => Place.wanted()")
            place_restored = self._listen(place_reported.then, self.restore_place, extra_inputs=[self._place_field])
            chat.prefetch_after(place_restored.then)
        for tab in self._tabs.values():
            outdated = get_outdated_trigger(status_line, tab.kind)
            tab.listen(outdated, tab.catch_up, inputs={tab.address_field}, trigger_mode="once")
        self._listen(self._upload_button.upload, self.open_saved_file, extra_inputs=[self._upload_button])
        self._listen(dialog.choose, self.open_from_history)
        self._listen(dialog.remove, self.delete_item)
        self._listen(dialog.rename, self.rename_item, outputs={dialog})
        self._listen(dialog.search, self.search_history, outputs={dialog}, trigger_mode="always_last")

    def _listen(
        self,
        trigger: Any,
        handler: Callable[[InputValues, Any], Updates],
        extra_inputs: Iterable[Any] = (),
        outputs: set[Any] | None = None,
        trigger_mode: str = "multiple",
    ) -> Any:
        """Add a listener that shows a `UserError` as a warning. By default it may update the whole page."""

        def respond(values: InputValues, data: gr.EventData) -> Updates:
            try:
                return handler(values, data)
            except UserError as error:
                warn(error)
                return {self._dialog: gr.skip()}  # Gradio would not take an empty dict as updates

        inputs = {tab.address_field for tab in self._tabs.values()} | set(extra_inputs)
        if outputs is None:
            outputs = {self._tab_bar, self._dialog, self._notice, *self._tiles.outputs}
            for tab in self._tabs.values():
                outputs |= tab.outputs
        return add_listener(trigger, respond, inputs, outputs, trigger_mode=trigger_mode)

    # A page load, Back and Forward.

    def restore_place(self, values: InputValues, data: Any) -> Updates:
        """Show the items that the page's URL and the browser's history entry name."""
        place: _Place = json.loads(values[self._place_field])
        token = self._clean_token(place["token"])
        visitor = self._visitors.get_current(token)
        self._warn_of_wrong_secret(place["new_secret"])
        if visitor.owner == MACHINE_OWNER:
            # What this browser stored before it had the owner's secret joins the owner's history.
            with suppress(UserError):  # it is tried again at the next visit
                self._history.hand_over(visitor.id, MACHINE_OWNER)

        item_ids = place["ids"]
        selected_tab = place["tab"]
        last_addresses = {kind: TabAddress.parse(place["addresses"].get(kind)) for kind in self._tabs}
        linked_item, notice = self._find_linked_item(place["open"], visitor, last_addresses.values())
        if linked_item:
            item_ids[linked_item.kind] = linked_item.id
            selected_tab = linked_item.kind

        updates: Updates = {self._notice: {"text": notice}}
        if selected_tab:
            updates[self._tab_bar] = gr.Tabs(selected=selected_tab)
        for kind, tab in self._tabs.items():
            item_id = str(item_ids.get(kind) or "")
            typed_controls = place["typed"].get(item_id, {})
            updates |= self._restore_tab(tab, values, visitor, token, item_id, last_addresses[kind], typed_controls)
        has_history = bool(self._history.list_summaries(visitor.owner))
        updates[self._dialog] = {"used": has_history}  # this reveals the History button
        return updates

    def _restore_tab(
        self,
        tab: ItemTab,
        values: InputValues,
        visitor: Visitor,
        token: str,
        item_id: str,
        last_address: TabAddress,
        typed_controls: dict[str, str],
    ) -> Updates:
        """Show the item with this id in its tab: a new one if the id is empty, or a successor if it is gone."""
        is_first_load = not values[tab.address_field]
        item = self._find_item(item_id, visitor)
        if item and item.id == TabAddress.parse(values[tab.address_field]).id:
            return {}  # the tab shows it already

        replaced_id = ""
        if not item_id:
            item = tab.create_item(visitor)
        elif item is None or item.kind != tab.kind:
            # The successor inherits settings only if they are those of the lost item, under the same login.
            if last_address.id != item_id or last_address.visitor != visitor.id:
                last_address = TabAddress(id=item_id)
                typed_controls = {}
            item = tab.replace_lost_item(visitor, last_address)
            replaced_id = item_id

        event = self._open_with_models(visitor, token, item)
        if typed_controls:
            changes = {name: str(text) for name, text in typed_controls.items() if name in tab.control_components}
            tab.set_controls(event, changes)
        updates = tab.show_item(event, keep_controls=is_first_load and not item_id, replaced_id=replaced_id)
        if tab.kind == "chat" and is_first_load:
            updates |= self._tiles.restore_choices(event)
        return updates

    def _clean_token(self, token: str) -> str:
        """Return the browser's own secret, followed by the owner's if that is among those that the browser offers.

        A secret that is too short to be safe is replaced by a random one.
        """
        browser_secret, *offered_secrets = token.split(".")
        if len(browser_secret) < _MIN_BROWSER_SECRET_LENGTH:
            browser_secret = secrets.token_hex(_NEW_BROWSER_SECRET_BYTES)
        for secret in offered_secrets:
            if self._visitors.is_owner_secret(secret):
                return f"{browser_secret}.{secret}"
        return browser_secret

    def _warn_of_wrong_secret(self, secret: str | None) -> None:
        if secret and self._visitors.owner_secret and not self._visitors.is_owner_secret(secret):
            warn("The token in that address is not this server's. Open the whole address that vlmdemo printed.")

    def _find_linked_item(
        self, item_id: str | None, visitor: Visitor, last_addresses: Iterable[TabAddress]
    ) -> tuple[Item | None, str]:
        """Return the item that the URL names, or else a notice of why not, unless the page knew it to be empty."""
        if not item_id:
            return None, ""
        item = self._find_item(item_id, visitor)
        was_blank = any(address.id == item_id and address.is_blank for address in last_addresses)
        if item is None and not was_blank:
            return None, self._explain_missing_item(visitor)
        return item, ""

    def _find_item(self, item_id: str, visitor: Visitor) -> Item | None:
        """Return an item if it exists. A damaged one gives only a warning, so that the page still opens."""
        if not item_id:
            return None
        try:
            return self._history.get(str(item_id), visitor.owner)
        except UserError as error:
            warn(error)
            return None

    def _explain_missing_item(self, visitor: Visitor) -> str:
        if self._history.open_problem:
            return f"That address cannot be opened. {word_for_visitor(self._history.open_problem)}"
        hint = f" {SEPARATE_HISTORY_HINT}" if self._lacks_owner_secret(visitor) else ""
        return _PRIVATE_ADDRESS_NOTICE + hint

    # A saved file.

    def open_saved_file(self, values: InputValues, data: Any) -> Updates:
        """Open an uploaded chat or comparison as a new item, so that it replaces nothing."""
        visitor, token = self._identify_visitor(values)
        path = Path(values[self._upload_button])
        media_folder = path.parent / secrets.token_hex(8)
        conversation = saved.read(path, media_folder, self._settings, self._picker.find_checkpoint)
        kind: ItemKind = "chat" if len(conversation.columns) == 1 else "comparison"
        first_column = conversation.columns[0]
        if kind == "chat" and not self._picker.is_allowed(first_column.model):
            conversation.columns[0] = replace(first_column, model=self._picker.default_model)
        state = State(controls=make_control_values(conversation.shared, self._settings))
        item = Item(kind, visitor.owner, conversation, state)
        title = _clean_name(saved.read_title(path))
        if title != item.title:  # a title that was made from the first question is not a name
            item.name = title
        item = self._history.add(item)
        self._history.save(item)
        return self._switch_to_item(visitor, token, item)

    # The history dialog.

    def open_from_history(self, values: InputValues, data: Any) -> Updates:
        visitor, token = self._identify_visitor(values)
        return self._switch_to_item(visitor, token, self._require_item(str(data.id), visitor))

    def search_history(self, values: InputValues, data: Any) -> Updates:
        visitor, _ = self._identify_visitor(values)
        return self._draw_dialog(visitor, str(data.query))

    def rename_item(self, values: InputValues, data: Any) -> Updates:
        visitor, _ = self._identify_visitor(values)
        item = self._require_item(str(data.id), visitor)
        with self._history.change_state(item, with_conversation=True):
            item.name = _clean_name(str(data.name))
        return self._draw_dialog(visitor, str(data.query))

    def delete_item(self, values: InputValues, data: Any) -> Updates:
        """Delete an item, and its uploads unless they are used elsewhere. A tab that shows it gets a new item."""
        visitor, token = self._identify_visitor(values)
        tab_events = [tab.parse_event(values) for tab in self._tabs.values()]  # while the item can still be found
        paths = self._history.delete(str(data.id), visitor.owner)
        # That this owner has opened a file does not count as a use, since sending it in this item opened it.
        paths_in_use = self._history.list_paths_in_use() | self._visitors.collect_paths(except_owner=visitor.owner)
        self._uploads.remove(paths, paths_in_use)

        updates: Updates = {}
        for event in tab_events:
            if event and event.item.id == data.id:
                tab = self._tabs[event.item.kind]
                new_item = tab.create_item(visitor, settings_from=event)
                updates |= tab.show_item(self._open_with_models(visitor, token, new_item))
        # With `deleted`, the browser forgets its draft for that item.
        return updates | self._draw_dialog(visitor, str(data.query), deleted=data.id)

    def _draw_dialog(self, visitor: Visitor, query: str, **extra_fields: Any) -> Updates:
        content = build_dialog_value(
            self._history, visitor.owner, self._settings, query, self._lacks_owner_secret(visitor)
        )
        return {self._dialog: content | extra_fields}

    def _require_item(self, item_id: str, visitor: Visitor) -> Item:
        item = self._history.get(item_id, visitor.owner)
        if item is None:
            raise UserError("That is no longer in your history.")
        return item

    # What the handlers share.

    def _identify_visitor(self, values: InputValues) -> tuple[Visitor, str]:
        """Return the visitor who sent an event, and their browser's token. Any tab's address holds that token."""
        chat_address = TabAddress.parse(values[self._tabs["chat"].address_field])
        token = chat_address.token
        if not token:
            raise UserError("The page is still loading. Try again.")
        return self._visitors.get_current(token), token

    def _lacks_owner_secret(self, visitor: Visitor) -> bool:
        """Return whether this may be the owner in another browser. Anyone else has no use for the owner's address."""
        return self._settings.is_private and bool(self._visitors.owner_secret) and visitor.owner != MACHINE_OWNER

    def _switch_to_item(self, visitor: Visitor, token: str, item: Item) -> Updates:
        """Show an item and select its tab, as a step that Back can undo."""
        event = self._open_with_models(visitor, token, item)
        updates = self._tabs[item.kind].show_item(event, add_back_step=True)
        return updates | {self._tab_bar: gr.Tabs(selected=item.kind), self._notice: {"text": ""}}

    def _open_with_models(self, visitor: Visitor, token: str, item: Item) -> TabEvent:
        """Open an item in its tab, and add its models to those that the visitor can choose from."""
        for column in item.conversation.columns:
            with suppress(UserError):
                if self._picker.find_checkpoint(column.model):
                    self._picker.add_typed_model(visitor, column.model)
        return self._tabs[item.kind].open_item(visitor, token, item)


def _clean_name(name: str) -> str:
    """Return a name on one line, and no longer than the history allows."""
    return " ".join(name.split())[:_MAX_NAME_LENGTH]
