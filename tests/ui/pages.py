"""The Chat and Compare tabs' handlers, driven as a browser would drive them, with no browser and no model."""

import json
import warnings
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace

import gradio as gr
from gradio.context import LocalContext

from tests.scripted_engine import MOLMO, QWEN, ScriptedEngine
from vlmdemo.chat.history.history import History
from vlmdemo.core.settings import Settings
from vlmdemo.engine.engine import Engine
from vlmdemo.ui.chat.tab import ChatTab
from vlmdemo.ui.compare.tab import CompareTab
from vlmdemo.ui.model_picker import ModelPicker
from vlmdemo.ui.server.pulse import Pulse, PulseReport
from vlmdemo.ui.server.uploads import Uploads
from vlmdemo.ui.services import Services
from vlmdemo.ui.visitor import Visitors
from vlmdemo.ui.widgets import create_hidden_field

TOKEN = "t" * 48
_clock = count(1)


class Server:
    """One vlmdemo process. Its components are built once, since that is slow, and `start` gives it new memory."""

    def __init__(self):
        self.engine, self.uploads = ScriptedEngine(), Uploads()
        settings = Settings(device="cpu", models=(QWEN, MOLMO), history=False)
        pool = Engine(settings).pool
        pool.can_fit = lambda checkpoint, four_bit: True  # Otherwise the columns would depend on the free memory.
        self.picker = ModelPicker(settings, pool)
        self.services = Services(settings, self.engine, self.picker, None, None, self.uploads)
        with gr.Blocks():
            self.tabs = {"chat": ChatTab(self.services, create_hidden_field())}
            with gr.Tab() as tab:
                self.tabs["comparison"] = CompareTab(self.services, create_hidden_field(), tab)

    def start(self, folder, **settings):
        self.folder, self.boot = folder, next(_clock)
        self.uploads.expire(-1, ())
        settings = Settings(data_dir=str(folder), **settings)
        self.history = History(
            settings, self.uploads.results_folder, self.uploads.get_restore_folder, self.picker.find_checkpoint
        )
        for holder in (self.services, *self.tabs.values()):
            holder.history = self.history
            holder.visitors = self.services.visitors if holder is not self.services else Visitors()
        return self

    def upload(self, source):
        path = self.uploads.folder / str(next(_clock)) / source.name
        path.parent.mkdir()
        path.write_bytes(source.read_bytes())
        return {"key": str(path), "name": path.name}


class Page:
    """One tab of one page. It knows only what the server has sent it."""

    def __init__(self, server, kind="chat", item_id=None):
        self.server, self.kind, self.tab = server, kind, server.tabs[kind]
        self.id, self.model, self.warnings, self.requests = f"page-{next(_clock)}", "", [], []
        self.clear_box()
        with self._as_this_page():
            visitor = self.tab.visitors.get_current(TOKEN)
            item = server.history.get(item_id, visitor.owner) if item_id else self.tab.create_item(visitor)
            self._take(self.tab.show_item(self.tab.open_item(visitor, TOKEN, item)))

    def clear_box(self):
        self.draft = {"id": f"draft-{next(_clock)}", "version": 0, "text": "", "attachments": [], "absorbed": {}}

    def type(self, text, *files):
        attachments = [*self.draft["attachments"], *map(self.server.upload, files)]
        version = max(next(_clock), self.draft["version"] + 1)
        self.draft |= {"text": self.draft["text"] + text, "attachments": attachments, "version": version}

    def pulse(self):
        """Hand in the draft, and catch up if the server says so. Return whether the draft was stored."""
        id, shown = self.address["id"], {"id": self.address["id"], "revision": self.address["revision"]}
        report = {"token": TOKEN, "visitor": self.address["visitor"], "page": self._session}
        drafts = {id: self.draft} if self.draft["version"] else {}
        reply = Pulse(self.server.services).handle_report(
            PulseReport(**report, tabs={self.kind: shown}, drafts=drafts), None
        )
        if reply["outdated"]:
            self.do("catch_up")
        return id in reply["stored"]

    def begin(self, handler, **data):
        """Yield after each update of an event. Closing the generator is what a broken connection does."""
        address = json.dumps(self.address | {"draft": self.draft, "model": self.model})
        data = SimpleNamespace(**{"at": 0, "text": "", "revision": self.transcript["revision"]} | data)
        updates = self.tab.handle_event(getattr(self.tab, handler), {self.tab.address_field: address}, data)
        try:
            while True:
                with self._as_this_page():
                    update = next(updates, None)
                if update is None:
                    return
                self._take(update)
                yield update
        finally:
            updates.close()

    def do(self, handler, **data):
        return list(self.begin(handler, **data))

    def ask(self, text, *files):
        self.type(text, *files)
        self.do("send")

    @property
    def item(self):
        return self.server.history.get(self.address["id"], self.address["visitor"])

    @property
    def _session(self):
        return f"{self.id}-{self.server.boot}"  # a process that starts knows no page

    def _take(self, update):
        if self.tab.address_field in update:
            self.address = json.loads(update[self.tab.address_field])
        self.transcript = update.get(self.tab.transcript) or self.transcript
        if self.kind == "chat" and self.tab.selector in update:
            self.model = update[self.tab.selector]["model"]
        if self.tab.message_box.draft_requests in update:
            self.requests.append(json.loads(update[self.tab.message_box.draft_requests]))
            if self.requests[-1]["do"] == "sent":
                self.clear_box()

    @contextmanager
    def _as_this_page(self):
        token = LocalContext.request.set(SimpleNamespace(session_hash=self._session, username=None, headers={}))
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                yield
            self.warnings += [str(warning.message) for warning in caught]
        finally:
            LocalContext.request.reset(token)
