"""Opens a saved chat or comparison in its own tab."""

import secrets
from dataclasses import replace
from pathlib import Path

import gradio as gr

from vlmdemo.catalog import find_release
from vlmdemo.checkpoints import Checkpoint, find_nearby
from vlmdemo.compare import saved
from vlmdemo.errors import UserError
from vlmdemo.exchange import Exchange
from vlmdemo.settings import Settings
from vlmdemo.ui.chat_tab import ChatTab
from vlmdemo.ui.compare_tab import CompareTab
from vlmdemo.ui.menu import Menu
from vlmdemo.ui.thread import Entry
from vlmdemo.ui.widgets import Values, on, warn


class Opener:
    def __init__(self, tabs: gr.Tabs, chat: ChatTab, compare: CompareTab, menu: Menu, settings: Settings) -> None:
        self._tabs, self._chat, self._compare, self._menu, self._settings = tabs, chat, compare, menu, settings
        with gr.Column(elem_id="opener"):  # out of sight: the page's own buttons, and a drop, use its input
            self._upload = gr.UploadButton()
        on(self._upload.upload, self.open, {self._upload, *chat.inputs}, {tabs, *chat.outputs, *compare.outputs})

    def open(self, values: Values) -> Values:
        path, session = Path(values[self._upload]), values[self._chat.session]
        folder = path.parent / secrets.token_hex(8)
        session.files.add(path)
        try:
            conversation = saved.read(path, folder, self._settings, self._find)
            threads = [[self._entry(each, session.id) for each in thread] for thread in conversation.threads]
            if conversation.kind == "chat":
                shown = self._chat.adopt(values, conversation, threads[0])
            else:
                shown = self._compare.adopt(session, conversation, threads)
            return shown | {self._tabs: gr.Tabs(selected=conversation.kind)}
        except UserError as error:
            warn(error)
            return {self._tabs: gr.skip()}

    def _find(self, model: str) -> Checkpoint | None:
        """A saved file must not make the server look into a folder that a visitor could not name."""
        return find_nearby(model) if self._menu.allows(model) or find_release(model) else None

    def _entry(self, exchange: Exchange, visitor: str) -> Entry:
        entry = Entry.of(exchange)
        if entry.request:
            entry.request = replace(entry.request, visitor=visitor)
            entry.foreign = not self._menu.allows(entry.request.model)
        return entry
