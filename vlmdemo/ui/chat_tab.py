"""The chat's components and what each event does."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr

from vlmdemo.checkpoints import resolve
from vlmdemo.compare.column import Column
from vlmdemo.compare.saved import Saved
from vlmdemo.conversation import Options, Request, Turn
from vlmdemo.engine.checks import check_message, check_task
from vlmdemo.engine.engine import Engine
from vlmdemo.errors import UserError
from vlmdemo.settings import Settings
from vlmdemo.ui.answering import answer, readiness, show
from vlmdemo.ui.controls import AnswerControls, pruning_slider
from vlmdemo.ui.draft import Draft
from vlmdemo.ui.examples import EXAMPLES, example_cards
from vlmdemo.ui.menu import Menu
from vlmdemo.ui.message_box import MessageBox
from vlmdemo.ui.saving import save_link
from vlmdemo.ui.session import Session, Sessions
from vlmdemo.ui.thread import Entry
from vlmdemo.ui.tiles_panel import EMPTY, tiles_panel
from vlmdemo.ui.transcript import transcript
from vlmdemo.ui.widgets import Values, any_of, fixed, on, panel, warn, widget


class ChatTab:
    def __init__(self, page: gr.Blocks, engine: Engine, menu: Menu, settings: Settings) -> None:
        self.engine, self.menu, self.settings = engine, menu, settings
        self.session, self.sessions = gr.State(Session(menu.default)), Sessions()
        with gr.Row(elem_id="toolbar"):
            self.selector = widget("selector", menu.view(Session(menu.default), settings.four_bit))
            self.four_bit = gr.Checkbox(settings.four_bit, label="4-bit", container=False, elem_id="four-bit")
        with gr.Row(elem_id="workspace"):
            chat = gr.Column(scale=3, min_width=340, elem_id="talking")
            with gr.Column(scale=2, min_width=320, elem_id="seeing"):
                with gr.Row(elem_id="seeing-head"):
                    fixed("<h2>What the model sees</h2>")
                    self.ready = fixed("", "ready")
                budget = widget("budget", "auto")
                pruning = pruning_slider()
                self.tiles = panel(EMPTY, "tiles")
        with chat:
            self.transcript = widget("transcript", {"examples": example_cards()})
            self.task = widget("tasks", "")
            self.message = MessageBox(self.session, settings, "message", "Ask, or drop or paste a file")
            self.box = self.message.box
            self.controls = AnswerControls(budget, pruning, settings)
        self._wire(page)

    def _wire(self, page: gr.Blocks) -> None:
        message = {self.box, self.message.pages, self.task}
        everything = self.inputs = {self.session, *message, self.four_bit, *self.controls.components}
        redrawn = {self.transcript, *message, self.message.sent, self.selector, self.tiles}
        self.outputs = {*everything, *redrawn}
        latest = {"trigger_mode": "always_last"}
        on(self.box.stop, self.stop, self.session, queue=False)
        on(self.box.stop, None, js="() => window.vlmdemo.stopping()")
        on(self.selector.refresh, self.refresh, everything, self.selector, **latest)
        on(self.transcript.show, self.show, self.session, self.transcript, trigger_mode="multiple")

        on(self.controls.makers.click, self.use_makers_settings, self.session, self.controls.components)

        self._resumed = gr.Textbox(visible="hidden")  # from the browser, the earlier chat's id; to it, this one's
        recalled = on(page.load, None, None, [self._resumed, self.box], js="() => window.vlmdemo.recall()")
        resumed = on(recalled.then, self.resume, {*everything, self._resumed}, {*everything, *redrawn, self._resumed})
        on(resumed.then, None, self._resumed, js="id => window.vlmdemo.keep('chat', id)")

        cutting = (
            self.message.attached.change,
            self.message.pages.change,
            self.controls.budget.input,
            self.controls.pruning.input,
        )
        changes = (
            resumed,
            on(self.box.submit, self.send, everything, redrawn, trigger_mode="multiple"),
            on(self.transcript.act, self.act, everything, redrawn, trigger_mode="multiple"),
            on(any_of(*cutting), self.draw, everything, self.tiles, **latest),
            on(
                self.selector.choose,
                self.choose,
                everything,
                {self.selector, self.tiles, *self.controls.components},
                **latest,
            ),
            on(self.four_bit.change, self.refresh, everything, self.selector, **latest),
        )
        for event in (self.controls.system.blur, self.task.set, *(change.then for change in changes)):
            on(event, self.prepare, everything, {self.ready, self.selector}, trigger_mode="multiple")

    def resume(self, values: Values) -> Values:
        session = self.sessions.resume(values[self._resumed], values[self.session])
        session.stop_asked = True  # an answer that the earlier page left running
        session.tabs["save"] = save_link("chat", session, self._saved)
        with session.busy:
            files = [file for file in Draft.of(session.controls.get(self.box)).files if Path(file).exists()]
            draft = Draft(Draft.of(values[self.box]).text, files)
            restored = {key: value for key, value in session.controls.items() if key is not self.box}
            restored |= {self.session: session} | ({self.box: draft.box} if files else {})
            shown = {self.tiles: self.draw(values | restored), self.selector: self.refresh(values | restored)}
            return restored | shown | {self._resumed: session.id, self.transcript: transcript(session, busy=False)}

    def adopt(self, values: Values, saved: Saved, thread: list[Entry]) -> Values:
        """Take a saved chat's place, with its model and settings."""
        session: Session = values[self.session]
        if session.busy.locked():
            raise UserError("Wait for the answer to end, or stop it first.")
        session.exchanges, (column,) = thread, saved.columns[:1]
        with suppress(UserError):
            self.menu.choose(session, column.model)
        restored = self.controls.showing(saved.shared) | {self.four_bit: column.four_bit}
        session.controls |= restored
        shown = {self.tiles: self.draw(values | restored), self.selector: self.refresh(values | restored)}
        return restored | shown | {self.transcript: transcript(session, busy=False)}

    def _saved(self, session: Session) -> Saved:
        options = Options()
        with suppress(UserError, KeyError):  # a control that is half typed must not stand in the way
            options = self.controls.options(session.controls)
        column = Column(session.model, bool(session.controls.get(self.four_bit)))
        return Saved("chat", [column], [list(session.exchanges)], options)

    def draw(self, values: Values) -> str:
        draft, budget = self.message.draft(values), values[self.controls.budget]
        pruning = min(max(values[self.controls.pruning] or 0.0, 0.0), 0.99)
        return tiles_panel(values[self.session], draft, budget, self.settings, self.engine.device.kind, pruning)

    def refresh(self, values: Values) -> dict[str, Any]:
        return self.menu.view(values[self.session], values[self.four_bit])

    def choose(self, values: Values, event: gr.EventData) -> Values:
        problem, before = "", values[self.session].model
        try:
            self.menu.choose(values[self.session], str(event.model))
        except UserError as error:
            problem = str(error)
        reply = {"request": event.request, "problem": problem}
        shown = {self.selector: self.refresh(values) | {"reply": reply}, self.tiles: self.draw(values)}
        return shown | self.controls.following(values, before, values[self.session].model)

    def prepare(self, values: Values) -> Iterator[Values]:
        """Follows every change, and works ahead on the message being written."""
        session: Session = values[self.session]
        session.seen = time.monotonic()
        session.controls = {key: value for key, value in values.items() if key is not self.session}

        def next_request() -> Request:
            question = session.question(self.message.draft(values)._replace(text=""), values[self.task], self.settings)
            return self._request(values, *session.turns(), question)

        for status in readiness(session, self.engine, next_request):
            yield {self.ready: escape(status)} | self._loaded(values)

    def use_makers_settings(self, session: Session) -> Values:
        try:
            return self.controls.makers_settings(session.model)
        except UserError as error:
            warn(error)
            return {self.controls.system: gr.skip()}

    def stop(self, session: Session) -> None:
        session.stop_asked = True

    def show(self, session: Session, event: gr.EventData) -> Iterator[Any]:
        """Another view of an answer. While one streams, its next redraw brings that along."""
        with suppress(UserError):  # the answer has just been taken back
            for _ in show(session.entry(int(event.at)), self.engine, str(event.view), event.token):
                yield gr.skip() if session.busy.locked() else transcript(session, busy=False)

    def send(self, values: Values) -> Iterator[Values]:
        draft = self.message.draft(values)

        def change(session: Session) -> Values:
            question = session.question(draft, values[self.task], self.settings)
            if question.task:
                check_task(resolve(session.model), (*session.turns(), question))
            session.ask(question)
            return self.message.accept(draft) | {self.task: ""}  # the tiles show the same files as before

        yield from self._apply(values, change, asks=True)

    def act(self, values: Values, event: gr.EventData) -> Iterator[Values]:
        """A button in the transcript. `at` is the number of an exchange, or of an example."""
        action, at = event.do, int(event.at)

        def change(session: Session) -> Values:
            if action == "undo":
                undone = session.undo(at)
                draft = self.message.draft(values).with_undone(undone)
                tiles = self.draw(values | {self.box: draft.box, self.message.pages: draft.pages})
                return self.message.update(False, draft) | {self.tiles: tiles, self.task: undone.task or ""}
            if action == "example":
                session.ask(session.question(EXAMPLES[at].draft, None, self.settings))
            elif action == "clear":
                session.exchanges.clear()
            elif action == "retry":
                session.ask_again(at)
                return {}
            elif action == "continue":
                session.continue_answer(self.controls.options(values).max_new_tokens)
                return {}
            elif action == "resample":
                session.resample(self.controls.options(values).max_new_tokens)
                return {}
            else:
                check_message(event.text, 0, self.settings)
                session.ask_again(at, event.text)
            return {self.tiles: self.draw(values)}

        yield from self._apply(values, change, asks=action not in ("clear", "undo"))

    def _apply(self, values: Values, change: Callable[[Session], Values], asks: bool) -> Iterator[Values]:
        """Change the conversation, and then answer its last message if that is called for."""
        session: Session = values[self.session]
        if not session.busy.acquire(blocking=False):
            yield self._refuse("Wait for the answer to end, or stop it first.")
            return
        try:
            try:
                if asks:
                    self.controls.options(values)  # a bad setting must leave the conversation as it is
                changed = change(session)
            except UserError as error:
                yield self._refuse(str(error))
                return
            session.stop_asked = False
            yield {self.transcript: transcript(session, asks)} | self.message.update(asks) | changed
            if not asks:
                return
            entry = session.exchanges[-1]
            entry.request = entry.request or self._request(values, *session.turns())
            events = self.engine.answer(entry.request)
            try:
                with closing(answer(entry, self.engine, events, lambda: session.stop_asked)) as steps:
                    for _ in steps:
                        yield {self.transcript: transcript(session, busy=True)} | self._loaded(values)
            finally:
                session.settle()
        finally:
            session.busy.release()
        tiles = self._dropped(values)
        yield {self.transcript: transcript(session, busy=False)} | self.message.update(busy=False) | tiles

    def _dropped(self, values: Values) -> Values:
        """The tiles' update after a pruned answer, since only then is it known which tokens were dropped."""
        session: Session = values[self.session]
        if not (session.exchanges and any(visual.pruning for visual in session.exchanges[-1].visuals)):
            return {}
        # The controls may have moved since the message was sent, or may not yet know that its files have left the box.
        sent = {str(item.path) for item in session.exchanges[-1].question.media}
        files = [file for file in Draft.of(session.controls.get(self.box)).files if file not in sent]
        return {self.tiles: self.draw(values | session.controls | {self.box: Draft("", files).box})}

    def _loaded(self, values: Values) -> Values:
        """The selector's update, if other models are loaded than this page shows."""
        return {self.selector: self.refresh(values)} if self.menu.is_stale(values[self.session]) else {}

    def _request(self, values: Values, *turns: Turn) -> Request:
        session = values[self.session]
        return Request(session.model, turns, self.controls.options(values), values[self.four_bit], session.id)

    def _refuse(self, message: str) -> Values:
        warn(message)
        return {self.box: gr.skip()}
